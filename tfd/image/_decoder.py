"""The decoder of images: decodes what each crop needs, and resizes that into the batch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._read.views.decoding import Outputs, Probed
from tfd._util.imports import import_if_installed
from tfd.errors import InputError
from tfd.image import _jpeg
from tfd.image._jpeg import END_OF_IMAGE, START_OF_IMAGE, Encoded, Header, Pixels
from tfd.image._masks import Layout
from tfd.image._ops import Cover, Crop, Decode
from tfd.image._pillow import (
    UPRIGHT,
    Png,
    Turn,
    decode_png,
    identify,
    load_pixels,
    pillow,
    read_png,
    turn_of,
    turned,
)

_LARGE_SIDE = 512
# For each interpolation: cykooz's name for it, and how many pixels it reaches to each side.
_FILTERS = {"bilinear": ("bilinear", 1), "bicubic": ("catmull_rom", 2), "lanczos": ("lanczos3", 3)}


@functools.cache
def cykooz() -> Any:
    return import_if_installed("cykooz_resizer")


class _Cut(NamedTuple):
    """The decoded pixels that a crop reads, and its box in them. With no box, they need no resizing."""

    where: tuple[slice, slice]
    box: Any = None


_Known = dict[Any, tuple[Layout, list[_Cut]]]  # By an image's size, turn and random numbers.


class _Plan(NamedTuple):
    """All that a plain JPEG's header decides. Python is several times slower between two decodings."""

    arguments: tuple[Any, ...]  # Of `decode_jpeg`.
    layout: Layout
    cuts: list[_Cut]


