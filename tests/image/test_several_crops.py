"""Lists of operations, shared draws, `Cover`, and the options of the operations."""

import contextlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import tfd
from tests.support.decoding import column, same
from tests.support.images import cropped, distance, opened, picture, tar_of, uninstalled
from tests.support.tfds_metadata import flat, group, node, prepare, sequence
from tfd.image import CenterCrop, Cover, Decode, RandomResizedCrop, Resize, _jpeg

pytestmark = pytest.mark.filterwarnings("ignore:decode_images is using only Pillow")

FILES = [picture(60, 80, seed, grain=4) for seed in range(4)]
LARGE, SMALL = (RandomResizedCrop(size, flip=True, box="box") for size in (16, 6))


@pytest.fixture
def ds(tmp_path):
    return tar_of(tmp_path, [{"a": file, "b": file} for file in FILES])


def test_a_list_decodes_once_and_draws_for_each(ds, monkeypatch):
    view, calls, decode = ds.decode_images({"a": [LARGE, LARGE, SMALL]}), [], _jpeg.decode_jpeg
    monkeypatch.setattr(_jpeg, "decode_jpeg", lambda *given: calls.append(0) or decode(*given))
    batch = view.get_batch(range(4))
    assert len(calls) == 4 and type(batch["a"]) is tuple and isinstance(view[0]["a"], tuple)
    for at, size in enumerate((16, 16, 6)):
        for file, found, box in zip(
            FILES, column(view, "a", at), batch["box"][at].astype(int).tolist(), strict=True
        ):
            assert distance(found, cropped(opened(file), *box[2:6], (size, size), box[6])) <= 2
    same(batch["a"][0], column(ds.decode_images({"a": LARGE}), "a"))
    # The draws are a stored format.
    assert [box[0, 2:].tolist() for box in batch["box"]] == [
        [11, 19, 49, 56, 1],
        [1, 7, 59, 61, 1],
        [9, 30, 32, 25, 0],
    ]


def test_the_largest_crop_limits_scaled_decoding(tmp_path):
    ds = tar_of(tmp_path, [{"a": picture(512, 512, grain=4)}])
    small, large = Resize((16, 16)), Resize((300, 300))
    same(ds.decode_images({"a": [small, large]})[0]["a"][1], ds.decode_images({"a": large})[0]["a"])


def test_tuples_of_columns_among_other_views(ds):
    view = ds.decode_images({"a": [Resize((4, 4)), CenterCrop(6)]})
    expected = column(view, "a", 1)
    same(column(view.map(dict), "a", 1), expected)
    same(column(tfd.concat([view[:1], view[1:]]), "a", 1), expected)
    same(column(tfd.concat([view, view.map(dict)]), "a", 1)[4:], expected)
    assert column(tfd.mix([view, view]), "a", 0).shape == (8, 4, 4, 3)
    first, last = tfd.Loader(view, 3, shuffle=False, remainder="pad")
    same(np.concatenate([first["a"][1], last["a"][1][:1]]), expected)


def test_a_tuple_of_names_shares_the_first_one_s_draws(ds):
    shared, op = ds.decode_images({("a", "b"): LARGE}), RandomResizedCrop(16, flip=True)
    apart = ds.decode_images({"a": op, "b": op})
    same(column(shared, "a"), column(apart, "a"))
    same(column(shared, "b"), column(apart, "a"))
    assert distance(column(apart, "b"), column(apart, "a")) > 9


