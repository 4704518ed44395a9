"""Parsed batches of TFRecord files: in order, at random positions and by key; writing dicts and columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import tfd
from benchmarks.harness import datasets, page_cache, peers, tf_data
from benchmarks.harness.datasets import Shards, key
from benchmarks.harness.processes import anonymous_memory, in_fresh_process, peak_memory
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, as_lists, check_same
from benchmarks.harness.timing import alternate, stopwatch

suite = Suite(["numpy", "protobuf", "tfd-utils", "tensorflow", "tensorflow-cpu"])

SMALL_BATCH, IMAGE_BATCH, COLD_BATCH = 1024, 64, 256

Batches = Iterable[Mapping[str, Any]]
Passes = Mapping[str, Callable[[], Batches]]


@suite.measure
def scan_small(context: Context) -> Iterator[Row]:
    """Read, check and parse small records: in order, and at random positions."""
    data = datasets.small(context)
    dataset = data.tfd_dataset()
    order = np.random.default_rng(0).permutation(data.count)
    cuts = np.split(order, range(SMALL_BATCH, data.count, SMALL_BATCH))
    sides: Passes = {
        "scan": partial(_scan, data, SMALL_BATCH),
        "random": lambda: map(dataset.get_batch, cuts),
    }
    rates, peer = _rates(data, SMALL_BATCH, sides, dataset)
    theirs = rates[peer]
    yield Row("`read_tfrecords`, small", "/s", rates["scan"], peer, theirs, min_ratio=15)
    label = "`Dataset.get_batch` at random positions, small"
    yield Row(label, "/s", rates["random"], f"{peer}, in order", theirs, min_ratio=6)


@suite.measure
def scan_image(context: Context) -> Iterator[Row]:
    """Read, check and parse image records in order."""
    data = datasets.image(context)
    scan = partial(_scan, data, IMAGE_BATCH)
    rates, peer = _rates(
        data, IMAGE_BATCH, {"copies": scan, "views": partial(scan, copy=False)}, data.tfd_dataset()
    )
    label, theirs = "`read_tfrecords`, image", rates[peer]
    yield Row(label, "/s", rates["copies"], peer, theirs, min_ratio=2)
    yield Row(f"{label}, `copy=False`", "/s", rates["views"], peer, theirs, min_ratio=4)


@suite.measure
def scan_gzip(context: Context) -> Iterator[Row]:
    """Inflate, check and parse small records in order."""
    data, plain = datasets.small_gzip(context), datasets.small(context)
    rates, peer = _rates(data, SMALL_BATCH, {"tfd": partial(_scan, data, SMALL_BATCH)}, plain.tfd_dataset())
    yield Row(
        "`read_tfrecords`, small, gzip, with `isal`", "/s", rates["tfd"], peer, rates[peer], min_ratio=3
    )


@suite.measure
def cold_batch(context: Context) -> Iterator[Row]:
    """A batch of keys whose records are not in the page cache."""
    for data in (datasets.small(context), datasets.image(context)):
        yield _cold_row(data)


@suite.measure
def write_features(context: Context) -> Iterator[Row]:
    """Encoding and writing small records, from dicts and from columns."""
    tensorflow = peers.load("tensorflow")
    data = datasets.small(context)
    count = context.scaled(100_000)
    columns = data.tfd_dataset().get_batch(np.arange(count))
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*as_lists(columns).values(), strict=True)]
    cuts = [{n: c[at : at + SMALL_BATCH] for n, c in columns.items()} for at in range(0, count, SMALL_BATCH)]

    def from_dicts(path: str) -> None:
        with tfd.TFRecordWriter(path) as writer:
            for row in rows:
                writer.write(row)

    def from_columns(path: str) -> None:
        with tfd.TFRecordWriter(path) as writer:
            for cut in cuts:
                writer.write_batch(cut)

    def from_messages(path: str) -> None:
        new_example = tensorflow.train.Example
        with tensorflow.io.TFRecordWriter(path) as writer:
            for row in rows:  # filling a message in place is faster than nesting constructors
                example = new_example()
                feature = example.features.feature
                feature["key"].bytes_list.value.append(row["key"])
                feature["label"].int64_list.value.append(row["label"])
                feature["vec"].float_list.value.extend(row["vec"])
                feature["data"].bytes_list.value.append(row["data"])
                writer.write(example.SerializeToString())

    def side(write: Callable[[str], None], path: Path) -> float:
        path.unlink(missing_ok=True)
        with stopwatch() as watch:
            write(str(path))
        page_cache.warm([path])  # or its write-back would run during the next side's turn
        return count / watch.seconds

    writers = {"dicts": from_dicts, "columns": from_columns, "tensorflow": from_messages}
    with context.scratch() as folder:
        sides = {name: partial(side, write, folder / name) for name, write in writers.items()}
        rates = alternate(sides, rounds=5, warm_up=False, budget=3)
        written = [map(tensorflow.train.Example.FromString, tfd.read_records(folder / n)) for n in writers]
        for examples in zip(*written, strict=True):
            check_same("a written record", *examples)
    peer, theirs = "`tf.train.Example`", rates["tensorflow"]
    yield Row("writing small records from dicts", "/s", rates["dicts"], peer, theirs, min_ratio=10)
    yield Row("writing small records from columns", "/s", rates["columns"], peer, theirs, min_ratio=40)


@suite.measure
def scan_memory(context: Context) -> Iterator[Row]:
    """The peak memory of a scan, against that of one a tenth as long."""
    short, long = datasets.small(context), datasets.small(context, 10_000_000)
    (heap, resident), (long_heap, long_resident) = (in_fresh_process(_scan_peaks, d) for d in (short, long))
    peer, scan = f"tfd at {short.count:,}", f"a scan of {long.count:,} small records"
    yield Row(f"peak heap of {scan}", "B", long_heap, peer, heap, max_factor=1.2, detail=True)
    yield Row(f"peak resident size of {scan}", "B", long_resident, peer, resident, max_factor=1.2)


def _scan(data: Shards, batch_size: int, **options: Any) -> Batches:
    spec = data.tfd_spec()
    return tfd.read_tfrecords(
        data.files, features=spec, batch_size=batch_size, file_path_column=None, **options
    )


def _rates(
    data: Shards, batch_size: int, ours: Passes, reference: tfd.Dataset
) -> tuple[dict[str, float], str]:
    """Records a second over whole passes, for our sides and tf.data's best candidate; and its name."""
    page_cache.warm(data.paths)
    peer, pipeline = tf_data.fastest(partial(tf_data.batches, data, batch_size))
    sides: Passes = {**ours, peer: lambda: pipeline}
    for name, side in sides.items():  # the warm-up too
        for batch in map(as_lists, islice(side(), 3)):
            positions = reference.positions([bytes(value) for value in batch["key"]])
            check_same(f"{name}: a batch", as_lists(reference.get_batch(positions)), batch)

    def one_pass(name: str) -> float:
        with stopwatch() as watch:
            count = sum(len(batch["label"]) for batch in sides[name]())
        check_same(f"{name}: records read", data.count, count)
        return count / watch.seconds

    passes = {name: partial(one_pass, name) for name in sides}
    return alternate(passes, rounds=5, warm_up=False, budget=5), peer


