"""The tensors that tfd.torch makes of each kind of column."""

import copy
import pickle

import numpy as np
import pytest

import tfd
from tests.support.orders import alone  # noqa: F401
from tests.support.training import tfrecords

torch = pytest.importorskip("torch")
ml_dtypes = pytest.importorskip("ml_dtypes")
from tfd.torch import DataLoader  # noqa: E402

ROWS = [[], [1], [2, 2], [], [4]]


def converted(tmp_path, column, **options):
    with DataLoader(tfrecords(tmp_path), 5, transform=lambda batch: {"x": column}, **options) as loader:
        return next(iter(loader))["x"]


def ragged(dtype=np.int64, offsets=np.int64):
    return tfd.Ragged(np.array([1, 2, 2, 4], dtype), np.array([0, 0, 1, 3, 3, 4], offsets))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
@pytest.mark.parametrize(
    "name, kind",
    [("bfloat16",) * 2, ("float8_e5m2",) * 2, ("int4", "int8"), ("float8_e4m3b11fnuz", "float32")],
)
def test_the_types_that_numpy_lacks(tmp_path, name, kind, options):
    dtype = getattr(ml_dtypes, name)
    array = np.array([[1, 2, 3, 4, 6], [0, -1, -2, -3, -4]], dtype).T
    dense, rows = converted(tmp_path, (array, ragged(dtype)), **options)
    assert dense.dtype == rows.dtype == getattr(torch, kind)
    assert dense.float().tolist() == array.astype(float).tolist() and rows.to(torch.float32).to_list() == ROWS


@pytest.mark.parametrize(
    "name, largest", [("uint16", 2**16 - 1), ("uint32", 2**32 - 1), ("uint64", 2**63 - 1)]
)
def test_unsigned_numbers_keep_their_values_where_pytorch_lacks_the_type(
    tmp_path, monkeypatch, name, largest
):
    assert converted(tmp_path, np.full(5, largest, name)).tolist() == [largest] * 5
    monkeypatch.delattr(torch, name, raising=False)
    column = converted(tmp_path, np.full(5, largest, name))
    assert column.dtype.is_signed and column.tolist() == [largest] * 5
    if name == "uint64":
        with pytest.raises(tfd.SchemaError, match=str(2**63)):
            converted(tmp_path, np.full(5, 2**63, name))


def test_bfloat16_from_a_map_and_in_a_sparse_column(tmp_path):
    ds = tfrecords(tmp_path).map(
        lambda s: (s["pair"].astype(ml_dtypes.bfloat16), ml_dtypes.bfloat16(s["id"]))
    )
    pairs, ids = next(iter(DataLoader(ds, 2)))
    assert pairs.dtype == ids.dtype == torch.bfloat16 and pairs.tolist() == [[0.5, -1], [1.5, -1]]
    sparse = converted(tmp_path, tfd.Sparse([[0, 1]], np.array([1.5], ml_dtypes.bfloat16), [5, 2]))
    assert sparse.dtype == torch.bfloat16 and sparse.to_dense()[0].tolist() == [0, 1.5]


@pytest.mark.parametrize("offsets", [np.int64, np.int32, np.uint8])
def test_a_ragged_feeds_an_embedding_bag(tmp_path, offsets):
    rows, weights = converted(tmp_path, ragged(offsets=offsets)), torch.arange(5.0)[:, None]
    bag = torch.nn.EmbeddingBag.from_pretrained(weights, mode="sum", include_last_offset=True)
    for each in (rows, pickle.loads(pickle.dumps(rows)), copy.deepcopy(rows), rows[:], rows.to("cpu")):
        assert bag(each.values, each.offsets)[:, 0].tolist() == [0, 1, 4, 0, 4]
        assert torch.equal(each.lengths.long(), torch.tensor([0, 1, 2, 0, 1]))


