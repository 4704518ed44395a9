"""Removes the indexes that a newer one supersedes, so that a growing dataset keeps only one, and prunes.

An index of several files records a pattern that matched those files and no others when it was built. A later
index supersedes it if it has all of those files that are left, and only files that match: it is then the same
selection at a later time. An index of a chosen subset has no such pattern, and stays.

The newer index lists the ones that it superseded, so that a reader that may not scan can restore its own.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tfd import _core
from tfd._formats import FORMATS
from tfd._index import naming, neighbours
from tfd._index.companion import companions, description_of, parts_of, reuse_keys, stem_of
from tfd._index.config import IndexConfig, cache_of, cached_copy, shared_end, shared_start, short_digest
from tfd._index.freshness import unchanged_shards
from tfd._index.layout import Index
from tfd._index.published import FOREIGN, NOTE_SUFFIX, fetch
from tfd._index.stamps import PARTS, changed_shard, current_stamps
from tfd._storage.store import Location

SECTION = "lineage"

_REMEMBERED = 4096
_SUFFIXES = tuple(format.index_suffix for format in FORMATS)

_log = logging.getLogger("tfd")


class _OlderIndex(NamedTuple):
    """An index under a name that tfd gave it."""

    path: str
    cache: str  # Where its companions may lie too.
    config: IndexConfig  # What it was built for.
    pattern: Sequence[str] | None  # How the names start and end, relative to the index's root.
    superseded: Sequence[str]  # Digests of file lists, oldest first.


def _older(
    config: IndexConfig, found: Iterable[tuple[str, str]], guess: bool = False
) -> Iterator[_OlderIndex]:
    """Read the indexes that tfd named. With `guess`, one without a lineage gets a pattern from its names."""
    for index, covered in neighbours.open_each(config, found):
        theirs = IndexConfig(tuple(map(config.paths[0].with_path, covered)), config.format, index.key)
        folder = theirs.paths[0].folder
        # Otherwise a user named it with `index_file`, or it was found through a link to its folder.
        if index.path in [at + name for at in (folder, cache_of(folder)) for name in naming.names(theirs)]:
            try:
                lineage = json.loads(index.array(SECTION, "u1").tobytes())
                pattern, superseded = lineage["pattern"], lineage["superseded"]
            except (_core.IndexFault, ValueError, KeyError):
                pattern, superseded = _guessed_pattern(theirs) if guess and len(covered) > 1 else None, []
            yield _OlderIndex(index.path, cache_of(folder), theirs, pattern, superseded)


def _shared_ends(config: IndexConfig) -> tuple[str, str]:
    """Return how all the names start, and how they all end after their last digit."""
    names = [path[len(config.root) :] for path in config.texts]
    return shared_start(names), re.split(r"\d", shared_end(names))[-1]


def _guessed_pattern(config: IndexConfig) -> tuple[str, str]:
    start, end = _shared_ends(config)
    return start.rstrip("0123456789"), end


def _pattern(config: IndexConfig) -> tuple[str, str] | None:
    """Find the widest pattern that matches these files and no other shard in their folders."""
    if not config.paths[0].store.is_mounted:
        return _guessed_pattern(config)
    start, end = _shared_ends(config)
    paths, length = set(config.texts), 0
    extensions = {os.path.splitext(path)[1].rstrip("0123456789") for path in paths}
    for folder in {path.folder for path in config.paths}:
        try:
            others = {folder + name for name in os.listdir(folder) if name[0] not in "._"} - paths
        except OSError:
            return None
        for other in others:
            if other.endswith(end) and os.path.splitext(other)[1].rstrip("0123456789") in extensions:
                length = max(length, len(shared_start([start, other[len(config.root) :]])) + 1)
    return (start[:length], end) if length <= len(start) else None


def _is_gone(shard: Location) -> bool:
    """Return whether a local file was removed. A broken link is not, and remote files are not asked about."""
    try:
        if shard.local_path:
            os.lstat(shard.local_path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _supersedes(config: IndexConfig, old: _OlderIndex) -> bool:
    theirs = old.config
    if theirs.key != config.key:
        return False
    if theirs.paths == config.paths:
        return True
    common = set(config.texts) & set(theirs.texts)
    ours, others = ([text for text in each.texts if text in common] for each in (config, theirs))
    if not old.pattern or ours != others:
        return False
    start, end = theirs.root + old.pattern[0], old.pattern[1]
    all_match = all(path.startswith(start) and path.endswith(end) for path in config.texts)
    return all_match and all(map(_is_gone, set(theirs.paths).difference(config.paths)))


def _of_several(config: IndexConfig) -> list[_OlderIndex]:
    return [] if config.index_file else list(_older(config, neighbours.indexes_near(config, stems=())))


def _lists(old: _OlderIndex, config: IndexConfig) -> bool:
    return short_digest(config.names) in old.superseded and config.key in (None, old.config.key)


def as_superseded(config: IndexConfig) -> IndexConfig | None:
    """Return what these files' index was built for, if one that is still there has superseded it."""
    keys = [old.config.key for old in _of_several(config) if _lists(old, config)]
    return replace(config, key=keys[0]) if keys else None


