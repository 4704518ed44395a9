"""From samples to a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfd.errors import SchemaError
from tfd.example.ragged import object_array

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
