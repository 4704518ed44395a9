"""gzip and zlib."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from tfd import _core
from tfd.storage.compression.decoder import Decoder, LibraryDecoder

_WBITS = {"gzip": 31, "zlib": 15}
_EXTRA, _NAME, _COMMENT = 4, 8, 16  # Flags of a gzip header.
_SPARE = 10  # The header's CRC, and the bytes that LibraryDecoder holds back.


@functools.cache
def _isal() -> Any:
    try:
        return importlib.import_module("isal.igzip_lib")
    except ImportError:
        return None


class _Zlib(Decoder):
    def __init__(self, inflater: _core.Inflater) -> None:
        self._inflater = inflater

    def decode(self, data: memoryview, out: memoryview, pause: int) -> tuple[int, int]:
        used, made, bits = self._inflater.inflate(data, out, pause)
        self.ended, self.error = self._inflater.ended, self._inflater.error
        self.mark = bits if bits >= 0 else None
        return used, made

    def window(self) -> bytes:
        return self._inflater.window()


class _Resumed(_Zlib):
    def __init__(self, window: bytes, bit: int) -> None:
        self._start: tuple[bytes, int] | None = window, bit

    def decode(self, data: memoryview, out: memoryview, pause: int) -> tuple[int, int]:
        if self._start is None:
            return super().decode(data, out, pause)
        if not data:
            return 0, 0
        (window, bit), self._start = self._start, None
        self._inflater = _core.Inflater(-15, window, -bit % 8, data[0] >> bit)
        return int(bit > 0), 0


def _has_whole_header(name: str, head: bytes) -> bool:
    size = 2
    if name == "gzip" and len(head) > 3:
        flags, size = head[3], 10
        if flags & _EXTRA:
            size += 2 + int.from_bytes(head[10:12], "little")
        for text in (_NAME, _COMMENT):
            if flags & text:
                size = head.find(0, size) + 1 or len(head)
    return size + _SPARE <= len(head)


def start(name: str, head: memoryview, careful: bool) -> Decoder:
    """ISA-L is the fastest, but sets no marks, drops output at damage, and misreads a header in pieces."""
    if careful or (isal := _isal()) is None or not _has_whole_header(name, bytes(head[:1024])):
        return _Zlib(_core.Inflater(_WBITS[name]))
    flag = isal.DECOMP_GZIP if name == "gzip" else isal.DECOMP_ZLIB
    return LibraryDecoder(isal.IgzipDecompressor(flag), isal.IsalError)


def resume(window: bytes, bit: int) -> Decoder:
    return _Resumed(window, bit)
