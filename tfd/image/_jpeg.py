"""The fast path for plain JPEG files: libjpeg-turbo through simplejpeg, which releases the GIL.

Pillow uses the same codec with the same settings, so the pixels are equal. Whatever is unusual or damaged
is left to Pillow.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfd import _core
from tfd._util.imports import import_if_installed

Encoded = bytes | bytearray | memoryview
Pixels = NDArray[np.uint8]

START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"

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
    """Read the header of a plain 8-bit grayscale or colour JPEG, or return None."""
    fields = _core.jpeg_header(data)
    return fields and Header._make(fields)


def decode_jpeg(
    data: Encoded, colorspace: str, out: Any = None, width: int = 0, strict: bool = True
) -> Pixels | None:
    """Call simplejpeg with the accurate DCT. Return None if it is not installed, or objects to the file."""
    if (library := simplejpeg()) is None:
        return None
    try:  # By position, since it is slow to match names.
        pixels: Pixels = library.decode_jpeg(data, colorspace, False, False, 0, width, 1, out, strict)
    except ValueError:
        return None
    return pixels


def top_of(data: bytes, header: Header, rows: int, shrink: int) -> tuple[Encoded, str, None, int, bool]:
    """Return what to give `decode_jpeg` for RGB at 1/`shrink` of the size, at least `rows` rows of it."""
    width = -(-header.width // shrink) if shrink > 1 else 0
    height = (rows + _CONTEXT_ROWS) * shrink
    if height >= header.height or not header.single_scan or not _header_is_valid(data):
        return data, "RGB", None, width, True
    # The codec stops at the height that the header gives, and only warns of the rest of the data.
    shorter = bytearray(data)
    shorter[header.height_offset : header.height_offset + 2] = height.to_bytes(2, "big")
    return shorter, "RGB", None, width, False


def _header_is_valid(data: bytes) -> bool:
    """After a warning about the header, `strict=False` could take a fatal error for another warning."""
    try:
        return simplejpeg() is not None and bool(simplejpeg().decode_jpeg_header(data))
    except (ValueError, KeyError):  # It has no name for some kinds of subsampling.
        return False
