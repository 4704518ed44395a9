"""Decodes an image as TensorFlow does with its accurate DCT: to the schema's channels and depth."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd.image._jpeg import Encoded
from tfd.image._pillow import decode_image, open_image, pillow

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PNG = b"\x89PNG\r\n\x1a\n"
_GREY_WEIGHTS = 9797, 19234, 3737  # libpng's fixed point for 0.299, 0.587 and 0.114.


def decode_pixels(
    data: Encoded, dtype: str, channels: int | None, out: NDArray[Any] | None = None
) -> NDArray[Any]:
    """Decode to (height, width, channels), by default the file's channels. `out` is as in `decode_image`."""
    if dtype == "float32":
        return np.ascontiguousarray(decode_pixels(data, "uint8", 4)).view("<f4")
    if data[:2] == b"\xff\xd8":
        pixels = _jpeg(data, channels, out)
    elif data[:8] == _PNG and data[24:25] == b"\x10":
        pixels = _png16(data)
        if (
            channels in (2, 4)
            and (key := pillow().open(io.BytesIO(data)).info.get("transparency")) is not None
        ):
            opaque = (np.atleast_3d(pixels) != key).any(axis=2)
            pixels = np.dstack([pixels, opaque * np.uint16(0xFFFF)])
    else:
        image = open_image(data)
        grey = image.mode in ("1", "L", "LA")
        # A colour that stands for transparency adds a channel only on request, unless it is a palette's.
        keyed = "transparency" in image.info and (image.mode == "P" or channels in (2, 4))
        alpha = image.mode.endswith("A") or keyed
        mode = ("L" if grey else "RGB") + ("A" if alpha else "")
        pixels = np.array(image if image.mode == mode else image.convert(mode))
    pixels = _with_channels(pixels if pixels.ndim == 3 else pixels[..., None], channels)
    if pixels.dtype == dtype:
        return pixels
    if pixels.dtype == np.uint16:
        return np.asarray(pixels >> 8, dtype)
    return pixels.astype(dtype) * 257 if dtype == "uint16" else pixels.astype(dtype)


def _jpeg(data: Encoded, channels: int | None, out: NDArray[Any] | None) -> NDArray[Any]:
    if channels not in (1, 2, None):
        pixels = decode_image(data, None, out)
    else:
        image = pillow().open(io.BytesIO(data))
        if channels is not None:
            image.draft("L", image.size)  # The file's own luma, not one worked out from its colours.
        pixels = np.array(image)
    if pixels.shape[2:] != (4,):
        return pixels
    # CMYK. Pillow always takes the inks for inverted, as Adobe writes them, and rounds another way.
    light = 255 - pixels if "adobe" in pillow().open(io.BytesIO(data)).info else pixels
    return np.asarray(light[..., :3].astype(np.uint16) * light[..., 3:] // 255, np.uint8)


def _png16(data: Encoded) -> NDArray[np.uint16]:
    """Decode a 16-bit PNG. Pillow keeps only the high bytes of colour, so a second pass reads the low."""

    def decoded(raw_mode: str | None) -> NDArray[Any]:
        image = pillow().open(io.BytesIO(data))
        if raw_mode is not None:
            tile = image.tile[0]
            image.tile = [
                tile._replace(args=raw_mode) if hasattr(tile, "_replace") else (*tile[:3], raw_mode)
            ]
        return np.array(image)

    colour = data[25]
    if colour == 0:
        return decoded(None).astype(np.uint16)
    if colour == 4:
        return decoded("RGBA").view(">u2").astype(np.uint16)
    low = decoded("RGB;16L" if colour == 2 else "RGBA;16L")
    pixels: NDArray[np.uint16] = decoded(None).astype(np.uint16) << 8 | low
    return pixels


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
