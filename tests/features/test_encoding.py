"""Dicts and columns become the records that the protobuf library makes of the same values."""

import collections
import random

import numpy as np
import pytest

import tfd
from tests.support import unframe
from tfd import pb2
from tfd._features.ragged import Ragged

FIELDS = {"int": "int64_list", "float": "float_list", "bytes": "bytes_list"}


def feature(kind, values):
    return pb2.Feature(**{FIELDS[kind]: {"value": values}}) if kind else pb2.Feature()


def example(**features):
    return pb2.Example(features={"feature": features})


def ragged(values, offsets):
    return Ragged(values if isinstance(values, Ragged) else np.asarray(values), np.array(offsets, np.int32))


def objects(items):
    array = np.empty(len(items), object)
    for n, item in enumerate(items):
        array[n] = item
    return array


@pytest.fixture
def written(tmp_path):
    def write(method, *args, **options):
        (tmp_path / "a.tfrecord").unlink(missing_ok=True)
        with tfd.TFRecordWriter(tmp_path / "a.tfrecord") as writer:
            getattr(writer, method)(*args, **options)
        return list(unframe((tmp_path / "a.tfrecord").read_bytes()))

    return write


def draw(rng, kind, least=0):
    count = max(least, rng.choice([0, 1, 1, 2, 5, 31, 32, 130]))
    if kind == "int":
        return [rng.randrange(-(2**bits), 2**bits) for bits in rng.choices([0, 7, 14, 35, 63], k=count)]
    if kind == "float":
        return [rng.uniform(-1, 1) * 10 ** rng.randrange(-50, 39) for _ in range(count)]
    return [rng.randbytes(rng.choice([0, 1, 120, 127, 128, 300])) for _ in range(count)]


def as_array(kind, values):
    return objects(values) if kind == "bytes" else np.array(values, np.int64 if kind == "int" else np.float64)


def as_ragged(kind, rows):
    return ragged(as_array(kind, [v for row in rows for v in row]), np.cumsum([0, *map(len, rows)]))


@pytest.mark.parametrize("seed", range(60))
def test_random_records_match_protobuf(written, seed):
    rng = random.Random(seed)
    count = rng.randrange(1, 6)
    kinds = {
        "é" * rng.choice([0, 1, 70]) + str(n): rng.choice(list(FIELDS)) for n in range(rng.randint(1, 4))
    }
    rows = {name: [draw(rng, kind) for _ in range(count)] for name, kind in kinds.items()}
    kind = rng.choice(list(FIELDS))
    lists = [[draw(rng, kind) for _ in range(rng.randrange(4))] for _ in range(count)]
    columns = {name: as_ragged(kinds[name], rows[name]) for name in kinds}
    nested = ragged(as_ragged(kind, [s for steps in lists for s in steps]), np.cumsum([0, *map(len, lists)]))
    plain, sequences = written("write_batch", columns), written("write_batch", {**columns, "steps": nested})
    assert len(plain) == len(sequences) == count
    for row in range(count):
        features = {name: feature(kinds[name], rows[name][row]) for name in kinds}
        listed = pb2.FeatureList(feature=[feature(kind, step) for step in lists[row]])
        steps = {"feature_list": {"steps": listed}}
        wanted = pb2.SequenceExample(context={"feature": features}, feature_lists=steps)
        assert pb2.Example.FromString(plain[row]) == example(**features)
        assert pb2.SequenceExample.FromString(sequences[row]) == wanted
        assert len(sequences[row]) == len(wanted.SerializeToString())
        record = {name: rows[name][row] or as_array(kinds[name], []) for name in kinds}
        assert written("write", record) == [plain[row]]
        arrays = [as_array(kind, step) for step in lists[row]]
        assert written("write", record, feature_lists={"steps": arrays}) == [sequences[row]]


GRID = np.arange(6).reshape(2, 3)


