"""Decoders: extensions, handlers, images and `.ten`."""

import gzip
import io
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import tfd
from tests.support.images import gray
from tfd import wds
from tfd.image import _pillow as images
from tfd.wds import tenbin as ten


def picture(kind="JPEG", mode="RGB", size=(33, 21), seed=0, **options):
    noise = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 4), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).convert(mode).save(file, kind, **options)
    return file.getvalue()


def by_pillow(data, mode):
    image = Image.open(io.BytesIO(data))
    return np.asarray(image.convert(mode) if mode else image)


def decoded(field, data, *handlers, **options):
    return wds.Decoder(*handlers, **options)({"__key__": "k", "__url__": "s.tar", field: data})[field]


@pytest.mark.parametrize(
    "field, data, value",
    [
        ("txt", "é".encode(), "é"),
        ("a.transcript", b"", ""),
        ("cls", b" 0\n", 0),
        ("json", b'{"a": [1]}', {"a": [1]}),
        ("json", b"null", b"null"),
        ("mp", b"\x92\x01\xa1a", [1, "a"]),
        ("cbor", b"\x82\x01\x61a", [1, "a"]),
        ("json.gz", gzip.compress(b"[1,", mtime=0) + gzip.compress(b"2]", mtime=0), [1, 2]),
        ("bin.gz", gzip.compress(b"x", mtime=0), b"x"),
        ("jpg", b"stays", b"stays"),
        ("__note__", b"text", "text"),
    ],
)
@pytest.mark.parametrize("wrap", [bytes, memoryview])
def test_standard_extensions(field, data, value, wrap):
    found = decoded(field, wrap(data))
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("field", ["pkl", "pickle", "pyd", "pth"])
def test_pickles_stay_bytes(field):
    assert decoded(field, pickle.dumps([1])) == pickle.dumps([1])


def test_pickles_on_request(monkeypatch):
    assert decoded("pkl.gz", gzip.compress(pickle.dumps([1])), allow_pickle=True) == [1]
    file = io.BytesIO()
    np.save(file, np.array([{}]))
    with pytest.raises(wds.DecodingError, match="allow_pickle"):
        decoded("npy", file.getvalue())
    monkeypatch.setenv("WDS_SECURE", "1")
    with pytest.raises(wds.DecodingError, match="WDS_SECURE"):
        decoded("pkl", pickle.dumps([1]), allow_pickle=True)


@pytest.mark.parametrize("field", ["pkl", "pth"])
@pytest.mark.parametrize("value", ["2", "true"])
def test_whatever_forbids_commands_forbids_pickles(monkeypatch, value, field):
    monkeypatch.setenv("WDS_SECURE", value)
    with pytest.raises(tfd.InputError, match="WDS_SECURE"):
        wds.gopen("pipe:true")
    with pytest.raises(wds.DecodingError, match="WDS_SECURE"):
        decoded(field, pickle.dumps([1]), allow_pickle=True)


def test_inflation_is_bounded():
    assert decoded("gz", gzip.compress(bytes(100)), max_inflated_bytes=100) == bytes(100)
    bombs = {"gz": gzip.compress(bytes(101)), "npz": wds.writer.numpy_npz_dumps({"a": np.zeros(99)})}
    for field, data in bombs.items():
        with pytest.raises(wds.DecodingError, match="max_inflated_bytes"):
            decoded(field, data, max_inflated_bytes=100)


@pytest.mark.parametrize("field", ["cls", "json", "txt", "npy", "npz", "ten", "mp", "txt.gz", "png"])
def test_a_failure_names_shard_key_and_field(field):
    with pytest.raises(wds.DecodingError, match=f"s.tar: .* field '{field}' of the sample 'k': .") as caught:
        decoded(field, memoryview(b"\xc1 nonsense"), "rgb8")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.url, copy.key, copy.k) == (str(caught.value), "s.tar", "k", field)


def test_handlers_and_options():
    sample = {"seg.png": b"abc", "xseg.png": b"abc", "cls": b"1", "id": b"2", "n": 5}
    decoder = wds.Decoder([wds.handle_extension("seg.png id", len)], partial=True)
    assert pickle.loads(pickle.dumps(decoder))(sample) == {**sample, "seg.png": 3, "cls": 1, "id": 1}
    assert wds.Decoder(only="cls txt")(sample) == {**sample, "cls": 1}
    assert decoded("cls", b"1", post=[]) == b"1"
    assert decoded("x", b"1", lambda key, data: wds.Continue(".cls", data + b"2")) == 12
    with pytest.raises(wds.DecodingError, match="partial=True"):
        wds.Decoder()(sample)
    with pytest.raises(tfd.InputError, match="not an imagespec"):
        wds.Decoder("RGB")
    with pytest.raises(tfd.InputError, match="before to_tuple"):
        wds.Decoder()((b"",))


@pytest.mark.parametrize("copy", [True, False])
def test_decoding_an_indexed_dataset(tmp_path, copy):
    with wds.TarWriter(tmp_path / "a.tar") as writer:
        for i in range(4):
            writer.write({"__key__": f"{i}", "jpg": picture(seed=i), "cls": i})
    dataset = pickle.loads(pickle.dumps(tfd.Dataset(tmp_path / "a.tar", copy=copy).map(wds.Decoder("rgb8"))))
    batch = dataset.get_batch([3, 1])
    assert batch["cls"].tolist() == [3, 1]
    assert np.array_equal(batch["jpg"], [by_pillow(picture(seed=i), "RGB") for i in (3, 1)])


