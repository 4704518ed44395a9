"""Reads the bytes values of a RawFeature or a TensorFeature as one array."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features import tensors
from tfd._features.nested import Nested, uniform_levels
from tfd._features.specs import ArrayFeature, TensorFeature
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray


def stored_form(spec: ArrayFeature, array: NDArray[Any] | None = None) -> bytes:
    """Return the bytes that hold an array, by default the smallest one of zeros."""
    if array is None:
        array = np.zeros([size or 0 for size in spec.shape], tensors.numpy_dtype(spec.dtype))
    return tensors.serialize_tensor(array) if isinstance(spec, TensorFeature) else array.tobytes()


def to_nested(spec: ArrayFeature, name: str, values: _core.Batch, locate: Callable[[int], str]) -> Nested:
    dtype, shape = tensors.numpy_dtype(spec.dtype), tuple(-1 if size is None else size for size in spec.shape)
    number = tensors.TYPES[spec.dtype][0] if isinstance(spec, TensorFeature) else 0
    form = np.array(shape, np.int64), abs(math.prod(shape)) * dtype.itemsize
    joined = _core.join_arrays(values, number, *form)
    if joined is None or (dtype.kind == "b" and joined[0].max(initial=0) > 1):
        contents = []  # The kernel takes only the usual encoding, and does not say what is wrong.
        for row, data in enumerate(values.payloads(True)):
            try:
                contents.append(_content(spec, data, dtype, form[1]))
            except SchemaError as error:
                raise SchemaError(f"{locate(row)}: feature {name!r}: {error}") from None
        joined = _core.join_arrays(_core.Batch(contents), 0, *form)
        assert joined is not None
    flat, offsets = joined[0].view(dtype), joined[1]
    if -1 not in shape:
        return Nested(flat, uniform_levels(values.count, shape))
    axis = shape.index(-1)
    if axis:  # Each of a record's outer rows has that record's length.
        offsets = np.r_[0, np.diff(offsets).repeat(math.prod(shape[:axis])).cumsum()]
    inner = uniform_levels(int(offsets[-1]), shape[axis + 1 :])
    return Nested(flat, [*inner, offsets, *uniform_levels(values.count, shape[:axis])], shape=shape)


def _content(spec: ArrayFeature, data: bytes, dtype: np.dtype[Any], unit: int) -> bytes:
    expected = f"expected {spec.dtype} of shape {spec.shape}"
    if isinstance(spec, TensorFeature):
        array = tensors.parse_tensor(data)
        found = "string" if isinstance(array, bytes) or array.dtype == object else array.dtype.name
        shape = getattr(array, "shape", ())
        sizes = (wanted in (None, size) for wanted, size in zip(spec.shape, shape, strict=True))
        if found != spec.dtype or len(shape) != len(spec.shape) or not all(sizes):
            raise SchemaError(f"{expected}, found {found} of shape {shape}. Change the spec.")
        return bytes(array.tobytes())
    if len(data) % unit if None in spec.shape else len(data) != unit:
        raise SchemaError(
            f"{expected}, which is {'a multiple of ' * (None in spec.shape)}{unit:,} bytes, found "
            f"{len(data):,}. Change the spec, or for what serialize_tensor gave, use TensorFeature."
        )
    return tensors.decode_raw(data, dtype).tobytes() if dtype.kind == "b" else data
