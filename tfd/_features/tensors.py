"""Arrays in the forms that TensorFlow stores in a bytes feature: a `TensorProto`, or raw bytes."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.arrays import Record, from_raw, from_tensor
from tfd._features.ragged import as_array, object_array
from tfd._features.values import from_scalars
from tfd._util.imports import import_late, require_extra
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

# TensorFlow's number for each dtype, and the field that holds its values when `tensor_content` does not.
TYPES = {
    "float32": (1, "float_val"),
    "float64": (2, "double_val"),
    "int32": (3, "int_val"),
    "uint8": (4, "int_val"),
    "int16": (5, "int_val"),
    "int8": (6, "int_val"),
    "string": (7, "string_val"),
    "complex64": (8, "scomplex_val"),
    "int64": (9, "int64_val"),
    "bool": (10, "bool_val"),
    "bfloat16": (14, "half_val"),
    "uint16": (17, "int_val"),
    "complex128": (18, "dcomplex_val"),
    "float16": (19, "half_val"),
    "uint32": (22, "uint32_val"),
    "uint64": (23, "uint64_val"),
}
_NAMES = {number: name for name, (number, _) in TYPES.items()}

# A message may list fewer values than its shape holds, so a few bytes could ask for any amount of memory.
MAX_FILLED_BYTES = 256 << 20


def type_name(dtype: Any) -> str:
    name: str = getattr(dtype, "name", dtype)
    if not (isinstance(name, str) and name in TYPES):
        try:
            found = np.dtype(dtype)
        except TypeError:
            raise SchemaError(f"{dtype!r} is not a dtype. Use one of {', '.join(TYPES)}.") from None
        name = "string" if found.kind in "OSUT" else found.name
    if name not in TYPES:
        raise SchemaError(f"A tensor cannot hold {name}. Use one of {', '.join(TYPES)}.")
    return name


def numpy_dtype(name: str) -> np.dtype[Any]:
    kind: Any = object if name == "string" else name
    if name == "bfloat16":
        kind = require_extra("ml_dtypes", "ml-dtypes", "A bfloat16 tensor").bfloat16
    dtype: np.dtype[Any] = np.dtype(kind)
    return dtype


def _has_dtype(value: Any) -> bool:
    return any(map(_has_dtype, value)) if isinstance(value, (list, tuple)) else hasattr(value, "dtype")


def _as_tensor(value: Any) -> NDArray[Any]:
    """Make an array. As in TensorFlow, Python's numbers and any integers in lists get 32 bits."""
    try:
        array = as_array(value)
    except ValueError as error:
        raise SchemaError(f"A tensor's rows must have one length ({error}). Pad them.") from None
    if hasattr(value, "dtype"):
        return array
    if array.dtype.kind == "f" and not _has_dtype(value):
        items = np.array(value, object).ravel().tolist()
        if items and all(isinstance(item, int) for item in items):
            raise SchemaError("These integers fit neither int64 nor uint64. Serialize them apart.")
        return np.array(from_scalars("tensor", items), np.float32).reshape(array.shape)
    if array.dtype.kind in "iu" and (most := int(array.max(initial=0))) < 2**63:
        return array.astype(np.int32 if array.min(initial=0) >= -(2**31) and most < 2**31 else np.int64)
    return array


def _strings(array: NDArray[Any]) -> list[bytes]:
    items = array.ravel().tolist()
    for item in items:
        if not isinstance(item, (str, Record)):
            raise SchemaError(f"Expected bytes or text, found {type(item).__name__}. Convert it first.")
    return [item.encode() if isinstance(item, str) else bytes(item) for item in items]


def serialize_tensor(tensor: Any, name: str | None = None) -> bytes:
    """Serialize an array with its dtype and shape, to the same bytes as `tf.io.serialize_tensor`.

    Args:
        tensor: An array, a scalar or nested lists. Python floats become float32, and ints int32 if they fit.
        name: Ignored.

    Raises:
        SchemaError: TensorFlow has no such dtype, the lists are uneven, or float32 cannot hold a number.
    """
    array = _as_tensor(from_tensor(tensor))
    kind = type_name(array.dtype)
    shape = {"dim": [{"size": size} for size in array.shape]}
    proto = import_late("tfd.pb2._tensor").TensorProto(dtype=TYPES[kind][0], tensor_shape=shape)
    if kind == "string":
        strings = _strings(array)
        _check_size(sum(map(len, strings)))
        proto.string_val.extend(strings)
    else:
        _check_size(array.nbytes)
        proto.tensor_content = array.astype(numpy_dtype(kind), copy=False).tobytes()
    serialized: bytes = proto.SerializeToString()
    return serialized


def _check_size(size: int) -> None:
    if size >= 2**31:
        raise SchemaError(f"A tensor of {size:,} bytes is past protobuf's limit of 2 GiB. Split it.")


