"""The parser and the column encoder reuse one record's layout for the next. Neighbours must not matter."""

import os
import random
import threading

import numpy as np
import pytest

import tfd
from tfd import _core
from tfd._features.encoding import encode_example

NAMES = ["", "a", "ab", "label", "a-name-of-more-than-sixteen-bytes", "a-name-of-MORE-than-sixteen-bytes"]


def outcome(parser, records):
    parsed = parser.parse([_core.Batch(records)])[0]
    if parsed.failure:
        return parsed.failure[0]
    return [parsed.take(column, "bytes")[0].tobytes() for column in (0, 1)], parsed.take(2, "bytes")[
        0
    ].tolist()


@pytest.mark.parametrize("originals", [1, 2])  # After two, a record's whole shape is remembered.
def test_a_changed_record_parses_alike_after_its_original(originals):
    rng = random.Random(0)
    failures = set()
    for _ in range(30):
        names = rng.sample(NAMES, 4)
        values = [rng.randrange(300), [0.5, 2.0], rng.randbytes(rng.choice([0, 3, 40, 130])), [1, 2]]
        record = encode_example(dict(rng.sample(list(zip(names, values, strict=True)), 4)), None)
        plans = zip(names, ["int64", "float", "bytes"], [1, 2, 1], strict=False)
        parser = _core.Parser([(name.encode(), False, kind, n, True, None, True) for name, kind, n in plans])
        numbers, strings = outcome(parser, [record] * originals)
        for at in range(len(record)):
            for byte in (record[at] ^ 1, record[at] ^ 0x80, rng.randrange(256)):
                changed = record[:at] + bytes([byte]) + record[at + 1 :]
                # An empty second piece of the map leaves the record to the general parser.
                alone = outcome(parser, [b"\x0a\x00" + changed])
                after = outcome(parser, [*[record] * originals, changed])
                if isinstance(alone, str):
                    failures.add(alone)
                    assert after == alone
                else:
                    joined = [a + b for a, b in zip(numbers, alone[0], strict=True)]
                    assert after == (joined, strings + alone[1])
    assert failures >= {"malformed", "missing", "count"}


@pytest.mark.parametrize(("width", "name_size"), [(3, 1), (64, 1), (65, 1), (60, 40), (1, 2100)])
def test_runs_of_records_of_few_shapes_parse_as_each_does_alone(width, name_size):
    """Also with more entries, and longer heads, than can be remembered."""
    rng = random.Random(width)
    names = [str(number).rjust(name_size, "n") for number in range(width)]
    spec = {name: tfd.VarLenFeature("int64") for name in names[1:]}
    spec[names[0]] = tfd.FixedLenFeature([], "int64", -1)

    def record(style):
        chosen = random.Random(style).sample(names, width - style % 2)
        sizes = {name: 1 if name == names[0] else (style + len(name)) % 3 + 1 for name in chosen}
        return encode_example({name: rng.choices(range(100), k=n) for name, n in sizes.items()}, None)

    records = [record(style) for style in rng.choices(range(7), k=40) for _ in range(rng.randint(1, 4))]
    together = tfd.parse_example(records, spec)
    for number, one in enumerate(records):
        for name, alone in tfd.parse_example([one], spec).items():
            assert together[name][number].tolist() == alone[0].tolist()


def test_columns_of_changing_sizes_are_written_as_their_rows(tmp_path):
    rng = random.Random(1)
    sizes = [size for size in range(140) for _ in range(2)]
    pairs = np.array([[rng.randbytes(size), "é" * (size % 3)] for size in sizes], object)
    columns = {
        "one": pairs[:, 0],
        "pair": np.asfortranarray(pairs),
        "some": [[b"ab", b""][: size % 3] or np.array([], "S1") for size in sizes],
        "number": np.array([1 << size % 63 for size in sizes * 2])[::2],
    }
    with tfd.TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        writer.write_batch(columns)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    assert list(tfd.read_records(tmp_path / "a.tfrecord")) == [encode_example(row, None) for row in rows]
    spec = {"one": tfd.FixedLenFeature((), "string")}
    (batch,) = tfd.read_tfrecords(tmp_path / "a.tfrecord", features=spec)
    assert batch["one"].tolist() == pairs[:, 0].tolist()


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("fate", ["removed", "cut", "not reached"])
def test_a_file_that_is_started_early_fails_in_its_turn(tmp_path, fate, copy):
    rng = random.Random(2)
    values = [rng.randbytes(10_000) for _ in range(300)]
    paths = [tmp_path / f"{name}.tfrecord.gz" for name in "ab"]
    for path in paths:
        with tfd.TFRecordWriter(path, compression_level=1) as writer:
            writer.write_batch({"x": values})
    spec, threads = {"x": tfd.FixedLenFeature((), "string")}, threading.active_count()
    scan = tfd.read_tfrecords(paths, features=spec, batch_size=10, copy=copy, num_parallel_calls=1)
    batches, seen = iter(scan), []
    if fate == "not reached":
        next(batches)
        batches.close()
    else:
        if fate == "removed":
            paths[1].unlink()
        else:
            os.truncate(paths[1], 1_000_000)
        with pytest.raises((OSError, tfd.CorruptDataError), match=r"b\.tfrecord\.gz"):
            for batch in batches:
                seen += map(bytes, batch["x"])
        assert len(seen) >= len(values) and seen == (values * 2)[: len(seen)]
    assert threading.active_count() == threads
