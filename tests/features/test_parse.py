"""Specs, the parse functions, Ragged and infer_features. tests/peers compares them with TensorFlow."""

import contextlib
import pickle
import random
import sys
import threading

import numpy as np
import pytest
from google.protobuf.message import DecodeError

import tfd
from tests.support import example, feature, write_records
from tests.support.columns import (
    encoded_lists,
    plain,
    row_columns,
    row_record,
    row_spec,
)
from tests.support.example_encodings import LEGAL, MALFORMED, RandomEncoder
from tests.support.protobuf import cases, needs_native_protobuf
from tests.support.specs import DTYPES, FOUR
from tests.support.walker import mutate, reference, reference_lists
from tfd import FixedLenFeature, FixedLenSequenceFeature, RaggedFeature, VarLenFeature, _core
from tfd._features.parser import Parser


def column(records, spec):
    return tfd.parse_example(records, {"a": spec})["a"]


# Specs and columns


def test_columns_are_writable_arrays_in_the_order_of_the_spec():
    spec = dict(reversed(row_spec().items()))
    columns = tfd.parse_example([row_record(n) for n in range(9)], spec)
    assert list(columns) == list(spec)
    assert plain(columns) == row_columns(range(9))
    arrays = [c.values if isinstance(c, tfd.Ragged) else c for c in columns.values()]
    assert [array.dtype for array in arrays] == [object, np.int64, np.float32, np.int64, object]
    assert all(array.flags.writeable and array.flags.c_contiguous for array in arrays)
    assert type(columns["key"][0]) is bytes


def test_one_record():
    for parse in (tfd.parse_single_example, tfd.parse_example):
        sample = parse(row_record(2), row_spec())
        assert (type(sample["key"]), sample["key"], sample["words"]) == (bytes, b"k2", [b"w2\0"] * 2)
        assert (sample["n"], sample["n"].dtype, sample["n"].shape) == (2, np.int64, ())
        assert (sample["tokens"].tolist(), sample["point"].tolist()) == ([2, 3], [1.0, -0.5])


def test_no_records():
    columns = tfd.parse_example([], row_spec())
    assert plain(columns) == row_columns([])
    assert (columns["point"].shape, columns["tokens"].offsets.tolist()) == ((0, 2), [0])


@pytest.mark.parametrize(
    "holder",
    [
        tuple,
        iter,
        lambda r: np.array(r, object),
        lambda r: [*map(bytearray, r)],
        lambda r: [*map(memoryview, r)],
    ],
)
def test_holders_of_records(holder):
    assert plain(tfd.parse_example(holder([row_record(1), row_record(2)]), row_spec())) == row_columns([1, 2])


@pytest.mark.parametrize("records", [["text"], [None], [1], "text", None])
def test_records_are_bytes(records):
    with pytest.raises((TypeError, tfd.InputError)):
        tfd.parse_example(records, {"a": VarLenFeature("int64")})


@pytest.mark.parametrize(
    ("value", "dtypes"),
    [
        (7, ["int64", int, np.int64, np.dtype("int64")]),
        (0.5, ["float32", float, np.float32, np.dtype("float32")]),
        (b"x", ["string", "bytes", bytes, str, np.bytes_, object]),
    ],
)
def test_names_of_dtypes(value, dtypes):
    for dtype in dtypes:
        assert column([example(a=value)], FixedLenFeature((), dtype)).tolist() == [value]


@pytest.mark.parametrize(
    "make",
    [
        lambda: FixedLenFeature([], "int32"),
        lambda: FixedLenFeature([], np.float64),
        lambda: VarLenFeature("nonsense"),
        lambda: FixedLenFeature([None], "int64"),
        lambda: FixedLenFeature([-1], "int64"),
        lambda: FixedLenFeature([2], "int64", 0),
        lambda: FixedLenFeature([], "int64", 1.5),
        lambda: FixedLenFeature([], "int64", "1"),
        lambda: FixedLenFeature([], "int64", 2**63),
        lambda: FixedLenFeature([], "string", 1),
        lambda: FixedLenFeature([2**40, 2**40], "int64"),
        lambda: FixedLenSequenceFeature([], "int64"),
        lambda: "int64",
    ],
)
def test_bad_specs(make):
    with pytest.raises((TypeError, ValueError)):
        column([b""], make())


def test_an_empty_spec():
    with pytest.raises(ValueError):
        tfd.parse_example([b""], {})
    with pytest.raises(ValueError):
        tfd.parse_sequence_example([b""])