@pytest.mark.parametrize(
    ("value", "kind", "values"),
    [
        (True, "int", [1]),
        (-(2**63), "int", [-(2**63)]),
        (np.inf, "float", [np.inf]),
        ("é", "bytes", ["é".encode()]),
        (b"", "bytes", [b""]),
        (bytearray(b"ab"), "bytes", [b"ab"]),
        (memoryview(b"abcd")[::2], "bytes", [b"ac"]),
        ([memoryview(b"a"), "b", np.bytes_(b"c")], "bytes", [b"a", b"b", b"c"]),
        ([], None, []),
        ([1, 2.5], "float", [1, 2.5]),
        ([[1, 2], (3, np.int8(4))], "int", [1, 2, 3, 4]),
        ([np.ones(2), np.zeros(2)], "float", [1, 1, 0, 0]),
        (range(3), "int", [0, 1, 2]),
        (np.float32(1.5), "float", [1.5]),
        (np.uint64(2**63 - 1), "int", [2**63 - 1]),
        (np.array(7), "int", [7]),
        (np.array(b"a", object), "bytes", [b"a"]),
        (np.array([["a", "é"]]), "bytes", [b"a", "é".encode()]),
        (np.array([True, False]), "int", [1, 0]),
        (GRID.T, "int", [0, 3, 1, 4, 2, 5]),
        (GRID[::-1, ::2].astype(np.float32), "float", [3, 5, 0, 2]),
        (np.frombuffer(bytes(9), np.int64, offset=1), "int", [0]),
        *[(np.array([-1, 2], code), "int", [-1, 2]) for code in ("i1", "i2", "i4", "i8", ">i4")],
        *[(np.array([-1]).astype(f"u{n}"), "int", [256**n - 1]) for n in (1, 2, 4)],
        *[(np.array([-1, 0.5], code), "float", [-1, 0.5]) for code in ("f2", "f4", "f8", "g", ">f4")],
    ],
)
def test_each_type_of_value(written, value, kind, values):
    wanted = example(x=feature(kind, values))
    assert written("write", {"x": value}) == [wanted.SerializeToString()]
    assert written("write", collections.OrderedDict(x=value)) == [wanted.SerializeToString()]
    assert written("write_batch", {"x": [value, value]}) == [wanted.SerializeToString()] * 2
    assert tfd.dict_to_example({"x": value}) == wanted


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (None, "None is not"),
        ([1, None], "None is not"),
        ([[1], [2, 3]], "differ in length"),
        ([1, [2]], "differ in length"),
        (2**63, "does not fit"),
        ([1, -(2**63) - 1], "does not fit"),
        (np.array([2**63], np.uint64), "does not fit"),
        ([1, "a"], "mixes"),
        ({"a": 1}, "not dict"),
        ({1}, "not set"),
        (1j, "not complex"),
        ("\ud800", "surrogate"),
        (np.datetime64("2020-01-01"), "not datetime64"),
        (np.timedelta64(1, "s"), "not timedelta64"),
        (np.array(["2020-01-01"], "M8[D]"), "not datetime64"),
        (np.ma.array([1, 2], mask=[0, 1]), "missing values"),
    ],
)
def test_bad_value_is_named_and_the_file_stays_whole(tmp_path, value, problem):
    path, message = tmp_path / "a.tfrecord", f"a.tfrecord.*'bad'.*{problem}"
    with tfd.TFRecordWriter(path) as writer:
        writer.write(b"first")
        with pytest.raises(tfd.SchemaError, match=message):
            writer.write({"good": 1, "bad": value})
        with pytest.raises(tfd.SchemaError, match=message):
            writer.write({}, feature_lists={"bad": [[], value]})
        with pytest.raises(tfd.SchemaError, match=message):
            writer.write_batch({"good": [1, 2], "bad": [[], value]})
        writer.write(b"last")
    assert list(tfd.read_records(path)) == [b"first", b"last"]


def test_bad_names_and_columns(written):
    for method in ("write", "write_batch"):
        with pytest.raises(tfd.SchemaError, match="3: its name must be a str"):
            written(method, {3: [1]})
    for column, problem in [
        ([1], "1 rows, but 'a' has 2"),
        ("ab", "found str"),
        (5, "found int"),
        ([[1], [b"a"]], "mixes"),
        (ragged(ragged(ragged([1], [0, 1]), [0, 1]), [0, 1, 1]), "two ragged levels"),
    ]:
        with pytest.raises(tfd.SchemaError, match=f"'b'.*{problem}"):
            written("write_batch", {"a": [1, 2], "b": column})


def test_record_past_two_gibibytes_is_refused_before_any_row(tmp_path):
    large = bytes(2**28)  # Never touched, so never in memory.
    with tfd.TFRecordWriter(tmp_path / "a") as writer:
        with pytest.raises(tfd.SchemaError, match="'7'.*2 GiB"):
            writer.write({str(n): large for n in range(8)})
        with pytest.raises(tfd.SchemaError, match="'7'.*2 GiB"):
            writer.write_batch({str(n): [bytes(100_000), large] for n in range(8)})
    assert (tmp_path / "a").read_bytes() == b""


def test_dense_columns_of_any_layout_equal_their_rows(written):
    cube = np.arange(24_000).reshape(4000, 2, 3)
    columns = {
        "fortran": np.asfortranarray(cube, np.float64),
        "strided": cube[::-1, :, ::2],
        "text": cube.astype(str),
        "objects": cube.astype("S").astype(object),
        "none": np.empty((4000, 0), np.float32),
        "pairs": ragged(cube.reshape(-1, 3), np.arange(4001) * 2),
    }
    records = written("write_batch", columns, {"steps": cube})
    assert len(records) == 4000
    for row in (0, 1, 2345, 3999):
        record = {name: column[row] for name, column in columns.items()}
        assert written("write", record, {"steps": cube[row]}) == [records[row]]
    assert written("write_batch", dict.fromkeys("ab", cube[:0])) == written("write_batch", {}) == []


