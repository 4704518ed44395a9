"""The CPU time of mixes, concatenations and packs, against the plain read of the same files."""

import itertools
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

import tfd
from benchmarks.harness import datasets, page_cache
from benchmarks.harness.cache import cached
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, as_lists, check_same
from benchmarks.harness.timing import alternate, stopwatch

suite = Suite(["numpy"])

LENGTH, ROWS, BATCH = 2048, 32, 256


def _batch_times(context: Context, views: Mapping[str, tfd.Dataset], size: int) -> dict[str, float]:
    """The CPU seconds for a shuffled batch of each view, from a loader without threads."""
    count = context.scaled(100, 2)

    def turn(batches: Iterator[object]) -> float:
        with stopwatch():
            began = time.process_time()
            for _ in itertools.islice(batches, count):
                pass
            return (time.process_time() - began) / count

    loaders = {name: tfd.Loader(ds, min(size, len(ds)), epochs=None, threads=0) for name, ds in views.items()}
    return alternate({name: partial(turn, iter(one)) for name, one in loaders.items()}, context.rounds(9))


def _divided(data: datasets.Shards, spec: Mapping[str, object], parts: int) -> list[tfd.Dataset]:
    page_cache.warm(data.paths)
    each = data.shard_count // parts
    folder = cached(data.folder / f"indexes-of-{parts}", Path.mkdir)
    return [
        tfd.Dataset(data.files[n * each : (n + 1) * each], spec, key=None, index_file=folder / f"{n}.index")
        for n in range(parts)
    ]


@suite.measure
def many_sources(context: Context) -> Iterator[Row]:
    """Batches of 256 small records from many datasets, against one `Dataset` of the same files."""
    shards = context.scaled(1000, 10) // 10 * 10
    data = datasets.small(context, 1_000_000, shards)
    (whole,), tenths, each = (_divided(data, data.tfd_spec(), n) for n in (1, shards // 10, shards))
    views = {
        "plain": whole,
        "mix": tfd.mix(tenths, range(100, 100 + len(tenths)), resample=True),
        "concat": tfd.concat(each),
    }
    some = np.random.default_rng(0).integers(len(whole), size=BATCH)
    check_same("a batch", as_lists(whole.get_batch(some)), as_lists(views["concat"].get_batch(some)))
    times = _batch_times(context, views, BATCH)
    peer = "one `Dataset`", times["plain"]
    yield Row(f"resampled `mix` of {len(tenths):,}", "s", times["mix"], *peer, max_factor=4)
    yield Row(f"`concat` of {len(each):,}", "s", times["concat"], *peer, max_factor=2.5)


@suite.measure
def many_packs(context: Context) -> Iterator[Row]:
    """Batches of 32 rows of 2,048 tokens from a mix of 20 packs, against one pack of the same files."""
    data, spec = datasets.documents(context, 40_000, 20), {"tokens": tfd.VarLenFeature("int64")}
    (one,), each = ([tfd.pack(ds, "tokens", LENGTH) for ds in _divided(data, spec, n)] for n in (1, 20))
    times = _batch_times(context, {"one": one, "mix": tfd.mix(each, resample=True)}, ROWS)
    yield Row("`mix` of 20 packs", "s", times["mix"], "one pack", times["one"], max_factor=2)


@suite.measure
def long_documents(context: Context) -> Iterator[Row]:
    """The same batches from 16 M tokens in documents of 130,000, against documents of 600."""
    total = context.scaled(16_000_000, 260_000)

    def packed(size: int) -> tfd.Dataset:
        def write(folder: Path) -> None:
            folder.mkdir()
            with tfd.TFRecordWriter(folder / "tokens.tfrecord") as writer:
                for tokens in np.random.default_rng(0).integers(50_000, size=(total // size, size)):
                    writer.write({"tokens": tokens})

        page_cache.warm(
            [path := cached(context.data / f"tokens-{total}-by-{size}", write) / "tokens.tfrecord"]
        )
        return tfd.pack(tfd.Dataset(path, key=None), "tokens", LENGTH)

    times = _batch_times(context, {"short": packed(600), "long": packed(130_000)}, ROWS)
    label = "`pack` of documents of 130,000 tokens"
    yield Row(label, "s", times["long"], "of 600", times["short"], max_factor=3)
