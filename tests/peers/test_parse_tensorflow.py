"""The parse functions against tf.io, on seeded random specs and records and on other producers' files."""

import collections
import itertools
import math
import random

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import tfd
from tests.support import sample_names
from tests.support.columns import encoded_example, encoded_lists, plain, typed
from tests.support.specs import DTYPES, FOUR

SHAPES = [[], [], [1], [2], [3], [2, 1], [2, 2]]
PARTITIONS = ["RowLengths", "RowSplits", "RowStarts", "RowLimits", "ValueRowIds", "UniformRowLength"]
VALUES = {
    "int64": [0, 1, -1, 127, 128, 2**32 - 1, 2**63 - 1, -(2**63)],
    "float": [0.0, -0.0, 0.1, -2.5, 1e30, float("inf"), float("nan")],
    "bytes": [b"", b"a", b"\0", b"\xff\0", b"long" * 40],
}
REFUSED = "refused"


def build(library, specs):
    """Spec objects of tfd or tf.io from (class name, kind, arguments)."""
    built = {}
    for name, (class_name, kind, arguments) in specs.items():
        make, arguments = getattr(library, class_name), dict(arguments)
        if "partitions" in arguments:
            arguments["partitions"] = [getattr(make, how)(what) for how, what in arguments["partitions"]]
        built[name] = make(dtype=DTYPES[kind] if library is tfd else tf.as_dtype(DTYPES[kind]), **arguments)
    return built


def rows_of_sparse(sparse, steps=None):
    """`steps` gives each record's count of steps, which a sparse tensor does not keep."""
    shape = sparse.dense_shape.numpy().tolist()
    rows = [[] for _ in range(shape[0])] if len(shape) > 1 else []
    if len(shape) == 3:
        rows = [[[] for _ in range(count)] for count in steps]
    for index, value in zip(sparse.indices.numpy().tolist(), sparse.values.numpy().tolist(), strict=True):
        row = rows
        for i in index[:-1]:
            row = row[i]
        row.append(value)
    return rows


def theirs(value, steps=None):
    if isinstance(value, tf.SparseTensor):
        return rows_of_sparse(value, steps)
    return value.to_list() if isinstance(value, tf.RaggedTensor) else plain(value.numpy())


def assert_same(ours, reference, note, steps=None):
    assert sorted(ours) == sorted(reference), note
    for name, tensor in reference.items():
        value = ours[name]
        assert repr(plain(value)) == repr(theirs(tensor, (steps or {}).get(name))), (name, note)
        if isinstance(value, np.ndarray) and isinstance(tensor, tf.Tensor):
            assert value.shape == tuple(tensor.shape), (name, note)
        while isinstance(value, tfd.Ragged):
            value = value.values
        if tensor.dtype != tf.string:
            assert value.dtype == tensor.dtype.as_numpy_dtype, (name, note)


def compare(function, records, *specs, steps=None):
    """Both libraries give the same values, or both refuse. Returns whether they gave values."""
    note = (function, records, specs)
    try:
        serialized = tf.constant(records, tf.string)
        wanted = getattr(tf.io, function)(serialized, *(build(tf.io, s) for s in specs))
    except tf.errors.InvalidArgumentError:
        wanted, errors = REFUSED, tfd.SchemaError
    except (TypeError, ValueError):
        wanted, errors = REFUSED, (TypeError, ValueError)
    for library in (tfd, tf.io):
        if wanted is REFUSED:
            with pytest.raises(errors):
                getattr(tfd, function)(records, *(build(library, s) for s in specs))
                pytest.fail(f"TensorFlow refuses {note}")
            continue
        found = getattr(tfd, function)(records, *(build(library, s) for s in specs))
        pairs = zip(found, wanted, strict=True) if "sequence" in function else [(found, wanted)]
        for ours, reference in pairs:
            assert_same(ours, reference, note, steps)
    return wanted is not REFUSED


