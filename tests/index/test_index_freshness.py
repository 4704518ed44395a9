"""When the index is rebuilt, how much is rescanned, and what a stale or damaged index may do."""

import os
from pathlib import Path

import pytest

import tfd
from tests.support import (
    assert_holds,
    example,
    flip,
    frame,
    keyed,
    value_of,
    write_keyed,
    write_records,
    write_shards,
)
from tfd import TFRecordRandomAccess


def shift_mtime(path, seconds):
    info = os.stat(path)
    os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns + seconds * 10**9))


def rewrite_unnoticed(path, payloads):
    """Other content with the same size, inode and mtime."""
    info = os.stat(path)
    data = b"".join(map(frame, payloads))
    assert len(data) == info.st_size
    with open(path, "r+b") as file:
        file.write(data)
    os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns))


def test_built_once_in_the_constructor(tmp_path, log):
    paths, keys = write_shards(tmp_path)
    TFRecordRandomAccess(tmp_path)
    assert sorted(log("scanning")) == list(map(str, paths))
    assert_holds(TFRecordRandomAccess(tmp_path), keys)
    assert log("scanning") == []


@pytest.mark.parametrize("seconds", [3600, -3600])
def test_another_mtime_alone_forces_nothing(tmp_path, log, seconds):
    paths, keys = write_shards(tmp_path)
    TFRecordRandomAccess(tmp_path)
    log("building")
    for path in paths:
        shift_mtime(path, seconds)
    assert_holds(TFRecordRandomAccess(tmp_path), keys)
    assert log("building") == []


def test_rewritten_at_once_with_the_same_size(tmp_path, io):
    # The rewrite often falls in the same tick of the file system's clock.
    for keys in ["abc", "cba"] * 15:
        assert_holds(TFRecordRandomAccess(write_keyed(tmp_path / "a.tfrecord", keys), io=io), "abc")
    assert sorted(os.listdir(tmp_path)) == ["a.index", "a.tfrecord"]


@pytest.mark.parametrize("change", ["append", "shorten", "first", "last"])
def test_only_the_changed_shard_is_rescanned(tmp_path, log, change):
    paths, keys = write_shards(tmp_path, 3, 1000)
    index_file = TFRecordRandomAccess(tmp_path).index_file
    old = keys[1000:2000]
    new = {
        "append": [*old, "more"],
        "shorten": old[:-1],
        "first": ["k999-9999", *old[1:]],
        "last": [*old[:-1], "k999-9999"],
    }[change]
    shift_mtime(write_keyed(paths[1], new), 5)
    with pytest.raises(tfd.StaleIndexError, match="tfd prebuild"):
        TFRecordRandomAccess(tmp_path, build="never")
    log("scanning")
    reader = TFRecordRandomAccess(tmp_path)
    assert log("scanning") == [str(paths[1])]
    assert reader.index_file == index_file
    assert_holds(reader, keys[:1000] + new + keys[2000:])


@pytest.mark.parametrize("name", ["s-003.tfrecord", "s-001b.tfrecord", "a.tfrecord"])
def test_only_a_new_shard_is_scanned(tmp_path, log, name):
    _, keys = write_shards(tmp_path)
    TFRecordRandomAccess(tmp_path)
    log("scanning")
    added = write_keyed(tmp_path / name, ["new"])
    assert_holds(TFRecordRandomAccess(tmp_path), [*keys, "new"])
    assert log("scanning") == [str(added)]
    dataset = tfd.Dataset(tmp_path)
    assert [dataset.raw(i) for i in range(len(dataset))] == list(tfd.read_records(tmp_path))


@pytest.mark.parametrize("gone", [0, 2])
def test_nothing_is_scanned_when_a_shard_goes(tmp_path, log, gone):
    paths, keys = write_shards(tmp_path)
    TFRecordRandomAccess(tmp_path)
    log("scanning")
    paths[gone].unlink()
    assert_holds(TFRecordRandomAccess(tmp_path), [key for key in keys if not key.startswith(f"k00{gone}")])
    assert log("scanning") == []


def test_a_hidden_duplicate_returns_when_its_rival_goes(tmp_path):
    write_records(tmp_path / "a.tfrecord", [example(key="x", n=1)])
    write_records(tmp_path / "b.tfrecord", [example(key="x", n=2)])
    with pytest.warns(tfd.DataWarning):
        assert TFRecordRandomAccess(tmp_path).get_feature("x", "n") == 2
    write_keyed(tmp_path / "b.tfrecord", "y")
    assert TFRecordRandomAccess(tmp_path).get_feature("x", "n") == 1


