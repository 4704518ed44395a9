"""Single samples, small batches and arrays, which the kernel makes without Python's general path."""

import io
import pickle
import random

import numpy as np
import pytest

import tfd
from tests.support import entry, example, feature, field, flip, write_records
from tests.support.example_encodings import RandomEncoder
from tests.support.tar import member, store
from tfd import FixedLenFeature, VarLenFeature

SPEC = {
    "key": FixedLenFeature([], "string"),
    "label": FixedLenFeature([], "int64", default_value=-1),
    "score": FixedLenFeature([], "float32"),
    "vec": FixedLenFeature([2, 2], "float32"),
    "names": FixedLenFeature([2, 1], "string", default_value=["x", "y"]),
    "tokens": VarLenFeature("int64"),
    "words": VarLenFeature("string"),
}


def record(number):
    rng = random.Random(number)
    optional = {
        "label": number - 2**40,
        "names": ["a", str(number)],
        "tokens": [rng.randrange(-5, 2**20) for _ in range(rng.randrange(4))],
        "words": ["w"] * rng.randrange(3),
    }
    present = {name: value for name, value in optional.items() if rng.random() < 0.7}
    return example(key=str(number), score=number / 4, vec=[float(number), 1.0, 2.0, 3.0], **present)


def described(value):
    """A value with all its types, dtypes and shapes, in a form that == compares."""
    if isinstance(value, dict):
        return [(name, described(item)) for name, item in value.items()]
    if isinstance(value, tfd.Ragged):
        return "ragged", described(value.values), described(value.offsets)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.flags.writeable, described(value.tolist())
    return type(value), [described(item) for item in value] if isinstance(value, list) else value


@pytest.fixture
def paths(tmp_path):
    return [
        write_records(tmp_path / f"{n}.tfrecord", map(record, range(20 * n, 20 * n + 20))) for n in (0, 1)
    ]


@pytest.fixture
def reader(paths):
    return tfd.TFRecordRandomAccess(paths)


def views(paths, features, **options):
    whole = tfd.Dataset(paths, features, **options)
    first, second = (tfd.Dataset(path, features, **options) for path in paths)
    yield whole
    yield tfd.Dataset(paths[::-1], features, **options)[::-3]
    yield whole.select([7, 30, 7, 2])
    yield tfd.concat([second[5:], first.select([3, 1]), first])
    yield pickle.loads(pickle.dumps(tfd.concat([first, second])[2:]))


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("features", [SPEC, None])
def test_one_sample_is_what_the_general_path_gives(paths, features, copy):
    for ds in views(paths, features, copy=copy):
        for position in range(len(ds)):
            assert described(ds[position]) == described(ds.__getitems__([position])[0])


def test_a_small_batch_is_what_parse_example_gives(paths, reader):
    rng = random.Random(0)
    for ds in views(paths, SPEC):
        for size in (0, 1, 8, 70):
            positions = rng.choices(range(len(ds)), k=size)
            expected = described(tfd.parse_example([ds.raw(position) for position in positions], SPEC))
            assert described(ds.get_batch(positions)) == expected
            assert described(reader.get_batch([ds.key(position) for position in positions], SPEC)) == expected


def test_a_record_that_does_not_fit_is_named(paths, reader):
    spec = {"vec": FixedLenFeature([3], "float32")}
    both = tfd.concat([tfd.Dataset(path, spec) for path in paths])
    for read in (lambda: both[21], lambda: both.get_batch([21, 22]), lambda: reader.get_batch(["21"], spec)):
        with pytest.raises(tfd.SchemaError, match="1.tfrecord, record 1 .*found 4"):
            read()


def test_a_spec_that_is_edited_is_read_anew(reader):
    spec = {"label": VarLenFeature("int64")}
    assert list(reader.get_batch(["1"], spec)) == ["label"]
    spec["score"] = FixedLenFeature([], "float32")
    assert reader.get_batch(["1"], spec)["score"].tolist() == [0.25]


def test_damage_is_found(paths, reader):
    ds = tfd.Dataset(paths, SPEC)
    flip(paths[0], 30)
    for read in (lambda: ds[0], lambda: reader.get_batch([0], SPEC), lambda: reader.get_array(0, "vec")):
        with pytest.raises(tfd.CorruptDataError):
            read()


