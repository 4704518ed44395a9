"""Turns the values that users write into the three kinds of list that a feature can hold."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.ragged import Ragged, Steps, has_steps
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    # A flat int64 or float32 array, a list of bytes, or None for no values of no kind.
    Values = NDArray[Any] | list[bytes] | None

_STRINGS = (bytes, str, bytearray, memoryview)
_INTEGERS = (numbers.Integral, np.bool_)
_EXACT_BELOW = 2**24  # float32 holds every integer up to here.
_AMONG_FLOATS = "Keep it in a feature of integers, or make it a float if it may be rounded"
_OMIT_HINT = " (write_batch's on_null='omit' leaves out a null cell, but not a null inside a list)"


class Inexact(SchemaError):
    """A number would change as a float32 by more than the rounding of a fraction."""


def cannot_store(name: object, problem: str, kind: type[SchemaError] = SchemaError) -> SchemaError:
    return kind(f"Cannot store the feature {name!r}: {problem}.")


def too_large(name: str) -> SchemaError:
    return cannot_store(name, "it takes the record past protobuf's limit of 2 GiB. Split the value")


def as_float32(name: str, numbers: NDArray[Any], advice: str = _AMONG_FLOATS) -> NDArray[np.float32]:
    """Round floats to float32, and convert integers exactly. `advice` is for an integer that would change."""
    if numbers.dtype == np.float32:
        return numbers
    if numbers.dtype.kind in "iu":
        floats = numbers.astype(np.float32)
        if len(large := numbers[np.abs(floats) >= _EXACT_BELOW]):
            halves = (large.astype(np.float32) / 2).astype(large.dtype)  # 2**63 itself would not fit.
            changed = large[halves * 2 != large]
            if len(changed):
                problem = f"the integer {changed[0]} would become {int(np.float32(changed[0]))} as a float32"
                raise cannot_store(name, f"{problem}. {advice}", Inexact)
        return floats
    try:
        with np.errstate(over="raise"):
            return numbers.astype(np.float32)
    except FloatingPointError:
        advice = "Scale or clip it, or store the bytes of a float64 array"
        raise cannot_store(name, f"a value is beyond float32's limit of 3.4e38. {advice}", Inexact) from None


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise cannot_store(name, f"its name must be a str, not {type(name).__name__}")
    _as_bytes(name, name)


def as_dict(features: Any, what: str) -> dict[str, Any]:
    """Convert a mapping, DataFrame or Arrow table to a dict, and check its names."""
    if hasattr(features, "column_names"):
        pairs = list(zip(features.column_names, features.columns, strict=True))
    elif hasattr(features, "items"):
        pairs = list(features.items())
    else:
        raise TypeError(f"{what} must be a dict from names to values, not {type(features).__name__}")
    result = {}
    for name, value in pairs:
        check_name(name)
        if name in result:
            raise cannot_store(name, "the name occurs twice")
        result[name] = value
    return result


def as_array(name: str, value: Any) -> NDArray[Any] | None:
    """Convert any library's array to NumPy, or return None. Reject nulls, which would become numbers."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, _STRINGS) or not hasattr(value, "__array__"):
        return None
    nullable = hasattr(value, "isna") and not isinstance(getattr(value, "dtype", None), np.dtype)
    nulls = getattr(value, "null_count", 0)
    if (
        (isinstance(value, np.ma.MaskedArray) and np.ma.getmaskarray(value).any())
        or (nullable and np.asarray(value.isna()).any())
        or (nulls() if callable(nulls) else nulls)
        or _has_nested_nulls(value)
    ):
        raise cannot_store(name, f"it has missing values. Fill them in or leave them out{_OMIT_HINT}")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise cannot_store(name, f"NumPy cannot read this {type(value).__name__} ({error})") from error
    if array.dtype.kind == "f" and hasattr(value, "columns"):  # A table, whose integers are now floats.
        for column in value.columns if hasattr(value, "column_names") else (value[c] for c in value.columns):
            if (numbers := np.asarray(column)).dtype.kind in "iu":
                as_float32(name, numbers)
    return array


def check_pandas_integers(name: str, column: Any) -> None:
    """Refuse to round a column that looks like integers which pandas made floats, to hold a null."""
    if hasattr(column, "isna") and getattr(column, "dtype", None) == np.float64:
        numbers = np.asarray(column)
        if (nulls := np.isnan(numbers)).any():
            numbers = numbers[~nulls]
            if (np.abs(numbers) < 2**63).all() and (numbers == np.trunc(numbers)).all():
                advice = "Load the column as 'Int64', or cast it to 'float32' if it may be rounded"
                as_float32(name, numbers.astype(np.int64), advice)


