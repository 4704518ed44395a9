"""Segmentation masks: class ids, cropped as their image was and never blended."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tfd._read.views.decoding import Outputs, Probed
from tfd._util.checks import at_least, check_choice
from tfd.errors import InputError
from tfd.image._ops import MAX_PIXELS, Crop, Missing
from tfd.image._pillow import UPRIGHT, Turn, identify, turn_of, turned


class Mask:
    """Decodes a PNG of class ids to [height, width], under the crop and flip of an image of the same size.

    The ids are a palette's indices or gray values of up to 16 bits, and are never blended.

    Args:
        of: The image's field, which the same call decodes. It may have a list of masks.
        dtype: The integer type of the result. An id that does not fit is an error.
        fill: The id where the image is padded or missing.
        missing: "zeros" gives `fill` for an absent field or an empty file, instead of failing.
        upright: Where `exif_rotate` turns the image: whether the mask was drawn on the turned image, or on
            the stored one. It is needed only if neither the mask's size nor its own EXIF tag shows that.
        max_pixels: As in `Decode`.
    """

    def __init__(
        self,
        of: str,
        *,
        dtype: DTypeLike = "int32",
        fill: int = 0,
        missing: Missing = "raise",
        upright: bool | None = None,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        check_choice("missing", missing, "raise", "zeros")
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.of, self.fill, self.missing = of, fill, missing
        self.upright, self.max_pixels = upright, at_least("max_pixels", max_pixels, 1)
        if (
            self.dtype.kind not in "iu"
            or not np.iinfo(self.dtype.name).min <= fill <= np.iinfo(self.dtype.name).max
        ):
            raise InputError(f"dtype must be an integer type that holds fill={fill}, not {self.dtype}")


class Layout(NamedTuple):
    """What was done to one image. A missing one has no crops."""

    shape: tuple[int, int]  # After the turn.
    turn: Turn
    crops: list[Crop]


class MaskDecoder:
    """Follows an image's decoder. A header is an unloaded Pillow image, ids, or None for a missing mask."""

    method, noun, ndim, random_count = "decode_images", "mask", 3, 0

    def __init__(self, op: Mask) -> None:
        self.op = op

    def probe(self, file: Any) -> Any:
        if isinstance(file, np.ndarray):
            if file.dtype.kind not in "biu" or file.ndim < 2 or file.shape[2:] not in ((), (1,)):
                raise ValueError(
                    f"it holds {file.dtype} of shape {file.shape}, not ids of [height, width, 1]"
                )
            return file.reshape(file.shape[:2])
        if not len(file) and self.op.missing == "zeros":
            return None
        image = identify(file)
        if image.format != "PNG":
            raise ValueError(f"it is a {image.format} file; save masks as PNG, which keeps ids exact")
        if image.height * image.width > (limit := self.op.max_pixels):
            raise ValueError(f"it declares {image.width}×{image.height} pixels, and max_pixels is {limit}")
        return image

    def decode(self, files: Iterable[Probed], count: int, image: Outputs) -> Outputs:
        """Each file comes with its image's `Layout`, in place of random numbers."""
        fill, dtype = self.op.fill, self.op.dtype
        outs = [
            np.empty(count, object)
            if each.dtype == object
            else np.full((count, *each.shape[1:3]), fill, dtype)
            for each in image.columns
        ]
        for row, (file, header, layout) in enumerate(files):
            ids = None if header is None or not layout.crops else self._ids(file, header, layout)
            for out, crop in zip(outs, layout.crops, strict=False):
                if out.dtype == object:
                    out[row] = np.full(crop.size, fill, dtype)
                if ids is not None:
                    rows = _nearest(crop.top, crop.height, crop.size[0])
                    columns = _nearest(crop.left, crop.width, crop.size[1])[:: -1 if crop.flip else 1]
                    top, left = crop.corner(out[row].shape)
                    out[row][top : top + len(rows), left : left + len(columns)] = ids[rows].take(columns, 1)
        return image._replace(columns=outs, others={})

    def _ids(self, file: Any, header: Any, layout: Layout) -> NDArray[Any]:
        """Return the ids, turned to lie on the image."""
        is_array = isinstance(header, np.ndarray)
        ids = header if is_array else _png_ids(file, header)
        limits = np.iinfo(self.op.dtype)
        if (
            not np.can_cast(ids.dtype, limits.dtype)
            and not limits.min <= ids.min() <= ids.max() <= limits.max
        ):
            raise ValueError(f"its ids, {ids.min()} to {ids.max()}, do not fit in dtype={limits.dtype}")
        if layout.turn != UPRIGHT:
            own, upright = UPRIGHT if is_array else turn_of(header), self.op.upright
            if upright is None and own == UPRIGHT:
                if not layout.turn[0] or layout.shape[0] == layout.shape[1]:
                    raise ValueError(
                        "its image is turned by EXIF; pass Mask(upright=True) if the mask was drawn on the "
                        "turned image, or upright=False if on the stored one"
                    )
                upright = ids.shape == layout.shape
            ids = turned(ids, own if upright is None else UPRIGHT if upright else layout.turn)
        if ids.shape != layout.shape:
            (height, width), (rows, columns) = layout.shape, ids.shape
            fix = "try exif_rotate=True" if (columns, rows) == layout.shape else "save both at one size"
            raise ValueError(f"it is {columns}×{rows} pixels, and its image is {width}×{height}; {fix}")
        return ids


def _png_ids(file: Any, image: Any) -> NDArray[Any]:
    ids, depth = np.asarray(image), file[24]
    if ids.ndim == 3:
        if depth > 8 or (image.mode != "LA" and (ids[..., 1:3] != ids[..., :1]).any()):
            raise ValueError("it has colours, not class ids; turn them into ids in a map")
        return ids[..., 0]
    # Pillow stretches gray of 2 and 4 bits to 8.
    return ids // (255 // (2**depth - 1)) if image.mode == "L" and depth < 8 else ids


def _nearest(start: float, length: float, count: int) -> NDArray[np.intp]:
    """Return the pixel under the middle of each of `count` steps. Adding them up rounds as Pillow does."""
    steps = np.full(count, length / count)
    steps[0] = start % 1 + steps[0] / 2
    return steps.cumsum().astype(np.intp) + math.floor(start)
