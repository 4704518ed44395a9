"""The names and folders of an index, and the search for other indexes of the same files."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import islice

from tfd import _core
from tfd._index.container import ForeignFile
from tfd._index.layout import Index
from tfd._index.request import Request, cache_of, cached_copy, short_digest
from tfd._inputs.names import format_by_name
from tfd._storage.store import Location

_EXTENSIONS = re.compile(r"(?:\.[a-z][a-z0-9]*){1,2}(?=(?:-\d+(?:-of-\d+)?)?\Z)", re.IGNORECASE)
_INDEX = re.compile(r"(.*?)(?:\.[0-9a-f]{12})?(\.index|\.tar_index)", re.DOTALL)
_OF_SEVERAL = re.compile(r"_unified|\A_?all\d+\Z")

_FEW_ENTRIES = 256
_ENTRY_BYTES = 16 << 10  # Scanning this much of a shard takes longer than handling one entry of a folder.

# Leaves room, within a name's 255 bytes, for a digest, a suffix and ".lock".
_STEM_BYTES = 200


def _stem(path: str) -> str:
    stem = os.path.splitext(path.rpartition("/")[2])[0]
    return os.fsdecode(os.fsencode(stem)[:_STEM_BYTES])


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
    stem, suffix = _stem(request.texts[0]), request.format.index_suffix
    if len(request.paths) > 1:
        stem = request.format.index_stem(stem, request.texts)
    plain = [stem + suffix, f"{stem}.{short_digest(request.names, json.dumps(request.key).encode())}{suffix}"]
    return [start + name for name in plain] + plain if (start := prefix(request)) else plain


def published_urls(request: Request) -> list[Location]:
    """List the URLs at which a remote index may lie."""
    first = request.paths[0]
    if request.index_file is not None:
        return [] if request.published is None else [request.published]
    return [] if first.store.is_mounted else [first.sibling(name) for name in names(request)]


def local_paths(request: Request) -> tuple[list[str], list[str]]:
    """List the local paths to try in order: those beside the data, then those in the cache."""
    if request.index_file is not None:
        return [request.index_file], []
    if urls := published_urls(request):
        return [], list(map(cached_copy, urls))
    beside, own = request.paths[0].folder, names(request)
    return [beside + name for name in own], [cache_of(beside) + own[-1]]


def _entries_near(request: Request) -> Iterator[tuple[str, Iterator[os.DirEntry[str]]]]:
    """Yield each folder of data twice: with its own entries, and with those of its part of the cache."""
    for folder in {path.folder for path in request.paths}:
        for path in (folder, cache_of(folder)):
            with contextlib.suppress(OSError), os.scandir(path) as entries:
                yield folder, entries


def is_worth_searching(request: Request) -> bool:
    """Tell whether searching for earlier work costs less than a scan.

    It does not for one small shard in a large folder, where opening each shard would take quadratic time.
    """

    def has_more_than(count: int) -> bool:
        with contextlib.suppress(OSError):
            return any(any(islice(entries, count, None)) for _, entries in _entries_near(request))
        return False

    if len(request.paths) > 1 or not has_more_than(_FEW_ENTRIES):
        return True
    return not has_more_than(request.paths[0].stat().size // _ENTRY_BYTES)


def indexes_near(request: Request, stems: Container[str] | None = None) -> list[tuple[str, str]]:
    """List the indexes in the data's folders and in the cache, newest first.

    Each comes with its first file's folder. With `stems`, the index of a single file must have one of them.
    """
    found = []
    for folder, entries in _entries_near(request):
        with contextlib.suppress(OSError):
            for entry in entries:
                match = entry.name.endswith(request.format.index_suffix) and _INDEX.fullmatch(entry.name)
                if match and (stems is None or match[1] in stems or _OF_SEVERAL.search(match[1])):
                    with contextlib.suppress(OSError):  # A broken link, or a file that has just gone.
                        found.append((entry.stat().st_mtime_ns, entry.path, folder))
    return [(path, folder) for _, path, folder in sorted(found, reverse=True)]


def is_of_several(path: str) -> bool:
    """Tell whether an index's name is that of more than one file."""
    match = _INDEX.fullmatch(os.path.basename(path))
    return bool(match and _OF_SEVERAL.search(match[1]))


def relatives(request: Request) -> Sequence[tuple[str, str | None]]:
    """List the indexes that may cover some of the same files, as `indexes_near` does."""
    if request.index_file is not None:
        return [(request.index_file, None)]
    return indexes_near(request, {start + _stem(path) for path in request.texts for start in ("", "_")})


def open_each(request: Request, found: Iterable[tuple[str, str | None]]) -> Iterator[tuple[Index, list[str]]]:
    """Yield those of these `relatives` that are readable and of the request's format, each with its files."""
    for path, folder in found:
        with contextlib.suppress(OSError, ForeignFile, _core.IndexFault):
            if (index := Index(path)).format == request.format.name:
                stored = os.fsdecode(index.names).split("\0")[:-1]
                # An index lies beside its first file, whose name tells how far up its root is.
                root = folder.rsplit("/", stored[0].count("/") + 1)[0] + "/" if folder else request.root
                yield index, [root + name for name in stored]


def companion_stem(index_path: str) -> str:
    """Return how the names of an index's companions start."""
    return os.path.basename(index_path).removesuffix(".index")[:180]


def companion_prefix(request: Request, index_path: str) -> str:
    """Return how the names that an index's companions are written under start."""
    stem = companion_stem(index_path)
    return stem if stem.startswith("_") else prefix(request) + stem
