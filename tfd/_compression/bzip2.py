"""bzip2, whose blocks are independent, but start at any bit."""

from __future__ import annotations

from tfd._compression.decoder import LibraryDecoder, MemberDecoder

_MAGICS = (0x314159265359, 0x177245385090)  # Before each block, and after the last.
_MASK = (1 << 48) - 1
# Seven bytes hold a magic number at any shift, and the middle five hold nothing else.
_NEEDLES = [
    ((magic << 8 - shift).to_bytes(7, "big")[1:6], shift, magic) for magic in _MAGICS for shift in range(8)
]


def _find_magic(data: bytes) -> int | None:
    """Return the bit at which the first magic number starts, or None."""
    first, end = None, len(data) - 1
    for needle, shift, magic in _NEEDLES:
        at = 0
        while (at := data.find(needle, at + 1, end)) > 0:
            if int.from_bytes(data[at - 1 : at + 6], "big") >> 8 - shift & _MASK == magic:
                first, end = 8 * (at - 1) + shift, at + 4
                break
    return first


class _Bzip2(LibraryDecoder):
    def __init__(self) -> None:
        import bz2  # Some builds of Python lack it.

        super().__init__(bz2.BZ2Decompressor(), OSError)


class _Marking(_Bzip2):
    """Marks block boundaries, by feeding the library up to each magic number.

    A block is output only once all of it is in. So a magic number that brings output is a true boundary, and
    one that occurs inside a block by chance brings none.
    """

    _tail = b""
    _candidate: int | None = None
    _had_output = False

    def take(self, data: memoryview) -> tuple[int, bytes | memoryview]:
        size, feed = super().take(data)
        seen = self._tail + feed
        if (bit := _find_magic(seen)) is not None:
            seen = seen[: bit // 8 + 7]
            size, self._candidate = len(seen) - len(self._tail), 56 - bit % 8
        self._tail = seen[-6:]
        return size, data[:size]

    def decode(self, data: memoryview, out: memoryview, pause: int) -> tuple[int, int]:
        used, made = super().decode(data, out, pause)
        self.mark = None
        if made:
            self._had_output = True
        elif self._candidate is not None:
            self.mark = self._candidate if self._had_output else None
            self._candidate, self._had_output = None, False
        return used, made


class _Resumed(_Bzip2):
    """Shifts a block to a byte boundary, behind a stream header that allows the largest blocks."""

    def __init__(self, bit: int) -> None:
        super().__init__()
        self._bit = bit
        self._header, self._carry = b"BZh9", b""

    def take(self, data: memoryview) -> tuple[int, bytes | memoryview]:
        if not data:
            return 0, b""
        joined = self._carry + data
        shifted = (int.from_bytes(joined, "big") << self._bit).to_bytes(len(joined) + 1, "big")
        feed = self._header + shifted[1:-1]
        self._header, self._carry = b"", joined[-1:]
        return len(data), feed


def start(head: memoryview, exact: bool) -> MemberDecoder:
    return _Marking() if exact else _Bzip2()


def resume(window: bytes, bit: int, exact: bool) -> MemberDecoder:
    return _Resumed(bit)
