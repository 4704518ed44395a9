"""Brings numbers of different types into one array, without changing an integer."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Return whether a type holds numbers or booleans. NumPy takes bfloat16 and its like for raw bytes."""
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def first_rounded(converted: NDArray[Any], given: Any) -> int | None:
    """Return the first integer in `given`, a flat sequence, that has another value in `converted`."""
    if converted.dtype.kind not in "fc":
        return None
    doubtful = np.flatnonzero(np.abs(converted) >= 2 << np.finfo(converted.dtype).nmant).tolist()
    integers = ((int(given[at]), at) for at in doubtful if isinstance(given[at], numbers.Integral))
    # Python compares an int with a float exactly, and NumPy does not.
    return next((number for number, at in integers if number != converted.item(at)), None)


def _checked(converted: NDArray[Any], given: Any, name: Any) -> NDArray[Any]:
    if (number := first_rounded(converted, given)) is not None:
        raise SchemaError(
            f"{name!r} mixes integers with {converted.dtype}, which would round {number}. Make all of its "
            "values integers, any default too."
        )
    return converted


def array_of(items: Sequence[Any], name: Any) -> NDArray[Any]:
    """Make an array of a flat list."""
    return _checked(np.array(items), items, name)


def cast(values: NDArray[Any], dtype: DTypeLike, name: Any) -> NDArray[Any]:
    """Convert to a type that NumPy would promote the values to."""
    converted = values.astype(dtype, copy=False)
    return _checked(converted, values.flat, name) if values.dtype.kind in "iu" else converted


def promoted(arrays: Sequence[NDArray[Any]], name: Any) -> Sequence[NDArray[Any]]:
    """Give the arrays one dtype."""
    dtypes = {array.dtype for array in arrays}
    return arrays if len(dtypes) < 2 else [cast(array, np.result_type(*dtypes), name) for array in arrays]


def holds(dtype: np.dtype[Any], values: NDArray[Any]) -> bool:
    """Return whether the values can be stored as `dtype`. Only a float may be rounded, to another float."""
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
    if values.dtype.kind in "fc" and dtype.kind in "fc":
        return bool((np.isinf(converted) == np.isinf(values)).all())
    return bool(converted.tolist() == values.tolist())
