"""A tar file that changes under an open reader, while its members keep their names, sizes and times."""

import os
import pickle
import shutil

import pytest

import tfd
from tests.support import example, flip, offsets, run_python, write_records
from tfd import wds


def write(path, first=b"old", middle=b"old", prefix="k"):
    with wds.TarWriter(path) as writer:
        for number, value in enumerate([first, middle, middle, b"end"]):
            writer.write({"__key__": f"{prefix}{number}", "bin": value * 20_000})
    os.utime(path, (10**9, 10**9))
    return path


@pytest.fixture
def shard(tmp_path):
    (tmp_path / "data").mkdir()
    write(tmp_path / "data/0.tar", prefix="other")
    return write(tmp_path / "data/1.tar")


def reads(shard, io):
    reader, dataset = tfd.TarRandomAccess(shard.parent, io=io), tfd.Dataset(shard.parent, io=io)
    return [
        lambda: reader.get_feature("k1", "bin"),
        lambda: reader["k1"]["bin"],
        lambda: dataset[5]["bin"],
        lambda: dataset.get_batch([5])["bin"][0],
        lambda: pickle.loads(pickle.dumps(dataset))[5]["bin"],
    ]


@pytest.mark.parametrize("how", [os.replace, shutil.copy2])
def test_a_shard_replaced_before_its_first_read(tmp_path, shard, io, how):
    attempts = reads(shard, io)
    how(write(tmp_path / "new.tar", b"new", b"new"), shard)
    for read in attempts:
        with pytest.raises(tfd.StaleIndexError, match="1.tar"):
            read()


def test_a_shard_overwritten_after_it_was_read(tmp_path, shard, io):
    attempts = reads(shard, io)
    assert {read() for read in attempts} == {b"old" * 20_000}
    shutil.copy2(write(tmp_path / "new.tar", b"new", b"new"), shard)
    for read in attempts:
        with pytest.raises(tfd.StaleIndexError, match="1.tar"):
            read()


def test_a_newer_file_that_differs_only_in_its_middle(tmp_path, shard, io):
    attempts = reads(shard, io)
    os.replace(write(tmp_path / "new.tar", middle=b"new"), shard)
    os.utime(shard)
    for read in attempts:
        with pytest.raises(tfd.StaleIndexError, match="1.tar"):
            read()


@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize("how", ["touch", "chmod", "rsync -a"])
def test_the_same_bytes_are_no_change(tmp_path, shard, io, how, read_first):
    attempts = reads(shard, io)
    if read_first:
        [read() for read in attempts]
    if how == "rsync -a":
        os.replace(shutil.copy2(shard, tmp_path / "copy"), shard)
    else:
        os.utime(shard) if how == "touch" else os.chmod(shard, 0o400)
    assert {read() for read in attempts} == {b"old" * 20_000}


def test_a_forked_worker_checks_the_shard_that_it_opens(tmp_path, shard, io):
    code = """
        import os, sys, tfd
        dataset = tfd.Dataset(os.path.dirname(sys.argv[1]), io=sys.argv[3])
        dataset[0]
        os.replace(sys.argv[2], sys.argv[1])
        if os.fork() == 0:
            try:
                dataset[5]
            except tfd.StaleIndexError:
                print("stale", flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code, shard, write(tmp_path / "new.tar", b"new", b"new"), io).stdout == "stale\n"


def test_rebuilding_takes_the_new_file(tmp_path, shard, io):
    reader = tfd.TarRandomAccess(shard.parent, io=io)
    os.replace(write(tmp_path / "new.tar", middle=b"new"), shard)
    os.utime(shard)
    reader.rebuild_index()
    assert reader.get_feature("k1", "bin") == b"new" * 20_000


@pytest.mark.parametrize("kind", [tfd.StaleIndexError, FileNotFoundError])
def test_a_removed_shard(shard, io, kind):
    attempts = reads(shard, io)
    shard.unlink()
    for read in attempts:
        with pytest.raises(kind, match="open the dataset again.*1.tar"):
            read()


def test_a_damaged_record_is_named_by_number_and_key(tmp_path, io):
    records = [example(key=f"k{number}", value=bytes(40_000)) for number in range(5)]
    dataset = tfd.Dataset(path := write_records(tmp_path / "a.tfrecord", records), io=io)
    flip(path, offsets(records)[2] + 100)
    for read in (lambda: dataset[2], lambda: dataset.get_batch([1, 2]), lambda: dataset.raw(2)):
        with pytest.raises(tfd.CorruptDataError, match=r"a.tfrecord.*record 2 \(key 'k2'\)"):
            read()
