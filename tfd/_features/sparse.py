"""Arrays of which only some elements are stored."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.ragged import Ragged, as_array, unchecked_ragged

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


class Sparse:
    """A sparse array with the fields of `tf.SparseTensor`. In a batch, the first axis is the record.

    Args:
        indices: The coordinates of each value, as integers of shape `[values, axes]`.
        values: One value for each row of `indices`.
        dense_shape: The shape of the whole array.

    Raises:
        ValueError: The shapes of the three do not fit one another.
    """

    __slots__ = ("dense_shape", "indices", "values")

    def __init__(self, indices: ArrayLike, values: Any, dense_shape: ArrayLike) -> None:
        self.indices: NDArray[np.int64] = np.asarray(indices, np.int64)
        self.values: NDArray[Any] = as_array(values)
        self.dense_shape: NDArray[np.int64] = np.array(dense_shape, np.int64)
        if self.indices.ndim != 2 or self.indices.shape != self.values.shape + self.dense_shape.shape:
            raise ValueError("indices need a row for each value, and a column for each axis of dense_shape")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.dense_shape.tolist())

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def _check_bounds(self, axes: slice) -> None:
        outside = ((self.indices < 0) | (self.indices >= self.dense_shape))[:, axes].any(axis=1)
        if outside.any():
            raise ValueError(
                f"The index {self.indices[outside.argmax()].tolist()} is outside the shape {self.shape}. "
                "Check the size of the SparseFeature."
            )

    def _rows(self) -> Ragged:
        """Return the numbers of the values in each row."""
        self._check_bounds(slice(1))
        order = np.argsort(self.indices[:, 0], kind="stable")
        return unchecked_ragged(order, np.searchsorted(self.indices[order, 0], np.arange(len(self) + 1)))

    def _row(self, taken: NDArray[np.int64]) -> Any:
        row = Sparse(self.indices[taken, 1:], self.values[taken], self.dense_shape[1:])
        if row.shape:
            return row
        return row.values[-1] if len(taken) else row.to_dense()[()]

    def __getitem__(self, item: Any) -> Any:
        """Return one row, or a Sparse of the rows that a slice, a list of numbers or a mask selects."""
        if not isinstance(item, slice) and not np.ndim(item):
            return self._row(np.flatnonzero(self.indices[:, 0] == range(len(self))[operator.index(item)]))
        rows = self._rows()[item]
        return from_rows(
            rows.lengths, self.indices[rows.values, 1:].T, self.values[rows.values], self.shape[1:]
        )

    def __iter__(self) -> Iterator[Any]:
        return map(self._row, self._rows())

    def to_dense(self, default_value: Any = None) -> NDArray[Any]:
        """Return the whole array. Of values with the same index, the last counts.

        Args:
            default_value: What the other elements hold, by default 0 or `b""`.

        Raises:
            ValueError: An index is outside `dense_shape`.
        """
        self._check_bounds(slice(None))
        dense = np.empty(self.shape, self.dtype)
        dense.fill((b"" if self.dtype == object else 0) if default_value is None else default_value)
        if len(self.values):
            dense[tuple(self.indices.T)] = self.values
        return dense

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sparse):
            return NotImplemented
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in self.__slots__)

    __hash__ = None  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return Sparse, (self.indices, self.values, self.dense_shape)

    def __repr__(self) -> str:
        return f"<Sparse: shape {self.shape}, {len(self.values)} values of {self.dtype}>"


def from_rows(lengths: ArrayLike, axes: Iterable[Any], values: Any, size: Sequence[int]) -> Sparse:
    """Make a batch from each row's number of values, and their coordinates on each further axis."""
    counts = np.asarray(lengths, np.int64)
    rows = np.repeat(np.arange(len(counts)), counts)
    return Sparse(np.column_stack([rows, *axes]), values, (len(counts), *size))


def sorting_order(axes: list[Any], offsets: Any, size: tuple[int, ...]) -> NDArray[np.int64] | None:
    """Return the stable order that sorts each row's values by coordinates. None if they are sorted."""
    falls = np.zeros(offsets[-1] + 1, bool)
    for axis in reversed(axes):
        falls[1:-1] = (axis[1:] < axis[:-1]) | (falls[1:-1] & (axis[1:] == axis[:-1]))
    falls[offsets] = False
    if not falls.any():
        return None
    rows = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    try:
        # One number for each value, which ends in its position, sorts many times faster than `lexsort`.
        span = 1 << len(rows).bit_length()
        keys = np.ravel_multi_index((rows, *axes, np.arange(len(rows))), (len(offsets), *size, span))
    except ValueError:  # An index is outside the size, or the numbers would pass int64.
        return np.lexsort([*axes[::-1], rows])
    return np.sort(keys) & (span - 1)


def stack(rows: Sequence[Sparse]) -> Sparse:
    """Make a batch of arrays of one shape and dtype."""
    indices, values = np.concatenate([r.indices for r in rows]), np.concatenate([r.values for r in rows])
    return from_rows([len(row.values) for row in rows], indices.T, values, rows[0].shape)


def concatenate(parts: Sequence[Sparse]) -> Sparse:
    """Put batches end to end. Their rows have one shape and dtype."""
    whole, sizes = stack(parts), list(map(len, parts))
    indices = whole.indices[:, 1:].copy()
    indices[:, 0] += np.cumsum([0, *sizes])[whole.indices[:, 0]]
    return Sparse(indices, whole.values, (sum(sizes), *parts[0].shape[1:]))


def spread(batch: Sparse, present: NDArray[np.bool_]) -> Sparse:
    """Move the rows to the places where `present` is true. The other rows are empty."""
    rows = np.flatnonzero(present)[batch.indices[:, 0]]
    indices = np.column_stack([rows, batch.indices[:, 1:]])
    return Sparse(indices, batch.values, (len(present), *batch.shape[1:]))


def unflatten(batch: Sparse, shape: tuple[int, ...]) -> Sparse:
    """Replace the first axis with these."""
    outer = np.unravel_index(batch.indices[:, 0], shape) if shape else ()
    return Sparse(np.column_stack([*outer, batch.indices[:, 1:]]), batch.values, (*shape, *batch.shape[1:]))