def _has_nested_nulls(value: Any) -> bool:
    """Return whether the lists of an Arrow array, or of a pandas or Polars column, hold nulls."""
    dtype = getattr(value, "dtype", None)
    if hasattr(dtype, "inner"):  # Polars, which would explode an empty list to a null.
        lists = value.arr.to_list() if hasattr(dtype, "size") else value
        items = lists.filter(lists.list.len() > 0).explode()
        return bool(items.null_count()) or _has_nested_nulls(items)
    if hasattr(dtype, "pyarrow_dtype"):
        value = getattr(value, "array", value).__arrow_array__()
    if not hasattr(getattr(value, "type", None), "value_field"):
        return False
    inner = [chunk.flatten() for chunk in getattr(value, "chunks", [value])]
    return any(part.null_count or _has_nested_nulls(part) for part in inner)


def split_nulls(column: Any) -> tuple[Any, NDArray[np.bool_] | None]:
    """Return a column without its null rows, and a mask of those, or None if it has none.

    Nulls are dropped by the column's own library: NumPy would turn integers beside them into floats.
    """
    if any(view in str(getattr(column, "type", "")) for view in ("string_view", "binary_view")):
        column = column.to_pylist()  # Arrow cannot filter these.
    if str(getattr(column, "type", "")).startswith("dictionary"):  # A null may be one of its values.
        column = column.cast(column.type.value_type)
    if hasattr(column, "is_null") and hasattr(column, "filter"):  # Arrow and Polars.
        nulls = np.asarray(column.is_null(), bool)
        return (column.filter(~nulls), nulls) if nulls.any() else (column, None)
    if isinstance(column, np.ma.MaskedArray) and column.ndim and column.size:
        nulls = np.asarray(np.ma.getmaskarray(column).reshape(len(column), -1).all(axis=1))
    elif hasattr(column, "isna") and column.ndim == 1:
        nulls = np.asarray(column.isna())
    elif isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1:
        nulls = np.array([row is None for row in column], bool)
    elif isinstance(column, Sequence) and not isinstance(column, _STRINGS):
        nulls = np.array([row is None for row in column], bool)
        return ([row for row in column if row is not None], nulls) if nulls.any() else (column, None)
    else:
        return column, None
    return (column[~nulls], nulls) if nulls.any() else (column, None)


def flatten(name: str, value: Any) -> Values:
    """Flatten a scalar, an array or evenly nested lists, in row-major order."""
    array = as_array(name, value)
    if array is not None and array.dtype.kind != "O":
        return _flatten_array(name, array)
    leaves: list[Any] = []
    _collect(name, value if array is None else array, leaves, 0)
    if not leaves:
        return None if array is None else []
    return from_scalars(name, leaves)


def _flatten_array(name: str, array: NDArray[Any]) -> Values:
    kind = array.dtype.kind
    if kind in "SUT":
        return [_as_bytes(name, item) for item in array.ravel().tolist()]
    if kind == "f" or array.dtype.name.startswith(("bfloat", "float8")):
        return np.require(as_float32(name, array), None, ["C", "A"]).ravel()
    if kind not in "biu":
        raise cannot_store(
            name, f"a feature holds integers, floats or bytes, not {array.dtype}. Convert it first"
        )
    if kind == "u" and array.itemsize == 8 and array.size and int(array.max()) >= 2**63:
        raise cannot_store(name, f"{array.max()} does not fit in int64")
    return np.require(array, np.int64, ["C", "A"]).ravel()


def _collect(name: str, value: Any, leaves: list[Any], depth: int) -> tuple[int, ...]:
    """Append the scalars in `value` to `leaves`, and return its shape."""
    if depth > 64:
        raise cannot_store(name, "its lists are nested too deeply")
    if isinstance(value, (*_STRINGS, int, float, np.generic)):
        leaves.append(value)
        return ()
    if (array := as_array(name, value)) is not None:
        if array.dtype.kind != "O":
            flat = _flatten_array(name, array)
            leaves.extend(flat.tolist() if isinstance(flat, np.ndarray) else flat or ())
            return array.shape
        value = array.tolist()
    if isinstance(value, _STRINGS) or not isinstance(value, Sequence):
        leaves.append(value)
        return ()
    shapes = {_collect(name, item, leaves, depth + 1) for item in value}
    if len(shapes) > 1:
        raise cannot_store(name, "its nested lists differ in length. Pad them, or make them a tfd.Ragged")
    return (len(value), *(shapes.pop() if shapes else ()))


