"""Chosen episodes, decoded columns, goals, and slices that lack their other shards."""

import json
import pickle
import shutil

import numpy as np
import pytest

import tfd
from tests.support.rlds import robot_at
from tests.support.tfds_metadata import flat, group, plain, prepare, tensor
from tests.tfds.test_tfds_steps import SHARD, assert_right


@pytest.fixture
def robot(tmp_path):
    return robot_at(tmp_path / "robot")


def test_steps_of_views(robot):
    episodes = tfd.TFDSDataset(robot, "train+test")
    assert episodes.lengths("steps").tolist() == [0, 5, 1, 0, 3, 4, 0, 2]
    long = episodes.select(episodes.lengths("steps") > 2)
    views = [long, long[::-1], episodes[:0], episodes[4:], episodes.select([7, 1, 7, 0, 4])[1:]]
    for view in views:
        assert_right(pickle.loads(pickle.dumps(view)))
    assert len({repr(view.steps()).split()[-1] for view in views}) == len(views)
    assert not hasattr(episodes.map(dict), "steps")


@pytest.mark.parametrize("split", ["train", "test+train[1:]", "train[4:]"])
def test_columns_equal_batches(robot, split):
    episodes = tfd.TFDSDataset(robot, split)
    steps = episodes.steps(metadata="id")
    for view in (episodes, episodes[::-2], steps, steps[::-3], steps[:0]):
        for name, want in flat(view.get_batch(range(len(view)))).items():
            column = view.column(name)
            assert (type(column), column.dtype, plain(column)) == (type(want), want.dtype, plain(want)), name
            assert view.lengths(name).tolist() == [len(x) if type(x) is list else 1 for x in plain(want)], (
                name
            )
    assert [step["id"] for step in steps] == episodes.column("id")[steps.column("__episode__")].tolist()


def test_optional_values_and_wrong_schemas(tmp_path):
    records = [{"ok": [1], "n": [3]}, {"ok": [0]}]
    prepare(tmp_path, group(ok=tensor("bool"), n=tensor("int8")), {"train": [records]})
    dataset = tfd.TFDSDataset(tmp_path, features=["n"])
    assert (dataset.column("ok").dtype, dataset.column("n", default=-1).tolist()) == (bool, [3, -1])
    with pytest.raises(tfd.SchemaError, match=r"record 1 .*'n'"):
        dataset.column("n")
    (tmp_path / "features.json").write_text(json.dumps(group(ok=tensor("float32"))))
    with pytest.raises(tfd.SchemaError, match=r"record 0 .*'ok'.*float32"):
        tfd.TFDSDataset(tmp_path).column("ok")


def test_split_on_a_feature(robot):
    episodes, halves = tfd.TFDSDataset(robot, "train+test"), {"a": 0.5, "b": 0.5}
    with pytest.raises(tfd.SchemaError, match="on="):
        episodes.split(halves)
    parts = episodes.split(halves, on="id")
    assert sorted(n for part in parts.values() for n in part.column("id")) == sorted(episodes.column("id"))
    for name, steps in episodes.steps().split(halves, on="id").items():
        assert len(steps) == len(parts[name].steps())


def test_bad_arguments(robot):
    episodes = tfd.TFDSDataset(robot)
    for options in ({"metadata": "x"}, {"goal": "x"}, {"goal": {"code": 1}}, {"goal_within": 2}):
        with pytest.raises(tfd.Error, match=r"'x'|goal"):
            episodes.steps(**options)
    for view in (episodes, episodes.steps()):
        with pytest.raises(tfd.SchemaError, match="no single feature 'seen'"):
            view.column("seen")


def test_a_real_episode(samples, tmp_path):
    episodes = tfd.TFDSDataset(
        shutil.copytree(samples / "tfds/bridge_dataset/1.0.0", tmp_path / "copy"), "all"
    )
    steps = episodes.steps({"action": [0, 1]}, metadata="episode_metadata", goal="observation/image_0")
    whole = list(episodes)
    for name in ("action", "is_last"):
        want = np.concatenate([episode["steps"][name] for episode in whole])
        np.testing.assert_array_equal(steps.column(name), want, strict=True)
    step = steps[len(steps) - 5]
    assert plain(step["episode_metadata"]) == plain(whole[-1]["episode_metadata"])
    frames = whole[-1]["steps"]["observation"]["image_0"]
    np.testing.assert_array_equal(step["__goal__"]["observation"]["image_0"], frames[step["__goal_step__"]])


