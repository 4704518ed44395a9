"""What only `decode_images` does. `tests/read/test_decoders.py` has what every decoder must do."""

import numpy as np
import pytest

import tfd
from tests.support import run_python
from tests.support.decoding import column, same
from tests.support.images import dataset_of, distance, gray, opened, picture, uninstalled
from tests.support.tfds_metadata import group, node, prepare, sequence, tensor
from tfd.image import CenterCrop, Decode, RandomResizedCrop, Resize

pytestmark = pytest.mark.filterwarnings("ignore:decode_images is using only Pillow")

FILES = [picture(seed=seed) for seed in range(6)]
PIXELS = np.stack([opened(file) for file in FILES])
WHOLE, RANDOM = CenterCrop((30, 40)), RandomResizedCrop((8, 12), flip=True)
SPEC = {"image": tfd.FixedLenFeature([], "string"), "label": tfd.FixedLenFeature([], "int64")}
IMAGE = node("image_feature.Image", "image", dtype="uint8", shape={"dimensions": ["30", "40", "3"]})
# The files do not have this shape, so TFDSDataset fails if it decodes them itself.
MISDECLARED = node("image_feature.Image", "image", dtype="uint8", shape={"dimensions": ["1", "1", "3"]})


@pytest.fixture
def ds(tmp_path):
    return dataset_of(tmp_path / "a.tfrecord", FILES, SPEC)


@pytest.fixture
def robot(tmp_path):
    features = group(steps=sequence(group(seen=group(image=MISDECLARED)), "dataset_feature.Dataset"))
    episodes = [{"steps/seen/image": FILES[:4]}, {"steps/seen/image": FILES[4:]}]
    return tfd.TFDSDataset(prepare(tmp_path / "robot", features, {"train": [episodes]}))


def test_decode_always_gives_an_object_array(ds):
    found = column(ds.decode_images({"image": Decode()}), "image")
    assert (found.dtype, found.shape) == (object, (6,))
    same(np.stack(found), PIXELS)
    both = tfd.mix([ds.decode_images({"image": Decode()})] * 2)
    assert column(both, "image").shape == (12,)


def test_tfds_images_are_decoded_once(tmp_path):
    examples = [{"id": [n], "a/left": [file], "a/right": [file]} for n, file in enumerate(FILES)]
    features = group(id=tensor("int64"), a=group(left=IMAGE, right=IMAGE))
    folder = prepare(tmp_path / "toy", features, {"train": [examples[:2], examples[2:]]})
    ds = tfd.TFDSDataset(folder)
    half = ds.decode_images({"a/left": Resize((3, 4))})
    assert half[0]["a"]["left"].shape == (3, 4, 3)
    same(column(half, "a", "right"), PIXELS)
    same(column(ds, "a", "left"), PIXELS)
    mapped = ds.map(lambda sample: {"image": sample["a"]["left"][::-1]}).decode_images({"image": WHOLE})
    same(mapped.get_batch(range(6))["image"], PIXELS[:, ::-1])

    features = group(id=tensor("int64"), a=group(left=MISDECLARED, right=MISDECLARED))
    folder = prepare(tmp_path / "misdeclared", features, {"train": [examples[:2], examples[2:]]})
    ds = tfd.TFDSDataset(folder)
    with pytest.raises(tfd.SchemaError, match="'a/right'.*expected an image of shape"):
        ds.decode_images({"a/left": WHOLE})[0]
    skipped = tfd.TFDSDataset(folder, decoders={"a": tfd.SkipDecoding()})
    for view in (skipped, tfd.concat([ds[:1], ds.select([1, 2]), ds[3:]])):
        view = view.decode_images({"a/left": WHOLE}).decode_images({"a/right": WHOLE})
        same(column(view, "a", "left"), PIXELS)


def test_steps_and_episodes(robot):
    with pytest.raises(tfd.SchemaError, match="expected an image of shape"):
        robot.steps()[0]

    def frames(offsets, op):
        return column(robot.steps({"seen": offsets}).decode_images({"seen/image": op}), "seen", "image")

    same(frames(0, WHOLE), PIXELS)
    same(frames([0], WHOLE), PIXELS[:, None])
    same(
        frames([-1, 0, 1], WHOLE), PIXELS[[[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 3], [4, 4, 5], [4, 5, 5]]]
    )
    windows = frames([0, 1, 0], RANDOM)
    assert windows.shape == (6, 3, 8, 12, 3)
    same(windows[:, 0], frames(0, RANDOM))
    same(windows[:, 1], frames(1, RANDOM))
    batch = robot.steps({"seen": [0, 1]}).decode_images({"seen/image": Decode()}).get_batch([0, 5, 2])
    assert (batch["seen"]["image"].shape, batch["__valid__"]["seen"][1].tolist()) == ((3, 2), [True, False])
    episodes = column(robot.decode_images({"steps/seen/image": WHOLE}), "steps", "seen", "image")
    assert episodes.lengths.tolist() == [4, 2]
    same(episodes.values, PIXELS)
    same(frames([[0, 1], [1, 0]], RANDOM), windows[:, [[0, 1], [1, 2]]])


