"""Collates samples into a batch, and merges several batches into one."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

import numpy as np

from tfd._features import exact, sparse
from tfd._features.ragged import (
    Ragged,
    TensorRagged,
    absent_rows,
    as_array,
    joined_missing,
    object_array,
    offsets_of,
    unchecked_ragged,
)
from tfd._features.sparse import Sparse
from tfd.errors import SchemaError

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)

# The fields that are not to be stacked, and what their columns are instead.
Declared = Mapping[str | int, Literal["ragged", "objects"]]


def collate(samples: Sequence[Any], declared: Declared = MappingProxyType({})) -> Any:
    """Turn samples into columns. Dicts and tuples are collated item by item.

    Numbers, arrays and tensors are stacked, and anything else is kept as it is, in an object array.
    """
    if not samples:
        return {}
    first = samples[0]
    if all(isinstance(sample, Mapping) for sample in samples):
        for sample in samples:
            if sample.keys() != first.keys():
                raise SchemaError(
                    f"The samples of a batch have different fields: {list(first)} and {list(sample)}. "
                    "Make the mapped function return the same fields for each."
                )
        return {name: _column([sample[name] for sample in samples], name, declared) for name in first}
    if all(isinstance(sample, tuple) and len(sample) == len(first) for sample in samples):
        columns = enumerate(zip(*samples, strict=True))
        return tuple_like(first, [_column(items, number, declared) for number, items in columns])
    return _column(samples, 0, declared)


def tuple_like(template: Any, items: Iterable[Any]) -> Any:
    return type(template)(*items) if hasattr(template, "_fields") else tuple(items)


def _column(items: Sequence[Any], name: Any, declared: Declared) -> Any:
    first = items[0]
    if name in declared:
        return _ragged(items, name) if declared[name] == "ragged" else object_array(items)
    if all(isinstance(item, _NUMBERS) for item in items):
        return exact.array_of(items, name)
    if all(_is_array(item) and item.shape == first.shape for item in items):
        torch = _torch_of(items)
        return torch.stack(items) if torch else np.stack(exact.promoted(list(map(np.asarray, items)), name))
    if all(
        isinstance(item, Sparse) and (item.shape, item.dtype) == (first.shape, first.dtype) for item in items
    ):
        return sparse.stack(items)
    if all(isinstance(item, dict) and item.keys() == first.keys() for item in items):
        return collate(items, declared)
    if any(_is_array(item) or isinstance(item, _NUMBERS) for item in items):
        shapes = dict.fromkeys(str(getattr(item, "shape", type(item).__name__)) for item in items)
        raise SchemaError(
            f"The column {name!r} cannot be stacked: it has {' and '.join(list(shapes)[:2])}. If its rows "
            f"differ in length, pass ragged=[{name!r}] to map; to keep any values as they are, "
            f"objects=[{name!r}]. Otherwise give them one shape."
        )
    return object_array(items)


def _torch_of(items: Sequence[Any]) -> Any:
    """Return PyTorch if all the items are its tensors."""
    torch = sys.modules.get("torch")
    return torch if torch and all(isinstance(item, torch.Tensor) for item in items) else None


def _ragged(items: Sequence[Any], name: Any) -> Ragged:
    rows = [item if _is_array(item) or isinstance(item, bytes) else as_array(item) for item in items]
    if all(getattr(row, "ndim", 0) for row in rows):
        filled = [row for row in rows if len(row)] or rows[:1]  # An empty list has no dtype of its own.
        if len({tuple(row.shape[1:]) for row in filled}) == 1:
            offsets, torch = offsets_of([len(row) for row in rows]), _torch_of(filled)
            if torch:
                return unchecked_ragged(torch.cat(filled), offsets, TensorRagged)
            return unchecked_ragged(
                np.concatenate(exact.promoted(list(map(np.asarray, filled)), name)), offsets
            )
    raise SchemaError(
        f"The column {name!r} is declared ragged, so each sample must have a list or an array there, and "
        "only their first axes may differ."
    )


def _is_array(item: Any) -> bool:
    return hasattr(item, "__array__") and hasattr(item, "shape") and not isinstance(item, (str, bytes))


def merge(batches: Sequence[Any], sizes: Sequence[int], order: Any, paddings: Mapping[str, Any]) -> Any:
    """Concatenate batches of these `sizes`, and return their rows in `order`, a permutation."""
    slots = order.argsort()
    places = [slots[end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]

    def merged(parts: Sequence[Any], name: Any) -> Any:
        present = [part for part in parts if part is not None]
        if len(present) < len(parts):
            parts = [
                _empty_column(present[0], size, name) if p is None else p
                for p, size in zip(parts, sizes, strict=True)
            ]
        if all(isinstance(part, dict) for part in parts):
            names = dict.fromkeys(field for part in parts for field in part)
            return {field: merged([part.get(field) for part in parts], field) for field in names}
        if all(isinstance(part, tuple) and len(part) == len(parts[0]) for part in parts):
            columns = [merged(items, number) for number, items in enumerate(zip(*parts, strict=True))]
            return tuple_like(parts[0], columns)
        if name in paddings and all(isinstance(part, np.ndarray) and part.ndim > 1 for part in parts):
            width = max(part.shape[1] for part in parts)
            parts = [_pad_rows(part, width, paddings[name]) for part in parts]
        forms = {(part.dtype, part.shape[1:]) if isinstance(part, np.ndarray) else None for part in parts}
        if len(forms) > 1 or None in forms or parts[0].ndim < 2:
            return _concatenate(parts, name)[order]
        whole = np.empty((len(order), *parts[0].shape[1:]), parts[0].dtype)  # Long rows are copied once.
        for part, rows in zip(parts, places, strict=True):
            whole[rows] = part
        return whole

    return merged(batches, None)


def _mismatch(name: Any) -> SchemaError:
    return SchemaError(
        f"The combined datasets disagree on {name!r}. Give them the same features, or map them."
    )


def _empty_column(template: Any, size: int, name: Any) -> Any:
    """Make a column for samples that lack it. Only ragged, sparse and object columns can express that."""
    if isinstance(template, Sparse):
        return sparse.spread(template[:0], np.zeros(size, bool))
    if isinstance(template, Ragged):
        return absent_rows(template, size)
    if isinstance(template, np.ndarray) and template.dtype == object and template.ndim == 1:
        return np.empty(size, object)
    raise _mismatch(name)


def _pad_rows(array: Any, width: int, padding: Any) -> Any:
    wide = np.empty((len(array), width, *array.shape[2:]), array.dtype)
    wide.fill(padding)
    wide[:, : array.shape[1]] = array
    return wide


def _concatenate(parts: Sequence[Any], name: Any) -> Any:
    parts = [part for part in parts if len(part)] or parts[:1]
    if all(isinstance(part, Ragged) for part in parts):
        offsets = offsets_of(np.concatenate([part.lengths for part in parts]))
        kept = offsets if offsets[-1] >= 2**31 else offsets.astype(parts[0].offsets.dtype)
        return unchecked_ragged(
            _concatenate([part.values for part in parts], name), kept, missing=joined_missing(parts)
        )
    if all(isinstance(part, Sparse) for part in parts) and len({(p.shape[1:], p.dtype) for p in parts}) == 1:
        return sparse.concatenate(parts)
    forms = {(part.dtype, part.shape[1:]) if isinstance(part, np.ndarray) else None for part in parts}
    if len(forms) > 1 or None in forms:
        raise _mismatch(name)
    return np.concatenate(parts)


def common_form(batches: Sequence[Mapping[str, Any]], padded: Mapping[str, Any]) -> dict[str, Any]:
    """Given an empty batch of each dataset, return the columns in which they differ, in a type for all."""
    form: dict[str, Any] = {}
    for name in dict.fromkeys(name for batch in batches for name in batch):
        present = [batch[name] for batch in batches if name in batch]
        if all(isinstance(column, dict) for column in present):
            if inner := common_form([batch.get(name, {}) for batch in batches], padded):
                form[name] = inner
        elif (
            name not in padded
            and len({getattr(column, "shape", ())[1:] or type(column) for column in present}) > 1
        ):
            values: list[Any] = [
                _as_ragged(c).values if isinstance(c, (np.ndarray, Ragged)) else None for c in present
            ]
            fits = all(isinstance(v, np.ndarray) for v in values) and len({v.shape[1:] for v in values}) == 1
            form[name] = _as_ragged(present[0]) if fits else np.empty(0, object)
        elif len(present) < len(batches) and _can_be_absent(present[0]):
            form[name] = present[0]
    return form


def in_form(batch: Mapping[str, Any], form: Mapping[str, Any], size: int) -> dict[str, Any]:
    """Give a batch of one of those datasets the common columns."""
    result = dict(batch)
    for name, template in form.items():
        if isinstance(template, dict):
            result[name] = in_form(batch.get(name, {}), template, size)
        elif (column := batch.get(name)) is None:
            result[name] = _empty_column(template, size, name)
        elif isinstance(template, Ragged):
            result[name] = _as_ragged(column)
        elif isinstance(template, np.ndarray):
            result[name] = object_array(list(column))
    return result


def _as_ragged(column: Any) -> Any:
    if not isinstance(column, np.ndarray):
        return column
    width = column.shape[1] if column.ndim > 1 else 1
    values = column.reshape(len(column) * width, *column.shape[2:])
    return unchecked_ragged(values, np.arange(len(column) + 1) * width)


def _can_be_absent(column: Any) -> bool:
    return isinstance(column, (Sparse, Ragged)) or (column.dtype == object and column.ndim == 1)