def _cold_row(data: Shards) -> Row:
    rng = np.random.default_rng(0)
    index, spec, size = data.tfd_index(), data.tfd_spec(), min(COLD_BATCH, data.count)
    readers = {name: peers.open_tfd_utils(data, None, **mode) for name, mode in peers.TFD_UTILS_MODES.items()}

    def evict_and_draw() -> list[str]:
        page_cache.evict(data.paths)
        return [key(position) for position in rng.choice(data.count, size, replace=False).tolist()]

    def ours() -> float:
        keys = evict_and_draw()
        # A new reader every round: the kernel keeps the pages that an open one has mapped.
        with tfd.TFRecordRandomAccess(data.files, index_file=index) as reader, stopwatch() as watch:
            batch = reader.get_batch(keys, spec)
        for name, column in batch.items():
            expected = [readers["tfd-utils"].get_feature_list(k, name) for k in keys]
            check_same(f"the feature {name}", expected, column.reshape(size, -1).tolist())
        return watch.seconds

    def theirs(reader: Any) -> float:
        keys = evict_and_draw()
        with stopwatch() as watch:
            records = [reader.get_record(name) for name in keys]
        check_same("every record is found", False, any(record is None for record in records))
        return watch.seconds

    sides: dict[str, Callable[[], float]] = {name: partial(theirs, r) for name, r in readers.items()}
    times = alternate({"tfd": ours, **sides}, warm_up=False, budget=2)
    peer = min(readers, key=times.__getitem__)
    label = f"`get_batch` of {size} keys, {data.name}, cold"
    return Row(label, "s", times["tfd"], peer, times[peer], min_ratio=3)


def _scan_peaks(data: Shards) -> tuple[int, int]:
    heap = count = 0
    for batch in _scan(data, SMALL_BATCH):
        count += len(batch["label"])
        heap = max(heap, anonymous_memory())
    check_same("records read", data.count, count)
    return heap, peak_memory()
