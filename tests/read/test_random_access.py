"""Reading by key."""

import gc
import os
import random
import struct
import warnings
from collections.abc import Mapping

import numpy as np
import pytest

import tfd
from tests.support import (
    assert_holds,
    example,
    keyed,
    offsets,
    run_python,
    write_keyed,
    write_records,
    write_shards,
)
from tfd import TFRecordRandomAccess
from tfd.pb2 import Example

FIRST = example(key="a", image=[b"\0\xff", b""], label=[-3, 2**40], score=[0.5, 2.0], nothing=None)
SECOND = example(key="b", image=b"", label=0, score=0.0)


@pytest.fixture
def reader(tmp_path, io):
    write_records(tmp_path / "1.tfrecord", [FIRST, SECOND])
    write_keyed(tmp_path / "2.tfrecord", "c")
    with TFRecordRandomAccess(f"{tmp_path}/*.tfrecord", io=io) as reader:
        yield reader


def test_records(reader):
    assert reader.get_record("a") == reader["a"] == Example.FromString(FIRST)
    assert reader.get_raw("b") == SECOND
    assert type(reader.get_raw("b")) is bytes


def test_features(reader):
    names = ["image", "label", "score"]
    assert repr([reader.get_feature("a", name) for name in names]) == repr([b"\0\xff", -3, 0.5])
    assert repr([reader.get_feature("b", name) for name in names]) == repr([b"", 0, 0.0])
    assert [reader.get_feature_list("a", name) for name in names] == [
        [b"\0\xff", b""],
        [-3, 2**40],
        [0.5, 2.0],
    ]
    for name in ["nothing", "absent"]:
        assert reader.get_feature("a", name) is None
        assert reader.get_feature_list("a", name) is None


def test_arguments_by_name(reader):
    assert reader.get_feature(key="a", feature_name="label") == -3
    assert reader.get_feature_list(key="b", feature_name="label") == [0]
    assert reader.get_record(key="a") == reader["a"]
    assert reader.contains_key(key="a")


@pytest.mark.parametrize("key", ["absent", "", "a\0", "A", "\ud800", 5, b"\xff", None])
def test_a_missing_key(reader, key):
    assert reader.get_record(key) is None
    assert reader.get_feature(key, "label") is None
    assert reader.get_feature_list(key, "label") is None
    assert key not in reader
    assert reader.contains_key(key) is False
    with pytest.raises(KeyError):
        reader[key]


def test_keys(reader):
    assert reader.get_keys() == list(reader) == list(reader.keys()) == ["a", "b", "c"]
    assert not isinstance(reader.keys(), list)
    assert len(reader) == 3
    assert "c" in reader
    assert reader.contains_key("c") is True


def test_stats_and_attributes(reader, tmp_path):
    assert reader.get_stats() == {
        "total_records": 3,
        "total_files": 2,
        "records_per_file": {"1.tfrecord": 2, "2.tfrecord": 1},
        "index_file": str(tmp_path / "1_unified_tot2.index"),
    }
    assert reader.tfrecord_files == [str(tmp_path / "1.tfrecord"), str(tmp_path / "2.tfrecord")]
    assert reader.key_feature_name == "key"


def test_index_mapping(reader, tmp_path):
    index = reader.index
    assert isinstance(index, Mapping)
    assert list(index) == ["a", "b", "c"]
    assert index["b"] == {
        "file": str(tmp_path / "1.tfrecord"),
        "offset": offsets([FIRST])[1],
        "length": len(SECOND),
    }
    assert index.get("absent") is None
    with pytest.raises(TypeError):
        index["d"] = {}


def test_a_closed_reader_reopens(reader):
    get_raw = reader.get_raw
    for _ in range(2):
        reader.close()
        reader.close()
        assert reader.get_raw("a") == get_raw("a") == FIRST


def test_rebuild_index_rescans_everything(reader, tmp_path, log):
    get_raw = reader.get_raw
    write_keyed(tmp_path / "2.tfrecord", "cd")
    log("scanning")
    reader.rebuild_index()
    assert len(log("scanning")) == 2
    assert reader.get_keys() == ["a", "b", "c", "d"]
    assert get_raw("d") == keyed("d")


