"""The decoder of images: decodes what each crop needs, and resizes that into the batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfd import _core
from tfd._read.views.decoding import Decoder, Probed
from tfd._util.imports import import_if_installed, install_command
from tfd._util.messages import warn
from tfd.errors import InputError
from tfd.image import _jpeg
from tfd.image._jpeg import END_OF_IMAGE, START_OF_IMAGE, Encoded, Header, Pixels
from tfd.image._ops import Crop, Decode
from tfd.image._pillow import Png, decode_png, identify, load_pixels, pillow, read_png

_LARGE_SIDE = 512
_ORIENTATION_TAG = 0x0112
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
def _cykooz() -> Any:
    return import_if_installed("cykooz_resizer")


def image_decoders(ops: Mapping[str, Decode]) -> dict[str, Decoder]:
    """Check the operations and the libraries, and return a decoder for each field."""
    pairs = ops.items() if isinstance(ops, Mapping) else ()
    if not pairs or not all(isinstance(name, str) and isinstance(op, Decode) for name, op in pairs):
        raise InputError(f'decode_images takes a dict such as {{"jpg": tfd.image.Decode()}}, not {ops!r}')
    pillow()  # It can do the work of the other two, which lack wheels for some Pythons.
    if _jpeg.simplejpeg() is None or _cykooz() is None:
        warn(
            "decode_images is using only Pillow, which is slower. "
            f"Install the rest with: {install_command('simplejpeg cykooz.resizer')}"
        )
    return {name: ImageDecoder(op) for name, op in pairs}


class ImageDecoder:
    """Applies an operation. A header is a JPEG's `Header`, a `Png`, an unloaded Pillow image, or pixels."""

    method, noun, ndim = "decode_images", "image", 3

    def __init__(self, op: Decode) -> None:
        self.op, self.random_count = op, op._random_count

    def probe(self, file: Encoded | Pixels) -> Any:
        if isinstance(file, np.ndarray):
            if file.dtype != np.uint8 or file.ndim != 3 or file.shape[2] not in (1, 3, 4):
                raise ValueError(f"it holds {file.dtype} of shape {file.shape}, not an image file or pixels")
            return np.broadcast_to(file[..., :3], (*file.shape[:2], 3))
        header = _jpeg.read_header(file) or read_png(file) or identify(self._terminated(file))
        if header.height * header.width > (limit := self.op.max_pixels):
            raise ValueError(f"it declares {header.width}×{header.height} pixels, and max_pixels is {limit}")
        return header

    def decode(self, files: Iterable[Probed], count: int) -> NDArray[Any]:
        size, last_file, last_numbers = self.op.size, None, None
        out = np.empty(count, object) if size is None else np.empty((count, *size, 3), np.uint8)
        resizer = _Resizer()
        for row, (file, header, numbers) in enumerate(files):
            if size is None:
                out[row] = np.require(self._pixels(file, header, numbers)[0], requirements=["C", "W"])
            elif numbers is last_numbers and type(file) is type(last_file) is bytes and file == last_file:
                out[row] = out[row - 1]  # A window of steps repeats its episode's first or last frame.
            else:
                _write(resizer, *self._pixels(file, header, numbers), out[row])
            last_file, last_numbers = file, numbers
        return out

    def _terminated(self, file: Encoded) -> bytes:
        """Return the bytes, with the end marker that a truncated JPEG lacks if the operation allows it."""
        data = bytes(file)
        may_be_cut = self.op.allow_truncated and data.startswith(START_OF_IMAGE)
        return data + END_OF_IMAGE if may_be_cut and not data.endswith(END_OF_IMAGE) else data

    def _pixels(self, file: Any, header: Any, numbers: Sequence[float]) -> tuple[Pixels, Crop, int]:
        """Return the pixels, at least down to the crop's end; the crop; and by how much they shrank."""
        if isinstance(header, Header):
            data = self._terminated(file)
            if decoded := _decode_plain_jpeg(data, header, self.op, numbers):
                return decoded
            header = identify(data)
        elif isinstance(header, Png):
            plain = decode_png(header, "RGB")
            header = identify(file) if plain is None else plain
        pixels = header if isinstance(header, np.ndarray) else _decode_with_pillow(header, self.op)
        return pixels, self.op._crop(pixels.shape[0], pixels.shape[1], numbers), 1


