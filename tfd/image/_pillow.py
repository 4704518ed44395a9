"""Decodes images to arrays, with exactly the pixels that Pillow gives."""

from __future__ import annotations

import functools
import io
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfd import _core
from tfd._util.images import ORIENTATION_TAG
from tfd._util.imports import require_extra
from tfd.image._jpeg import Encoded, decode_jpeg

_BITS_TAG, _PHOTOMETRIC_TAG = 0x0102, 0x0106
_PNG_MODES = {0: "L", 2: "RGB", 4: "LA", 6: "RGBA"}  # By colour type.
_SMALL_PNG = 1 << 15  # Above so many values, Pillow's faster zlib makes up for the cost of calling it.

# For each EXIF orientation: whether to swap the axes, and then the step through the rows and the columns.
Turn = tuple[bool, int, int]
UPRIGHT = (False, 1, 1)
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class Png(NamedTuple):
    """A plain PNG file. Pillow takes longer to open a small one than to decode its stream."""

    height: int
    width: int
    colour_type: int
    stream: bytes


@functools.cache
def pillow() -> Any:
    """Import and return `PIL.Image`."""
    return require_extra("PIL.Image", "pillow", "Working with images")


def identify(data: Encoded) -> Any:
    """Return a Pillow image of which only the header has been read."""
    try:
        return pillow().open(io.BytesIO(data))
    except pillow().UnidentifiedImageError:
        raise ValueError(f"not an image that Pillow knows; it starts with {bytes(data[:12])!r}") from None


def turn_of(image: Any) -> Turn:
    try:
        return _TURNS.get(image.getexif().get(ORIENTATION_TAG), UPRIGHT)
    except Exception:  # The EXIF block is damaged, which says nothing of the picture.
        return UPRIGHT


def turned(pixels: NDArray[Any], turn: Turn) -> NDArray[Any]:
    swap, down, across = turn
    return (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]


def is_too_large(height: int, width: int) -> bool:
    """Return whether Pillow would warn of an image of this size, or refuse it."""
    limit = pillow().MAX_IMAGE_PIXELS
    return limit is not None and height * width > limit


def read_png(data: Encoded) -> Png | None:
    """Read the chunks of a plain PNG without a palette, or return None."""
    fields = _core.png_header(data)
    if fields is None or fields[2] not in _PNG_MODES or is_too_large(fields[0], fields[1]):
        return None
    return Png._make(fields)


def decode_png(png: Png) -> NDArray[np.uint8] | None:
    """Return (height, width, channels) in L, LA, RGB or RGBA, or None if the stream is damaged."""
    height, width, colour_type, stream = png
    channels = len(mode := _PNG_MODES[colour_type])
    if height * width * channels <= _SMALL_PNG:
        return _core.png_pixels(height, width, channels, stream)
    image = pillow().new(mode, (width, height), None)  # Not filled, as when Pillow loads a file.
    try:
        image.frombytes(stream, "zip", mode)
    except ValueError:
        return None
    return np.ndarray((height, width, channels), np.uint8, image.tobytes())


def _is_deep(image: Any) -> bool:
    """Return whether an image has values of more than 8 bits, which Pillow's `convert` clips to 255."""
    return image.mode in ("I", "F") or str(image.mode).startswith("I;")


def load_pixels(image: Any, mode: str) -> NDArray[Any]:
    """Return read-only pixels in an 8-bit `mode`. Deep gray keeps its depth, scaled to uint16."""
    if image.format == "EPS":  # Pillow would have Ghostscript run it.
        raise ValueError("it is a PostScript program, not an image; convert it first")
    if not _is_deep(image):
        if image.mode == "P":  # Or Pillow warns that it drops the transparency.
            image = image.convert("RGBA")
        return np.asarray(image if image.mode == mode else image.convert(mode))
    tags = getattr(image, "tag_v2", {})
    is_unsigned = image.mode != "F" and not (tags and image.mode == "I")
    if not is_unsigned or image.format not in ("PNG", "PPM", "JPEG2000", "TIFF"):
        raise ValueError(
            f"the values of this {image.format} file ({image.mode}) have no known range, so they cannot be "
            "scaled; decode it yourself in a map"
        )
    pixels: NDArray[Any] = np.asarray(image).astype(np.uint16) << (16 - tags.get(_BITS_TAG, [16])[0])
    return ~pixels if tags.get(_PHOTOMETRIC_TAG) == 0 else pixels  # There 0 is white.


def open_image(data: Encoded, mode: str | None = None) -> Any:
    """Load a Pillow image, and convert it to `mode` if one is given and its values fit."""
    image = identify(data)
    image.load()
    if mode is not None and _is_deep(image) and not np.array_equal(image, image.convert("L")):
        raise ValueError(
            f"its values ({image.mode}) do not fit in 8 bits; decode this field with wds.handle_extension, "
            "or leave it out with only="
        )
    return image if mode is None or image.mode == mode else image.convert(mode)


def decode_image(data: Encoded, mode: str | None = None) -> NDArray[Any]:
    """Decode to a writable array equal to `numpy.asarray(open_image(data, mode))`."""
    pixels = _decode_plain_jpeg(data, mode)
    return np.array(open_image(data, mode)) if pixels is None else pixels


def _decode_plain_jpeg(data: Encoded, mode: str | None) -> NDArray[Any] | None:
    header = _core.jpeg_header(data)
    if header is None or is_too_large(header[0], header[1]):
        return None
    if header[2] == 1 and mode in ("L", None):
        pixels = decode_jpeg(data, "GRAY")
        return None if pixels is None else pixels[..., 0]
    return decode_jpeg(data, mode or "RGB") if mode in ("RGB", "RGBA", None) else None
