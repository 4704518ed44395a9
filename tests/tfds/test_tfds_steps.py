"""RLDS steps against whole episodes, and the index that says where they are."""

import json
import os
import pickle
import shutil
from pathlib import Path

import crc32c
import numpy as np
import pytest

import tfd
from tests.support import field, flip, unframe
from tests.support.rlds import FEATURES, STEP, episode, picture, robot_at
from tests.support.tfds_metadata import flat, group, plain, prepare, sequence, tensor
from tfd._index.container import Container
from tfd._tfds import leaf_decoding

FROZEN = Path(__file__).parents[1] / "data" / "steps-index-v1"
SHARD = "toy-train.tfrecord-00000-of-00002"
WINDOWS = {"seen": [-1, 0], "seen/text": 1, "action": range(4), "code": 0, "words": [2, -9], "grid": [0, 1]}
WINDOWS |= {"depth": [0, 0]}


@pytest.fixture
def robot(tmp_path):
    return robot_at(tmp_path / "robot")


def from_episodes(dataset, offsets):
    """What `dataset.steps(offsets)` should hold, flat."""
    samples = []
    for number, whole in enumerate(dataset):
        columns = flat(plain(whole["steps"]))
        length = len(columns["code"])
        for step in range(length):
            sample = {"__episode__": number, "__step__": step}
            for path, wanted in sorted(offsets.items()):
                places = step + np.array(wanted)
                if places.ndim or wanted:
                    sample[f"__valid__/{path}"] = ((places >= 0) & (places < length)).tolist()
                for key in (key for key in columns if f"{key}/".startswith(f"{path}/")):
                    taken = [columns[key][at] for at in places.clip(0, length - 1).flat]
                    sample[key] = taken if places.ndim else taken[0]
            samples.append(sample)
    return samples


def assert_right(dataset, steps=None):
    steps = dataset.steps(WINDOWS) if steps is None else steps
    assert [flat(plain(step)) for step in steps] == from_episodes(dataset, WINDOWS)


def step_index(folder):
    (path,) = folder.rglob("*.steps-*.index")
    return path


@pytest.mark.parametrize(
    ("split", "count"),
    [("train", 13), ("train[2:6]", 8), ("test+train[:2]+train[-2:]", 11), ("train[:1]", 0)],
)
def test_windows_equal_whole_episodes(robot, io, split, count):
    dataset = tfd.TFDSDataset(robot, split, io=io)
    steps, want = dataset.steps(WINDOWS), from_episodes(dataset, WINDOWS)
    assert len(steps) == count
    assert_right(dataset, steps)
    for order in (np.random.default_rng(0).integers(0, count, 2 * count), []):
        columns = flat(plain(steps.get_batch(order)))
        assert columns == {key: [want[i][key] for i in order] for key in columns}
        assert not want or columns.keys() == want[0].keys()


def test_values_dtypes_and_masks(robot):
    step = tfd.TFDSDataset(robot).steps(WINDOWS)[4]
    assert (step["__episode__"], step["__step__"]) == (1, 4)
    np.testing.assert_array_equal(step["action"], np.float32([[14.5, -1]] * 4), strict=True)
    np.testing.assert_array_equal(
        step["seen"]["image"][:, 0, 0], np.uint8([[13, 1, 2], [14, 1, 2]]), strict=True
    )
    assert step["__valid__"]["action"].tolist() == [True, False, False, False]


def test_by_default_a_step_has_every_feature(robot):
    dataset = tfd.TFDSDataset(robot)
    everything = dict.fromkeys(STEP["featuresDict"]["features"], 0)
    assert [flat(plain(step)) for step in dataset.steps()] == from_episodes(dataset, everything)


def test_skipped_decoding_holds_for_steps(robot):
    dataset = tfd.TFDSDataset(robot, decoders={"steps": dict.fromkeys(["seen", "depth"], tfd.SkipDecoding())})
    assert dataset.steps()[0]["seen"]["image"] == picture(10)
    assert_right(dataset)