def test_get_array(tmp_path):
    half = np.arange(3, dtype="f2")
    steps = field(2, entry("steps", field(1, feature(1))))
    payload = example(key="a", vec=[0.5, 2.0], ids=[-1, 300], raw=half.tobytes(), none=None) + steps
    reader = tfd.TFRecordRandomAccess(write_records(tmp_path / "a.tfrecord", [payload]))
    assert described(reader.get_array("a", "vec")) == described(np.array([0.5, 2], "f4"))
    assert described(reader.get_array("a", "ids")) == described(np.array([-1, 300]))
    assert described(reader.get_array("a", "ids", "i2")) == described(np.array([-1, 300], "i2"))
    assert described(reader.get_array("a", "raw", np.float16)) == described(half)
    assert reader.get_array("a", "raw").tolist() == [half.tobytes()]
    assert [reader.get_array(*pair) for pair in (("b", "vec"), ("a", "other"), ("a", "none"))] == [None] * 3
    with pytest.raises(tfd.SchemaError, match="record 0.*'raw' is no such array"):
        reader.get_array("a", "raw", "f4")
    with pytest.raises(tfd.SchemaError, match="feature lists"):
        reader.get_array("a", "steps")


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def tar_of(path, **members):
    data = b"".join(member(name.replace("_", "."), value) for name, value in members.items())
    return store(path, data + bytes(1024))


def test_get_array_of_tar(tmp_path):
    arrays = [np.arange(6, dtype=">f2").reshape(2, 3).T, np.array(3), np.zeros((0, 2)), np.array(["é"])]
    good = {f"{number}_npy": npy(array) for number, array in enumerate(arrays)}
    bad = {
        "cut_npy": npy(arrays[0])[:-1],
        "pickle_npy": npy(np.array([None])),
        "text_npy": b"",
        "version_npy": npy(arrays[0]).replace(b"NUMPY\x01\x00", b"NUMPY\x01\x08"),
        "sizeless_npy": npy(np.zeros(0, "V0")).replace(b"(0,), ", b"(-1,),"),
        "a_bin": b"abc",
    }
    reader = tfd.TarRandomAccess(tar_of(tmp_path / "a.tar", **good, **bad))
    for number, array in enumerate(arrays):
        assert described(reader.get_array(number, "npy")) == described(array)
    assert reader.get_array(0, "npy", "f4").dtype == "f4"
    assert described(reader.get_array("a", "bin")) == described(np.array([97, 98, 99], "u1"))
    assert reader.get_array("a", "npy") is None
    for key in ("cut", "pickle", "text", "version", "sizeless"):
        with pytest.raises(tfd.SchemaError, match=f"a.tar, sample '{key}'"):
            reader.get_array(key, "npy")


def test_named_tar_fields(tmp_path):
    path = tar_of(tmp_path / "a.tar", a_jpg=b"J", a_txt=b"T", b_png=b"P")
    spec = {"jpg;png": FixedLenFeature([], "string"), "txt": FixedLenFeature([], "string", b"?")}
    ds = tfd.Dataset(path, spec)
    assert ds[0] == {"__key__": "a", "jpg": b"J", "txt": b"T"}
    assert ds[1] == {"__key__": "b", "jpg": b"P", "txt": b"?"}
    batch = tfd.TarRandomAccess(path).get_batch([["b", "c", "a"]], spec, on_missing="mask")
    assert {name: column.tolist() for name, column in batch.items()} == {
        "__key__": [["b", "", "a"]],
        "jpg": [[b"P", b"", b"J"]],
        "txt": [[b"?", b"?", b"T"]],
        "__mask__": [[True, False, True]],
    }


GRID = [[1, 2, 3], [4, 21, 1]]


def forms():
    pa = pytest.importorskip("pyarrow")
    yield GRID
    yield tuple(tuple(map(str, row)) for row in GRID)
    yield [np.array(row) for row in GRID]
    yield (row for row in GRID)
    yield from (np.array(GRID).astype(dtype) for dtype in ("i4", "u8", "U", "S", object))
    yield np.array(GRID).T.copy().T
    yield pa.array(GRID)
    yield pa.chunked_array([GRID[:1], GRID[1:]])
    yield [list(pa.array(list(map(str, row)))) for row in GRID]
    yield [[memoryview(b"%d" % number) for number in row] for row in GRID]


