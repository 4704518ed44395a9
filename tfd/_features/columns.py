"""What is done to columns of any kind: arrays, `Ragged`, `Sparse`, and dicts and tuples of those."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features import exact, sparse
from tfd._features.nested import Nested, uniform_levels, wrap_in_lists
from tfd._features.ragged import (
    ABSENT,
    Ragged,
    as_steps,
    object_array,
    offsets_of,
    step_ndim,
    unchecked_ragged,
)
from tfd._features.sparse import Sparse
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Rows = NDArray[np.int64]


def tuple_like(template: Any, items: Iterable[Any]) -> Any:
    return type(template)(*items) if hasattr(template, "_fields") else tuple(items)


def leaves(batch: Any) -> Iterator[Any]:
    """Yield the columns, at any depth."""
    if isinstance(batch, (Mapping, tuple)):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from leaves(part)
    else:
        yield batch


def by_name(batch: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return the columns of nested dicts, under names such as "a/b"."""
    named: dict[str, Any] = {}
    for key, part in batch.items():
        named |= by_name(part, f"{prefix}{key}/") if isinstance(part, Mapping) else {f"{prefix}{key}": part}
    return named


def with_column(batch: Mapping[Any, Any], name: str, column: Any) -> dict[Any, Any]:
    """Return a copy with `column` under a name such as "a/b", or without that name if it is None."""
    groups = [key for key, part in batch.items() if name.startswith(f"{key}/") and isinstance(part, Mapping)]
    if groups and name not in batch:
        key = max(groups, key=lambda group: len(str(group)))
        return {**batch, key: with_column(batch[key], name.removeprefix(f"{key}/"), column)}
    return (
        {key: part for key, part in batch.items() if key != name}
        if column is None
        else {**batch, name: column}
    )


def split_rows(batch: Any, count: int, split: Callable[[Any], Iterable[Any]] = iter) -> list[Any]:
    """Turn a batch into samples. `split` gives the rows of one column."""
    if isinstance(batch, Mapping):
        return _core.dicts_of({name: split_rows(part, count, split) for name, part in batch.items()}, count)
    if isinstance(batch, tuple) and not isinstance(batch, Nested):
        rows = zip(*[split_rows(column, count, split) for column in batch], strict=True)
        return [tuple_like(batch, row) for row in rows]
    return list(split(batch))


def as_ragged(column: Any) -> Any:
    """Return an array's rows as those of a Ragged. A scalar is a row of one."""
    if not isinstance(column, np.ndarray):
        return column
    width = column.shape[1] if column.ndim > 1 else 1
    values = column.reshape(len(column) * width, *column.shape[2:])
    return unchecked_ragged(values, np.arange(len(column) + 1) * width)


def in_shape(column: Any, shape: tuple[int, ...]) -> Any:
    """Give a column's rows a shape. A Ragged gets a level for each further dimension."""
    if isinstance(column, Sparse):
        return sparse.unflatten(column, shape)
    if not isinstance(column, Ragged):
        return column.reshape(shape + column.shape[1:])
    for depth in range(len(shape) - 1, 0, -1):
        column = unchecked_ragged(column, np.arange(math.prod(shape[:depth]) + 1) * shape[depth])
    return column if shape else column[0]


def can_be_absent(column: Any) -> bool:
    """Return whether a row can stand for a sample that lacks the feature."""
    return isinstance(column, (Sparse, Ragged)) or (column.dtype == object and column.ndim == 1)


def absent_rows(column: Any) -> NDArray[np.bool_]:
    if isinstance(column, Ragged) and column.missing is not None:
        return np.asarray(column.missing == ABSENT)
    if isinstance(column, np.ndarray) and can_be_absent(column):
        return np.array([item is None for item in column], bool)
    return np.zeros(len(column[0] if type(column) is tuple else column), bool)