def test_loader_and_pickle(robot):
    dataset = tfd.TFDSDataset(robot, "train+test")
    steps, want = pickle.loads(pickle.dumps(dataset.steps(WINDOWS))), from_episodes(dataset, WINDOWS)
    batches = list(zip(tfd.Sampler(steps, 5), tfd.Loader(steps, 5), strict=True))
    assert len(batches) == 3
    for positions, batch in batches:
        assert flat(plain(batch)) == {key: [want[i][key] for i in positions] for key in want[0]}
    steps.close()
    assert_right(dataset, steps)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [({"arm": 0}, "no feature 'arm'.*action"), ({"code": [0.5]}, "'code'"), ({}, "dict"), ({0: 1}, "dict")],
)
def test_bad_offsets(robot, offsets, message):
    with pytest.raises(tfd.SchemaError, match=message):
        tfd.TFDSDataset(robot).steps(offsets)


def test_features_that_disagree_on_the_steps_name_the_record(tmp_path):
    prepare(tmp_path, FEATURES, {"train": [[episode(0, 2), episode(1, 2) | {"steps/code": [1]}]]})
    with pytest.raises(tfd.SchemaError, match=r"record 1 .*steps/code"):
        tfd.TFDSDataset(tmp_path).steps()
    assert not list(tmp_path.glob("*.steps-*"))


def test_each_frame_asked_for_is_decoded_once_and_no_other(robot, monkeypatch):
    seen, decode = [], leaf_decoding.decode_pixels
    monkeypatch.setattr(leaf_decoding, "decode_pixels", lambda *a: seen.append(bytes(a[0])) or decode(*a))
    dataset = tfd.TFDSDataset(robot)
    dataset.steps({"action": 0})[0]
    dataset.steps({"seen/image": [-1, 0]}).get_batch([0, 1])
    assert seen == [picture(10), picture(11)]


def test_damage_fails_the_steps_that_need_it_and_no_others(robot, io):
    dataset = tfd.TFDSDataset(robot, io=io)
    steps, actions = dataset.steps({"seen/text": [0, 1]}), dataset.steps({"action": 0})
    flip(robot / SHARD, (robot / SHARD).read_bytes().index(b"text 12"))
    assert [steps[i]["seen"]["text"][0] for i in (0, 3)] == [b"text 10", b"text 13"]
    assert actions[2]["action"][0] == 12.5
    for read in (lambda: steps[1], lambda: steps[2], lambda: dataset[1]):
        with pytest.raises(tfd.CorruptDataError, match=SHARD):
            read()
    with pytest.warns(tfd.DataWarning):
        (batch,) = tfd.Loader(steps, 13, shuffle=False, on_corrupt="skip")
    assert np.flatnonzero(~batch["__mask__"]).tolist() == [1, 2]


def test_a_shard_that_is_cut_or_replaced_gives_no_wrong_step(robot, io):
    steps = tfd.TFDSDataset(robot, io=io).steps({"seen/text": 0})
    robot_at(robot, first=1)
    with pytest.raises(tfd.Error, match=SHARD):
        steps[0]
    os.truncate(robot / SHARD, 0)
    with pytest.raises(tfd.Error, match=SHARD):
        steps[0]


def test_a_stale_index_is_replaced(robot):
    tfd.TFDSDataset(robot).steps()
    before = step_index(robot).read_bytes()
    assert_right(tfd.TFDSDataset(robot_at(robot, first=3)))
    assert step_index(robot).read_bytes() != before


def test_a_change_deep_in_a_shard_is_caught_and_a_rebuild_mends_it(tmp_path):
    features = group(steps=sequence(group(text=tensor("string")), "dataset_feature.Dataset"))

    def write(*texts):
        padding = {"steps/text": [bytes(40_000)]}
        return prepare(tmp_path, features, {"train": [[padding, {"steps/text": list(texts)}, padding]]})

    tfd.TFDSDataset(write(b"a", b"bcd")).steps()
    with pytest.raises(tfd.StaleIndexError):
        tfd.TFDSDataset(write(b"abc", b"d")).steps()[1]
    (index,) = set(tmp_path.glob("*.index")) - {step_index(tmp_path)}
    index.unlink()
    assert tfd.TFDSDataset(tmp_path).steps()[1]["text"] == b"abc"


