"""The `.ten` format: a list of arrays, each a chunk that describes it and a chunk of its values.

A chunk is a magic word, an int64 length and the payload, padded to a multiple of 64 bytes.
Everything is in the machine's byte order.
"""
# ruff: noqa: E741 (webdataset names its lists `l`)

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

magic_str = "~TenBin~"
magic_bytes = magic_str.encode()
magic = int.from_bytes(magic_bytes, sys.byteorder)
short_to_long = {
    code: np.dtype(code).name for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
}
long_to_short = {name: code for code, name in short_to_long.items()}

_CHUNK = struct.Struct("=8sq")
_HEADER = struct.Struct("=8sqq")  # type, info, rank; the dimensions follow
_MAX_RANK = 9

_Bytes = bytes | bytearray | memoryview
_Arrays = Sequence[NDArray[Any]]


def decode_buffer(buf: _Bytes, infos: bool = False) -> Any:
    """Return writable copies of the arrays in `buf`. With `infos`, return (arrays, info strings)."""
    arrays, names = [], []
    chunks = _chunks(memoryview(buf).cast("B"))
    for at, header in chunks:
        shape, dtype, name = _read_header(header, at)
        _, values = next(chunks, (0, None))
        if values is None:
            raise _corrupt(at, "an array is described, but its values are missing")
        if len(values) != math.prod(shape) * dtype.itemsize:
            raise _corrupt(at, f"{len(values)} bytes are not a {dtype} array of shape {shape}")
        arrays.append(np.frombuffer(values, dtype).reshape(shape).copy())
        names.append(name)
    return (arrays, names) if infos else arrays


def encode_buffer(l: _Arrays, infos: Sequence[str] | None = None) -> bytes:
    """Encode arrays as `.ten`. `infos` names each in up to 8 ASCII characters."""
    return encode_chunks(encode_list(l, infos))


def write(stream: BinaryIO, l: _Arrays, infos: Sequence[str] | None = None) -> None:
    """Write arrays to a stream."""
    stream.write(encode_buffer(l, infos))


def read(stream: BinaryIO, n: int = sys.maxsize, infos: bool = False) -> Any:
    """Read up to `n` arrays, and leave the stream after them. `infos` is as for `decode_buffer`."""
    return decode_buffer(_read_chunks(stream, 2 * n), infos)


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


def encode_list(l: _Arrays, infos: Sequence[str] | None = None) -> list[memoryview]:
    """Return two payloads for each array: its header and its values."""
    if not isinstance(l, (list, tuple)):
        raise ValueError(f".ten holds a list of arrays, not a {type(l).__name__}")
    if infos is not None and len(infos) != len(l):
        raise ValueError(f"there are {len(l)} arrays, but {len(infos)} infos")
    payloads = []
    for array, name in zip(map(np.asarray, l), infos or [""] * len(l), strict=True):
        payloads += [encode_header(array, name), memoryview(array.astype(_code(array), copy=False).tobytes())]
    return payloads


def decode_list(l: Sequence[_Bytes], infos: bool = False) -> Any:
    """Undo `encode_list`. `infos` is as for `decode_buffer`."""
    return decode_buffer(encode_chunks(l), infos)


def encode_header(a: NDArray[Any], info: str = "") -> memoryview:
    """Return the payload that describes an array."""
    start = _HEADER.pack(_code(a).encode(), str64(info), a.ndim)
    return memoryview(start + struct.pack(f"={a.ndim}q", *a.shape))


def decode_header(h: _Bytes) -> tuple[tuple[int, ...], np.dtype[Any], str]:
    """Return a header's shape, dtype and info."""
    return _read_header(memoryview(h).cast("B"), 0)


def encode_chunks(l: Sequence[_Bytes]) -> bytes:
    """Make a chunk of each payload, and join them."""
    parts: list[_Bytes] = []
    for payload in l:
        size = bytelen(payload)
        parts += [_CHUNK.pack(magic_bytes, size), payload, bytes(roundup(size) - size)]
    return b"".join(parts)


def decode_chunks(buf: _Bytes) -> list[bytes]:
    """Return the payloads of the chunks in `buf`."""
    return [bytes(payload) for _, payload in _chunks(memoryview(buf).cast("B"))]


def write_chunk(stream: BinaryIO, buf: _Bytes) -> None:
    """Write one payload as a chunk."""
    stream.write(encode_chunks([buf]))