class Maker:
    """Random specs, and features that mostly fit them."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def values(self, kind, count):
        return self.rng.choices(VALUES[kind], k=count)

    def spec(self, in_list=False, context=False):
        rng = self.rng
        kind, shape = rng.choice(list(VALUES)), rng.choice(SHAPES)
        names = ["VarLenFeature", "RaggedFeature"]
        names += [] if in_list else ["FixedLenFeature"] * 2
        names += [] if context else ["FixedLenSequenceFeature"] * 2
        name, arguments = rng.choice(names), {}
        if name == "FixedLenFeature":
            arguments = {"shape": shape}
            if rng.random() < 0.6:
                arguments["default_value"] = self.values(kind, math.prod(shape))
        elif name == "FixedLenSequenceFeature":
            arguments = {"shape": shape, "allow_missing": rng.random() < (0.6 if in_list else 0.97)}
            if rng.random() < (0.03 if in_list else 0.5):
                # Not -0.0: TensorFlow caches scalar constants by value, and confuses it with 0.0.
                arguments["default_value"] = rng.choice(VALUES[kind][2:])
        return name, kind, arguments

    def feature(self, spec, in_list=False):
        rng, (name, kind, arguments) = self.rng, spec
        count = math.prod(arguments.get("shape", []))
        if name != "FixedLenFeature" and not (in_list and name == "FixedLenSequenceFeature"):
            count *= rng.randrange(4)
        luck = rng.random()
        if luck < 0.05:
            return b""
        if luck < 0.08:
            kind = rng.choice(list(VALUES))
        elif luck < 0.12:
            count = rng.choice([0, count + 1])
        return typed(kind, self.values(kind, count))

    def present(self, specs):
        names = [name for name in specs if self.rng.random() < 0.9]
        return self.rng.sample(names, len(names))

    def example(self, specs):
        features = {name: self.feature(specs[name]) for name in self.present(specs)}
        return encoded_example({**features, "other": typed("float", [1.0])})

    def partitioned(self, hows, kind):
        """One record's features for consistent partitions, outermost first."""
        features, rows = {}, self.rng.randint(0, 3)
        for level, how in enumerate(hows):
            lengths = [2 if how == "UniformRowLength" else self.rng.randrange(3) for _ in range(rows)]
            if how == "ValueRowIds" and lengths:
                lengths[-1] += 1  # Row ids cannot tell of empty rows at the end.
            splits = [0, *itertools.accumulate(lengths)]
            numbers = {"RowSplits": splits, "RowStarts": splits[:-1], "RowLimits": splits[1:]}
            numbers["ValueRowIds"] = [row for row, length in enumerate(lengths) for _ in range(length)]
            features[f"p{level}"] = typed("int64", numbers.get(how, lengths))
            rows = splits[-1]
        return {**features, "v": typed(kind, self.values(kind, rows))}


@pytest.mark.parametrize("seed", range(2))
def test_random_examples(seed):
    maker, outcomes = Maker(seed), collections.Counter()
    for _ in range(200):
        specs = {name: maker.spec() for name in ["b", "a", "a/é"][: maker.rng.randint(1, 3)]}
        records = [maker.example(specs) for _ in range(maker.rng.choice([0, 1, 2, 3, 5]))]
        outcomes[compare("parse_example", records, specs)] += 1
        compare(maker.rng.choice(["parse_example", "parse_single_example"]), maker.example(specs), specs)
    assert min(outcomes[True], outcomes[False]) > 20


@pytest.mark.parametrize("seed", range(2))
def test_random_sequence_examples(seed):
    maker, outcomes = Maker(seed), collections.Counter()
    rng = maker.rng
    for _ in range(150):
        context = {name: maker.spec(context=True) for name in ["c", "d"][: rng.randint(0, 2)]}
        specs = {name: maker.spec(in_list=True) for name in ["x", "y"][: rng.randint(not context, 2)]}
        lists = [
            {
                n: [maker.feature(specs[n], True) for _ in range(rng.randrange(4))]
                for n in maker.present(specs)
            }
            for _ in range(rng.randint(1, 3))
        ]
        records = [maker.example(context) + encoded_lists(one) for one in lists]
        steps = {name: [len(one.get(name, [])) for one in lists] for name in specs}
        outcomes[compare("parse_sequence_example", records, context, specs, steps=steps)] += 1
        compare("parse_single_sequence_example", records[0], context, specs)
    assert min(outcomes[True], outcomes[False]) > 20


