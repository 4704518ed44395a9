"""`map_steps` against the same changes made to whole episodes."""

import pickle

import numpy as np
import pytest

import tfd
from tests.support.rlds import robot_at
from tests.support.tfds_metadata import flat, plain
from tests.tfds.test_tfds_steps import WINDOWS, from_episodes


@pytest.fixture
def robot(tmp_path):
    return robot_at(tmp_path / "robot")


def test_a_chain_equals_its_whole_episodes(robot):
    ds = tfd.TFDSDataset(robot, "test+train")
    m = ds.map_steps(
        lambda s: {
            "action": s["action"] * 2,
            "t": ["a"] * len(s["action"]),
            "__keep__": np.arange(len(s["action"])) != 1,
        },
        ["action", "seen"],
    )
    m = m.map_steps(lambda s: {"u": s["seen/text"], "__keep__": np.arange(len(s["t"])) != 0}, ["t", "seen"])
    w = WINDOWS | {"t": [0, 1], "u": 0}
    assert len(m.steps(w))
    assert [flat(plain(s)) for s in pickle.loads(pickle.dumps(m.steps(w)))] == from_episodes(m, w)
