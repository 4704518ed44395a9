"""The operations, each of which chooses a part of an image and a size for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tfd._util.checks import at_least, check_choice
from tfd.errors import InputError

Size = int | Sequence[int]
Missing = Literal["raise", "zeros"]

MAX_PIXELS = 100_000_000
_CROP_TRIES = 10


class Crop(NamedTuple):
    """A box in an image, and the (height, width) to resize it to."""

    top: float
    left: float
    height: float
    width: float
    size: tuple[int, int]
    flip: bool = False
    resized_first: bool = False  # If so, the pixels around the box count toward its edges.
    interpolation: str = "bilinear"

    def corner(self, size: Sequence[int]) -> tuple[int, int]:
        """Return where the resized box starts in a result of `size`, which pads it evenly."""
        return (size[0] - self.size[0]) // 2, (size[1] - self.size[1]) // 2


def _height_and_width(size: Size, name: str = "size") -> tuple[int, int]:
    sides = list(size) if isinstance(size, Sequence) else [size, size]
    if len(sides) != 2:
        raise InputError(f"{name} must be a number or (height, width), not {size!r}")
    return at_least(name, sides[0], 1), at_least(name, sides[1], 1)


def _interval(name: str, bounds: Any) -> tuple[float, float]:
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 < low <= high < math.inf:
        raise InputError(f"{name} must be (lowest, highest), both above 0, not {bounds!r}")
    return low, high


class Decode:
    """Decodes to RGB, and keeps each image's size. A batch's column is always an object array.

    Args:
        exif_rotate: Turn the image upright, as its EXIF orientation says, before anything else.
        allow_truncated: Decode what there is of a JPEG file that is cut short, instead of failing.
        max_pixels: An image that declares more pixels is refused before it is decoded.
        missing: "zeros" gives black for an absent field or an empty file, instead of failing.
        box: The name of a new float32 column that has, for each image: its height and width; the top, left,
            height and width of the part shown; and 1 if that was mirrored. A missing image has zeros.
    """

    size: tuple[int, int] | None = None
    scaled_decoding = False
    interpolation = "bilinear"
    _random_count = 0

    def __init__(
        self,
        *,
        exif_rotate: bool = False,
        allow_truncated: bool = False,
        max_pixels: int = MAX_PIXELS,
        missing: Missing = "raise",
        box: str | None = None,
    ) -> None:
        check_choice("missing", missing, "raise", "zeros")
        if missing == "zeros" and self.size is None:
            raise InputError('missing="zeros" needs an operation with a size, such as Resize')
        if not isinstance(box, str | None):
            raise InputError(f"box must be the name of a new column, not {box!r}")
        self.missing, self.box = missing, box
        self.exif_rotate, self.allow_truncated = exif_rotate, allow_truncated
        self.max_pixels = at_least("max_pixels", max_pixels, 1)

    def _crop(self, height: int, width: int, numbers: Sequence[float]) -> Crop:
        return Crop(0, 0, height, width, self.size or (height, width), False, False, self.interpolation)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


class Resize(Decode):
    """Resizes the whole image, with an antialiased filter. Also takes the options of `Decode`.

    Args:
        size: (height, width).
        scaled_decoding: Let the JPEG codec shrink a photograph of 512 pixels a side or more by 2, 4 or 8,
            as far as that leaves it at least `size`. This is faster, and changes the pixels slightly.
        interpolation: "bilinear", "bicubic" or "lanczos", as in Pillow.
    """

    size: tuple[int, int]

    def __init__(
        self,
        size: Sequence[int],
        *,
        scaled_decoding: bool = True,
        interpolation: str = "bilinear",
        **options: Any,
    ) -> None:
        check_choice("interpolation", interpolation, "bilinear", "bicubic", "lanczos")
        if not isinstance(size, Sequence):
            # torchvision would take one number for the shorter side, which gives no fixed shape.
            raise InputError(
                f"Resize takes (height, width), not {size!r}. To keep the aspect ratio, use "
                "CenterCrop(size, resize=size)."
            )
        self.size, self.scaled_decoding = _height_and_width(size), scaled_decoding
        self.interpolation = interpolation
        super().__init__(**options)


class CenterCrop(Resize):
    """Takes the middle of the image, and pads a smaller one with black. Also takes the options of `Resize`.

    Args:
        size: The side of a square, or (height, width).
        resize: First resize the image so that its shorter side has this length, or to (height, width).
    """

    def __init__(self, size: Size, resize: Size | None = None, **options: Any) -> None:
        super().__init__(_height_and_width(size), **options)
        self.resize: int | tuple[int, int] | None = None
        if resize is not None:
            is_pair = isinstance(resize, Sequence)
            self.resize = _height_and_width(resize, "resize") if is_pair else at_least("resize", resize, 1)

    def _crop(self, height: int, width: int, numbers: Sequence[float]) -> Crop:
        shorter = min(height, width)

        def middle(side: int, axis: int) -> tuple[float, float, int]:
            resize = self.resize or shorter
            resized = resize[axis] if isinstance(resize, tuple) else side * resize // shorter
            kept = min(self.size[axis], resized)
            return round((resized - kept) / 2) * side / resized, kept * side / resized, kept

        (top, box_height, rows), (left, box_width, columns) = middle(height, 0), middle(width, 1)
        return Crop(top, left, box_height, box_width, (rows, columns), False, True, self.interpolation)


def _misfit(width: Any, height: Any, rows: Any, columns: Any) -> Any:
    """Return how far apart the shapes are, and then the areas: NumPy orders complex numbers so."""
    shape, area = width * rows / (height * columns), width * height / (rows * columns)
    return np.maximum(shape, 1 / shape) + 1j * np.maximum(area, 1 / area)


class Cover(Resize):
    """Fills the size nearest the image's shape, and cuts off the rest. Also takes the options of `Resize`.

    A batch's images must all get one size, so pass the ids from `bucket` to the Loader as `buckets`.

    Args:
        sizes: A list of (height, width). Among those of one shape, the nearest in area is chosen.
    """

    def __init__(self, sizes: Sequence[Sequence[int]], **options: Any) -> None:
        if not isinstance(sizes, Sequence) or not sizes or not all(isinstance(s, Sequence) for s in sizes):
            raise InputError(f"Cover takes a list of (height, width), not {sizes!r}")
        self.sizes = [_height_and_width(size) for size in sizes]
        super().__init__(self.sizes[0], **options)

    def bucket(self, width: Any, height: Any) -> Any:
        """Return the index in `sizes` for an image, or an array of them for arrays of widths and heights."""
        width, height = np.asarray(width, float), np.asarray(height, float)
        if not ((width > 0) & (height > 0)).all():
            raise InputError("every width and height must be above 0")
        ids, least = np.zeros(np.broadcast(width, height).shape, np.int64), np.inf
        for at, (rows, columns) in enumerate(self.sizes):
            misfit = _misfit(width, height, rows, columns)
            ids, least = np.where(misfit < least, at, ids), np.minimum(misfit, least)
        return ids[()]

    def _crop(self, height: int, width: int, numbers: Sequence[float]) -> Crop:
        rows, columns = size = self.sizes[_misfit(width, height, *np.array(self.sizes, float).T).argmin()]
        tall, wide = min(height, width * rows / columns), min(width, height * columns / rows)
        return Crop(
            (height - tall) / 2, (width - wide) / 2, tall, wide, size, False, True, self.interpolation
        )


class RandomResizedCrop(Resize):
    """Resizes a random part of the image, drawn as torchvision draws it. Also takes the options of `Resize`.

    Args:
        size: The side of a square, or (height, width).
        flip: Mirror half of the images from left to right.
        scale: The bounds of the part's share of the image's area.
        ratio: The bounds of the part's width over its height.
    """

    _random_count = 3 + 2 * _CROP_TRIES  # The flip, the top and the left; an area and a ratio for each try.

    def __init__(
        self,
        size: Size,
        *,
        flip: bool = False,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        **options: Any,
    ) -> None:
        super().__init__(_height_and_width(size), **options)
        if flip not in (False, True):
            raise InputError(f"flip must be True or False, not {flip!r}")
        self.flip, self.scale, self.ratio = bool(flip), _interval("scale", scale), _interval("ratio", ratio)

    def _crop(self, height: int, width: int, numbers: Sequence[float]) -> Crop:
        """Choose a crop from random numbers. The choice is a stored format: never change it."""
        (smallest, largest), (narrowest, widest) = self.scale, self.ratio
        flip = self.flip and numbers[0] < 0.5
        for at in range(3, self._random_count, 2):
            area = height * width * (smallest + (largest - smallest) * numbers[at])
            ratio = narrowest * (widest / narrowest) ** numbers[at + 1]
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top, left = int(numbers[1] * (height - rows + 1)), int(numbers[2] * (width - columns + 1))
                return Crop(top, left, rows, columns, self.size, flip, False, self.interpolation)
        # The largest part of an allowed shape, from the middle.
        rows = max(1, min(height, round(width / narrowest)))
        columns = max(1, min(width, round(height * widest)))
        top, left = (height - rows) // 2, (width - columns) // 2
        return Crop(top, left, rows, columns, self.size, flip, False, self.interpolation)