def test_rows_and_steps_share_one_kind(written):
    rows = [[], [1], [2.5, 3]]
    wanted = [feature("float", row) for row in rows]
    assert written("write_batch", {"x": rows}) == [example(x=f).SerializeToString() for f in wanted]
    (record,) = written("write", {}, {"x": rows})
    assert list(pb2.SequenceExample.FromString(record).feature_lists.feature_list["x"].feature) == wanted
    assert written("write_batch", {}, {"x": [rows]}) == [record]
    assert written("write", {"x": as_ragged("float", rows)}) == [record]


def test_pandas(written):
    pd = pytest.importorskip("pandas")
    data = {"i": [1, 2], "f": [0.5, np.nan], "s": ["a", "é"], "v": [[1], [2, 3]]}
    frame, wanted = pd.DataFrame(data, index=[9, 4]), written("write_batch", data)
    assert written("write_batch", frame) == wanted
    assert written("write_batch", frame.astype({"i": "Int64", "s": "category"})) == wanted
    assert written("write", frame.iloc[0]) == wanted[:1]
    assert written("write", {"i": frame["i"]}) == written("write", {"i": [1, 2]})
    with pytest.raises(tfd.SchemaError, match="'i'.*missing"):
        written("write_batch", {"i": pd.Series([1, None], dtype="Int64")})


def test_arrow(written):
    pa = pytest.importorskip("pyarrow")
    data = {"i": [1, 2], "s": ["a", "é"], "v": [[1], [2, 3]]}
    assert written("write_batch", pa.table(data)) == written("write_batch", data)
    for column in ([1, None], [[1], [2, None]]):
        with pytest.raises(tfd.SchemaError, match="'i'.*missing"):
            written("write_batch", pa.table({"i": column}))


@pytest.mark.parametrize("copy", [True, False])
def test_batches_of_the_readers_round_trip(tmp_path, copy):
    rng = random.Random(0)
    with tfd.TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        for _ in range(50):
            writer.write({kind: as_array(kind, draw(rng, kind)) for kind in sorted(FIELDS)})
    with tfd.TFRecordWriter(tmp_path / "b.tfrecord") as writer:
        writer.write_batch(tfd.Dataset(tmp_path / "a.tfrecord", copy=copy).get_batch(range(50)))
    first, second = (map(pb2.Example.FromString, tfd.read_records(tmp_path / f"{n}.tfrecord")) for n in "ab")
    assert list(first) == list(second)


def test_config_sets_type_and_shape():
    config = {
        "i": {"type": "int", "shape": ()},
        "f": {"type": "float", "shape": [-1, 2]},
        "s": {"type": "string", "shape": []},
        "b": {"type": "bytes"},
    }
    data = {"i": 2.0**40 + 1, "f": [[1, 2], [3, 4]], "s": "é", "b": [], "other": 1}
    assert tfd.dict_to_example(data, config) == example(
        i=feature("int", [2**40 + 1]),
        f=feature("float", [1, 2, 3, 4]),
        s=feature("bytes", ["é".encode()]),
        b=feature("bytes", []),
        other=feature("int", [1]),
    )
    for name, value in [("i", [1, 2]), ("i", 1.5), ("i", np.nan), ("i", "1"), ("f", [1, 2, 3]), ("s", 1)]:
        with pytest.raises(tfd.SchemaError, match=f"'{name}'"):
            tfd.dict_to_example({**data, name: value}, config)
    with pytest.raises(tfd.SchemaError, match="'i'.*lacks it"):
        tfd.dict_to_example({}, config)
    with pytest.raises(tfd.SchemaError, match="'i'.*'type'"):
        tfd.dict_to_example(data, {"i": {"type": "long"}})


@pytest.mark.parametrize("shape", [(), []])
def test_an_empty_shape_is_one_value(shape):
    config = {"s": {"type": "string", "shape": shape}}
    assert tfd.dict_to_example({"s": "ab"}, config) == example(s=feature("bytes", [b"ab"]))
    for value in ([], ["a", "b"]):
        with pytest.raises(tfd.SchemaError, match="'s'.*do not make the shape"):
            tfd.dict_to_example({"s": value}, config)


def test_feature_helpers():
    assert (
        tfd.make_int_feature(n for n in (1, 2))
        == tfd.make_int_feature({1: 0, 2: 0})
        == feature("int", [1, 2])
    )
    assert tfd.make_float_feature({0.5}) == feature("float", [0.5])
    assert tfd.make_bytes_feature(map(str, [1])) == feature("bytes", [b"1"])
    assert tfd.make_int_feature(3) == feature("int", [3])
    assert tfd.make_int_feature([]) == feature("int", [])
    assert tfd.make_float_feature(GRID) == feature("float", range(6))
    assert tfd.make_bytes_feature(["é", "b"], "string") == feature("bytes", ["é".encode(), b"b"])
    assert tfd.make_bytes_feature(b"\xff\0", "bytes") == feature("bytes", [b"\xff\0"])
    with pytest.raises(tfd.SchemaError, match="value_type"):
        tfd.make_bytes_feature(b"", "int")