class ImageDecoder:
    """Applies an operation, or each of a list, to an image that it decodes once.

    A header is a JPEG's `_Plan`, a `Png`, an unloaded Pillow image, pixels, or None for a missing image.
    """

    method, noun, ndim, plans = "decode_images", "image", 3, True

    def __init__(self, ops: Decode | Sequence[Decode], with_boxes: bool = True) -> None:
        self.ops, self.is_tuple = ([ops], False) if isinstance(ops, Decode) else (list(ops), True)
        self.op, self.with_boxes = self.ops[0], with_boxes
        # Each operation takes the next of the sample's random numbers. That is a stored format.
        *starts, self.random_count = itertools.accumulate((op._random_count for op in self.ops), initial=0)
        self._draws = list(zip(self.ops, starts, strict=True))
        for name in ("exif_rotate", "allow_truncated", "max_pixels", "missing"):
            if len({getattr(op, name) for op in self.ops}) > 1:
                raise InputError(f"the operations on one image must have the same {name}")

    def probe(self, file: Encoded | Pixels, numbers: Sequence[float]) -> Any:
        if isinstance(file, np.ndarray):
            if file.dtype != np.uint8 or file.ndim != 3 or file.shape[2] not in (1, 3, 4):
                raise ValueError(f"it holds {file.dtype} of shape {file.shape}, not an image file or pixels")
            return np.broadcast_to(file[..., :3], (*file.shape[:2], 3))
        if not len(file) and self.op.missing == "zeros":
            return None
        header = _jpeg.read_header(file) or read_png(file) or identify(self._terminated(file))
        if header.height * header.width > (limit := self.op.max_pixels):
            raise ValueError(f"it declares {header.width}×{header.height} pixels, and max_pixels is {limit}")
        return self._plan(self._terminated(file), header, numbers) if type(header) is Header else header

    def decode(self, files: Iterable[Probed], count: int) -> Outputs:
        outs = [np.empty(count, object) if op.size is None else _rows(count, op.size) for op in self.ops]
        resizers, last_file, last_numbers = [_Resizer() for _ in outs], None, None
        layouts: list[Layout] = []
        known: _Known = {}
        is_first = True
        for row, (file, header, numbers) in enumerate(files):
            if header is None:
                layout = Layout((0, 0), UPRIGHT, [])
            elif numbers is last_numbers and type(file) is bytes and file == last_file:
                for out in outs:  # A window of steps repeats its episode's first or last frame.
                    out[row] = out[row - 1].copy() if out.dtype == object else out[row - 1]
            else:
                pixels, layout, cuts = self._pixels(file, header, numbers, known)
                for at, crop in enumerate(layout.crops):
                    if (op := self.ops[at]).size is None:
                        is_own = at == 0 and pixels.flags.c_contiguous and pixels.flags.writeable
                        whole = pixels if is_own else _core.copy_pixels(pixels, np.empty(pixels.shape, "B"))
                        outs[at][row] = whole
                        continue
                    if isinstance(op, Cover) and crop.size != outs[at].shape[1:3]:
                        if not is_first:
                            kind = "upright_" if op.exif_rotate else ""
                            raise InputError(
                                f"Cover gives the sizes {outs[at].shape[1:3]} and {crop.size} in one batch. "
                                "Pass buckets=cover.bucket(widths, heights) to the Loader, with the columns "
                                f'of header="{kind}width" and header="{kind}height".'
                            )
                        outs[at] = _rows(count, crop.size)
                    resizers[at].write(pixels, crop, cuts[at], outs[at][row])
                is_first = False
            layouts.append(layout)
            last_file, last_numbers = file if type(file) is bytes else None, numbers
        if missing := [row for row, layout in enumerate(layouts) if not layout.crops]:
            for out in outs:
                out[missing] = 0
        boxes: dict[str, list[Any]] = {}
        for at, op in enumerate(self.ops):
            if op.box and self.with_boxes:
                rows = [_box(layout, at, outs[at].shape[1:3]) for layout in layouts]
                boxes.setdefault(op.box, []).append(np.array(rows, np.float32).reshape(count, 7))
        return Outputs(outs, self.is_tuple, boxes, layouts)

    def _terminated(self, file: Encoded) -> bytes:
        """Return the bytes, with the end marker that a truncated JPEG lacks if the operation allows it."""
        data = bytes(file)
        may_be_cut = self.op.allow_truncated and data.startswith(START_OF_IMAGE)
        return data + END_OF_IMAGE if may_be_cut and not data.endswith(END_OF_IMAGE) else data

    def _layout(self, shape: tuple[int, int], turn: Turn, numbers: Sequence[float]) -> Layout:
        return Layout(shape, turn, [op._crop(shape[0], shape[1], numbers[at:]) for op, at in self._draws])

    def _pixels(
        self, file: Any, header: Any, numbers: Sequence[float], known: _Known
    ) -> tuple[Pixels, Layout, list[_Cut]]:
        """Return the pixels, at least down to the crops' end, and the crops, which `known` keeps."""
        if type(header) is _Plan:
            arguments, layout, cuts = header
            if (pixels := _jpeg.decode_jpeg(*arguments)) is not None:
                return pixels if layout.turn is UPRIGHT else turned(pixels, layout.turn), layout, cuts
            header = identify(self._terminated(file))
        elif type(header) is Png:
            header = identify(file) if (plain := decode_png(header)) is None else plain
        pixels, turn = (header, UPRIGHT) if isinstance(header, np.ndarray) else _with_pillow(header, self.op)
        height, width, channels = pixels.shape
        if channels != 3:
            pixels = np.broadcast_to(pixels[..., : 3 if channels > 3 else 1], (height, width, 3))
        if (key := (height, width, turn, *numbers)) not in known:
            layout = self._layout((height, width), turn, numbers)
            known[key] = layout, [_cut(crop, layout.shape, 1) for crop in layout.crops]
        return pixels, *known[key]

    def _plan(self, data: bytes, header: Header, numbers: Sequence[float]) -> _Plan:
        if data.rfind(END_OF_IMAGE, header.scan_offset) < 0:
            raise ValueError("the JPEG file is truncated; allow_truncated=True decodes what there is")
        height, width, shrink = header.height, header.width, 1
        turn = turn_of(identify(data)) if self.op.exif_rotate else UPRIGHT
        layout = self._layout((width, height) if turn[0] else (height, width), turn, numbers)
        if min(height, width) >= _LARGE_SIDE and all(op.scaled_decoding for op in self.ops):
            excess = min(min(crop.height / crop.size[0], crop.width / crop.size[1]) for crop in layout.crops)
            shrink = next((factor for factor in (8, 4, 2) if factor <= excess), 1)
        cuts = [_cut(crop, layout.shape, shrink) for crop in layout.crops]
        rows = max([cut.where[0].stop for cut in cuts]) if turn == UPRIGHT else height
        return _Plan(_jpeg.top_of(data, header, rows, shrink), layout, cuts)


