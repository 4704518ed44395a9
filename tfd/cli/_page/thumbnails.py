"""Images small enough to embed. Pillow shrinks them; without it, small ones go in as they are."""

from __future__ import annotations

import io
import warnings
from typing import Any, NamedTuple

import numpy as np

from tfd._util.imports import install_command
from tfd.cli._records import image_format
from tfd.image._pillow import pillow

SIDE = 192
_MOST_PIXELS = 50_000_000
_MOST_UNSHRUNK_BYTES = 256 << 10


class Thumbnail(NamedTuple):
    caption: str
    format: str = ""
    data: bytes = b""  # empty if the image cannot be shown; the caption says why


def thumbnail(data: bytes) -> Thumbnail | None:
    """Shrink an image. Return None if `data` is not an image."""
    if (kind := image_format(data)) is None:
        return None
    caption = f"{kind.upper()}, {len(data):,} bytes"
    try:
        library = pillow()
    except ImportError:
        if len(data) > _MOST_UNSHRUNK_BYTES or kind == "tiff":
            return Thumbnail(f"{caption}; to see it, run: {install_command('pillow')}")
        return Thumbnail(caption, kind, data)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = library.open(io.BytesIO(data), formats=[kind.upper()])
            caption = f"{image.width}×{image.height} {caption}"
            image.draft(None, (SIDE, SIDE))
            if image.width * image.height > _MOST_PIXELS:
                return Thumbnail(f"{caption}; too large to show")
            return Thumbnail(caption, *_shrunk(image))
    except library.DecompressionBombError:
        return Thumbnail(f"{caption}; too large to show")
    except Exception:  # Pillow's decoders raise many types.
        return Thumbnail(f"{caption}; cannot be decoded")


def _shrunk(image: Any) -> tuple[str, bytes]:
    if image.mode.startswith(("I", "F")):  # Depth maps: converting would clip them to white.
        levels = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        image = pillow().fromarray(((levels - levels.min()) * (255 / (np.ptp(levels) or 1))).astype(np.uint8))
    clear = "A" in image.getbands() or "transparency" in image.info
    image = image.convert("RGBA" if clear else "RGB")
    image.thumbnail((SIDE, SIDE))
    image.info.clear()  # Colour profiles and comments can be of any size.
    kind = "png" if clear or max(image.size) <= 64 else "jpeg"
    image.save(output := io.BytesIO(), kind, quality=85)
    return kind, output.getvalue()
