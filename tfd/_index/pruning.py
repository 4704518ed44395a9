"""`prebuild --prune`: removes what tfd has stored about data that is gone, and superseded indexes.

Indexes hold keys and pieces of compressed shards, and companions hold values. None may outlive its records.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import numpy as np

from tfd import _core
from tfd._formats import FORMATS
from tfd._index import naming, published, retention
from tfd._index.container import ForeignFile
from tfd._index.freshness import unchanged_shards
from tfd._index.layout import Index
from tfd._index.request import Request, cache_of, cached_copy
from tfd._storage.store import Location, stat_many

_SUFFIXES = tuple(format.index_suffix for format in FORMATS)


def prune(request: Request, path: str) -> list[str]:
    """Prune the folders of the data whose fresh index is at `path`, and the cache. Returns what went."""
    urls = dict(_fetch_published(request))
    near = retention.older(request, naming.indexes_near(request), guess=True)
    others = [old for old in near if old.path != path]
    live, going = {path: request}, []
    for old in others:
        with contextlib.suppress(OSError, _core.IndexFault):  # Its files cannot be checked just now.
            if _is_outdated(old.path, old.request):
                going.append(old.path)
            else:
                live[old.path] = old.request
    removed = retention.unlink(going)
    removed += retention.unlink(list(_outdated_companions(request, live)))
    for url in (urls[copy] for copy in list(removed) if copy in urls):
        url.remove()
        removed.append(url.text)
    superseded = [old for old in others if retention.supersedes(request, old)]
    return removed + retention.remove(superseded, request, path)


def _fetch_published(request: Request) -> Iterator[tuple[str, Location]]:
    """Copy tfd's files from beside remote data to the cache, to judge them. Yields each with its URL."""
    for shard in {shard.folder: shard for shard in request.paths}.values():
        if shard.store.can_list and not shard.store.is_mounted:
            for url in shard.store.list(shard.sibling("")).files:
                if url.name.endswith(_SUFFIXES) and published.fetch(url, again=True) != published.FOREIGN:
                    yield cached_copy(url), url


def _is_outdated(path: str, request: Request) -> bool:
    """Return whether any of an index's files has been removed or rewritten."""
    if any(map(retention.is_gone, request.paths)):
        return True
    try:
        return len(unchanged_shards(Index(path), dict(enumerate(request.paths)))) < len(request.paths)
    except FileNotFoundError:
        return not request.paths[0].store.is_mounted  # A local one is a broken link, and may come back.


def _outdated_companions(request: Request, live: dict[str, Request]) -> Iterator[str]:
    """Yield the companions that hold anything but what the `live` indexes' shards hold now."""
    contents, parts = set(), set()
    for path, theirs in live.items():
        index = Index(path)
        contents.add(index.content)
        # Some stores give another version in a listing.
        infos = stat_many([shard.with_path(shard.path) for shard in theirs.paths])
        for prefix in index.tables:
            for shard, count in enumerate(np.diff(index.starts(prefix + "rows")).tolist()):
                digest = retention.part_digest(index.shard_facts(prefix, shard), count)
                parts.add((digest, infos[shard].version))
    folders = [
        at for folder in {shard.folder for shard in request.paths} for at in (folder, cache_of(folder))
    ]
    found = [each for folder in folders for each in retention.companions(folder)]
    unjudged = set(_contents(folders, {stem for _, stem in found})) - contents
    for file, _ in found:
        with contextlib.suppress(_core.IndexFault):
            content = file.array("recipe", "u1").tobytes().split(b" ")[1].decode()
            if retention.PARTS in file.sections:  # It is worth keeping for a dataset that has only grown.
                is_current = {
                    row[:2] for row in file.array(retention.PARTS, retention.PART).tolist()
                } <= parts
            else:
                is_current = content in contents
            if is_current or content in unjudged:
                continue
        yield file.path


def _contents(folders: list[str], stems: set[str]) -> Iterator[str]:
    """Yield the digests of all indexes there, also those of another format or under a name of the user's."""
    for folder in folders:
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                if name.endswith(_SUFFIXES) or name in stems or f"_{name}" in stems:
                    with contextlib.suppress(OSError, ForeignFile, _core.IndexFault):
                        yield Index(folder + name).content
