"""Rows of different lengths."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features import exact
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray


# In `Ragged.missing`, the record lacks the feature, or has it with no type.
ABSENT, UNTYPED = 1, 2
_LONG_ROW = 1024  # Rows of more values are faster to copy one by one than through a mask.


class Ragged:
    """Rows of different lengths. Row `i` is `values[offsets[i]:offsets[i + 1]]`.

    Args:
        values: All rows' values end to end, as an array, a list or another Ragged.
        offsets: Integers that rise from 0 to `len(values)`, one more than there are rows.

    Raises:
        ValueError: The offsets do not fit the values.
    """

    __slots__ = ("missing", "offsets", "values")

    def __init__(self, values: NDArray[Any] | Ragged | Sequence[Any], offsets: ArrayLike) -> None:
        self.values: Any = values if isinstance(values, (np.ndarray, Ragged)) else as_array(values)
        self.offsets: NDArray[Any] = np.asarray(offsets)
        # Why each parsed row is empty, so that it is written back as it was. 0 is a stored list.
        self.missing: NDArray[np.uint8] | None = None
        ends = self.offsets
        if ends.ndim != 1 or ends.dtype.kind not in "iu" or not len(ends):
            raise ValueError("offsets are a list of integers, one more than there are rows")
        if ends[0] != 0 or ends[-1] != len(self.values) or (ends[1:] < ends[:-1]).any():
            raise ValueError(f"offsets must rise from 0 to the number of values, {len(self.values)}")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, item: Any) -> Any:
        """Return one row, or a Ragged of the rows that a slice, a list of numbers or a mask selects."""
        if isinstance(item, slice) and item.step in (None, 1):
            start, stop, _ = item.indices(len(self))
            offsets = self.offsets[start : max(start, stop) + 1]
            return self._rows(item, self.values[offsets[0] : offsets[-1]], offsets - offsets[0])
        if isinstance(item, slice) or np.ndim(item):
            rows = np.arange(len(self))[item if isinstance(item, slice) or len(item) else slice(0)]
            lengths = self.lengths[rows]
            offsets = offsets_of(lengths).astype(self.offsets.dtype)
            taken = np.repeat(self.offsets[rows] - offsets[:-1], lengths) + np.arange(offsets[-1])
            return self._rows(rows, self.values[taken], offsets)
        row = range(len(self))[operator.index(item)]
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def _rows(self, rows: Any, values: Any, offsets: NDArray[Any]) -> Ragged:
        return unchecked_ragged(values, offsets, missing=None if self.missing is None else self.missing[rows])

    def __iter__(self) -> Iterator[Any]:
        values = self.values
        return (values[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist()))

    @property
    def lengths(self) -> NDArray[Any]:
        """Each row's length."""
        lengths: NDArray[Any] = self.offsets[1:] - self.offsets[:-1]
        return lengths

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.values.dtype
        return dtype

    def to_list(self) -> list[Any]:
        """Return the rows as nested Python lists."""
        flat = self.values.to_list() if isinstance(self.values, Ragged) else self.values.tolist()
        return [flat[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]

    def to_padded(
        self, length: int | None = None, value: Any = 0, dtype: DTypeLike | None = None, *, mask: bool = False
    ) -> Any:
        """Return a dense array. Deeper levels are padded to their longest row.

        Args:
            length: Rows are cut or padded to this. By default, it is the longest row's length.
            value: The padding. For bytes, the default is `b""`.
            dtype: The result's dtype. By default, that of the values.
            mask: Return (array, mask). The mask has the ragged axes, and is False at the padding.
        """
        if mask:
            return self.to_padded(length, value, dtype), self._trues().to_padded(length)
        if self.dtype == object and type(value) is int and value == 0:
            value = b""
        values = self.values.to_padded(None, value, dtype) if isinstance(self.values, Ragged) else self.values
        lengths = self.lengths
        longest = int(lengths.max(initial=0))
        width = longest if length is None else operator.index(length)
        padded = np.empty((len(self), width, *values.shape[1:]), values.dtype if dtype is None else dtype)
        padded = as_steps(padded, step_ndim(values))
        if padded.dtype.kind in "biuf" and not exact.holds(padded.dtype, np.asarray(value)):
            raise ValueError(f"{padded.dtype} cannot hold the padding {value!r}. Pass a dtype that can.")
        if len(values) > _LONG_ROW * len(self) and padded.dtype != object:
            for out, start, size in zip(padded, self.offsets.tolist(), lengths.tolist(), strict=False):
                out[:size], out[size:] = values[start : start + min(size, width)], value
            return padded
        padded.fill(value)
        if width < longest:
            values = values[np.arange(len(values)) - np.repeat(self.offsets[:-1], lengths) < width]
        padded[np.arange(width) < lengths[:, None]] = values
        return padded

    def _trues(self) -> Ragged:
        values = self.values._trues() if isinstance(self.values, Ragged) else np.ones(len(self.values), bool)
        return unchecked_ragged(values, self.offsets)

    def __eq__(self, other: object) -> bool:
        return self.to_list() == other.to_list() if isinstance(other, Ragged) else NotImplemented

    __hash__ = None  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.values, self.offsets), (None, {"missing": self.missing})

    def __repr__(self) -> str:
        return f"<Ragged: {len(self)} rows, {len(self.values)} values of {self.dtype}>"


class Steps(list[Any]):
    """One sample's feature list of bytes. The writers keep its steps, where they flatten a plain list."""


