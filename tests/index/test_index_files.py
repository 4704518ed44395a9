"""Where the index goes: its name, other files of that name, the cache folder, moved data."""

import os
import pickle
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

import tfd
from tests.support import assert_holds, example, run_python, write_keyed, write_records, write_shards
from tests.support.tar import write_tar
from tfd import TFRecordRandomAccess
from tfd.cli import main

FOREIGN = {"pickle": pickle.dumps({"a": {"file": "a", "offset": 0, "length": 1}}), "text": b"0 19\n19 21\n"}


@pytest.mark.parametrize(
    "names, index",
    [
        (["train.tfrecord"], "train.index"),
        (["train.v2.tfrecord"], "train.v2.index"),
        (["train-00000-of-00001"], "_train-00000-of-00001.index"),
        (["a.tfrecord-00000-of-00001"], "a.index"),
        (["part-0", "part-1"], "_part-0_unified_tot2.index"),
        (["b.tfrecord", "a.tfrecord"], "a_unified_tot2.index"),
        ([f"{i:05d}_of_00002.tfrecord" for i in (0, 1, 2)], "all3.index"),
        ([f"{i:05d}_of_00002.tfrecord" for i in (0, 2)], "00000_of_00002_unified_tot2.index"),
        (["00000_of_00001.tfrecord", "00001_of_00002.tfrecord"], "00000_of_00001_unified_tot2.index"),
    ],
)
def test_name(tmp_path, names, index):
    reader = TFRecordRandomAccess([write_keyed(tmp_path / name, [name]) for name in names])
    assert reader.index_file == str(tmp_path / index)
    assert sorted(os.listdir(tmp_path)) == sorted([*names, index])


def test_shards_with_one_stem_keep_their_own_indexes(tmp_path, log):
    shards = {key: write_keyed(tmp_path / f"m.tfrecord-0000{i}-of-00002", key) for i, key in enumerate("ab")}
    for builds in (2, 0):
        for key, path in shards.items():
            assert_holds(TFRecordRandomAccess(path), [key])
        assert len(log("building")) == builds


def test_file_lists_with_one_name_keep_their_own_indexes(tmp_path, log):
    a, b, c = (write_keyed(tmp_path / f"{key}.tfrecord", key) for key in "abc")
    for builds in (2, 0):
        assert_holds(TFRecordRandomAccess([a, b]), "ab")
        assert_holds(TFRecordRandomAccess([a, c]), "ac")
        assert len(log("building")) == builds


def test_key_features_keep_their_own_indexes(tmp_path, log):
    path = write_records(tmp_path / "a.tfrecord", [example(key="a", id="b"), example(key="b", id="a")])
    for builds in (2, 0):
        assert TFRecordRandomAccess(path, "key").get_feature("a", "id") == b"b"
        assert TFRecordRandomAccess(path, "id").get_feature("a", "id") == b"a"
        assert len(log("building")) == builds


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_file_with_the_name_is_left_alone(tmp_path, log, kind):
    path = write_keyed(tmp_path / "a.tfrecord", "xy")
    (tmp_path / "a.index").write_bytes(FOREIGN[kind])
    for builds in (1, 0):
        reader = TFRecordRandomAccess(path)
        assert_holds(reader, "xy")
        assert len(log("building")) == builds
    assert Path(reader.index_file).parent == tmp_path
    reader.rebuild_index()
    assert (tmp_path / "a.index").read_bytes() == FOREIGN[kind]


@pytest.mark.parametrize("opener", [TFRecordRandomAccess, tfd.Dataset])
@pytest.mark.parametrize("kind", FOREIGN)
def test_an_explicit_foreign_index_file_is_an_error(tmp_path, opener, kind):
    path = write_keyed(tmp_path / "a.tfrecord", "xy")
    (tmp_path / "theirs").write_bytes(FOREIGN[kind])
    with pytest.raises(tfd.Error, match="theirs"):
        opener(path, index_file=tmp_path / "theirs")
    assert (tmp_path / "theirs").read_bytes() == FOREIGN[kind]


def test_data_is_never_overwritten_by_its_index(tmp_path):
    path = write_keyed(tmp_path / "a.index", "xy")
    before = path.read_bytes()
    assert_holds(TFRecordRandomAccess(path), "xy")
    with pytest.raises(tfd.Error):
        TFRecordRandomAccess(path, index_file=path)
    assert path.read_bytes() == before


def test_explicit_index_file(tmp_path, log):
    paths, keys = write_shards(tmp_path / "data")
    for builds in ([str(tmp_path / "mine")], []):
        reader = TFRecordRandomAccess(paths, index_file=tmp_path / "mine")
        assert log("building") == builds
        assert_holds(reader, keys)
    assert reader.index_file == str(tmp_path / "mine")
    assert sorted((tmp_path / "data").iterdir()) == paths


def test_an_explicit_index_of_other_data_never_gives_its_records(tmp_path):
    TFRecordRandomAccess(write_keyed(tmp_path / "a.tfrecord", "ab"), index_file=tmp_path / "mine")
    other = write_keyed(tmp_path / "b.tfrecord", "cd")
    with pytest.raises(tfd.Error):
        TFRecordRandomAccess(other, index_file=tmp_path / "mine", build="never")


@pytest.mark.parametrize("move", [os.rename, lambda a, b: shutil.copytree(a, b, copy_function=shutil.copy)])
def test_moved_or_copied_data_keeps_its_index(tmp_path, log, move, io):
    _, keys = write_shards(tmp_path / "old")
    TFRecordRandomAccess(tmp_path / "old").close()
    log("building")
    move(tmp_path / "old", tmp_path / "new")
    shutil.rmtree(tmp_path / "old", ignore_errors=True)
    reader = TFRecordRandomAccess(tmp_path / "new", io=io)
    assert_holds(reader, keys)
    assert log("building") == []
    assert os.fsencode(tmp_path) not in Path(reader.index_file).read_bytes()


