"""Where an index may be found."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence

from tfd.index.request import Request, cache_of, cached_copy, short_digest
from tfd.storage.remote import Url

_SUFFIXES = {"tfrecord": ".index", "tar": ".tar_index"}
_SET_MEMBER = re.compile(r"(\d+)_of_(\d+)\.")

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
    first, count = _stem(request.paths[0]), len(request.paths)
    if count == 1:
        return first
    if request.format == "tar":
        return f"{first}_unified"
    return f"all{count}" if _is_complete_set(request.paths) else f"{first}_unified_tot{count}"


def _folder(path: str) -> str:
    return path.rpartition("/")[0] + "/"


def cache_for(request: Request) -> str:
    return cache_of(_folder(request.paths[0]))


def _names(request: Request) -> list[str]:
    """The usual name, and the one for when that is taken."""
    stem, suffix = _index_stem(request), _SUFFIXES[request.format]
    return [stem + suffix, f"{stem}.{short_digest(request.names, json.dumps(request.key).encode())}{suffix}"]


def published_places(request: Request) -> list[Url]:
    """Where a remote index may lie."""
    first = request.paths[0]
    if request.index_file is not None:
        return [] if request.published is None else [request.published]
    return [first.beside(name) for name in _names(request)] if isinstance(first, Url) else []


def places(request: Request) -> tuple[list[str], list[str]]:
    """The local paths to try in order: those beside the data, then those in the cache."""
    if request.index_file is not None:
        return [request.index_file], []
    if urls := published_places(request):
        return [], list(map(cached_copy, urls))
    beside, (usual, distinct) = _folder(request.paths[0]), _names(request)
    return [beside + usual, beside + distinct], [cache_of(beside) + distinct]


def relatives(request: Request) -> list[tuple[str, str | None]]:
    """Indexes that may cover some of the same files, newest first, each with its first file's folder."""
    if request.index_file is not None:
        return [(request.index_file, None)]
    name = re.compile(r"(.*?)(?:\.[0-9a-f]{12})?" + re.escape(_SUFFIXES[request.format]), re.DOTALL)
    stems = {_stem(path) for path in request.paths}
    found = []
    folders = {_folder(path) for path in request.paths}
    for folder, place in [(f, p) for f in folders for p in (f, cache_of(f))]:
        try:
            with os.scandir(place) as entries:
                for entry in entries:
                    match = name.fullmatch(entry.name)
                    if match and (match[1] in stems or re.search(r"_unified|\Aall\d+\Z", match[1])):
                        found.append((entry.stat().st_mtime_ns, entry.path, folder))
        except OSError:
            continue
    return [(path, folder) for _, path, folder in sorted(found, reverse=True)]


def covered_paths(names: bytes, folder: str | None, request: Request) -> list[str]:
    """The files of one of the `relatives`, from the names that it stores."""
    decoded = os.fsdecode(names).split("\0")[:-1]
    # An index lies beside its first file, whose name tells how far up its root is.
    root = folder.rsplit("/", decoded[0].count("/") + 1)[0] + "/" if folder else request.root
    return [root + name for name in decoded]