def spread(column: Any, present: NDArray[np.bool_], fill: Any = None) -> Any:
    """Move the rows to where `present` is true. The others are absent, or in an array `fill`."""
    if isinstance(column, Sparse):
        return sparse.spread(column, present)
    if isinstance(column, Ragged):
        lengths, missing = np.zeros(len(present), np.int64), np.full(len(present), ABSENT, np.uint8)
        lengths[present], missing[present] = column.lengths, 0 if column.missing is None else column.missing
        return unchecked_ragged(
            column.values, offsets_of(lengths).astype(column.offsets.dtype), missing=missing
        )
    rows = np.empty((len(present), *column.shape[1:]), column.dtype)
    rows[...] = fill if isinstance(fill, np.ndarray) else object_array([fill]).reshape(())
    rows[present] = column
    return rows


def _mismatch(name: Any, types: str = "") -> SchemaError:
    return SchemaError(
        f"The combined datasets disagree on {name!r}{types}. Give them the same features, or map them."
    )


def concatenate(
    parts: Sequence[Any], name: Any, padding: Any = None, exactly: bool = False, keep_empty: bool = False
) -> Any:
    """Put columns end to end. Arrays with `padding` are padded to one width.

    Numbers get a common type, and rows of different lengths make a Ragged. With `exactly`, both are errors.
    A column with no rows has no say in the type, unless `keep_empty`.
    """
    parts = [part for part in parts if len(part) or keep_empty] or parts[:1]
    if all(isinstance(part, Sparse) for part in parts) and len({(p.shape[1:], p.dtype) for p in parts}) == 1:
        return sparse.concatenate(parts)
    if all(isinstance(part, np.ndarray) for part in parts):
        if padding is not None and all(part.ndim > 1 for part in parts):
            width = max(part.shape[1] for part in parts)
            parts = [as_ragged(part).to_padded(width, padding) for part in parts]
        if len({part.dtype if exactly else part.dtype == object for part in parts}) > 1:
            raise _mismatch(name, ": it is " + " and ".join(sorted({str(part.dtype) for part in parts})))
        if len({part.shape[1:] for part in parts}) == 1:
            return as_steps(np.concatenate(exact.promoted(parts, name)), step_ndim(parts[0]))
    if not all(isinstance(part, Ragged if exactly else (Ragged, np.ndarray)) for part in parts):
        raise _mismatch(name)
    parts = [
        as_ragged(p.reshape(len(p), math.prod(p.shape[1:]))) if isinstance(p, np.ndarray) else p
        for p in parts
    ]
    offsets, missing = offsets_of(np.concatenate([part.lengths for part in parts])), None
    if any(part.missing is not None for part in parts):
        missing = np.concatenate(
            [np.zeros(len(p), np.uint8) if p.missing is None else p.missing for p in parts]
        )
    values = concatenate([part.values for part in parts], name, None, exactly)
    kind = np.int64 if offsets[-1] >= 2**31 else parts[0].offsets.dtype
    return unchecked_ragged(values, offsets.astype(kind, copy=False), missing=missing)


def merge(batches: Sequence[Any], places: Sequence[Rows], paddings: Mapping[Any, Any]) -> Any:
    """Make one batch of several, of which each has the rows at its `places`."""
    order = np.concatenate(places).argsort()

    def merged(parts: Sequence[Any], name: Any) -> Any:
        template = next(part for part in parts if part is not None)
        if isinstance(template, dict) and all(isinstance(part, dict | None) for part in parts):
            names = dict.fromkeys(field for part in parts for field in part or ())
            return {field: merged([(part or {}).get(field) for part in parts], field) for field in names}
        if type(template) is tuple and all(type(p) is tuple and len(p) == len(template) for p in parts):
            return tuple(merged(columns, name) for columns in zip(*parts, strict=True))
        parts = [
            _absent(template, len(at), name) if p is None else p for p, at in zip(parts, places, strict=True)
        ]
        forms = {(part.dtype, part.shape[1:]) if isinstance(part, np.ndarray) else None for part in parts}
        if len(forms) > 1 or None in forms or template.ndim < 2:
            return concatenate(parts, name, paddings.get(name), exactly=True)[order]
        whole = np.empty((len(order), *template.shape[1:]), template.dtype)  # Long rows are copied once.
        for part, rows in zip(parts, places, strict=True):
            whole[rows] = part
        return as_steps(whole, step_ndim(template))

    return merged(batches, None)


