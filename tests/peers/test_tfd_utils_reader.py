"""The keyed reader side by side with that of tfd-utils."""

import inspect
import os
import random
import sys
from pathlib import Path

import pytest

import tfd
from tests.support import TFD_UTILS, assert_holds, entry, example, field, write_keyed, write_records


@pytest.fixture(scope="module")
def Theirs():
    sys.path.append(str(TFD_UTILS))
    try:
        return pytest.importorskip("tfd_utils.random_access").TFRecordRandomAccess
    finally:
        sys.path.remove(str(TFD_UTILS))


def open_theirs(Theirs, *args, **options):
    reader = Theirs(*args, use_multiprocessing=False, **options)
    reader._index = reader._build_index()  # what its first use does, less a one-second wait on the lock
    return reader


def test_signatures(Theirs):
    for name, method in inspect.getmembers(Theirs, inspect.isfunction):
        if name.startswith("_") and name != "__init__":
            continue
        theirs = list(inspect.signature(method).parameters.values())
        ours = list(inspect.signature(getattr(tfd.TFRecordRandomAccess, name)).parameters.values())
        assert [(p.name, p.default) for p in ours[1 : len(theirs)]] == [
            (p.name, p.default) for p in theirs[1:]
        ]


@pytest.mark.filterwarnings("ignore::tfd.DataWarning")
@pytest.mark.parametrize("kind", [str, int, float])
def test_same_answers(Theirs, tmp_path, io, kind):
    rng = random.Random(0)
    makers = {
        "blob": lambda: rng.randbytes(rng.randrange(50)),
        "n": lambda: rng.randint(-9, 2**62),
        "x": rng.random,
    }

    def record():
        number = rng.randint(-60, 60)  # few enough that keys repeat
        key = {str: f"é/{number}", int: number, float: number / 10}[kind]
        features = {name: [make() for _ in range(rng.randrange(3))] for name, make in makers.items()}
        return example(features, id=key) + field(1, entry("empty", field(3, b"")))

    paths = [write_records(tmp_path / f"{name}.tfrecord", [record() for _ in range(40)]) for name in "cab"]
    paths.append(write_records(tmp_path / "d.tfrecord", []))
    theirs = open_theirs(Theirs, paths, "id", tmp_path / "theirs")
    ours = tfd.TFRecordRandomAccess(paths, "id", tmp_path / "ours", io=io)

    assert ours.tfrecord_files == theirs.tfrecord_files
    assert len(ours) == len(theirs)
    assert sorted(ours.get_keys()) == sorted(theirs.get_keys())
    assert dict(ours.index) == theirs.index
    assert ours.get_stats() == {**theirs.get_stats(), "index_file": str(tmp_path / "ours")}
    for key in theirs.get_keys():
        assert ours[key] == type(ours[key]).FromString(theirs[key].SerializeToString())
    for key in [*theirs.get_keys(), "absent"]:
        assert (key in ours, ours.contains_key(key)) == (key in theirs, theirs.contains_key(key))
        for name in [*makers, "id", "empty", "absent"]:
            assert repr(ours.get_feature(key, name)) == repr(theirs.get_feature(key, name))
            assert repr(ours.get_feature_list(key, name)) == repr(theirs.get_feature_list(key, name))


@pytest.mark.parametrize(
    "names",
    [
        ["a.tfrecord"],
        ["a.b.tfrecord"],
        ["m.tfrecord-00000-of-00002", "m.tfrecord-00001-of-00002"],
        ["z.tfrecord", "sub/a.tfrecord"],
        ["00000_of_00001.tfrecord", "00001_of_00001.tfrecord"],
        ["00001_of_00002.tfrecord", "00002_of_00002.tfrecord"],
    ],
)
def test_same_index_name_and_key_order(Theirs, tmp_path, names):
    paths = [write_keyed(tmp_path / name, [f"z{name}", f"a{name}"]) for name in names]
    ours = tfd.TFRecordRandomAccess(paths)
    assert ours.index_file == Theirs(paths).index_file
    assert ours.get_keys() == open_theirs(Theirs, paths, index_file=tmp_path / "theirs").get_keys()


def test_relative_inputs_name_the_same_files(Theirs, tmp_path, monkeypatch):
    write_keyed(tmp_path / "data" / "a.tfrecord", "x")
    monkeypatch.chdir(tmp_path)
    ours, theirs = tfd.TFRecordRandomAccess("data/*.tfrecord"), Theirs("data/*.tfrecord")
    assert list(map(os.path.abspath, ours.tfrecord_files)) == list(
        map(os.path.abspath, theirs.tfrecord_files)
    )
    assert os.path.abspath(ours.index_file) == os.path.abspath(theirs.index_file)


def test_their_index_is_left_working(Theirs, tmp_path):
    path = write_keyed(tmp_path / "a.tfrecord", "xy")
    index = Path(open_theirs(Theirs, path).index_file)
    before = index.read_bytes()
    assert_holds(tfd.TFRecordRandomAccess(path), "xy")
    assert index.read_bytes() == before
    assert Theirs(path).get_keys() == ["x", "y"]


def test_a_missing_path_and_a_single_file(Theirs, tmp_path):
    for reader in (Theirs, tfd.TFRecordRandomAccess):
        with pytest.raises(ValueError, match="No TFRecord files found"):
            reader(str(tmp_path / "absent.tfrecord"))
    with tfd.TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        writer.write({"key": "a"})
    assert (
        tfd.TFRecordRandomAccess(writer.path).use_multiprocessing is Theirs(writer.path).use_multiprocessing
    )