@pytest.mark.parametrize("outer", PARTITIONS)
@pytest.mark.parametrize("inner", [None, *PARTITIONS])
def test_partitions(outer, inner):
    maker, hows = Maker(f"{outer} {inner}"), [outer, inner] if inner else [outer]
    partitions = [(how, 2 if how == "UniformRowLength" else f"p{i}") for i, how in enumerate(hows)]
    for kind in maker.rng.sample(list(VALUES), 1 if inner else 3):
        specs = {"a": ("RaggedFeature", kind, {"value_key": "v", "partitions": partitions})}
        features = [maker.partitioned(hows, kind) for _ in range(4)]
        records = list(map(encoded_example, features))
        assert compare("parse_example", records, specs)
        assert compare("parse_single_example", records[0], specs)
    halves = [features[:3], features[3:]]
    records = [encoded_lists({name: [step[name] for step in half] for name in half[0]}) for half in halves]
    assert compare("parse_sequence_example", records, {}, specs)
    assert compare("parse_single_sequence_example", records[0], {}, specs)


RULES = [
    ("FixedLenFeature", "int64", {"shape": [3]}),
    ("FixedLenFeature", "int64", {"shape": [3], "default_value": [7, 8, 9]}),
    ("FixedLenFeature", "int64", {"shape": [3, 1], "default_value": [7, 8, 9]}),
    ("FixedLenFeature", "int64", {"shape": [3], "default_value": 7}),
    ("FixedLenFeature", "int64", {"shape": [], "default_value": 1.5}),
    ("FixedLenFeature", "int64", {"shape": [0]}),
    ("FixedLenFeature", "int64", {"shape": [None]}),
    ("FixedLenFeature", "int64", {"shape": [-1]}),
    ("FixedLenFeature", "float", {"shape": [], "default_value": 3}),
    ("FixedLenFeature", "bytes", {"shape": [], "default_value": "é"}),
    ("FixedLenSequenceFeature", "int64", {"shape": []}),
    ("FixedLenSequenceFeature", "int64", {"shape": [], "allow_missing": True}),
    ("FixedLenSequenceFeature", "int64", {"shape": [2], "allow_missing": True}),
    ("FixedLenSequenceFeature", "int64", {"shape": [3], "allow_missing": True, "default_value": -1}),
    ("VarLenFeature", "int64", {}),
    ("VarLenFeature", "float", {}),
    ("RaggedFeature", "int64", {}),
    ("RaggedFeature", "int64", {"row_splits_dtype": tf.int64}),
    ("RaggedFeature", "bytes", {}),
]


@pytest.mark.parametrize("spec", RULES, ids=str)
def test_full_empty_kindless_and_absent(spec):
    for records in [FOUR, [FOUR[0], *FOUR[2:]], *([record] for record in FOUR)]:
        compare("parse_example", records, {"a": spec})
        compare("parse_single_example", records[0], {"a": spec})
        # In a context, a FixedLenFeature with no kind is refused; TensorFlow lets it pass for shape [0].
        if spec[0] != "FixedLenSequenceFeature" and spec[2].get("shape") != [0]:
            compare("parse_sequence_example", records, {"a": spec}, {})
    for steps in [None, [], [typed("int64", [1, 1, 1])], [typed("int64", [])], [b""]]:
        record = encoded_lists({} if steps is None else {"a": steps})
        compare("parse_sequence_example", [record], {}, {"a": spec}, steps={"a": [len(steps or [])]})


def test_a_repeated_list_replaces_the_earlier_one():
    record = b"".join(encoded_lists({"a": [typed("int64", [n])] * n}) for n in (3, 2))
    assert compare("parse_sequence_example", [record], {}, {"a": RULES[10]})


def test_tensorflow_dtypes_and_shapes_in_our_specs():
    spec = {"a": tfd.FixedLenFeature(tf.TensorShape([3]), tf.int64, tf.constant([7, 8, 9]))}
    assert plain(tfd.parse_example([FOUR[0], FOUR[3]], spec)) == {"a": [[1, 1, 1], [7, 8, 9]]}


def as_tensorflow(specs):
    converted = {}
    for name, spec in specs.items():
        dtype = tf.as_dtype(spec.dtype)
        if isinstance(spec, tfd.FixedLenFeature):
            converted[name] = tf.io.FixedLenFeature(spec.shape, dtype)
        elif isinstance(spec, tfd.FixedLenSequenceFeature):
            converted[name] = tf.io.FixedLenSequenceFeature(spec.shape, dtype, spec.allow_missing)
        else:
            converted[name] = tf.io.RaggedFeature(dtype)
    return converted