def is_scalar_type(kind: type) -> bool:
    return kind is not np.timedelta64 and issubclass(kind, (*_STRINGS, *_INTEGERS, numbers.Real))


def from_scalars(name: str, items: Sequence[Any]) -> Values:
    """Convert a flat, non-empty list. One float among integers makes them all floats."""
    types = set(map(type, items))
    if types == {bytes}:
        return list(items)
    if wrong := sorted(kind.__name__ for kind in types if not is_scalar_type(kind)):
        if "NoneType" in wrong:
            raise cannot_store(
                name, f"None is not a value. Give an empty list, or leave the feature out{_OMIT_HINT}"
            )
        raise cannot_store(
            name, f"a feature holds integers, floats or bytes, not {wrong[0]}. Convert it first"
        )
    strings = [issubclass(kind, _STRINGS) for kind in types]
    if all(strings):
        return [_as_bytes(name, item) for item in items]
    if any(strings):
        raise cannot_store(name, "it mixes numbers with strings")
    integers = {kind for kind in types if issubclass(kind, _INTEGERS)}
    whole = [int(item) for item in items if type(item) in integers] if integers else []
    for extreme in (min(whole, default=0), max(whole, default=0)):
        if not -(2**63) <= extreme < 2**63:
            shown = extreme if extreme.bit_length() < 256 else f"an integer of {extreme.bit_length()} bits"
            raise cannot_store(name, f"{shown} does not fit in int64")
    if integers == types:
        return np.array(whole, np.int64)
    if whole and max(max(whole), -min(whole)) > _EXACT_BELOW:
        as_float32(name, np.array(whole, np.int64))
    return as_float32(name, np.array(items, np.longdouble if np.longdouble in types else np.float64))


def _as_bytes(name: str, item: Any) -> bytes:
    if not isinstance(item, str):
        return bytes(item)
    try:
        return item.encode()
    except UnicodeEncodeError:
        raise cannot_store(name, "text with a lone surrogate has no UTF-8 form. Encode it yourself") from None


def rows_of(name: str, value: Any, what: str) -> Sequence[Any] | NDArray[Any]:
    """Return `value` as a sequence or array that can be iterated along its first axis."""
    if isinstance(value, Ragged):
        return list(value)
    if isinstance(
        value, Steps
    ):  # An object array, unlike a list, is of the bytes kind even when it is empty.
        return [np.empty(0, object) if type(step) is list and not step else step for step in value]
    array = as_array(name, value)
    if array is not None and array.ndim:
        return array
    if isinstance(value, (*_STRINGS, Mapping)) or not isinstance(value, Sequence):
        raise cannot_store(name, f"expected a list or array of {what}, found {type(value).__name__}")
    return value


def unify(name: str, parts: Iterable[Values]) -> list[Values]:
    """Cast the rows of a column, or the steps of a feature list, to one kind. Empty ones do not count."""
    parts = list(parts)
    typed = [part for part in parts if part is not None]
    typed = [part for part in typed if len(part)] or typed[:1]
    arrays = [part for part in typed if isinstance(part, np.ndarray)]
    if not typed:
        return parts
    if not arrays:
        return [part if isinstance(part, list) else [] for part in parts]
    if len(arrays) < len(typed):
        raise cannot_store(name, "it mixes numbers with strings")
    dtype = np.float32 if any(part.dtype.kind == "f" for part in arrays) else np.int64
    if dtype is np.float32 and (integers := [part for part in arrays if part.dtype.kind != "f"]):
        as_float32(name, np.concatenate(integers))
    return [np.asarray(() if part is None else part, dtype) for part in parts]


def flatten_steps(name: str, value: Any) -> tuple[Values, ...]:
    """Flatten each step of a feature list."""
    steps = rows_of(name, value, "steps")
    if isinstance(steps, np.ndarray) and steps.size and steps.dtype.kind in "biuf":
        return tuple(np.asarray(_flatten_array(name, steps)).reshape(len(steps), -1))
    return tuple(unify(name, (flatten(name, step) for step in steps)))


def convert(name: str, value: Any, is_list: bool = False) -> Values | tuple[Values, ...]:
    """Convert a value that the kernel's encoder cannot read directly. The encoder calls this."""
    check_name(name)
    return (flatten_steps if is_list or has_steps(value) else flatten)(name, value)
