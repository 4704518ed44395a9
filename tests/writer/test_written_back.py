"""Feature lists that were read are written back as they were stored."""

import pickle

import numpy as np
import pytest

import tfd
from tfd.pb2 import SequenceExample

SPEC = {
    "xy": tfd.FixedLenSequenceFeature([2], "float32"),
    "n": tfd.FixedLenSequenceFeature([], "int64"),
    "word": tfd.FixedLenSequenceFeature([], "string"),
    "words": tfd.VarLenFeature("string"),
    "blank": tfd.VarLenFeature("string"),
}


def messages(path):
    ds = tfd.Dataset(path)
    return [SequenceExample.FromString(ds.raw(n)) for n in range(len(ds))]


@pytest.fixture
def ds(tmp_path):
    with tfd.TFRecordWriter(tmp_path / "in.tfrecord") as writer:
        for n in range(2):
            lists = {
                "xy": np.full((3, 2), n / 2),
                "n": [n, 5],
                "word": ["a", ""],
                "words": [["a"], ["b", "c"]],
            }
            writer.write({}, lists | {"blank": [np.empty(0, object)] * n})
    return tfd.Dataset(tmp_path / "in.tfrecord", SPEC)


def through_torch(ds):
    pytest.importorskip("torch")
    import tfd.torch

    return next(iter(tfd.torch.DataLoader(ds, 2, shuffle=False)))


BATCHES = {
    "plain": lambda ds: ds.get_batch([0, 1]),
    "pickled": lambda ds: pickle.loads(pickle.dumps(ds.get_batch([0, 1]))),
    "mapped": lambda ds: ds.map(lambda s: s | {"xy": s["xy"] * 1}).get_batch([0, 1]),
    "ragged": lambda ds: ds.map(dict, ragged=["xy", "n", "word"]).get_batch([0, 1]),
    "concat": lambda ds: tfd.concat([ds[:1], ds[1:]]).get_batch([0, 1]),
    "torch": through_torch,
    "mapped torch": lambda ds: through_torch(ds.map(dict)),
}


@pytest.mark.parametrize("how", ["samples", "view", *BATCHES])
def test_feature_lists_keep_their_steps_and_type(ds, tmp_path, how):
    if how == "view":
        ds.map(dict).write(tmp_path / "out/a")
    else:
        with tfd.ShardedWriter(tmp_path / "out/a") as writer:
            if how == "samples":
                for sample in ds:
                    writer.write(sample)
            else:
                batch = BATCHES[how](ds)
                writer.write_batch({name: batch[name] for name in SPEC})
    assert messages(tmp_path / "out") == messages(tmp_path / "in.tfrecord")


def test_what_has_lost_its_steps_is_a_plain_feature(ds, tmp_path):
    assert type(ds[0]["xy"].sum()) is np.float32
    ds.map(lambda s: {"mean": s["xy"].mean(0), "first": s["xy"][0]}).write(tmp_path / "out/a")
    assert set(messages(tmp_path / "out")[0].context.feature) == {"mean", "first"}


def test_empty_lists_do_not_become_floats(ds, tmp_path):
    with tfd.TFRecordWriter(path := tmp_path / "out.tfrecord") as writer:
        writer.write_batch(ds.map(lambda s: {"tags": []}, ragged="tags").get_batch([0, 1]))
    assert tfd.Dataset(path, {"tags": tfd.VarLenFeature("string")})[0] == {"tags": []}
