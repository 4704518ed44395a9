"""Shuffled batches of data that is not in memory: from a server, from gzip shards and from a disk."""

import itertools
import json
import math
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import tfd
from benchmarks.harness import archives, ballast, bare, datasets, page_cache, remote_peers, softmax
from benchmarks.harness.archives import Archives
from benchmarks.harness.cache import cached
from benchmarks.harness.datasets import Shards
from benchmarks.harness.processes import (
    anonymous_memory,
    cpu_seconds,
    in_fresh_process,
    other_threads,
    sampling,
    silenced,
)
from benchmarks.harness.rows import Row, quantity
from benchmarks.harness.server import Server, serving
from benchmarks.harness.suite import Context, Suite, as_lists, check_same
from benchmarks.harness.timing import alternate, steady_rate, stopwatch
from tfd import cli
from tfd._index.container import VERSION
from tfd._util.machine import cpu_count

suite = Suite(["numpy", "fsspec", "s3fs", "aiohttp", "isal", "torch", "litdata", "obstore", "webdataset"])

SCHEMES = ("s3", "http")
BATCH = 256
BUFFER, SMALL_BUFFER, OTHER_MEMORY = 1 << 30, 128 << 20, 300e6
LITDATA_WORKERS, WEBDATASET_WORKERS = (0, cpu_count()), (0, 2 * cpu_count(), 4 * cpu_count())

_SECONDS, _BARE_SECONDS = 10.0, 2.0
_BURSTY_SECONDS = 45.0  # A full shuffle from a disk delivers its batches in bursts, about 15 s apart.
_PEER_SETTLING_SECONDS, _PEER_SECONDS = 2.0, 3.0

T = TypeVar("T")
Batch = Mapping[str, Any]
Load = Callable[[], Iterable[Batch]]
Rate = Callable[[Any, Load], float]  # Measures a loader of some data.


def _image(context: Context) -> Shards:
    return datasets.image(context, 40_000, _shards(context))


def _small(context: Context, count: int = 20_000_000) -> Shards:
    return datasets.small(context, count, _shards(context))


def _photos(context: Context) -> Archives:
    return archives.photos(context, 450_000, _shards(context))


def _shards(context: Context) -> int:
    return 4 if context.smoke else 32


@suite.measure
def bucket_image(context: Context) -> Iterator[Row]:
    """The stream order over image records on the server, against bare ranges and LitData."""
    data = _image(context)
    with _served(context, data) as (server, sources):
        link = _bare(context, server, data, *bare.LONG_RANGES)
        passes = _median_passes(context, sources, "stream")
        longer = _median_passes(context, sources, "stream", run_length=6)  # The default for millions of them.
        peer = _litdata(context, server, data, _epoch_rate)  # It downloads gigabytes at a time.
    for source, done, long in zip(sources, passes, longer, strict=True):
        label = f"stream order, {source.label}"
        rows = [Row(label, "/s", done.rate, *peer, min_ratio=2)] if peer else []
        for name, each in ((label, done), (f"{label}, `run_length=6`", long)):
            rows.append(Row(name, "B/s", each.rate * source.sample_bytes, "bare", link, min_ratio=0.85))
        yield from source.shown(*rows, _memory_row(f"private memory, {source.label}", done, BUFFER))


@suite.measure
def bucket_tls(context: Context) -> Iterator[Row]:
    """Image records in the stream order over TLS, for each CPU second of the client, against LitData."""
    data = _image(context)
    with _served(context, data, tls=True) as (server, sources):
        rates = [in_fresh_process(_tls_rate, server.authority, source) for source in sources]
        peer = _litdata(context, server, data, _epoch_per_cpu_second)
    for source, rate in zip(sources, rates, strict=True):
        label = f"stream order over TLS, for each CPU second, {source.label}"
        yield from source.shown(
            Row(label, "/s", rate, *peer, min_ratio=2) if peer else Row(label, "/s", rate)
        )


@suite.measure
def bucket_threads(context: Context) -> Iterator[Row]:
    """The most threads that one rank has, from opening the data on the server to the end of a pass."""
    for data in (_image(context), _small(context)):
        with _served(context, data) as (_, sources):
            for source in sources:
                count = in_fresh_process(_most_threads, context, source)
                label = f"threads of one rank, {source.label}"
                yield from source.shown(Row(label, "", count, max_value=cpu_count() + 6))


