"""Removes the indexes that a newer one supersedes, so that a growing dataset keeps only one.

An index of several files records a pattern that matched those files and no others when it was built. A later
index supersedes it if it has all of those files that are left, and only files that match: it is then the same
selection at a later time. An index of a chosen subset has no such pattern, and stays.

The newer index lists the ones that it superseded, so that a reader that may not scan can restore its own.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tfd import _core
from tfd._index import naming
from tfd._index.container import Container, ForeignFile
from tfd._index.published import NOTE_SUFFIX
from tfd._index.request import Request, cache_of, shared_end, shared_start, short_digest
from tfd._storage.store import Location

SECTION = "lineage"
PARTS = "parts"  # A companion with this section can be reused shard by shard.
PART = np.dtype([("digest", "<u8"), ("version", "<i8"), ("start", "<i8")])  # `start` is the first sample.

_REMEMBERED = 4096
_COMPANION = re.compile(r"(.*)\.[a-z]+-[0-9a-f]{8}\.index", re.DOTALL)

_log = logging.getLogger("tfd")


class _Older(NamedTuple):
    """An index under a name that tfd gave it."""

    path: str
    cache: str  # Where its companions may lie too.
    request: Request  # What it was built for.
    pattern: Sequence[str] | None  # How the names start and end, relative to the index's root.
    superseded: Sequence[str]  # Digests of file lists, oldest first.


def older(request: Request, found: Iterable[tuple[str, str]], guess: bool = False) -> Iterator[_Older]:
    """Read the indexes that tfd named. With `guess`, one without a lineage gets a pattern from its names."""
    for index, covered in naming.open_each(request, found):
        theirs = Request(tuple(map(request.paths[0].with_path, covered)), request.format, index.key)
        folder = theirs.paths[0].folder
        # Otherwise a user named it with `index_file`, or it was found through a link to its folder.
        if index.path in [at + name for at in (folder, cache_of(folder)) for name in naming.names(theirs)]:
            try:
                lineage = json.loads(index.file.array(SECTION, "u1").tobytes())
                pattern, superseded = lineage["pattern"], lineage["superseded"]
            except (_core.IndexFault, ValueError, KeyError):
                pattern, superseded = _guessed_pattern(theirs) if guess and len(covered) > 1 else None, []
            yield _Older(index.path, cache_of(folder), theirs, pattern, superseded)


def _shared_ends(request: Request) -> tuple[str, str]:
    """Return how all the names start, and how they all end after their last digit."""
    names = [path[len(request.root) :] for path in request.texts]
    return shared_start(names), re.split(r"\d", shared_end(names))[-1]


def _guessed_pattern(request: Request) -> tuple[str, str]:
    start, end = _shared_ends(request)
    return start.rstrip("0123456789"), end


def _pattern(request: Request) -> tuple[str, str] | None:
    """Find the widest pattern that matches these files and no other shard in their folders."""
    if not request.paths[0].store.is_mounted:
        return _guessed_pattern(request)
    start, end = _shared_ends(request)
    paths, length = set(request.texts), 0
    extensions = {os.path.splitext(path)[1].rstrip("0123456789") for path in paths}
    for folder in {path.folder for path in request.paths}:
        try:
            others = {folder + name for name in os.listdir(folder) if name[0] not in "._"} - paths
        except OSError:
            return None
        for other in others:
            if other.endswith(end) and os.path.splitext(other)[1].rstrip("0123456789") in extensions:
                length = max(length, len(shared_start([start, other[len(request.root) :]])) + 1)
    return (start[:length], end) if length <= len(start) else None


def is_gone(shard: Location) -> bool:
    """Return whether a local file was removed. A broken link is not, and remote files are not asked about."""
    try:
        if shard.local_path:
            os.lstat(shard.local_path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def supersedes(request: Request, old: _Older) -> bool:
    theirs = old.request
    if theirs.key != request.key:
        return False
    if theirs.paths == request.paths:
        return True
    common = set(request.texts) & set(theirs.texts)
    ours, others = ([text for text in each.texts if text in common] for each in (request, theirs))
    if not old.pattern or ours != others:
        return False
    start, end = theirs.root + old.pattern[0], old.pattern[1]
    all_match = all(path.startswith(start) and path.endswith(end) for path in request.texts)
    return all_match and all(map(is_gone, set(theirs.paths).difference(request.paths)))


def _of_several(request: Request) -> list[_Older]:
    return [] if request.index_file else list(older(request, naming.indexes_near(request, stems=())))


def _lists(old: _Older, request: Request) -> bool:
    return short_digest(request.names) in old.superseded and request.key in (None, old.request.key)


def as_superseded(request: Request) -> Request | None:
    """Return what these files' index was built for, if one that is still there has superseded it."""
    keys = [old.request.key for old in _of_several(request) if _lists(old, request)]
    return replace(request, key=keys[0]) if keys else None


