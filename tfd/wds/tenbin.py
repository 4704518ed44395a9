"""The `.ten` format: a list of arrays, each a chunk that describes it and a chunk of its values.

A chunk is a magic word, an int64 length and the payload, padded to a multiple of 64 bytes.
Everything is in the machine's byte order.
"""

from __future__ import annotations

import math
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tfd._storage.local import local
from tfd._storage.streams import open_writer

_MAGIC = b"~TenBin~"
_CHUNK = struct.Struct("=8sq")
_HEADER = struct.Struct("=8s8sq")  # type, info, rank; the dimensions follow
_ALIGNMENT = 64
_MAX_RANK = 9
_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")


def decode_buffer(buf: bytes | bytearray | memoryview, infos: bool = False) -> Any:
    """Return writable copies of the arrays in `buf`. With `infos`, return (arrays, info strings)."""
    arrays, names = [], []
    chunks = _chunks(memoryview(buf).cast("B"))
    for at, header in chunks:
        dtype, name, shape = _read_header(header, at)
        _, values = next(chunks, (0, None))
        if values is None:
            raise _corrupt(at, "an array is described, but its values are missing")
        if len(values) != math.prod(shape) * dtype.itemsize:
            raise _corrupt(at, f"{len(values)} bytes are not a {dtype} array of shape {shape}")
        arrays.append(np.frombuffer(values, dtype).reshape(shape).copy())
        names.append(name)
    return (arrays, names) if infos else arrays


def encode_buffer(l: Sequence[NDArray[Any]], infos: Sequence[str] | None = None) -> bytes:  # noqa: E741
    """Encode arrays as `.ten`. `infos` names each in up to 8 ASCII characters."""
    if not isinstance(arrays := l, (list, tuple)):
        raise ValueError(f".ten holds a list of arrays, not a {type(arrays).__name__}")
    if infos is not None and len(infos) != len(arrays):
        raise ValueError(f"there are {len(arrays)} arrays, but {len(infos)} infos")
    parts = []
    for value, name in zip(arrays, infos or [""] * len(arrays), strict=True):
        array = np.asarray(value)
        code = array.dtype.str[1:]
        if code not in _TYPES or array.ndim > _MAX_RANK:
            raise ValueError(
                f".ten holds integers and floats in up to {_MAX_RANK} dimensions, "
                f"not {array.dtype} of shape {array.shape}; use npy"
            )
        if len(name) > 8 or not name.isascii():
            raise ValueError(f"an info has up to 8 ASCII characters, unlike {name!r}")
        header = _HEADER.pack(code.encode(), name.encode(), array.ndim)
        header += struct.pack(f"={array.ndim}q", *array.shape)
        for payload in (header, array.astype(code, copy=False).tobytes()):
            parts += [_CHUNK.pack(_MAGIC, len(payload)), payload, bytes(-len(payload) % _ALIGNMENT)]
    return b"".join(parts)


def write(stream: BinaryIO, l: Sequence[NDArray[Any]], infos: Sequence[str] | None = None) -> None:  # noqa: E741
    """Write arrays to a stream."""
    stream.write(encode_buffer(l, infos))


def read(stream: BinaryIO, n: int = sys.maxsize, infos: bool = False) -> Any:
    """Read up to `n` arrays, and leave the stream after them. `infos` is as for `decode_buffer`."""
    data = bytearray()
    for _ in range(2 * n):
        data += (prefix := stream.read(_CHUNK.size))
        if len(prefix) < _CHUNK.size or not prefix.startswith(_MAGIC):
            break
        left = -(-_CHUNK.unpack(prefix)[1] // _ALIGNMENT) * _ALIGNMENT
        while left > 0 and (piece := stream.read(min(left, 1 << 24))):  # A damaged length may be huge.
            data += piece
            left -= len(piece)
    return decode_buffer(data, infos)


def save(
    fname: str | os.PathLike[str],
    *args: NDArray[Any],
    infos: Sequence[str] | None = None,
    nocheck: bool = False,
) -> None:
    """Write arrays to a file, whose name must end in `.ten` unless `nocheck` is set."""
    data = encode_buffer(args, infos)
    with open_writer(local(_checked(fname, nocheck))) as file:
        file.write(data)


def load(fname: str | os.PathLike[str], infos: bool = False, nocheck: bool = False) -> Any:
    """Read the arrays of a file that `save` wrote."""
    with open(_checked(fname, nocheck), "rb") as file:
        return decode_buffer(file.read(), infos)


def _checked(fname: str | os.PathLike[str], nocheck: bool) -> str:
    if not (nocheck or os.fspath(fname).endswith(".ten")):
        raise ValueError(f"{fname} does not end in .ten; rename it, or pass nocheck=True")
    return os.fspath(fname)


def _chunks(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while at < len(data):
        start = at + _CHUNK.size
        if start > len(data):
            raise _corrupt(at, "the data ends inside a chunk's prefix")
        magic, length = _CHUNK.unpack_from(data, at)
        if magic != _MAGIC:
            raise _corrupt(at, f"a chunk starts with {magic!r}, not {_MAGIC!r}")
        if not 0 <= length <= len(data) - start:
            raise _corrupt(at, f"a chunk claims {length} bytes, and {len(data) - start} are left")
        yield at, data[start : start + length]
        at = start + length + -length % _ALIGNMENT


def _read_header(header: memoryview, at: int) -> tuple[np.dtype[Any], str, tuple[int, ...]]:
    if len(header) < _HEADER.size:
        raise _corrupt(at, f"{len(header)} bytes are too few to describe an array")
    code, name, rank = _HEADER.unpack_from(header)
    code = code.rstrip(b"\0").decode("latin-1")
    if code not in _TYPES:
        raise _corrupt(at, f"{code!r} is not a known type")
    if not 0 <= rank <= _MAX_RANK or len(header) < _HEADER.size + 8 * rank:
        raise _corrupt(at, f"a description of {len(header)} bytes claims {rank} dimensions")
    shape = struct.unpack_from(f"={rank}q", header, _HEADER.size)
    if min(shape, default=0) < 0:
        raise _corrupt(at, f"{shape} is not a shape")
    return np.dtype(code), name.rstrip(b"\0").decode("latin-1"), shape


def _corrupt(at: int, problem: str) -> ValueError:
    return ValueError(f"damaged .ten data at byte {at}: {problem}")