def plan(config: IndexConfig, path: str) -> tuple[bytes | None, list[_OlderIndex]]:
    """Return the lineage section of the index to be built at `path`, and the indexes that it supersedes."""
    if config.index_file is not None:
        return None, []
    beside, cached = naming.local_paths(config)
    several = len(config.paths) > 1
    own = [(at, config.root) for at in beside + cached]
    near = _of_several(config) if several else list(_older(config, own))
    # An index in one user's cache is no use to the others who read the folder.
    replaceable = [old for old in near if path in beside or old.path.startswith(old.cache)]
    going = [old for old in replaceable if _supersedes(config, old)]
    lineage = None
    if several:
        digests = [digest for old in reversed(going) for digest in old.superseded]
        digests += [short_digest(old.config.names) for old in going if old.config.paths != config.paths]
        # A restored index is still an earlier version, and goes again at the next change.
        pattern = ("", "") if any(_lists(old, config) for old in near) else _pattern(config)
        kept = list(dict.fromkeys(digests))[-_REMEMBERED:]
        lineage = json.dumps({"pattern": pattern, "superseded": kept}).encode()
    return lineage, going


def remove_superseded(candidates: Iterable[_OlderIndex], config: IndexConfig, successor: str) -> list[str]:
    """Remove the indexes that the one at `successor` supersedes, and return the paths that went.

    It inherits those of their companions that it can reuse, and the others go too.
    """
    paths, stems = [], dict[str, set[str]]()
    for old in candidates:
        if old.path != successor and _supersedes(config, old):
            paths.append(old.path)
            own = {naming.companion_stem(old.path), naming.companion_prefix(old.config, old.path)}
            for folder in (os.path.join(os.path.dirname(old.path), ""), old.cache):
                stems.setdefault(folder, set()).update(own)
    for folder, own in stems.items():
        for file in companions([folder]):
            if (stem := stem_of(file)) in own:
                inherited = file.path.replace(
                    folder + stem, folder + naming.companion_prefix(config, successor), 1
                )
                if PARTS in file.sections and not os.path.lexists(inherited):
                    with contextlib.suppress(OSError):
                        os.rename(file.path, inherited)
                paths.append(file.path)
    return _unlink(paths)


def _unlink(paths: list[str]) -> list[str]:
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


def remove_older_copies(config: IndexConfig, path: str) -> None:
    """Remove the cached copies of published indexes that the one just fetched to `path` supersedes."""
    if len(config.paths) > 1:
        copies = [old for old in _of_several(config) if os.path.exists(old.path + NOTE_SUFFIX)]
        remove_superseded(copies, config, path)


def prune(config: IndexConfig, path: str) -> list[str]:
    """Remove all that is superseded or outdated near the fresh index at `path`, and return what went.

    Indexes hold keys and pieces of compressed shards, and companions hold values. None may outlive its
    records.
    """
    urls = dict(_fetch_published(config))
    others = [old for old in _older(config, neighbours.indexes_near(config), guess=True) if old.path != path]
    live, going = {path: config}, []
    for old in others:
        with contextlib.suppress(OSError, _core.IndexFault):  # Its files cannot be checked just now.
            if _is_outdated(old):
                going.append(old.path)
            else:
                live[old.path] = old.config
    removed = _unlink(going)
    removed += _unlink(list(_outdated_companions(config, live)))
    for url in (urls[copy] for copy in list(removed) if copy in urls):
        url.remove()
        removed.append(url.text)
    return removed + remove_superseded(others, config, path)


def _fetch_published(config: IndexConfig) -> Iterator[tuple[str, Location]]:
    """Copy tfd's files from beside remote data to the cache, to judge them. Yields each with its URL."""
    for shard in {shard.folder: shard for shard in config.paths}.values():
        if shard.store.can_list and not shard.store.is_mounted:
            for url in shard.store.list(shard.sibling("")).files:
                if url.name.endswith(_SUFFIXES) and fetch(url, again=True) != FOREIGN:
                    yield cached_copy(url), url


def _is_outdated(old: _OlderIndex) -> bool:
    """Return whether any of an index's files has been removed or rewritten."""
    paths = old.config.paths
    try:
        return any(map(_is_gone, paths)) or len(
            unchanged_shards(Index(old.path), dict(enumerate(paths)))
        ) < len(paths)
    except FileNotFoundError:
        return not paths[0].store.is_mounted  # A local one is a broken link, and may come back.


def _outdated_companions(config: IndexConfig, live: dict[str, IndexConfig]) -> Iterator[str]:
    """Yield the companions that hold anything but what the `live` indexes' shards hold now."""
    contents, parts = dict[str, tuple[IndexConfig, Index]](), set[tuple[int, ...]]()
    for path, theirs in live.items():
        index, stamps = Index(path), current_stamps(theirs.paths)
        contents.setdefault(index.content, (theirs, index))
        for prefix in index.tables:
            for digest, now in zip(parts_of(index, prefix, stamps)["digest"].tolist(), stamps, strict=True):
                parts |= {(digest, *now), (digest, now[0], 0)}
    folders = neighbours.folders_near(config)
    stems = set(map(stem_of, found := list(companions(folders))))
    # An index of another format, or under a name of the user's, keeps its companions.
    indexes = neighbours.open_all(
        Index, folders, lambda name: name.endswith(_SUFFIXES) or bool({name, f"_{name}"} & stems)
    )
    unjudged = {index.content for index in indexes} - contents.keys()
    for file in found:
        with contextlib.suppress(_core.IndexFault):
            content = description_of(file)[1].decode()
            if PARTS in file.sections:  # It is worth keeping for a dataset that has only grown.
                is_current = set(reuse_keys(config, file)) <= parts or (
                    content in contents and changed_shard(*contents[content], file) is None
                )
            else:
                is_current = content in contents
            if is_current or content in unjudged:
                continue
        yield file.path
