"""A user's own object in Loader, concat and mix."""

import gzip
import time

import numpy as np
import pytest

import tfd
from tests.support import example, write_records


class Items:
    def __init__(self, length=40, bad=None):
        self.length, self.bad = length, bad

    def __len__(self):
        return self.length

    def __getitem__(self, position):
        if position == self.bad:
            raise ValueError("unreadable")
        return {"n": position}


class Batches:
    __init__, __len__ = Items.__init__, Items.__len__

    def get_batch(self, positions):
        if self.bad in positions:
            raise ValueError("unreadable")
        return {"n": positions}


def numbers(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


@pytest.mark.parametrize("kind", [Items, Batches])
@pytest.mark.parametrize("shuffle, workers", [(True, 0), ("stream", 1)])
def test_a_loader_has_the_order_and_state_of_a_sampler(kind, shuffle, workers):
    sampler = tfd.Sampler(kind(), 4, shuffle=shuffle)
    first = next(iter(sampler))
    assert sampler.state_dict()["dataset"] is None
    with tfd.Loader(kind(), 4, shuffle=shuffle, workers=workers) as loader:
        assert next(iter(loader))["n"].tolist() == first.tolist()
        assert loader.state_dict() | {"dataset": None} == sampler.state_dict()
        loader.load_state_dict(sampler.state_dict())
        sampler.load_state_dict(sampler.state_dict())
        assert numbers(loader) == np.concatenate(list(sampler)).tolist()


@pytest.mark.parametrize("kind", [Items, Batches])
def test_errors_name_the_sample_and_can_be_skipped(kind):
    with pytest.raises(ValueError, match="unreadable"):
        list(tfd.Loader(kind(bad=7), 4))
    with pytest.warns(tfd.DataWarning, match=f"sample 7 of the {kind.__name__}"):
        batches = list(tfd.Loader(kind(bad=7), 4, on_error="skip"))
    assert sorted(n for b in batches for n in b["n"][b["__mask__"]]) == [n for n in range(40) if n != 7]


@pytest.mark.parametrize("kind", [Items, Batches])
def test_with_files_that_are_read_ahead(tmp_path, kind):
    path = tmp_path / "a.tfrecord"
    write_records(path, [example(n=n) for n in range(40, 60)])
    (packed := tmp_path / "b.tfrecord.gz").write_bytes(gzip.compress(path.read_bytes()))
    ds = tfd.Dataset(packed, {"n": tfd.FixedLenFeature([], "int64")})
    both = tfd.concat([kind(), ds]).map(lambda sample: {"n": -sample["n"]})
    assert numbers(tfd.Loader(both, 4, shuffle=False)) == list(range(0, -60, -1))
    assert sorted(numbers(tfd.Loader(tfd.mix([kind(), ds], [2, 1]), 4))) == list(range(60))


def test_one_thread_at_a_time_calls_it():
    class Seeking(Items):
        def __getitem__(self, position):
            self.at = position
            time.sleep(0.0005)
            return {"n": self.at}

    assert numbers(tfd.Loader(Seeking(), 4, shuffle=False, threads=4)) == list(range(40))


def test_refusals():
    class Short(Batches):
        def get_batch(self, positions):
            return {"n": positions[1:]}

    with pytest.raises(tfd.InputError, match="a row for each of 4"):
        list(tfd.Loader(Short(), 4))
    for wrong in ("a.tfrecord", {"n": [1]}, iter([1]), 3):
        with pytest.raises(TypeError, match="takes positions"):
            tfd.concat([wrong])
    with pytest.raises(tfd.SchemaError, match="no keys"):
        tfd.concat([Items()]).key(0)