@pytest.mark.parametrize("where", ["header", "frames", "episodes", "recipe", "cut"])
def test_a_damaged_index_is_rebuilt(tmp_path, where):
    # Long enough that the frames have blocks of their own, which are checked only when read.
    long = {"steps/code": list(range(2000))}
    features = group(steps=sequence(group(code=tensor("int64")), "dataset_feature.Dataset"))
    dataset = tfd.TFDSDataset(prepare(tmp_path, features, {"train": [[long]]}))
    dataset.steps()
    path = step_index(tmp_path)
    sound, frames = path.read_bytes(), Container(str(path)).array("frames", "u1").tobytes()
    offset, size = Container(str(path)).span(where)
    if where == "cut":
        path.write_bytes(sound[:-100])
    else:
        flip(path, offset + size // 2)
    assert dataset.steps().get_batch(range(2000))["code"].tolist() == long["steps/code"]
    rebuilt = Container(str(path))
    assert rebuilt.is_valid() and (rebuilt.size, rebuilt.array("frames", "u1").tobytes()) == (
        len(sound),
        frames,
    )


def test_a_foreign_file_under_its_name_is_left_alone(robot, cache_dir):
    dataset = tfd.TFDSDataset(robot)
    dataset.steps()
    step_index(robot).write_text("somebody's notes")
    assert_right(dataset)
    assert step_index(robot).read_text() == "somebody's notes"
    assert step_index(cache_dir).is_file()


@pytest.mark.parametrize("indexed", [False, True])
def test_a_read_only_folder_uses_the_cache(robot, cache_dir, monkeypatch, indexed):
    if indexed:
        tfd.TFDSDataset(robot)
    before, real_open = sorted(os.listdir(robot)), os.open

    def read_only(name, flags, *rest, **more):
        if flags & os.O_CREAT and str(name).startswith(str(robot)):
            raise PermissionError(13, "Permission denied", name)
        return real_open(name, flags, *rest, **more)

    monkeypatch.setattr(os, "open", read_only)
    assert_right(tfd.TFDSDataset(robot))
    assert sorted(os.listdir(robot)) == before
    assert step_index(cache_dir).is_file()
    assert_right(tfd.TFDSDataset(robot, build="never"))


def test_build_never(robot):
    tfd.TFDSDataset(robot)
    with pytest.raises(tfd.StaleIndexError, match=f"tfd prebuild {robot}"):
        tfd.TFDSDataset(robot, build="never").steps()
    tfd.TFDSDataset(robot, features=["steps/code"]).steps()
    assert_right(tfd.TFDSDataset(robot, build="never"))


def test_version_1_is_read_as_it_is(tmp_path):
    folder = shutil.copytree(FROZEN, tmp_path / "moved")
    dataset = tfd.TFDSDataset(folder, build="never")
    assert dataset.steps()[12]["seen"]["text"] == b"text 53"
    assert_right(dataset)


def test_the_documented_layout():
    index = Container(str(step_index(FROZEN)))
    assert index.array("episodes", "<i8").tolist() == [0, 0, 5, 6, 6, 9, 13, 13]
    topic, _, recipe = index.array("recipe", "u1").tobytes().decode().split(" ", 2)
    version, columns, _ = json.loads(recipe)
    assert (topic, version) == ("steps", 1)
    frames = index.array("frames", "<u4").reshape(13, len(columns), 3)
    offset, size, crc = frames[2, columns.index(["steps/seen/text", "string"])].tolist()
    stored = unframe((FROZEN / SHARD).read_bytes())[1][offset : offset + size]
    assert (stored, crc) == (field(1, b"text 12"), crc32c.crc32c(stored))
