"""Prepares a batch of columns for the kernel's encoder."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._features.ragged import Ragged
from tfd._features.values import (
    as_dict,
    flatten,
    from_scalars,
    is_scalar_type,
    refusal,
    rows_of,
    too_large,
    unify,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._features.values import Values

_STORED = np.dtype(np.int64), np.dtype(np.float32)


class _Column(NamedTuple):
    name: str
    values: Values | _core.Strings
    rows: NDArray[np.int64]  # Where each row starts: in `steps` if there are any, else in `values`.
    steps: NDArray[np.int64] | None = None


def column_encoder(columns: Any, feature_lists: Any = None) -> _core.ColumnEncoder:
    """Check every value of a batch, and return its encoder."""
    prepared = [
        _feature_list(name, column) if _is_nested(column) else _feature(name, column)
        for name, column in as_dict(columns, "columns").items()
    ]
    if feature_lists is not None:
        prepared += itertools.starmap(_feature_list, as_dict(feature_lists, "feature_lists").items())
    count = len(prepared[0].rows) - 1 if prepared else 0
    lists = set()
    for name, _, rows, steps in prepared:
        if len(rows) - 1 != count:
            raise refusal(name, f"it has {len(rows) - 1} rows, but {prepared[0].name!r} has {count}")
        if steps is not None:
            if name in lists:
                raise refusal(name, "the name occurs twice")
            lists.add(name)
    try:
        return _core.ColumnEncoder(count, prepared, feature_lists is not None)
    except _core.MessageTooLarge as error:
        raise too_large(error.args[0]) from None


def _is_nested(column: Any) -> bool:
    return isinstance(column, Ragged) and isinstance(column.values, Ragged)


def _even(count: int, width: int) -> NDArray[np.int64]:
    if not width:
        return np.zeros(count + 1, np.int64)
    return np.arange(0, count * width + 1, width, dtype=np.int64)


def _starts(parts: Sequence[Any]) -> NDArray[np.int64]:
    return np.cumsum([0, *(0 if part is None else len(part) for part in parts)], dtype=np.int64)


def _offsets(name: str, column: Any, limit: int) -> NDArray[np.int64]:
    offsets = np.array(column.offsets, np.int64)
    if offsets.ndim != 1 or not len(offsets) or (np.diff(offsets, prepend=0, append=limit) < 0).any():
        raise refusal(name, f"its offsets must rise from 0 to at most {limit}")
    return offsets


def _feature(name: str, column: Any) -> _Column:
    if _is_nested(column):
        raise refusal(name, "a record has room for two ragged levels, steps and values, and this has more")
    if isinstance(column, Ragged):
        inner = _feature(name, column.values)
        return _Column(name, inner.values, inner.rows[_offsets(name, column, len(inner.rows) - 1)])
    rows = rows_of(name, column, "rows")
    count = len(rows)
    if isinstance(rows, np.ndarray) and (rows.dtype.kind != "O" or not rows.size):
        numbers = rows.ravel() if rows.dtype in _STORED and rows.flags.aligned else flatten(name, rows)
        return _Column(name, numbers, _even(count, rows.size // max(count, 1)))
    if count and (strings := _core.strings_of(rows)) is not None:
        return _Column(name, strings, _even(count, len(strings) // count))
    items = rows.ravel().tolist() if isinstance(rows, np.ndarray) else list(rows)
    if count and all(map(is_scalar_type, set(map(type, items)))):
        return _Column(name, from_scalars(name, items), _even(count, len(items) // count))
    parts: list[Any] = unify(name, (flatten(name, row) for row in rows))
    if not parts or parts[0] is None:
        return _Column(name, None, _even(count, 0))
    is_bytes = isinstance(parts[0], list)
    values = list(itertools.chain.from_iterable(parts)) if is_bytes else np.concatenate(parts)
    return _Column(name, values, _starts(parts))


def _feature_list(name: str, column: Any) -> _Column:
    if isinstance(column, Ragged):
        steps = _feature(name, column.values)
        return _Column(name, steps.values, _offsets(name, column, len(steps.rows) - 1), steps.rows)
    rows = rows_of(name, column, "rows")
    if isinstance(rows, np.ndarray) and rows.ndim > 1:
        count, length, *rest = rows.shape
        steps = _feature(name, rows.reshape(count * length, *rest))
        return _Column(name, steps.values, _even(count, length), steps.rows)
    lists = [rows_of(name, row, "steps") for row in rows]
    steps = _feature(name, list(itertools.chain.from_iterable(lists)))
    return _Column(name, steps.values, _starts(lists), steps.rows)
