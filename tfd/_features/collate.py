"""From samples to a batch, and from several batches to one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfd._features.ragged import Ragged, object_array, offsets_of, trusted
from tfd.errors import SchemaError

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)


def collate(samples: Sequence[Any]) -> Any:
    """Dicts and tuples are collated item by item. Numbers and arrays of one shape are stacked, and
    anything else is kept as it is, in an object array."""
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
        return {name: _column([sample[name] for sample in samples]) for name in first}
    if all(isinstance(sample, tuple) and len(sample) == len(first) for sample in samples):
        columns = [_column(items) for items in zip(*samples, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    return _column(samples)


def _column(items: Sequence[Any]) -> Any:
    first = items[0]
    if all(isinstance(item, _NUMBERS) for item in items):
        return np.array(items)
    if all(_is_array(item) and item.shape == first.shape for item in items):
        return np.stack([np.asarray(item) for item in items])
    if all(isinstance(item, dict) and item.keys() == first.keys() for item in items):
        return collate(items)
    return object_array(items)


def _is_array(item: Any) -> bool:
    return hasattr(item, "__array__") and hasattr(item, "shape") and not isinstance(item, (str, bytes))


def merge(batches: Sequence[Any], sizes: Sequence[int], order: Any, paddings: Mapping[str, Any]) -> Any:
    """The rows of some batches end to end, then taken in `order`."""

    def merged(parts: Sequence[Any], name: Any) -> Any:
        present = [part for part in parts if part is not None]
        if len(present) < len(parts):
            parts = [
                _absent(present[0], size, name) if p is None else p
                for p, size in zip(parts, sizes, strict=True)
            ]
        if all(isinstance(part, dict) for part in parts):
            names = dict.fromkeys(field for part in parts for field in part)
            return {field: merged([part.get(field) for part in parts], field) for field in names}
        if all(isinstance(part, tuple) and len(part) == len(parts[0]) for part in parts):
            columns = [merged(items, number) for number, items in enumerate(zip(*parts, strict=True))]
            return type(parts[0])(*columns) if hasattr(parts[0], "_fields") else tuple(columns)
        if name in paddings and all(isinstance(part, np.ndarray) and part.ndim > 1 for part in parts):
            width = max(part.shape[1] for part in parts)
            parts = [_widened(part, width, paddings[name]) for part in parts]
        return _joined(parts, name)[order]

    return merged(batches, None)


def _unlike(name: Any) -> SchemaError:
    return SchemaError(
        f"The combined datasets disagree on {name!r}. Give them the same features, or map them."
    )


def _absent(like: Any, size: int, name: Any) -> Any:
    """A column for samples that lack it, in the forms that can say so."""
    if isinstance(like, Ragged):
        return trusted(like.values[:0], np.zeros(size + 1, like.offsets.dtype))
    if isinstance(like, np.ndarray) and like.dtype == object and like.ndim == 1:
        return np.empty(size, object)
    raise _unlike(name)


def _widened(array: Any, width: int, padding: Any) -> Any:
    wide = np.empty((len(array), width, *array.shape[2:]), array.dtype)
    wide.fill(padding)
    wide[:, : array.shape[1]] = array
    return wide


def _joined(parts: Sequence[Any], name: Any) -> Any:
    parts = [part for part in parts if len(part)] or parts[:1]
    if all(isinstance(part, Ragged) for part in parts):
        offsets = offsets_of(np.concatenate([part.lengths for part in parts]))
        kept = offsets if offsets[-1] >> 31 else offsets.astype(parts[0].offsets.dtype)
        return trusted(_joined([part.values for part in parts], name), kept)
    if not all(isinstance(part, np.ndarray) and part.dtype == parts[0].dtype for part in parts):
        raise _unlike(name)
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return object_array([row for part in parts for row in part])