def test_shards_in_several_folders_move_together(tmp_path):
    for key in "ab":
        write_keyed(tmp_path / "old" / key / "data.tfrecord", key)
    TFRecordRandomAccess(f"{tmp_path}/old/*/data.tfrecord")
    os.rename(tmp_path / "old", tmp_path / "new")
    assert_holds(TFRecordRandomAccess(f"{tmp_path}/new/*/data.tfrecord", build="never"), "ab")


def test_every_spelling_of_an_input_finds_the_index(tmp_path, monkeypatch):
    paths, keys = write_shards(tmp_path / "data")
    TFRecordRandomAccess(paths)
    (tmp_path / "mount").symlink_to("data")
    monkeypatch.chdir(tmp_path)
    for inputs in ["data", "./data/../data/*", "mount", paths[::-1]]:
        assert_holds(TFRecordRandomAccess(inputs, build="never"), keys)


@pytest.mark.parametrize(
    "first, second", [(tfd.Dataset, TFRecordRandomAccess), (TFRecordRandomAccess, tfd.Dataset)]
)
def test_one_index_serves_both_readers(tmp_path, first, second):
    _, keys = write_shards(tmp_path)
    first(tmp_path)
    assert len(second(tmp_path, build="never")) == len(keys)


@pytest.mark.filterwarnings("ignore::tfd.DataWarning")
@pytest.mark.parametrize("opener", [tfd.TarRandomAccess, tfd.Dataset])
def test_one_prebuild_serves_both_key_rules(tmp_path, log, opener):
    write_tar(tmp_path / "a.tar", "a.jpg", "a.seg.png")
    assert main(["prebuild", str(tmp_path)]) == 0
    assert len(log("scanning")) == 1
    assert [len(opener(tmp_path, key_rule=rule)) for rule in ("first_dot", "last_dot")] == [1, 2]
    assert log("scanning") == []


@pytest.mark.parametrize("opener", [TFRecordRandomAccess, tfd.Dataset])
def test_build_never_prints_the_command(tmp_path, cache_dir, log, opener):
    paths, _ = write_shards(tmp_path)
    with pytest.raises(tfd.StaleIndexError, match="tfd prebuild"):
        opener(tmp_path, build="never")
    assert log("scanning") == []
    assert sorted(tmp_path.iterdir()) == paths
    assert list(cache_dir.iterdir()) == []


@pytest.mark.parametrize("umask, mode", [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_umask(tmp_path, umask, mode):
    path = write_keyed(tmp_path / "a.tfrecord", "x")
    before = os.umask(umask)
    try:
        reader = TFRecordRandomAccess(path)
    finally:
        os.umask(before)
    assert stat.S_IMODE(os.stat(reader.index_file).st_mode) == mode


def test_size(tmp_path):
    _, keys = write_shards(tmp_path, 2, 4100)
    size = os.path.getsize(TFRecordRandomAccess(tmp_path).index_file)
    assert size <= sum(48 + len(key) for key in keys)


@pytest.fixture
def public():
    """A folder that every user can enter, which `tmp_path` is not."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o777)
        yield Path(name)


AS_A_USER = """
    import logging, os, sys, tfd
    warm, *folders = sys.argv[1:]
    # Do the imports first: the interpreter may live where only root can read.
    tfd.TFRecordRandomAccess(warm).get_keys()
    if os.getuid() == 0:
        os.setgroups([]); os.setgid(65534); os.setuid(65534)
    for build in ["auto", "never"]:
        for folder in folders:
            reader = tfd.TFRecordRandomAccess(folder, build=build)
            print(reader.index_file, *(reader.get_feature(key, "key").decode() for key in reader))
"""


@pytest.mark.parametrize("where", ["TFD_CACHE_DIR", "HOME"])
def test_read_only_folders_use_the_cache(tmp_path, public, where):
    write_shards(tmp_path)
    for name, keys in [("one", "ab"), ("two", "cd")]:
        write_keyed(public / name / "a.tfrecord", keys).chmod(0o444)
        (public / name).chmod(0o555)
    env = {"TFD_CACHE_DIR": "", "XDG_CACHE_HOME": "", where: str(public / "cache")}
    done = run_python(AS_A_USER, tmp_path, public / "one", public / "two", env=env)
    lines = [line.split() for line in done.stdout.splitlines()]
    assert [line[1:] for line in lines] == [["a", "b"], ["c", "d"]] * 2
    assert all(Path(line[0]).is_relative_to(public / "cache") for line in lines)
    assert os.listdir(public / "one") == ["a.tfrecord"]


@pytest.mark.parametrize("stale", [False, True])
def test_an_index_in_a_read_only_folder_is_used_while_fresh(tmp_path, public, stale):
    write_shards(tmp_path)
    path = write_keyed(public / "data" / "a.tfrecord", "ab")
    beside = TFRecordRandomAccess(path).index_file
    if stale:
        write_keyed(path, "abc")
    for file in path.parent.iterdir():
        file.chmod(0o444)
    path.parent.chmod(0o555)
    done = run_python(AS_A_USER, tmp_path, path.parent, env={"TFD_CACHE_DIR": str(public / "cache")})
    for line in done.stdout.splitlines():
        index, *keys = line.split()
        assert (index == beside, keys) == (not stale, list("abc" if stale else "ab"))