@pytest.mark.parametrize("only_pillow", [False, True])
@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos"])
def test_interpolation(ds, name, only_pillow):
    image, kind, options = opened(FILES[0]), Image.Resampling[name.upper()], {"interpolation": name}
    cases = {
        Resize((25, 31), **options): image.resize((31, 25), kind),
        CenterCrop(8, (20, 16), **options): image.resize((16, 20), kind).crop((4, 6, 12, 14)),
        CenterCrop(30, 120, **options): image.resize((160, 120), kind).crop((65, 45, 95, 75)),
        Cover([(10, 30), (20, 21)], **options): ImageOps.fit(image, (21, 20), kind),
        RandomResizedCrop(9, scale=(1, 1), ratio=(4 / 3, 4 / 3), **options): image.resize((9, 9), kind),
    }
    with uninstalled("cykooz_resizer") if only_pillow else contextlib.nullcontext():
        for op, expected in cases.items():
            assert distance(ds.decode_images({"a": op})[0]["a"], expected) <= (
                2 if name == "bilinear" else 3
            ), op


def test_cover_with_buckets(tmp_path):
    cover = Cover([(8, 8), (6, 12), (12, 6), (32, 32)])
    widths, heights = np.array([[9, 40, 20, 41], [10, 21, 45, 40]]).repeat(3, axis=1)
    ids = cover.bucket(widths, heights)
    assert ids[::3].tolist() == [0, 1, 2, 3] and cover.bucket(40, 21) == 1
    files = [{"a": picture(*size)} for size in zip(heights, widths, strict=True)]
    files[3] = {"a": b"bad"}
    view, seen = tar_of(tmp_path, files).decode_images({"a": cover}), []
    with pytest.warns(tfd.DataWarning, match="k3"):
        for batch in tfd.Loader(view, 3, buckets=ids, on_error="skip"):
            rows = [int(key[1:]) for key in batch["__key__"][batch["__mask__"]]]
            assert batch["a"].shape == (3, *cover.sizes[ids[rows[0]]], 3)
            seen += rows
    assert sorted(seen) == [0, 1, 2, *range(4, 12)]
    with pytest.raises(tfd.InputError, match="buckets=cover.bucket"):
        list(tfd.Loader(view[6:], 6, on_error="skip"))


def test_a_box_maps_the_image_onto_the_result(ds):
    ops = [CenterCrop(10, 30, box="box"), CenterCrop((70, 10), box="box"), Decode(box="whole")]
    sample = ds.decode_images({"a": ops})[0]
    assert [box.tolist() for box in sample["box"] + sample["whole"]] == [
        [60, 80, 20, 30, 20, 20, 0],
        [60, 80, -5, 35, 70, 10, 0],
        [60, 80, 0, 0, 60, 80, 0],
    ]
    with pytest.raises(tfd.InputError, match="have a field 'b'"):
        ds.decode_images({"a": Decode(box="b")})[0]


def test_missing_images_are_black(tmp_path):
    ds = tar_of(tmp_path, [{"c": b""}] + [{"a": file, "c": b""} for file in (FILES[0], b"", b"bad")])
    op = Cover([(5, 5), (60, 80)], missing="zeros", box="box")
    batch = ds.decode_images({"a": op}).get_batch(range(3))
    same(batch["a"], np.asarray(opened(FILES[0])) * np.array([0, 1, 0], np.uint8)[:, None, None, None])
    assert batch["box"][:, 0].tolist() == [0, 60, 0]
    for view in (ds, ds.map(dict)):
        view = view.decode_images({"a": Resize((5, 5), missing="zeros")})
        assert column(view[:3], "a").any(axis=(1, 2, 3)).tolist() == [False, True, False]
        same(view.get_batch([0])["a"], np.zeros((1, 5, 5, 3), np.uint8))
        with pytest.raises(tfd.SchemaError, match="'k3'"):
            view[3]


