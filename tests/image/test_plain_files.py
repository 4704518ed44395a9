"""The headers that the kernel reads, and PNG files that skip Pillow's reader, against that reader."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.support.images import dataset_of, opened, picture
from tfd import _core
from tfd._tfds.pixels import decode_pixels
from tfd.image import CenterCrop, RandomResizedCrop, Resize, _jpeg
from tfd.image._pillow import decode_png, read_png


def chunk(kind, body=b""):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(*streams, before=b"", after=b""):
    start = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">II5B", 4, 3, 8, 2, 0, 0, 0))
    return start + before + b"".join(chunk(b"IDAT", part) for part in streams) + after + chunk(b"IEND")


ROWS = b"".join(bytes([kind, *range(kind, kind + 12)]) for kind in (1, 4, 3))
STREAM = zlib.compress(ROWS)


def plain(data):
    header = read_png(data)
    return header and decode_png(header)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
@pytest.mark.parametrize("height", [7, 4000])
def test_a_plain_png_has_pillows_pixels(mode, height):
    data = picture(height, 9, kind="PNG", mode=mode, dpi=(72, 72))
    expected = np.atleast_3d(Image.open(io.BytesIO(data)))
    assert np.array_equal(plain(data), expected)
    assert np.array_equal(plain(memoryview(data)), expected)
    pixels = decode_pixels(data, "uint8", None)
    assert np.array_equal(pixels, expected) and pixels.flags.writeable


@pytest.mark.parametrize("colour_type, channels", [(0, 1), (4, 2), (2, 3), (6, 4)])
@pytest.mark.parametrize("first", range(5))
def test_every_filter_gives_pillows_pixels(colour_type, channels, first):
    rng = np.random.default_rng(first)
    for width, values in [(1, range(256)), (90, range(256)), (90, [0, 0, 1, 2, 255])]:  # The last has ties.
        rows = rng.choice(values, (60, 1 + width * channels)).astype(np.uint8)
        rows[:, 0] = [first, *rng.integers(5, size=59)]
        start = chunk(b"IHDR", struct.pack(">II5B", width, 60, 8, colour_type, 0, 0, 0))
        data = png()[:8] + start + png(zlib.compress(rows))[33:]
        assert np.array_equal(plain(data), np.atleast_3d(Image.open(io.BytesIO(data))))
    assert plain(png(zlib.compress(b"\5" + ROWS[1:]))) is None


def test_a_damaged_png_is_left_to_pillow_unless_that_gives_the_same_pixels():
    whole = png(STREAM[:9], STREAM[9:], before=chunk(b"gAMA", bytes(4)))
    files = [whole[:end] for end in range(len(whole) + 1)]
    files += [
        whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :] for at in range(len(whole)) for bit in (1, 64)
    ]
    files += [png(zlib.compress((ROWS * 2)[:end])) for end in range(2 * len(ROWS))]
    files += [png(STREAM[:end]) for end in range(len(STREAM))]
    files += [png(STREAM[:at], STREAM[at:], b"more") for at in range(len(STREAM))]
    decoded = [(data, pixels) for data in files if (pixels := plain(data)) is not None]
    assert 10 < len(decoded) < len(files) / 2
    for data, pixels in decoded:
        assert np.array_equal(pixels, opened(data))


def test_an_unusual_png_is_left_to_pillow(monkeypatch):
    for extra in (chunk(b"tRNS", bytes(6)), chunk(b"eXIf", b"MM"), chunk(b"acTL", bytes(8)), chunk(b"gAMA")):
        assert read_png(png(STREAM, before=extra)) is read_png(png(STREAM, after=extra)) is None
    assert read_png(picture(kind="PNG", mode="P")) is None
    assert read_png(png(STREAM)) == (3, 4, 2, STREAM)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 11)
    assert read_png(png(STREAM)) is None


def test_a_jpeg_header_is_read_only_if_it_is_whole():
    data = picture(5, 300)
    header = _jpeg.read_header(data)
    assert header[:3] == (5, 300, 3) and header.single_scan
    assert not any(_jpeg.read_header(data[:end]) for end in range(header.scan_offset + 10))


def test_copying_any_view():
    pixels = np.random.default_rng(0).integers(256, size=(150, 160, 4), dtype=np.uint8)
    rgb = pixels[..., :3].copy()
    gray = np.broadcast_to(pixels[..., :1], rgb.shape)
    for view in (rgb, rgb[3:, 5:-2], rgb[::-1, ::-1], rgb.swapaxes(0, 1), pixels[..., :3], rgb[:2], gray):
        assert _core.copy_pixels(view) == view.tobytes()
        assert _core.copy_pixels(view, mirrored=True) == view[:, ::-1].tobytes()


@pytest.mark.filterwarnings("ignore:decode_images is using only Pillow")
@pytest.mark.parametrize(
    "op", [Resize((8, 8)), CenterCrop(8), RandomResizedCrop(8, flip=True, scale=(0.7, 1))], ids=repr
)
def test_an_image_does_not_depend_on_the_rest_of_its_batch(tmp_path, op):
    sizes = [(8, 8), (30, 40), (5, 20), (8, 9), (9, 8), (20, 6)] * 3
    files = [picture(*size, seed, kind="PNG") for seed, size in enumerate(sizes)]
    ds = dataset_of(tmp_path / "a.tfrecord", files).decode_images({"image": op})
    assert np.array_equal(ds.get_batch(range(len(ds)))["image"], [ds[at]["image"] for at in range(len(ds))])
