"""What is written is what was given: no number changes in silence, and no feature appears."""

import pickle
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tfd
from tfd import pb2
from tfd._features.values import flatten, unify

ID = 123456789
ROUNDED = f"'x'.*{ID} would become 123456792"
OVERFLOW = "'x'.*beyond float32"


def ways_in(values):
    """Yield a function of a writer for each way to give it these two numbers."""
    first, second = values
    yield lambda w: w.write({"x": values})
    yield lambda w: w.write({"x": tuple(values[::-1])})
    yield lambda w: w.write({"x": [np.array([first]), np.array([second])]})
    yield lambda w: w.write({"x": np.array(values, object)})
    yield lambda w: w.write({"x": pd.DataFrame({"a": [first], "b": [second]})})
    yield lambda w: w.write({}, feature_lists={"x": values})
    yield lambda w: w.write({}, feature_lists={"x": [[first, first], [second]]})
    yield lambda w: w.write_batch({"x": values})
    yield lambda w: w.write_batch({"x": [values]})
    yield lambda w: w.write_batch({"x": [[first, first], [], [second]]})
    yield lambda w: w.write_batch({"x": [first, None, second]}, on_null="omit")
    yield lambda w: w.write_batch(pd.DataFrame({"x": [[first], [second]]}))
    yield lambda w: w.write_batch({}, feature_lists={"x": [[[first]], [[second]]]})
    yield lambda w: tfd.dict_to_example({"x": values})
    yield lambda w: tfd.dict_to_example({"x": first}, {"x": {"type": "float"}})


@pytest.mark.parametrize("kind", [tfd.TFRecordWriter, tfd.ShardedWriter])
def test_a_number_that_float32_cannot_hold_is_refused(tmp_path, kind):
    large = np.array([0.5, -1e39])
    refused = [(way, ROUNDED) for way in ways_in([ID, 0.5])]
    refused += [(way, OVERFLOW) for way in ways_in([1e39, 0.5])]
    for value in (1e39, np.float64(1e39), np.longdouble(1e39), large, large[::-1], [np.inf, 1e39]):
        refused.append((lambda w, value=value: w.write({"x": value}), OVERFLOW))
    for column in (large, pa.array(large), pa.array([[1e39]]), pd.Series(large), tfd.Ragged(large, [0, 2])):
        refused.append((lambda w, column=column: w.write_batch({"x": column}), OVERFLOW))
    refused.append((lambda w: w.write_batch(pd.DataFrame({"x": [ID, None]}), on_null="omit"), "'Int64'"))
    with kind(tmp_path / "a") as writer:
        for way, problem in refused:
            with pytest.raises(tfd.SchemaError, match=problem):
                way(writer)
        writer.write(b"only")
    assert list(tfd.read_records(tmp_path)) == [b"only"]


def test_serialize_tensor_refuses_the_same_numbers():
    for values in ([ID, 0.5], [[1e39]]):
        with pytest.raises(tfd.SchemaError, match="float32"):
            tfd.io.serialize_tensor(values)
    assert tfd.io.parse_tensor(tfd.io.serialize_tensor(np.array([ID, 1e39]))).tolist() == [ID, 1e39]


@pytest.mark.parametrize("number", [0.1, 1e-60, ID + 0.5, 1e30, 3.4028235e38, -np.inf, 2**24, -(2**63)])
def test_floats_are_rounded_and_exact_integers_pass(tmp_path, number):
    with tfd.TFRecordWriter(tmp_path / "a") as writer:
        for way in ways_in([number, 0.5]):
            way(writer)
        writer.write_batch(pd.DataFrame({"x": [number, None]}), on_null="omit")
        writer.write({"x": np.array([number, 0.5])})
    ds = tfd.Dataset(tmp_path / "a", key=None)
    assert ds[0]["x"].tolist() == ds[-1]["x"].tolist() == [np.float32(number), 0.5]


def test_an_integer_is_refused_exactly_if_it_would_change():
    rng = random.Random(0)
    numbers = [rng.choice([1, -1]) * rng.getrandbits(26) << rng.randrange(38) for _ in range(200)]
    for number in [*numbers, 2**63 - 1, 2**60 + 1, 2**24 + 1]:
        if int(np.float32(number)) == number:
            assert pb2.Feature(float_list={"value": [number]}) == tfd.make_float_feature(number)
        else:
            with pytest.raises(tfd.SchemaError, match=f"{number} would become"):
                tfd.make_float_feature(number)


def test_whole_floats_beside_a_large_integer_make_an_int_feature():
    assert tfd.make_int_feature([2**60 + 1, 2.0]).int64_list.value == [2**60 + 1, 2]


def gappy(path, steps=False):
    """Write records whose features are present, absent, empty, or without a type. Return them."""
    rng = random.Random(str(path.name))
    choices = {
        "age": [[7], [], np.empty(0, np.int64)],
        "box": [[0.5, 1.5], [], np.empty(0, np.float32)],
        "tag": [[b"a"], [], np.empty(0, "S1")],
    }
    with tfd.TFRecordWriter(path) as writer:
        for n in range(40):
            record = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.7}
            lists = {"xy": rng.choice([[], [[1], [2, 3]]])} if rng.random() < 0.5 else {}
            writer.write({"key": str(n), **record}, lists if steps else None)
    return list(map(pb2.SequenceExample.FromString, tfd.read_records(path)))


