"""The view: on each format, among other views, and when it fails."""

import pickle

import numpy as np
import pytest

import tfd
from tests.support import run_python
from tests.support.images import dataset_of, distance, opened, picture, uninstalled
from tests.support.tar import member, store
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


def column(view, *path):
    """The whole column, once it is known to agree with the samples and to survive pickling."""
    order = np.random.default_rng(0).permutation(len(view))
    batch, samples = pickle.loads(pickle.dumps(view)).get_batch(order), [view[i] for i in order]
    for key in path or ["image"]:
        batch, samples = batch[key], [sample[key] for sample in samples]
    assert all(np.array_equal(*pair) for pair in zip(batch, samples, strict=True))
    return batch[np.argsort(order)]


def same(first, second):
    np.testing.assert_array_equal(first, second, strict=True)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("features", [SPEC, None, ["image"]])
def test_tfrecord(ds, tmp_path, features, copy):
    ds = tfd.Dataset(tmp_path / "a.tfrecord", features, copy=copy)
    same(column(ds.decode_images({"image": WHOLE})), PIXELS)
    assert column(ds.decode_images({"image": RANDOM})).shape == (6, 8, 12, 3)
    assert len(ds.decode_images({"image": RANDOM}).get_batch([]).get("image", ())) == 0


def test_decode_always_gives_an_object_array(ds):
    found = column(ds.decode_images({"image": Decode()}))
    assert (found.dtype, found.shape) == (object, (6,))
    same(np.stack(found), PIXELS)
    both = tfd.mix([ds.decode_images({"image": Decode()})] * 2)
    assert column(both).shape == (12,)


def test_lists_follow_the_spec(tmp_path):
    def decoded(name, files, spec):
        return dataset_of(tmp_path / name, files, spec and {"image": spec}).decode_images({"image": WHOLE})

    ones = decoded("a.tfrecord", FILES, tfd.FixedLenFeature([1], "string"))
    same(column(ones), PIXELS[:, None])
    assert ones.get_batch([])["image"].shape == (0, 1, 30, 40, 3)
    lists = [FILES[:1], FILES[1:]]
    ragged = column(decoded("b.tfrecord", lists, tfd.VarLenFeature("string")))
    assert ragged.lengths.tolist() == [1, 5]
    same(ragged.values, PIXELS)
    with pytest.raises(tfd.SchemaError, match="'k1'.*5 values.*VarLenFeature"):
        decoded("c.tfrecord", lists, None).get_batch([0, 1])


@pytest.mark.parametrize(
    "features, field", [(None, "jpg;png"), (["jpg;png"], "jpg"), (["jpg;png"], "jpg;png")]
)
def test_tar_alternatives(tmp_path, features, field):
    files = {"a.jpg": FILES[0], "b.png": picture(kind="PNG"), "c.jpg": picture(kind="WEBP")}
    store(tmp_path / "a.tar", b"".join(member(*item) for item in files.items()) + bytes(1024))
    view = tfd.Dataset(tmp_path / "a.tar", features).decode_images({field: WHOLE})
    same(column(view, "jpg"), np.stack([opened(file) for file in files.values()]))
    assert set(view[1]) == set(view.get_batch([1])) == set(view.get_batch([0, 1])) == {"__key__", "jpg"}
    mapped = tfd.Dataset(tmp_path / "a.tar", features).map(dict).decode_images({field: WHOLE})
    same(column(mapped, "jpg"), column(view, "jpg"))
    with pytest.raises(tfd.SchemaError, match="'b' of .*a.tar.*no such field"):
        tfd.Dataset(tmp_path / "a.tar").decode_images({"jpg": WHOLE}).get_batch([0, 1])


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


