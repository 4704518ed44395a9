"""Chooses a node's samples by their keys alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfd import _core
from tfd._order.shuffles import derive
from tfd._read.columns.reading import Query
from tfd._read.views.files import FileNode
from tfd._read.views.flattening import picked
from tfd._read.views.node import Node, in_chunks, walk
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray


def key_hashes(node: Node) -> NDArray[np.uint64]:
    hashes = np.empty(node.length, np.uint64)
    for positions in in_chunks(node.length):
        hashes[positions] = _core.hash_keys(node.keys(positions))
    return hashes


def unique(node: Node) -> Node:
    """Return the node without the samples whose key finds another one."""
    nodes = list(walk(node))
    if not any(len(each.children) > 1 or each.repeats_keys() for each in nodes):
        return node
    for each in nodes:
        if isinstance(each, FileNode):
            each.repeats_reported = True  # The caller knows.
    hashes = key_hashes(node)
    ordered = np.sort(hashes)
    doubtful = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
    kept = np.ones(node.length, bool)
    kept[doubtful] = node.find(node.keys(doubtful)) == doubtful
    return node if kept.all() else picked(node, np.flatnonzero(kept))


def _value_hashes(node: Node, name: str) -> NDArray[np.uint64]:
    """Hash a feature's values as if they were keys."""
    column = node.column(Query(name), None)
    if not node.length:
        return np.empty(0, np.uint64)
    values = column.reshape(-1) if isinstance(column, np.ndarray) else np.empty(0)
    if len(values) != node.length or not isinstance(values[0], (bytes, str, np.integer)):
        raise SchemaError(f"split needs one text or integer in each sample's {name!r}. Name another feature.")
    chunks = (values[positions].tolist() for positions in in_chunks(node.length))
    return np.concatenate(
        [_core.hash_keys(c if values.dtype == object else list(map(str, c))) for c in chunks]
    )


def split(node: Node, shares: Sequence[float], seed: int, on: str | None) -> list[Node]:
    """Divide a node by its keys. Which part a key and a seed give is a stored format: never change it."""
    try:
        hashes = key_hashes(node) if on is None else _value_hashes(node, on)
    except SchemaError as error:
        if on is not None:
            raise
        raise SchemaError(
            "split needs a key for each sample, or on= with a stored feature that identifies it, such as an "
            f"id or a file name. Without either, take slices. {error}"
        ) from None
    hashes ^= np.uint64(derive("split", seed))
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # From SplitMix64.
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)
    ends = np.cumsum(shares)
    parts = np.searchsorted(ends / ends[-1], (hashes >> np.uint64(11)) / 2.0**53, "right")
    return [picked(node, np.flatnonzero(parts == number)) for number in range(len(shares))]