def test_a_reader_outlives_a_change_of_directory(tmp_path, monkeypatch, io):
    _, keys = write_shards(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    reader = TFRecordRandomAccess("data", io=io)
    monkeypatch.chdir("/")
    assert_holds(reader, keys)
    reader.close()
    assert_holds(reader, keys)


def test_subclass(tmp_path):
    class Labelled(TFRecordRandomAccess):
        def get_feature(self, key, feature_name="label"):
            return super().get_feature(key, feature_name) + 1

    assert Labelled(write_records(tmp_path / "a.tfrecord", [FIRST])).get_feature("a") == -2


def test_constructor_arguments_in_tfd_utils_order(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [example(id="x")])
    reader = TFRecordRandomAccess(path, "id", tmp_path / "mine", 10, 2, False, 5, True, 4)
    assert (reader.get_keys(), reader.index_file) == (["x"], str(tmp_path / "mine"))


@pytest.mark.parametrize(
    "options",
    [
        {"max_workers": 1},
        {"max_workers": 64},
        {"use_multiprocessing": False},
        {"progress_interval": 1},
        {"file_pool_size": 1},
        {"use_pread": True, "eager_open_workers": 2},
        {"use_pread": True, "file_pool_size": 1},
        {"verify": False},
    ],
    ids=str,
)
def test_options_do_not_change_results(tmp_path, options):
    _, keys = write_shards(tmp_path, 5)
    random.Random(0).shuffle(keys)
    assert_holds(TFRecordRandomAccess(tfrecord_path=tmp_path, **options), keys)


@pytest.mark.parametrize("option", ["io", "build", "on_corrupt", "on_duplicate"])
def test_an_unknown_choice_is_refused(tmp_path, option):
    with pytest.raises(ValueError, match=option):
        TFRecordRandomAccess(write_keyed(tmp_path / "a.tfrecord", "x"), **{option: "bogus"})


@pytest.mark.parametrize("stored", [7, "7", [7, 8]], ids=repr)
def test_str_bytes_and_int_are_one_key(tmp_path, io, stored):
    reader = TFRecordRandomAccess(write_records(tmp_path / "a.tfrecord", [example(key=stored, n=1)]), io=io)
    assert reader.get_keys() == ["7"]
    for key in [7, "7", b"7", np.int64(7), np.uint8(7), np.str_("7"), np.bytes_(b"7")]:
        assert reader.get_feature(key, "n") == 1, repr(key)
    assert not any(key in reader for key in ["07", "+7", "7.0", " 7", 8, 2**64 + 7])


def test_extreme_int_keys(tmp_path, io):
    keys = [0, -1, 2**32, 2**63 - 1, -(2**63)]
    reader = TFRecordRandomAccess(write_keyed(tmp_path / "a.tfrecord", keys), io=io)
    assert reader.get_keys() == list(map(str, keys))
    assert [reader.get_raw(key) for key in keys] == list(map(keyed, keys))


def test_float_keys_are_spelled_as_python_does(tmp_path, io):
    values = [
        struct.unpack("f", struct.pack("f", x))[0] for x in [1.5, 0.1, 3.0, -0.0, 1e20, 1e-7, float("inf")]
    ]
    reader = TFRecordRandomAccess(write_keyed(tmp_path / "a.tfrecord", values), io=io)
    assert reader.get_keys() == list(map(str, values))
    assert [reader.get_raw(str(value)) for value in values] == list(map(keyed, values))


def test_odd_text_keys(tmp_path, io):
    keys = ["", " ", "a:b", "../x", "a\0b", "a\nb", "é", "日本語", "🙂", "k" * 70_000, "k" * 70_001]
    reader = TFRecordRandomAccess(write_keyed(tmp_path / "a.tfrecord", keys), io=io)
    assert_holds(reader, keys)
    assert [reader.get_raw(key.encode()) for key in keys] == list(map(keyed, keys))


def test_keys_that_are_not_utf8_come_back_usable(tmp_path, io):
    keys = [b"\xff\xfe", b"\xff\xfd", b"\xc3"]
    reader = TFRecordRandomAccess(write_keyed(tmp_path / "a.tfrecord", keys), io=io)
    assert [reader.get_feature(key, "key") for key in keys] == keys
    assert [reader.get_feature(key, "key") for key in reader] == keys


@pytest.fixture
def repeats(tmp_path):
    write_records(
        tmp_path / "1.tfrecord", [example(key=key, n=n) for n, key in enumerate(["dup", "b", "dup"])]
    )
    write_records(tmp_path / "2.tfrecord", [example(key="b", n=3), example(key="c", n=4)])
    return tmp_path


def test_the_last_of_a_repeated_key_wins_with_one_warning(repeats, io):
    with pytest.warns(tfd.DataWarning) as caught:
        reader = TFRecordRandomAccess(repeats, io=io)
        assert {key: reader.get_feature(key, "n") for key in reader} == {"dup": 2, "b": 3, "c": 4}
    assert len(caught) == 1
    assert len(reader) == len(reader.get_keys()) == len(reader.index) == 3
    assert reader.get_stats()["records_per_file"] == {"1.tfrecord": 1, "2.tfrecord": 2}
    assert reader.get_stats()["total_records"] == 3


@pytest.mark.filterwarnings("ignore::tfd.DataWarning")
def test_on_duplicate_error_refuses_with_or_without_an_index(repeats):
    for _ in range(2):
        with pytest.raises(tfd.Error, match=r"'(dup|b)'"):
            TFRecordRandomAccess(repeats, on_duplicate="error")
        assert len(tfd.Dataset(repeats)) == 5


def test_records_without_the_key_feature(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [example(image_id="x", caption="y")])
    for _ in range(2):
        with pytest.raises(tfd.SchemaError) as caught:
            TFRecordRandomAccess(path)
        assert all(word in str(caught.value) for word in ["image_id", "caption", "a.tfrecord"])
        assert len(tfd.Dataset(path)) == 1


@pytest.mark.parametrize("bad", [example(other=1), example(key=None), b"\xff not an Example"])
def test_a_later_record_without_a_key(tmp_path, bad):
    path = write_records(tmp_path / "a.tfrecord", [keyed("a"), bad, keyed("b")])
    for _ in range(2):
        with pytest.raises(tfd.SchemaError, match=r"a\.tfrecord"):
            TFRecordRandomAccess(path)
        assert tfd.Dataset(path).raw(1) == bad


@pytest.mark.parametrize("count", [0, 1, 2, 7, 8, 9, 255, 256, 257, 20_000])
def test_every_key_is_found_and_no_other(tmp_path, count):
    keys = [str(n) for n in range(count)]
    with warnings.catch_warnings():
        warnings.simplefilter("error", tfd.DataWarning)
        reader = TFRecordRandomAccess(write_keyed(tmp_path / "a.tfrecord", keys))
    assert_holds(reader, keys)
    assert not any(n in reader for n in range(count, 5 * count + 100))


def test_records_of_many_sizes(tmp_path, io):
    rng = random.Random(0)
    sizes = [0, 1, 4000, 4096, 65_536, 110_000, 9_000_000, 3, 1 << 20, 5]
    blobs = [rng.randbytes(size) for size in sizes]
    path = write_records(tmp_path / "a.tfrecord", [example(blob=b, key=i) for i, b in enumerate(blobs)])
    for verify in (True, False):
        reader = TFRecordRandomAccess(path, io=io, verify=verify)
        assert [reader.get_feature(i, "blob") == blob for i, blob in enumerate(blobs)] == [True] * len(blobs)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
@pytest.mark.parametrize("release", ["close", "del"])
def test_files_are_let_go(tmp_path, io, release):
    def held():
        with open("/proc/self/maps") as maps:
            names = [*maps, *(os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))]
        return [name for name in names if f"{tmp_path}/s-" in name]

    _, keys = write_shards(tmp_path)
    reader = TFRecordRandomAccess(tmp_path, io=io)
    assert_holds(reader, keys)
    assert held()
    if release == "close":
        reader.close()
    else:
        del reader
        gc.collect()
    assert held() == []


def test_lookups_are_silent_and_need_no_protobuf(tmp_path):
    write_shards(tmp_path)
    done = run_python(
        """
        import sys, tfd
        assert tfd.TFRecordRandomAccess(sys.argv[1]).get_feature("k000-0000", "value")
        assert not {"google.protobuf", "torch", "tensorflow", "fsspec"} & set(sys.modules)
        """,
        tmp_path,
    )
    assert (done.stdout, done.stderr) == ("", "")
