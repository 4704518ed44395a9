"""Views as Arrow streams, read by DuckDB, Polars and pyarrow."""

import io
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import tfd

duckdb, pl, pa = map(pytest.importorskip, ["duckdb", "polars", "pyarrow"])
READERS = [
    lambda ds: pa.table(ds).to_pylist(),
    lambda ds: pl.DataFrame(ds).to_dicts(),
    lambda ds: pa.table(duckdb.sql("select * from ds")).to_pylist(),
]
ROWS = [{"key": f"k{i}", "lang": "én" if i % 2 else "de", "n": i, "ids": [1] * (i + 1)} for i in range(6)]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    for name in "_BATCH_SAMPLES", "_COMPUTED_SAMPLES", "_PROBES":
        monkeypatch.setattr(f"tfd._read.views.arrow.{name}", 2)


@pytest.fixture(params=READERS, ids=["pyarrow", "polars", "duckdb"])
def read(request):
    return request.param


@pytest.fixture
def make(tmp_path):
    def make(rows, name="a", **options):
        with tfd.TFRecordWriter(path := str(tmp_path / f"{name}.tfrecord")) as writer:
            for row in rows:
                writer.write(row)
        return tfd.Dataset(path, **options)

    return make


def test_stored_views(make, read):
    ds = make(ROWS)
    assert read(ds) == read(ds) == read(pickle.loads(pickle.dumps(ds))) == ROWS
    assert read(ds.select([4, 1])) == [ROWS[4], ROWS[1]]
    assert read(make(ROWS, "b", copy=False)) == ROWS
    assert read(ds[:0]) == [] and pa.table(ds[:0]).schema == pa.table(ds).schema
    joined = tfd.join(ds, {"key": [row["key"] for row in ROWS], "score": np.arange(6) / 2})
    assert read(joined) == [row | {"score": row["n"] / 2} for row in ROWS]
    mixed = tfd.mix([ds, make([{"key": "z", "x": 0.5}] * 1, "c")], [6, 1])
    assert [row["key"] for row in read(mixed)] == [mixed.key(i) for i in range(7)]
    assert [row["x"] for row in read(mixed) if row["n"] is None] == [0.5]
    packed = tfd.pack(ds, "ids", 8)
    assert [list(row["segment_ids"]) for row in read(packed)] == [s["segment_ids"].tolist() for s in packed]


def test_late_features_lists_and_bytes(make, read):
    rows = [{"t": "a", "n": 1}] * 5 + [{"t": b"\xff", "n": [1, 2], "late": "x"}]
    first = {"t": b"a", "n": [1], "late": None}
    assert read(make(rows)) == [first] * 5 + [{"t": b"\xff", "n": [1, 2], "late": "x"}]


@pytest.mark.parametrize("count", [3, 4])
def test_mixed_types_are_refused(make, read, count):
    with pytest.raises(Exception, match=r"'v'.*one (Arrow )?type"):
        read(make([{"v": 1}] * count + [{"v": "a"}]))


def test_maps(make, read):
    ds = make(ROWS)
    assert read(ds.map(dict)) == ROWS
    assert read(ds.map(lambda s: int(s["n"][0]))) == [{"value": i} for i in range(6)]
    nested = ds.map(lambda s: {"a": {"b": "x", "c": np.ones((len(s["ids"]), 2))}})
    assert read(nested) == [{"a": {"b": "x", "c": [[1, 1]] * (i + 1)}} for i in range(6)]


@pytest.mark.parametrize("late", [{"v": "a", "w": 1}, {"v": b"\xff"}, {"v": 1}])
def test_a_mapped_sample_that_does_not_fit_is_refused(make, read, late):
    with pytest.raises(Exception, match="Near sample 4"):
        read(make(ROWS).map(lambda s: late if s["n"][0] == 5 else {"v": "a"}))


def test_tar(tmp_path, read):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, data in {"a.txt": b"x", "b.txt": b"y", "c.txt": b"z", "c.jpg": b"\xff\xd8"}.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, io.BytesIO(data))
    got = [(row["__key__"], row["txt"], row["jpg"]) for row in read(tfd.Dataset(tmp_path / "a.tar"))]
    assert got == [("a", "x", None), ("b", "y", None), ("c", "z", b"\xff\xd8")]


def test_tfds(tmp_path, read):
    shutil.copytree(Path(__file__).parents[1] / "data/steps-index-v1", tmp_path / "data")
    episodes = tfd.TFDSDataset(tmp_path / "data")
    for ds in episodes, episodes.steps():
        rows = read(ds)
        assert len(rows) == len(ds) > 0
        for row, sample in zip(rows, ds, strict=True):
            assert_same(row, sample)


def assert_same(got, want):
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        for name in want:
            assert_same(got[name], want[name])
    elif isinstance(want, bytes):
        assert want == (got.encode() if isinstance(got, str) else got)
    elif isinstance(want, (list, tfd.Ragged)) or np.ndim(want):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        assert got == want
