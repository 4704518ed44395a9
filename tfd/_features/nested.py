"""One parsed feature of a batch, and its three forms: a column, a list of samples, and an Arrow array."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._features.ragged import Ragged, Steps, as_steps, has_steps, unchecked_ragged
from tfd._features.sparse import Sparse, from_rows
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Uniform(NamedTuple):
    """A level of `rows` rows of `length` items each."""

    rows: int
    length: int


class Coordinates(NamedTuple):
    """Where each value of a SparseFeature lies within its record."""

    axes: list[NDArray[np.int64]]
    size: tuple[int, ...]
    order: NDArray[np.int64] | None  # The stored value that belongs to each coordinate, if they were sorted.


class Nested(NamedTuple):
    """Flat values, and the levels that group them, innermost first. A level is Uniform, or is offsets.

    The last level's rows are the records; with no levels, the values are.
    """

    values: Any
    levels: list[Uniform | NDArray[Any]]
    padding: Any = None  # What to pad the records' rows with in a column, if they are to be padded.
    absent: NDArray[np.int64] | None = None  # The records that are null in Arrow.
    coordinates: Coordinates | None = None
    missing: NDArray[np.uint8] | None = None  # For a Ragged column.
    shape: tuple[int, ...] = ()  # With one -1: each record is an array of this shape, though a column is not.
    step_ndim: int | None = None  # For a feature list whose steps have one shape.

    def _sparse(self, at: Coordinates) -> Sparse:
        values = self.values if at.order is None else self.values[at.order]
        return from_rows(np.diff(self.levels[0]), at.axes, values, at.size)

    def _unpadded(self) -> Any:
        grouped = as_steps(self.values, self.step_ndim)
        for level in self.levels:
            if not isinstance(level, Uniform):
                grouped = unchecked_ragged(grouped, level)
            elif isinstance(grouped, Ragged):
                grouped = unchecked_ragged(
                    grouped, np.arange(level.rows + 1, dtype=grouped.offsets.dtype) * level.length
                )
            else:
                grouped = grouped.reshape(level + grouped.shape[1:])
        return grouped

    def column(self) -> Any:
        """Return an array, a Ragged or a Sparse with a row for each record."""
        if self.coordinates:
            return self._sparse(self.coordinates)
        grouped = self._unpadded()
        if self.missing is not None:
            grouped.missing = self.missing
        return grouped if self.padding is None else grouped.to_padded(value=self.padding)

    def samples(self) -> list[Any]:
        """Return each record's value. Bytes come in lists, as PyTorch cannot collate object arrays."""
        if self.coordinates:
            return list(self._sparse(self.coordinates))
        grouped = self._unpadded()
        if -1 in self.shape[1:]:
            rows = np.split(self.values, _value_offsets(self.levels)[1:])[:-1]
            return [row.reshape(self.shape) for row in rows]
        if self.values.dtype != object:
            return list(grouped)
        if not isinstance(grouped, Ragged):
            return list(grouped.tolist())
        rows = grouped.to_list()
        return list(map(Steps, rows)) if has_steps(grouped.values) else rows

    def arrow(self, pa: Any) -> Any:
        """Return an Arrow array that shares the values' memory. Bytes must be given as (offsets, data)."""
        if isinstance(self.values, tuple):
            offsets, data = self.values
            buffers = [None, pa.py_buffer(_offsets32(offsets)), pa.py_buffer(data)]
            array = pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
        elif self.values.dtype.kind == "c":  # Arrow has no complex numbers, nor bfloat16.
            pairs = self.values.view(self.values.real.dtype)
            array = Nested(pairs, [Uniform(len(self.values), 2)]).arrow(pa)
        elif self.values.dtype.kind not in "iuf":
            array = pa.array(self.values if self.values.dtype == bool else self.values.astype(np.float32))
        else:
            kind = pa.from_numpy_dtype(self.values.dtype)
            array = pa.Array.from_buffers(kind, len(self.values), [None, pa.py_buffer(self.values)])
        if at := self.coordinates:
            levels = [Uniform(len(array), len(at.axes)), *self.levels]
            indices = Nested(np.column_stack(at.axes).ravel(), levels).arrow(pa)
            values = wrap_in_lists(pa, array if at.order is None else array.take(at.order), self.levels)
            mask = None if self.absent is None else pa.array(np.isin(np.arange(len(values)), self.absent))
            return pa.StructArray.from_arrays([indices, values], ["indices", "values"], mask=mask)
        return with_nulls(pa, wrap_in_lists(pa, array, self.levels), self.absent)


def _value_offsets(levels: list[Uniform | NDArray[Any]]) -> NDArray[Any]:
    """Return where each record's values start and end. The last level must be Uniform."""
    offsets = np.arange(levels[-1][0] + 1)
    for level in reversed(levels):
        offsets = offsets * level.length if isinstance(level, Uniform) else level[offsets]
    return offsets


def with_nulls(pa: Any, array: Any, rows: NDArray[np.int64] | None) -> Any:
    """Return an unsliced Arrow array with these rows null. It shares the values' memory."""
    if rows is None:
        return array
    valid = np.ones(len(array), bool)
    valid[rows] = False
    bitmap = pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [bitmap, *array.buffers()[1 : array.type.num_buffers]]
    children = [array.values] if array.type.num_fields else None
    return pa.Array.from_buffers(array.type, len(array), buffers, children=children)


def wrap_in_lists(pa: Any, array: Any, levels: list[Uniform | NDArray[Any]]) -> Any:
    """Group an Arrow array of values into nested lists, one for each level."""
    for level in levels:
        if isinstance(level, Uniform):
            kind, rows, buffers = pa.list_(array.type, level.length), level.rows, [None]
        else:
            kind, rows = pa.list_(array.type), len(level) - 1
            buffers = [None, pa.py_buffer(_offsets32(level))]
        array = pa.Array.from_buffers(kind, rows, buffers, children=[array])
    return array


def _offsets32(offsets: NDArray[Any]) -> NDArray[np.int32]:
    if offsets[-1] >= 2**31:
        raise SchemaError("One column of a batch is beyond Arrow's 2 GiB. Use a smaller batch_size.")
    return offsets.astype(np.int32, copy=False)


def uniform_levels(rows: int, shape: tuple[int, ...]) -> list[Uniform | NDArray[Any]]:
    """Return the levels that group flat values into `rows` arrays of this shape."""
    levels: list[Uniform | NDArray[Any]] = []
    for length in shape:
        levels.insert(0, Uniform(rows, length))
        rows *= length
    return levels


def to_columns(parsed: dict[str, Nested]) -> dict[str, Any]:
    return {name: nested.column() for name, nested in parsed.items()}


def to_sample(parsed: dict[str, Nested]) -> dict[str, Any]:
    """Return the one record that was parsed."""
    return {name: nested.samples()[0] for name, nested in parsed.items()}
