"""Makes serialized records, and protobuf messages, from Python values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.values import as_dict, convert, flatten, flatten_steps, refusal, too_large
from tfd._util.imports import import_late

if TYPE_CHECKING:
    from tfd._features.values import Values
    from tfd.pb2 import Example, Feature

_TYPES = ("int", "float", "string", "bytes")


def encode_example(features: Mapping[str, Any], feature_lists: Mapping[str, Any] | None = None) -> bytes:
    """A serialized Example; with `feature_lists`, or a `Ragged` value, a SequenceExample."""
    if type(features) is not dict:
        features = as_dict(features, "a record")
    lists = None
    if feature_lists is not None:
        lists = {
            name: flatten_steps(name, steps)
            for name, steps in as_dict(feature_lists, "feature_lists").items()
        }
    try:
        return _core.encode_record(features, lists, convert)
    except _core.MessageTooLarge as error:
        raise too_large(error.args[0]) from None


def dict_to_example(
    data_dict: Mapping[str, Any], config: Mapping[str, Mapping[str, Any]] | None = None
) -> Example:
    """Return an Example with one feature for each item of `data_dict`.

    `config` maps a name to `{"type": "int" | "float" | "string" | "bytes", "shape": (...)}`. A feature named
    there must be present, is converted to that type, and must fill that shape: `()` or `[]` is a scalar,
    and None or -1 is any length. Other features are stored as `TFRecordWriter.write` stores them.
    """
    data = as_dict(data_dict, "data_dict")
    config = config or {}
    for name in config:
        if name not in data:
            raise refusal(name, "the config names it, but the data lacks it")
    features = {
        name: _configured(name, value, config[name]) if name in config else flatten(name, value)
        for name, value in data.items()
    }
    example: Example = import_late("tfd.pb2").Example.FromString(_serialize(features))
    return example


def make_int_feature(value: Any) -> Feature:
    """Return a Feature with an int64 list, from one whole number or a list or array of them."""
    return _feature(value, "int")


def make_float_feature(value: Any) -> Feature:
    """Return a Feature with a float list, from one number or a list or array of them."""
    return _feature(value, "float")


def make_bytes_feature(value: Any, value_type: str = "bytes") -> Feature:
    """Return a Feature with a bytes list. `value_type` is "string" or "bytes"; text is stored as UTF-8."""
    if value_type not in ("string", "bytes"):
        raise refusal("value", f"value_type must be 'string' or 'bytes', not {value_type!r}")
    return _feature(value, value_type)


def _feature(value: Any, kind: str) -> Feature:
    feature: Feature = dict_to_example({"value": value}, {"value": {"type": kind}}).features.feature["value"]
    return feature


def _serialize(features: dict[str, Values]) -> bytes:
    # An object array, unlike a list, is of the bytes kind even when it is empty.
    return encode_example(
        {
            name: [] if values is None else np.array(values, object) if isinstance(values, list) else values
            for name, values in features.items()
        }
    )


def _configured(name: str, value: Any, entry: Mapping[str, Any]) -> Values:
    if not isinstance(entry, Mapping) or entry.get("type") not in _TYPES:
        raise refusal(name, f"its config needs a 'type' out of {', '.join(_TYPES)}; found {entry!r}")
    values = _cast(name, value, entry["type"])
    if (shape := entry.get("shape")) is not None:
        sizes = [shape] if isinstance(shape, int) else list(shape)
        known = [size for size in sizes if size not in (None, -1)]
        wanted, found = math.prod(known), 0 if values is None else len(values)
        if found % wanted if len(known) < len(sizes) and wanted else found != wanted:
            raise refusal(name, f"{found} values do not make the shape {tuple(sizes)}")
    return values


def _cast(name: str, value: Any, kind: str) -> Values:
    values = flatten(name, value)
    dtype = {"int": np.int64, "float": np.float32}.get(kind)
    if values is None or not len(values):
        return [] if dtype is None else np.empty(0, dtype)
    if isinstance(values, list):
        if dtype is not None:
            raise refusal(name, f"expected {kind} values, found strings")
        return values
    if dtype is None:
        raise refusal(name, f"expected {kind} values, found numbers. For an array's bytes, call tobytes()")
    if kind == "float" or values.dtype == np.int64:
        return values.astype(dtype)
    exact = np.array(value, object).ravel().tolist()  # `values` has been rounded to float32.
    if not all(math.isfinite(number) and number == int(number) for number in exact):
        raise refusal(name, "expected int values, found fractions. Round them first")
    return flatten(name, [int(number) for number in exact])