def test_before_and_after_other_views(ds, tmp_path):
    decoded, labels = ds.decode_images({"image": WHOLE}), tfd.Dataset(tmp_path / "a.tfrecord", ["label"])
    twice = np.concatenate([PIXELS, PIXELS])
    same(column(ds.map(dict).decode_images({"image": WHOLE})), PIXELS)
    same(column(tfd.Dataset(tmp_path / "a.tfrecord").map(dict).decode_images({"image": WHOLE})), PIXELS)
    same(column(decoded.map(dict)), PIXELS)
    same(column(tfd.concat([ds, ds]).decode_images({"image": WHOLE})), twice)
    same(column(tfd.concat([decoded, decoded])), twice)
    same(column(tfd.concat([decoded, decoded.map(dict)])), twice)
    same(column(tfd.join(labels, ds).decode_images({"image": WHOLE})), PIXELS)
    same(column(tfd.join(labels, decoded)), PIXELS)
    for mixed in (tfd.mix([ds, ds[:2]]).decode_images({"image": WHOLE}), tfd.mix([decoded, decoded[:2]])):
        same(column(mixed), PIXELS[column(mixed, "label")])
    assert decoded.key(2) == "k2" and "k5" in decoded


def test_a_maps_pixels_may_differ_in_size(ds):
    def cut(sample):
        return {"label": sample["label"], "image": PIXELS[sample["label"]][: 10 + sample["label"]]}

    op = CenterCrop((1, 40))
    expected = np.stack([PIXELS[n][round((9 + n) / 2)][None] for n in range(6)])
    kept = ds.map(cut, objects=["image"])
    for view in (ds.map(cut), ds.map(cut, ragged=["image"]), kept, tfd.concat([ds.map(cut)] * 2)[:6]):
        same(view.decode_images({"image": op}).get_batch(range(6))["image"], expected)


@pytest.mark.parametrize("op", [WHOLE, Decode()], ids=["crop", "Decode"])
def test_a_maps_ragged_field_is_ragged_in_every_batch(ds, op):
    def frames(sample):
        return {"a": {"frames": FILES[: sample["label"]]}}

    view = ds.map(frames, ragged=["frames"]).decode_images({"a/frames": op})
    for lengths in ([0], [1, 1], [2, 2], [3, 0, 1]):
        found = view.get_batch(lengths)["a"]["frames"]
        assert found.lengths.tolist() == lengths
        assert [image.tobytes() for image in found.values] == [
            p.tobytes() for n in lengths for p in PIXELS[:n]
        ]
    assert len(view[1]["a"]["frames"]) == 1
    with pytest.raises(tfd.SchemaError, match="'k3'.*`ragged`"):
        ds.map(frames).decode_images({"a/frames": op}).get_batch([2, 3])


@pytest.mark.parametrize("mapped", [False, True])
def test_a_loader_skips_a_bad_image_alike_for_any_number_of_workers(tmp_path, mapped):
    ds = dataset_of(tmp_path / "a.tfrecord", [*FILES[:2], FILES[2][:-50], *FILES[3:]], SPEC)
    view = (ds.map(dict) if mapped else ds).decode_images({"image": RANDOM})

    def epoch(workers):
        with tfd.Loader(view, 3, on_error="skip", workers=workers) as loader:
            with pytest.warns(tfd.DataWarning, match="'k2' of .*a.tfrecord.*truncated") as caught:
                batches = list(loader)
            assert loader.skipped.records == 1 and not any("on_error" in str(w.message) for w in caught)
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}

    alone = epoch(0)
    assert sorted(alone["label"][alone["__mask__"]]) == [0, 1, 3, 4, 5]
    same(alone["image"], view.get_batch(alone["label"])["image"])
    np.testing.assert_equal(epoch(2), alone)


def test_a_mapped_functions_sample_is_not_changed(ds):
    kept = {"a": {"image": FILES[0]}, "frames": FILES[:2]}
    sample = ds.map(lambda _: kept).decode_images({"a/image": WHOLE, "frames": WHOLE})[0]
    same(sample["frames"], PIXELS[:2])
    assert kept == {"a": {"image": FILES[0]}, "frames": FILES[:2]}


