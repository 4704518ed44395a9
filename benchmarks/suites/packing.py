"""Columns and packed rows, over documents of log-normal lengths."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tfd
from benchmarks.harness import datasets, page_cache, peers
from benchmarks.harness.cache import cached
from benchmarks.harness.datasets import Shards
from benchmarks.harness.processes import in_forked_process, private_memory
from benchmarks.harness.rows import Row
from benchmarks.harness.server import serving
from benchmarks.harness.suite import Context, Suite, check_same
from benchmarks.harness.timing import alternate, steady_rate, stopwatch
from tfd._util.machine import cpu_count

suite = Suite(["numpy", "grain", "array_record"])

LENGTH, ROWS = 2048, 32
SPEC = {"tokens": tfd.VarLenFeature("int64")}


def _files(data: Shards, copies: int) -> list[Path]:
    """Hard links that make the documents a larger set, which still fits in the page cache."""

    def link(folder: Path) -> None:
        folder.mkdir()
        for number, path in enumerate(data.paths * copies):
            (folder / f"{number:04d}.tfrecord").hardlink_to(path)

    page_cache.warm(data.paths)
    return sorted(cached(data.folder / f"times-{copies}", link).glob("*.tfrecord"))


def _open(data: Shards, copies: int) -> tfd.Dataset:
    return tfd.Dataset(_files(data, copies), SPEC, key=None)


def _timed(call: Callable[[], Any], ds: tfd.Dataset | None = None, topic: str = "") -> float:
    """Time a call, after removing a dataset's cached columns or plans."""
    for path in Path(ds.index_file).parent.glob(f"*.{topic}-*") if ds else ():
        path.unlink()
    with stopwatch() as watch:
        call()
    return watch.seconds


def _scan(files: list[Path], features: dict[str, Any]) -> list[Any]:
    scan = tfd.read_tfrecords(files, features=features, file_path_column=None)
    return [batch["label"] if "label" in features else None for batch in scan]


def _tokens(batch: dict[str, Any], ids: str) -> int:
    return int(np.count_nonzero(batch[ids]))


@suite.measure
def pack_rate(context: Context) -> Iterator[Row]:
    """Shuffled, packed tokens a second, against Grain's first-fit packing over ArrayRecord."""
    data = datasets.documents(context)
    ds = _open(data, 1)
    packed, share = tfd.pack(ds, "tokens", LENGTH), min(1, 20 * context.scale)
    streams = {"tfd": iter(tfd.Loader(packed, min(ROWS, len(packed)), epochs=None)), **_grain(data, ds)}
    rates = {}
    for name, stream in streams.items():
        ids = "segment_ids" if name == "tfd" else "tokens_segment_ids"
        with closing(iter(stream)) as batches:
            next(batches)
            rates[name] = steady_rate(lambda: _tokens(next(batches), ids), share, 3 * share)  # noqa: B023
    ours = rates.pop("tfd")
    best = max(rates, key=rates.__getitem__)
    yield Row("shuffled, packed tokens", "/s", ours, best, rates[best], min_ratio=10)
    fill = 100 * int(ds.lengths("tokens").sum()) / (len(packed) * LENGTH)
    yield Row('padding in `"fit"` mode, percent', "", 100 - fill, max_value=0.5)


def _grain(data: Shards, ds: tfd.Dataset) -> dict[str, Any]:
    """Its copy holds raw int32, with long documents cut beforehand, and is read 256 records at a time."""
    grain = peers.load("grain")
    peers.load("absl.flags").FLAGS.mark_as_parsed()

    def write(path: Path) -> None:
        module = peers.load("array_record.python.array_record_module")
        writer = module.ArrayRecordWriter(str(path), "group_size:1,uncompressed")
        for sample in ds:
            for start in range(0, len(sample["tokens"]), LENGTH):
                writer.write(sample["tokens"][start : start + LENGTH].astype(np.int32).tobytes())
        writer.close()

    page_cache.warm([path := cached(data.folder / "tokens.array_record", write)])
    source = grain.sources.ArrayRecordDataSource(str(path))
    groups = grain.MapDataset.range(len(source)).shuffle(seed=0).repeat().batch(256, batch_fn=list)
    read = groups.map(partial(_read_tokens, source)).to_iter_dataset(grain.ReadOptions(0, 0))

    class Each(grain.experimental.FlatMapTransform):  # type: ignore[misc, name-defined]
        max_fan_out = 256

        def flat_map(self, group: list[Any]) -> list[Any]:
            return group

    samples, streams = grain.experimental.FlatMapIterDataset(read, Each()), {}
    for bins in (32, 128):
        rows = grain.experimental.FirstFitPackIterDataset(
            samples, length_struct={"tokens": LENGTH}, num_packing_bins=bins
        )
        streams[f"Grain, {bins} bins"] = batches = rows.batch(ROWS)
        if bins == 32:
            options = grain.MultiprocessingOptions(num_workers=cpu_count(), per_worker_buffer_size=2)
            streams[f"Grain, {bins} bins, {cpu_count()} processes"] = batches.mp_prefetch(options)
    return streams


