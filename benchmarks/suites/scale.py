"""A hundred million records, ten thousand shards, and a slow server. tfd is compared with itself."""

import importlib
import os
import resource
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import tfd
from benchmarks.harness import page_cache
from benchmarks.harness.processes import anonymous_memory, in_fresh_process, sampling, silenced
from benchmarks.harness.rows import Row
from benchmarks.harness.server import serving
from benchmarks.harness.suite import Context, Suite, check_same
from benchmarks.harness.timing import Lookup, alternate, stopwatch
from tfd import cli

suite = Suite(["numpy", "fsspec", "aiohttp"], by_default=False)

LATENCY, BATCH, DESCRIPTORS = 0.02, 256, 256


@suite.measure
def many_records(context: Context) -> Iterator[Row]:
    """`tfd prebuild`, open and warm lookups at 100 M records, against 1 M in as many shards."""
    shards = 4 if context.smoke else 1000
    large, small = (context.scaled(count // shards, 1) * shards for count in (100_000_000, 1_000_000))
    at, peer = f"{large / 1e6:g} M records", f"tfd at {small / 1e6:g} M"
    with context.scratch() as scratch:
        folders = {count: scratch / str(count) for count in (small, large)}
        for count, folder in folders.items():
            _write(folder, shards, count // shards, parallel=not context.smoke)
        os.sync()
        page_cache.warm(scratch.glob("*/*"))
        short = statistics.median(
            in_fresh_process(_prebuild, folders[small])[0] for _ in range(context.rounds(3))
        )
        seconds, memory = in_fresh_process(_prebuild, folders[large])
        os.sync()
        yield Row(f"`tfd prebuild`, {at}", "s", seconds)
        yield Row("`tfd prebuild`, private memory", "B", memory, max_value=1e9)
        per_million = seconds / large * 1e6, peer, short / small * 1e6
        yield Row("`tfd prebuild`, time per million records", "s", *per_million, max_factor=2)
        yield Row("index size", "B", next(folders[large].glob("*.index")).stat().st_size)

        page_cache.warm(scratch.glob("*/*"))
        opens = {str(count): partial(_open_time, folder) for count, folder in folders.items()}
        times = alternate(opens, context.rounds(21))
        yield Row(f"open, {at}", "s", times[str(large)], peer, times[str(small)], max_factor=1.1)

        for io in ("mmap", "pread"):
            times = _lookup_times(context, folders, io)
            label = f'warm `get_feature`, {at}, `io="{io}"`'
            yield Row(label, "s", times[str(large)], peer, times[str(small)], max_factor=3)


@suite.measure
def many_shards(context: Context) -> Iterator[Row]:
    """10,000 shards under `ulimit -n 256`."""
    shards = context.scaled(10_000)
    with context.scratch() as scratch:
        _write(scratch / "shards", shards, 10)
        yield from in_fresh_process(_with_few_descriptors, scratch / "shards", shards)


@suite.measure
def remote_batch(context: Context) -> Iterator[Row]:
    """A batch of 256 random records from a server with 20 ms of latency."""
    count, size = context.scaled(25_000, 1000), 8 if context.smoke else BATCH
    rng, spec = np.random.default_rng(0), {"label": tfd.FixedLenFeature((), "int64")}
    with context.scratch() as scratch:
        paths = _write(scratch / "shards", 4, count, padding=200)
        with tfd.Dataset(paths, index_file=scratch / "local.index") as local:
            sizes = np.array([len(local.raw(i)) + 16 for i in range(len(local))])
        with serving(scratch / "shards", LATENCY) as server:
            urls = [server.url(path) for path in paths]
            with tfd.Dataset(urls, spec, index_file=scratch / "remote.index") as remote:

                def read(together: bool) -> float:
                    positions = rng.choice(len(sizes), size, replace=False).tolist()
                    with stopwatch() as watch:
                        if together:
                            labels = remote.get_batch(positions)["label"]
                        else:
                            labels = np.array([remote[i]["label"] for i in positions])
                    check_same("labels", positions, labels.tolist())
                    return watch.seconds

                read(True)  # Opens the connections.
                sides = {"batch": partial(read, True), "single": partial(read, False)}
                times = alternate(sides, context.rounds(9), warm_up=False)
                positions, before = rng.choice(len(sizes), size, replace=False), server.traffic()
                remote.get_batch(positions)
                fetched = (server.traffic() - before).bytes
    label = f"{size} records, 20 ms away"
    yield Row(label, "s", times["batch"], "one by one", times["single"], min_ratio=20)
    yield Row(f"{label}, bytes fetched", "B", fetched, "needed", int(sizes[positions].sum()), max_factor=1.2)


def _write(folder: Path, shards: int, each: int, padding: int = 0, parallel: bool = False) -> list[Path]:
    folder.mkdir()
    write = partial(_write_shard, folder, each, padding)
    if not parallel:
        return list(map(write, range(shards)))
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        return list(pool.map(write, range(shards), chunksize=20))


def _write_shard(folder: Path, count: int, padding: int, shard: int) -> Path:
    """A record's key and its label are both its position."""
    path, positions = folder / f"part-{shard:05d}.tfrecord", np.arange(shard * count, (shard + 1) * count)
    columns: dict[str, Any] = {"key": positions, "label": positions}
    if padding:
        columns["data"] = [bytes(padding)] * count
    with tfd.TFRecordWriter(path) as writer:
        writer.write_batch(columns)
    return path


def _prebuild(folder: Path) -> tuple[float, int]:
    """Seconds, and the most private memory that was seen."""
    for index in folder.glob("*.index"):
        index.unlink()
    importlib.import_module("tfd.cli._commands.prebuild")  # The command would import it on the clock.
    with sampling(anonymous_memory) as samples, silenced(), stopwatch() as watch:
        status = cli.main(["prebuild", str(folder)])
    check_same("the exit status", 0, status)
    return watch.seconds, max(samples)


def _open_time(folder: Path) -> float:
    with stopwatch() as watch:
        reader = tfd.TFRecordRandomAccess(folder, build="never")
        label = reader.get_feature("1", "label")
    reader.close()
    check_same("the label", 1, label)
    return watch.seconds


def _lookup_times(context: Context, folders: dict[int, Path], io: Any) -> dict[str, float]:
    """Every round draws new keys from all the records."""
    rng, calls = np.random.default_rng(0), context.scaled(20_000)
    readers = {count: tfd.TFRecordRandomAccess(folder, io=io) for count, folder in folders.items()}

    def turn(count: int) -> float:
        lookup = Lookup(readers[count].get_feature, str, "label")
        lookup.mean(rng.integers(count, size=calls).tolist())  # Wins back the CPU's caches.
        return lookup.mean(rng.integers(count, size=calls).tolist())

    for count, reader in readers.items():
        # Enough lookups to have mapped and checked nearly every block of the index.
        for _ in range(10):
            positions = rng.integers(count, size=count // 200 + 1).tolist()
            check_same("labels", positions, [reader.get_feature(str(i), "label") for i in positions])
    times = alternate({str(count): partial(turn, count) for count in readers}, context.rounds(15))
    for reader in readers.values():
        reader.close()
    return times


def _with_few_descriptors(folder: Path, shards: int) -> list[Row]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    with tfd.TFRecordRandomAccess(folder) as reader:
        wrong = sum(reader.get_feature(str(i), "label") != i for i in range(shards * 10))
    with stopwatch() as checked:
        tfd.TFRecordRandomAccess(folder).close()
    for path in folder.glob("*.tfrecord"):  # An open that looked at a shard would now lose its records.
        os.truncate(path, 0)
    with stopwatch() as unchecked, tfd.TFRecordRandomAccess(folder, check_fresh=False) as reader:
        check_same("records", shards * 10, len(reader))
    label = "open with `check_fresh=False`, shards emptied"
    return [
        Row(
            f"{shards:,} shards, {DESCRIPTORS} descriptors: records not read",
            "",
            wrong,
            max_value=0,
            detail=True,
        ),
        Row(label, "s", unchecked.seconds, "default open", checked.seconds),
    ]