def _absent(template: Any, count: int, name: Any) -> Any:
    if isinstance(template, dict | tuple) or not can_be_absent(template):
        raise _mismatch(name)
    return spread(template[:0], np.zeros(count, bool))


def common_form(
    batches: Sequence[Mapping[str, Any]], paddings: Mapping[Any, Any], encoded: Iterable[str] = ()
) -> dict[str, Any]:
    """Given an empty batch of each dataset, return the columns in which they differ, in a type for all.

    A decoder waits for the columns at the paths `encoded`, and decides what their absence means.
    """
    form: dict[str, Any] = {}
    for name in dict.fromkeys(name for batch in batches for name in batch):
        present = [batch[name] for batch in batches if name in batch]
        if any(isinstance(column, dict) for column in present):
            groups = [batch.get(name, {}) for batch in batches]
            below = [path.removeprefix(f"{name}/") for path in encoded if path.startswith(f"{name}/")]
            if all(isinstance(g, dict) for g in groups) and (inner := common_form(groups, paddings, below)):
                form[name] = inner
        elif any(type(column) is tuple for column in present):
            continue  # `merge` refuses those that differ.
        elif name not in paddings and len({getattr(c, "shape", ())[1:] or type(c) for c in present}) > 1:
            values = [as_ragged(column).values for column in present if not isinstance(column, Sparse)]
            tails = {each.shape[1:] if isinstance(each, np.ndarray) else None for each in values}
            fits = len(values) == len(present) and len(tails) == 1 and None not in tails
            form[name] = as_ragged(present[0]) if fits else np.empty(0, object)
        elif len(present) < len(batches) and can_be_absent(present[0]):
            form[name] = present[0]
        elif len(present) < len(batches) and name in encoded:
            form[name] = np.empty(0, object)
        elif len(dtypes := {getattr(column, "dtype", np.dtype(object)) for column in present}) > 1:
            is_flat = all(isinstance(c.values if type(c) is Ragged else c, np.ndarray) for c in present)
            if is_flat and all(d.kind in "iu" for d in dtypes) and np.result_type(*dtypes).kind in "iu":
                form[name] = np.empty(0, np.result_type(*dtypes))
    return form


def in_form(batch: Mapping[str, Any], form: Mapping[str, Any], size: int) -> dict[str, Any]:
    """Give a batch of one of those datasets the common columns."""
    result = dict(batch)
    for name, template in form.items():
        if isinstance(template, dict):
            result[name] = in_form(batch.get(name, {}), template, size)
        elif (column := batch.get(name)) is None:
            result[name] = _absent(template, size, name)
        elif isinstance(template, Ragged):
            result[name] = as_ragged(column)
        elif template.dtype != object and isinstance(column, Ragged):
            values = column.values.astype(template.dtype, copy=False)
            result[name] = unchecked_ragged(values, column.offsets, missing=column.missing)
        elif template.dtype != object and isinstance(column, np.ndarray):
            result[name] = column.astype(template.dtype, copy=False)
        elif isinstance(template, np.ndarray):
            result[name] = object_array(list(column))
    return result


def to_arrow(pa: Any, column: Any, objects: Callable[[NDArray[Any]], Any]) -> Any:
    """Convert an array or a Ragged to an Arrow array. `objects` converts a flat array of objects."""
    if isinstance(column, Ragged):
        return wrap_in_lists(pa, to_arrow(pa, column.values, objects), [column.offsets])
    flat = column.reshape(-1)
    array = objects(flat) if column.dtype == object else pa.array(flat)
    return wrap_in_lists(pa, array, uniform_levels(len(column), column.shape[1:]))