def test_kept_steps_and_episodes(robot):
    lengths = iter([4, 2])
    kept = robot.map_steps(lambda _: {"__keep__": np.arange(next(lengths)) != 1}, reads=[])
    steps = kept.steps({"seen": [0, 1]}).decode_images({"seen/image": WHOLE})
    same(column(steps, "seen", "image"), PIXELS[[[0, 2], [2, 3], [3, 3], [4, 4]]])
    episodes = column(kept.decode_images({"steps/seen/image": WHOLE}), "steps", "seen", "image")
    same(episodes.values, PIXELS[[0, 2, 3, 4]])


def test_a_maps_pixels_may_differ_in_size(ds):
    def cut(sample):
        return {"label": sample["label"], "image": PIXELS[sample["label"]][: 10 + sample["label"]]}

    op = CenterCrop((1, 40))
    expected = np.stack([PIXELS[n][round((9 + n) / 2)][None] for n in range(6)])
    kept = ds.map(cut, objects=["image"])
    for view in (ds.map(cut), ds.map(cut, ragged=["image"]), kept, tfd.concat([ds.map(cut)] * 2)[:6]):
        same(view.decode_images({"image": op}).get_batch(range(6))["image"], expected)


def test_missing_libraries_are_reported_when_the_view_is_made(ds, tmp_path):
    code = """
import sys, tfd
sys.modules["PIL.Image"] = None
try:
    tfd.Dataset(sys.argv[1]).decode_images({"image": tfd.image.Decode()})
except ImportError as error:
    print(error)
"""
    assert "pip install 'pillow>=" in run_python(code, tmp_path / "a.tfrecord").stdout
    with uninstalled("cykooz_resizer"):
        with pytest.warns(tfd.DataWarning, match="pip install 'simplejpeg>=.*' 'cykooz.resizer>="):
            view = ds.decode_images({"image": WHOLE})
        assert distance(column(view, "image"), PIXELS) == 0


def test_a_step_that_fails_is_named_by_its_episode_s_record(robot):
    with pytest.raises(ZeroDivisionError) as caught:
        robot.steps().decode_images({"seen/image": WHOLE}).map(lambda step: 1 // 0)[1]
    assert "step 1 of record 0 of" in caught.value.__notes__[0]


def test_a_wrong_field_of_steps(robot):
    steps = robot.steps().decode_images({"seen/image": WHOLE})
    for field, why in [("image", "only seen/image"), ("seen", "group of fields")]:
        with pytest.raises(tfd.SchemaError, match=why):
            steps.decode_images({field: WHOLE}).get_batch([0])


def test_arrays_that_are_not_pixels_are_refused(ds):
    for array in (PIXELS[0].astype("f4"), PIXELS[0, ..., 0], PIXELS[0, ..., :2]):
        with pytest.raises(tfd.SchemaError, match=f"'k0'.*holds {array.dtype} of shape"):
            ds.map(lambda _, array=array: {"image": array}).decode_images({"image": WHOLE}).get_batch([0])


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "JPEG2000", "PPM"])
def test_tfds_scales_deep_gray_as_decode_images_does(tmp_path, kind):
    def read(dtype, channels, file):
        image = node("image_feature.Image", "image", dtype=dtype, shape={"dimensions": ["1", "2", channels]})
        folder = tmp_path / f"{dtype}_{channels}_{len(file)}"
        return tfd.TFDSDataset(prepare(folder, group(image=image), {"train": [[{"image": [file]}]]}))

    file = gray([0x1234, 0xFEDC], np.uint16, kind)
    same(read("uint16", "1", file)[0]["image"], np.array([[[0x1234], [0xFEDC]]], np.uint16))
    ds = read("uint8", "3", file)
    same(ds[0]["image"], np.array([[[0x12] * 3, [0xFE] * 3]], np.uint8))
    same(ds.decode_images({"image": Decode()})[0]["image"], ds[0]["image"])
    for file, why in [
        (gray([0, 300], np.float32, "TIFF"), "no known range"),
        (picture(kind="EPS"), "PostScript"),
    ]:
        with pytest.raises(tfd.SchemaError, match=f"record 0 .*{why}"):
            read("uint8", "1", file)[0]
