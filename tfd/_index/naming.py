"""Where an index may be found."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Sequence
from itertools import islice

from tfd._index.request import Request, cache_of, cached_copy, short_digest
from tfd._inputs.names import format_by_name
from tfd._storage.store import Location

_SUFFIXES = {"tfrecord": ".index", "tar": ".tar_index"}
_SET_MEMBER = re.compile(r"(\d+)_of_(\d+)\.")
_EXTENSIONS = re.compile(r"(?:\.[a-z][a-z0-9]*){1,2}\Z", re.IGNORECASE)
_INDEX = re.compile(r"(.*?)(?:\.[0-9a-f]{12})?(\.index|\.tar_index)", re.DOTALL)
_OF_SEVERAL = re.compile(r"_unified|\A_?all\d+\Z")

_FEW_ENTRIES = 256
_ENTRY_BYTES = 16 << 10  # Scanning this much of a shard takes longer than handling one entry of a folder.

# Leaves room, within a name's 255 bytes, for a digest, a suffix and ".lock".
_STEM_BYTES = 200


def _stem(path: str) -> str:
    stem = os.path.splitext(path.rpartition("/")[2])[0]
    return os.fsdecode(os.fsencode(stem)[:_STEM_BYTES])


def _is_complete_set(paths: Sequence[str]) -> bool:
    """Whether the names are `XXXXX_of_NNNNN.*` for every XXXXX from 0 to NNNNN."""
    seen = set()
    for path in paths:
        match = _SET_MEMBER.match(path.rpartition("/")[2])
        if match is None or int(match[2]) != len(paths) - 1:
            return False
        seen.add(int(match[1]))
    return seen == set(range(len(paths)))


def _index_stem(request: Request) -> str:
    first, count = _stem(request.texts[0]), len(request.paths)
    if count == 1:
        return first
    if request.format == "tar":
        return f"{first}_unified"
    return f"all{count}" if _is_complete_set(request.texts) else f"{first}_unified_tot{count}"


def cache_for(request: Request) -> str:
    return cache_of(request.paths[0].folder)


def prefix(request: Request) -> str:
    """Return what the names of tfd's files beside these shards start with.

    Shards without a data suffix are selected by how their names start, as in `part-*`, so tfd's files must
    start otherwise. Hadoop and Spark skip names that start with an underscore.
    """
    extensions = _EXTENSIONS.search(request.paths[0].name)
    return "" if extensions and format_by_name(extensions[0]) else "_"


def names(request: Request) -> list[str]:
    """List the usual name and the one for when that is taken, then the same without the prefix, if any.

    An index is read under any of them, and written under the first two.
    """
    stem, suffix = _index_stem(request), _SUFFIXES[request.format]
    plain = [stem + suffix, f"{stem}.{short_digest(request.names, json.dumps(request.key).encode())}{suffix}"]
    return [start + name for name in plain] + plain if (start := prefix(request)) else plain


def published_places(request: Request) -> list[Location]:
    """Where a remote index may lie."""
    first = request.paths[0]
    if request.index_file is not None:
        return [] if request.published is None else [request.published]
    return [] if first.store.is_mounted else [first.sibling(name) for name in names(request)]


def places(request: Request) -> tuple[list[str], list[str]]:
    """The local paths to try in order: those beside the data, then those in the cache."""
    if request.index_file is not None:
        return [request.index_file], []
    if urls := published_places(request):
        return [], list(map(cached_copy, urls))
    beside, own = request.paths[0].folder, names(request)
    return [beside + name for name in own], [cache_of(beside) + own[-1]]


def read_only_places(request: Request) -> list[str]:
    """List those of the `places` at which no new index is written."""
    beside, cached = places(request)
    return (beside or cached)[2:]


def _search_folders(request: Request) -> list[tuple[str, str]]:
    """Pair each folder of data with the two that may hold its indexes: itself, and its part of the cache."""
    return [
        (folder, at)
        for folder in {path.folder for path in request.paths}
        for at in (folder, cache_of(folder))
    ]


def is_worth_searching(request: Request) -> bool:
    """Tell whether looking for earlier work costs less than a scan.

    It does not for one small shard in a large folder, where opening each shard would take quadratic time.
    """

    def has_more_than(count: int) -> bool:
        for _, place in _search_folders(request):
            with contextlib.suppress(OSError), os.scandir(place) as entries:
                if any(islice(entries, count, None)):
                    return True
        return False

    if len(request.paths) > 1 or not has_more_than(_FEW_ENTRIES):
        return True
    return not has_more_than(request.paths[0].stat().size // _ENTRY_BYTES)


def indexes_near(request: Request, wanted: Callable[[str], object] = bool) -> list[tuple[str, str]]:
    """List the indexes in the data's folders and in the cache whose stems are `wanted`, newest first.

    Each comes with its first file's folder.
    """
    found = []
    for folder, place in _search_folders(request):
        with contextlib.suppress(OSError), os.scandir(place) as entries:
            for entry in entries:
                match = _INDEX.fullmatch(entry.name) if entry.name.endswith("index") else None
                if match and match[2] == _SUFFIXES[request.format] and wanted(match[1]):
                    with contextlib.suppress(OSError):  # A broken link, or a file that has just gone.
                        found.append((entry.stat().st_mtime_ns, entry.path, folder))
    return [(path, folder) for _, path, folder in sorted(found, reverse=True)]


def is_of_several(name: str) -> bool:
    """Tell whether an index's name or stem is that of more than one file."""
    match = _INDEX.fullmatch(name)
    return _OF_SEVERAL.search(match[1] if match else name) is not None


def relatives(request: Request) -> Sequence[tuple[str, str | None]]:
    """Indexes that may cover some of the same files, newest first, each with its first file's folder."""
    if request.index_file is not None:
        return [(request.index_file, None)]
    stems = {start + _stem(path) for path in request.texts for start in ("", "_")}
    return indexes_near(request, lambda stem: stem in stems or _OF_SEVERAL.search(stem))


def companion_stem(index_path: str) -> str:
    """Return how the names of an index's companions start."""
    return os.path.basename(index_path).removesuffix(".index")[:180]


def covered_paths(names: bytes, folder: str | None, request: Request) -> list[str]:
    """The files of one of the `relatives`, from the names that it stores."""
    decoded = os.fsdecode(names).split("\0")[:-1]
    # An index lies beside its first file, whose name tells how far up its root is.
    root = folder.rsplit("/", decoded[0].count("/") + 1)[0] + "/" if folder else request.root
    return [root + name for name in decoded]
