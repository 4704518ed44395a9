"""Readers give what the records hold, or say why they cannot."""

import pickle
import struct
import subprocess
import sys
import warnings

import numpy as np
import pytest

import tfd
from tests.support import (
    entry,
    example,
    feature,
    field,
    flip,
    offsets,
    run_python,
    write_keyed,
    write_records,
)
from tests.support.orders import (
    alone,  # noqa: F401
    rows,
)


def sequence(key, **lists):
    steps = {name: b"".join(field(1, feature(step)) for step in values) for name, values in lists.items()}
    return example(key=key) + field(2, b"".join(entry(name, body) for name, body in steps.items()))


@pytest.fixture
def clips(tmp_path):
    records = [sequence("a", t=[1, 2], w=[[0.5], [1.0, 2.0]]), sequence("b", t=[3], w=[[4.0]])]
    return write_records(tmp_path / "clips.tfrecord", records)


READERS = {
    "Dataset": lambda path, spec: pickle.loads(pickle.dumps(tfd.Dataset(path, spec))).get_batch([0, 1]),
    "get_batch": lambda path, spec: tfd.TFRecordRandomAccess(path).get_batch(["a", "b"], spec),
    "scan": lambda path, spec: next(iter(tfd.read_tfrecords(path, features=spec))),
    "threads": lambda path, spec: next(iter(tfd.read_tfrecords(path, features=spec, num_parallel_calls=2))),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_spec_reads_feature_lists(clips, read):
    spec = tfd.infer_features(clips, feature_lists=True) | tfd.infer_features(clips)
    batch = read(clips, spec)
    assert list(batch)[:3] == ["t", "w", "key"]
    assert batch["t"].tolist() == [[1, 2], [3, 0]]
    assert batch["w"].to_list() == [[[0.5], [1.0, 2.0]], [[4.0]]]
    padded = tfd.FixedLenSequenceFeature([], "int64", allow_missing=True, default_value=-1)
    assert read(clips, {"t": padded})["t"].tolist() == [[1, 2], [3, -1]]
    assert read(clips, {"t": tfd.RaggedFeature("int64")})["t"].to_list() == [[[1], [2]], [[3]]]
    with pytest.raises(tfd.SchemaError, match="'t' is a feature list. Use FixedLenSequenceFeature"):
        read(clips, {"t": tfd.FixedLenFeature([], "int64", default_value=0)})
    with pytest.raises(tfd.SchemaError, match="expected float32, found int64"):
        read(clips, {"t": tfd.VarLenFeature("float32")})
    with pytest.raises(tfd.SchemaError, match="allow_missing=True"):
        read(clips, {"key": tfd.FixedLenSequenceFeature([], "string")})


def test_feature_lists_reach_arrow(clips):
    pytest.importorskip("pyarrow")
    table = (
        tfd.read_tfrecords(clips, features=tfd.infer_features(clips, feature_lists=True))
        .to_arrow()
        .read_all()
    )
    assert table["w"].to_pylist() == [[[0.5], [1.0, 2.0]], [[4.0]]]
    assert table["t"].to_pylist() == [[1, 2], [3]]


def test_a_name_that_is_a_list_in_only_some_records_is_refused_in_a_batch(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [example(key="a", t=7), sequence("b", t=[3])])
    ds = tfd.Dataset(path, {"t": tfd.VarLenFeature("int64")})
    with pytest.raises(tfd.SchemaError, match="feature list in some records"):
        ds.get_batch([0, 1])
    assert (ds[0]["t"].tolist(), ds[1]["t"].to_list()) == ([7], [[3]])


def test_get_feature_says_where_a_feature_list_is(clips):
    reader = tfd.TFRecordRandomAccess(clips)
    for get in reader.get_feature, reader.get_feature_list:
        with pytest.raises(tfd.SchemaError, match=r"record 1 .*'t' is one of .* feature lists.*get_batch"):
            get("b", "t")
        assert get("b", "absent") is None


@pytest.mark.parametrize("features", [None, ["x"], {"x": tfd.VarLenFeature("int64")}])
def test_another_message_is_not_an_empty_example(tmp_path, features):
    event = b"\x09" + struct.pack("<d", 1.5) + field(3, b"brain.Event:2")
    path = write_records(tmp_path / "a.tfrecord", [b"", example(), event])
    with pytest.raises(tfd.SchemaError, match=r"record 2 .* is not an Example"):
        tfd.Dataset(path, features)[2]
    with pytest.raises(tfd.SchemaError, match=r"record 2 .* is not an Example"):
        tfd.infer_features(path)
    assert list(tfd.Dataset(path)[:2]) == [{}, {}]


def test_a_feature_of_two_types_does_not_blame_a_spec(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [example(x=0.5), example(x=1)])
    for read in lambda: tfd.Dataset(path).get_batch([0, 1]), lambda: tfd.infer_features(path):
        with pytest.raises(tfd.SchemaError, match=r"record 1 .*'x' is int64 here but float32 .*1\.0, not 1"):
            read()


def test_records_with_names_of_their_own_cost_memory_by_their_number(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [example({f"f{i}": i}) for i in range(1500)])
    code = """
        import sys, tracemalloc, tfd
        ds = tfd.Dataset(sys.argv[1])
        tracemalloc.start()
        samples = ds.__getitems__(range(len(ds)))
        assert all(sample == {f"f{i}": i} for i, sample in enumerate(samples))
        print(tracemalloc.get_traced_memory()[1])
    """
    assert int(run_python(code, path).stdout) < 10 << 20


def test_scans_give_a_damaged_record_s_number(tmp_path):
    records = [example(n=n) for n in range(5)]
    path = write_records(tmp_path / "a.tfrecord", records)
    flip(path, offsets(records)[3] + 14)
    for scan in tfd.read_records(path), tfd.read_tfrecords(path, features={"n": tfd.VarLenFeature("int64")}):
        with pytest.raises(tfd.CorruptDataError, match="record 3"):
            list(scan)


@pytest.fixture
def days(tmp_path):
    keys = {"day9": ["k", "a", "j", "j"], "day10": ["b", "k", "j"], "day11": ["c", "a"]}
    return [write_keyed(tmp_path / f"{name}.tfrecord", held) for name, held in keys.items()]


def test_a_repeated_key_finds_its_last_record_in_the_order_given(days):
    with pytest.warns(tfd.DataWarning, match="last record"):
        assert tfd.Dataset(days).positions(["k", "a", "j", "b", "c"]).tolist() == [5, 8, 6, 4, 7]
    backwards = tfd.Dataset(days[::-1], on_duplicate="last")
    assert backwards.positions(["k", "a", "j"]).tolist() == [5, 6, 8]
    assert "z" not in backwards
    with pytest.raises(tfd.SchemaError, match="is repeated"):
        tfd.Dataset(days, on_duplicate="error")


def test_choosing_that_the_last_wins_gives_no_warning(days):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tfd.Dataset(days, on_duplicate="last").positions(["k"])
        pickle.loads(pickle.dumps(tfd.TFRecordRandomAccess(days, on_duplicate="last"))).rebuild_index()
    with pytest.warns(tfd.DataWarning, match="is repeated"):
        tfd.TFRecordRandomAccess(days)


def test_in_tests_for_a_key(tmp_path):
    ds = tfd.Dataset(write_keyed(tmp_path / "a.tfrecord", ["a", "b", "7"]))
    assert [key in ds for key in ("a", b"b", 7, np.int64(7), "c")] == [True, True, True, True, False]
    assert "a" in ds.map(dict) and "a" not in ds[1:]
    assert 2 in ds.map(len) and 7 not in ds.map(len)


def test_info_refuses_a_key_that_no_record_has(tmp_path):
    path = write_keyed(tmp_path / "a.tfrecord", ["a"])
    done = subprocess.run(
        [sys.executable, "-m", "tfd", "info", path, "--key", "kye"], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "'kye'. Its features are: key, value" in done.stderr


@pytest.mark.parametrize(
    "variable", ["OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE", "HOROVOD_SIZE"]
)
def test_a_process_alone_in_an_mpi_job_is_refused(monkeypatch, variable):
    monkeypatch.setenv(variable, "8")
    with pytest.raises(tfd.InputError, match="job has 8 tasks"):
        tfd.Sampler(100, 2)
    assert tfd.Sampler(100, 2, rank=3, world_size=8).rank == 3


@pytest.mark.parametrize("passes_mask", [False, True])
def test_a_transform_that_changes_the_rows_gets_no_mask_of_the_old_length(tmp_path, passes_mask):
    def doubled(batch):
        return {"n": np.repeat(batch["n"], 2)} | ({"__mask__": batch["__mask__"]} if passes_mask else {})

    ds = rows(tmp_path, range(5))
    with pytest.raises(tfd.InputError, match="4 rows to 8"):
        next(iter(tfd.Loader(ds, 4, remainder="pad", epochs=2, threads=0, transform=doubled)))
    own = tfd.Loader(
        ds, 4, remainder="pad", transform=lambda b: {k: np.repeat(b[k], 2) for k in ("n", "__mask__")}
    )
    assert [batch["__mask__"].sum() for batch in own] == [8, 2]


@pytest.mark.parametrize(("setting", "calls"), [("", 1), ("0", 0)])
def test_malloc_can_be_left_alone(setting, calls):
    code = """
        import tfd, tfd._core
        tfd._core.keep_batch_memory = lambda: print("tuned")
        tfd.Dataset, tfd.read_tfrecords
    """
    assert run_python(code, env={"TFD_TUNE_MALLOC": setting}).stdout.count("tuned") == calls