@suite.measure
def bucket_small(context: Context) -> Iterator[Row]:
    """The stream order over small records on the server, against LitData."""
    data = _small(context)
    with _served(context, data) as (server, sources):
        passes = _median_passes(context, sources, "stream")
        # LitData needs a quarter of an hour to convert the whole set, and its pass ends within a tenth of it.
        peer = _litdata(context, server, _small(context, 2_000_000), partial(_settled_rate, context))
    for source, done in zip(sources, passes, strict=True):
        label = f"stream order, {source.label}"
        row = Row(label, "/s", done.rate, *peer, min_ratio=9) if peer else Row(label, "/s", done.rate)
        yield from source.shown(row, _memory_row(f"private memory, {source.label}", done, BUFFER))


@suite.measure
def bucket_tar(context: Context) -> Iterator[Row]:
    """The stream order over tars on the server, against webdataset on the same tars."""
    data = _photos(context)
    with _served(context, data) as (server, sources):
        passes = _median_passes(context, sources, "stream")
        rate = partial(_settled_rate, context)
        rates = _peer_rates(context, server, data, remote_peers.webdataset_batches, WEBDATASET_WORKERS, rate)
    best = max(rates, key=rates.__getitem__)
    for source, done in zip(sources, passes, strict=True):
        label = f"stream order, {source.label}"
        peer = f"webdataset, {best} workers", rates[best]
        yield from source.shown(Row(label, "/s", done.rate, *peer, min_ratio=10))


@suite.measure
def bucket_ranks(context: Context) -> Iterator[Row]:
    """The bytes and requests that all ranks of a job need for one epoch, as the server counts them."""
    for data in (_image(context), _small(context)):
        with _served(context, data) as (server, sources):
            for source, world_size in itertools.product(sources, (8, 6)):
                before = server.traffic()
                check_same("records read by all ranks", data.count, _read_as_ranks(source, world_size))
                used, size = server.traffic() - before, _size(data)
                label = f"{world_size} ranks, {source.label}"
                requests, detail = used.requests / size * 1e9, world_size != 8
                yield from source.shown(
                    Row(f"{label}: bytes", "B", used.bytes, "the data", size, max_factor=1.1, detail=detail),
                    Row(f"{label}: requests a GB", "", requests, max_value=4000, detail=detail),
                )


@suite.measure
def bucket_scan(context: Context) -> Iterator[Row]:
    """`read_tfrecords` and `tfd prebuild` on the server, against bare ranges."""
    for data in (_image(context), _small(context)):
        with _served(context, data) as (server, sources):
            link = _bare(context, server, data, *bare.LONG_RANGES)
            for source in sources:
                rates = {
                    "read_tfrecords": _scan_rate(context, source) * source.sample_bytes,
                    "tfd prebuild": _size(data) / _prebuild_seconds(context, source),
                }
                for (name, rate), target in zip(rates.items(), (0.75, 0.6), strict=True):
                    label = f"`{name}`, {source.label}"
                    yield from source.shown(Row(label, "B/s", rate, "bare", link, min_ratio=target))


@suite.measure
def bucket_shuffle(context: Context) -> Iterator[Row]:
    """The full shuffle over image records on the server, against bare ranges of their size."""
    data = _image(context)
    with _served(context, data) as (server, sources):
        link = _bare(context, server, data, *bare.RECORD_RANGES) / bare.RECORD_RANGES[0]
        for source, done in zip(sources, _median_passes(context, sources, True), strict=True):
            label = f"full shuffle, {source.label}"
            yield from source.shown(Row(label, "/s", done.rate, "bare, 110 KB", link, min_ratio=0.75))


@suite.measure
def bucket_raw(context: Context) -> Iterator[Row]:
    """The wait for an epoch of raw records from the server, against the same bytes in Examples."""
    raw, examples = (make(context, 10_000, _shards(context)) for make in (datasets.raw, datasets.image))
    with _served(context, raw) as (_, ours), _served(context, examples) as (_, theirs):
        for (source, peer), shuffle in itertools.product(zip(ours, theirs, strict=True), ("stream", True)):
            epoch = partial(_isolated, context, _epoch_seconds, shuffle)
            sides = {"raw": partial(epoch, source, _as_image), "peer": partial(epoch, peer, peer.features)}
            seconds = alternate(sides, context.rounds(3), warm_up=False)
            label = f"{'full shuffle' if shuffle is True else 'stream order'}, an epoch, {source.label}"
            yield from source.shown(
                Row(label, "s", seconds["raw"], "in Examples", seconds["peer"], max_factor=1.1)
            )


