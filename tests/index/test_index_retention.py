"""Superseded indexes go, and those that a reader or another list of files needs stay or come back."""

import os
import pickle
import shutil
from pathlib import Path

import pytest

import tfd
from tests.support import write_keyed, write_shards
from tests.support.remote import shard
from tests.support.tar import write_tar
from tfd._index import retention
from tfd.cli import main


def indexes(folder):
    return sorted(str(path) for path in folder.rglob("*index") if not path.is_dir())


def add(folder, number, name="s-{:03d}.tfrecord"):
    path = folder / name.format(number)
    return write_tar(path, f"{number}.x") if name.endswith(".tar") else write_keyed(path, [str(number)])


def keys(dataset):
    return [dataset.key(i) for i in range(len(dataset))]


@pytest.mark.parametrize("rolling", [False, True])
@pytest.mark.parametrize("name", ["s-{:03d}.tfrecord", "s-{:03d}.tar", "part-{:05d}", "day{:02d}/a.tfrecord"])
def test_a_changing_folder_keeps_one_index(tmp_path, log, name, rolling):
    paths = [add(tmp_path, 0, name), add(tmp_path, 1, name)]
    tfd.Dataset(f"{tmp_path}/**/*")
    log("scanning")
    for number in range(2, 13):
        paths.append(add(tmp_path, number, name))
        if rolling and "/" not in name:
            paths.pop(0).unlink()
        dataset = tfd.Dataset(f"{tmp_path}/**/*")
        assert indexes(tmp_path) == [dataset.index_file]
        assert (len(dataset), log("scanning")) == (len(paths), [str(paths[-1])])


def test_each_glob_of_a_folder_keeps_its_own(tmp_path, log):
    for number in range(12):
        for split in ("de", "en"):
            add(tmp_path, number, split + "-{:03d}.tfrecord")
        for builds in (3, 0) if number else ():
            opened = [tfd.Dataset(f"{tmp_path}/{start}*", key=None) for start in ("de", "en", "")]
            assert len(log("building")) == builds
            assert indexes(tmp_path) == sorted(dataset.index_file for dataset in opened)


def test_subsets_other_keys_and_named_indexes_stay(tmp_path):
    paths, _ = write_shards(tmp_path)
    kept = [
        tfd.Dataset(paths[:2]),
        tfd.Dataset(paths[0]),
        tfd.Dataset(paths, key="value"),
        tfd.Dataset(paths, index_file=tmp_path / "mine_unified.index"),
    ]
    tfd.Dataset(tmp_path)
    add(tmp_path, 3)
    assert main(["prebuild", str(tmp_path), "--prune"]) == 0
    assert indexes(tmp_path) == sorted(each.index_file for each in [*kept, tfd.Dataset(tmp_path)])


@pytest.mark.parametrize("options", [{}, {"build": "never"}, {"build": "never", "key": None}])
def test_readers_of_a_superseded_index_go_on_without_scanning(tmp_path, log, options):
    write_shards(tmp_path)
    expected = list(map(tfd.Dataset(tmp_path).raw, range(12)))
    live, closed = tfd.Dataset(tmp_path, **options), tfd.Dataset(tmp_path, **options)
    saved = pickle.dumps(live)
    closed.close()
    for number, reader in enumerate([lambda: live, lambda: closed, lambda: pickle.loads(saved)]):
        for step in (3, 4):
            add(tmp_path, 2 * number + step)
            latest = tfd.Dataset(tmp_path).index_file
        assert indexes(tmp_path) == [latest]
        log("scanning")
        assert list(map(reader().raw, range(12))) == expected
        assert log("scanning") == []


def test_build_never_does_not_scan_to_restore_an_index(tmp_path):
    paths, _ = write_shards(tmp_path)
    tfd.Dataset(tmp_path)
    add(tmp_path, 3)
    tfd.Dataset(tmp_path)
    write_keyed(paths[0], "x")
    for files in (paths, paths[1:]):
        with pytest.raises(tfd.StaleIndexError, match="tfd prebuild"):
            tfd.Dataset(files, build="never")


def test_a_pickled_reader_whose_shard_and_index_are_gone_says_so(tmp_path):
    paths, _ = write_shards(tmp_path)
    saved = pickle.dumps(tfd.Dataset(tmp_path))
    paths[0].unlink()
    tfd.Dataset(tmp_path)
    with pytest.raises(tfd.StaleIndexError, match="s-000"):
        pickle.loads(saved)


def test_a_folder_of_links_leaves_the_originals_index(tmp_path):
    write_shards(tmp_path / "a")
    index = tfd.Dataset(tmp_path / "a").index_file
    add(shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=os.symlink), 3)
    latest = tfd.Dataset(tmp_path / "b").index_file
    assert indexes(tmp_path) == [index, latest]


@pytest.mark.parametrize("published", [False, True])
def test_the_cache_keeps_one_index_of_a_remote_folder(tmp_path, monkeypatch, published):
    fs, url = pytest.importorskip("fsspec").filesystem("memory"), f"memory://{tmp_path.name}"
    fs.pipe(f"{url}/s-0.tfrecord", shard("0"))
    for number in "1234":
        fs.pipe(f"{url}/s-{number}.tfrecord", shard(number))
        if published:
            monkeypatch.setenv("TFD_CACHE_DIR", str(tmp_path / "publisher"))
            assert main(["prebuild", url]) == 0
        monkeypatch.setenv("TFD_CACHE_DIR", str(tmp_path / "reader"))
        dataset = tfd.Dataset(url, build="never" if published else "auto")
    assert keys(dataset) == list("01234")
    assert len(os.listdir(Path(dataset.index_file).parent)) == 1 + published


def test_prune_removes_indexes_without_lineage_and_those_of_deleted_files(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(retention, "plan", lambda request, path: (None, []))
        add(tmp_path, 0)
        for number in range(1, 4):
            add(tmp_path, number)
            tfd.Dataset(tmp_path)
    tfd.Dataset(write_keyed(tmp_path / "gone.tfrecord", "x"))
    (tmp_path / "gone.tfrecord").unlink()
    old = indexes(tmp_path)
    (tmp_path / "theirs_unified_tot2.index").write_bytes(pickle.dumps({}))
    add(tmp_path, 4)
    latest = tfd.Dataset(tmp_path).index_file
    assert len(indexes(tmp_path)) == 6
    assert main(["prebuild", str(tmp_path), "--prune"]) == 0
    assert indexes(tmp_path) == [latest, str(tmp_path / "theirs_unified_tot2.index")]
    lines = capsys.readouterr().out.splitlines()
    assert sorted(line.removeprefix("Removed: ") for line in lines if line.startswith("Removed")) == old
    assert main(["prebuild", str(tmp_path), "--prune", "--index-file", str(tmp_path / "x")]) == 2