def test_a_ragged_takes_every_kind_of_index(tmp_path):
    rows = converted(tmp_path, ragged())
    assert [row.tolist() for row in rows] == rows.to_list() == ROWS
    assert rows[2].tolist() == rows[torch.tensor(2)].tolist() == [2, 2]
    for index, expected in [
        (slice(1, 3), ROWS[1:3]),
        (slice(None, None, -1), ROWS[::-1]),
        ([4, 1], [[4], [1]]),
        (torch.tensor([2]), [[2, 2]]),
        (rows.lengths > 0, [[1], [2, 2], [4]]),
    ]:
        assert rows[index].to_list() == expected and torch.is_tensor(rows[index].offsets)


def test_offsets_follow_the_values_at_every_level(tmp_path):
    rows = converted(tmp_path, tfd.Ragged(ragged(), [0, 2, 2, 2, 2, 5]))
    assert rows.to_padded()[4].tolist() == [[2, 2], [0, 0], [4, 0]]
    for moved in (rows.to("meta", torch.float16, non_blocking=True), rows.to(device="meta")[3:]):
        for tensor in (moved.offsets, moved.lengths, moved.values.offsets, moved[-1].lengths):
            assert tensor.is_meta and tensor.dtype == torch.int64
    assert rows.offsets.is_cpu and rows.to(torch.float16).dtype == torch.float16


def test_pinning_reaches_every_tensor_once(tmp_path, monkeypatch):
    """Real pinning needs a GPU."""
    from tfd._torch.tensors import to_tensors

    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pinned.append(self.clone()) or pinned[-1])
    rows = to_tensors(tfd.Ragged(ragged(), [0, 2, 5]), pin=True)
    assert sorted(map(id, pinned)) == sorted(map(id, [rows.offsets, rows.values.offsets, rows.values.values]))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_a_ragged_of_unsigned_integers(tmp_path, dtype):
    plain = ragged(dtype)
    rows = converted(tmp_path, plain)
    assert rows.to_list() == ROWS and rows[[4, 2]].to_list() == [[4], [2, 2]]
    for length in (None, 1, 3):
        padded, mask = rows.to_padded(length, 9, mask=True)
        assert padded.dtype == rows.dtype and padded.tolist() == plain.to_padded(length, 9).tolist()
        assert mask.equal(padded.long() != 9)
    assert rows.to_padded(1, -100, torch.int64).tolist() == [[-100], [1], [2], [-100], [4]]
    if not rows.dtype.is_signed:
        with pytest.raises(ValueError, match="cannot hold the padding"):
            rows.to_padded(value=-100)


def test_a_ragged_of_text_is_lists(tmp_path):
    assert converted(tmp_path, ragged("S1")) == [[], [b"1"], [b"2", b"2"], [], [b"4"]]


@pytest.mark.parametrize("make", [tfd.Loader, DataLoader])
def test_mapped_tensors_through_other_views(tmp_path, make):
    plain = tfrecords(tmp_path)
    ds = plain.map(lambda s: {"x": torch.full([int(s["id"]) % 3], int(s["id"]))}, ragged=["x"])
    for view in (ds, tfd.concat([ds[:2], ds[2:]]), tfd.join(plain, ds), ds.map(dict)):
        rows = next(iter(make(view, 5, shuffle=False)))["x"]
        assert rows.to_list() == ROWS and rows.offsets.equal(torch.tensor([0, 0, 1, 3, 3, 4]))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
def test_stored_arrays_of_bfloat16(tmp_path, options):
    arrays = [np.full((size, 2), size / 2, ml_dtypes.bfloat16) for size in (1, 3)]
    with tfd.TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        for array in arrays:
            writer.write({"raw": array[0].tobytes(), "tensor": tfd.io.serialize_tensor(array)})
    spec = {"raw": tfd.RawFeature([2], "bfloat16"), "tensor": tfd.TensorFeature([None, 2], "bfloat16")}
    with DataLoader(tfd.Dataset(tmp_path / "a.tfrecord", spec), 2, shuffle=False, **options) as loader:
        (batch,) = loader
    assert batch["raw"].dtype == batch["tensor"].dtype == torch.bfloat16
    assert batch["raw"].tolist() == [[0.5, 0.5], [1.5, 1.5]]
    assert batch["tensor"].to_list() == [array.tolist() for array in arrays]
