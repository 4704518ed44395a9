"""Decodes images to arrays, with exactly the pixels that Pillow gives.

Most of what `Image.open(...).convert(...)` and `numpy.asarray` spend around the JPEG codec holds the GIL.
So a plain JPEG goes straight to Pillow's codec, and is repacked by the kernel; both release the GIL.
"""

from __future__ import annotations

import functools
import io
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfd import _core
from tfd._util.imports import require_extra

Encoded = bytes | bytearray | memoryview
Pixels = NDArray[np.uint8]

_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # baseline, extended, progressive
_PLAIN_MARKERS = frozenset([0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)])  # tables, comments, metadata
_START_OF_SCAN = 0xDA
_KEPT_CANVAS_PIXELS = 1 << 21

_per_thread = threading.local()


@functools.cache
def pillow() -> Any:
    """Import and return `PIL.Image`."""
    return require_extra("PIL.Image", "pillow", "Working with images")


def open_image(data: Encoded, mode: str | None = None) -> Any:
    """Load a Pillow image, and convert it to `mode` if one is given."""
    try:
        image = pillow().open(io.BytesIO(data))
    except pillow().UnidentifiedImageError:
        raise ValueError(f"not an image that Pillow knows; it starts with {bytes(data[:12])!r}") from None
    image.load()
    return image if mode is None or image.mode == mode else image.convert(mode)


def decode_image(data: Encoded, mode: str | None = None, out: NDArray[Any] | None = None) -> NDArray[Any]:
    """Decode to a writable array equal to `numpy.asarray(open_image(data, mode))`.

    If the contiguous array `out` fits, it may be filled and returned, which saves the caller a copy.
    """
    if data[:2] == b"\xff\xd8" and _shortcut_works():
        pixels = _decode_jpeg(data, mode, out)
        if pixels is not None:
            return pixels
    return np.array(open_image(data, mode))


def _decode_jpeg(data: Encoded, mode: str | None, out: NDArray[Any] | None = None) -> Pixels | None:
    """Decode a plain JPEG directly. Return None for an unusual or damaged one, which Pillow then loads."""
    frame = _jpeg_frame(data)
    if frame is None:
        return None
    height, width, channels = frame
    limit = pillow().MAX_IMAGE_PIXELS
    if not height or not width or (limit is not None and height * width > limit):
        return None
    try:
        if channels == 3 and mode in ("RGB", None):
            return _decode_rgb(data, height, width, out)
        if channels == 3 and mode == "RGBA":
            pixels, image = _canvas((height, width, 4), "RGBX")
            image.frombytes(data, "jpeg", "RGB", "")
            pixels[..., 3] = 255
            return pixels
        if channels == 1 and mode in ("L", "RGB", None):
            pixels, image = _canvas((height, width), "L")
            image.frombytes(data, "jpeg", "L", "")
            return np.stack([pixels] * 3, axis=-1) if mode == "RGB" else pixels
    except (ValueError, OSError):
        pass
    return None


def _decode_rgb(data: Encoded, height: int, width: int, out: NDArray[Any] | None) -> Pixels:
    # Pillow keeps four bytes for a pixel. A thread reuses that canvas while the size stays the same.
    canvas = _per_thread.__dict__.pop("canvas", None)
    if canvas is None or canvas[0].shape != (height, width, 4):
        canvas = _canvas((height, width, 4), "RGBX")
    padded, image = canvas
    image.frombytes(data, "jpeg", "RGB", "")
    if out is None or out.shape != (height, width, 3) or out.dtype != np.uint8:
        out = np.empty((height, width, 3), np.uint8)
    _core.drop_fourth_bytes(padded, out)
    if height * width <= _KEPT_CANVAS_PIXELS:
        _per_thread.canvas = canvas
    return out


def _canvas(shape: tuple[int, ...], mode: str) -> tuple[Pixels, Any]:
    """Allocate an array, and a Pillow image over the same memory."""
    pixels = np.empty(shape, np.uint8)
    image = pillow().frombuffer(mode, (shape[1], shape[0]), pixels, "raw", mode, 0, 1)
    image.readonly = 0
    return pixels, image


def _jpeg_frame(data: Encoded) -> tuple[int, int, int] | None:
    """Read the height, width and channels of an 8-bit JPEG, or return None.

    The codec trusts the size it is given. So this accepts only a header that can be read in one way:
    well-known segments without gaps, one of them the frame, up to the first scan.
    """
    frame, at, last = None, 2, len(data) - 10
    while at <= last and data[at] == 0xFF:
        marker, length = data[at + 1], data[at + 2] << 8 | data[at + 3]
        if marker == _START_OF_SCAN:
            return frame
        if (
            marker in _FRAME_MARKERS
            and frame is None
            and data[at + 4] == 8
            and length == 8 + 3 * data[at + 9]
        ):
            frame = data[at + 5] << 8 | data[at + 6], data[at + 7] << 8 | data[at + 8], data[at + 9]
        elif marker not in _PLAIN_MARKERS or length < 2:
            break
        at += 2 + length
    return None


@functools.cache
def _shortcut_works() -> bool:
    """Test the direct path on the installed Pillow, which does not promise what that relies on."""
    noise = (np.arange(37 * 41 * 3) ** 2 % 251).astype(np.uint8).reshape(37, 41, 3)
    for source, mode in ((noise, "RGB"), (noise, "RGBA"), (noise[..., 0], "L")):
        file = io.BytesIO()
        try:
            pillow().fromarray(source).save(file, "JPEG")
            pixels = _decode_jpeg(file.getvalue(), mode)
        except (OSError, TypeError, AttributeError):
            return False
        if pixels is None or not np.array_equal(pixels, open_image(file.getvalue(), mode)):
            return False
    return True