def _decode_plain_jpeg(
    data: bytes, header: Header, op: Decode, numbers: Sequence[float]
) -> tuple[Pixels, Crop, int] | None:
    if data.rfind(END_OF_IMAGE, header.scan_offset) < 0:
        raise ValueError("the JPEG file is truncated; allow_truncated=True decodes what there is")
    height, width, shrink = header.height, header.width, 1
    turn = _turn_of(identify(data)) if op.exif_rotate else _UPRIGHT
    crop = op._crop(width, height, numbers) if turn[0] else op._crop(height, width, numbers)
    if op.scaled_decoding and min(height, width) >= _LARGE_SIDE:
        excess = min(crop.height / crop.size[0], crop.width / crop.size[1])
        shrink = next((factor for factor in (8, 4, 2) if factor <= excess), 1)
    rows = _span(crop.top, crop.height, crop.size[0], crop.resized_first, shrink)[1]
    pixels = _jpeg.decode_top(data, header, rows if turn == _UPRIGHT else height, shrink)
    return None if pixels is None else (pixels if turn is _UPRIGHT else _turned(pixels, turn), crop, shrink)


def _decode_with_pillow(image: Any, op: Decode) -> Pixels:
    if image.format == "TIFF":  # Pillow turns these upright as it loads them, so that may have to be undone.
        swap, down, across = _UPRIGHT if op.exif_rotate else _turn_of(image)
        return _turned(_rgb(image), (True, across, down) if swap else (False, down, across))
    return _turned(_rgb(image), _turn_of(image) if op.exif_rotate else _UPRIGHT)


def _turn_of(image: Any) -> tuple[bool, int, int]:
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION_TAG), _UPRIGHT)
    except Exception:  # The EXIF block is damaged, which says nothing of the picture.
        return _UPRIGHT


def _turned(pixels: Pixels, turn: tuple[bool, int, int]) -> Pixels:
    swap, down, across = turn
    return (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]


def _rgb(image: Any) -> Pixels:
    pixels = load_pixels(image, "RGB")
    return pixels if pixels.dtype == np.uint8 else np.dstack([(pixels >> 8).astype(np.uint8)] * 3)


def _write(resizer: _Resizer, pixels: Pixels, crop: Crop, shrink: int, out: Pixels) -> None:
    """Resize the crop into `out`, in the middle of black if it is smaller, which no flipped one is."""
    resized = resizer.resize(pixels, crop, shrink)
    if resized.shape == out.shape:
        _core.copy_pixels(resized, out, crop.flip)
    else:
        top, left = (out.shape[0] - crop.size[0]) // 2, (out.shape[1] - crop.size[1]) // 2
        out.fill(0)
        out[top : top + crop.size[0], left : left + crop.size[1]] = resized


def _span(start: float, length: float, size: int, with_margin: bool, shrink: int) -> tuple[int, int]:
    """Return the range of decoded pixels that the filter reads, along one axis."""
    margin = max(shrink, length / size) if with_margin else 0
    return max(0, math.floor((start - margin) / shrink)), math.ceil((start + length + margin) / shrink)


class _Resizer:
    """Resizes the crops of one batch, and keeps the library's buffers from one to the next."""

    def __init__(self) -> None:
        self._size: tuple[int, int] | None = None

    def resize(self, pixels: Pixels, crop: Crop, shrink: int) -> Pixels:
        rows, columns = size = crop.size
        if shrink == 1 and crop[:4] == (0, 0, rows, columns):
            return pixels[:rows, :columns]
        top, bottom = _span(crop.top, crop.height, rows, crop.resized_first, shrink)
        left, right = _span(crop.left, crop.width, columns, crop.resized_first, shrink)
        part = pixels[top:bottom, left:right]
        height, width = part.shape[:2]
        x, y = crop.left / shrink - left, crop.top / shrink - top
        # Rounding must not push the box past the edge.
        end_x, end_y = min(width, x + crop.width / shrink), min(height, y + crop.height / shrink)
        if (library := _cykooz()) is None:
            image = pillow().fromarray(part)
            return np.asarray(image.resize((columns, rows), pillow().BILINEAR, (x, y, end_x, end_y)))
        if size != self._size:
            self._size, self._rgb, self._resizer = size, library.PixelType.U8x3, library.Resizer()
            self._target = library.ImageData(columns, rows, self._rgb)
            self._options = library.ResizeOptions(library.ResizeAlg.convolution(library.FilterType.bilinear))
        source = library.ImageData(width, height, self._rgb, _core.copy_pixels(part))
        self._options.crop_box = library.CropBox(x, y, end_x - x, end_y - y)
        self._resizer.resize(source, self._target, self._options)
        return np.ndarray((rows, columns, 3), np.uint8, self._target.get_buffer())
