"""PyTorch, DuckDB and Polars take our samples, columns and Arrow streams."""

import duckdb
import polars
import pyarrow as pa
import pytest
import torch

import tfd
from tests.support import example, write_records
from tests.support.columns import row_columns, row_spec, write_rows, write_samples


@pytest.fixture
def scan(tmp_path):
    write_rows(tmp_path / "a.tfrecord", range(30))
    write_rows(tmp_path / "b.tfrecord.gz", range(30, 50))
    return tfd.read_tfrecords(tmp_path, features=row_spec(), batch_size=4)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_default_collate(tmp_path, workers):
    spec = {name: row_spec()[name] for name in ("key", "n", "point")}
    dataset = tfd.Dataset(write_rows(tmp_path / "a.tfrecord", range(5)), spec)
    first, last = torch.utils.data.DataLoader(dataset, batch_size=3, num_workers=workers)
    assert (list(first["key"]), first["n"].tolist()) == ([b"k0", b"k1", b"k2"], [0, 1, 2])
    assert (last["point"].dtype, last["point"].tolist()) == (torch.float32, row_columns([3, 4])["point"])


def test_default_collate_without_a_spec(tmp_path):
    dataset = tfd.Dataset(write_rows(tmp_path / "a.tfrecord", [1, 13]))
    (batch,) = torch.utils.data.DataLoader(dataset, batch_size=2)
    assert (batch["n"].tolist(), list(batch["key"][0])) == ([[1], [13]], [b"k1", b"k13"])
    dataset = tfd.Dataset(write_samples(tmp_path / "a.tar", [{"__key__": k, "txt": b"x"} for k in "ab"]))
    (batch,) = torch.utils.data.DataLoader(dataset, batch_size=2)
    assert (list(batch["__key__"]), list(batch["txt"])) == (["a", "b"], [b"x", b"x"])


def test_duckdb(scan):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        for source in (scan, scan.to_arrow()):
            rows = database.from_arrow(source).select("n, key, tokens, words, point[1]").fetchall()
            wanted = row_columns(range(50))
            columns = [wanted[name] for name in ("n", "key", "tokens", "words")]
            assert rows == list(zip(*columns, [n / 2 for n in range(50)], strict=True))
        assert database.sql("select count(distinct file_path), sum(n) from scan").fetchall() == [(2, 1225)]
        assert database.sql("select n from scan limit 2").fetchall() == [(0,), (1,)]


def test_polars(scan):
    assert polars.DataFrame(scan).drop("file_path").to_dict(as_series=False) == row_columns(range(50))


def test_nulls_go_from_duckdb_to_tfrecord_and_back(tmp_path):
    rows = "(1, 0.5::float, 'a'::blob, [1]), (null, null, null, null), (0, 0, '', [])"
    query = f"from (values {rows}) t(n, x, s, l)"
    path = tmp_path / "a.tfrecord"
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        wanted = database.sql(query).fetchall()
        with tfd.TFRecordWriter(path) as writer:
            writer.write_batch(pa.table(database.sql(query)), on_null="omit")
        features = tfd.infer_features(path, arrow_nulls=True)
        scan = tfd.read_tfrecords(path, features=features, arrow_nulls=True)
        assert database.sql("select n, x, s, l from scan").fetchall() == wanted
        assert database.sql("select count(n), avg(n) from scan").fetchall() == [(2, 0.5)]
        assert polars.DataFrame(scan).select("n", "x", "s", "l").rows() == wanted

        # Without the option, only a default of the user's own stands in for a scalar.
        scan = tfd.read_tfrecords(path, features=tfd.infer_features(path))
        assert database.sql("select n from scan").fetchall() == [([1],), ([],), ([0],)]
        scan = tfd.read_tfrecords(path, features={"n": tfd.FixedLenFeature([], "int64", -1)})
        assert database.sql("select n from scan").fetchall() == [(1,), (-1,), (0,)]
        scan = tfd.read_tfrecords(path, features=features)
        with pytest.raises(duckdb.Error, match="is missing"):
            database.sql("select n from scan").fetchall()


def test_polars_nulls_are_left_out(tmp_path):
    columns = {"n": [2**62 + 1, None], "s": [None, b"a"], "l": [None, [1, 2]]}
    with tfd.TFRecordWriter(path := tmp_path / "a.tfrecord") as writer:
        writer.write_batch(polars.DataFrame(columns).to_dict(), on_null="omit")
        writer.write_batch(pa.table(polars.DataFrame(columns)), on_null="omit")
    features = tfd.infer_features(path, arrow_nulls=True)
    scan = tfd.read_tfrecords(path, features=features, arrow_nulls=True, file_path_column=None)
    assert polars.DataFrame(scan).to_dict(as_series=False) == {
        name: rows * 2 for name, rows in columns.items()
    }


@pytest.mark.parametrize("dtype", [polars.List(int), polars.Array(int, 2)])
def test_a_null_inside_a_polars_list_is_refused(tmp_path, dtype):
    with tfd.TFRecordWriter(path := tmp_path / "a.tfrecord") as writer:
        with pytest.raises(tfd.SchemaError, match="missing values"):
            writer.write_batch({"a": polars.Series([[1, None], None], dtype=dtype)}, on_null="omit")
        columns = {"a": polars.Series([[1, 2], None], dtype=dtype), "b": polars.Series([[], [3]])}
        writer.write_batch(columns, on_null="omit")
    assert [{name: list(row) for name, row in sample.items()} for sample in tfd.Dataset(path)] == [
        {"a": [1, 2], "b": []},
        {"b": [3]},
    ]


@pytest.mark.parametrize("maker", ["torch.tensor", "jax.numpy.array", "pandas.DataFrame", "polars.Series"])
def test_tensors_and_frames_as_keys(tmp_path, maker):
    module, _, name = maker.rpartition(".")
    make = getattr(pytest.importorskip(module), name)
    path = write_records(tmp_path / "a.tfrecord", [example(key=n, v=n * 2) for n in range(1, 5)])
    keys, ds = make([[4, 9], [1, 2]]), tfd.Dataset(path)
    spec = {"v": tfd.FixedLenFeature([], "int64", -1)}
    batch = tfd.TFRecordRandomAccess(path).get_batch(keys, spec, on_missing="mask")
    assert (batch["v"].tolist(), batch["__mask__"].tolist()) == ([[8, -1], [2, 4]], [[1, 0], [1, 1]])
    assert ds.positions(keys, on_missing="mask").tolist() == [[3, -1], [0, 1]]
    if name in ("tensor", "array"):
        assert [key in ds for key in keys[0]] == [True, False]