def _rows(count: int, size: tuple[int, int]) -> Pixels:
    return np.empty((count, *size, 3), np.uint8)


def _box(layout: Layout, at: int, size: Sequence[int]) -> Sequence[float]:
    """Return a row of a `box` column. Padding counts as a part of the box that lies outside the image."""
    if not layout.crops:
        return (0,) * 7
    crop = layout.crops[at]
    (rows, columns), (top, left) = size or crop.size, crop.corner(size or crop.size)
    down, across = crop.height / crop.size[0], crop.width / crop.size[1]
    return (
        *layout.shape,
        crop.top - top * down,
        crop.left - left * across,
        rows * down,
        columns * across,
        crop.flip,
    )


def _with_pillow(image: Any, op: Decode) -> tuple[Pixels, Turn]:
    if image.format != "TIFF":
        return turned(_rgb(image), turn := turn_of(image) if op.exif_rotate else UPRIGHT), turn
    swap, down, across = turn = turn_of(image)  # Pillow turns these upright as it loads them.
    if op.exif_rotate:
        return _rgb(image), turn
    return turned(_rgb(image), (True, across, down) if swap else turn), UPRIGHT


def _rgb(image: Any) -> Pixels:
    pixels = load_pixels(image, "RGB")
    return pixels if pixels.dtype == np.uint8 else np.dstack([(pixels >> 8).astype(np.uint8)] * 3)


def _span(start: float, length: float, size: int, reach: int, shrink: int, side: int) -> tuple[Any, ...]:
    """Return the decoded pixels that the filter reads along one axis, and the box's ends in them."""
    margin = max(shrink, length / size) * reach if reach else 0
    first = max(0, math.floor((start - margin) / shrink))
    stop = min(-(-side // shrink), math.ceil((start + length + margin) / shrink))
    start = start / shrink - first
    # Rounding must not push the box past the edge.
    return slice(first, stop), start, min(stop - first, start + length / shrink)


def _cut(crop: Crop, shape: tuple[int, int], shrink: int) -> _Cut:
    top, left, height, width, (rows, columns), _, resized_first, interpolation = crop
    if shrink == 1 and crop[:4] == (0, 0, rows, columns):
        return _Cut((slice(rows), slice(columns)))
    reach = _FILTERS[interpolation][1] if resized_first else 0
    down, y, end_y = _span(top, height, rows, reach, shrink, shape[0])
    across, x, end_x = _span(left, width, columns, reach, shrink, shape[1])
    library = cykooz()
    box = library.CropBox(x, y, end_x - x, end_y - y) if library else (x, y, end_x, end_y)
    return _Cut((down, across), box)


class _Resizer:
    """Resizes one operation's crops of a batch, and keeps the library's buffers from one to the next."""

    def __init__(self) -> None:
        self._size: tuple[int, int] | None = None

    def write(self, pixels: Pixels, crop: Crop, cut: _Cut, out: Pixels) -> None:
        """Resize the crop into `out`, in the middle of black if it is smaller, which no flipped one is."""
        resized = pixels[cut.where] if cut.box is None else self._resize(pixels[cut.where], crop, cut.box)
        if resized.shape == out.shape:
            _core.copy_pixels(resized, out, crop.flip)
        else:
            top, left = crop.corner(out.shape)
            out.fill(0)
            out[top : top + crop.size[0], left : left + crop.size[1]] = resized

    def _resize(self, part: Pixels, crop: Crop, box: Any) -> Pixels:
        rows, columns = size = crop.size
        if (library := cykooz()) is None:
            image, kind = pillow().fromarray(part), getattr(pillow(), crop.interpolation.upper())
            return np.asarray(image.resize((columns, rows), kind, box))
        if size != self._size:
            self._size, self._rgb, self._resizer = size, library.PixelType.U8x3, library.Resizer()
            self._target = library.ImageData(columns, rows, self._rgb)
            kind = getattr(library.FilterType, _FILTERS[crop.interpolation][0])
            self._options = library.ResizeOptions(library.ResizeAlg.convolution(kind))
        source = library.ImageData(part.shape[1], part.shape[0], self._rgb, _core.copy_pixels(part))
        self._options.crop_box = box
        self._resizer.resize(source, self._target, self._options)
        return np.ndarray((rows, columns, 3), np.uint8, self._target.get_buffer())