@pytest.mark.parametrize("name", sample_names(lambda entry: entry.get("features") and "payload" in entry))
def test_samples(samples, expected, tmp_path, name):
    path, entry = samples / name, expected[name]
    compression = (entry["compression"] or "").upper()
    records = next(iter(tf.data.TFRecordDataset(str(path), compression).batch(10**5))).numpy().tolist()
    kinds = {n: DTYPES[kind] for n, kind in entry["features"].items() if kind}
    inferred = tfd.infer_features(path, records=len(records))
    assert {n: tf.as_dtype(inferred[n].dtype).name for n in kinds} == kinds

    wanted = tf.io.parse_example(records, as_tensorflow(inferred))
    assert_same(tfd.parse_example(records, inferred), wanted, name)
    (scanned,) = tfd.read_tfrecords(path, features=inferred, batch_size=10**5, file_path_column=None)
    assert_same(scanned, wanted, name)
    batch = tfd.Dataset(path, index_file=tmp_path / "index").get_batch(range(len(records)))
    wanted = tf.io.parse_example(records, {n: tf.io.RaggedFeature(dtype) for n, dtype in kinds.items()})
    assert_same({n: batch[n] for n in kinds}, wanted, name)

    if entry["payload"] == "sequence_example":
        lists = tfd.infer_features(path, records=len(records), feature_lists=True)
        assert sorted(lists) == sorted(entry["feature_lists"])
        wanted = tf.io.parse_sequence_example(records, as_tensorflow(inferred), as_tensorflow(lists))
        for ours, reference in zip(tfd.parse_sequence_example(records, inferred, lists), wanted, strict=True):
            assert_same(ours, reference, name)


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("size", [[50], [4, 3], [2, 2, 9]])
@pytest.mark.parametrize("already_sorted", [False, True])
def test_sparse_features(kind, size, already_sorted):
    maker, keys = Maker(f"{kind} {size}"), [f"i{axis}" for axis in range(len(size))]
    places = list(itertools.product(*(range(length + 1) for length in size)))  # Neither checks the size.
    records = [b""]
    for count in (3, 0, 7, 1):
        chosen = maker.rng.sample(places, count)
        features = {key: typed("int64", [at[axis] for at in chosen]) for axis, key in enumerate(keys)}
        records.insert(0, encoded_example(features | {"v": typed(kind, maker.values(kind, count))}))
    arguments = (keys, size) if len(size) > 1 else (keys[0], size[0])
    spec = {
        "a": tf.io.SparseFeature(arguments[0], "v", tf.as_dtype(DTYPES[kind]), arguments[1], already_sorted)
    }
    for serialized in (records, records[1], b"", [b""]):
        ours, wanted = (tool.io.parse_example(serialized, spec)["a"] for tool in (tfd, tf))
        for field in ("indices", "values", "dense_shape"):
            assert_same_array(getattr(ours, field), getattr(wanted, field))


def assert_same_array(ours, tensor):
    wanted = tensor.numpy()
    assert type(ours) is type(wanted)
    if isinstance(wanted, bytes):
        assert ours == wanted
        return
    assert (ours.dtype, ours.shape) == (wanted.dtype, wanted.shape)
    assert ours.tolist() == wanted.tolist() if ours.dtype == object else ours.tobytes() == wanted.tobytes()


NUMBERS = [*map(np.dtype, "?bBhHiIlLefdFD"), np.dtype(ml_dtypes.bfloat16)]