def test_check_fresh_false_leaves_it_to_the_read(tmp_path, log, io):
    path = write_keyed(tmp_path / "a.tfrecord", "abc")
    TFRecordRandomAccess(path)
    log("building")
    shift_mtime(write_keyed(path, "cba"), 5)
    reader = TFRecordRandomAccess(path, check_fresh=False, io=io)
    assert log("building") == []
    with pytest.raises(tfd.StaleIndexError, match=r"a\.tfrecord"):
        reader.get_raw("a")


@pytest.mark.parametrize("verify", [True, False])
def test_a_change_under_an_open_reader_never_gives_another_record(tmp_path, io, verify):
    path = write_keyed(tmp_path / "a.tfrecord", "abc")
    reader = TFRecordRandomAccess(path, io=io, verify=verify)
    dataset = tfd.Dataset(path, io=io, verify=verify)
    assert reader.get_raw("a") == dataset.raw(0) == keyed("a")
    rewrite_unnoticed(path, map(keyed, "cba"))
    for read in [
        lambda: reader.get_raw("a"),
        lambda: reader.get_record("a"),
        lambda: reader.get_feature("a", "value"),
        lambda: reader.get_feature_list("a", "value"),
        lambda: dataset.raw(0),
    ]:
        with pytest.raises(tfd.StaleIndexError):
            read()
    reader.rebuild_index()
    assert_holds(reader, "abc")


def test_a_change_in_the_middle_is_caught_at_the_read(tmp_path, io):
    payloads = [bytes(300_000), b"first", b"other", bytes(300_000)]
    path = write_records(tmp_path / "a.tfrecord", payloads)
    shift_mtime(path, -3600)
    tfd.Dataset(path)
    rewrite_unnoticed(path, payloads[::-1])
    with pytest.raises(tfd.StaleIndexError):
        tfd.Dataset(path, io=io).raw(1)


def test_an_open_reader_outlives_a_rebuild_by_another(tmp_path, io):
    _, keys = write_shards(tmp_path)
    reader = TFRecordRandomAccess(tmp_path, io=io)
    TFRecordRandomAccess(tmp_path).rebuild_index()
    assert_holds(reader, keys)


def check_by_key(folder, keys):
    reader = TFRecordRandomAccess(folder)
    assert [reader.get_feature(key, "value") for key in keys] == list(map(value_of, keys))
    assert "absent" not in reader
    assert (len(reader), reader.get_keys()) == (len(keys), keys)


def check_by_position(folder, keys):
    dataset = tfd.Dataset(folder)
    assert [dataset.raw(i) for i in range(len(dataset))] == list(map(keyed, keys))
    assert [dataset.key(i) for i in range(len(keys))] == keys
    assert dataset.positions(keys).tolist() == list(range(len(keys)))


@pytest.mark.parametrize("check", [check_by_key, check_by_position])
@pytest.mark.parametrize("damage", ["flip", "cut", "zero"])
@pytest.mark.parametrize("records, places", [(5, 150), (1500, 12)])
def test_a_damaged_index_gives_right_results(tmp_path, check, damage, records, places):
    paths, keys = write_shards(tmp_path, 2, records)
    index = Path(TFRecordRandomAccess(tmp_path).index_file)
    good = index.read_bytes()
    for at in range(0, len(good), len(good) // places | 1):
        for file in set(tmp_path.iterdir()) - set(paths):
            file.unlink()
        index.write_bytes({"flip": good, "cut": good[:at], "zero": good[:at].ljust(len(good), b"\0")}[damage])
        if damage == "flip":
            flip(index, at, 1 << at % 8)
        try:
            check(tmp_path, keys)
        except Exception as error:
            raise AssertionError(f"{damage} at byte {at} of {len(good)}") from error


def test_a_rebuild_takes_nothing_from_a_damaged_index(tmp_path):
    paths, keys = write_shards(tmp_path, 2, 300)
    index = Path(TFRecordRandomAccess(tmp_path).index_file)
    good = index.read_bytes()
    write_keyed(paths[1], ["new"])
    for at in range(64, len(good), len(good) // 30):
        index.unlink()
        index.write_bytes(good)
        flip(index, at)
        check_by_key(tmp_path, [*keys[:300], "new"])


def test_a_cut_index_under_build_never_is_an_error(tmp_path):
    write_shards(tmp_path)
    index_file = TFRecordRandomAccess(tmp_path).index_file
    os.truncate(index_file, os.path.getsize(index_file) // 2)
    with pytest.raises(tfd.StaleIndexError, match="tfd prebuild"):
        TFRecordRandomAccess(tmp_path, build="never")
