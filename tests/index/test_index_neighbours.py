"""An index, its lock and its journal among other files: links, FIFOs, other readers' globs, large folders."""

import json
import os
import pickle
import shutil
import socket
import time
from pathlib import Path

import pytest

import tfd
from tests.support import (
    ROOT,
    assert_holds,
    example,
    run_python,
    start_python,
    write_keyed,
    write_records,
    write_shards,
)
from tests.support.remote import KEYS, shard
from tests.support.tar import write_tar
from tfd import TFRecordRandomAccess
from tfd._index import lock
from tfd._util.cancel import Cancelled, CancelToken, cancellation
from tfd.cli import main

TOY = ROOT / "tests/data/steps-index-v1"


def link_farm(source, target):
    return shutil.copytree(source, target, copy_function=os.symlink)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_lock(path, host):
    path.write_text(json.dumps({"host": host, "pid": os.getpid(), "heartbeat": time.time()}))


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    "name, write", [("a.tfrecord", write_keyed), ("a.tar", lambda p, k: write_tar(p, k + ".x"))]
)
def test_a_rebuild_replaces_a_link_and_not_its_target(tmp_path, name, write, named):
    (tmp_path / "a").mkdir()
    write(tmp_path / "a" / name, "x")
    index = Path(tfd.Dataset(tmp_path / "a").index_file)
    before, copy = contents(tmp_path / "a"), link_farm(tmp_path / "a", tmp_path / "b")
    (copy / name).unlink()
    write(copy / name, "y")
    assert tfd.Dataset(copy, index_file=copy / index.name if named else None).key(0) == "y"
    assert not (copy / index.name).is_symlink()
    assert contents(tmp_path / "a") == before


def test_a_linked_companion_is_replaced(tmp_path):
    original = shutil.copytree(TOY, tmp_path / "a")
    assert main(["prebuild", str(original), "--force"]) == 0
    for path in original.glob("*.steps-*"):
        os.truncate(path, 100)
    before, copy = contents(original), link_farm(original, tmp_path / "b")
    assert main(["prebuild", str(copy)]) == 0
    assert {path.is_symlink() for path in copy.glob("*.steps-*")} == {False}
    assert contents(original) == before


def test_a_linked_lock_is_not_waited_for(tmp_path):
    write_lock(tmp_path / "theirs", "elsewhere")
    path = write_keyed(tmp_path / "data" / "a.tfrecord", "x")
    path.with_name("a.index.lock").symlink_to(tmp_path / "theirs")
    run_python("import sys, tfd; tfd.Dataset(sys.argv[1])", path, timeout=60)
    assert sorted(os.listdir(path.parent)) == ["a.index", "a.tfrecord"]
    assert "elsewhere" in (tmp_path / "theirs").read_text()


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_only_regular_files_are_opened(tmp_path, make):
    folder = shutil.copytree(TOY, tmp_path / "toy", ignore=shutil.ignore_patterns("*.index"))
    write_keyed(tmp_path / "a.tfrecord", "x")
    write_keyed(tmp_path / "b.tfrecord", "y")
    names = ["a.index", "b.index.lock", "z_unified_tot2.index", ".a.index.journal-00000000.tfd-tmp"]
    odd = [*(tmp_path / name for name in names), folder / "toy-train_unified_tot2.steps-bd8d8e66.index"]
    for path in odd:
        make(path)
    code = """
        import sys, tfd, tfd.cli
        for name in "ab":
            path = f"{sys.argv[1]}/{name}.tfrecord"
            assert len(tfd.Dataset(path)) == 1 and tfd.cli.main(["verify", path]) == 0
        assert tfd.cli.main(["prebuild", "--prune", path]) == tfd.cli.main(["prebuild", sys.argv[2]]) == 0
        assert tfd.cli.main(["prebuild", path, "--index-file", sys.argv[1] + "/a.index"]) == 1
    """
    run_python(code, tmp_path, folder, timeout=60)
    assert all(path.exists() and not path.is_file() for path in odd)


def test_a_wait_for_another_host_is_announced_without_logging_set_up(tmp_path):
    write_lock(tmp_path / "a.index.lock", "node7")
    with start_python(
        "import sys, tfd; tfd.Dataset(sys.argv[1])", write_keyed(tmp_path / "a.tfrecord", "x")
    ) as waiter:
        line = waiter.stderr.readline()
        (tmp_path / "a.index.lock").unlink()
        assert f"process {os.getpid()} on host 'node7'" in line and "a.index.lock" in line
        assert (waiter.stderr.read(), waiter.wait()) == ("", 0)


@pytest.mark.parametrize("quiet, warnings", [(60, 0), (0, 1)])
def test_a_wait_for_a_local_builder_is_announced_only_if_long(tmp_path, monkeypatch, caplog, quiet, warnings):
    monkeypatch.setattr(lock, "QUIET_SECONDS", quiet)
    path = tmp_path / "a.index.lock"
    write_lock(path, socket.gethostname())
    moves = iter([int, int, path.unlink])
    monkeypatch.setattr(time, "sleep", lambda seconds: next(moves)())
    with lock.try_lock(str(tmp_path / "a.index")) as mine:
        assert not mine
    assert [record.levelname for record in caplog.records] == ["WARNING"] * warnings


