"""join with a table, and on_missing="keep"."""

import multiprocessing
import pickle

import numpy as np
import pytest

import tfd
from tests.support import example, write_records
from tests.support.orders import rows
from tfd._read.views import tabular
from tfd._util.sharing import Shared

TABLE = {
    "key": ["k3", "k1", "k0", "k9", "k2"],
    "score": [0.5, None, 1.5, 9.0, 2.5],
    "text": ["é", "b\0", None, "x", ""],
    "ids": [[3], None, [], [9], [2, 2]],
    "tags": [["c"], ["a", "b"], [], None, ["z"]],
}


@pytest.fixture
def ds(tmp_path):
    return rows(tmp_path, range(4))


@pytest.fixture(params=["dict", "table", "chunks", "stream"])
def form(request):
    if request.param == "dict":
        return dict
    pa = pytest.importorskip("pyarrow")

    def convert(columns):
        table = pa.table(columns)
        if request.param == "chunks":
            return pa.concat_tables([table, table]).slice(2, len(table))
        return table.to_reader() if request.param == "stream" else table

    return convert


def test_values_and_nulls(ds, form):
    joined = pickle.loads(pickle.dumps(tfd.join(ds, form(TABLE))))
    batch, samples = joined.get_batch(range(4)), list(joined)
    assert batch["n"].tolist() == [0, 1, 2, 3]
    for get in batch.get, joined.column, lambda name: [sample[name] for sample in samples]:
        np.testing.assert_array_equal(get("score"), [1.5, np.nan, 2.5, 0.5])
        assert list(get("text")) == [None, b"b\0", b"", "é".encode()]
        assert [list(row) for row in get("ids")] == [[], [], [2, 2], [3]]
        assert [list(row) for row in get("tags")] == [[], [b"a", b"b"], [b"z"], [b"c"]]
    assert joined.column("score", default=-1).tolist() == [1.5, -1, 2.5, 0.5]
    assert joined.lengths("ids").tolist() == [0, 0, 2, 1]
    assert len(joined.get_batch([])["score"]) == 0


def test_keep_with_a_table(ds, form):
    table = form(
        {"id": ["k2", "k1", "k7"], "n": [20, None, 0], "tokens": [[7], [8, 9], []], "x": [1.0, 2, 3]}
    )
    joined = tfd.join(ds, table, on="id", on_missing="keep")
    batch, samples = joined.get_batch(range(4)), list(joined)
    for get in batch.get, joined.column, lambda name: [sample[name] for sample in samples]:
        assert list(get("n")) == [0, 1, 20, 3]
        assert [list(row) for row in get("tokens")] == [[], [8, 9], [7], [3, 4, 5]]
        np.testing.assert_array_equal(get("x"), [np.nan, 2, 1, np.nan])
    assert np.isnan(joined.get_batch([0, 3])["x"]).all()


def test_keep_with_a_dataset(ds, tmp_path):
    path = write_records(tmp_path / "b.tfrecord", [example(key="k2", n=20, text="two")])
    spec = {"n": tfd.FixedLenFeature([], "int64"), "text": tfd.FixedLenFeature([], "string")}
    joined = tfd.join(ds, tfd.Dataset(path, spec), on_missing="keep")
    (batch,), samples = tfd.Loader(joined, 4, shuffle=False), list(joined)
    for get in batch.get, joined.column, lambda name: [sample[name] for sample in samples]:
        assert list(get("n")) == [0, 1, 20, 3] and list(get("text")) == [None, None, b"two", None]


def test_keep_without_a_spec(tmp_path):
    ds = rows(tmp_path, range(3), features=None)
    joined = tfd.join(ds, {"key": ["k1"], "n": [10]}, on_missing="keep")
    assert (
        type(joined.get_batch([1])["n"]) is type(joined.get_batch([0])["n"]) is type(ds.get_batch([0])["n"])
    )
    assert [np.ravel(sample["n"]).tolist() for sample in joined] == [[0], [10], [2]]
    assert np.shape(joined[1]["n"]) == np.shape(ds[1]["n"])


