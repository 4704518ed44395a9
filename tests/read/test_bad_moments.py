"""Indexes that are replaced, stale or damaged; inputs that could go unnoticed; forks at bad moments."""

import os
import pickle
import shutil

import pytest

import tfd
from tests.support import cut, example, flip, keyed, run_python, write_keyed, write_records, write_shards


def two_keys(path, count=5000):
    return write_records(path, [example(key=f"k{i}", id=f"i{i}") for i in range(count)])


def test_prebuild_ends_when_the_index_of_another_key_is_damaged(tmp_path):
    path = two_keys(tmp_path / "d.tfrecord")
    index = tfd.TFRecordRandomAccess(path).index_file
    flip(index, os.path.getsize(index) // 2)
    run_python("import runpy; runpy.run_module('tfd', run_name='__main__')",
               "prebuild", path, "--key", "id", timeout=5)  # fmt: skip


def test_a_read_ends_when_the_indexes_of_two_keys_are_damaged(tmp_path):
    path = two_keys(tmp_path / "d.tfrecord")
    for key in ("key", "id"):
        index = tfd.TFRecordRandomAccess(path, key).index_file
        flip(index, os.path.getsize(index) // 4)
    code = """
        import sys, tfd
        reader = tfd.TFRecordRandomAccess(sys.argv[1], "id")
        assert all(reader.get_raw(f"i{i}") for i in range(5000))
    """
    run_python(code, path, timeout=5)


def test_a_lock_that_is_a_broken_link_does_not_spin(tmp_path):
    path = write_keyed(tmp_path / "d.tfrecord", "abc")
    (tmp_path / "d.index.lock").symlink_to(tmp_path / "gone")  # As `cp -rs` during a build leaves it.
    run_python("import sys, tfd; tfd.Dataset(sys.argv[1])", path, timeout=5)


def test_a_copy_of_a_reader_uses_the_cached_index_not_the_stale_one_beside_the_data(tmp_path, monkeypatch):
    path = write_keyed(tmp_path / "d.tfrecord", "ab")
    tfd.TFRecordRandomAccess(path)
    write_keyed(path, "abc")
    real_open = os.open

    def read_only(name, flags, *rest, **more):
        if flags & os.O_CREAT and str(name).startswith(str(tmp_path)):
            raise PermissionError(13, "Permission denied", name)
        return real_open(name, flags, *rest, **more)

    monkeypatch.setattr(os, "open", read_only)
    reader, dataset = tfd.TFRecordRandomAccess(path), tfd.Dataset(path)
    assert reader.get_raw("c") == keyed("c")
    copy = pickle.loads(pickle.dumps(reader))
    try:
        length = len(pickle.loads(pickle.dumps(dataset)))
    except tfd.StaleIndexError as error:
        length = error
    assert (copy.get_raw("c"), length) == (keyed("c"), 3)


def test_an_unpickled_dataset_reads_nothing_from_changed_files(tmp_path):
    path = write_keyed(tmp_path / "d.tfrecord", "ab")
    state = pickle.dumps(tfd.Dataset(path))
    write_keyed(path, "xyz")
    with pytest.raises(tfd.StaleIndexError):
        pickle.loads(state).raw(0)


def test_a_dataset_copied_over_an_open_one_gives_no_other_record(tmp_path, io):
    dataset = tfd.Dataset(write_keyed(tmp_path / "a" / "d.tfrecord", "abc"), io=io)
    assert dataset.raw(0) == keyed("a")
    tfd.Dataset(write_keyed(tmp_path / "b" / "d.tfrecord", "cba"))
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)  # In place, as `cp -r b/. a` does.
    with pytest.raises(tfd.StaleIndexError):
        assert dataset.raw(0) == keyed("a")


def test_fork_during_another_threads_first_get_record(tmp_path):
    code = """
        import os, signal, sys, threading, time, tfd
        reader = tfd.TFRecordRandomAccess(sys.argv[1])
        sys.setswitchinterval(1e-5)
        thread = threading.Thread(target=reader.get_record, args=("a",))
        thread.start()
        while "tfd.pb2" not in sys.modules and thread.is_alive():
            time.sleep(0)
        if (pid := os.fork()) == 0:
            signal.alarm(3)
            os._exit(reader.get_record("a") is None)
        status = os.waitpid(pid, 0)[1]
        assert status == 0, f"the child's wait status is {status}"
    """
    run_python(code, write_keyed(tmp_path / "d.tfrecord", "abc"))


def test_a_shard_without_suffix_and_with_a_damaged_first_header_is_not_left_out(tmp_path):
    paths, _ = write_shards(tmp_path, name="part-r-{:05d}")
    flip(paths[1], 0)
    with pytest.raises(tfd.CorruptDataError):
        tfd.Dataset(tmp_path)


def test_a_broken_link_among_numbered_shards_is_not_left_out(tmp_path):
    paths, _ = write_shards(tmp_path, name="train-{:05d}-of-00003")
    paths[1].unlink()
    paths[1].symlink_to(tmp_path / "gone")
    with pytest.raises((OSError, tfd.InputError)):
        tfd.Dataset(tmp_path)


@pytest.mark.filterwarnings("ignore::tfd.DataWarning")
def test_a_slice_finds_a_key_that_is_repeated_outside_it(tmp_path):
    view = tfd.Dataset(write_keyed(tmp_path / "d.tfrecord", "abca"))[:2]
    assert view.positions([view.key(0)]).tolist() == [0]


def test_shards_indexed_in_a_later_folder_are_not_scanned_again(tmp_path, log):
    old = write_keyed(tmp_path / "b" / "x.tfrecord", "ab")
    tfd.Dataset(old)
    new = write_keyed(tmp_path / "a" / "y.tfrecord", "cd")
    log("scanning")
    tfd.Dataset([new, old])
    assert log("scanning") == [str(new)]


@pytest.mark.filterwarnings("ignore::tfd.DataWarning")
def test_a_copied_dataset_with_skipped_damage_keeps_its_index(tmp_path):
    path = write_keyed(tmp_path / "a" / "d.tfrecord", "abc")
    cut(path, 5)
    os.utime(path, (1, 1))
    tfd.Dataset(path, on_corrupt="skip")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    assert len(tfd.Dataset(tmp_path / "b", on_corrupt="skip", build="never")) == 2


def test_an_index_file_that_is_one_of_the_shards_is_refused(tmp_path):
    write_keyed(tmp_path / "a.tfrecord", "ab")
    empty = write_records(tmp_path / "b.tfrecord", [])
    with pytest.raises(tfd.InputError):
        tfd.Dataset(tmp_path, index_file=empty)
    assert empty.read_bytes() == b""


def test_read_records_notices_a_file_cut_between_records_while_it_reads(tmp_path):
    path = write_records(tmp_path / "d.tfrecord", [bytes(1008)] * 4000)
    records = tfd.read_records(path)
    next(records)
    os.truncate(path, 1024 * 2000)
    with pytest.raises(tfd.Error):
        list(records)
