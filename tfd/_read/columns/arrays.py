"""The column of a RawFeature or a TensorFeature. Its bytes are what is cached, and the spec reads them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features import exact
from tfd._features.columns import as_ragged
from tfd._features.ragged import Ragged
from tfd._features.specs import ArrayFeature, TensorFeature
from tfd._features.stored_arrays import stored_form, to_nested
from tfd._features.tensors import numpy_dtype
from tfd._read.columns.reading import Query, Rows
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.columns.reading import Positions


def stored_dtype(spec: ArrayFeature) -> str:
    """Return the `Query.dtype` that counts the array's values."""
    return "tensor" if isinstance(spec, TensorFeature) else numpy_dtype(spec.dtype).str


def array_column(
    rows: Rows, query: Query, spec: ArrayFeature, chosen: Positions | None, describe: Callable[[int], str]
) -> Any:
    values, at = rows.ragged.values, np.arange(len(rows.ragged)) if chosen is None else chosen
    firsts, absent = rows.ragged.offsets[at], np.isin(at, rows.absent)
    fits = (rows.ragged.offsets[at + 1] - firsts == 1) & isinstance(values, Ragged)
    for row in np.flatnonzero(~fits & ~(absent & (query.default is not None)))[:1].tolist():
        why = "missing. Check its name, or give it a default" if absent[row] else "not one bytes value"
        raise SchemaError(f"{describe(row)}: {query.label} is {why}.")
    stored: list[Any] = []
    if fits.any():
        starts, stops = values.offsets[firsts[fits]], values.offsets[firsts[fits] + 1]
        stored = [(values.values, np.column_stack([starts, stops - starts]).astype(np.int64))]
    batch = _core.Batch(stored, True)
    if absent.any():
        filled = np.full(len(at), None)
        filled.fill(_default(query, spec))
        filled[fits] = batch.payloads(True)
        batch = _core.Batch(filled.tolist())
    column = to_nested(spec, query.name, batch, describe).column()
    return column if query.cached else as_ragged(column)


def _default(query: Query, spec: ArrayFeature) -> bytes:
    given, dtype = np.asarray(query.default), numpy_dtype(spec.dtype)
    try:
        if exact.is_numeric(given.dtype) and exact.holds(dtype, given):
            return stored_form(
                spec, given.astype(dtype).reshape([-1 if n is None else n for n in spec.shape])
            )
    except ValueError:
        pass
    raise SchemaError(f"The default {query.default!r} of {query.label} does not fit {spec}.")
