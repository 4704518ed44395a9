"""What can be told of an image file without decoding it."""

from __future__ import annotations

import re

ORIENTATION_TAG = 0x0112  # In EXIF.
# Raster formats only: SVG can hold scripts, and Pillow runs other programs for some of the rest.
IMAGE_SIGNATURE = re.compile(
    rb"(?s)(?P<jpeg>\xff\xd8\xff)|(?P<png>\x89PNG\r\n\x1a\n)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)"
    rb"|(?P<bmp>BM....\0\0\0\0)|(?P<tiff>II\*\0|MM\0\*)"
)


def image_format(value: bytes) -> str | None:
    if found := IMAGE_SIGNATURE.match(value):
        return found.lastgroup
    return "jpeg" if value[:2] == b"\xff\xd8" else None  # Even if it is damaged after its first marker.
