"""gzip and zlib.

The kernel calls the system's zlib, because it can stop at and resume from any deflate block. The Python
modules of ISA-L and zlib-ng cannot. indexed_gzip and rapidgzip can, but load a file's seek points into each
process, whereas ours stay in the mapped index that workers share.
"""

from __future__ import annotations

import functools
import zlib
from typing import Any

from tfd import _core
from tfd._compression.decoder import LibraryDecoder, MemberDecoder
from tfd._util.imports import import_late

_WBITS = {"gzip": 31, "zlib": 15}
_WINDOW = 32 << 10
_EXTRA, _NAME, _COMMENT = 4, 8, 16  # Flags of a gzip header.
_HEADER_MARGIN = 10  # The header's CRC, and the bytes that LibraryDecoder holds back.


@functools.cache
def _isal() -> Any:
    try:
        # Before 1.9 it frees a `zdict` that it does not own, which corrupts memory.
        is_safe = tuple(map(int, import_late("isal").__version__.split(".")[:2])) >= (1, 9)
        return import_late("isal.igzip_lib") if is_safe else None
    except ImportError:
        return None


class _Zlib(MemberDecoder):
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
        return (1 if bit else 0), 0


@functools.cache
def _empty_blocks(bit: int) -> tuple[int, int]:
    """Build empty deflate blocks that end at this bit of a byte. Return (their bits, how many)."""
    fields = []
    if bit % 2:  # A block with codes of its own can have an odd length, here 95 bits.
        fields += [(0b100, 3), (0, 5), (1, 5), (15, 4)]  # 257 symbols, 2 distances, 19 lengths of lengths.
        fields += [(1 if i in (2, 17) else 0, 3) for i in range(19)]  # 0 is "length 1", 1 a run of zeros.
        fields += [(0, 1), (1, 1), (138 - 11, 7), (1, 1), (117 - 11, 7), (0, 3)]
        fields += [(1, 1)]  # The end of the block.
    while sum(size for _, size in fields) % 8 != bit:
        fields.append((0b010, 10))  # A block with the fixed codes.
    number = bits = 0
    for value, size in fields:
        number, bits = number | value << bits, bits + size
    return number, bits


class _ResumedIsal(LibraryDecoder):
    """ISA-L starts only at a whole byte, so empty blocks replace the bits before the start.

    Shifting the data would not do, because stored blocks are aligned to bytes.
    """

    def __init__(self, isal: Any, window: bytes, bit: int) -> None:
        super().__init__(isal.IgzipDecompressor(isal.DECOMP_DEFLATE, zdict=window), isal.IsalError)
        self._bit = bit

    def take(self, data: memoryview) -> tuple[int, bytes | memoryview]:
        if not (self._bit and data):
            return len(data), data
        (number, bits), bit, self._bit = _empty_blocks(self._bit), self._bit, 0
        return len(data), (number | data[0] >> bit << bits).to_bytes(bits // 8 + 1, "little") + data[1:]


def pack_window(window: bytes) -> bytes:
    return zlib.compress(window, 1)


def unpack_window(packed: bytes) -> bytes:
    library = import_late("isal.isal_zlib") if _isal() else zlib
    try:
        return bytes(library.decompressobj().decompress(packed, _WINDOW))
    except library.error:
        raise _core.IndexFault("a seek point's window is damaged") from None


def _has_whole_header(name: str, head: bytes) -> bool:
    size = 2
    if name == "gzip" and len(head) > 3:
        flags, size = head[3], 10
        if flags & _EXTRA:
            size += 2 + int.from_bytes(head[10:12], "little")
        for text in (_NAME, _COMMENT):
            if flags & text:
                size = head.find(0, size) + 1 or len(head)
    return size + _HEADER_MARGIN <= len(head)


def start(name: str, head: memoryview, exact: bool) -> MemberDecoder:
    """Make a decoder for a member: ISA-L's if possible, otherwise zlib's.

    ISA-L is faster, but sets no marks, drops output at damage, and misreads a header that comes in pieces.
    """
    if exact or (isal := _isal()) is None or not _has_whole_header(name, bytes(head[:1024])):
        return _Zlib(_core.Inflater(_WBITS[name]))
    flag = isal.DECOMP_GZIP if name == "gzip" else isal.DECOMP_ZLIB
    return LibraryDecoder(isal.IgzipDecompressor(flag), isal.IsalError)


def resume(window: bytes, bit: int, exact: bool) -> MemberDecoder:
    if exact or (isal := _isal()) is None:
        return _Resumed(window, bit)
    return _ResumedIsal(isal, window, bit)
