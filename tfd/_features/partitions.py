"""Turns a RaggedFeature's partitions, which count within each record, into offsets over a whole batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features import specs
from tfd._features.ragged import offsets_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Ints = NDArray[np.int64]

_MAX_ROWS = 1 << 28


class BadPartition(Exception):
    """A group's partition does not fit its items. The arguments are the group's number and its item count."""


def _require(valid: NDArray[Any], counts: Ints, groups: Ints | None = None) -> None:
    if not valid.all():
        first = int(valid.argmin())
        group = first if groups is None else int(groups[first])
        raise BadPartition(group, int(counts[group]))


def split_uniformly(length: int, bounds: Ints) -> Ints:
    """Convert group `bounds`, counted in items, to bounds counted in rows of `length` items."""
    counts = np.diff(bounds)
    _require(counts % length == 0 if length else counts == 0, counts)
    return bounds // max(length, 1)


def split(partition: specs.KeyedPartition, numbers: Ints, ends: Ints, bounds: Ints) -> tuple[Ints, Ints]:
    """Split the items that `bounds` group into rows, by each group's `numbers`, which `ends` delimit.

    Returns the rows' offsets in items, and the groups' bounds in rows.
    """
    counts, sizes = np.diff(bounds), np.diff(ends)
    groups = np.repeat(np.arange(len(counts)), sizes)
    if isinstance(partition, specs.ValueRowIds):
        return _split_by_ids(numbers, ends, counts, groups)
    _require((numbers >= 0) & (numbers <= counts[groups]), counts, groups)
    _require((sizes > 0) | (counts == 0), counts)
    filled = np.flatnonzero(sizes)
    firsts, lasts = ends[filled], ends[filled + 1] - 1
    if isinstance(partition, specs.RowLengths):
        offsets = offsets_of(numbers)
        _require(np.diff(offsets[ends]) == counts, counts)
        return offsets, ends
    starts = numbers + bounds[groups]
    _require(np.diff(starts) >= 0, counts, groups)
    if not isinstance(partition, specs.RowLimits):
        _require(numbers[firsts] == 0, counts, filled)
    if not isinstance(partition, specs.RowStarts):
        _require(numbers[lasts] == counts[filled], counts, filled)
    if isinstance(partition, specs.RowLimits):
        return np.append(0, starts), ends
    if isinstance(partition, specs.RowSplits):
        starts, ends = np.delete(starts, lasts), offsets_of(np.maximum(sizes - 1, 0))
    return np.append(starts, bounds[-1]), ends


def _split_by_ids(ids: Ints, ends: Ints, counts: Ints, groups: Ints) -> tuple[Ints, Ints]:
    _require(np.diff(ends) == counts, counts)
    _require((ids >= 0) & (ids < _MAX_ROWS), counts, groups)
    _require((np.diff(ids) >= 0) | (np.diff(groups) > 0), counts, groups)
    rows = np.zeros_like(counts)
    rows[counts > 0] = ids[ends[1:][counts > 0] - 1] + 1
    row_bounds = offsets_of(rows)
    _require(row_bounds[1:] <= _MAX_ROWS, counts)
    return offsets_of(np.bincount(ids + row_bounds[groups], minlength=row_bounds[-1])), row_bounds