def rewritten(folder, *batches):
    with tfd.TFRecordWriter(folder / "copy") as writer:
        for batch in batches:
            writer.write_batch(batch)
    return list(map(pb2.SequenceExample.FromString, tfd.read_records(folder / "copy")))


@pytest.mark.parametrize("steps", [False, True])
def test_a_batch_is_written_back_as_it_was_stored(tmp_path, steps):
    records = gappy(path := tmp_path / "a.tfrecord", steps)
    ds, reader = tfd.Dataset(path), tfd.TFRecordRandomAccess(path)
    batch, keys = ds.get_batch(range(40)), list(map(str, range(40)))
    kinds = {"key": "string", "age": "int64", "box": "float32", "tag": "string", "xy": "int64"}
    spec = {name: tfd.VarLenFeature(kind) for name, kind in kinds.items()}
    for batches in (
        [batch],
        [pickle.loads(pickle.dumps(batch))],
        [{name: column[rows] for name, column in batch.items()} for rows in (slice(9), np.arange(9, 40))],
        [reader.get_batch(keys)],
        [reader.get_batch(keys, spec)],
        [tfd.Dataset(path, spec).get_batch(range(40))],
        tfd.read_tfrecords(path, features=spec, batch_size=16, file_path_column=None),
    ):
        assert rewritten(tmp_path, *batches) == records
    masked = reader.get_batch(["none", *keys], on_missing="mask")
    del masked["__mask__"]
    first, *rest = rewritten(tmp_path, masked)
    assert not first.context.feature and rest == records


def test_absent_features_stay_absent_in_a_combined_dataset(tmp_path):
    records = gappy(tmp_path / "a.tfrecord")
    with tfd.TFRecordWriter(tmp_path / "b.tfrecord") as writer:
        writer.write(other := tfd.dict_to_example({"key": "b", "more": 1}))
    both = tfd.concat([tfd.Dataset(tmp_path / name) for name in ("a.tfrecord", "b.tfrecord")])
    expected = [pb2.SequenceExample.FromString(other.SerializeToString()), *records[::-1]]
    assert rewritten(tmp_path, both.get_batch(range(40, -1, -1))) == expected


def test_a_default_fills_a_feature_that_a_rewritten_record_lacks(tmp_path):
    with tfd.TFRecordWriter(tmp_path / "a") as writer:
        writer.write_batch({"key": ["a", "b"], "age": [3, None]}, on_null="omit")
    rewritten(tmp_path, tfd.Dataset(tmp_path / "a").get_batch([0, 1]))
    ds = tfd.Dataset(tmp_path / "copy", {"age": tfd.FixedLenFeature([], "int64", -1)})
    assert ds.get_batch([0, 1])["age"].tolist() == [3, -1]


def random_steps(rng):
    """Steps in the forms that the kernel reads itself, and in those that it must leave to be converted."""
    numbers = rng.choice(
        [[0, -1, 2**40, True], [0.5, -0.0, 1e30], [3, 0.5], [1, 2**63], [0.5, 1e39], [ID, 0.5]]
    )
    pool = rng.choice([numbers, numbers, [b"a\0", "é", b""], [b"a", 1]])
    dtypes = rng.sample(["?", "u1", "i4", "i8", "u8", "f2", "f4", "f8", ">i4"], 2)
    width, count = rng.randrange(3), rng.randrange(4)
    table = np.arange(count * width).reshape(count, width)
    return rng.choice(
        [
            rng.choices(pool, k=count),
            [rng.choice([list, tuple])(rng.choices(pool, k=rng.randrange(3))) for _ in range(count)],
            [np.arange(rng.randrange(3)).astype(dtypes[0]) for _ in range(count)],
            [np.arange(rng.randrange(3)).astype(rng.choice(dtypes)) for _ in range(count)],
            table.astype(dtypes[0], order=rng.choice("CF")),
        ]
    )


def test_steps_and_rows_are_stored_as_if_each_were_converted_alone(tmp_path):
    rng, wanted = random.Random(0), []
    with tfd.TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        for steps in (random_steps(rng) for _ in range(300)):
            ways = [
                (writer.write, {}, {"x": steps}),
                (writer.write_batch, {}, {"x": [steps, steps]}),
                (writer.write_batch, {"x": steps}, None),
            ]
            try:
                parts = unify("x", [flatten("x", step) for step in steps])
            except tfd.SchemaError:
                for write, *arguments in ways:
                    with pytest.raises(tfd.SchemaError, match="'x'"):
                        write(*arguments)
                continue
            for write, *arguments in ways:
                write(*arguments)
            typed = [np.array(p, object) if isinstance(p, list) else [] if p is None else p for p in parts]
            features = [tfd.dict_to_example({"x": p}).features.feature["x"] for p in typed]
            wanted += [features] * 3 + features
    for record, features in zip(tfd.read_records(writer.path), wanted, strict=True):
        found = pb2.SequenceExample.FromString(bytes(record))
        if isinstance(features, list):
            assert list(found.feature_lists.feature_list["x"].feature) == features
        else:
            assert found.context.feature["x"] == features
