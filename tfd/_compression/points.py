"""Seek points: recorded while a compressed file is read in order, to read it by offset later."""

from __future__ import annotations

import array
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._compression.deflate import pack_window

if TYPE_CHECKING:
    from numpy.typing import NDArray

POINT = np.dtype(
    [("inflated", "<u8"), ("bit", "<u8"), ("window", "<u8"), ("window_size", "<u4"), ("inside", "<u4")]
)
CHECK = np.dtype("<u4")
CHECK_BYTES = 64 << 10

# Values of a point's `inside`. At PACKED, the window is stored as a zlib stream.
MEMBER, INSIDE, PACKED = range(3)

# A window is followed by this many times its stored size in content, which bounds the share of windows.
_CONTENT_PER_WINDOW = 13
_MIN_SPACING = 128 << 10
_FIRST_SPACING = 416 << 10  # Enough for the largest window, however soon the member ends.
# The start of a member needs no window.
_MEMBER_SPACING = 32 << 10
_PACKED_POINT = struct.Struct("<QQQII")


class SeekPoints:
    """Offsets where decoding can start, and a CRC of each CHECK_BYTES of the stored bytes.

    The span from a point inside a member never leaves that member. Windows go to `keep`, in order.
    """

    def __init__(self, keep: Callable[[bytes], None]) -> None:
        self._keep = keep
        self._points = bytearray()
        self._window_bytes = 0
        self._last, self._last_bit, self._inside = 0, 0, INSIDE
        self._due = 0
        self._checks = array.array("I")
        self.checked = 0

    def add_member(self, inflated: int, stored: int) -> None:
        if self._inside or inflated - self._last >= _MEMBER_SPACING:
            self._add(inflated, 8 * stored, b"", MEMBER)

    def add_inside(self, inflated: int, bit: int, window: bytes) -> None:
        # Packing is slow, so it is tried only where the file itself is a third smaller than its content.
        shrinks = 3 * (bit - self._last_bit) < 2 * 8 * (inflated - self._last)
        if window and shrinks and len(packed := pack_window(window)) < len(window):
            self._add(inflated, bit, packed, PACKED)
        else:
            self._add(inflated, bit, window, INSIDE)

    def _add(self, inflated: int, bit: int, window: bytes, inside: int) -> None:
        self._points += _PACKED_POINT.pack(inflated, bit, self._window_bytes, len(window), inside)
        self._last, self._last_bit, self._inside = inflated, bit, inside
        # A point must wait for a block boundary. The next one comes sooner, to make up for some of that.
        late = min(max(0, inflated - self._due), _MIN_SPACING // 2)
        spacing = max(_MIN_SPACING, _CONTENT_PER_WINDOW * len(window) - late)
        self._due = inflated + (spacing if inside else _FIRST_SPACING)
        if window:
            self._keep(window)
            self._window_bytes += len(window)

    def until_next(self, inflated: int) -> int:
        """Return how much more output should come before the next point that needs a window."""
        return max(0, self._due - inflated)

    def check(self, data: memoryview, offset: int) -> None:
        """Add stored bytes to the CRCs. They may overlap earlier ones, but must leave no gap."""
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