def _read_tokens(source: Any, positions: list[int]) -> list[dict[str, Any]]:
    return [{"tokens": np.frombuffer(record, np.int32)} for record in source.__getitems__(positions)]


@suite.measure
def pack_plan(context: Context) -> Iterator[Row]:
    """Planning a pack of 10 M documents whose lengths are cached, against one scan of their records."""
    data = datasets.documents(context)
    ds = _open(data, 40)
    ds.lengths("tokens")
    pack = partial(tfd.pack, ds, "tokens", LENGTH)
    scan = _timed(lambda: sum(1 for _ in tfd.read_records(ds.files)))
    for label, seconds, most in (
        (f"planning a pack of {len(ds):,} documents", _timed(pack, ds, "pack"), 0.25),
        ("opening that plan again", _timed(pack), 0.25),
    ):
        yield Row(label, "s", seconds, "`read_records`", scan, max_factor=most)


@suite.measure
def column(context: Context) -> Iterator[Row]:
    """The first `column`, and a `select` by the cached one, against a scan of that feature."""
    data = datasets.documents(context)
    files, ds = _files(data, 4), _open(data, 4)
    scan = partial(_scan, files, {"label": tfd.FixedLenFeature([], "int64")})
    check_same("the labels", np.concatenate(scan()).tolist(), ds.column("label").tolist())
    sides = {
        "scan": partial(_timed, scan),
        "first": lambda: _timed(partial(_open(data, 4).column, "label"), ds, "column"),
        "again": partial(_timed, lambda: ds.select(ds.column("label") < 500)),
    }
    times = alternate(sides, context.rounds(5), warm_up=False)
    peer = "`read_tfrecords`", times["scan"]
    yield Row(f"the first `column`, {len(ds):,} documents", "s", times["first"], *peer, max_factor=1.3)
    yield Row("from the cache, with a `select`", "s", times["again"], *peer, max_factor=0.05)


@suite.measure
def pack_memory(context: Context) -> Iterator[Row]:
    """The private memory that a forked worker gains by reading 500 shuffled batches of a packed view."""
    data, gains = datasets.documents(context), []
    for copies in (4, 40):
        packed = tfd.pack(ds := _open(data, copies), "tokens", LENGTH)

        def work(packed: tfd.Dataset = packed) -> int:
            before, sampler = private_memory(), tfd.Sampler(packed, ROWS, epochs=None)
            for _, positions in zip(range(context.scaled(500, 2)), sampler, strict=False):
                packed.get_batch(positions)
            return private_memory() - before

        gains.append((len(ds), in_forked_process(work)))
    (few, less), (many, more) = gains
    label = f"private memory that a worker gains, {many:,} documents"
    yield Row(label, "B", more, f"{few:,} documents", less, max_factor=1.1)


@suite.measure
def pack_bucket(context: Context) -> Iterator[Row]:
    """An epoch of a 3:1 mix of packed views from the server, against the same documents unpacked."""
    data = datasets.documents(context)
    files = _files(data, 8)
    with serving(context.data) as server, context.scratch() as scratch:
        urls, cut = [server.url(path, "s3") for path in files], len(files) * 3 // 4
        options = {"key": None, "storage_options": server.storage_options("s3")}
        corpora = [
            tfd.Dataset(part, SPEC, index_file=scratch / f"{len(part)}.index", **options)
            for part in (urls[:cut], urls[cut:])
        ]
        mixed = tfd.mix([tfd.pack(ds, "tokens", LENGTH) for ds in corpora], [3, 1], resample=True)

        def epoch(ds: tfd.Dataset, size: int, count: Callable[[Any], int]) -> tuple[float, int]:
            before, began = server.traffic(), time.perf_counter()
            tokens = sum(map(count, tfd.Loader(ds, min(size, len(ds)), shuffle="stream")))
            return tokens / (time.perf_counter() - began), (server.traffic() - before).bytes

        rate, read = epoch(mixed, ROWS, partial(_tokens, ids="segment_ids"))
        as_many = ROWS * sum(map(len, corpora)) // len(mixed)  # Documents for the same tokens a step.
        unpacked, _ = epoch(tfd.concat(corpora), as_many, lambda batch: len(batch["tokens"].values))
    size = sum(path.stat().st_size for path in files)
    yield Row("packed mix, `s3://`, stream order: bytes", "B", read, "the data", size, max_factor=1.5)
    yield Row("the same: tokens", "/s", rate, "unpacked", unpacked, min_ratio=0.5)
