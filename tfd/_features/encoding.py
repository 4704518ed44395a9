"""Encodes Python values, or a batch of columns, as serialized records and protobuf messages."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._features.ragged import ABSENT, Ragged, has_steps, offsets_of
from tfd._features.values import (
    Inexact,
    as_dict,
    as_float32,
    cannot_store,
    check_pandas_integers,
    convert,
    flatten,
    from_scalars,
    is_scalar_type,
    rows_of,
    split_nulls,
    too_large,
    unify,
)
from tfd._util.imports import import_late

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._features.values import Values
    from tfd.pb2 import Example, Feature


_TYPES = ("int", "float", "string", "bytes")


def encode_example(features: Mapping[str, Any], feature_lists: Mapping[str, Any] | None = None) -> bytes:
    """Serialize an Example, or a SequenceExample if there are `feature_lists` or a `Ragged` value."""
    if type(features) is not dict:
        features = as_dict(features, "a record")
    if feature_lists is not None and type(feature_lists) is not dict:
        feature_lists = as_dict(feature_lists, "feature_lists")
    try:
        return _core.encode_record(features, feature_lists, convert)
    except _core.MessageTooLarge as error:
        raise too_large(error.args[0]) from None


def dict_to_example(
    data_dict: Mapping[str, Any], config: Mapping[str, Mapping[str, Any]] | None = None
) -> Example:
    """Return an Example message with one feature for each item of `data_dict`.

    Args:
        data_dict: Values by name. They are stored as `TFRecordWriter.write` stores them.
        config: Maps a name to `{"type": "int" | "float" | "string" | "bytes", "shape": (...)}`. That feature
            must be present, is converted to the type, and must fill the shape: `()` or `[]` is a scalar,
            and None or -1 is any length.

    Raises:
        SchemaError: A value cannot be stored, or does not match `config`.
    """
    data = as_dict(data_dict, "data_dict")
    config = config or {}
    for name in config:
        if name not in data:
            raise cannot_store(name, "the config names it, but the data lacks it")
    typed = dict(data)
    for name, value in data.items():
        if name in config or has_steps(value):  # Or these would make it a SequenceExample.
            values = _configured(name, value, config[name]) if name in config else flatten(name, value)
            # An object array, unlike a list, is of the bytes kind even when it is empty.
            as_bytes = isinstance(values, list)
            typed[name] = np.array(values, object) if as_bytes else [] if values is None else values
    example: Example = import_late("tfd.pb2").Example.FromString(encode_example(typed))
    return example


def make_int_feature(value: Any) -> Feature:
    """Return a Feature message with an int64 list.

    Args:
        value: One whole number, or any iterable of them.

    Raises:
        SchemaError: A value is not a whole number that fits int64.
    """
    return _make_feature(value, "int")


def make_float_feature(value: Any) -> Feature:
    """Return a Feature message with a float list.

    Args:
        value: One number, or any iterable of them.

    Raises:
        SchemaError: A value is not a number, is beyond float32, or is an integer that float32 would change.
    """
    return _make_feature(value, "float")


def make_bytes_feature(value: Any, value_type: str = "bytes") -> Feature:
    """Return a Feature message with a bytes list.

    Args:
        value: Bytes or text, or any iterable of them. Text is stored as UTF-8.
        value_type: "string" or "bytes". The result is the same.

    Raises:
        SchemaError: A value is neither bytes nor text, or `value_type` is unknown.
    """
    if value_type not in ("string", "bytes"):
        raise cannot_store("value", f"value_type must be 'string' or 'bytes', not {value_type!r}")
    return _make_feature(value, value_type)


def _make_feature(value: Any, kind: str) -> Feature:
    if isinstance(value, Iterable) and not isinstance(value, Sequence) and not hasattr(value, "__array__"):
        value = list(value)
    feature: Feature = dict_to_example({"value": value}, {"value": {"type": kind}}).features.feature["value"]
    return feature


def _configured(name: str, value: Any, entry: Mapping[str, Any]) -> Values:
    if not isinstance(entry, Mapping) or entry.get("type") not in _TYPES:
        raise cannot_store(name, f"its config needs a 'type' out of {', '.join(_TYPES)}; found {entry!r}")
    values = _cast(name, value, entry["type"])
    if (shape := entry.get("shape")) is not None:
        sizes = [shape] if isinstance(shape, int) else list(shape)
        known = [size for size in sizes if size not in (None, -1)]
        wanted, found = math.prod(known), 0 if values is None else len(values)
        has_free_size = len(known) < len(sizes) and wanted > 0
        fits = found % wanted == 0 if has_free_size else found == wanted
        if not fits:
            raise cannot_store(name, f"{found} values do not make the shape {tuple(sizes)}")
    return values


def _cast(name: str, value: Any, kind: str) -> Values:
    try:
        values = flatten(name, value)
    except Inexact:
        if kind != "int":
            raise
        return _as_integers(name, value)
    dtype = {"int": np.int64, "float": np.float32}.get(kind)
    if values is None or not len(values):
        return [] if dtype is None else np.empty(0, dtype)
    if isinstance(values, list):
        if dtype is not None:
            raise cannot_store(name, f"expected {kind} values, found strings")
        return values
    if dtype is None:
        raise cannot_store(
            name, f"expected {kind} values, found numbers. For an array's bytes, call tobytes()"
        )
    if kind == "float":
        return as_float32(name, values)
    return values if values.dtype == np.int64 else _as_integers(name, value)


def _as_integers(name: str, value: Any) -> Values:
    """Convert numbers among which are floats, without going through float32."""
    exact = np.array(value, object).ravel().tolist()
    if not all(math.isfinite(number) and number == int(number) for number in exact):
        raise cannot_store(name, "expected int values, found fractions. Round them first")
    return flatten(name, [int(number) for number in exact])


_STORED = np.dtype(np.int64), np.dtype(np.float32)


class _Column(NamedTuple):
    name: str
    values: Values | _core.Strings
    rows: NDArray[np.int64]  # Where each row starts: in `steps` if there are any, else in `values`.
    steps: NDArray[np.int64] | None = None
    missing: bytes | None = None  # As in a Ragged.


def column_encoder(columns: Any, feature_lists: Any, omit_nulls: bool) -> _core.ColumnEncoder:
    """Check every value of a batch, and return its encoder."""
    prepared = [
        _prepare(_feature_list if _has_steps(column) else _feature, name, column, omit_nulls)
        for name, column in as_dict(columns, "columns").items()
    ]
    if feature_lists is not None:
        prepared += [
            _prepare(_feature_list, name, column, omit_nulls)
            for name, column in as_dict(feature_lists, "feature_lists").items()
        ]
    count = len(prepared[0].rows) - 1 if prepared else 0
    lists = set()
    for name, _, rows, steps, _ in prepared:
        if len(rows) - 1 != count:
            raise cannot_store(name, f"it has {len(rows) - 1} rows, but {prepared[0].name!r} has {count}")
        if steps is not None:
            if name in lists:
                raise cannot_store(name, "the name occurs twice")
            lists.add(name)
    try:
        return _core.ColumnEncoder(count, prepared, feature_lists is not None)
    except _core.MessageTooLarge as error:
        raise too_large(error.args[0]) from None


def _prepare(build: Callable[[str, Any], _Column], name: str, column: Any, omit_nulls: bool) -> _Column:
    check_pandas_integers(name, column)
    present, nulls = split_nulls(column) if omit_nulls else (column, None)
    prepared = build(name, present)
    if isinstance(column, Ragged) and column.missing is not None:
        # A row that the caller has filled since is written.
        return prepared._replace(missing=(column.missing * (column.lengths == 0)).tobytes())
    if nulls is None:
        return prepared
    missing = (nulls * np.uint8(ABSENT)).tobytes()
    return prepared._replace(rows=prepared.rows[offsets_of(~nulls)], missing=missing)


def _is_nested(column: Any) -> bool:
    return isinstance(column, Ragged) and isinstance(column.values, Ragged)


def _has_steps(column: Any) -> bool:
    """Return whether the rows are feature lists, as in a batch or in the samples that were read."""
    if isinstance(column, (list, tuple)) or (type(column) is np.ndarray and column.ndim == 1):
        return any(map(has_steps, itertools.islice((row for row in column if row is not None), 1)))
    return has_steps(column.values) if isinstance(column, Ragged) else has_steps(column, 1)


def _even_offsets(count: int, width: int) -> NDArray[np.int64]:
    if not width:
        return np.zeros(count + 1, np.int64)
    return np.arange(0, count * width + 1, width, dtype=np.int64)


def _starts(parts: Sequence[Any]) -> NDArray[np.int64]:
    return np.cumsum([0, *(0 if part is None else len(part) for part in parts)], dtype=np.int64)


def _offsets(name: str, column: Any, limit: int) -> NDArray[np.int64]:
    offsets = np.array(column.offsets, np.int64)
    if offsets.ndim != 1 or not len(offsets) or (np.diff(offsets, prepend=0, append=limit) < 0).any():
        raise cannot_store(name, f"its offsets must rise from 0 to at most {limit}")
    return offsets


def _are_arrays(rows: Any) -> bool:
    """Return whether all rows are arrays of numbers of one dtype, so that joining them changes no value."""
    is_plain = set(map(type, rows)) == {np.ndarray}
    return is_plain and rows[0].dtype.kind in "biuf" and len({row.dtype for row in rows}) == 1


def _joined(name: str, rows: list[Any]) -> tuple[Values | _core.Strings, NDArray[np.int64]] | None:
    """Return the values and offsets of rows that are all such arrays, or all lists of strings."""
    if _are_arrays(rows):
        return flatten(name, np.concatenate(rows, None)), offsets_of([row.size for row in rows])
    if set(map(type, rows)) <= {list, tuple} and (strings := _core.strings_of(itertools.chain(*rows))):
        return strings, offsets_of(list(map(len, rows)))
    return None


def _feature(name: str, column: Any) -> _Column:
    if _is_nested(column):
        raise cannot_store(
            name, "a record has room for two ragged levels, steps and values, and this has more"
        )
    if isinstance(column, Ragged):
        inner = _feature(name, column.values)
        return _Column(name, inner.values, inner.rows[_offsets(name, column, len(inner.rows) - 1)])
    rows = rows_of(name, column, "rows")
    count = len(rows)
    if isinstance(rows, np.ndarray) and (rows.dtype.kind != "O" or not rows.size):
        numbers = rows.ravel() if rows.dtype in _STORED and rows.flags.aligned else flatten(name, rows)
        return _Column(name, numbers, _even_offsets(count, rows.size // max(count, 1)))
    if count and (strings := _core.strings_of(rows)) is not None:
        return _Column(name, strings, _even_offsets(count, len(strings) // count))
    items = rows.ravel().tolist() if isinstance(rows, np.ndarray) else list(rows)
    if len(items) == count and (found := _core.numbers_of(items) or _joined(name, items)):
        return _Column(name, *found)
    if count and all(map(is_scalar_type, set(map(type, items)))):
        return _Column(name, from_scalars(name, items), _even_offsets(count, len(items) // count))
    parts: list[Any] = unify(name, (flatten(name, row) for row in rows))
    if not parts or parts[0] is None:
        return _Column(name, None, _even_offsets(count, 0))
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
        return _Column(name, steps.values, _even_offsets(count, length), steps.rows)
    lists: list[Any] = [row if type(row) is list else rows_of(name, row, "steps") for row in rows]
    is_even = _are_arrays(lists) and len({row.shape[1:] for row in lists}) == 1 and any(map(len, lists))
    steps = _feature(name, np.concatenate(lists) if is_even else list(itertools.chain.from_iterable(lists)))
    return _Column(name, steps.values, _starts(lists), steps.rows)