def test_defaults_are_not_shared_between_results():
    spec = {"a": FixedLenFeature([2], "int64", [8, 9])}
    tfd.parse_single_example(b"", spec)["a"][:] = 0
    tfd.parse_example([b""], spec)["a"][:] = 0
    assert plain(tfd.parse_example([b""], spec)) == {"a": [[8, 9]]}


def test_a_spec_that_changes_between_calls():
    spec = {"a": VarLenFeature("int64")}
    assert plain(tfd.parse_single_example(example(a=1), spec)) == {"a": [1]}
    spec.update(a=FixedLenFeature([], "int64"), b=FixedLenFeature([], "float32", 0.0))
    assert repr(plain(tfd.parse_single_example(example(a=1), spec))) == "{'a': 1, 'b': 0.0}"
    spec["b"] = FixedLenFeature([], "float32", -0.0)
    assert repr(plain(tfd.parse_single_example(example(a=1), spec))) == "{'a': 1, 'b': -0.0}"


def test_full_empty_kindless_and_absent():
    for spec in (VarLenFeature("int64"), RaggedFeature("int64")):
        assert column(FOUR, spec).to_list() == [[1, 1, 1], [], [], []]
    padded = column(FOUR, FixedLenSequenceFeature([], "int64", allow_missing=True, default_value=-1))
    assert padded.tolist() == [[1, 1, 1]] + [[-1] * 3] * 3
    with_default = FixedLenFeature([3], "int64", [7, 8, 9])
    assert column([FOUR[0], *FOUR[2:]], with_default).tolist() == [[1, 1, 1], [7, 8, 9], [7, 8, 9]]
    with pytest.raises(tfd.SchemaError, match="record 1"):
        column(FOUR, with_default)
    for record in FOUR[1:]:
        with pytest.raises(tfd.SchemaError):
            column([record], FixedLenFeature([3], "int64"))


@pytest.mark.parametrize(
    ("partition", "numbers"),
    [
        ("RowLengths", [1, 1]),
        ("RowLengths", [4, -1]),
        ("RowLengths", []),
        ("RowLengths", [2**63 - 1, 2**63 - 1, 5]),
        ("RowSplits", [1, 3]),
        ("RowSplits", [0, 2]),
        ("RowSplits", [0, 4, 3]),
        ("RowStarts", [1]),
        ("RowStarts", [0, 4]),
        ("RowLimits", [2]),
        ("RowLimits", [-1, 3]),
        ("ValueRowIds", [0, 1]),
        ("ValueRowIds", [1, 0, 1]),
        ("ValueRowIds", [-1, 0, 0]),
    ],
)
def test_partitions_are_always_checked(partition, numbers):
    spec = RaggedFeature("int64", partitions=[getattr(RaggedFeature, partition)("p")], validate=False)
    with pytest.raises(tfd.SchemaError):
        column([example(a=[1, 2, 3], p=numbers)], spec)


def test_values_never_move_between_records():
    records = [example(a=[1, 2, 3], p=[1, 1]), example(a=[4], p=[2])]
    for partition in (RaggedFeature.RowLengths("p"), RaggedFeature.UniformRowLength(2)):
        with pytest.raises(tfd.SchemaError):
            column(records, RaggedFeature("int64", partitions=[partition]))


def test_sequence_examples():
    records = [
        example(id=1) + encoded_lists({"xy": [feature([1, 2]), feature([3, 4])], "w": [feature(b"a"), b""]}),
        example(id=2) + encoded_lists({"xy": [feature([5, 6])]}),
    ]
    context = {"id": FixedLenFeature([], "int64")}
    lists = {"xy": FixedLenSequenceFeature([2], "int64"), "w": VarLenFeature("string")}
    assert plain(tfd.parse_sequence_example(records, context, lists)) == [
        {"id": [1, 2]},
        {"xy": [[[1, 2], [3, 4]], [[5, 6], [0, 0]]], "w": [[[b"a"], []], []]},
        {"xy": [2, 1]},
    ]
    single = tfd.parse_single_sequence_example(records[0], sequence_features=lists)
    assert plain(single) == [{}, {"xy": [[1, 2], [3, 4]], "w": [[b"a"], []]}]


def test_other_threads_run_while_a_batch_is_parsed():
    kernel, batch = Parser(row_spec()).kernel, _core.Batch([row_record(7)] * 20_000)
    ticks, done, interval = [], threading.Event(), sys.getswitchinterval()

    def tick():
        while not done.wait(0.0001):
            ticks.append(None)

    def ticked_while_parsing():
        before = len(ticks)
        kernel.parse([batch])
        return len(ticks) > before

    thread = threading.Thread(target=tick)
    sys.setswitchinterval(1000)  # Now a thread loses the GIL only by giving it up.
    try:
        thread.start()
        assert any(ticked_while_parsing() for _ in range(500))
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)


