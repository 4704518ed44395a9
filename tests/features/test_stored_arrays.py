"""RawFeature and TensorFeature. tests/peers/test_parse_tensorflow.py compares them with TensorFlow."""

import pickle

import numpy as np
import pytest

import tfd
from tfd.pb2._tensor import TensorProto

STORE = {tfd.RawFeature: np.ndarray.tobytes, tfd.TensorFeature: tfd.io.serialize_tensor}
both = pytest.mark.parametrize("kind", STORE)


def write(path, values):
    with tfd.TFRecordWriter(path) as writer:
        for number, value in enumerate(values):
            writer.write({"key": str(number)} | ({} if value is None else {"x": value}))
    return path


def parse(value, spec):
    return tfd.parse_single_example(tfd.dict_to_example({"x": value}).SerializeToString(), {"x": spec})["x"]


def listed(column):
    return column.to_list() if isinstance(column, tfd.Ragged) else column.tolist()


@both
@pytest.mark.parametrize("seed", range(14))
def test_every_way_of_reading_gives_what_was_stored(tmp_path, kind, seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype("?bBhHiIlLefdF"[seed] if seed < 13 else pytest.importorskip("ml_dtypes").bfloat16)
    shape = rng.integers(1, 4, (seed + 3) % 4).tolist()
    if shape and seed % 3:
        shape[rng.integers(len(shape))] = None
    sizes = [[size or rng.integers(4) for size in shape] for _ in range(7)]
    arrays = [np.asarray(rng.integers(0, 3 if seed == 0 else 100, size)).astype(dtype) for size in sizes]
    path, spec = write(tmp_path / "a.tfrecord", map(STORE[kind], arrays)), {"x": kind(shape, dtype)}
    ds, wanted = pickle.loads(pickle.dumps(tfd.Dataset(path, spec))), [array.tolist() for array in arrays]
    for sample, array in zip(ds, arrays, strict=True):
        assert (sample["x"].dtype, sample["x"].shape) == (dtype, array.shape)
        assert sample["x"].tolist() == array.tolist()
    for column in (
        ds.get_batch(range(7))["x"],
        ds.column("x"),
        ds[::-1][::-1].column("x"),
        tfd.concat([ds[:3], tfd.Dataset(path, spec)[3:]]).get_batch(range(7))["x"],
        tfd.concat([ds[:3], ds[3:]]).column("x"),
        tfd.parse_example(tfd.read_records(path), spec)["x"],
        next(iter(tfd.read_tfrecords(path, features=spec)))["x"],
    ):
        assert column.dtype == dtype and isinstance(column, tfd.Ragged) == (None in shape)
        assert listed(column) == wanted
    assert ds.lengths("x").tolist() == [array.size for array in arrays]
    assert len(ds.get_batch([])["x"]) == 0
    mixed = tfd.mix([ds, tfd.Dataset(path, spec)[:4]])
    assert listed(mixed.get_batch(range(5))["x"]) == [mixed[at]["x"].tolist() for at in range(5)]
    pytest.importorskip("pyarrow")
    table = tfd.read_tfrecords(path, features=spec).to_arrow().read_all()
    table.validate(full=True)
    pairs = [np.stack([array.real, array.imag], -1).tolist() for array in arrays] if seed == 12 else wanted
    assert table["x"].to_pylist() == pairs


@both
@pytest.mark.parametrize("shape", [[2, 2], [None, 2]])
@pytest.mark.parametrize("bad", [np.ones(3, "i2"), np.ones((1, 2), "u1"), None, 5, [b"", b""]], ids=repr)
def test_a_record_that_does_not_fit_is_named_or_skipped(tmp_path, kind, shape, bad):
    good, spec = STORE[kind](np.eye(2, dtype="i2")), {"x": kind(shape, "int16")}
    path = write(tmp_path / "a.tfrecord", [good, STORE[kind](bad) if hasattr(bad, "shape") else bad, good])
    ds = tfd.Dataset(path, spec)
    for read in (lambda: ds[1], lambda: ds.get_batch([0, 1]), lambda: ds.column("x")):
        with pytest.raises(tfd.SchemaError, match=r"a\.tfrecord, record 1 .*'x'"):
            read()
    with pytest.warns(tfd.DataWarning):
        batches = list(tfd.Loader(ds, 3, shuffle=False, on_error="skip"))
    assert {str(row) for batch in batches for row in listed(batch["x"])} == {"[[1, 0], [0, 1]]"}


@pytest.mark.parametrize("stored", [np.ones((3, 2), "f4"), np.ones((2, 3), "i4"), np.ones(6, "f4"), b"text"])
def test_a_tensor_of_the_same_size_is_not_taken_for_another(stored):
    with pytest.raises(tfd.SchemaError, match=r"expected float32 of shape \(2, 3\), found \w+ of shape"):
        parse(tfd.io.serialize_tensor(stored), tfd.TensorFeature([2, 3], "float32"))


def test_unusual_encodings():
    proto = TensorProto(dtype=3, tensor_shape={"dim": [{"size": 3}]}, int_val=[4, 5])
    assert parse(proto.SerializeToString(), tfd.TensorFeature([None], "int32")).tolist() == [4, 5, 5]
    assert parse(b"\0\7", tfd.RawFeature([2], bool)).tobytes() == b"\0\1"
    with pytest.raises(tfd.SchemaError, match="neither 0 nor 1"):
        parse(tfd.io.serialize_tensor([True])[:-1] + b"\2", tfd.TensorFeature([1], bool))


@both
def test_missing_features(tmp_path, kind):
    path = write(tmp_path / "a.tfrecord", [None, STORE[kind](np.array([1, 2], "u2"))])
    for shape in [2], [None]:
        spec = {"x": kind(shape, "uint16")}
        assert listed(tfd.Dataset(path, spec).column("x", default=[7, 8])) == [[7, 8], [1, 2]]
        with pytest.raises(tfd.SchemaError, match="does not fit"):
            tfd.Dataset(path, spec).column("x", default=[-1, 0])
        pytest.importorskip("pyarrow")
        table = tfd.read_tfrecords(path, features=spec, arrow_nulls=True).to_arrow().read_all()
        assert table["x"].to_pylist() == [None, [1, 2]]


@both
@pytest.mark.parametrize("frame", [(), (2,)])
@pytest.mark.parametrize("dtype", ["uint16", "int64", "bfloat16"])
def test_packing(tmp_path, kind, frame, dtype):
    rng = np.random.default_rng(0)
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    documents = [rng.integers(1, 999, (size, *frame)).astype(dtype) for size in (5, 0, 20_000, 11)]
    path = write(tmp_path / "a.tfrecord", map(STORE[kind], documents))
    packed = tfd.pack(
        tfd.Dataset(path, {"x": kind([None, *frame], dtype)}), "x", 4096, mode="split", seed=None
    )
    rows = packed.get_batch(range(len(packed)))
    assert rows["x"].dtype == dtype
    assert np.array_equal(rows["x"][rows["segment_ids"] > 0], np.concatenate(documents))
    assert len(packed._view.long.documents) == 1


@both
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [([None, None], "u1"), ([-1], "u1"), ([None, 0], "u1"), ([2], "string"), ([2], ">i2"), ([2], "nothing")],
)
def test_bad_specs(kind, shape, dtype):
    with pytest.raises(tfd.SchemaError):
        kind(shape, dtype)


def test_other_dtypes_point_to_these_specs():
    with pytest.raises(tfd.SchemaError, match=r"RawFeature.*TensorFeature"):
        tfd.FixedLenFeature([2], "float16")
