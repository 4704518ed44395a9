"""What every open file can do, wherever it is."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfd._util.resources import Closing

if TYPE_CHECKING:
    from typing import TypeVar

    _T = TypeVar("_T")


class File(Closing):
    """An open file. One whose `size` is None can only be read in order."""

    path: str
    size: int | None
    stamp: int

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill some of `buffer`, and return how much: 0 only at the end.

        Unless the file is local, this is for one thread at a time, and fastest in order.
        """
        raise NotImplementedError

    def read_at(self, offset: int, size: int) -> bytes:
        """`size` bytes, or as many as there are."""
        buffer = memoryview(bytearray(size))
        filled = 0
        while filled < size and (got := self.read_into(buffer[filled:], offset + filled)):
            filled += got
        return bytes(buffer[:filled])
