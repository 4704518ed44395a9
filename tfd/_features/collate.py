"""Collates samples into a batch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Container, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tfd import _core
from tfd._features import exact, sparse
from tfd._features.columns import tuple_like
from tfd._features.ragged import (
    UNTYPED,
    Ragged,
    Steps,
    TensorRagged,
    as_array,
    as_steps,
    has_steps,
    object_array,
    offsets_of,
    step_ndim,
    unchecked_ragged,
)
from tfd._features.sparse import Sparse
from tfd.errors import SchemaError

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_SMALL = 1024  # Arrays of up to so many bytes are joined sooner than NumPy stacks them.


class Field(NamedTuple):
    """What is known of one of a view's features, without reading it."""

    padding: Any = None  # What its rows are padded with, if they are.
    collated: Literal["ragged", "objects"] | None = None  # What its column is, if it is not stacked.
    is_list: bool = False  # By its spec. Without one, a record's single value is in a list too.


Schema = Mapping[Any, Field]


class Parts(tuple[Any, ...]):
    """A field of a sample whose items are collated apart, where any other tuple would be one object."""


def collate(samples: Sequence[Any], schema: Schema, encoded: Container[str] = ()) -> Any:
    """Turn samples into columns. Dicts and tuples are collated item by item.

    Numbers, arrays and tensors are stacked, and anything else is kept as it is, in an object array. So are
    the fields at the paths `encoded`, which a decoder is waiting for; a sample that lacks one gets None.
    """

    def dicts(lists: dict[Any, list[Any]], prefix: str) -> dict[Any, Any]:
        return {name: column(items, name, f"{prefix}{name}") for name, items in lists.items()}

    def transposed(items: Sequence[Mapping[Any, Any]], prefix: str) -> dict[Any, list[Any]]:
        names = items[0].keys()
        if differing := [item for item in items if item.keys() != names]:
            names = dict.fromkeys(name for item in items for name in item).keys()
            if any(f"{prefix}{name}" not in encoded for item in items for name in names - item.keys()):
                raise SchemaError(
                    f"The samples of a batch have different fields: {list(items[0])} and "
                    f"{list(differing[0])}. Make the mapped function return the same fields for each."
                )
        return {name: [item.get(name) for item in items] for name in names}

    def column(items: Sequence[Any], name: Any, path: str) -> Any:
        collated = "objects" if path in encoded else schema[name].collated if name in schema else None
        if collated:
            return _ragged(items, name) if collated == "ragged" else object_array(items)
        if all(type(item) is Parts and len(item) == len(items[0]) for item in items):
            return tuple(_stacked(part, name) for part in zip(*items, strict=True))
        if all(isinstance(item, dict) for item in items) and (
            encoded or all(item.keys() == items[0].keys() for item in items)
        ):
            return dicts(_core.lists_of(items) or transposed(items, f"{path}/"), f"{path}/")
        return _stacked(items, name)

    if not samples:
        return {}
    if (lists := _core.lists_of(samples)) or all(isinstance(sample, Mapping) for sample in samples):
        return dicts(lists or transposed(samples, ""), "")
    if all(isinstance(sample, tuple) and len(sample) == len(samples[0]) for sample in samples):
        columns = enumerate(zip(*samples, strict=True))
        return tuple_like(samples[0], [column(items, number, str(number)) for number, items in columns])
    return column(samples, 0, "")


def _stacked(items: Sequence[Any], name: Any) -> Any:
    first, types = items[0], _core.types_of(items)
    if types <= {bytes, str}:
        return object_array(items)
    if len(types) == 1 and isinstance(first, np.integer | np.floating) and first.dtype.kind != "m":
        return np.fromiter(items, first.dtype, len(items))
    if all(issubclass(kind, _NUMBERS) for kind in types):
        return exact.array_of(items, name)
    if types == {np.ndarray} and first.dtype.kind in "biufc" and first.dtype.isnative:
        dtypes, shapes = [item.dtype for item in items], [item.shape for item in items]
        if dtypes.count(first.dtype) == shapes.count(first.shape) == len(items):
            if 0 < first.nbytes <= _SMALL:
                with contextlib.suppress(TypeError):  # Some are not contiguous.
                    return np.frombuffer(bytearray().join(items), first.dtype).reshape(-1, *first.shape)
            return np.array(items)
    if all(_is_array(item) and item.shape == first.shape for item in items):
        torch = _torch_of(items)
        whole = torch.stack(items) if torch else np.stack(exact.promoted(list(map(np.asarray, items)), name))
        return as_steps(whole, step_ndim(first) if has_steps(first) else None)
    if all(
        isinstance(item, Sparse) and (item.shape, item.dtype) == (first.shape, first.dtype) for item in items
    ):
        return sparse.stack(items)
    if np.ndarray in types and not any(
        getattr(item, "shape", not isinstance(item, _NUMBERS)) for item in items
    ):
        return _stacked([item[()] if type(item) is np.ndarray else item for item in items], name)
    if any(_is_array(item) or isinstance(item, _NUMBERS) for item in items):
        forms = dict.fromkeys(str(getattr(item, "shape", type(item).__name__)) for item in items)
        raise SchemaError(
            f"The column {name!r} cannot be stacked: it has {' and '.join(list(forms)[:2])}. If its rows "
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
            values = np.concatenate(exact.promoted(list(map(np.asarray, filled)), name))
            if isinstance(items[0], Steps):
                return unchecked_ragged(
                    as_steps(values if values.size else values.astype(object), values.ndim - 1), offsets
                )
            is_untyped = not offsets[-1] and isinstance(items[0], list)
            missing = np.full(len(rows), UNTYPED, np.uint8) if is_untyped else None
            return unchecked_ragged(as_steps(values, step_ndim(filled[0])), offsets, missing=missing)
    raise SchemaError(
        f"The column {name!r} is declared ragged, so each sample must have a list or an array there, and "
        "only their first axes may differ."
    )


def _is_array(item: Any) -> bool:
    return hasattr(item, "__array__") and hasattr(item, "shape") and not isinstance(item, (str, bytes))
