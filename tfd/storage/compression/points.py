"""What is noted while a compressed file is read in order, so that it can be read by offset later."""

from __future__ import annotations

import array
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core

if TYPE_CHECKING:
    from numpy.typing import NDArray

POINT = np.dtype(
    [("inflated", "<u8"), ("bit", "<u8"), ("window", "<u8"), ("window_size", "<u4"), ("inside", "<u4")]
)
CHECK = np.dtype("<u4")
CHECK_BYTES = 64 << 10

# A deflate window is 32 KiB, so this keeps windows to a twelfth of the content.
SPACING = 384 << 10
# The start of a member needs no window.
_MEMBER_SPACING = 32 << 10
_PACKED_POINT = struct.Struct("<QQQII")


class SeekPoints:
    """Places where decoding can start, and a CRC of each CHECK_BYTES of the stored bytes.

    The span from a point inside a member never leaves that member. Windows go to `keep`, in order; by
    default they are gathered in `windows`.
    """

    def __init__(self, keep: Callable[[bytes], None] | None = None) -> None:
        self.windows: list[bytes] = []
        self._keep = keep or self.windows.append
        self._points = bytearray()
        self._window_bytes = 0
        self._last, self._inside = 0, True
        self._checks = array.array("I")
        self.checked = 0

    def add_member(self, inflated: int, stored: int) -> None:
        if self._inside or inflated - self._last >= _MEMBER_SPACING:
            self._add(inflated, 8 * stored, b"", False)

    def add_inside(self, inflated: int, bit: int, window: bytes) -> None:
        self._add(inflated, bit, window, True)

    def _add(self, inflated: int, bit: int, window: bytes, inside: bool) -> None:
        self._points += _PACKED_POINT.pack(inflated, bit, self._window_bytes, len(window), inside)
        self._last, self._inside = inflated, inside
        if window:
            self._keep(window)
            self._window_bytes += len(window)

    def until_next(self, inflated: int) -> int:
        """How much more output should come before the next point that needs a window."""
        return max(0, self._last + SPACING - inflated)

    def check(self, data: memoryview, offset: int) -> None:
        """Take in stored bytes. They may overlap earlier ones, but leave no gap."""
        data = data[self.checked - offset :]
        while data:
            filled = self.checked % CHECK_BYTES
            piece, data = data[: CHECK_BYTES - filled], data[CHECK_BYTES - filled :]
            self._checks.append(_core.crc32c(piece, self._checks.pop() if filled else 0))
            self.checked += len(piece)

    def points(self) -> NDArray[Any]:
        return np.frombuffer(bytes(self._points), POINT)

    def checks(self) -> NDArray[Any]:
        return np.array(self._checks, CHECK)
