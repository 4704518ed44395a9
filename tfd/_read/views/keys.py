"""Chooses a node's samples by their keys alone."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfd import _core
from tfd._order.shuffles import derive
from tfd._read.columns.reading import Query
from tfd._read.views.files import FileNode
from tfd._read.views.flattening import picked
from tfd._read.views.mixing import Resampled
from tfd._read.views.node import Node, in_chunks, walk
from tfd.errors import InputError, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_HASHES_CHECKED = 1 << 20


def key_hashes(node: Node) -> NDArray[np.uint64]:
    hashes = np.empty(node.length, np.uint64)
    for positions in in_chunks(node.length):
        hashes[positions] = _core.hash_keys(node.keys(positions))
    return hashes


def hidden_by_repeats(node: Node) -> NDArray[np.int64]:
    """Return the positions of the samples whose key finds another one."""
    nodes = list(walk(node))
    if not any(len(each.children) > 1 or each.repeats_keys() for each in nodes):
        return np.empty(0, np.int64)
    for each in nodes:
        if isinstance(each, FileNode):
            each.repeats_reported = True  # The caller knows.
    hashes = key_hashes(node)
    ordered = np.sort(hashes)
    doubtful = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
    return doubtful.compress(node.find(node.keys(doubtful)) != doubtful)


def unique(node: Node) -> Node:
    hidden = hidden_by_repeats(node)
    return picked(node, np.delete(np.arange(node.length), hidden)) if len(hidden) else node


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


def split(node: Node, shares: Sequence[float], seed: int, on: str | None, rescale: bool) -> list[Node]:
    """Divide a node by its keys. Which part a key and a seed give is a stored format: never change it."""
    if any(isinstance(each, Resampled) for each in walk(node)):
        raise SchemaError(
            "A resampled mix has other samples in each epoch. Split the datasets, then mix them."
        )
    try:
        hashes = key_hashes(node) if on is None else _value_hashes(node, on)
    except SchemaError as error:
        if on is not None:
            raise
        raise SchemaError(
            "split needs a key for each sample, or on= with a stored feature that identifies it, such as an "
            f"id or a file name. Without either, take slices of the dataset. {error}"
        ) from None
    hashes ^= np.uint64(derive("split", seed))
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # From SplitMix64.
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)
    # A part of an earlier split has only some of the hashes, so the fractions divide those.
    low, high = node.splits().get((seed, on), (0.0, 1.0)) if rescale else (0.0, 1.0)
    ends = np.cumsum(shares)
    ends = low + (high - low) * (ends / ends[-1])
    places = (hashes >> np.uint64(11)) / 2.0**53
    parts = np.searchsorted(ends[:-1], places, "right")
    if rescale:
        _refuse_skew(places, ends, shares, seed)
    views = [picked(node, np.flatnonzero(parts == number)) for number in range(len(shares))]
    for view, edges in zip(views, itertools.pairwise([low, *ends.tolist()]), strict=True):
        view.traits = view.traits._replace(splits=node.splits() | {(seed, on): edges})
    return list(views)


def _refuse_skew(
    places: NDArray[np.float64], ends: NDArray[np.float64], shares: Sequence[float], seed: int
) -> None:
    """Notice data that was split with this seed and then saved, as its hashes are far from even."""
    distinct = np.unique(places[:: 1 + len(places) // _HASHES_CHECKED])
    counts = np.bincount(np.searchsorted(ends[:-1], distinct, "right"), minlength=len(shares))
    expected = len(distinct) * np.array(shares)
    # Bernstein's bound: chance alone does this less than once in 10**9 times.
    excess = np.abs(counts - expected) - (15 + np.sqrt(44 * expected * (1 - np.array(shares))))
    if excess[worst := int(excess.argmax())] > 0:
        raise InputError(
            f"A part would get {counts[worst] / len(distinct):.1%} of the keys, and not {shares[worst]:.1%}, "
            f"since they come from an earlier split with the seed {seed}. Pass another seed, or "
            "rescale=False to give each key the part that it has in the whole data."
        )
