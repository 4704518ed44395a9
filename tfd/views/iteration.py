"""A node's samples in order, read a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tfd.errors import CorruptDataError, Error
from tfd.index.source import Source
from tfd.storage.damage import damage_of
from tfd.views.node import Draw, Node

_BATCH_BYTES = 2 << 20
_BATCH_SAMPLES = 256


def _mean_bytes(source: Source) -> int:
    size = source.attempt(lambda: int(source.index.shards["inflated"].sum()))
    return size // max(1, source.counts["rows"])


def sample_bytes(node: Node) -> int:
    """The mean size of a record, in the source where that is largest."""
    return max([1, *map(_mean_bytes, node.sources())])


def iterate(node: Node, draw: Draw) -> Iterator[Any]:
    step = max(1, min(_BATCH_SAMPLES, _BATCH_BYTES // sample_bytes(node)))
    for start in range(0, node.length, step):
        stop = min(node.length, start + step)
        try:
            samples = node.samples(np.arange(start, stop, dtype=np.int64), draw)
        except Error:
            # One at a time, the samples before the bad one still arrive.
            samples = _one_by_one(node, range(start, stop), draw)
        yield from samples


def _one_by_one(node: Node, positions: range, draw: Draw) -> Iterator[Any]:
    for position in positions:
        try:
            sample = node.sample(position, draw)
        except CorruptDataError as error:
            owner = next((source for source in node.sources() if error.path in source.request.paths), None)
            if owner is None or owner.request.on_corrupt != "skip":
                raise
            owner.skipped.count(damage_of(error))
        else:
            yield sample
