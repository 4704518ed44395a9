"""Turns a column's stored rows into what users get, by the dataset's spec, and joins such columns."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features import exact
from tfd._features.ragged import (
    Ragged,
    as_array,
    bytes_of,
    object_array,
    offsets_of,
    unchecked_ragged,
)
from tfd._features.specs import ArrayFeature, FixedLenFeature, FixedLenSequenceFeature, Spec, default_values
from tfd._read.columns.arrays import array_column
from tfd._read.columns.reading import Query, Rows
from tfd._read.columns.stored import StoredColumn
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Positions = NDArray[np.int64]


def from_stored(
    column: StoredColumn,
    query: Query,
    spec: Spec | None,
    positions: Positions | None,
    describe: Callable[[int], str],
) -> Any:
    """Return the column at some positions, or all of it. Where it can be, that is the mapped file itself."""
    if isinstance(spec, ArrayFeature):
        offsets = (
            column.offsets if len(column.offsets) else np.arange(column.length + 1) * (column.width or 0)
        )
        stored = Rows(unchecked_ragged(column.values, offsets), column.absent)
        return array_column(stored, query, spec, positions, describe)
    is_empty = len(column.absent) == column.length and query.default is not None
    shape = _shape(query, spec, np.size(query.default) if is_empty else column.width)
    is_dense = not len(column.offsets) and isinstance(column.values, np.ndarray)
    if is_dense and shape is not None and math.prod(shape) == column.width:
        values = _typed(column.values, query, spec, lambda: describe(0)).reshape(column.length, *shape)
        return values if positions is None else values[positions]
    return from_rows(
        column.rows(slice(None) if positions is None else positions), query, spec, shape, describe
    )


def _shape(query: Query, spec: Spec | None, width: int | None) -> tuple[int, ...] | None:
    """Return the shape of a sample's values, or None if they have any number."""
    if query.measure == "lengths":
        return ()
    if spec is not None:
        return tuple(spec.shape) if isinstance(spec, FixedLenFeature) else None
    return None if not width else () if width == 1 else (width,)


def _frame(spec: Spec | None) -> tuple[int, ...]:
    """Return the axes that follow the first in a sample's values."""
    if isinstance(spec, FixedLenSequenceFeature):
        return tuple(spec.shape)
    return tuple(spec.shape[1:]) if isinstance(spec, FixedLenFeature) else ()


def _default(query: Query, spec: Spec | None) -> NDArray[Any] | None:
    """Return the values that stand for an absent feature, if any do."""
    if query.default is not None:
        return as_array([query.default]).reshape(-1)
    if spec is None or (isinstance(spec, FixedLenFeature) and spec.default_value is None):
        return None
    values = np.empty(0, np.int64)
    if isinstance(spec, FixedLenFeature):
        values = default_values(spec.default_value, spec.dtype, math.prod(spec.shape))
    return np.array([len(values)]) if query.measure == "lengths" else values


def _typed(values: Any, query: Query, spec: Spec | None, where: Callable[[], str]) -> NDArray[Any]:
    """Return flat values as an array, of the spec's dtype, that can hold the default too."""
    if isinstance(values, Ragged):
        items = bytes_of(values)
        values = object_array(
            [item.decode("utf-8", "surrogatepass") for item in items] if query.is_json else items
        )
    if spec is not None and query.measure == "values":
        dtype = np.dtype(object if spec.dtype == "string" else spec.dtype)
        if len(values) and values.dtype != dtype:
            raise SchemaError(f"{where()}: {query.name!r} is not {spec.dtype}. Change the spec's dtype.")
        values = values.astype(dtype, copy=False)
    default = None if query.default is None else _default(query, spec)
    if default is None or not len(default):
        return np.asarray(values)
    if len(values) and (values.dtype == object) != (default.dtype == object):
        raise SchemaError(f"The default {query.default!r} is not of the same type as {query.name!r}.")
    if not len(values) and spec is None:
        return np.asarray(values, default.dtype)
    if np.can_cast(default.dtype, values.dtype, "same_kind") and exact.holds(values.dtype, default):
        return np.asarray(values)
    return exact.cast(np.asarray(values), np.result_type(values.dtype, default.dtype), query.name)


def from_rows(
    rows: Rows, query: Query, spec: Spec | None, shape: tuple[int, ...] | None, describe: Callable[[int], str]
) -> Any:
    """Fill in the absent rows, and give all of them a shape. `describe` says where a row is from."""
    if isinstance(spec, ArrayFeature):
        return array_column(rows, query, spec, None, describe)
    (ragged, absent, _), what = rows, query.label
    lengths, offsets = ragged.lengths, ragged.offsets
    values = _typed(ragged.values, query, spec, lambda: describe(int((lengths > 0).argmax())))
    if len(absent):
        if (default := _default(query, spec)) is None:
            why = ": the file is absent, empty, cut or of another kind" if query.header else ""
            raise SchemaError(
                f"{describe(int(absent[0]))}: {what} is missing{why}. Check its name, or give it a default."
            )
        values = np.insert(values, offsets[absent].repeat(len(default)), np.tile(default, len(absent)))
        lengths[absent] = len(default)
        offsets = offsets_of(lengths)
    if shape is None:
        frame = () if query.cached else _frame(spec)
        if not frame or (lengths % math.prod(frame)).any():
            return unchecked_ragged(values, offsets)
        return unchecked_ragged(values.reshape(-1, *frame), offsets // math.prod(frame))
    for row in np.flatnonzero(lengths != math.prod(shape))[:1].tolist():
        raise SchemaError(
            f"{describe(row)}: {what} has {lengths[row]} values, which do not fit the shape {shape}. "
            "Change the spec or the default."
        )
    return values.reshape(len(lengths), *shape)
