"""Checks what `decode_images` was given, and makes a decoder for each field."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfd._read.views.decoding import Link
from tfd._util.imports import install_command
from tfd._util.messages import warn
from tfd.errors import InputError
from tfd.image import _jpeg
from tfd.image._decoder import ImageDecoder, cykooz
from tfd.image._masks import Mask, MaskDecoder
from tfd.image._ops import Decode
from tfd.image._pillow import pillow


def image_decoders(ops: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, Link]]:
    """Return the decoders, with masks after images, and their links."""
    usage = InputError(f'decode_images takes a dict such as {{"jpg": tfd.image.Decode()}}, not {ops!r}')
    if not isinstance(ops, Mapping) or not ops:
        raise usage
    decoders: dict[str, Any] = {}
    links: dict[str, Link] = {}
    images: dict[str, str] = {}  # The field that each name and alternative stands for.
    outputs: list[str] = []
    for key, op in sorted(ops.items(), key=lambda item: isinstance(item[1], Mask)):
        names, each = key if isinstance(key, tuple) else (key,), op if isinstance(op, list | tuple) else [op]
        is_image = bool(each) and all(isinstance(one, Decode) for one in each)
        if (
            not names
            or not all(isinstance(name, str) for name in names)
            or not (is_image or isinstance(op, Mask))
        ):
            raise usage
        if not is_image and op.of not in images:
            raise InputError(f"Mask(of={op.of!r}) must name an image of the same call: {list(images)}")
        for name in names:
            optional = each[0].missing == "zeros"
            if is_image:
                decoders[name] = ImageDecoder(op, with_boxes=name == names[0])
                first = names[0].split(";")[0]
                is_neighbour = first.rpartition("/")[0] == name.split(";")[0].rpartition("/")[0]
                links[name] = Link(draws=first, optional=optional, like=first if is_neighbour else None)
                images |= dict.fromkeys([name, *name.split(";")], name.split(";")[0])
            else:
                decoders[name] = MaskDecoder(op)
                links[name] = Link(follows=images[op.of], optional=optional, like=images[op.of])
            outputs.append(name.split(";")[0])
        outputs += {one.box for one in each if is_image and one.box}
    if repeated := [name for name in outputs if outputs.count(name) > 1]:
        raise InputError(f"{repeated[0]!r} is named twice, as a field or as a box; give each its own name")
    pillow()  # It can do the work of the other two, which lack wheels for some Pythons.
    if _jpeg.simplejpeg() is None or cykooz() is None:
        warn(
            "decode_images is using only Pillow, which is slower. "
            f"Install the rest with: {install_command('simplejpeg cykooz.resizer')}"
        )
    return decoders, links
