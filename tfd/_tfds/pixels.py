"""Decodes an image as TensorFlow does with its accurate DCT: to the schema's channels and depth."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd.image._jpeg import START_OF_IMAGE, Encoded, decode_jpeg
from tfd.image._pillow import decode_image, decode_png, identify, is_too_large, load_pixels, read_png

if TYPE_CHECKING:
    from numpy.typing import NDArray

_GREY_WEIGHTS = 9797, 19234, 3737  # libpng's fixed point for 0.299, 0.587 and 0.114.


def decode_pixels(data: Encoded, dtype: str, channels: int | None) -> NDArray[Any]:
    """Decode to (height, width, channels), by default the file's channels."""
    if dtype == "float32":
        return np.ascontiguousarray(decode_pixels(data, "uint8", 4)).view("<f4")
    if data[:2] == START_OF_IMAGE:
        pixels = _jpeg(data, channels)
    elif (png := read_png(data)) and (plain := decode_png(png)) is not None:
        pixels = plain if plain.flags.writeable else plain.copy()
    else:
        image = identify(data)
        # A colour that stands for transparency adds a channel only on request, unless it is a palette's.
        key = image.info.get("transparency") if channels in (2, 4) else None
        if image.format == "PNG" and data[24] == 16 and data[25]:  # The depth, and the colour type.
            pixels = _deep_png(data)
        else:
            has_alpha = image.has_transparency_data if image.mode == "P" else image.mode.endswith("A")
            alpha = "A" if has_alpha or key is not None else ""
            pixels = np.array(load_pixels(image, ("L" if image.mode in ("1", "L", "LA") else "RGB") + alpha))
        if pixels.dtype == np.uint16 and key is not None:
            pixels = np.dstack([pixels, (np.atleast_3d(pixels) != key).any(axis=2) * np.uint16(0xFFFF)])
    pixels = _with_channels(pixels if pixels.ndim == 3 else pixels[..., None], channels)
    if pixels.dtype == dtype:
        return pixels
    if pixels.dtype == np.uint16:
        return np.asarray(pixels >> 8, dtype)
    return pixels.astype(dtype) * 257 if dtype == "uint16" else pixels.astype(dtype)


def decode_plain_jpegs(files: Sequence[Encoded], out: NDArray[Any]) -> list[int]:
    """Decode the plain colour JPEGs that fit into their rows of `out`. Return the other rows."""
    shape = out.shape[1:]
    if out.dtype != np.uint8 or shape[2] != 3 or is_too_large(*shape[:2]):
        return list(range(len(files)))
    # Checked in one go, which is faster than between files, whose decoding empties the CPU's caches.
    rows = [
        row if (h := _core.jpeg_header(f)) and h[:3] == shape else None
        for f, row in zip(files, out, strict=True)
    ]
    return [at for at, row in enumerate(rows) if row is None or decode_jpeg(files[at], "RGB", row) is None]


def _jpeg(data: Encoded, channels: int | None) -> NDArray[Any]:
    if channels in (1, 2):
        image = identify(data)
        image.draft("L", image.size)  # The file's own luma, not one worked out from its colours.
        pixels = np.array(image)
    else:
        pixels = decode_image(data)
    if pixels.shape[2:] != (4,):
        return pixels
    # CMYK. Pillow always takes the inks for inverted, as Adobe writes them, and rounds another way.
    light = 255 - pixels if "adobe" in identify(data).info else pixels
    return np.asarray(light[..., :3].astype(np.uint16) * light[..., 3:] // 255, np.uint8)


def _deep_png(data: Encoded) -> NDArray[np.uint16]:
    """Decode a 16-bit PNG of several channels. Pillow keeps the high bytes, unless told another layout."""

    def decoded(raw_mode: str) -> NDArray[Any]:
        image = identify(data)
        tile = image.tile[0]
        image.tile = [tile._replace(args=raw_mode) if hasattr(tile, "_replace") else (*tile[:3], raw_mode)]
        return np.array(image)

    if data[25] == 4:  # Gray and alpha.
        return decoded("RGBA").view(">u2").astype(np.uint16)
    mode = "RGB" if data[25] == 2 else "RGBA"
    return np.asarray(decoded(f"{mode};16B").astype(np.uint16) << 8 | decoded(f"{mode};16L"))


def _with_channels(pixels: NDArray[Any], channels: int | None) -> NDArray[Any]:
    have = pixels.shape[2]
    if channels is None or channels == have:
        return pixels
    colour, alpha = (pixels[..., :-1], pixels[..., -1:]) if have in (2, 4) else (pixels, None)
    if channels >= 3 and have < 3:
        colour = np.repeat(colour, 3, axis=2)
    elif channels < 3 and have >= 3:
        rounding = 1 << 14 if pixels.dtype == np.uint16 else 0
        weighted = colour.astype(np.uint32) @ np.array(_GREY_WEIGHTS, np.uint32)
        colour = ((weighted + rounding) >> 15).astype(pixels.dtype)[..., None]
    if channels in (1, 3):
        return np.ascontiguousarray(colour)
    opaque = np.full((*pixels.shape[:2], 1), np.iinfo(pixels.dtype).max, pixels.dtype)
    return np.concatenate([colour, opaque if alpha is None else alpha], axis=2)