def test_a_wait_can_be_cancelled(tmp_path):
    write_lock(tmp_path / "a.index.lock", "elsewhere")
    cancelled = CancelToken()
    cancelled.set()
    token = cancellation.set(cancelled)
    try:
        with pytest.raises(Cancelled), lock.try_lock(str(tmp_path / "a.index")):
            pass
    finally:
        cancellation.reset(token)


def test_an_index_without_the_underscore_is_used_until_it_is_stale(tmp_path):
    paths, keys = write_shards(tmp_path, name="part-{:05d}")
    new = Path(TFRecordRandomAccess(tmp_path).index_file)
    old = new.rename(new.with_name(new.name[1:]))
    assert TFRecordRandomAccess(tmp_path, build="never").index_file == str(old)
    write_keyed(paths[2], "x")
    assert_holds(TFRecordRandomAccess(tmp_path), [*keys[:8], "x"])
    assert sorted(tmp_path.iterdir()) == [new, *paths]


def test_companions_get_the_underscore_too(tmp_path):
    folder = shutil.copytree(TOY, tmp_path / "toy", ignore=shutil.ignore_patterns("*.index"))
    info = json.loads((folder / "dataset_info.json").read_text())
    for split in info["splits"]:
        split["filepathTemplate"] = "{DATASET}-{SPLIT}-{SHARD_X_OF_Y}"
    (folder / "dataset_info.json").write_text(json.dumps(info))
    for path in folder.glob("*.tfrecord-*"):
        path.rename(folder / path.name.replace(".tfrecord", ""))
    assert main(["prebuild", str(folder)]) == 0
    assert [path.name[0] for path in folder.glob("*.index")] == ["_"] * 4


def test_a_published_index_without_the_underscore_is_used_and_updated(tmp_path, monkeypatch, log):
    fs, url = pytest.importorskip("fsspec").filesystem("memory"), f"memory://{tmp_path.name}"
    fs.pipe(f"{url}/part-0", shard())
    assert main(["prebuild", url]) == 0
    fs.mv(f"{url}/_part-0.index", f"{url}/part-0.index")
    monkeypatch.setenv("TFD_CACHE_DIR", str(tmp_path))
    log("scanning")
    assert_holds(TFRecordRandomAccess(url, build="never"), KEYS)
    assert main(["prebuild", url]) == 0 and log("scanning") == []
    fs.pipe(f"{url}/part-0", shard("xy"))
    assert main(["prebuild", url]) == 0
    monkeypatch.setenv("TFD_CACHE_DIR", str(tmp_path / "other"))
    assert_holds(TFRecordRandomAccess(url, build="never"), "xy")
    assert sorted(map(os.path.basename, fs.ls(url, detail=False))) == ["part-0", "part-0.index"]


@pytest.mark.parametrize("name", ["s-{:04d}.tfrecord", "s.tfrecord-{:04d}"])
def test_indexing_one_small_shard_does_not_list_a_large_folder(tmp_path, monkeypatch, name):
    paths, _ = write_shards(tmp_path, 1000, 1, name)
    seen, scandir = [], os.scandir

    class Counted:
        def __init__(self, path):
            self.entries = scandir(path)

        def __enter__(self):
            return (seen.append(entry) or entry for entry in self.entries)

        def __exit__(self, *_):
            self.entries.close()

    monkeypatch.setattr(os, "scandir", Counted)
    assert len(tfd.Dataset(paths[500])) == 1
    assert 0 < len(seen) < 500
    assert len(os.listdir(tmp_path)) == 1001


@pytest.mark.parametrize("taken", [False, True])
def test_a_refused_index_says_what_differs(tmp_path, taken):
    a, b, c = (write_records(tmp_path / f"{n}.tfrecord", [example(key=n, id=n * 2)]) for n in "abc")
    if taken:
        tfd.Dataset([a, c])
        with pytest.raises(tfd.StaleIndexError, match="another list of files"):
            tfd.Dataset([a, b], build="never")
    assert main(["prebuild", str(a), str(b), "--key", "id"]) == 0
    with pytest.raises(tfd.StaleIndexError, match="key feature 'id', not for 'key'"):
        TFRecordRandomAccess([a, b], build="never")
    assert len(tfd.Dataset([a, b], key=None, build="never")) == 2


@pytest.mark.parametrize("other", [{}, {"key": "k"}])
def test_an_index_prebuilt_for_another_key_serves_a_dataset_by_position(tmp_path, other):
    record = example(id="i", **other)
    write_records(tmp_path / "a.tfrecord", [record])
    assert main(["prebuild", str(tmp_path), "--key", "id"]) == 0
    dataset = tfd.Dataset(tmp_path, build="never")
    for reader in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert reader.raw(0) == record
        with pytest.raises(tfd.SchemaError, match="built for key='id'"):
            reader.key(0)
    assert tfd.Dataset(tmp_path, key="id", build="never").key(0) == "i"
    assert len(os.listdir(tmp_path)) == 2


def test_a_build_starts_again_if_a_rival_removes_its_temporary_file(tmp_path, monkeypatch):
    _, keys = write_shards(tmp_path)
    replace = os.replace

    def remove_first(source, target):
        monkeypatch.setattr(os, "replace", replace)
        os.remove(source)
        replace(source, target)

    monkeypatch.setattr("tfd._index.derived.is_local_disk", lambda path: True)
    monkeypatch.setattr(os, "replace", remove_first)
    assert_holds(TFRecordRandomAccess(tmp_path), keys)
    assert os.replace is replace
