"""Finds a shard's existing index, and compares its rows with those of a new scan."""

from __future__ import annotations

import contextlib

from tfd import _core
from tfd._formats.format import Format, RecordRanges
from tfd._index import naming, neighbours, published
from tfd._index.config import IndexConfig
from tfd._index.container import ForeignFile
from tfd._index.layout import Index
from tfd._inputs.resolve import Files
from tfd._storage.store import Location
from tfd._tools.report import Problem
from tfd.errors import InputError


def existing_index(config: IndexConfig, problems: list[Problem]) -> Index | None:
    """Return the first valid index of these files, fresh or not. Add damaged ones to `problems`."""
    for url in naming.published_urls(config):
        published.fetch(url, again=True)
    for path in [path for places in naming.local_paths(config) for path in places]:
        try:
            index = Index(path)
            if not index.is_for(config):
                raise ForeignFile("it is for other files or another key")
            if index.is_valid():
                return index
        except (ForeignFile, OSError) as error:
            if path == config.index_file:
                raise InputError(
                    f"Cannot compare the data with {path}: {getattr(error, 'strerror', error)}."
                ) from None
            continue
        except _core.IndexFault:
            pass
        problems.append(Problem(path, None, None, "the index is damaged. `tfd prebuild` rebuilds it"))
    return None


def indexed_extents(source: Location, format: Format) -> RecordRanges | None:
    """Return a file's rows from its own index, or else from the newest one of a dataset that includes it."""
    config = IndexConfig.of(Files([source], format))
    with contextlib.suppress(_core.IndexFault):
        if index := existing_index(config, []):
            return format.ranges(index.part(0).section)
    for index, covered in neighbours.open_each(config, neighbours.relatives(config)):
        with contextlib.suppress(_core.IndexFault):
            if source.text in covered:
                return format.ranges(index.part(covered.index(source.text)).section)
    return None
