"""The names and folders of an index and its companions."""

from __future__ import annotations

import json
import os
import re

from tfd._index.config import IndexConfig, cache_of, cached_copy, short_digest
from tfd._inputs.names import format_by_name
from tfd._storage.store import Location

_EXTENSIONS = re.compile(r"(?:\.[a-z][a-z0-9]*){1,2}(?=(?:-\d+(?:-of-\d+)?)?\Z)", re.IGNORECASE)

# Leaves room, within a name's 255 bytes, for a digest, a suffix and ".lock".
_STEM_BYTES = 200


def stem_of(path: str) -> str:
    stem = os.path.splitext(path.rpartition("/")[2])[0]
    return os.fsdecode(os.fsencode(stem)[:_STEM_BYTES])


def prefix(config: IndexConfig) -> str:
    """Return what the names of tfd's files beside these shards start with.

    Shards without a data suffix are selected by how their names start, as in `part-*`, so tfd's files must
    start otherwise. Hadoop and Spark skip names that start with an underscore.
    """
    extensions = _EXTENSIONS.search(config.paths[0].name)
    return "" if extensions and format_by_name(extensions[0]) else "_"


def names(config: IndexConfig) -> list[str]:
    """List the usual name and the one for when that is taken, then the same without the prefix, if any.

    An index is read under any of them, and written under the first two.
    """
    stem, suffix = stem_of(config.texts[0]), config.format.index_suffix
    if len(config.paths) > 1:
        stem = config.format.index_stem(stem, config.texts)
    plain = [stem + suffix, f"{stem}.{short_digest(config.names, json.dumps(config.key).encode())}{suffix}"]
    return [start + name for name in plain] + plain if (start := prefix(config)) else plain


def published_urls(config: IndexConfig) -> list[Location]:
    """List the URLs at which a remote index may lie."""
    first = config.paths[0]
    if config.index_file is not None:
        return [] if config.published is None else [config.published]
    return [] if first.store.is_mounted else [first.sibling(name) for name in names(config)]


def local_paths(config: IndexConfig) -> tuple[list[str], list[str]]:
    """List the local paths to try in order: those beside the data, then those in the cache."""
    if config.index_file is not None:
        return [config.index_file], []
    if urls := published_urls(config):
        return [], list(map(cached_copy, urls))
    beside, own = config.paths[0].folder, names(config)
    return [beside + name for name in own], [cache_of(beside) + own[-1]]


def companion_stem(index_path: str) -> str:
    """Return how the names of an index's companions start."""
    return os.path.basename(index_path).removesuffix(".index")[:180]


def companion_prefix(config: IndexConfig, index_path: str) -> str:
    """Return how the names that an index's companions are written under start."""
    stem = companion_stem(index_path)
    return stem if stem.startswith("_") else prefix(config) + stem
