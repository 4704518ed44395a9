"""Single members of plain and gzipped tar archives; their index; conversion to TFRecord."""

import gzip
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

import tfd
from benchmarks.harness import archives, page_cache, peers
from benchmarks.harness.archives import Archives
from benchmarks.harness.datasets import key
from benchmarks.harness.processes import in_fresh_process, peak_memory, silenced
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, check_same
from benchmarks.harness.timing import Lookup, alternate, check_lookups, compare_lookups, stopwatch

suite = Suite(["numpy", "protobuf", "tfd-utils", "itar"])

WORKERS = 2


@suite.measure
def tar_feature(context: Context) -> Iterator[Row]:
    """One 8 KB member of a plain tar, by key."""
    data = _warm(archives.photos(context))
    theirs = {
        "tfd-utils": Lookup(peers.open_tfd_utils(data).get_feature, key, "jpg"),
        "itar": _itar_side(data, "jpg", buffered=True),
        "itar, unbuffered": _itar_side(data, "jpg", buffered=False),
    }
    ours = {
        "tfd": Lookup(_open(data).get_feature, key, "jpg"),
        "pread": Lookup(_open(data, io="pread").get_feature, key, "jpg"),
    }
    times = compare_lookups(ours | theirs, data.count, context.scaled(1_000))
    mean = {name: time.mean for name, time in times.items()}
    itar = min("itar", "itar, unbuffered", key=mean.__getitem__)
    faster, slower = sorted(["tfd-utils", itar], key=mean.__getitem__)
    label = "`get_feature`, plain tar"
    yield Row(label, "s", mean["tfd"], faster, mean[faster], min_ratio=5)
    yield Row(label, "s", mean["tfd"], slower, mean[slower])
    yield Row(f"{label}, p99", "s", times["tfd"].p99, faster, times[faster].p99, detail=True)
    yield Row(f'{label}, `io="pread"`', "s", mean["pread"], faster, mean[faster], detail=True)


@suite.measure
def tar_build(context: Context) -> Iterator[Row]:
    """From no index to an open reader of plain tars."""
    data = archives.photos(context)
    page_cache.warm(data.paths)
    peers.load("tfd_utils")
    first = next(data.samples())

    def side(make_reader: Callable[..., Any]) -> float:
        with context.scratch() as folder:
            with stopwatch() as watch:
                reader = make_reader(folder / "built.tar_index", max_workers=WORKERS)
            with reader:
                check_same("samples indexed", data.count, len(reader))
                check_same("the first sample", first, reader[key(0)])
        return watch.seconds

    sides = {
        "tfd": partial(side, partial(tfd.TarRandomAccess, data.files)),
        "tfd-utils": partial(side, partial(peers.open_tfd_utils, data)),
    }
    sides["tfd"]()
    times = alternate(sides, context.rounds(7), warm_up=False, budget=6)
    peer = "tfd-utils, two processes"
    yield Row(
        "index build, plain tar",
        "s",
        times["tfd"],
        f"{peer}, with its 1 s sleep",
        times["tfd-utils"],
        min_ratio=30,
    )


@suite.measure
def gzip_feature(context: Context) -> Iterator[Row]:
    """One 8 KB member of a gzipped tar, by key."""
    data = _warm(archives.texts(context))
    rng = np.random.default_rng(0)
    ours = Lookup(_open(data).get_feature, key, "txt")
    theirs = Lookup(peers.open_tfd_utils(data).get_feature, key, "txt")
    # In rising order, tfd-utils inflates the archive only once for the whole check.
    check_lookups({"tfd": ours, "tfd-utils": theirs}, sorted(rng.integers(data.count, size=300).tolist()))

    def one_round(side: Lookup, calls: int) -> float:
        return side.mean(rng.integers(data.count, size=calls).tolist())

    sides = {
        "tfd": partial(one_round, ours, context.scaled(500)),
        "tfd-utils": partial(one_round, theirs, 6),
    }
    times = alternate(sides, rounds=5, warm_up=False, budget=15)
    yield Row(
        "`get_feature`, `.tar.gz`, with `isal`",
        "s",
        times["tfd"],
        "tfd-utils",
        times["tfd-utils"],
        min_ratio=300,
    )


