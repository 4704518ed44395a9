"""`tfd.prebuild`, the command from Python."""

import os

import pytest

import tfd
from tests import support
from tests.support import rlds


def test_a_dataset(tmp_path):
    support.write_shards(tmp_path)
    (first,) = tfd.prebuild(tmp_path)
    assert (first.records, len(first.paths), first.key, first.built, first.split) == (
        12,
        3,
        "key",
        True,
        None,
    )
    assert tfd.TFRecordRandomAccess(tmp_path, build="never").index_file == first.index_file
    assert [tfd.prebuild(tmp_path, force=force)[0].built for force in (False, True)] == [False, True]
    (gone,) = tfd.prebuild(support.write_keyed(tmp_path / "other.tfrecord", "z"))
    os.remove(gone.paths[0])
    assert tfd.prebuild(tmp_path, prune=True)[0].pruned == (gone.index_file,)


def test_options(tmp_path):
    path = support.write_records(tmp_path / "a.tfrecord", [support.example(id=n) for n in range(3)])
    with pytest.warns(tfd.DataWarning, match="no record has the feature 'di'"):
        tfd.prebuild(path, key="di")
    support.flip(path, -1)
    with pytest.warns(tfd.DataWarning):
        (result,) = tfd.prebuild(path, key="id", index_file=tmp_path / "i", on_corrupt="skip", workers=1)
    assert (result.index_file, result.key, result.records) == (str(tmp_path / "i"), "id", 2)
    assert result.skipped_bytes
    for options in {"workers": 0}, {"prune": True, "index_file": tmp_path / "i"}, {"on_corrupt": "x"}:
        with pytest.raises(tfd.InputError, match=list(options)[-1]):
            tfd.prebuild(path, **options)
    with pytest.raises(tfd.InputError, match="empty"):
        tfd.prebuild([])


def test_a_tfds_directory(tmp_path, run):
    rlds.robot_at(folder := tmp_path / "robot")
    results = tfd.prebuild(folder)
    assert results
    for result in results:
        episodes = tfd.TFDSDataset(folder, result.split, build="never")
        assert (result.records, result.steps) == (len(episodes), len(episodes.steps()))
    with pytest.raises(tfd.InputError, match="do not apply"):
        tfd.prebuild(folder, key="id")
    refused = run("prebuild", folder, "--key", "id")
    assert refused.status == 2 and "--key and --on-corrupt do not apply" in refused.err


def test_a_shard_that_changed_only_in_its_middle_is_scanned_again(tmp_path):
    def write(name, key):
        keys = [b"first", key, b"last"]
        records = [{"key": name.encode() + each, "blob": bytes(40_000)} for each in keys]
        with tfd.TFRecordWriter(tmp_path / f"{name}.tfrecord") as writer:
            for record in records:
                writer.write(record)

    write("a", b"old")
    write("b", b"old")
    tfd.prebuild(tmp_path)
    write("b", b"new")
    os.utime(tmp_path / "b.tfrecord", (1, 1))
    assert [tfd.prebuild(tmp_path)[0].built for _ in range(2)] == [True, False]
    with tfd.Dataset(tmp_path, build="never") as ds:
        assert ds.positions(["aold", "bnew"]).tolist() == [1, 4]
