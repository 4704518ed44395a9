"""Nulls are left out of records, and come back in Arrow."""

import pickle
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tfd

FIXED, VAR = tfd.FixedLenFeature, tfd.VarLenFeature


def write(path, columns, lists=None):
    with tfd.TFRecordWriter(path) as writer:
        writer.write_batch(columns, lists, on_null="omit")
    return path


def read(inputs, features, **options):
    scan = tfd.read_tfrecords(inputs, features=features, file_path_column=None, arrow_nulls=True, **options)
    scan.to_arrow().close()  # So that the pickle holds the parser for Arrow.
    table = pa.table(pickle.loads(pickle.dumps(scan)))
    table.validate(full=True)
    return table


@pytest.mark.parametrize("seed", range(12))
def test_a_table_round_trips(tmp_path, seed):
    rng = random.Random(seed)

    def some(make):
        return [make() for _ in range(rng.randrange(3))]

    cases = {
        "n": (pa.int64(), FIXED([], "int64"), lambda: rng.choice([0, 2**63 - 1, -5])),
        "x": (pa.float32(), FIXED([], "float32", 7.0), lambda: rng.choice([0, rng.random()])),
        "text": (pa.string(), FIXED([], "string"), lambda: rng.choice(["", "é" * 99])),
        "flag": (pa.bool_(), FIXED([], "int64"), lambda: rng.random() < 0.5),
        "xy": (pa.list_(pa.float32(), 2), FIXED([2], "float32"), lambda: [rng.random(), 1]),
        "ids": (pa.list_(pa.int64()), VAR("int64"), lambda: some(lambda: rng.randrange(999))),
        "words": (pa.list_(pa.binary()), tfd.RaggedFeature("string"), lambda: some(lambda: rng.randbytes(2))),
        "steps": (pa.list_(pa.list_(pa.int64())), VAR("int64"), lambda: some(lambda: some(lambda: 3))),
    }
    count, columns = rng.choice([1, 9, 70]), {}
    for name, (kind, _, make) in cases.items():
        share = rng.choice([0, 0.3, 0.9, 1])
        rows = [None if rng.random() < share else make() for _ in range(count)]
        columns[name] = pa.chunked_array([pa.array([make(), *rows[:4]], kind)[1:], pa.array(rows[4:], kind)])
    steps = columns.pop("steps")
    lists = {"steps": steps} if seed % 2 and steps[0].is_valid else None
    with tfd.ShardedWriter(tmp_path / "a", max_records=25, index=False) as writer:
        writer.write_batch(pa.table(columns), lists, on_null="omit")
    table = pa.table(columns | (lists or {}))
    features = {name: cases[name][1] for name in table.column_names}
    found = read(writer.paths, features, batch_size=11, num_parallel_calls=1 + seed % 3)
    assert found.cast(table.schema).to_pylist() == table.to_pylist()


BIG = 2**62 + 1


@pytest.mark.parametrize(
    "column, value",
    [
        ([None, BIG, None], BIG),
        ((None, [1.5, 2], None), [1.5, 2]),
        (np.array([None, "a", None]), "a"),
        (np.ma.array([0, BIG, 0], mask=[1, 0, 1]), BIG),
        (np.ma.array(np.ones((3, 2)), mask=[[1, 1], [0, 0], [1, 1]]), [1.0, 1.0]),
        (pd.Series([None, BIG, None], [5, 5, 0], "Int64"), BIG),
        (pd.Series([np.nan, 0.5, None]), 0.5),
        (pd.Series([None, "a", np.nan]), "a"),
        (pd.Series([None, "a", None], dtype="category"), "a"),
        (pd.Series([None, [BIG], None], dtype=pd.ArrowDtype(pa.list_(pa.int64()))), BIG),
        (pa.array([None, float("nan"), None]), float("nan")),
        (pa.array([None, "a", None]).dictionary_encode(), "a"),
        (pa.array([None, "a", None]).dictionary_encode(null_encoding="encode"), "a"),
        (pa.array([None, "a", None], pa.string_view()), "a"),
        (pa.array([None, ["a", "b"], None], pa.large_list(pa.string_view())), ["a", "b"]),
    ],
)
def test_records_are_those_of_dicts_without_the_feature(tmp_path, column, value):
    path = write(tmp_path / "a.tfrecord", {"a": column, "none": pa.nulls(3), "b": [None, 1, 2]})
    with tfd.TFRecordWriter(tmp_path / "b.tfrecord") as writer:
        for record in ({}, {"a": value, "b": 1}, {"b": 2}):
            writer.write(record)
    assert path.read_bytes() == (tmp_path / "b.tfrecord").read_bytes()


@pytest.mark.parametrize(
    "columns, on_null, message",
    [
        ({"a": [1, None]}, "raise", "'a'.*on_null='omit'"),
        (pa.table({"a": [1, None]}), "raise", "'a'.*on_null='omit'"),
        ({"a": [[1, None], None]}, "omit", "inside a list"),
        (pa.table({"a": [[1, None], None]}), "omit", "inside a list"),
        (
            {"a": pd.Series([[1, None], None], dtype=pd.ArrowDtype(pa.list_(pa.int64())))},
            "omit",
            "inside a list",
        ),
        ({"a": np.ma.array(np.ones((2, 2)), mask=[[1, 1], [0, 1]])}, "omit", "inside a list"),
        ({"a": [1, None], "b": [1]}, "omit", "1 rows, but 'a' has 2"),
        ({"a": pa.scalar(1)}, "omit", "'a'"),
        ({"a": [1]}, "drop", "on_null must be one of"),
    ],
)
def test_a_refused_batch_writes_nothing(tmp_path, columns, on_null, message):
    with tfd.TFRecordWriter(tmp_path / "a.tfrecord") as writer, pytest.raises(tfd.Error, match=message):
        writer.write_batch(columns, on_null=on_null)
    assert (tmp_path / "a.tfrecord").read_bytes() == b""


def test_a_feature_list_is_null_only_where_it_is_absent(tmp_path):
    steps = [None, [], [[1, 2]]]
    path = write(tmp_path / "a.tfrecord", {"n": [None, 1, 2]}, {"steps": steps})
    for spec in (tfd.FixedLenSequenceFeature([2], "int64"), VAR("int64")):
        assert read(path, {"n": FIXED([], "int64"), "steps": spec})["steps"].to_pylist() == steps


def test_a_feature_of_no_kind_is_an_empty_list_or_a_null_scalar(tmp_path):
    path = write(tmp_path / "a.tfrecord", {"a": [[], None]})
    assert read(path, {"a": VAR("int64")})["a"].to_pylist() == [[], None]
    assert read(path, {"a": FIXED([], "int64")})["a"].to_pylist() == [None, None]


def test_iterating_still_follows_the_spec(tmp_path):
    path = write(tmp_path / "a.tfrecord", {"a": [1, None]})
    (batch,) = tfd.read_tfrecords(path, features={"a": FIXED([], "int64", -1)}, arrow_nulls=True)
    assert batch["a"].tolist() == [1, -1]
    with pytest.raises(tfd.SchemaError, match="is missing"):
        list(tfd.read_tfrecords(path, features={"a": FIXED([], "int64")}, arrow_nulls=True))
    with pytest.raises(tfd.SchemaError, match="found 1 int64 value"):
        tfd.read_tfrecords(path, features={"a": FIXED([2], "int64")}, arrow_nulls=True).to_arrow().read_all()
