"""PyTorch, DuckDB and Polars take our samples, columns and Arrow streams."""

import duckdb
import polars
import pytest
import torch

import tfd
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
