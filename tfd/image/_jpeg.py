"""The fast path for plain JPEG files: libjpeg-turbo through simplejpeg, which releases the GIL.

Pillow uses the same codec with the same settings, so the pixels are equal. Whatever is unusual or damaged
is left to Pillow.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfd._util.imports import import_if_installed

Encoded = bytes | bytearray | memoryview
Pixels = NDArray[np.uint8]

START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"

_PROGRESSIVE = 0xC2
_FRAME_MARKERS = (0xC0, 0xC1, _PROGRESSIVE)
_PLAIN_MARKERS = frozenset([0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)])  # tables, comments, metadata
_START_OF_SCAN = 0xDA
_CONTEXT_ROWS = 2  # Upsampling a row's colour takes the rows beside it.


class Header(NamedTuple):
    height: int
    width: int
    channels: int
    height_offset: int
    scan_offset: int
    single_scan: bool


@functools.cache
def simplejpeg() -> Any:
    """Return the module, or None."""
    return import_if_installed("simplejpeg")


def read_header(data: Encoded) -> Header | None:
    """Read the header of an 8-bit grayscale or colour JPEG, or return None.

    This accepts only a header that can be read in one way: well-known segments without gaps, one of them
    the frame, up to the first scan.
    """
    if data[:2] != START_OF_IMAGE:
        return None
    frame, at, last = 0, 2, len(data) - 10
    while at <= last and data[at] == 0xFF:
        marker, length = data[at + 1], data[at + 2] << 8 | data[at + 3]
        if marker == _START_OF_SCAN and frame:
            height, width = data[frame + 5] << 8 | data[frame + 6], data[frame + 7] << 8 | data[frame + 8]
            channels = data[frame + 9]
            if not height or not width or channels not in (1, 3):
                break
            single_scan = data[frame + 1] != _PROGRESSIVE and data[at + 4] == channels
            return Header(height, width, channels, frame + 5, at, single_scan)
        if marker in _FRAME_MARKERS and not frame and data[at + 4] == 8 and length == 8 + 3 * data[at + 9]:
            frame = at
        elif marker not in _PLAIN_MARKERS or length < 2:
            break
        at += 2 + length
    return None


def decode_jpeg(data: Encoded, colorspace: str, **options: Any) -> Pixels | None:
    """Call simplejpeg with the accurate DCT. Return None if it is not installed, or objects to the file."""
    if simplejpeg() is None:
        return None
    try:
        pixels: Pixels = simplejpeg().decode_jpeg(
            data, colorspace, fastdct=False, fastupsample=False, **options
        )
    except ValueError:
        return None
    return pixels


def decode_top(data: bytes, header: Header, rows: int, shrink: int) -> Pixels | None:
    """Decode to RGB at 1/`shrink` of the size, and stop soon after `rows` rows of that, if possible."""
    options: dict[str, Any] = {"min_width": -(-header.width // shrink)} if shrink > 1 else {}
    height = (rows + _CONTEXT_ROWS) * shrink
    if height >= header.height or not header.single_scan or not _header_is_valid(data):
        return decode_jpeg(data, "RGB", **options)
    # The codec stops at the height that the header gives, and only warns of the rest of the data.
    shorter = bytearray(data)
    shorter[header.height_offset : header.height_offset + 2] = height.to_bytes(2, "big")
    return decode_jpeg(shorter, "RGB", strict=False, **options)


def _header_is_valid(data: bytes) -> bool:
    """After a warning about the header, `strict=False` could take a fatal error for another warning."""
    try:
        return simplejpeg() is not None and bool(simplejpeg().decode_jpeg_header(data))
    except (ValueError, KeyError):  # It has no name for some kinds of subsampling.
        return False
