"""Decodes one feature's stored values to its column."""

from __future__ import annotations

import math
import zlib
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._features.ragged import Ragged, object_array, offsets_of, unchecked_ragged
from tfd._formats.tfrecord import MAX_RECORD
from tfd._tfds.pixels import decode_pixels, decode_plain_jpegs
from tfd._tfds.schema import Feature, Leaf, Shape, numpy_dtype
from tfd.errors import Error

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Stored(NamedTuple):
    """One stored key of a batch: flat values, and the offsets that divide them among the records."""

    values: NDArray[Any]
    bounds: NDArray[np.int64]


class SchemaMismatch(Exception):
    """A record does not match the schema. The arguments are its number in the batch, and the reason."""


def is_dynamic(feature: Feature) -> bool:
    """Return whether the feature's shape is stored beside its value."""
    return feature.encoding in ("bytes", "zlib") and feature.shape.count(None) > 1


def stored_dtype(feature: Feature) -> str:
    if feature.encoding != "none" or feature.dtype == "string":
        return "string"
    return "float32" if "float" in feature.dtype else "int64"


def item_size(feature: Feature) -> int | None:
    """Return how many stored values one item takes, or None if that varies."""
    if feature.encoding != "none":
        return 1
    return None if None in feature.shape else math.prod(size or 0 for size in feature.shape)


def stored_keys(leaf: Leaf) -> list[tuple[str, str]]:
    """List the (key, dtype) of the values, the row lengths (outermost first), and any stored shapes."""
    suffix = "/ragged_flat_values" if len(leaf.outer) > 1 else ""
    base = leaf.key + "/value" if is_dynamic(leaf.feature) else leaf.key
    keys = [(base + suffix, stored_dtype(leaf.feature))]
    keys += [(f"{base}/ragged_row_lengths_{level}", "int64") for level in range(len(leaf.outer) - 1)]
    if is_dynamic(leaf.feature):
        keys.append((leaf.key + "/shape" + suffix, "int64"))
    return keys


def _require(valid: NDArray[Any], what: str, counts: NDArray[Any]) -> None:
    if not valid.all():
        record = int(valid.argmin())
        raise SchemaMismatch(record, f"expected {what}, found {counts[record]}")


