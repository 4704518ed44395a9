"""Threads, fork, spawn, pickling and limits on descriptors. Whatever could crash runs in a subprocess."""

import copy
import multiprocessing
import pickle
import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import tfd
from tests.support import assert_holds, example, keyed, run_python, write_keyed, write_records, write_shards
from tfd import TFRecordRandomAccess

# Threads that read without pause from more shards than the pool holds, until finish().
BUSY = """
    import os, random, signal, sys, threading, time, tfd
    sys.setswitchinterval(1e-4)
    reader = tfd.TFRecordRandomAccess(sys.argv[1], io=sys.argv[2], file_pool_size=2)
    stop, failures, counts = threading.Event(), [], [0] * 3

    def check(key):
        assert reader.get_feature(key, "blob") == bytes([key]) * (200_000 if key % 2 else 10)

    def work(n):
        try:
            while not stop.is_set():
                check(random.randrange(24))
                counts[n] += 1
        except BaseException as error:
            failures.append(error)
            raise

    def finish():
        while not failures and min(counts) == 0:
            time.sleep(0.01)
        stop.set()
        for thread in threads:
            thread.join()
        assert not failures

    threads = [threading.Thread(target=work, args=(n,), daemon=True) for n in range(3)]
    for thread in threads:
        thread.start()
"""


@pytest.fixture
def blobs(tmp_path):
    for shard in range(6):
        keys = range(4 * shard, 4 * shard + 4)
        records = [example(key=key, blob=bytes([key]) * (200_000 if key % 2 else 10)) for key in keys]
        write_records(tmp_path / f"{shard}.tfrecord", records)
    return tmp_path


def test_threads(tmp_path, io):
    _, keys = write_shards(tmp_path, 8, 100)
    reader, dataset = TFRecordRandomAccess(tmp_path, io=io, file_pool_size=2), tfd.Dataset(tmp_path, io=io)
    records = list(map(keyed, keys))

    def work(seed):
        positions = random.Random(seed).choices(range(len(keys)), k=1000)
        return all(reader.get_raw(keys[i]) == dataset.raw(i) == records[i] for i in positions)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.parametrize("action, times", [("close", 300), ("rebuild_index", 10)])
def test_close_or_rebuild_during_reads(blobs, io, action, times):
    code = f"""
    for _ in range({times}):
        reader.{action}()
        time.sleep(0.0002)
    finish()
    """
    run_python(BUSY + code, blobs, io)


def test_fork_during_reads(blobs, io):
    code = """
    for round in range(20):
        pid = os.fork()
        if pid == 0:
            signal.alarm(20)
            for key in range(24):
                check(key)
            reader.close()
            check(1)
            os._exit(0)
        check(round)
        assert os.waitpid(pid, 0)[1] == 0
        if round % 2:
            reader.close()
    finish()
    """
    run_python(BUSY + code, blobs, io)


def test_spawn(tmp_path, io):
    _, keys = write_shards(tmp_path)
    reader, view = TFRecordRandomAccess(tmp_path, io=io), tfd.Dataset(tmp_path, io=io)[::-1]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(reader.get_raw, keys)) == list(map(keyed, keys))
        assert list(pool.map(view.raw, range(12))) == list(map(keyed, keys[::-1]))


def test_pickles_are_small_and_scan_nothing(tmp_path, io, log):
    paths, keys = write_shards(tmp_path, 3, 2000)
    reader, dataset = TFRecordRandomAccess(tmp_path, io=io), tfd.Dataset(tmp_path, io=io)
    assert_holds(reader, keys)
    log("scanning")
    for thing in (reader, dataset, dataset[5:]):
        assert len(pickle.dumps(thing)) < 900 + 2 * sum(len(str(path)) for path in paths)
    assert_holds(pickle.loads(pickle.dumps(reader)), keys)
    assert pickle.loads(pickle.dumps(dataset[5:])).raw(0) == keyed(keys[5])
    assert copy.deepcopy(dataset).key(-1) == keys[-1]
    assert log("scanning") == []


def test_a_pickle_keeps_its_files_and_options(tmp_path, monkeypatch):
    write_records(tmp_path / "data" / "b.tfrecord", [example(id="x")])
    monkeypatch.chdir(tmp_path)
    reader = TFRecordRandomAccess("data/*.tfrecord", "id", "mine")
    reader.close()
    pickled = pickle.dumps(reader)
    write_records(tmp_path / "data" / "a.tfrecord", [example(id="y")])
    monkeypatch.chdir(tmp_path / "data")
    assert pickle.loads(pickled).get_keys() == ["x"]
    assert not (tmp_path / "data" / "mine").exists()


def test_an_unpickled_dataset_does_not_renumber_changed_data(tmp_path):
    path = write_keyed(tmp_path / "a.tfrecord", "abc")
    pickled = pickle.dumps(tfd.Dataset(path)[1:])
    write_keyed(path, "wxyz")
    with pytest.raises(tfd.StaleIndexError):
        pickle.loads(pickled).raw(0)


def test_many_shards_with_few_descriptors(tmp_path):
    write_shards(tmp_path, 500, 2)
    code = """
        import resource, sys, tfd
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        folder = sys.argv[1]
        records = list(tfd.read_records(folder))
        assert len(records) == 1000
        readers = []
        for options in [{"max_workers": 128}, {"io": "mmap"}, {"io": "pread"}, {"use_pread": True}]:
            reader = tfd.TFRecordRandomAccess(folder, **options)
            assert [reader.get_raw(key) for key in reader] == records
            readers.append(reader)
        for io in ["auto", "mmap", "pread"]:
            dataset = tfd.Dataset(folder, io=io)
            assert [dataset.raw(i) for i in range(1000)] == records
            open(sys.executable, "rb").close()  # the program can still open files of its own
    """
    run_python(code, tmp_path)