@pytest.mark.parametrize(
    "kind, mode, options",
    [
        *[("JPEG", "RGB", {"subsampling": s, "progressive": p}) for s in (0, 1, 2) for p in (False, True)],
        ("JPEG", "RGB", {"comment": b"\xff\xc0\0\x11\x08\0\1\0\1\3", "keep_rgb": True}),
        *[("JPEG", mode, {}) for mode in ("L", "CMYK")],
        *[("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")],
        *[(kind, "RGB", {}) for kind in ("GIF", "BMP", "TIFF", "PPM")],
    ],
)
@pytest.mark.filterwarnings("ignore:Palette images")
def test_pixels_equal_pillows(kind, mode, options):
    for size in [(1, 1), (1, 9), (33, 21), (33, 21), (130, 70)]:
        data = picture(kind, mode, size, **options)
        for target in ("L", "RGB", "RGBA", None):
            pixels = images.decode_image(memoryview(data), target)
            np.testing.assert_array_equal(pixels, by_pillow(data, target), strict=True)
            assert pixels.flags.writeable and pixels.flags.c_contiguous


def test_plain_jpegs_take_the_shortcut_from_many_threads(monkeypatch):
    pytest.importorskip("simplejpeg")
    monkeypatch.setattr(images, "open_image", None)
    files = [picture(size=(128, 96), seed=seed) for seed in range(16)] * 4
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(images.decode_image, files))
    assert np.array_equal(found, [by_pillow(data, "RGB") for data in files])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("progressive", [False, True])
def test_damaged_jpegs_fare_as_with_pillow(progressive, monkeypatch):
    def outcome(decode, data):
        try:
            return decode(data, "RGB").tobytes()
        except Exception:
            return None

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    whole, rng = picture(progressive=progressive), np.random.default_rng(1)
    for at in rng.integers(len(whole), size=400):
        for data in (whole[:at], whole[:at] + rng.bytes(1) + whole[at + 1 :]):
            assert outcome(images.decode_image, data) == outcome(by_pillow, data), at
    with pytest.raises(Image.DecompressionBombError):
        images.decode_image(picture(size=(200, 200)))


def test_ten_round_trip():
    arrays = [np.arange(6, dtype=t).reshape(2, 3).T for t in ("f2", ">f8", "i1", "u4")]
    arrays += [np.array(7), np.zeros((0, 2))]
    found, infos = ten.decode_buffer(ten.encode_buffer(arrays, list("abcdef")), infos=True)
    assert infos == list("abcdef")
    for theirs, ours in zip(arrays, found, strict=True):
        assert np.array_equal(theirs, ours) and ours.dtype.name == theirs.dtype.name and ours.flags.writeable
    with pytest.raises(ValueError, match="use npy"):
        ten.encode_buffer([np.array([True])])


def test_ten_checks_every_length():
    whole = ten.encode_buffer([np.arange(64, dtype=np.uint8)])
    damaged = [whole[:cut] for cut in range(1, len(whole))]
    for at in (0, 8, 16, 32, 40, 80, 88):  # magic, length, type, rank, dimension, magic, length
        damaged += [whole[:at] + struct.pack("q", n) + whole[at + 8 :] for n in (-1, 0, 10, 2**62)]
    for data in damaged:
        with pytest.raises(ValueError, match="damaged .ten data at byte"):
            ten.decode_buffer(data)


@pytest.mark.parametrize(
    "view",
    [
        lambda ds: ds.map(wds.Decoder()),
        lambda ds: ds[::-1].map(dict).map(wds.Decoder()),
        lambda ds: tfd.concat([ds[:1], ds.select([2, 1])]).map(wds.Decoder()),
        lambda ds: tfd.mix([ds]).random_map(lambda sample, rng: wds.Decoder()(sample)),
    ],
)
def test_a_failure_on_a_dataset_names_the_shard_key_and_field(tmp_path, view):
    for name, value in {"a": b"1", "b": b"two", "c": b"3"}.items():
        with wds.TarWriter(tmp_path / f"{name}.tar") as writer:
            writer.write({"__key__": f"k{name}", "cls": value})
    ds, path = view(tfd.Dataset(tmp_path)), str(tmp_path / "b.tar")
    for read in (lambda: ds.get_batch(range(3)), lambda: [ds[i] for i in range(3)], lambda: list(ds)):
        with pytest.raises(wds.DecodingError) as caught:
            read()
        for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
            assert (error.url, error.key, error.k) == (path, "kb", "cls")
            assert str(error).startswith(f"{path}: cannot decode the field 'cls' of the sample 'kb'")


def test_a_failure_on_a_join_names_both_shards(tmp_path):
    for name in ("txt", "cls"):
        with wds.TarWriter(tmp_path / f"{name}.tar") as writer:
            writer.write({"__key__": "k", name: b"two"})
    joined = tfd.join(tfd.Dataset(tmp_path / "txt.tar"), tfd.Dataset(tmp_path / "cls.tar"))
    with pytest.raises(wds.DecodingError, match=r"txt\.tar joined with .*cls\.tar: cannot decode"):
        joined.map(wds.Decoder())[0]


@pytest.mark.parametrize("imagespec", ["l8", "rgb", "pil"])
def test_deep_images_are_not_clipped(imagespec):
    decode = wds.Decoder(imagespec)
    for row, dtype, kind in [([3, 4000], np.uint16, "png"), ([0.25, 0.5], np.float32, "tiff")]:
        with pytest.raises(wds.DecodingError, match="do not fit in 8 bits.*handle_extension"):
            decode({kind: gray(row, dtype, kind)})
    assert wds.Decoder("l8")({"png": gray([3, 200], np.uint16, "PNG")})["png"].tolist() == [[3, 200]]
