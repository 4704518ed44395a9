"""One image at a time, against Pillow."""

import contextlib
import io
import itertools
import struct
import time

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

import tfd
from tests.support.images import crop_of, cropped, dataset_of, distance, gray, opened, picture, uninstalled
from tfd import _core
from tfd.image import CenterCrop, Decode, RandomResizedCrop, Resize, _jpeg

pytestmark = pytest.mark.filterwarnings("ignore:decode_images is using only Pillow")

KINDS = [
    *[{"subsampling": s, "progressive": p} for s in (0, 1, 2) for p in (False, True)],
    {"restart_marker_rows": 1},
    {"mode": "L"},
    {"mode": "CMYK"},
    *[{"kind": "PNG", "mode": mode} for mode in ("1", "L", "P", "RGB", "RGBA")],
    {"kind": "WEBP"},
    {"kind": "GIF"},
]


@pytest.fixture(scope="module")
def one_record(tmp_path_factory):
    return dataset_of(tmp_path_factory.mktemp("pixels") / "a.tfrecord", [b""])


@pytest.fixture(params=["fast", "only Pillow"], scope="module")
def libraries(request, one_record):
    if request.param == "fast":
        pytest.importorskip("simplejpeg")
        pytest.importorskip("cykooz_resizer")
        yield request.param
    else:
        with uninstalled("simplejpeg", "cykooz_resizer"):
            with pytest.warns(tfd.DataWarning, match="only Pillow"):
                one_record.decode_images({"image": Decode()})
            yield request.param


@pytest.fixture
def apply(libraries, one_record, monkeypatch):
    """Decode one file. New arrays start dirty, so that a pixel which is not written shows."""
    empty = np.empty

    def dirty(*arguments, **options):
        array = empty(*arguments, **options)
        if array.dtype == np.uint8:
            array.fill(77)
        return array

    monkeypatch.setattr(np, "empty", dirty)
    return lambda op, data, seed=0: one_record.map(lambda _: {"image": data}).decode_images(
        {"image": op}, seed
    )[0]["image"]


def cropped_by_pillow(op, image, seed=0):
    return cropped(image, *crop_of(op, image.height, image.width, seed)[:6])


