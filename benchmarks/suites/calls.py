"""Less common calls, each against the usual way to do the same work. All figures are CPU time."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tfd
from benchmarks.harness import peers
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, as_lists, check_same
from benchmarks.harness.timing import alternate, stopwatch

suite = Suite(["numpy", "tensorflow", "zstandard", "isal"])

_SPEC = {
    "id": tfd.FixedLenFeature([], "int64"),
    "label": tfd.FixedLenFeature([], "int64"),
    "text": tfd.FixedLenFeature([], "string"),
    "vector": tfd.FixedLenFeature([32], "float32"),
}


def _compare(
    context: Context, label: str, ours: Callable[[], Any], peer: str, theirs: Callable[[], Any], target: float
) -> Row:
    def cpu(call: Callable[[], Any]) -> float:
        with stopwatch():
            start = time.process_time()
            call()
            return time.process_time() - start

    times = alternate({"ours": partial(cpu, ours), "theirs": partial(cpu, theirs)}, context.rounds(9))
    return Row(label, "s", times["ours"], peer, times["theirs"], max_factor=target)


def _columns(count: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    words = rng.zipf(1.3, (count, 20)).tolist()
    return {
        "id": np.arange(count),
        "label": rng.integers(1000, size=count),
        "text": [" ".join(f"w{word}" for word in row).encode() for row in words],
        "vector": rng.random((count, 32), np.float32),
    }


def _write(path: Path, columns: Any, lists: Any = None) -> Path:
    with tfd.TFRecordWriter(path, atomic=False) as writer:
        writer.write_batch(columns, lists)
    return path


def _write_each(path: Path, records: list[tuple[Any, Any]]) -> Path:
    with tfd.TFRecordWriter(path, atomic=False) as writer:
        for record, lists in records:
            writer.write(record, lists)
    return path


def _rows(columns: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _each(call: Callable[..., Any], arguments: list[Any], *rest: Any) -> Callable[[], None]:
    def run() -> None:
        for argument in arguments:
            call(argument, *rest)

    return run


@suite.measure
def sparse(context: Context) -> Iterator[Row]:
    """Parsing batches of 1,024 records, each with 100 values of a SparseFeature."""
    tf, rng, count = peers.load("tensorflow"), np.random.default_rng(0), context.scaled(1024)
    indices = np.array([rng.choice(100_000, 100, replace=False) for _ in range(count)])
    spec = {"x": tf.io.SparseFeature("index", "value", tf.float32, 100_000)}
    for order, stored in (("sorted", np.sort(indices)), ("unsorted", indices)):
        with context.scratch() as folder:
            path = _write(folder / "a.tfrecord", {"index": stored, "value": rng.random(stored.shape)})
            records = list(map(bytes, tfd.read_records(path)))
        tensor, parse = tf.constant(records), tf.function(lambda batch: tf.io.parse_example(batch, spec))
        found = tfd.parse_example(records, spec)["x"], parse(tensor)["x"]
        check_same("sparse", *(as_lists({"at": one.indices, "values": one.values}) for one in found))
        ours, theirs = _each(tfd.parse_example, [records] * 10, spec), _each(parse, [tensor] * 10)
        yield _compare(context, f"`SparseFeature`, {order}, 10 batches", ours, "TensorFlow", theirs, 0.7)


def _drain(batches: Any) -> None:
    for _ in batches:
        pass


def _tf_arrays(tf: Any, path: Path, shape: tuple[int, ...], size: int, is_raw: bool) -> Any:
    """Return tf.data's batches. `parse_tensor` takes one value, and unrolled it beats `map` and `map_fn`."""

    def parse(records: Any) -> Any:
        stored = tf.io.parse_example(records, {"x": tf.io.FixedLenFeature([], tf.string)})["x"]
        if is_raw:
            return tf.reshape(tf.io.decode_raw(stored, tf.float16), [-1, *shape])
        return tf.stack([tf.io.parse_tensor(one, tf.float16) for one in tf.unstack(stored, size)])

    return tf.data.TFRecordDataset(str(path)).batch(size).map(parse)