@suite.measure
def gzip_index(context: Context) -> Iterator[Row]:
    """The size of a gzipped tar's index, which holds the seek points."""
    data = archives.texts(context)
    inflated = 0
    for path in data.paths:
        with gzip.open(path) as file:
            inflated += file.seek(0, os.SEEK_END)
    size = data.tfd_index().stat().st_size
    yield Row("index with seek data, `.tar.gz`", "B", size, "inflated archive", inflated, max_factor=0.1)


@suite.measure
def convert(context: Context) -> Iterator[Row]:
    """Plain tars to TFRecord files, with two workers."""
    data = archives.photos(context)
    page_cache.warm(data.paths)
    converter = peers.load("tfd_utils.tar_converter")

    def copy(folder: Path) -> None:
        with ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(shutil.copyfile, data.paths, [folder / path.name for path in data.paths]))

    runs: dict[str, Callable[[Path], Any]] = {
        "tfd": lambda folder: tfd.convert(data.files, output_dir=folder, workers=WORKERS),
        "tfd-utils": lambda folder: converter.convert_tars(data.files, str(folder), False, WORKERS),
        "copy": copy,
    }
    unchecked = {"tfd", "tfd-utils"}

    def side(name: str) -> float:
        with context.scratch() as folder:
            with silenced(), stopwatch() as watch:
                runs[name](folder)
            if name in unchecked:
                unchecked.remove(name)
                _check_converted(name, data, folder)
        os.sync()  # or the removal would be written during the next side's turn
        return watch.seconds

    times = alternate(
        {name: partial(side, name) for name in runs}, context.rounds(5), warm_up=False, budget=8
    )
    yield Row("convert, 2 workers", "s", times["tfd"], "tfd-utils", times["tfd-utils"], min_ratio=5)
    yield Row("convert, 2 workers", "s", times["tfd"], "plain copy", times["copy"])


@suite.measure
def convert_memory(context: Context) -> Iterator[Row]:
    """The peak memory of converting one 2 GB tar."""
    data = archives.photos(context, 210_000, shards=1)
    with context.scratch() as folder:
        peak = in_fresh_process(_convert_peak, data.files, folder)
        check_same("records written", data.count, sum(1 for _ in _records(folder)))
    label = f"peak memory of convert, {data.paths[0].stat().st_size / 1e9:.1f} GB tar"
    yield Row(label, "B", peak, max_value=200e6)


def _open(data: Archives, **options: Any) -> Any:
    return tfd.TarRandomAccess(data.files, index_file=data.tfd_index(), **options)


def _warm(data: Archives) -> Archives:
    page_cache.warm(data.paths)
    return data


def _itar_side(data: Archives, field: str, buffered: bool) -> Lookup:
    member = peers.open_itar(data, buffered).file
    return Lookup(lambda name: member(name).read(), lambda position: f"{key(position)}.{field}")


def _records(folder: Path) -> Iterator[bytes]:
    return chain.from_iterable(map(tfd.read_records, sorted(folder.glob("*.tfrecord"))))


def _check_converted(who: str, data: Archives, folder: Path) -> None:
    from tfd.pb2 import Example

    for position, (record, sample) in enumerate(zip(_records(folder), data.samples(), strict=True)):
        features = Example.FromString(record).features.feature
        found = {name: features[name].bytes_list.value[0] for name in features}
        check_same(f"{who}: record {position}", {"key": key(position).encode(), **sample}, found)


def _convert_peak(files: list[str], folder: Path) -> int:
    tfd.convert(files, output_dir=folder, workers=WORKERS)
    return peak_memory()