def parse_tensor(serialized: Record, out_type: Any = None, name: str | None = None) -> Any:
    """Parse what `serialize_tensor` gives, or any other serialized `TensorProto` of numbers or strings.

    A tensor stored as one repeated value may expand to 256 MiB at most. bfloat16 needs `ml_dtypes`. Quantized
    and float8 dtypes are refused.

    Args:
        serialized: The bytes.
        out_type: The NumPy or TensorFlow dtype that the tensor must have. Nothing is cast.
        name: Ignored.

    Returns:
        A writable array, of `bytes` objects for strings. With no axes, a NumPy scalar or `bytes`.

    Raises:
        SchemaError: The bytes are not such a tensor, or it has another dtype than `out_type`.
    """
    data = from_tensor(serialized)
    if not isinstance(data, Record):
        raise TypeError(f"parse_tensor takes the bytes of one tensor, not {type(data).__name__}")
    try:
        proto = import_late("tfd.pb2._tensor").TensorProto.FromString(bytes(data))
    except import_late("google.protobuf.message").DecodeError:
        raise _not_a_tensor("they are not a protobuf message") from None
    if (kind := _NAMES.get(proto.dtype)) is None:
        raise _not_a_tensor(f"TensorFlow's dtype number {proto.dtype} is not one of an array")
    if out_type is not None and type_name(out_type) != kind:
        raise SchemaError(
            f"The tensor holds {kind}, not {type_name(out_type)}. Change out_type, or leave it out."
        )
    shape, dtype = [dim.size for dim in proto.tensor_shape.dim], numpy_dtype(kind)
    if proto.tensor_shape.unknown_rank or min(shape, default=0) < 0 or len(shape) > 64:
        raise _not_a_tensor("its shape is unknown, or has more than 64 axes")
    count, content = math.prod(shape), proto.tensor_content
    if not content or not count:
        values = _filled(_listed(proto, TYPES[kind][1], dtype), count)
    elif kind == "string":
        values = _split_strings(content, count)
    elif len(content) != count * dtype.itemsize:
        raise _not_a_tensor(f"{len(content):,} bytes do not make {kind} of shape {tuple(shape)}")
    elif kind == "bool" and content.strip(b"\0\1"):
        raise _not_a_tensor("a bool is neither 0 nor 1")
    else:
        values = _numbers(content, dtype)
    try:
        return values.reshape(shape)[()]
    except ValueError:
        raise _not_a_tensor(f"NumPy cannot hold the shape {tuple(shape)}") from None


def _not_a_tensor(why: str) -> SchemaError:
    return SchemaError(
        f"These bytes are not a valid tensor: {why}. For what tobytes() gave, use RawFeature or decode_raw."
    )


def _numbers(data: bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    return from_raw(data, np.uint8).astype(bool) if dtype.kind == "b" else from_raw(data, dtype)


def _listed(proto: Any, field: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    values = getattr(proto, field)
    if field in ("int_val", "half_val"):  # Each is the low bits of an int32.
        return np.fromiter(values, np.int32).astype(f"u{dtype.itemsize}").view(dtype)
    if dtype.kind == "c":
        return np.fromiter(values, f"f{dtype.itemsize // 2}", len(values) // 2 * 2).view(dtype)
    return np.fromiter(values, dtype, len(values))


def _filled(values: NDArray[Any], count: int) -> NDArray[Any]:
    """Return `count` values. As in TensorFlow, the last one repeats, and none at all means zeros."""
    if len(values) >= count:
        return values[:count]
    if count * values.itemsize > MAX_FILLED_BYTES:
        raise SchemaError(
            f"The tensor lists {len(values):,} values for a shape of {count:,}, which would take more than "
            f"{MAX_FILLED_BYTES >> 20} MiB to fill. If that is meant, store it with serialize_tensor."
        )
    filled = np.zeros(count, values.dtype)
    filled[: len(values)] = values
    if len(values) or values.dtype == object:
        filled[len(values) :] = values[-1:] if len(values) else b""
    return filled


def _split_strings(content: bytes, count: int) -> NDArray[Any]:
    """Read strings from `tensor_content`: all their lengths as varints, and then all their bytes."""
    lengths: list[int] = []
    at = length = shift = 0
    while len(lengths) < count and at < len(content) and shift < 35:
        length, shift = length | (content[at] & 127) << shift, shift + 7
        if content[at] < 128:
            lengths.append(length)
            length = shift = 0
        at += 1
    if len(lengths) < count or at + sum(lengths) != len(content):
        raise _not_a_tensor(f"{len(content):,} bytes do not make {count:,} strings")
    ends = itertools.accumulate(lengths, initial=at)
    return object_array([content[start:stop] for start, stop in itertools.pairwise(ends)])


def decode_raw(
    input_bytes: Any,
    out_type: Any,
    little_endian: bool = True,
    fixed_length: int | None = None,
    name: str | None = None,
) -> NDArray[Any]:
    """Read bytes as an array of numbers.

    Args:
        input_bytes: One bytes value, or a list or array of them, which gives the result its first axes.
        out_type: The NumPy or TensorFlow dtype.
        little_endian: The byte order that they are stored in.
        fixed_length: Cut each value to this many bytes, or pad it with zeros.
        name: Ignored.

    Raises:
        SchemaError: The values differ in length, or are not a whole number of `out_type`.
    """
    given, dtype = from_tensor(input_bytes), numpy_dtype(type_name(out_type))
    if isinstance(given, np.ndarray) and given.dtype.kind == "S":
        raise TypeError("NumPy's bytes dtype drops trailing zero bytes. Pass a list, or an object array.")
    if dtype.hasobject or (fixed_length is not None and fixed_length < 1):
        raise SchemaError("decode_raw takes a numeric out_type, and a fixed_length of at least 1.")
    array = np.array(bytes(given) if isinstance(given, Record) else given, object)
    rows = _strings(array)
    if fixed_length is not None:
        rows = [row[:fixed_length].ljust(fixed_length, b"\0") for row in rows]
    width, *others = sorted(set(map(len, rows))) or [fixed_length or 0]
    if others or width % dtype.itemsize:
        raise SchemaError(
            f"decode_raw needs values of one length, a multiple of {dtype.itemsize} bytes for {dtype}, and "
            f"found {' and '.join(map(str, [width, *others[:1]]))}. Check out_type, or pass fixed_length."
        )
    values = _numbers(b"".join(rows), dtype).reshape(*array.shape, width // dtype.itemsize)
    return values if little_endian else values.byteswap(inplace=True)