# Errors

MISFITS = {
    "missing": (example(other=1), ["int64", "missing|absent|no such|lacks"]),
    "wrong type": (example(label=[0.5] * 3), ["int64", "float"]),
    "wrong count": (example(label=[1] * 47), [r"\b3\b", r"\b47\b"]),
}


@pytest.mark.parametrize("case", MISFITS)
@pytest.mark.parametrize("way", ["parse", "item", "iterate", "batch", "view", "keys", "scan", "split scan"])
def test_a_schema_error_says_what_and_where(tmp_path, case, way):
    bad, patterns = MISFITS[case]
    good = [example(key=f"k{n}", label=[n] * 3) for n in range(40)]
    good[28] = example(key="k28") + bad
    write_records(tmp_path / "first.tfrecord", good[:5])
    write_records(tmp_path / "second.tfrecord", good[5:])
    spec = {"key": FixedLenFeature([], "string"), "label": FixedLenFeature([3], "int64")}
    read = {
        "parse": lambda: tfd.parse_example(good[5:], spec),
        "item": lambda: tfd.Dataset(tmp_path, spec)[28],
        "iterate": lambda: list(tfd.Dataset(tmp_path, spec)),
        "batch": lambda: tfd.Dataset(tmp_path, spec).get_batch([0, 28, 1]),
        "view": lambda: tfd.Dataset(tmp_path, spec)[::-1].get_batch([11]),
        "keys": lambda: tfd.TFRecordRandomAccess(tmp_path).get_batch(["k0", "k28"], spec),
        "scan": lambda: list(tfd.read_tfrecords(tmp_path, features=spec, batch_size=8)),
        "split scan": lambda: list(
            tfd.read_tfrecords(tmp_path, features=spec, target_shard_bytes=300, split_files=True)
        ),
    }[way]
    for pattern in ["label", r"record 23\b", *patterns, *([] if way == "parse" else ["second.tfrecord"])]:
        with pytest.raises(tfd.SchemaError, match=f"(?i){pattern}") as caught:
            read()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


# The wire format, against protobuf


def check_against_protobuf(payload, names):
    features, lists = reference(payload), reference_lists(payload)
    for name in names:
        found, values = features.get(name, (None, []))
        steps = lists.get(name, [])
        for kind, dtype in DTYPES.items():
            spec = {name: VarLenFeature(dtype)}
            if found in (kind, None):
                got = tfd.parse_example([payload, b"", payload], spec)[name].to_list()
                assert repr(got) == repr([values, [], values]), payload.hex()
                if values:
                    fixed = tfd.parse_single_example(payload, {name: FixedLenFeature([len(values)], dtype)})
                    assert repr(plain(fixed[name])) == repr(values), payload.hex()
            else:
                with pytest.raises(tfd.SchemaError):
                    tfd.parse_example([payload], spec)
            if any(found not in (kind, None) for found, _ in steps):
                with pytest.raises(tfd.SchemaError):
                    tfd.parse_sequence_example([payload], None, spec)
            elif lists:
                got = tfd.parse_sequence_example([payload], None, spec)[1][name].to_list()
                assert repr(got) == repr([[values for _, values in steps]]), payload.hex()


@pytest.mark.parametrize("case", cases(LEGAL))
def test_legal_encoding(case):
    check_against_protobuf(LEGAL[case], ["a", "b", "ab", "", "é"])


@needs_native_protobuf
def test_random_encodings():
    encoder = RandomEncoder(random.Random(4))
    for _ in range(150):
        check_against_protobuf(encoder.sequence_example(), encoder.NAMES)


@pytest.mark.parametrize("case", [case for case in MALFORMED if case != "key not UTF-8"])
def test_malformed_encoding(case):
    dtype = "float32" if "float" in case else "int64"
    with pytest.raises(tfd.Error):
        tfd.parse_example([b"", MALFORMED[case]], {"a": VarLenFeature(dtype), "b": VarLenFeature(dtype)})


@needs_native_protobuf
def test_garbage_gives_protobufs_answer_or_an_error():
    rng = random.Random(5)
    seeds, spec, accepted = list(LEGAL.values()), {"a": VarLenFeature("int64")}, 0
    for _ in range(4000):
        payload = mutate(rng, rng.choice(seeds))
        got = None
        with contextlib.suppress(tfd.Error):
            got = tfd.parse_example([payload], spec)["a"].to_list()
        with contextlib.suppress(DecodeError):
            kind, values = reference(payload).get("a", (None, []))
            assert got == ([values] if kind in ("int64", None) else None), payload.hex()
            accepted += 1
    assert accepted > 100