@suite.measure
def bucket_start(context: Context) -> Iterator[Row]:
    """The first batch of the stream order: in a fresh epoch, and resumed at 90% on another world size."""
    for data in (_image(context), _small(context)):
        with _served(context, data) as (_, sources):
            for source in sources:
                sides = {
                    "fresh": partial(_isolated, context, _first_batch_seconds, source, None),
                    "resumed": partial(_isolated, context, _first_batch_seconds, source, _late_state(source)),
                }
                for name, seconds in alternate(sides, context.rounds(3), warm_up=False, budget=2).items():
                    label = f"first batch, {name}, {source.label}"
                    yield from source.shown(Row(label, "s", seconds, max_value=1))


@suite.measure
def bucket_memory(context: Context) -> Iterator[Row]:
    """Private memory with a small buffer, over one epoch and over one that is ten times as long."""
    passes = {}
    for data in (_small(context, 2_000_000), _small(context)):
        with _served(context, data) as (_, sources):
            for source in sources:
                done = _isolated(context, _loader_pass, context, source, "stream", SMALL_BUFFER, math.inf)
                passes.setdefault(source.scheme, []).append(done)
    for source in sources:
        short, long = passes[source.scheme]
        label = f"private memory, 128 MiB buffer, {source.label}"
        yield replace(_memory_row(label, long, SMALL_BUFFER), detail=True)
        row = Row(label, "B", long.memory, "a tenth of the records", short.memory, max_factor=1.2)
        yield from source.shown(row)


@suite.measure
def stream_loss(context: Context) -> Iterator[Row]:
    """How much higher a model's held-out loss is than under a full shuffle, when data is sorted by class."""
    cases = [(1000, BATCH, 1), *itertools.product((100, 2000), (32, 1024), (1, 8))]
    full: dict[tuple[int, ...], float] = {}
    # Small records are more, or one round of lanes would take them all and be as good as a full shuffle.
    for record_bytes, most in (
        (200, 8_000_000),
        (2000, 2_000_000),
        (20_000, 2_000_000),
        (110_000, 2_000_000),
    ):
        name, excesses = f"records of {quantity(record_bytes, 'B')}", []
        for count in (most,) if context.smoke else (most, 600_000, 100_000):
            with (
                context.scratch() as scratch,
                softmax.of_size(scratch, record_bytes, context.scaled(count)) as ds,
            ):
                for classes, size, ranks in cases[:1] if context.smoke else cases:
                    loss, key = partial(_loss, ds, classes, size, ranks), (count, classes, size * ranks)
                    full[key] = full.get(key) or loss(True)
                    excesses.append(100 * (loss("stream") / full[key] - 1))
                    label = f"{count:,} {name}, {classes:,} classes, batches of {ranks} × {size:,}"
                    yield Row(f"{label}: excess loss, percent", "", excesses[-1], max_value=1, detail=True)
        yield Row(
            f"stream order on sorted {name}: worst excess loss, percent", "", max(excesses), max_value=1
        )


@suite.measure
def stream_cached(context: Context) -> Iterator[Row]:
    """The stream order against the full shuffle, on data in the page cache."""
    share = min(1, context.scale)

    def turn(batches: Iterator[Batch]) -> float:
        return steady_rate(lambda: _length(next(batches)), 0.15 * share, 0.35 * share)

    for data in (_image(context), _small(context)):
        source = _local(data)
        page_cache.warm([*data.paths, source.index])
        with source.open() as dataset:
            load = partial(tfd.Loader, dataset, source.batch_size(), epochs=None)
            sides = {str(order): partial(turn, iter(load(shuffle=order))) for order in ("stream", True)}
            rates = alternate(sides, context.rounds(3), warm_up=False)
            del sides
        label = f"stream order, {data.name}, in the page cache"
        yield Row(label, "/s", rates["stream"], "full shuffle", rates["True"])


@suite.measure
def stream_gzip_shards(context: Context) -> Iterator[Row]:
    """The stream order over local gzip shards, against the in-order scan."""
    source = _local(datasets.small_gzip(context, 20_000_000, _shards(context)))
    page_cache.warm([*source.data.paths, source.index])
    scan = _scan_rate(context, source)
    rate = _isolated(context, _loader_pass, context, source, "stream").rate
    yield Row(
        "stream order, small, local gzip, with `isal`", "/s", rate, "in-order scan", scan, min_ratio=0.4
    )