def test_each_draw_of_a_mix_has_its_own_crop_on_the_batch_path(tmp_path):
    ds = dataset_of(tmp_path / "a.tfrecord", FILES, SPEC | {"label": tfd.VarLenFeature("int64")})
    decoded = ds.decode_images({"image": RANDOM})
    for mixed in (
        tfd.mix([decoded[:2], decoded[2:]], length=20),
        tfd.mix([ds], length=20).decode_images({"image": RANDOM}),
    ):
        assert len({image.tobytes() for image in column(mixed)}) == 20
        assert type(mixed.get_batch([0, 1])["label"]) is tfd.Ragged  # Collating samples would stack it.


def test_crops_depend_on_the_seeds_the_epoch_and_the_field(ds):
    def crops(seed=0, epoch=0, loader_seed=0, field="image", **options):
        view = ds.map(lambda sample: {field: sample["image"]}).decode_images({field: RANDOM}, seed)
        loader = tfd.Loader(view, options.pop("batch_size", 6), shuffle=False, seed=loader_seed, **options)
        loader.set_epoch(epoch)
        return b"".join(batch[field].tobytes() for batch in loader)

    assert crops() == crops(batch_size=2, threads=2) == column(ds.decode_images({"image": RANDOM})).tobytes()
    assert len({crops(), crops(seed=1), crops(epoch=1), crops(loader_seed=1), crops(field="other")}) == 5


@pytest.mark.parametrize(
    "file, why",
    [
        (b"", "not an image"),
        (b"<html>", "starts with b'<html>'"),
        (FILES[0][:-50], "allow_truncated"),
        (picture(kind="PNG")[:-500], "truncated"),
        (picture(kind="EPS"), "PostScript"),
    ],
    ids=["empty", "text", "JPEG", "PNG", "EPS"],
)
def test_a_bad_image_is_named(tmp_path, file, why):
    view = dataset_of(tmp_path / "a.tfrecord", [FILES[0], file]).decode_images({"image": RANDOM})
    samples = iter(view)
    assert next(samples)["image"].shape == (8, 12, 3)
    for read in (lambda: view.get_batch([0, 1]), lambda: view[1], samples.__next__):
        with pytest.raises(tfd.SchemaError, match=f"'image' in .*'k1' of .*a.tfrecord: .*{why}") as caught:
            read()
        assert caught.value.__notes__[0].startswith("This was raised for the sample with key 'k1'")


def test_an_empty_list_is_named_with_a_step_that_helps(tmp_path):
    path, ops = tmp_path / "a.tfrecord", {"image": WHOLE}
    ds = dataset_of(path, [FILES[0], []])
    lists = tfd.Dataset(path, {"image": tfd.VarLenFeature("string")})
    for view, advice, advised in [
        (ds, "VarLenFeature", lists),
        (ds.map(dict), "ragged", ds.map(dict, ragged=["image"])),
    ]:
        with pytest.raises(tfd.SchemaError, match=f"'k1'.*holds no image.*{advice}"):
            view.decode_images(ops).get_batch([0, 1])
        assert advised.decode_images(ops).get_batch([0, 1])["image"].lengths.tolist() == [1, 0]


def test_wrong_fields_and_arguments(ds, robot):
    steps = robot.steps().decode_images({"seen/image": WHOLE})
    for view, field, why in [
        (ds, "jpg", "only image, label"),
        (ds, "label", "int64"),
        (ds.map(lambda sample: (sample["image"],)), "image", "not a dict"),
        (steps, "image", "only seen/image"),
        (steps, "seen", "group of fields"),
    ]:
        with pytest.raises(tfd.SchemaError, match=why):
            view.decode_images({field: WHOLE}).get_batch([0])
    for ops in ({}, WHOLE, {"image": Decode}, {0: WHOLE}):
        with pytest.raises(tfd.InputError, match="takes a dict"):
            ds.decode_images(ops)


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
        assert distance(column(view), PIXELS) == 0


def test_a_step_that_fails_is_named_by_its_episode_s_record(robot):
    with pytest.raises(ZeroDivisionError) as caught:
        robot.steps().decode_images({"seen/image": WHOLE}).map(lambda step: 1 // 0)[1]
    assert "step 1 of record 0 of" in caught.value.__notes__[0]
