"""Arrays that are stored as bytes: raw, or as a `.npy` file."""

from __future__ import annotations

import functools
import io
import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

Record = bytes | bytearray | memoryview


def from_tensor(records: Any) -> Any:
    return records.numpy() if hasattr(records, "numpy") else records


def from_raw(data: bytes, dtype: DTypeLike) -> NDArray[Any]:
    """Return a writable array of the values in `data`. Raises ValueError."""
    return np.frombuffer(bytearray(data), dtype)


@functools.lru_cache(256)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any], Literal["C", "F"]]:
    file = io.BytesIO(header)
    np.lib.format.read_magic(file)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
    return shape, dtype, "F" if is_fortran else "C"


def from_npy(data: bytes) -> NDArray[Any]:
    """Do `np.load`, but parse each distinct header once, which takes far longer than a lookup.

    Raises ValueError.
    """
    start = 10 + int.from_bytes(data[8:10], "little")
    try:
        if data.startswith(b"\x93NUMPY\x01\x00"):
            shape, dtype, order = _npy_header(data[:start])
            # Only numbers: `ndarray` would take objects' addresses on trust, and divide by an item size of 0.
            if dtype.kind in "biufc" and len(data) - start == math.prod(shape) * dtype.itemsize:
                return np.ndarray(shape, dtype, bytearray(data), start, None, order)
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # NumPy parses the header as Python, and passes on whatever that raises.
        raise ValueError(str(error)) from None