def test_goals_are_frozen(robot):
    steps = tfd.TFDSDataset(robot).steps({"code": 0}, goal="seen", seed=7)
    drawn = []
    for epoch in (0, 1):
        steps.set_epoch(epoch)
        drawn.append([int(step["__goal_step__"]) for step in steps])
    assert drawn == [[1, 3, 3, 4, 4, 0, 1, 2, 2, 1, 2, 3, 3], [1, 2, 4, 4, 4, 0, 2, 2, 2, 3, 2, 3, 3]]


def goals_of(batches):
    names = ("__episode__", "__step__", "__goal_step__")
    return sorted(
        row for batch in batches for row in zip(*(batch[name].tolist() for name in names), strict=True)
    )


@pytest.mark.parametrize("within", [None, 2])
def test_goals_cover_the_future_whoever_reads(robot, within):
    episodes = tfd.TFDSDataset(robot, "train[:2]+test+train[2:]")
    steps = episodes.steps({"code": 0}, goal=["seen/text"], goal_within=within)
    batches = list(tfd.Loader(steps, 15, epochs=40))
    assert set(goals_of(batches)) == {
        (number, step, goal)
        for number, length in enumerate(episodes.lengths("steps").tolist())
        for step in range(length)
        for goal in range(step + 1, length)[:within] or [step]
    }
    numbers = 10 * episodes.column("id")[batches[0]["__episode__"]] + batches[0]["__goal_step__"]
    assert batches[0]["__goal__"]["seen"]["text"].tolist() == [b"text %d" % n for n in numbers]
    ranks = [batch for rank in range(3) for batch in tfd.Loader(steps, 1, rank=rank, world_size=3, epochs=2)]
    assert goals_of(ranks) == goals_of(batches[:2])


def test_a_goal_can_be_resized(robot):
    steps = tfd.TFDSDataset(robot).steps({"seen/image": 0}, goal="seen/image")
    batch = steps.decode_images({"__goal__/seen/image": tfd.image.Decode()}).get_batch([0, 7])
    assert plain(batch) == plain(steps.get_batch([0, 7]))


@pytest.mark.parametrize("build", ["auto", "never"])
def test_a_slice_needs_only_its_shards(robot, tmp_path, build):
    whole = shutil.copytree(robot, tmp_path / "whole")
    tfd.prebuild(whole)
    if build == "never":
        tfd.prebuild(robot)
    (robot / SHARD).unlink()
    ours, theirs = (tfd.TFDSDataset(folder, "train[5:]", build=build) for folder in (robot, whole))
    assert plain(list(ours)) == plain(list(theirs))
    assert_right(pickle.loads(pickle.dumps(ours)))
    for views in ((ours, theirs), (ours.steps(), theirs.steps())):
        first, second = (tfd.Sampler(view, 1, shuffle="stream").state_dict() for view in views)
        assert (first, type(first["dataset"])) == (second, str)
    with pytest.raises(tfd.InputError, match=SHARD):
        tfd.TFDSDataset(robot, "train[3:]", build=build)


FORMER = """
    e16419b7f3c81a3c 49cb5d3720b58015 a3d85150b643e24e 46132d795cc4179d 6bfd4862d25934eb
    b7705f500b99108a 76e2d532c515ac0f 4d01635d042d4620 538bed1af941e17d 47d9fa3b8e3b8e2e
    8e498edbc4db01bb d1bbe170895320f6 b786d281d4b459f6 633d7e7a333b4547 837e54d7a2400179
"""


def named_views(folder):
    for split in ("train", "train[5:]", "test+train[:2]+train[:0]", "train[1:6]", "train[:0]+test"):
        episodes = tfd.TFDSDataset(folder, split)
        yield from (episodes, episodes.steps(), tfd.concat([episodes.steps()[1:], episodes.steps()]))


def test_states_that_name_the_whole_split_still_load(tmp_path):
    folder = robot_at(tmp_path)
    for view, name in zip(named_views(folder), FORMER.split(), strict=True):
        sampler = tfd.Sampler(pickle.loads(pickle.dumps(view)), 1)
        sampler.load_state_dict(sampler.state_dict() | {"dataset": name, "position": 1})
        assert sampler.state_dict()["position"] == 1
        with pytest.raises(tfd.InputError, match="another order"):
            sampler.load_state_dict(sampler.state_dict() | {"dataset": "0" * 16})


def test_no_advice_to_pass_an_argument_that_it_lacks(tmp_path):
    with pytest.raises(tfd.SchemaError, match="Choose TFDS examples by a feature"):
        tfd.TFDSDataset(robot_at(tmp_path)).drop(["a"])
