"""Checks that hold for every kind of server. `put(name, data)` stores a file there and returns its URL."""

import gzip
import os
import pickle
import random
import traceback

import pytest

import tfd
from tests.support import example, frame, keyed, value_of
from tests.support import tar as tar_support
from tests.support.rlds import robot_at
from tests.support.tfds_metadata import plain

KEYS = [f"k{n:03d}" for n in range(40)]
SPEC = {"key": tfd.FixedLenFeature([], "bytes")}


def shard(keys=KEYS):
    return b"".join(frame(keyed(key)) for key in keys)


def noise(count=40, size=10_000, seed=0):
    rng = random.Random(seed)
    return [example(key=f"k{n:03d}", blob=rng.randbytes(size)) for n in range(count)]


def framed(records):
    return b"".join(map(frame, records))


def archive(keys=KEYS, size=0):
    return tar_support.members(*(f"{key}.jpg" for key in keys), size=size) + tar_support.END


def keys_of(batches):
    return [key.decode() for batch in batches for key in batch["key"]]


def check_tfrecord_readers(put, suffix, **how):
    pack = gzip.compress if suffix else bytes
    put(f"d/s-0.tfrecord{suffix}", pack(shard(KEYS[:25])))
    url = put(f"d/s-1.tfrecord{suffix}", pack(shard(KEYS[25:]))).replace("s-1", "s-{0..1}")
    reader = pickle.loads(pickle.dumps(tfd.TFRecordRandomAccess(url, **how)))
    assert reader.get_keys() == KEYS
    assert reader.get_raw("k030") == keyed("k030")
    assert keys_of([reader.get_batch(KEYS[::-3], SPEC)]) == KEYS[::-3]
    dataset = tfd.Dataset(url, SPEC, **how)
    assert dataset.raw(-1) == keyed(KEYS[-1])
    assert keys_of([dataset.get_batch([])]) == []
    assert [sample["key"].decode() for sample in dataset] == KEYS
    assert sorted(keys_of(tfd.Loader(dataset, 10))) == KEYS
    assert list(tfd.read_records(url, **how)) == list(map(keyed, KEYS))
    scan = tfd.read_tfrecords(url, features=SPEC, **how)
    assert keys_of(scan) == KEYS
    units = pickle.loads(pickle.dumps(scan.list_shards()))
    assert [key for unit in units for key in keys_of(scan.read_shard(unit))] == KEYS
    split = tfd.read_tfrecords(url, features=SPEC, split_files=True, target_shard_bytes=500, **how)
    assert keys_of(split) == KEYS
    assert "key" in tfd.infer_features(url, **how)


def check_tar_readers(put, suffix, **how):
    url = put(f"t.tar{suffix}", (gzip.compress if suffix else bytes)(archive()))
    reader = pickle.loads(pickle.dumps(tfd.TarRandomAccess(url, **how)))
    assert reader["k007"] == tar_support.record("k007", "jpg")
    dataset = tfd.Dataset(url, **how)
    assert list(dataset) == [tar_support.sample(key, "jpg") for key in KEYS]
    assert sorted(key for batch in tfd.Loader(dataset, 10) for key in batch["__key__"]) == KEYS


def check_tfds(put, folder, **how):
    robot_at(folder)
    urls = [put(f"robot/{path.name}", path.read_bytes()) for path in folder.iterdir()]
    local, remote = tfd.TFDSDataset(folder), tfd.TFDSDataset(urls[0].rpartition("/")[0], **how)
    assert [plain(remote[n]["id"]) for n in range(len(remote))] == list(range(7))
    windows = {"action": range(3), "seen/image": [-1, 0]}
    ours, theirs = pickle.loads(pickle.dumps(remote.steps(windows))), local.steps(windows)
    assert plain(ours.get_batch([12, 0, 6])) == plain(theirs.get_batch([12, 0, 6]))
    assert plain(ours[3]) == plain(theirs[3])
    scan = tfd.read_tfds(urls[0].rpartition("/")[0], **how)
    assert [plain(episode["id"]) for episode in scan] == list(range(7))


def check_fork(put, **how):
    url = put("a.tfrecord", shard())
    reader = tfd.TFRecordRandomAccess(url, **how)
    assert reader.get_raw("k001") == keyed("k001")
    if (pid := os.fork()) == 0:
        try:
            assert keys_of([reader.get_batch(KEYS[::4], SPEC)]) == KEYS[::4]
            assert len(list(tfd.read_records(url, **how))) == len(KEYS)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert value_of("k002") in reader.get_raw("k002")


def check_changed(put, **how):
    """A record that is replaced, and one that is cut off, in each kind of file."""
    others = [key.replace("k", "x") for key in KEYS]
    for name, make, pack in [
        ("c.tfrecord", shard, bytes),
        ("cz.tfrecord.gz", shard, gzip.compress),
        ("c.tar", archive, bytes),
        ("cz.tar.gz", archive, gzip.compress),
    ]:
        for after in (others, KEYS[:3]):
            dataset = tfd.Dataset(put(name, pack(make(KEYS))), **how)
            put(name, pack(make(after)))
            with pytest.raises(tfd.StaleIndexError, match=name):
                dataset[30]
            with pytest.raises(tfd.StaleIndexError, match=name):
                dataset.get_batch([5, 30])


def told(error):
    """All that a traceback or a debugger's first look shows of an error."""
    return (
        "".join(traceback.format_exception(type(error), error, None)) + repr(error) + repr(error.__context__)
    )


def replace_pauses(monkeypatch, sleep):
    """Call `sleep` in place of each pause between tries, on a thread or on the event loop."""

    async def sleep_on_loop(seconds):
        sleep(seconds)

    monkeypatch.setattr("tfd._storage.remote.retry.sleep", sleep)
    monkeypatch.setattr("tfd._storage.remote.retry.sleep_on_loop", sleep_on_loop)