@suite.measure
def stored_arrays(context: Context) -> Iterator[Row]:
    """Batches of float16 arrays that are stored as bytes, read in order from a file."""
    tf, rng = peers.load("tensorflow"), np.random.default_rng(0)
    stores: dict[Any, Any] = {tfd.RawFeature: np.ndarray.tobytes, tfd.TensorFeature: tfd.io.serialize_tensor}
    for label, shape, count, size in (("1 KB", (16, 32), 50_000, 256), ("3 MB", (896, 1643), 64, 8)):
        arrays = rng.random((size, *shape), np.float32).astype(np.float16)
        for kind, store in stores.items():
            with context.scratch() as folder:
                stored = list(map(store, arrays)) * max(1, context.scaled(count) // size)
                path = _write(folder / "a.tfrecord", {"x": stored})
                spec = {"x": kind(shape, "float16")}
                theirs = _tf_arrays(tf, path, shape, size, kind is tfd.RawFeature)
                for way, ours in (
                    ("a `Loader`", tfd.Loader(tfd.Dataset(path, spec), size, shuffle=False)),
                    ("a scan", tfd.read_tfrecords(path, features=spec, batch_size=size)),
                ):
                    check_same(label, [*ours][-1]["x"].tobytes(), next(iter(theirs)).numpy().tobytes())
                    name = f"{len(stored):,} `{kind.__name__}`s of {label}, by {way}"
                    yield _compare(
                        context, name, partial(_drain, ours), "tf.data", partial(_drain, theirs), 0.5
                    )


@suite.measure
def one_example(context: Context) -> Iterator[Row]:
    """Reading records of four features one at a time."""
    count = context.scaled(10_000)
    positions = np.random.default_rng(0).permutation(count).tolist()
    features = {
        name: {
            "pythonClassName": "tensorflow_datasets.core.features.Tensor",
            "tensor": {"shape": {"dimensions": list(map(str, spec.shape))}, "dtype": spec.dtype},
        }
        for name, spec in _SPEC.items()
    }
    schema = {
        "pythonClassName": "tensorflow_datasets.core.features.FeaturesDict",
        "featuresDict": {"features": features},
    }
    info = {"name": "toy", "version": "1.0.0", "splits": [{"name": "train", "shardLengths": [str(count)]}]}
    with context.scratch() as folder:
        (folder / "features.json").write_text(json.dumps(schema))
        (folder / "dataset_info.json").write_text(json.dumps(info))
        path = _write(folder / "toy-train.tfrecord-00000-of-00001", _columns(count))
        ds, prepared = tfd.Dataset(path, _SPEC), tfd.TFDSDataset(folder)
        records = list(map(bytes, tfd.read_records(path)))
        found = ds[7], prepared[7], tfd.parse_single_example(records[7], _SPEC)
        check_same("an example", *map(as_lists, found))
        plain, parse = _each(ds.__getitem__, positions), _each(tfd.parse_single_example, records, _SPEC)
        yield _compare(context, f"`parse_single_example`, {count:,} calls", parse, "`ds[i]`", plain, 2)
        lookup = _each(prepared.__getitem__, positions)
        yield _compare(context, f"`TFDSDataset[i]`, {count:,} calls", lookup, "`ds[i]`", plain, 4)


@suite.measure
def writing(context: Context) -> Iterator[Row]:
    """The same records, written one at a time and as a batch."""
    count, rng = context.scaled(2000), np.random.default_rng(0)
    ids = {"id": list(range(count))}
    steps = {"state": rng.random((count, 50, 8), np.float32), "action": rng.integers(256, size=(count, 50))}
    lists = ids | {
        "tokens": [rng.integers(50_000, size=size).tolist() for size in rng.integers(1, 200, count)],
        "vector": rng.random((count, 32)).tolist(),
        "tags": [[f"tag{n}" for n in range(row % 4 + 1)] for row in range(count)],
    }
    with context.scratch() as folder:
        first, second = folder / "a.tfrecord", folder / "b.tfrecord"
        each = partial(_write_each, first, list(zip(_rows(ids), _rows(steps), strict=True)))
        batch = partial(_write, second, ids, steps)
        check_same("feature lists", each().read_bytes(), batch().read_bytes())
        yield _compare(
            context, f"`write(feature_lists=)`, {count:,} records", each, "`write_batch`", batch, 3
        )
        each = partial(_write_each, first, [(row, None) for row in _rows(lists)])
        batch = partial(_write, second, lists)
        check_same("lists", each().read_bytes(), batch().read_bytes())
        yield _compare(context, f"`write_batch` of lists, {count:,} records", batch, "`write`", each, 1.1)


@suite.measure
def converted(context: Context) -> Iterator[Row]:
    """Random reads in what `tfd convert` compresses."""
    count = context.scaled(100_000)
    positions = np.random.default_rng(0).integers(count, size=200).tolist()
    with context.scratch() as folder:
        path, sides, sizes = _write(folder / "a.tfrecord", _columns(count)), [], []
        for compression in ("zstd", "gzip"):
            tfd.convert(path, folder / compression, compression=compression)
            (output,) = (folder / compression).glob("a.tfrecord.*")
            ds = tfd.Dataset(output, _SPEC)
            check_same(compression, positions, [ds[position]["id"] for position in positions])
            sides.append(_each(ds.__getitem__, positions))
            sizes.append(output.stat().st_size)
        yield _compare(context, "200 lookups in `tfd convert`'s zstd", sides[0], "its gzip", sides[1], 1.1)
        yield Row("the size of that file", "B", sizes[0], "its gzip", sizes[1], detail=True)
