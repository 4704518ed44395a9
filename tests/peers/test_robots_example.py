"""examples/robots.py and its page of the manual, against the same steps in tf.data and TFDS."""

import json
import re
import runpy
import shutil
import sys

import numpy as np
import pytest

import tfd
from benchmarks.harness import prepared, robot_mix
from benchmarks.harness.suite import Context
from tests.support import ROOT

tf = pytest.importorskip("tensorflow")
pytest.importorskip("tensorflow_datasets")

EXAMPLE = str(ROOT / "examples/robots.py")
example = runpy.run_path(EXAMPLE)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return prepared.robots(Context(data=tmp_path_factory.mktemp("robots"), scale=0.001))


def check_against_tf_data(root, name):
    ours = iter(example["steps_of"](name, root))
    lengths = []
    for episode in robot_mix.trajectories(root, name).as_numpy_iterator():
        lengths.append(length := len(episode["action"]))
        for at in range(length):
            step = next(ours)
            assert step["action"].dtype == np.float32
            np.testing.assert_allclose(step["action"], episode["action"][at], atol=1e-5)
            assert np.array_equal(step["action_mask"], episode["action_mask"][at])
            assert step["instruction"] == episode["instruction"][at]
            for camera in ("primary", "wrist"):
                assert list(step["image"].get(camera, [b"", b""])) == list(episode[camera][at])
            assert step["goal"]["primary"] in list(episode["primary"][min(at + 1, length - 1) :, -1])
    assert next(ours, None) is None
    stored = tfd.TFDSDataset(name, data_dir=root).lengths("steps")
    assert 0 < sum(lengths) < stored[np.nonzero(lengths)].sum()
    return lengths


@pytest.mark.parametrize("name", robot_mix.ROBOTS)
def test_each_robot_has_the_values_of_tf_data(root, name):
    assert 0 in check_against_tf_data(root, name)  # An episode without an instruction.


def test_the_bridge_sample_has_the_values_of_tf_data(samples, tmp_path):
    shutil.copytree(samples / "tfds/bridge_dataset", tmp_path / "bridge_dataset")
    check_against_tf_data(tmp_path, "bridge_dataset")


def test_the_mix_has_one_shape_the_weights_and_the_pixels_of_tensorflow(root):
    ds = example["robot_mix"](root)
    files = tfd.mix([example["steps_of"](name, root) for name in robot_mix.ROBOTS], [3, 2, 1])
    crop = tfd.image.RandomResizedCrop(224, scale=(0.8, 1), ratio=(0.9, 1.1), box="box")
    boxed = files.decode_images({"image/primary": crop})
    boxes = np.array([boxed[row]["box"] for row in range(12)], int)
    batch = ds.get_batch(range(12))
    assert np.bincount(batch["robot"]).tolist() == [6, 4, 2]

    def check(pixels, file, box=(0, 0, 256, 256)):
        top, left, height, width = box
        whole = tf.io.decode_jpeg(file, dct_method="INTEGER_ACCURATE")
        part = whole[top : top + height, left : left + width]
        assert np.abs(tf.image.resize(part, pixels.shape[:2], antialias=True) - pixels).max() < 2

    for row in range(12):
        step, alone = files[row], ds.get_batch([row])
        assert alone["image"]["primary"].shape == (1, 2, 224, 224, 3)
        assert alone["image"]["wrist"].shape == (1, 2, 128, 128, 3)
        assert alone["action"].shape == alone["action_mask"].shape == (1, 8, 14)
        check(batch["goal"]["primary"][row], step["goal"]["primary"], boxes[row, 0, 2:6])
        for at in (0, 1):
            check(batch["image"]["primary"][row, at], step["image"]["primary"][at], boxes[row, 0, 2:6])
            if batch["has_wrist"][row]:
                check(batch["image"]["wrist"][row, at], step["image"]["wrist"][at])
    assert batch["image"]["wrist"].any(axis=(1, 2, 3, 4)).tolist() == (batch["robot"] > 0).tolist()


def test_a_stopped_run_goes_on_with_the_same_batches(root, tmp_path, monkeypatch, capsys):
    def run(checkpoint, steps):
        options = [str(root), str(tmp_path / checkpoint), "--steps", str(steps), "--batch-size", "4"]
        monkeypatch.setattr(sys, "argv", ["robots.py", *options])
        runpy.run_path(EXAMPLE, run_name="__main__")
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    whole = run("whole.json", 5)
    assert run("parts.json", 2) + run("parts.json", 3) == whole
    assert len({line["loss"] for line in whole}) == 5


def test_the_manual_runs(root, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(root))
    names = {}
    for code in re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/guides/robots.md").read_text(), re.S | re.M
    ):
        exec(code, names)
    assert names["batch"]["image"]["wrist"].shape == (8, 2, 224, 224, 3)
    assert names["batch"]["action"].shape == (8, 8, 16)