def plan(request: Request, path: str) -> tuple[bytes | None, list[_Older]]:
    """Return the lineage section of the index to be built at `path`, and what to `remove` afterwards."""
    if request.index_file is not None:
        return None, []
    beside, cached = naming.local_paths(request)
    several = len(request.paths) > 1
    own = [(at, request.root) for at in beside + cached]
    near = _of_several(request) if several else list(older(request, own))
    # An index in one user's cache is no use to the others who read the folder.
    replaceable = [old for old in near if path in beside or old.path.startswith(old.cache)]
    going = [old for old in replaceable if supersedes(request, old)]
    lineage = None
    if several:
        digests = [digest for old in reversed(going) for digest in old.superseded]
        digests += [short_digest(old.request.names) for old in going if old.request.paths != request.paths]
        # A restored index is still an earlier version, and goes again at the next change.
        pattern = ("", "") if any(_lists(old, request) for old in near) else _pattern(request)
        kept = list(dict.fromkeys(digests))[-_REMEMBERED:]
        lineage = json.dumps({"pattern": pattern, "superseded": kept}).encode()
    return lineage, [old for old in going if old.path != path]


def part_digest(facts: tuple[int, int, int], count: int) -> int:
    """Return what names a shard in the section PARTS, from its `shard_facts` and its number of rows."""
    size, fingerprint, crc = facts
    digest = hashlib.blake2b(f"{size} {fingerprint} {count} {crc}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def companions(folder: str) -> Iterator[tuple[Container, str]]:
    """List a folder's companions, each with the stem of its index."""
    with contextlib.suppress(OSError):
        for match in filter(None, map(_COMPANION.fullmatch, os.listdir(folder))):
            with contextlib.suppress(OSError, ForeignFile, _core.IndexFault):
                if "recipe" in (file := Container(os.path.join(folder, match[0]))).sections:
                    yield file, match[1]


def remove(indexes: Sequence[_Older], request: Request, successor: str) -> list[str]:
    """Remove indexes and their companions where that is permitted, and return the paths that went.

    The index at `successor` inherits the companions that it can reuse.
    """
    paths, stems = [], dict[str, set[str]]()
    for old in indexes:
        paths.append(old.path)
        stem = naming.companion_stem(old.path)
        for folder in (os.path.dirname(old.path), os.path.dirname(old.cache)):
            stems.setdefault(folder, set()).update([stem, naming.prefix(old.request) + stem])
    for folder, own in stems.items():
        for file, stem in companions(folder):
            if stem in own:
                name = naming.companion_prefix(request, successor) + os.path.basename(file.path)[len(stem) :]
                if PARTS in file.sections and not os.path.lexists(heir := os.path.join(folder, name)):
                    with contextlib.suppress(OSError):
                        os.rename(file.path, heir)
                paths.append(file.path)
    return unlink(paths)


def unlink(paths: list[str]) -> list[str]:
    """Remove files where that is permitted, each with its note of being fetched. Returns those that went."""
    removed = []
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
            _log.info("removed the superseded %s", path)
            removed.append(path)
        with contextlib.suppress(OSError):
            os.unlink(path + NOTE_SUFFIX)
    return removed


def remove_older_copies(request: Request, path: str) -> None:
    """Remove the cached copies of published indexes that the one just fetched to `path` supersedes."""
    if len(request.paths) > 1:
        copies = [old for old in _of_several(request) if os.path.exists(old.path + NOTE_SUFFIX)]
        remove([old for old in copies if old.path != path and supersedes(request, old)], request, path)