def test_keys_in_any_form(paths, reader):
    ds = tfd.Dataset(paths)
    for keys, again in zip(forms(), forms(), strict=True):
        batch = reader.get_batch(keys, SPEC)
        assert batch["vec"].shape == (2, 3, 2, 2)
        assert batch["vec"][..., 0, 0].tolist() == ds.positions(again).tolist() == GRID
        assert batch["tokens"].to_list() == [reader.get_batch(row, SPEC)["tokens"].to_list() for row in GRID]
    assert reader.get_batch(np.array(3), SPEC)["vec"].shape == (2, 2)
    assert reader.get_batch(np.zeros((0, 3), int), SPEC)["vec"].shape == (0, 3, 2, 2)
    assert ds.positions([[], []]).shape == (2, 0)
    with pytest.raises(tfd.InputError, match="differ in length"):
        ds.positions([[1], [2, 3]])


def test_absent_keys_are_masked(paths, reader):
    spec = SPEC | {"words": tfd.FixedLenSequenceFeature([], "string", True, "pad")}
    keys = ["no", "5", None, "6"]
    batch, present = reader.get_batch(keys, spec, on_missing="mask"), reader.get_batch(["5", "6"], spec)
    assert batch.pop("__mask__").tolist() == [False, True, False, True]
    assert described({name: column[[1, 3]] for name, column in batch.items()}) == described(present)
    absent = {name: np.asarray(column[2]).tolist() for name, column in batch.items()}
    assert set(absent.pop("words")) == {b"pad"}
    zeros = {"key": b"", "score": 0, "vec": [[0, 0], [0, 0]], "tokens": []}
    assert absent == zeros | {"label": -1, "names": [[b"x"], [b"y"]]}
    assert reader.get_batch(["no"], ["vec"], on_missing="mask")["vec"].dtype == "f4"
    assert tfd.Dataset(paths)[6:].positions(keys, on_missing="mask").tolist() == [-1, -1, -1, 0]
    with pytest.raises(KeyError, match="no"):
        reader.get_batch(["5", "no", "nor"], SPEC)
    with pytest.raises(tfd.InputError, match="on_missing"):
        reader.get_batch(keys, on_missing="skip")


def test_an_arrow_scalar_is_one_key(paths, reader):
    pa, ds = pytest.importorskip("pyarrow"), tfd.Dataset(paths)
    for key in map(pa.scalar, ("12", b"12", 12)):
        assert key in reader and key in ds and reader.get_feature(key, "score") == 3
        assert (ds.positions(key).tolist(), ds.positions(["1", key]).tolist()) == (12, [1, 12])
    with pytest.raises(TypeError, match="list of keys"):
        ds.positions(bytearray(b"12"), on_missing="mask")


def test_a_mask_of_absent_keys_does_not_depend_on_the_first_record(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [example(key="a"), example(key="b", v=[1])])
    batch = tfd.TFRecordRandomAccess(path).get_batch(["no"], ["v"], on_missing="mask")
    assert (batch["v"].to_list(), batch["__mask__"].tolist()) == ([[]], [False])


def test_unaligned_positions(paths):
    positions = np.frombuffer(b"\0" + np.arange(2).tobytes(), np.int64, offset=1)
    assert tfd.Dataset(paths, SPEC).get_batch(positions)["key"].tolist() == [b"0", b"1"]


@pytest.mark.parametrize("features", [None, {"a": VarLenFeature("int64"), "b": VarLenFeature("string")}])
def test_unusual_encodings_read_alike_on_both_paths(tmp_path, features):
    def outcome(read, position):
        try:
            return dict(described(read(position)))
        except tfd.SchemaError as error:
            return str(error)

    encoder = RandomEncoder(random.Random(0))
    path = write_records(tmp_path / "a.tfrecord", [encoder.example() for _ in range(300)])
    ds = tfd.Dataset(path, features, key=None)
    for position in range(len(ds)):
        assert outcome(ds.__getitem__, position) == outcome(lambda at: ds.__getitems__([at])[0], position)
