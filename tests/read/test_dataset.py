"""Reading by position, and in order."""

import os
import random

import numpy as np
import pytest

import tfd
from tests.support import example, keyed, write_keyed, write_records, write_shards


def raws(dataset):
    return [dataset.raw(i) for i in range(len(dataset))]


@pytest.fixture
def data(tmp_path, io):
    _, keys = write_shards(tmp_path)
    return tfd.Dataset(tmp_path, io=io), keys


def test_raw_and_key(data):
    dataset, keys = data
    assert len(dataset) == len(keys)
    for i in [*range(-12, 12), np.int64(3), np.uint32(4)]:
        assert (dataset.raw(i), dataset.key(i)) == (keyed(keys[i]), keys[i])


@pytest.mark.parametrize("position", [12, -13, 2**32, 2**63, 2**64, -(2**64)])
def test_out_of_range(data, position):
    for read in [data[0].raw, data[0].key, data[0][:].raw]:
        with pytest.raises(IndexError):
            read(position)


@pytest.mark.parametrize("position", [1.5, "1", None])
def test_a_position_is_an_integer(data, position):
    with pytest.raises(TypeError):
        data[0].raw(position)


def test_positions(data):
    dataset, keys = data
    positions = dataset.positions([keys[7], keys[0].encode(), keys[7]])
    assert (positions.dtype, positions.tolist()) == (np.int64, [7, 0, 7])
    assert dataset.positions(np.array(keys)).tolist() == list(range(12))
    assert (dataset.positions([]).dtype, dataset.positions([]).shape) == (np.int64, (0,))
    with pytest.raises(KeyError, match="absent"):
        dataset.positions([keys[0], "absent"])


def test_slices_act_as_those_of_a_list(data):
    rng = random.Random(0)
    bounds = [None, None, *range(-14, 15)]
    for _ in range(200):
        view, keys = data
        for _ in range(2):
            part = slice(rng.choice(bounds), rng.choice(bounds), rng.choice([None, 1, 2, 5, -1, -3]))
            view, keys = view[part], keys[part]
            assert isinstance(view, tfd.Dataset)
            assert raws(view) == list(map(keyed, keys))
            assert [view.key(i - len(keys)) for i in range(len(keys))] == keys
            assert view.positions(keys).tolist() == list(range(len(keys)))


def test_a_slice_hides_the_rest(data):
    dataset, keys = data
    view = dataset[2:8:2]
    for position in (3, -4):
        with pytest.raises(IndexError):
            view.raw(position)
    for outside in (0, 3, 8):
        with pytest.raises(KeyError, match=keys[outside]):
            view.positions([keys[outside]])


def test_any_payload(tmp_path, io):
    rng = random.Random(0)
    payloads = [b"\xff\xff", b"", b"", b"text", *(rng.randbytes(rng.randrange(3000)) for _ in range(1500))]
    payloads.insert(700, rng.randbytes(5_000_000))
    path = write_records(tmp_path / "a.tfrecord", payloads)
    assert raws(tfd.Dataset(path, io=io)) == list(tfd.read_records(path)) == payloads


def test_without_a_key_feature(tmp_path):
    dataset = tfd.Dataset(write_records(tmp_path / "a.tfrecord", [example(id=5), keyed("late")]))
    assert raws(dataset) == [example(id=5), keyed("late")]
    with pytest.raises(tfd.Error, match="key"):
        dataset.positions(["late"])


def test_a_named_key_feature(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [example(key="a", id=5), example(key="b", id=6)])
    assert tfd.Dataset(path).key(1) == "b"
    assert tfd.Dataset(path, key="id").key(1) == "6"
    assert tfd.Dataset(path, key="id").positions([6, "5"]).tolist() == [1, 0]
    assert tfd.Dataset(path).key(1) == "b"
    with pytest.raises(tfd.SchemaError, match="absent"):
        tfd.Dataset(path, key="absent")


def test_later_records_without_the_key_are_read_by_position(tmp_path, io):
    payloads = [keyed("a"), example(other=1), b"\xff", keyed("b")]
    dataset = tfd.Dataset(write_records(tmp_path / "a.tfrecord", payloads), io=io)
    assert raws(dataset) == payloads
    assert dataset.positions(["b", "a"]).tolist() == [3, 0]
    with pytest.raises(KeyError):
        dataset.positions([""])


@pytest.mark.filterwarnings("ignore::tfd.DataWarning")
def test_repeated_keys_keep_their_positions(tmp_path):
    dataset = tfd.Dataset(write_keyed(tmp_path / "a.tfrecord", "aba"))
    assert [dataset.key(i) for i in range(len(dataset))] == ["a", "b", "a"]
    assert dataset.positions(["a"]).tolist() == [2]


def test_read_records_is_an_iterator_and_needs_no_index(tmp_path, cache_dir):
    paths, keys = write_shards(tmp_path)
    records = tfd.read_records(tmp_path)
    assert next(records) == keyed(keys[0])
    assert list(records) == list(map(keyed, keys[1:]))
    assert list(records) == []
    assert not records.skipped
    assert sorted(tmp_path.iterdir()) == paths
    assert os.listdir(cache_dir) == []
