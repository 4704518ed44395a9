"""Keys in any shape and form, and the rows of those that are absent."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tfd._features.columns import spread
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

OnMissing = Literal["raise", "mask"]

MASK_COLUMN = "__mask__"


def as_python(keys: Any) -> Any:
    """Turn an array, a tensor or an Arrow value into lists. Anything else is returned as it is."""
    if isinstance(keys, (str, bytes, int, list, memoryview)):
        return keys
    for method in ("to_pylist", "tolist", "to_list", "as_py"):
        if hasattr(keys, method):
            return getattr(keys, method)()
    return np.asarray(keys).tolist() if hasattr(keys, "__array__") else keys


def flatten_keys(keys: Any) -> tuple[list[Any], tuple[int, ...]]:
    """Return the keys as one list, and their shape."""
    if type(keys) is list and keys and type(keys[0]) in (str, bytes, int):
        return keys, (len(keys),)
    if hasattr(keys, "as_py"):  # An Arrow scalar: one key, or one list of them.
        value = keys.as_py()
        return flatten_keys(value) if isinstance(value, list) else ([value], ())
    if isinstance(keys, (str, bytes, bytearray)):
        raise TypeError(f"expected a list of keys: write [{keys!r}]")
    shape = tuple(getattr(keys, "shape", [-1]))
    if not shape or not all(shape):
        return [] if shape else [as_python(keys)], shape
    flat = list(as_python(keys))
    shape = (len(flat),)
    while flat and type(flat[0]) not in (str, bytes, int):
        flat = list(map(as_python, flat))
        sizes = {len(row) if isinstance(row, (list, tuple)) else -1 for row in flat}
        if sizes == {-1}:
            break
        if len(sizes) > 1:
            raise InputError('The rows of keys differ in length. Pad them, and pass on_missing="mask".')
        shape, flat = (*shape, *sizes), list(itertools.chain.from_iterable(flat))
    return flat, shape


def with_absent_rows(
    columns: dict[str, Any],
    found: NDArray[np.bool_],
    defaults: Mapping[str, Any],
    paddings: Mapping[str, Any],
) -> dict[str, Any]:
    """Spread columns over the rows where `found` is true, and add it as the mask.

    The other rows get the feature's default or padding, or else zeros, `b""` or no values.
    """
    if MASK_COLUMN in columns:
        raise InputError(f"A feature is named {MASK_COLUMN!r}, as the mask is. Leave it out with features=.")
    filled = {}
    for name, column in columns.items():
        fill = paddings.get(name, 0 if column.dtype != object else "" if name == "__key__" else b"")
        filled[name] = spread(
            column, found, defaults[name].reshape(column.shape[1:]) if name in defaults else fill
        )
    return filled | {MASK_COLUMN: found}