# Ragged


def test_ragged():
    rows = [[1, 2, 3], [], [4], []]
    ragged = column([example(a=values) for values in rows], VarLenFeature("int64"))
    assert (ragged.values.tolist(), ragged.offsets.tolist(), len(ragged)) == (
        [1, 2, 3, 4],
        [0, 3, 3, 4, 4],
        4,
    )
    assert [ragged[i].tolist() for i in range(-4, 4)] == rows * 2
    assert [values.tolist() for values in ragged] == pickle.loads(pickle.dumps(ragged)).to_list() == rows
    for part in (slice(1, 3), slice(2, None), slice(3, 1), slice(None, None, -2)):
        assert ragged[part].to_list() == rows[part]
    for outside in (4, -5):
        with pytest.raises(IndexError):
            ragged[outside]


def test_to_padded():
    ragged = column([example(a=[1, 2, 3]), b"", example(a=4)], VarLenFeature("int64"))
    assert ragged.to_padded().tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0]]
    assert ragged.to_padded(2, -1).tolist() == [[1, 2], [-1, -1], [4, -1]]
    assert ragged[1:].to_padded(length=4).tolist() == [[0] * 4, [4, 0, 0, 0]]
    assert (ragged.to_padded().dtype, ragged.to_padded(dtype=np.int32).dtype) == (np.int64, np.int32)
    assert ragged.to_padded(0).shape == (3, 0)
    assert column([], VarLenFeature("float32")).to_padded().shape == (0, 0)
    words = column([example(a=[b"x\0", b"y"]), b""], VarLenFeature("string"))
    assert words.to_padded(value=b"-\0").tolist() == [[b"x\0", b"y"], [b"-\0", b"-\0"]]
    assert words.to_padded().tolist() == [[b"x\0", b"y"], [b"", b""]]


# infer_features


def test_infer_features(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", map(row_record, range(12)))
    spec = tfd.infer_features(path)
    assert spec == row_spec() == pickle.loads(pickle.dumps(spec))
    assert list(tmp_path.iterdir()) == [path]
    assert plain(tfd.Dataset(path, spec).get_batch(range(12))) == row_columns(range(12))


def test_a_feature_that_some_records_lack_has_a_variable_length(tmp_path):
    write_records(tmp_path / "a.tfrecord", [example(first=1, both=0.5, blank=None)])
    write_records(tmp_path / "b.tfrecord", [example(second=b"x", both=1.5, blank=2)])
    assert tfd.infer_features(tmp_path) == {
        "first": VarLenFeature("int64"),
        "second": VarLenFeature("string"),
        "blank": VarLenFeature("int64"),
        "both": FixedLenFeature([], "float32"),
    }


def test_infer_features_refuses_an_unknown_on_corrupt(tmp_path):
    with pytest.raises(ValueError, match="on_corrupt"):
        tfd.infer_features(write_records(tmp_path / "a.tfrecord", [example(a=1)]), on_corrupt="ignore")


def test_infer_feature_lists(tmp_path):
    lists = [{"xy": [feature([1, 2])] * n, "w": [feature([b"a"] * n)]} for n in (1, 2)]
    records = [example(id=1) + encoded_lists(steps) for steps in lists]
    path = write_records(tmp_path / "a.tfrecord", records)
    specs = tfd.infer_features(path), tfd.infer_features(path, feature_lists=True)
    context, steps, _ = plain(tfd.parse_sequence_example(records, *specs))
    assert (context, steps["w"], steps["xy"][1]) == ({"id": [1, 1]}, [[[b"a"]], [[b"a"] * 2]], [[1, 2]] * 2)


@pytest.mark.parametrize("records", [[example(label=1), example(label=0.5)], [b"\xff\xff"]])
def test_records_that_no_spec_fits(tmp_path, records):
    with pytest.raises(tfd.SchemaError, match="a.tfrecord"):
        tfd.infer_features(write_records(tmp_path / "a.tfrecord", records))


@pytest.mark.parametrize("bits", [7, 14, 17, 28, 29, 63])
def test_long_lists_of_integers(bits):
    rng = np.random.default_rng(bits)
    rows = [(rng.integers(0, 2**bits, size) >> rng.integers(0, 9, size)).tolist() for size in range(1, 120)]
    rows.append([*rows[-1], -1, *rows[-1]])
    parsed = tfd.parse_example([example(x=row) for row in rows], {"x": tfd.VarLenFeature("int64")})
    assert parsed["x"].to_list() == rows