def centred_by_pillow(image, size, resize):
    if resize:
        image = image.resize([int(resize * side / min(image.size)) for side in image.size], Image.BILINEAR)
    top, left = (
        round((have - want) / 2) if have >= want else -((want - have) // 2)
        for have, want in zip(image.size[::-1], size, strict=True)
    )
    return image.crop((left, top, left + size[1], top + size[0]))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_operation_is_within_two_levels_of_pillow(apply, kind):
    rng = np.random.default_rng(KINDS.index(kind))
    for seed in range(25):
        height, width, rows, columns, resize = (int(2 ** rng.uniform(0, 7)) for _ in range(5))
        data, size = picture(height, width, seed, **kind), (rows, columns)
        image, random = opened(data), RandomResizedCrop(size, flip=True)
        decoded = apply(Decode(), data)
        assert distance(decoded, image) == 0 and decoded.flags.writeable and decoded.flags.c_contiguous
        assert distance(apply(Resize(size), data), image.resize(size[::-1], Image.BILINEAR)) <= 2
        assert distance(apply(random, data, seed), cropped_by_pillow(random, image, seed)) <= 2
        assert distance(apply(CenterCrop(size), data), centred_by_pillow(image, size, None)) == 0
        assert distance(apply(CenterCrop(size, resize), data), centred_by_pillow(image, size, resize)) <= 2


@pytest.mark.parametrize("shrink", [1, 2, 4, 8])
@pytest.mark.parametrize("kind", [{"subsampling": 0}, {"restart_marker_rows": 1}, {"mode": "L"}, {}], ids=str)
def test_stopping_early_changes_no_pixel(libraries, kind, shrink):
    if libraries != "fast":
        pytest.skip("Pillow decodes whole images")
    data = picture(150, 515, **kind)
    header = _jpeg.read_header(data)
    whole = _jpeg.decode_jpeg(*_jpeg.top_of(data, header, 150, shrink))
    assert whole.shape == (-(-150 // shrink), -(-515 // shrink), 3)
    for rows in range(1, 100 // shrink, 3):
        top = _jpeg.decode_jpeg(*_jpeg.top_of(data, header, rows, shrink))
        assert len(top) < len(whole) and np.array_equal(top[:rows], whole[:rows])


@pytest.mark.parametrize("progressive", [False, True])
def test_large_photographs_are_decoded_smaller(apply, libraries, progressive, monkeypatch):
    data = picture(601, 803, grain=40, progressive=progressive, quality=95)
    image, decoded = opened(data), []
    if libraries == "fast":
        codec = pytest.importorskip("simplejpeg")
        decode = codec.decode_jpeg
        monkeypatch.setattr(
            codec, "decode_jpeg", lambda *a, **k: decoded.append(decode(*a, **k)) or decoded[-1]
        )
    shrinks = set()
    for seed, side in enumerate([40, 60, 140, 100, 250, 500]):
        op, exact = (RandomResizedCrop(side, flip=True, scaled_decoding=scaled) for scaled in (True, False))
        expected = np.asarray(cropped_by_pillow(op, image, seed), int)
        assert np.abs(apply(op, data, seed) - expected).mean() < 3
        shrinks.update(round(803 / pixels.shape[1]) for pixels in decoded[-1:])
        assert distance(apply(exact, data, seed), expected) <= 2
        expected = np.asarray(centred_by_pillow(image, op.size, side + 9), int)
        assert np.abs(apply(CenterCrop(side, side + 9), data) - expected).mean() < 3
    assert shrinks == ({1, 2, 4, 8} if libraries == "fast" else set())


@pytest.mark.parametrize(
    "kind", [{}, {"mode": "CMYK"}, {"kind": "PNG"}, {"kind": "WEBP"}, {"kind": "TIFF"}], ids=str
)
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation(apply, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    if kind.get("kind") == "TIFF" and orientation in (0, 9):
        pytest.skip("not a valid TIFF file")
    data = picture(exif=exif, **kind)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    assert distance(apply(Decode(), data), opened(picture(**kind))) == 0
    assert distance(apply(Decode(exif_rotate=True), data), upright) == 0
    op = RandomResizedCrop((9, 12), exif_rotate=True)
    assert distance(apply(op, data), cropped_by_pillow(op, upright)) <= 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_damaged_exif_is_ignored(apply, kind):
    for exif in (b"Exif\0\0nonsense", b"Exif\0\0MM\0*", b"Exif\0\0MM\0*\0\0\0\x08\0\x09"):
        data = picture(kind=kind, exif=exif)
        assert distance(apply(Decode(exif_rotate=True), data), opened(data)) == 0


def test_unreadable_exif_text_is_ignored_but_a_cut_file_is_not(apply):
    text = PngImagePlugin.PngInfo()
    text.add_text("Raw profile type exif", "\nexif\n4\nnot hex")
    data = picture(kind="PNG", pnginfo=text)
    assert distance(apply(Decode(exif_rotate=True), data), opened(data)) == 0
    with pytest.raises(tfd.SchemaError, match="truncated"):
        apply(Decode(exif_rotate=True), data[:-500])


@pytest.mark.parametrize("kind", [{}, {"progressive": True}, {"mode": "CMYK"}], ids=str)
def test_truncated_files_fail_wherever_the_crop_is_unless_allowed(apply, kind, monkeypatch):
    whole = picture(80, 80, **kind)
    data = whole[: len(whole) * 3 // 4]
    for seed in range(20):
        with pytest.raises(tfd.SchemaError, match="truncated"):
            apply(RandomResizedCrop(8, scale=(0.02, 0.1)), data, seed)
    op = RandomResizedCrop(8, allow_truncated=True)
    found = apply(Decode(allow_truncated=True), data), [apply(op, data, seed) for seed in range(20)]
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert distance(found[0], opened(data)) == 0
    assert distance(found[1], [np.asarray(cropped_by_pillow(op, opened(data), n)) for n in range(20)]) <= 2


def test_bytes_after_the_end_are_ignored(apply):
    assert distance(apply(Decode(), picture() + b"trailer"), opened(picture())) == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("progressive", [False, True])
def test_a_damaged_jpeg_fails_or_has_pillows_pixels(apply, progressive):
    whole, rng, compared = picture(64, 48, progressive=progressive), np.random.default_rng(0), 0
    op = RandomResizedCrop(8, scale=(0.05, 0.3), max_pixels=10**5)
    for seed, at in enumerate(rng.integers(900, size=500)):
        data, found, expected = whole[:at] + rng.bytes(1) + whole[at + 1 :], None, None
        with contextlib.suppress(ValueError, OSError, Image.DecompressionBombError):
            found = apply(op, data, seed)
            expected = cropped_by_pillow(op, opened(data), seed)
        if expected is not None:
            compared += 1
            assert distance(found, expected) <= 2, at
        elif found is not None:  # The damage is below the crop, or in what decoding does not need.
            assert distance(found, apply(op, data, seed)) == 0, at
    assert compared > 200


@pytest.mark.filterwarnings("ignore")
def test_a_huge_declared_size_is_refused_quickly(apply):
    jpeg, gif = bytearray(picture()), bytearray(picture(kind="GIF"))
    at = jpeg.index(b"\xff\xc0") + 5
    jpeg[at : at + 4], gif[6:10] = b"\xfd\xe8" * 2, b"\x2e\x2e" * 2
    began = time.process_time()
    for data in (jpeg, gif):
        with pytest.raises(tfd.SchemaError, match="max_pixels is 100000000"):
            apply(Resize((8, 8)), data)
    assert time.process_time() - began < 0.5
    with pytest.raises(tfd.SchemaError, match="40×30 pixels"):
        apply(Decode(max_pixels=1199), picture())


def tiff(bits, data, photometric=1):
    """A gray image of two pixels."""
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 98, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data


DEEP = {
    **{kind: gray([0x1234, 0xFEDC], np.uint16, kind) for kind in ("PNG", "TIFF", "JPEG2000")},
    "big-endian TIFF": gray([0x1234, 0xFEDC], ">u2", "TIFF"),
    "12-bit TIFF": tiff(12, b"\x12\x3f\xed"),
    "inverted TIFF": tiff(16, b"\xcb\xed\x23\x01", photometric=0),
    "PGM": b"P5 2 1 65535 \x12\x34\xfe\xdc",
    "10-bit PGM": b"P2 2 1 1023 73 1018 ",
}


@pytest.mark.parametrize("kind", DEEP)
def test_deep_gray_keeps_its_high_byte(apply, kind):
    assert apply(Decode(), DEEP[kind]).tolist() == [[[0x12] * 3, [0xFE] * 3]]


@pytest.mark.parametrize(("dtype", "kind"), [(np.int32, "TIFF"), (np.float32, "TIFF"), (np.float32, "PPM")])
def test_values_without_a_known_range_are_refused(apply, dtype, kind):
    with pytest.raises(tfd.SchemaError, match="no known range"):
        apply(Decode(), gray([0, 1], dtype, kind))


def test_mirroring_fills_exactly_its_buffer():
    for rows, width in itertools.product((1, 3), range(1, 6)):
        pixels = np.arange(rows * width * 3, dtype=np.uint8).reshape(rows, width, 3)
        out = np.zeros(pixels.size + 3, np.uint8)
        _core.copy_pixels(pixels, out[:-3], True)
        assert out.tolist() == [*pixels[:, ::-1].reshape(-1), 0, 0, 0]
        for target in (out, out[:-4]):
            with pytest.raises(ValueError, match="whole rows"):
                _core.copy_pixels(pixels, target, True)
        for wrong in (pixels[0], pixels[..., :2], pixels.astype(np.uint16)):
            with pytest.raises(ValueError, match="not RGB"):
                _core.copy_pixels(wrong)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Resize(224),
        lambda: Resize((1, 2, 3)),
        lambda: CenterCrop(0),
        lambda: CenterCrop(8, resize=2.5),
        lambda: RandomResizedCrop(8, scale=(1, 0.5)),
        lambda: RandomResizedCrop(8, ratio=1),
        lambda: RandomResizedCrop(8, flip=0.3),
        lambda: Decode(max_pixels=0),
    ],
)
def test_invalid_arguments(make):
    with pytest.raises(tfd.InputError):
        make()