class StepArray(np.ndarray[Any, Any]):
    """A feature list of one shape, or a batch of them. It keeps its steps while it keeps its axes."""

    step_ndim: int | None

    def __array_finalize__(self, source: Any) -> None:
        self.step_ndim = getattr(source, "step_ndim", None)

    def __array_wrap__(self, array: Any, *arguments: Any) -> Any:
        return super().__array_wrap__(array, *arguments) if array.ndim else array[()]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return as_steps, (np.asarray(self), self.step_ndim)


def as_steps(array: Any, step_ndim: int | None) -> Any:
    """Mark an array or a tensor as holding steps of so many axes, unless that is None."""
    if step_ndim is not None:
        array = array.view(StepArray) if isinstance(array, np.ndarray) else array
        array.step_ndim = step_ndim
    return array


def step_ndim(value: Any) -> int | None:
    return getattr(value, "step_ndim", None)


def has_steps(value: Any, batch_axes: int = 0) -> bool:
    """Return whether a value is a feature list, or with `batch_axes` an array of them."""
    if (ndim := step_ndim(value)) is not None:
        return bool(value.ndim == batch_axes + 1 + ndim)
    return not batch_axes and isinstance(value, (Ragged, Steps))


class TensorRagged(Ragged):
    """A Ragged of PyTorch tensors. It keeps its offsets in NumPy too, so that slicing needs no sync."""

    __slots__ = ("_host_offsets", "_offsets")
    _offsets: Any

    @property
    def offsets(self) -> Any:
        self._offsets = self._offsets.to(self.device)
        return self._offsets

    @offsets.setter
    def offsets(self, offsets: Any) -> None:
        host = np.asarray(offsets)
        self._host_offsets = np.require(host, np.int32 if host.dtype == np.int32 else np.int64, ["C", "W"])
        self._offsets = sys.modules["torch"].from_numpy(self._host_offsets)

    @property
    def device(self) -> Any:
        return self.values.device

    def __getitem__(self, item: Any) -> Any:
        item = item.cpu().numpy() if hasattr(item, "cpu") else item
        rows = unchecked_ragged(self.values, self._host_offsets, missing=self.missing)[item]
        if type(rows) is not Ragged:
            return rows
        return unchecked_ragged(rows.values, rows.offsets, TensorRagged, rows.missing)

    def to(self, *arguments: Any, **options: Any) -> Ragged:
        """Move or convert the values, as `Tensor.to` does. The offsets move too, and keep their type."""
        values = self.values.to(*arguments, **options)
        offsets = self._offsets.to(values.device, non_blocking=options.get("non_blocking", False))
        return self._with(values, offsets)

    def pin_memory(self) -> Ragged:
        return self._with(self.values.pin_memory(), self._offsets.pin_memory())

    def _with(self, values: Any, offsets: Any) -> Ragged:
        ragged = unchecked_ragged(values, self._host_offsets, TensorRagged, self.missing)
        ragged._offsets = offsets  # type: ignore[attr-defined]
        return ragged

    def _trues(self) -> Ragged:
        values = self.values
        trues = values._trues() if isinstance(values, Ragged) else values.new_ones(len(values), dtype=bool)
        return self._with(trues, self._offsets)

    def to_padded(
        self, length: int | None = None, value: Any = 0, dtype: Any = None, *, mask: bool = False
    ) -> Any:
        if mask:
            return self.to_padded(length, value, dtype), self._trues().to_padded(length)
        values = self.values if dtype is None else self.values.to(dtype)
        values = values.to_padded(None, value) if isinstance(values, Ragged) else values
        rows = unchecked_ragged(np.arange(len(values)), self._host_offsets).to_padded(length, -1)
        padding = values.new_full((1, *values.shape[1:]), value)
        if not values.dtype.is_signed and value < 0:  # PyTorch would wrap it around.
            raise ValueError(f"{values.dtype} cannot hold the padding {value!r}. Pass a dtype that can.")
        return sys.modules["torch"].cat([values, padding])[rows]  # uint16 and wider cannot be assigned to.

    def __reduce__(self) -> tuple[Any, ...]:
        return unchecked_ragged, (self.values, self._host_offsets, TensorRagged, self.missing)


def unchecked_ragged(
    values: Any, offsets: NDArray[Any], kind: type[Ragged] = Ragged, missing: NDArray[np.uint8] | None = None
) -> Ragged:
    """Make a Ragged from offsets that are known to be valid, without checking them."""
    ragged = kind.__new__(kind)
    ragged.values, ragged.offsets, ragged.missing = values, offsets, missing
    return ragged


def offsets_of(lengths: ArrayLike) -> NDArray[np.int64]:
    sizes = np.asarray(lengths)
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:], dtype=np.int64)
    return offsets


def bytes_of(rows: Ragged) -> list[bytes]:
    """Return the rows of a Ragged of uint8."""
    return _core.copy_spans(rows.values, np.column_stack([rows.offsets[:-1], rows.lengths]).astype(np.int64))


def object_array(items: Sequence[Any]) -> NDArray[Any]:
    """Make a one-dimensional object array, even if the items are sequences."""
    return np.fromiter(items, object, len(items))


def as_array(items: Sequence[Any]) -> NDArray[Any]:
    """Make an array, with strings as objects: NumPy's text dtypes would drop trailing zero bytes."""
    array = np.asarray(items)
    if array.ndim == 1 and (number := exact.first_rounded(array, items)) is not None:
        raise SchemaError(
            f"A list mixes integers with floats, which would round {number}. Make all of them integers."
        )
    return np.array(items, object) if array.dtype.kind in "SU" else array
