"""A table's column as flat arrays. It holds no Python objects, so forked workers never copy its pages."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._features import exact
from tfd._features.ragged import Ragged, object_array, offsets_of, unchecked_ragged
from tfd._util.imports import require_extra
from tfd._util.sharing import Shared

if TYPE_CHECKING:
    from numpy.typing import NDArray

_NUMBERS = "biufcmM"


class Flat(NamedTuple):
    """Rows of numbers; or with `offsets`, of bytes; or with a Flat for its `values`, of lists."""

    values: Shared | Flat
    offsets: Shared | None = None
    nulls: Shared | None = None

    @property
    def length(self) -> int:
        return len(self.offsets.array) - 1 if self.offsets else len(self._array)

    @property
    def _array(self) -> NDArray[Any]:
        assert isinstance(self.values, Shared)
        return self.values.array

    def take(self, rows: NDArray[np.int64]) -> Any:
        """Return a copy of some rows, as a batch has them. What a null row holds has no meaning."""
        if self.offsets is None:
            return self._array[rows]
        starts, stops = self.offsets.array[rows], self.offsets.array[rows + 1]
        if isinstance(self.values, Shared):
            data = self._array.data
            return object_array([bytes(data[a:b]) for a, b in zip(starts.data, stops.data, strict=True)])
        offsets = offsets_of(stops - starts)
        inner = np.repeat(starts - offsets[:-1], stops - starts) + np.arange(offsets[-1])
        return unchecked_ragged(self.values.take(inner), offsets)


def flat_column(column: Any) -> Flat:
    """Convert an array, a list, a Ragged or an Arrow column. A ValueError says what is wrong with it."""
    if isinstance(column, Ragged):
        return _lists(flat_column(column[:].values), column.lengths)
    if hasattr(column, "null_count") and hasattr(column, "type"):
        return _from_arrow(column)
    if isinstance(column, (str, bytes, dict, set)) or not hasattr(column, "__len__"):
        raise ValueError(f"is a {type(column).__name__}, not a list or an array")
    if np.ma.isMaskedArray(column):
        column = column.tolist()
    if hasattr(column, "__array__") and (array := np.asarray(column)).dtype.kind in _NUMBERS:
        return Flat(Shared(array.copy()))
    items = list(column)
    if any(isinstance(item, (str, bytes)) for item in items):  # pandas has NaN for missing text.
        items = [None if isinstance(item, float) and item != item else item for item in items]
    nulls = np.array([item is None for item in items], bool)
    return _with_nulls(_from_items([item for item in items if item is not None]), nulls)


def _from_items(items: list[Any]) -> Flat:
    if items and all(isinstance(item, (str, bytes)) for item in items):
        texts = [item.encode("utf-8", "surrogateescape") if isinstance(item, str) else item for item in items]
        data = np.frombuffer(b"".join(texts), np.uint8)
        return Flat(Shared(data), Shared(offsets_of(list(map(len, texts)))))
    if items and all(isinstance(item, (list, tuple, np.ndarray)) for item in items):
        return _lists(flat_column(list(itertools.chain.from_iterable(items))), list(map(len, items)))
    if (array := np.array(items)).dtype.kind not in _NUMBERS:
        kinds = " and ".join(sorted({type(item).__name__ for item in items}))
        raise ValueError(f"holds {kinds}, not only numbers, only text or only lists")
    if (number := exact.first_rounded(array, items)) is not None:
        raise ValueError(f"mixes integers with floats, which would round {number}")
    return Flat(Shared(array))


def _from_arrow(column: Any) -> Flat:
    pa = require_extra("pyarrow", "pyarrow", "Joining an Arrow table")
    types, kind = pa.types, column.type
    if types.is_dictionary(kind):
        return _from_arrow(column.cast(kind.value_type))
    if types.is_decimal(kind) and not kind.scale:  # As SQL's sums of integers are.
        try:
            return _from_arrow(column.cast(pa.int64()))
        except pa.ArrowInvalid:
            raise ValueError("has a number that does not fit in int64") from None
    if types.is_null(kind):
        return flat_column(column.to_pylist())
    nulls = np.asarray(column.is_null())
    is_text = "string" in str(kind) or "binary" in str(kind)
    if is_text and not types.is_nested(kind):
        column = column.cast(pa.large_binary())  # First, or more than 2 GiB would not fit one array.
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    column = column.drop_null() if column.null_count else column
    if types.is_large_binary(column.type):
        _, offsets, data = column.buffers()
        offsets = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
        flat = Flat(Shared(np.frombuffer(data or b"", np.uint8)), Shared(offsets))
    elif types.is_fixed_size_list(kind):
        flat = _lists(_from_arrow(column.flatten()), np.full(len(column), kind.list_size))
        if isinstance(inner := flat.values, Flat) and inner.offsets is None:
            flat = Flat(Shared(inner._array.reshape(len(column), kind.list_size, *inner._array.shape[1:])))
    elif types.is_list(kind) or types.is_large_list(kind):
        flat = _lists(_from_arrow(column.flatten()), np.asarray(column.value_lengths()))
    elif not types.is_nested(kind) and (array := np.asarray(column)).dtype.kind in _NUMBERS:
        flat = Flat(Shared(array))
    else:
        raise ValueError(f"has the type {kind}, not numbers, text or lists")
    return _with_nulls(flat, nulls)


def _lists(values: Flat, lengths: Any) -> Flat:
    if values.nulls:
        raise ValueError("has a null inside a list")
    return Flat(values, Shared(offsets_of(lengths)))


def _with_nulls(flat: Flat, nulls: NDArray[np.bool_]) -> Flat:
    """Spread the rows over the places where `nulls` is false."""
    if not nulls.any():
        return flat
    if flat.offsets:
        return Flat(flat.values, Shared(flat.offsets.array[offsets_of(~nulls)]), Shared(nulls))
    spread = np.zeros((len(nulls), *flat._array.shape[1:]), flat._array.dtype)
    spread[~nulls] = flat._array
    return Flat(Shared(spread), None, Shared(nulls))