def read_chunk(stream: BinaryIO) -> bytes | None:
    """Return the next chunk's payload, or None at the end of the stream."""
    return next(iter(decode_chunks(_read_chunks(stream, 1))), None)


def check_acceptable_input_type(data: _Arrays, allow64: bool) -> None:
    """Raise ValueError for an array that `.ten` cannot hold, or for a 64-bit one without `allow64`."""
    for array in data:
        if _code(array).endswith("8") and not allow64:
            raise ValueError(f"{array.dtype} has 64 bits; convert it, or pass allow64=True")


def check_infos(data: Any, infos: list[str], required_infos: Sequence[str] | bool | None = None) -> Any:
    """Return `data`, if `infos` are the required ones. With True, return (data, infos) unchecked."""
    if required_infos is True:
        return data, infos
    if required_infos and list(required_infos) != list(infos):
        raise ValueError(f"the infos are {infos}, not {required_infos}")
    return data


def bytedata(a: Any) -> _Bytes:
    """Return the bytes of an array or a buffer, without a copy."""
    if isinstance(data := getattr(a, "data", a), (bytes, bytearray, memoryview)):
        return data
    raise ValueError(f"a {type(a).__name__} is neither an array nor bytes")


def bytelen(a: Any) -> int:
    """Return how many bytes an array or a buffer has."""
    return memoryview(bytedata(a)).nbytes


def roundup(n: int, k: int = 64) -> int:
    """Round up to a multiple of `k`."""
    return n + -n % k


def str64(s: str) -> int:
    """Return the int64 whose bytes spell an info."""
    if len(s) > 8 or not s.isascii():
        raise ValueError(f"an info has up to 8 ASCII characters, unlike {s!r}")
    return int.from_bytes(s.encode().ljust(8, b"\0"), sys.byteorder)


def unstr64(i: int) -> str:
    """Undo `str64`."""
    return struct.pack("=q", i).rstrip(b"\0").decode("latin-1")


def _code(array: NDArray[Any]) -> str:
    if (code := array.dtype.str[1:]) not in short_to_long or array.ndim > _MAX_RANK:
        raise ValueError(
            f".ten holds integers and floats in up to {_MAX_RANK} dimensions, "
            f"not {array.dtype} of shape {array.shape}; use npy"
        )
    return code


def _read_chunks(stream: BinaryIO, count: int) -> bytearray:
    """Read up to `count` chunks as they are. Damage ends the reading, and is left for `_chunks` to report."""
    data = bytearray()
    for _ in range(count):
        data += (prefix := stream.read(_CHUNK.size))
        if len(prefix) < _CHUNK.size or not prefix.startswith(magic_bytes):
            break
        left = roundup(_CHUNK.unpack(prefix)[1])
        while left > 0 and (piece := stream.read(min(left, 1 << 24))):  # A damaged length may be huge.
            data += piece
            left -= len(piece)
    return data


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
        word, length = _CHUNK.unpack_from(data, at)
        if word != magic_bytes:
            raise _corrupt(at, f"a chunk starts with {word!r}, not {magic_bytes!r}")
        if not 0 <= length <= len(data) - start:
            raise _corrupt(at, f"a chunk claims {length} bytes, and {len(data) - start} are left")
        yield at, data[start : start + length]
        at = start + roundup(length)


def _read_header(header: memoryview, at: int) -> tuple[tuple[int, ...], np.dtype[Any], str]:
    if len(header) < _HEADER.size:
        raise _corrupt(at, f"{len(header)} bytes are too few to describe an array")
    code, name, rank = _HEADER.unpack_from(header)
    code = code.rstrip(b"\0").decode("latin-1")
    if code not in short_to_long:
        raise _corrupt(at, f"{code!r} is not a known type")
    if not 0 <= rank <= _MAX_RANK or len(header) < _HEADER.size + 8 * rank:
        raise _corrupt(at, f"a description of {len(header)} bytes claims {rank} dimensions")
    shape = struct.unpack_from(f"={rank}q", header, _HEADER.size)
    if min(shape, default=0) < 0:
        raise _corrupt(at, f"{shape} is not a shape")
    return shape, np.dtype(code), unstr64(name)


def _corrupt(at: int, problem: str) -> ValueError:
    return ValueError(f"damaged .ten data at byte {at}: {problem}")