def test_windows_of_a_camera_that_one_robot_lacks(tmp_path):
    image = node("image_feature.Image", "image", dtype="uint8", shape={"dimensions": ["60", "80", "3"]})

    def steps(*names):
        features = group(
            steps=sequence(group(seen=group(**dict.fromkeys(names, image))), "dataset_feature.Dataset")
        )
        episode = {f"steps/seen/{name}": FILES[:2] for name in names}
        return tfd.TFDSDataset(prepare(tmp_path / names[-1], features, {"train": [[episode]]})).steps(
            {"seen": [-1, 0]}
        )

    robots, op = [steps("image", "wrist"), steps("image")], Resize((4, 4), missing="zeros")
    ops = {("seen/image", "seen/wrist"): op}
    for view in (tfd.concat(robots).decode_images(ops), tfd.concat([r.decode_images(ops) for r in robots])):
        expected = column(view, "seen", "image") * np.array([1, 1, 0, 0], np.uint8).reshape(4, 1, 1, 1, 1)
        same(column(view, "seen", "wrist"), expected)
        same(view.get_batch([2, 3])["seen"]["wrist"], expected[2:])
    with pytest.raises(tfd.SchemaError, match="absent.*in a tuple"):
        tfd.concat(robots).decode_images({"seen/wrist": op}).get_batch([2, 3])


@pytest.mark.parametrize("offsets", [0, [0], [-1, 0]])
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_any_absent_camera_has_the_time_axis_of_the_others(tmp_path, offsets, together, is_mapped):
    image = node("image_feature.Image", "image", dtype="uint8", shape={"dimensions": ["60", "80", "3"]})

    def steps(*names):
        seen = group(seen=group(**dict.fromkeys(names, image)))
        features = group(steps=sequence(seen, "dataset_feature.Dataset"))
        episode = {f"steps/seen/{name}": FILES[:2] for name in names}
        ds = tfd.TFDSDataset(prepare(tmp_path / "".join(names), features, {"train": [[episode]]}))
        ds = ds.steps({"seen": offsets}, goal="seen")
        return ds.map(lambda s: {"now": s["seen"], "goal": s["__goal__"]["seen"]}) if is_mapped else ds

    now, goal = ("now", "goal") if is_mapped else ("seen", "__goal__/seen")
    names, op = [f"{where}/{name}" for where in (now, goal) for name in "ab"], Resize((4, 4), missing="zeros")
    ops = {tuple(names): op} if together else dict.fromkeys(names, op)
    robots = [steps("a", "b"), steps("a"), steps("b")]
    for view in (tfd.concat(robots).decode_images(ops), tfd.concat([r.decode_images(ops) for r in robots])):
        for rows in ([0, 2, 4], [2, 3], [4]):
            batch = flat(view.get_batch(rows))
            for name in names:
                time = np.shape(offsets) if name.startswith(now) else ()
                assert batch[name].shape == (len(rows), *time, 4, 4, 3)
                has = [row // 2 != (2 if name.endswith("a") else 1) for row in rows]
                assert [frames.any() for frames in batch[name]] == has
                same(flat(view[rows[0]])[name], batch[name][0])


def test_a_join_has_no_null_for_a_tuple_of_columns(ds):
    joined = tfd.join(ds, ds[:2].decode_images({"a": [SMALL, SMALL]}), on_missing="keep")
    assert joined.get_batch([0, 1])["box"][1].shape == (2, 7)
    with pytest.raises(tfd.SchemaError, match="Only some of the joined"):
        joined.get_batch([0, 3])


@pytest.mark.parametrize(
    "make, why",
    [
        (lambda: {"a": []}, "takes a dict"),
        (lambda: {(): LARGE}, "takes a dict"),
        (lambda: {"a": LARGE, "b": LARGE}, "'box' is named twice"),
        (lambda: {"a": Decode(), ("b", "a"): Decode()}, "'a' is named twice"),
        (lambda: {"a": [LARGE, Decode(exif_rotate=True)]}, "same exif_rotate"),
        (lambda: Decode(missing="zeros"), "with a size"),
        (lambda: CenterCrop(4, interpolation="nearest"), "lanczos"),
        (lambda: CenterCrop(4, (1, 2, 3)), "resize must"),
        (lambda: Cover((4, 4)), "list of"),
        (lambda: Cover([(4, 4)]).bucket([3, 0], [3, 3]), "above 0"),
    ],
)
def test_wrong_arguments(ds, make, why):
    with pytest.raises(tfd.InputError, match=why):
        ds.decode_images(make())
