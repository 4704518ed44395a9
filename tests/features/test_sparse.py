"""SparseFeature in every reader, against dense arrays made beside the records."""

import pickle

import numpy as np
import pytest

import tfd

SPEC = {"m": tfd.SparseFeature(["row", "col"], "v", "float32", [3, 4])}
COUNT = 9


@pytest.fixture
def dense():
    rng = np.random.default_rng(0)
    arrays = (rng.random((COUNT, 3, 4)) * (rng.random((COUNT, 3, 4)) < 0.3)).astype(np.float32)
    arrays[[2, -1]] = 0
    return arrays


@pytest.fixture
def path(tmp_path, dense):
    with tfd.TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        for n, array in enumerate(dense):
            row, col = (axis[::-1] for axis in np.nonzero(array))
            stored = {"row": row, "col": col, "v": array[row, col], "s": [b"%d\0" % c for c in col]}
            writer.write({"key": f"k{n}", **(stored if len(row) else {})})
    return writer.path


def same(sparse, dense):
    assert isinstance(sparse, tfd.Sparse) and sparse.dtype == dense.dtype and sparse.shape == dense.shape
    assert np.array_equal(sparse.indices, np.argwhere(dense)) and np.array_equal(sparse.to_dense(), dense)


def test_datasets_and_views(path, dense):
    ds, order = tfd.Dataset(path, SPEC), [8, 3, 0, 3, 2]
    same(ds[1]["m"], dense[1])
    same(ds.get_batch(order)["m"], dense[order])
    same(ds.get_batch([])["m"], dense[:0])
    same(ds.map(dict).get_batch(order)["m"], dense[order])
    same(tfd.concat([ds[:4], ds[4:].map(dict)]).get_batch(order)["m"], dense[order])
    lacking = tfd.concat([ds, tfd.Dataset(path, {"v": tfd.VarLenFeature("float32")})])
    same(lacking.get_batch([COUNT, 1])["m"], dense[[2, 1]])
    joined = tfd.join(tfd.Dataset(path, ["key"]), ds[:2], on_missing="keep")
    same(joined.get_batch([5, 1])["m"], dense[[2, 1]])
    same(joined[5]["m"], dense[2])
    assert ds.lengths("m").tolist() == np.count_nonzero(dense, (1, 2)).tolist()
    with pytest.raises(tfd.SchemaError, match="is a SparseFeature"):
        ds.column("m")


def test_by_key(path, dense):
    reader = tfd.TFRecordRandomAccess(path)
    batch = reader.get_batch([["k1", "no"], ["k4", "k0"]], SPEC, on_missing="mask")
    same(batch["m"], dense[[[1, 2], [4, 0]],])


@pytest.mark.parametrize("workers", [0, 1])
def test_loader(path, dense, workers):
    with tfd.Loader(tfd.Dataset(path, SPEC), 3, shuffle=False, workers=workers) as loader:
        for batch, wanted in zip(loader, dense.reshape(3, 3, 3, 4), strict=True):
            same(batch["m"], wanted)


@pytest.mark.parametrize("nulls", [False, True])
def test_scan_and_arrow(path, dense, nulls):
    pytest.importorskip("pyarrow")
    spec = SPEC | {"t": tfd.SparseFeature(["row", "col"], "s", "string", [3, 4])}
    scan = tfd.read_tfrecords(path, features=spec, arrow_nulls=nulls)
    (batch,) = scan
    same(batch["m"], dense)
    assert batch["t"].values.tolist() == [b"%d\0" % col for col in np.nonzero(dense)[2]]
    table = scan.to_arrow().read_all()
    table.validate(full=True)
    for name in spec:
        rows = [{"indices": row.indices.tolist(), "values": row.values.tolist()} for row in batch[name]]
        assert table[name].to_pylist() == [None if nulls and not row["values"] else row for row in rows]


def test_indexing_follows_numpy(dense):
    indices = np.argwhere(dense)
    sparse = tfd.Sparse(indices, dense[tuple(indices.T)], dense.shape)
    for item in (-2, slice(2, 7), slice(None, None, -2), [4, 4, 0], [], np.arange(COUNT) % 2 == 0):
        same(sparse[item], dense[item])
    assert [list(row) for row in sparse[0]] == dense[0].tolist()
    assert pickle.loads(pickle.dumps(sparse)) == sparse != sparse[1:]
    with pytest.raises(ValueError, match="a row for each value"):
        tfd.Sparse([[0]], [1, 2], [3])


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_outside_the_size_cannot_become_dense(index):
    record = tfd.dict_to_example({"i": index, "v": 1}).SerializeToString()
    sparse = tfd.parse_example([record], {"a": tfd.SparseFeature("i", "v", "int64", 5)})["a"]
    with pytest.raises(ValueError, match="outside the shape"):
        sparse.to_dense()


def test_refusals(tmp_path):
    spec = {"a": tfd.SparseFeature("i", "v", "int64", 5)}
    records = [
        tfd.dict_to_example({"i": i, "v": v}).SerializeToString() for i, v in [([0, 1], 1), (0, [1, 2])]
    ]
    with pytest.raises(tfd.SchemaError, match=r"record 0: feature 'a'.* 1 values in 'v', found 2"):
        tfd.parse_example(records, spec)
    with pytest.raises(tfd.SchemaError, match="not SparseFeature"):
        tfd.parse_sequence_example(records, None, spec)
    for index_key, size in [("", 1), ([], []), ("i", [1, 2]), ("i", -1), ("i", None), ("i", 1.5)]:
        with pytest.raises(tfd.SchemaError):
            tfd.SparseFeature(index_key, "v", "int64", size)
    with tfd.TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        writer.write({}, feature_lists={"i": [[0]], "v": [[1]]})
        with pytest.raises(tfd.SchemaError, match="Sparse"):
            writer.write_batch(tfd.parse_example([b""], spec))
    with pytest.raises(tfd.SchemaError, match="is a feature list"):
        tfd.Dataset(writer.path, spec)[0]


@pytest.mark.parametrize("size", [[3, 3], [2, 2], [2**40, 2**40]])
def test_values_are_sorted_by_index_and_equal_indices_keep_their_order(size):
    rng, spec = np.random.default_rng(0), {"m": tfd.SparseFeature(["row", "col"], "v", "int64", size)}
    for _ in range(40):
        stored = [rng.integers(3, size=(rng.integers(4), 2)) for _ in range(2)]
        examples = [{"row": at[:, 0], "col": at[:, 1], "v": np.arange(len(at))} for at in stored]
        found = tfd.parse_example([tfd.dict_to_example(e).SerializeToString() for e in examples], spec)["m"]
        wanted = sorted([n, *index, v] for n, at in enumerate(stored) for v, index in enumerate(at.tolist()))
        assert np.column_stack([found.indices, found.values]).tolist() == wanted