def noise(dtype, shape):
    numbers = np.random.default_rng(0).integers(-100, 100, shape)
    if dtype.kind in "OSU":
        return np.array([b"\0a" * abs(n) for n in numbers.ravel()], object).reshape(shape).astype(dtype)
    return np.asarray(numbers * (0.3 + 1j if dtype.kind == "c" else 1)).astype(dtype)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_raw_and_tensor_features(dtype):
    def parse(stored, spec):
        records = [tfd.dict_to_example({"x": value}).SerializeToString() for value in stored]
        return tfd.parse_example(records, {"x": spec})["x"]

    for shape in [(), (0,), (2, 0, 3), (200,), (2, 3, 4)]:
        arrays = noise(dtype, (3, *shape))
        for store in (
            lambda array: tf.io.serialize_tensor(array).numpy(),
            lambda array: tf.make_tensor_proto(array).SerializeToString(),
        ):
            stored = [store(np.asarray(array)) for array in arrays]
            wanted = tf.stack([tf.io.parse_tensor(value, dtype) for value in stored])
            assert_same_array(parse(stored, tfd.TensorFeature(shape, wanted.dtype)), wanted)
        if dtype not in (np.uint32, np.uint64):  # TensorFlow's decode_raw lacks these.
            stored = [array.tobytes() for array in arrays]
            wanted = tf.reshape(tf.io.decode_raw(stored, dtype), arrays.shape)
            assert_same_array(parse(stored, tfd.RawFeature(shape, wanted.dtype)), wanted)


@pytest.mark.parametrize("dtype", [*NUMBERS, *map(np.dtype, "OSU")], ids=str)
def test_tensors(dtype):
    for shape in [(), (0,), (1,), (2, 0, 3), (200,), (2, 3, 4)]:
        array = noise(dtype, shape).T
        tensor = tf.constant(array, tf.string if dtype.kind in "OSU" else None)
        serialized = tf.io.serialize_tensor(tensor)
        assert tfd.io.serialize_tensor(array) == tfd.io.serialize_tensor(tensor) == serialized.numpy()
        assert_same_array(tfd.io.parse_tensor(serialized), tensor)
        assert_same_array(tfd.io.parse_tensor(serialized.numpy(), tensor.dtype), tensor)


PLAIN = [1, 2**40, 0.1, True, 1j, "é", b"a\0", [], [[]], [1, 2.5], [[1], [-(2**35)]], ["a", b"\0"], (1, 2)]
TYPED = [np.dtype(code).type(1) for code in "?bBlLefd"]
LISTED = [*([value] for value in TYPED), *([np.full(2, value)] * 2 for value in TYPED)]


@pytest.mark.parametrize("value", PLAIN + TYPED + LISTED, ids=repr)
def test_python_values_get_tensorflows_dtypes(value):
    assert tfd.io.serialize_tensor(value) == tf.io.serialize_tensor(value).numpy()


@pytest.mark.parametrize("dtype", [*NUMBERS, np.dtype(object)], ids=str)
def test_tensors_with_typed_values(dtype):
    parts = [tf.make_tensor_proto(value) for value in noise(dtype, (3, 1))]
    assert not any(part.tensor_content for part in parts)
    for listed, size in itertools.product(range(4), (0, 2, 3, 5)):
        proto = type(parts[0])(dtype=parts[0].dtype)
        for part in parts[:listed]:
            proto.MergeFrom(part)
        proto.tensor_shape.CopyFrom(tf.TensorShape([size]).as_proto())
        data = proto.SerializeToString()
        assert_same_array(tfd.io.parse_tensor(data), tf.io.parse_tensor(data, tf.as_dtype(proto.dtype)))


def test_strings_in_tensor_content():
    proto = tf.make_tensor_proto([b""] * 3)
    proto.ClearField("string_val")
    proto.tensor_content = b"\x01\x00\x82\x01" + b"a" + bytes(130)
    data = proto.SerializeToString()
    assert_same_array(tfd.io.parse_tensor(data), tf.io.parse_tensor(data, tf.string))


@pytest.mark.parametrize(
    "dtype", [tf.uint8, tf.int16, tf.int64, tf.float32, tf.complex64, tf.bfloat16], ids=str
)
@pytest.mark.parametrize("little_endian", [True, False])
def test_decode_raw(dtype, little_endian):
    data = bytes(range(16))
    for value in (data, b"", [[data], [data[::-1]]]):
        ours, wanted = (tool.io.decode_raw(value, dtype, little_endian) for tool in (tfd, tf))
        assert_same_array(ours, wanted)
    if not dtype.is_complex:
        ours, wanted = (tool.io.decode_raw([data, data[:4]], dtype, fixed_length=8) for tool in (tfd, tf))
        assert_same_array(ours, wanted)