def _cast(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    if dtype == "uint64":
        return values.view(np.uint64)
    with np.errstate(over="ignore"):
        return values.astype(numpy_dtype(dtype), copy=False)


def _missing_value(dtype: str) -> Any:
    """Return what TensorFlow gives for an optional feature that is None."""
    if dtype in ("string", "bool", "float64"):
        return {"string": b"", "bool": False, "float64": -np.inf}[dtype]
    return (np.finfo if "float" in dtype else np.iinfo)(numpy_dtype(dtype)).min


def absent_records(feature: Feature, stored: Stored) -> NDArray[np.int64]:
    """Return the records in which an optional feature, outside any sequence, is None."""
    absent = np.diff(stored.bounds) == 0
    if feature.encoding != "none":
        absent[~absent] = [not len(data) for data in stored.values]
    elif not item_size(feature):
        absent[:] = False  # An empty value is stored as None is.
    return np.flatnonzero(absent)


def may_be_filled(feature: Feature, column: Any) -> bool:
    """Return whether an optional feature's column holds the value that TensorFlow gives for None."""
    return (
        isinstance(column, np.ndarray)
        and None not in feature.shape
        and bool((column == _missing_value(feature.dtype)).any())
    )


def _resolve_shape(shape: Shape, count: int) -> tuple[int, ...]:
    """Fill in a shape's one unknown size, from the number of values."""
    known = math.prod(size for size in shape if size is not None)
    return tuple(count // max(known, 1) if size is None else size for size in shape)


def _decode_item(feature: Feature, data: Any, shape: Shape) -> NDArray[Any]:
    if feature.encoding == "image":
        array = decode_pixels(data, feature.dtype, shape[2])
        if any(size not in (None, found) for size, found in zip(shape, array.shape, strict=True)):
            raise ValueError(f"expected an image of shape {shape}, found {array.shape}")
        return array
    if feature.optional and not len(data):
        return np.full(_resolve_shape(shape, 0), _missing_value(feature.dtype), numpy_dtype(feature.dtype))
    if feature.encoding == "zlib":
        stream = zlib.decompressobj()
        data = stream.decompress(data, MAX_RECORD)
        if not stream.eof:
            raise ValueError("its zlib stream does not end")
    if feature.dtype == "bfloat16":
        flat = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        flat = np.frombuffer(bytearray(data), feature.dtype)
    return flat.reshape(_resolve_shape(shape, len(flat)))


def _stacked(feature: Feature, arrays: list[NDArray[Any]]) -> Any:
    """Combine arrays of varying shape: a Ragged if only the first size varies, else an object array."""
    shape: Any = feature.shape
    if None in shape[1:]:
        return object_array(arrays)
    values = np.concatenate(arrays) if arrays else np.empty((0, *shape[1:]), numpy_dtype(feature.dtype))
    return unchecked_ragged(values, offsets_of([len(array) for array in arrays]))


def _encoded_items(feature: Feature, stored: Stored, shapes: Stored | None) -> Any:
    values, bounds = stored
    rank, arrays = len(feature.shape), []
    if shapes is not None:
        counts = np.diff(shapes.bounds)
        _require(counts == rank * np.diff(bounds), "a stored shape for each value", counts)
    dense, left = None, list(range(len(values)))
    if None not in feature.shape:
        dense = np.empty((len(values), *_resolve_shape(feature.shape, 0)), numpy_dtype(feature.dtype))
        if feature.encoding == "image":
            left = decode_plain_jpegs(values.tolist(), dense)
    for number in left:
        shape = feature.shape if shapes is None else tuple(shapes.values[rank * number :][:rank].tolist())
        try:
            array = _decode_item(feature, values[number], shape)
        except (Error, MemoryError):
            raise
        except Exception as error:
            record = int(np.searchsorted(bounds, number, "right")) - 1
            raise SchemaMismatch(record, f"it cannot be decoded ({error})") from None
        if dense is None:
            arrays.append(array)
        else:
            dense[number, ...] = array
    return _stacked(feature, arrays) if dense is None else dense


def _plain_items(feature: Feature, stored: Stored, one_per_record: bool) -> tuple[Any, NDArray[np.int64]]:
    """Reshape unencoded values to items. Return them, and the offsets that divide them among records."""
    values, bounds = _cast(stored.values, feature.dtype), stored.bounds
    counts, shape = np.diff(bounds), feature.shape
    known = math.prod(size for size in shape if size is not None)
    if None not in shape and one_per_record:
        if feature.optional and known and not counts.all():
            filled = np.full((len(counts), known), _missing_value(feature.dtype), values.dtype)
            _require((counts == 0) | (counts == known), f"{known} values", counts)
            filled[counts > 0] = values.reshape(-1, known)
            values, counts = filled, np.full_like(counts, known)
        _require(counts == known, f"{known} values for shape {shape}", counts)
        return values.reshape(len(counts), *_resolve_shape(shape, 0)), np.arange(len(bounds))
    _require(
        counts % known == 0 if known else counts == 0,
        f"a multiple of {known} values for shape {shape}",
        counts,
    )
    if None not in shape:
        return values.reshape(len(values) // max(known, 1), *_resolve_shape(shape, 0)), bounds // max(
            known, 1
        )
    if not one_per_record:
        raise SchemaMismatch(0, "TFDS does not store the sizes in a sequence of tensors with an unknown size")
    if shape[0] is None:
        items: Any = unchecked_ragged(
            values.reshape(_resolve_shape(shape, len(values))), bounds // max(known, 1)
        )
    else:
        rows = unchecked_ragged(values, bounds)
        items = object_array([row.reshape(_resolve_shape(shape, len(row))) for row in rows])
    return items, np.arange(len(bounds))


def grouped(items: Any, offsets: NDArray[np.int64], length: int | None) -> Any:
    """Group items into rows: one more axis if they are an array and `length` is fixed, else a Ragged."""
    if length is None or isinstance(items, Ragged):
        return unchecked_ragged(items, offsets)
    return items.reshape(len(offsets) - 1, length, *items.shape[1:])


def decode_leaf(feature: Feature, lengths: list[int | None], stored: list[Stored]) -> Any:
    """Decode the column of a feature inside sequences of these lengths. `stored` follows `stored_keys`."""
    if feature.encoding == "none":
        items, bounds = _plain_items(feature, stored[0], one_per_record=not lengths)
    else:
        values, bounds = stored[0]
        if not lengths and feature.optional and len(values) < len(bounds) - 1:
            values = unchecked_ragged(values, bounds).to_padded(1)[:, 0]
            bounds = np.arange(len(bounds))
        if not lengths:
            _require(np.diff(bounds) == 1, "one bytes value", np.diff(bounds))
        items = _encoded_items(feature, Stored(values, bounds), stored[-1] if is_dynamic(feature) else None)
    for level in range(len(lengths) - 1, 0, -1):
        sizes, ends = stored[level]
        offsets = offsets_of(sizes)
        length = lengths[level]
        fits = (sizes >= 0) & (sizes <= len(items)) if length is None else sizes == length
        _require(
            (offsets[ends] == bounds)[1:] & (np.diff(offsets_of(~fits)[ends]) == 0),
            "row lengths that fit its items",
            np.diff(bounds),
        )
        items, bounds = grouped(items, offsets, length), ends
    if lengths and lengths[0] is not None:
        _require(np.diff(bounds) == lengths[0], f"a sequence of {lengths[0]}", np.diff(bounds))
    return grouped(items, bounds, lengths[0]) if lengths else items