@suite.measure
def beyond_memory(context: Context) -> Iterator[Row]:
    """Local records that take three times the free memory, in both orders, against the in-order scan."""
    source = _local(datasets.small(context, 40_000_000, 2 * _shards(context)))
    size, files = _size(source.data), [*source.data.paths, source.index]
    # A third of a scaled-down set would not hold Python.
    with ballast.leaving_free(size // 3 if context.scale >= 1 else ballast.available_memory()) as free:
        page_cache.evict(files)
        scan = _isolated(context, _scan_rate, context, source)
        for name, shuffle, seconds, batch, target in (
            ("stream order", "stream", _SECONDS, BATCH, 0.5),
            ("stream order in batches of 1,024", "stream", _SECONDS, 1024, 0.5),
            ("full shuffle", True, _BURSTY_SECONDS, BATCH, 0.12),
        ):
            page_cache.evict(files)
            rate = _isolated(context, _loader_pass, context, source, shuffle, BUFFER, seconds, batch).rate
            label = f"{name}, small, {size / 1e9:.1f} GB with {free / 1e9:.1f} GB of memory free"
            yield Row(label, "/s", rate, "in-order scan", scan, min_ratio=target)


@dataclass(frozen=True)
class _Source:
    """A dataset as tfd is given it: by its paths, or by URLs of one scheme."""

    data: Shards | Archives
    scheme: str
    inputs: list[str]
    storage_options: dict[str, Any] | None = None

    @property
    def label(self) -> str:
        return f"{self.data.name}, `{self.scheme}://`"

    @property
    def sample_bytes(self) -> float:
        return _size(self.data) / self.data.count

    @property
    def index(self) -> Path:
        """The index, built on first use. The server gives a file the same ETag under both schemes."""
        name = "local" if self.scheme == "file" else "served"
        return cached(self.data.folder / f"{name}-v{VERSION}.idx", lambda path: self.open(path).close())

    def shown(self, *rows: Row) -> list[Row]:
        """The page has only S3's rows."""
        return [replace(row, detail=row.detail or self.scheme == "http") for row in rows]

    def batch_size(self, size: int = BATCH) -> int:
        """Smaller only where `--scale` leaves too few records."""
        return min(size, self.data.count // 32)

    @property
    def features(self) -> Any:
        return (self.data.tfd_spec() or bytes) if isinstance(self.data, Shards) else None

    def open(self, index: Path | None = None, features: Any = None) -> tfd.Dataset:
        features, options = features or self.features, self.storage_options
        return tfd.Dataset(self.inputs, features, index_file=index or self.index, storage_options=options)


def _local(data: Shards | Archives) -> _Source:
    return _Source(data, "file", data.files)


@contextmanager
def _served(
    context: Context, data: Shards | Archives, tls: bool = False
) -> Iterator[tuple[Server, list[_Source]]]:
    """Serve the data from the page cache, and give a source for each scheme, with its index built."""
    with serving(context.data, tls=tls) as server:
        sources = []
        for scheme in SCHEMES:
            urls = [server.url(path, scheme) for path in data.paths]
            sources.append(_Source(data, scheme, urls, server.storage_options(scheme) or None))
        page_cache.warm([*data.paths, sources[0].index])
        yield server, sources


def _isolated(context: Context, function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a process without connections, buffers or threads from an earlier pass."""
    return function(*arguments) if context.smoke else in_fresh_process(function, *arguments)


def _size(data: Shards | Archives) -> int:
    return sum(path.stat().st_size for path in data.paths)


def _seconds(context: Context, seconds: float) -> float:
    return seconds * min(1, max(0.1, context.scale))


def _bare(context: Context, server: Server, data: Shards, size: int, connections: int) -> float:
    return bare.bytes_per_second(server, data.paths, size, connections, _seconds(context, _BARE_SECONDS))


def _length(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def _drain(batches: Iterable[Batch], seconds: float) -> tuple[float, Batch]:
    """Take batches until they end or the time is over. Return the samples a second, and the last batch."""
    count = 0
    with stopwatch() as watch:
        # The iterator has a name so that it is closed after the clock stops.
        end, stream = time.perf_counter() + seconds, iter(batches)
        for batch in stream:
            count += _length(batch)
            if time.perf_counter() > end:
                break
    return count / watch.seconds, batch


def _check_batch(data: Shards | Archives, batch: Batch) -> None:
    """Compare a batch with the records of its keys in the local files."""
    values = as_lists(batch)
    with _local(data).open() as dataset:
        keys = values["key" if isinstance(data, Shards) else "__key__"]
        expected = as_lists(dataset.get_batch(dataset.positions(keys)))
    for name in data.features if isinstance(data, Shards) else ("jpg", "cls"):
        check_same(f"{data.name}: `{name}` of a batch", expected[name], values[name])


@dataclass(frozen=True)
class _Pass:
    rate: float  # samples a second
    memory: int  # the most private memory that the process had


def _loader_pass(
    context: Context,
    source: _Source,
    shuffle: Any,
    buffer_bytes: int = BUFFER,
    seconds: float = _SECONDS,
    batch: int = BATCH,
    **options: Any,
) -> _Pass:
    """Read one epoch, or as much of it as the time allows. The wait for the first batch is on the clock."""
    with source.open() as dataset, sampling(anonymous_memory) as memory:
        loader = tfd.Loader(
            dataset, source.batch_size(batch), shuffle=shuffle, buffer_bytes=buffer_bytes, **options
        )
        rate, last = _drain(loader, _seconds(context, seconds))
    _check_batch(source.data, last)
    return _Pass(rate, max(memory))


def _median_passes(context: Context, sources: list[_Source], shuffle: Any, **options: Any) -> list[_Pass]:
    """Sources take turns. A virtual machine's first use of memory can take longer than the whole pass."""
    turns, one_pass = range(context.rounds(3)), partial(_loader_pass, **options)
    rounds = [[_isolated(context, one_pass, context, each, shuffle) for each in sources] for _ in turns]
    return [
        _Pass(statistics.median(each.rate for each in passes), max(each.memory for each in passes))
        for passes in zip(*rounds, strict=True)
    ]


def _as_image(record: bytes) -> dict[str, bytes]:
    return {"image": record}


def _epoch_seconds(shuffle: Any, source: _Source, features: Any) -> float:
    """Time one epoch, and compare its last images with the ends of the records in the local files."""
    options = {"batch_size": source.batch_size(), "shuffle": shuffle, "remainder": "keep"}
    with source.open(features=features) as dataset:
        rate, last = _drain(tfd.Loader(dataset, buffer_bytes=BUFFER, **options), math.inf)
        *_, positions = tfd.Sampler(dataset, **options)
    with _local(source.data).open() as local:
        expected = [local.raw(position)[-datasets.IMAGE_BYTES :] for position in positions]
    check_same("the last batch's images", expected, list(last["image"]))
    return source.data.count / rate


def _tls_rate(authority: Path, source: _Source) -> float:
    os.environ["SSL_CERT_FILE"] = str(authority)
    with source.open() as dataset:
        load = partial(tfd.Loader, dataset, source.batch_size(), shuffle="stream", buffer_bytes=BUFFER)
        return _epoch_per_cpu_second(source.data, load)


def _most_threads(context: Context, source: _Source) -> int:
    with sampling(other_threads) as counts, source.open() as dataset:
        loader = tfd.Loader(dataset, source.batch_size(), shuffle="stream", buffer_bytes=BUFFER)
        last = _drain(loader, _seconds(context, _PEER_SECONDS))[1]
    _check_batch(source.data, last)
    return max(counts)


def _memory_row(label: str, done: _Pass, buffer_bytes: int) -> Row:
    return Row(label, "B", done.memory, max_value=buffer_bytes + OTHER_MEMORY)


def _scan_rate(context: Context, source: _Source) -> float:
    """Records a second from `read_tfrecords`."""
    assert isinstance(source.data, Shards)
    scan = tfd.read_tfrecords(
        source.inputs,
        features=source.data.tfd_spec(),
        storage_options=source.storage_options,
        batch_size=BATCH if source.data.name == "image" else 1024,
        file_path_column=None,
    )
    rate, last = _drain(scan, _seconds(context, _SECONDS))
    _check_batch(source.data, last)
    return rate


def _prebuild_seconds(context: Context, source: _Source) -> float:
    options = ["--storage-options", json.dumps(source.storage_options)] if source.storage_options else []
    with context.scratch() as scratch:
        with silenced(), stopwatch() as watch:
            status = cli.main(["prebuild", *source.inputs, "--index-file", str(scratch / "index"), *options])
        check_same("the exit status", 0, status)
        with source.open(scratch / "index") as dataset:
            check_same("records indexed", source.data.count, len(dataset))
    return watch.seconds


def _read_as_ranks(source: _Source, world_size: int) -> int:
    """Read one epoch as each rank in turn, with a dataset and a buffer of its own, and count the records."""
    count, options = 0, {"shuffle": "stream", "remainder": "pad", "buffer_bytes": BUFFER}
    for rank in range(world_size):
        with source.open() as dataset:
            loader = tfd.Loader(dataset, source.batch_size(), rank=rank, world_size=world_size, **options)
            count += sum(np.count_nonzero(batch["__mask__"]) for batch in loader)
    return count


def _late_state(source: _Source) -> dict[str, Any]:
    """The state of a job of 8 ranks at 90% of its epoch."""
    with source.open() as dataset:
        sampler = tfd.Sampler(dataset, source.batch_size(), shuffle="stream", rank=0, world_size=8)
        return sampler.state_dict(steps=len(sampler) * 9 // 10)


def _first_batch_seconds(source: _Source, state: dict[str, Any] | None) -> float:
    """From an open dataset to the first batch of one rank of 6."""
    with source.open() as dataset:
        with stopwatch() as watch:
            options = {"shuffle": "stream", "rank": 1, "world_size": 6, "buffer_bytes": BUFFER}
            loader = tfd.Loader(dataset, source.batch_size(), **options)
            if state:
                loader.load_state_dict(state)
            batches = iter(loader)
            batch = next(batches)
        del batches
    _check_batch(source.data, batch)
    return watch.seconds


def _loss(dataset: tfd.Dataset, classes: int, size: int, ranks: int, shuffle: Any) -> float:
    """The held-out loss after one epoch, in which each step has the batches of all ranks."""
    each = [tfd.Sampler(dataset, size, shuffle=shuffle, rank=r, world_size=ranks) for r in range(ranks)]
    return softmax.held_out_loss(map(np.concatenate, zip(*each, strict=True)), len(dataset), classes)


def _litdata(context: Context, server: Server, data: Shards, rate: Rate) -> tuple[str, float] | None:
    """LitData's best setting and its samples a second, or None if it is not installed."""
    if not remote_peers.has_litdata():
        return None
    page_cache.warm(_isolated(context, remote_peers.litdata_copy, data).iterdir())
    rates = _peer_rates(context, server, data, remote_peers.litdata_batches, LITDATA_WORKERS, rate)
    best = max(rates, key=rates.__getitem__)
    return f"LitData, {best} workers", rates[best]


def _peer_rates(
    context: Context,
    server: Server,
    data: Any,
    batches: Callable[..., Any],
    workers: tuple[int, ...],
    rate: Rate,
) -> dict[int, float]:
    """A peer's samples a second for each number of workers. Each has a new process, in which it can fork."""
    rates, size = {}, _local(data).batch_size()
    for count in workers[:1] if context.smoke else workers:
        # The folder outlives the process, whose downloads go on to its end.
        with remote_peers.download_folder(_size(data)) as folder:
            load = partial(batches, server.endpoint, data, size, count, Path(folder))
            rates[count] = in_fresh_process(rate, data, load)
    return rates


def _epoch_rate(data: Any, load: Load) -> float:
    rate, last = _drain(load(), math.inf)
    _check_batch(data, last)
    return rate


def _epoch_per_cpu_second(data: Any, load: Load) -> float:
    """Worker processes count, since they end with the epoch. The server does not."""
    batches, count = load(), 0
    before = cpu_seconds()
    for last in batches:
        count += _length(last)
    seconds = cpu_seconds() - before
    _check_batch(data, last)
    return count / seconds


def _settled_rate(context: Context, data: Any, load: Load) -> float:
    """Time a few seconds once the peer is under way, so that its start is free."""
    batches, most = iter(load()), data.count // _local(data).batch_size() // 4
    next(batches)
    _drain(itertools.islice(batches, most), _seconds(context, _PEER_SETTLING_SECONDS))
    rate, last = _drain(batches, _seconds(context, _PEER_SECONDS))
    del batches
    _check_batch(data, last)
    return rate
