"""Feature specs: what to read from a record. They mirror `tf.io`'s, which are accepted too."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, get_args

import numpy as np

from tfd._features.tensors import numpy_dtype, type_name
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_DTYPES = {"int64": "int64", "int": "int64", "float32": "float32", "float": "float32"}
_DTYPES |= dict.fromkeys(("string", "bytes", "str", "object", "bytes_", "str_", "object_"), "string")

# The dtypes of an Example under TensorFlow's names, for code that says `tf.int64`.
int64 = np.dtype(np.int64)
float32 = np.dtype(np.float32)
string = np.dtype(object)

# The wire format's name for each dtype.
KINDS = {"int64": "int64", "float32": "float", "string": "bytes"}


def dtype_name(dtype: Any) -> str:
    if isinstance(dtype, np.dtype):
        dtype = dtype.type
    name = dtype if isinstance(dtype, str) else getattr(dtype, "name", None) or getattr(dtype, "__name__", "")
    if name not in _DTYPES:
        raise SchemaError(
            f"An Example stores int64, float32 and string, not {dtype!r}. Read one of those, and cast it. "
            "For an array stored as bytes, use RawFeature (tobytes) or TensorFeature (serialize_tensor)."
        )
    return _DTYPES[name]


def _shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, [shape] if isinstance(shape, (int, np.integer)) else shape))
    except (TypeError, ValueError):
        sizes = (-1,)
    if any(size < 0 for size in sizes) or math.prod(sizes) >= 2**40:
        raise SchemaError(
            f"A shape must be fully known, not {shape!r}. Use VarLenFeature or FixedLenSequenceFeature."
        )
    return sizes


def default_values(value: Any, dtype: str, count: int) -> NDArray[Any]:
    """Flatten a default value. As in TensorFlow, it is reshaped but never broadcast, nor cast to int."""
    value = value.numpy() if hasattr(value, "numpy") else value
    items = np.array(value, object).ravel().tolist()
    if len(items) != count:
        raise SchemaError(f"The default {value!r} has {len(items)} values, but the shape needs {count}")
    wanted: Any = {"int64": (int, np.integer), "float32": (int, float, np.number), "string": (str, bytes)}
    if not all(isinstance(item, wanted[dtype]) for item in items):
        raise SchemaError(f"The default {value!r} is not of type {dtype}")
    if dtype == "string":
        return np.array([item.encode() if isinstance(item, str) else bytes(item) for item in items], object)
    try:
        with np.errstate(over="ignore"):
            return np.array(items, dtype)
    except OverflowError:
        raise SchemaError(f"The default {value!r} does not fit {dtype}") from None


@dataclass(frozen=True)
class FixedLenFeature:
    """A feature with a fixed number of values, read as an array.

    Args:
        shape: The shape of one record's values. `[]` is a scalar.
        dtype: "int64", "float32" or "string", or the NumPy or TensorFlow dtype.
        default_value: Used where the feature is missing. With None, that is an error.

    Raises:
        SchemaError: The shape is not fully known, or an Example cannot store the dtype.
    """

    shape: Sequence[int]
    dtype: Any
    default_value: Any = None

    def __post_init__(self) -> None:
        vars(self).update(shape=_shape(self.shape), dtype=dtype_name(self.dtype))


@dataclass(frozen=True)
class VarLenFeature:
    """A feature with any number of values, read as a Ragged. A missing feature is an empty row.

    Args:
        dtype: "int64", "float32" or "string", or the NumPy or TensorFlow dtype.

    Raises:
        SchemaError: An Example cannot store the dtype.
    """

    dtype: Any

    def __post_init__(self) -> None:
        vars(self).update(dtype=dtype_name(self.dtype))


@dataclass(frozen=True)
class FixedLenSequenceFeature:
    """A feature with any number of steps of one shape. A batch is padded to its longest.

    Args:
        shape: The shape of one step.
        dtype: "int64", "float32" or "string", or the NumPy or TensorFlow dtype.
        allow_missing: Read a missing feature as no steps. It must be true outside a feature list.
        default_value: The padding, by default 0 or `b""`.

    Raises:
        SchemaError: The shape is not fully known, or an Example cannot store the dtype.
    """

    shape: Sequence[int]
    dtype: Any
    allow_missing: bool = False
    default_value: Any = None

    def __post_init__(self) -> None:
        vars(self).update(shape=_shape(self.shape), dtype=dtype_name(self.dtype))


@dataclass(frozen=True)
class KeyedPartition:
    """Rows described by the int64 feature `key` of the same record."""

    key: str


class RowLengths(KeyedPartition): ...


class RowSplits(KeyedPartition): ...


class RowStarts(KeyedPartition): ...


class RowLimits(KeyedPartition): ...


class ValueRowIds(KeyedPartition): ...


@dataclass(frozen=True)
class UniformRowLength:
    length: int


_KEYED = {cls.__name__: cls for cls in KeyedPartition.__subclasses__()}


def _partition(partition: Any) -> KeyedPartition | UniformRowLength:
    kind = type(partition).__name__
    if kind in _KEYED:
        return _KEYED[kind](partition.key)
    if kind == "UniformRowLength" and operator.index(partition.length) >= 0:
        return UniformRowLength(operator.index(partition.length))
    raise SchemaError(f"{partition!r} is not a partition, such as RaggedFeature.RowLengths(key)")


@dataclass(frozen=True)
class RaggedFeature:
    """A feature whose values are split into nested rows, read as a Ragged.

    Args:
        dtype: "int64", "float32" or "string", or the NumPy or TensorFlow dtype.
        value_key: The stored feature that holds the values. By default, the spec's own name.
        partitions: How to split them, outermost first, such as `RaggedFeature.RowLengths(key)`. The others
            are `RowSplits`, `RowStarts`, `RowLimits`, `ValueRowIds` and `UniformRowLength(length)`.
        row_splits_dtype: The dtype of the offsets, "int32" or "int64".
        validate: Ignored: partitions are always validated.

    Raises:
        SchemaError: A dtype or a partition is invalid.
    """

    dtype: Any
    value_key: str | None = None
    partitions: Sequence[Any] = ()
    row_splits_dtype: Any = "int32"
    validate: bool = False

    RowLengths: ClassVar = RowLengths
    RowSplits: ClassVar = RowSplits
    RowStarts: ClassVar = RowStarts
    RowLimits: ClassVar = RowLimits
    ValueRowIds: ClassVar = ValueRowIds
    UniformRowLength: ClassVar = UniformRowLength

    def __post_init__(self) -> None:
        splits = np.dtype(getattr(self.row_splits_dtype, "name", self.row_splits_dtype)).name
        if splits not in ("int32", "int64"):
            raise SchemaError(f"row_splits_dtype is int32 or int64, not {self.row_splits_dtype!r}")
        partitions = tuple(map(_partition, self.partitions))
        vars(self).update(dtype=dtype_name(self.dtype), partitions=partitions, row_splits_dtype=splits)


@dataclass(frozen=True)
class SparseFeature:
    """A sparse array whose coordinates and values are stored as separate features, read as a Sparse.

    Args:
        index_key: The int64 feature that holds the coordinates, or a list with one for each axis.
        value_key: The feature that holds the values.
        dtype: "int64", "float32" or "string", or the NumPy or TensorFlow dtype.
        size: The size of each axis.
        already_sorted: Keep each record's values in their stored order, rather than sort them by index.

    Raises:
        SchemaError: A key, the dtype or the size is invalid.
    """

    index_key: str | Sequence[str]
    value_key: str
    dtype: Any
    size: int | Sequence[int]
    already_sorted: bool = False

    def __post_init__(self) -> None:
        keys = tuple(self.index_key) if isinstance(self.index_key, (list, tuple)) else (self.index_key,)
        if not keys or not all(key and isinstance(key, str) for key in (*keys, self.value_key)):
            raise SchemaError(f"index_key and value_key must name features, in {self}")
        sizes = np.atleast_1d(np.asarray(self.size))
        if sizes.dtype.kind not in "iu" or sizes.shape != (len(keys),) or (sizes.astype(np.int64) < 0).any():
            raise SchemaError(f"size must have a whole number for each index_key, in {self}")
        vars(self).update(index_key=keys, dtype=dtype_name(self.dtype), size=tuple(sizes.tolist()))


@dataclass(frozen=True)
class ArrayFeature:
    """An array that is stored as one bytes value."""

    shape: Sequence[int | None]
    dtype: Any

    def __post_init__(self) -> None:
        given: Any = self.shape if np.iterable(self.shape) else [self.shape]
        try:
            sizes = _shape([1 if size is None else size for size in given])
        except SchemaError:
            sizes = ()
        shape = tuple(None if own is None else size for own, size in zip(given, sizes, strict=False))
        if len(shape) != len(given) or shape.count(None) > (0 not in shape):
            raise SchemaError(f"A shape is a list of sizes, of which one may be None, not {self.shape!r}.")
        name = type_name(self.dtype)
        is_swapped = isinstance(self.dtype, (str, np.dtype)) and str(self.dtype).startswith(">")
        if numpy_dtype(name).hasobject or is_swapped:
            raise SchemaError(
                f"{type(self).__name__} reads little-endian numbers, not {self.dtype!r}. Read the bytes with "
                'FixedLenFeature([], "string"), and pass them to tfd.io.decode_raw or parse_tensor.'
            )
        vars(self).update(shape=shape, dtype=name)


class RawFeature(ArrayFeature):
    """An array that was stored by `tobytes`, read as `decode_raw` and a reshape would.

    Args:
        shape: The shape of one record's array. One size may be None, which makes the column a Ragged.
        dtype: The type of its numbers, such as "uint8" or "float16". "bfloat16" needs `ml_dtypes`.

    Raises:
        SchemaError: The shape or the dtype is invalid.
    """


class TensorFeature(ArrayFeature):
    """An array that was stored by `serialize_tensor`. It must have this shape and dtype: nothing is cast.

    Args:
        shape: The shape of one record's array. One size may be None, which makes the column a Ragged.
        dtype: The type of its numbers, such as "uint8" or "float16". "bfloat16" needs `ml_dtypes`.

    Raises:
        SchemaError: The shape or the dtype is invalid.
    """


_TFSpec = FixedLenFeature | VarLenFeature | FixedLenSequenceFeature | RaggedFeature | SparseFeature
Spec = _TFSpec | ArrayFeature

_SPECS: dict[str, Any] = {cls.__name__: cls for cls in (*get_args(_TFSpec), RawFeature, TensorFeature)}


def _normalize_spec(name: str, spec: Any) -> Spec:
    """Convert a TensorFlow spec, a named tuple with the same fields, to ours. Ours pass unchanged."""
    if not isinstance(name, str):
        raise SchemaError(f"A feature's name is a str, not {name!r}")
    if isinstance(spec, Spec):
        return spec
    cls = _SPECS.get(type(spec).__name__)
    if cls is None or not hasattr(spec, "_asdict"):
        raise SchemaError(f"Feature {name!r}: {spec!r} is not one of {', '.join(_SPECS)}")
    try:
        converted: Spec = cls(**spec._asdict())
    except SchemaError as error:
        raise SchemaError(f"Feature {name!r}: {error}") from None
    return converted


def normalize_specs(features: Mapping[str, Any] | None) -> dict[str, Spec]:
    if not isinstance(features, (Mapping, type(None))):
        advice = ". For records that are not Examples, use tfd.Dataset or read_records" * callable(features)
        raise SchemaError(
            f"features is a dict from names to specs such as FixedLenFeature, not {features!r}{advice}"
        )
    return {name: _normalize_spec(name, spec) for name, spec in (features or {}).items()}
