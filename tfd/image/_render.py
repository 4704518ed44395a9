"""Applies an operation to one image: decodes what its crop needs, and resizes that into place."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfd import _core
from tfd._util.imports import import_if_installed, install_command
from tfd._util.messages import warn
from tfd.image._jpeg import END_OF_IMAGE, START_OF_IMAGE, Encoded, Pixels, decode_top, read_header, simplejpeg
from tfd.image._ops import Crop, Decode
from tfd.image._pillow import identify, is_deep, pillow

_LARGE_SIDE = 512
_BITS_TAG, _PHOTOMETRIC_TAG, _ORIENTATION_TAG = 0x0102, 0x0106, 0x0112
# For each EXIF orientation: whether to swap the axes, and then the step through the rows and the columns.
_UPRIGHT = (False, 1, 1)
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@functools.cache
def _resizer() -> Any:
    return import_if_installed("cykooz_resizer")


def check_libraries() -> None:
    """Raise if Pillow is missing. It can do the work of the other two, which lack wheels for some Pythons."""
    pillow()
    if simplejpeg() is None or _resizer() is None:
        warn(
            "decode_images is using only Pillow, which is slower. "
            f"Install the rest with: {install_command('simplejpeg cykooz.resizer')}"
        )


def render(image: Encoded | Pixels, op: Decode, draws: Sequence[float], out: Pixels | None) -> Pixels:
    """Return the result for a file or for RGB pixels. An operation with a size writes it to `out`."""
    if isinstance(image, np.ndarray):
        pixels, crop, shrink = image, op._crop(image.shape[0], image.shape[1], draws), 1
    else:
        pixels, crop, shrink = _decode(bytes(image), op, draws)
    if out is None:
        return np.require(pixels, requirements=["C", "W"])
    resized = _resize(pixels, crop, shrink)
    if crop.flip:
        _core.copy_mirrored(resized, out, crop.size[1])
    elif resized.shape == out.shape:
        out[...] = resized
    else:
        top, left = (out.shape[0] - crop.size[0]) // 2, (out.shape[1] - crop.size[1]) // 2
        out.fill(0)
        out[top : top + crop.size[0], left : left + crop.size[1]] = resized
    return out


def _decode(data: bytes, op: Decode, draws: Sequence[float]) -> tuple[Pixels, Crop, int]:
    """Return the upright pixels, at least down to the crop's end; the crop; and by how much they shrank."""
    header = read_header(data)
    if data.startswith(START_OF_IMAGE) and op.allow_truncated and not data.endswith(END_OF_IMAGE):
        data += END_OF_IMAGE
    if header is not None and data.rfind(END_OF_IMAGE, header.scan_offset) < 0:
        raise ValueError("the JPEG file is truncated; allow_truncated=True decodes what there is")
    image: Any = identify(data) if header is None or op.exif_rotate else None
    width, height = (header.width, header.height) if header else image.size
    if height * width > op.max_pixels:
        raise ValueError(f"it declares {width}×{height} pixels, and max_pixels is {op.max_pixels}")
    if header is not None:
        turn = _turn_of(image) if op.exif_rotate else _UPRIGHT
        shrink = 1
        crop = op._crop(width, height, draws) if turn[0] else op._crop(height, width, draws)
        if op.scaled_decoding and min(height, width) >= _LARGE_SIDE:
            excess = min(crop.height / crop.size[0], crop.width / crop.size[1])
            shrink = next((factor for factor in (8, 4, 2) if factor <= excess), 1)
        rows = _span(crop.top, crop.height, crop.size[0], crop.resized_first, shrink)[1]
        pixels = decode_top(data, header, rows if turn == _UPRIGHT else height, shrink)
        if pixels is not None:
            return _turned(pixels, turn), crop, shrink
    image = image or identify(data)
    if image.format == "EPS":  # Pillow would have Ghostscript run it.
        raise ValueError("it is a PostScript program, not an image; convert it first")
    if image.format == "TIFF":  # Pillow turns these as it loads them.
        swap, down, across = _UPRIGHT if op.exif_rotate else _turn_of(image)
        pixels = _turned(_rgb(image), (True, across, down) if swap else (False, down, across))
    else:
        pixels = _turned(_rgb(image), _turn_of(image) if op.exif_rotate else _UPRIGHT)
    return pixels, op._crop(pixels.shape[0], pixels.shape[1], draws), 1


def _turn_of(image: Any) -> tuple[bool, int, int]:
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION_TAG), _UPRIGHT)
    except Exception:  # The EXIF block is damaged, which says nothing of the picture.
        return _UPRIGHT


def _turned(pixels: Pixels, turn: tuple[bool, int, int]) -> Pixels:
    swap, down, across = turn
    return (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]


def _rgb(image: Any) -> Pixels:
    if is_deep(image):
        image = pillow().fromarray(_high_bytes(image))
    if image.mode == "P":  # Or Pillow warns that it drops the transparency.
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _high_bytes(image: Any) -> Pixels:
    tags = getattr(image, "tag_v2", {})
    if (
        image.format not in ("PNG", "PPM", "JPEG2000", "TIFF")
        or image.mode == "F"
        or (tags and image.mode == "I")
    ):
        raise ValueError(
            f"the values of this {image.format} file ({image.mode}) have no known range, so they cannot be "
            "scaled to 8 bits; decode it yourself in a map"
        )
    pixels: Pixels = (np.asarray(image) >> (tags.get(_BITS_TAG, [16])[0] - 8)).astype(np.uint8)
    return ~pixels if tags.get(_PHOTOMETRIC_TAG) == 0 else pixels  # There 0 is white.


def _span(start: float, length: float, size: int, with_margin: bool, shrink: int) -> tuple[int, int]:
    """Return the range of decoded pixels that the filter reads, along one axis."""
    margin = max(shrink, length / size) if with_margin else 0
    return max(0, math.floor((start - margin) / shrink)), math.ceil((start + length + margin) / shrink)


def _resize(pixels: Pixels, crop: Crop, shrink: int) -> Pixels:
    rows, columns = crop.size
    top, bottom = _span(crop.top, crop.height, rows, crop.resized_first, shrink)
    left, right = _span(crop.left, crop.width, columns, crop.resized_first, shrink)
    part = pixels[top:bottom, left:right]
    height, width = part.shape[:2]
    x, y = crop.left / shrink - left, crop.top / shrink - top
    # Rounding must not push the box past the edge.
    end_x, end_y = min(width, x + crop.width / shrink), min(height, y + crop.height / shrink)
    if (library := _resizer()) is None:
        image = pillow().fromarray(part)
        return np.asarray(image.resize((columns, rows), pillow().BILINEAR, (x, y, end_x, end_y)))
    source = library.ImageData(width, height, library.PixelType.U8x3, part.tobytes())
    target = library.ImageData(columns, rows, library.PixelType.U8x3)
    options = _bilinear().copy()
    options.crop_box = library.CropBox(x, y, end_x - x, end_y - y)
    library.Resizer().resize(source, target, options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(rows, columns, 3)


@functools.cache
def _bilinear() -> Any:
    library = _resizer()
    return library.ResizeOptions(library.ResizeAlg.convolution(library.FilterType.bilinear))