def test_integer_repeated_and_colliding_keys(tmp_path, form, monkeypatch):
    ds = tfd.Dataset(write_records(tmp_path / "a.tfrecord", [example(key=n) for n in (5, -1, 12)]))
    with pytest.raises(tfd.SchemaError, match="key '5' more than once.*on_duplicate"):
        tfd.join(ds, form({"key": [12, -1, 5, 5], "v": [1, 2, 3, 4]}))
    joined = tfd.join(ds, form({"key": [12, -1, 5, 5], "v": [1, 2, 3, 4]}), on_duplicate="last")
    assert joined.column("v").tolist() == [4, 2, 1]
    monkeypatch.setattr(tabular._core, "hash_keys", lambda keys: np.zeros(len(keys), np.uint64))
    joined = tfd.join(ds, form({"key": [12, 5], "v": [1.0, 2.0]}), on_missing="keep")
    np.testing.assert_array_equal(joined.column("v"), [2, np.nan, 1])


def test_other_arrow_types(ds):
    pa = pytest.importorskip("pyarrow")
    points = pa.array([[1, 2], None, [5, 6], [7, 8]], pa.list_(pa.float32(), 2))
    keys = pa.array([f"k{n}" for n in range(4)]).dictionary_encode()
    batch = tfd.join(ds, pa.table({"key": keys, "p": points, "ok": [True, False] * 2})).get_batch([3, 1])
    np.testing.assert_array_equal(batch["p"], np.array([[7, 8], [np.nan] * 2], "f4"), strict=True)
    assert batch["ok"].dtype == bool
    with pytest.raises(tfd.InputError, match="'s' has the type struct"):
        tfd.join(ds, pa.table({"key": ["k0"], "s": [{"a": "b"}]}))


@pytest.mark.parametrize(
    "table, message",
    [
        ({"id": ["k0"]}, "with on="),
        ({"key": ["k0", None]}, "in every row"),
        ({"key": [0.5]}, "in every row"),
        ({"key": ["k0"], "v": [1, 2]}, "differ in length"),
        ({"key": ["k0", "k1"], "v": [1, "a"]}, "holds int and str"),
        ({"key": ["k0"], "v": [[1, None]]}, "null inside"),
        ({"key": ["k0"]}, "'k1' is in the first"),
        ({"key": [], "v": []}, "'k0' is in the first"),
        ({"key": ["k0", "k1", "k2", "k3"], "v": [1, 2, None, 4]}, "no 'v' for the key 'k2'"),
    ],
)
def test_bad_tables(ds, table, message):
    with pytest.raises(tfd.Error, match=message):
        list(tfd.join(ds, table))


def test_a_state_notices_other_keys_but_not_other_values(ds):
    def loader(keys, scale=1):
        with pytest.warns(tfd.DataWarning, match="leaves out"):
            return tfd.Loader(tfd.join(ds, {"key": keys, "v": [scale] * 2}, on_missing="skip"), 1)

    state = loader(["k0", "k1"]).state_dict()
    loader(["k1", "k0"], 2).load_state_dict(state)
    with pytest.raises(tfd.InputError, match="another order"):
        loader(["k0", "k2"]).load_state_dict(state)


def mark(shared, joined):
    shared.array[0] = joined[3]["score"]


def test_a_spawned_process_shares_the_memory(ds):
    shared = Shared(np.zeros(3))
    process = multiprocessing.get_context("spawn").Process(target=mark, args=(shared, tfd.join(ds, TABLE)))
    process.start()
    process.join()
    assert shared.array.tolist() == [0.5, 0, 0]


def test_whole_decimals_as_in_sql_sums_are_integers(tmp_path):
    pa = pytest.importorskip("pyarrow")
    with tfd.TFRecordWriter(path := tmp_path / "sums.tfrecord") as writer:
        writer.write({"key": "a"})
    ds, kind = tfd.Dataset(path), pa.decimal128(38, 0)
    assert tfd.join(ds, pa.table({"key": ["a"], "n": pa.array([2**60 + 1], kind)}))[0]["n"] == 2**60 + 1
    with pytest.raises(tfd.InputError, match="'n' has a number that does not fit"):
        tfd.join(ds, pa.table({"key": ["a"], "n": pa.array([2**70], kind)}))
