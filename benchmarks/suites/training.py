"""Shuffled batches for a training loop: speed, resuming, memory, and how well they mix."""

import itertools
import multiprocessing
import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tfd
from benchmarks.harness import datasets, loaders, page_cache, peers
from benchmarks.harness.datasets import Shards
from benchmarks.harness.loaders import SHUFFLE_BUFFER, WORKERS, Stream
from benchmarks.harness.processes import in_forked_process, in_fresh_process, peak_memory, private_memory
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, as_lists, check_same
from benchmarks.harness.timing import alternate, steady_rate, stopwatch

suite = Suite(
    [
        "numpy",
        "protobuf",
        "tfd-utils",
        "torch",
        "jax",
        "grain",
        "array_record",
        "tensorflow",
        "tensorflow-cpu",
    ]
)

SMALL_BATCH, IMAGE_BATCH = 1024, 64
LARGE = 10_000_000
CLASSES = 1000

_SETTLING_SECONDS, _TURN_SECONDS = 0.15, 0.35


@suite.measure
def loader_small(context: Context) -> Iterator[Row]:
    """Shuffled, parsed batches of small records."""
    ours, theirs = _rates(context, datasets.small(context), SMALL_BATCH)
    for (peer, rate), target in zip(theirs.items(), (8, 20, 20), strict=True):
        yield Row("`Loader`, small", "/s", ours, peer, rate, min_ratio=target)


@suite.measure
def loader_image(context: Context) -> Iterator[Row]:
    """Shuffled, parsed batches of image records."""
    ours, theirs = _rates(context, datasets.image(context), IMAGE_BATCH)
    for peer, rate in theirs.items():
        target = 2 if rate == max(theirs.values()) else None
        yield Row("`Loader`, image", "/s", ours, peer, rate, min_ratio=target)


@suite.measure
def map_workers(context: Context) -> Iterator[Row]:
    """A mapped dataset in two worker processes, against PyTorch's DataLoader over the same dataset."""
    torch_data, share = peers.load("torch.utils.data"), min(1, context.scale)

    def turn(batches: Iterator[Any]) -> float:
        return steady_rate(lambda: len(next(batches)["label"]), 2 * _SETTLING_SECONDS * share, share)

    for label, data, function, size, target in (
        ("a pure-Python `map`", datasets.small(context), _in_python, IMAGE_BATCH, 1),
        ("a light `map`, 10 MB batches", datasets.image(context), _as_pixels, 96, 1.5),
    ):
        page_cache.warm(data.paths)
        dataset, size = data.tfd_dataset().map(function), _batch_size(data, size)
        sampler = tfd.Sampler(dataset, size, epochs=None)
        with tfd.Loader(dataset, size, epochs=None, workers=WORKERS) as loader:
            peer = torch_data.DataLoader(dataset, batch_sampler=sampler, num_workers=WORKERS)
            streams = {"theirs": iter(peer), "tfd": iter(loader)}
            check_same("a batch", *(next(stream)["values"][-1].tolist() for stream in streams.values()))
            sides = {name: partial(turn, stream) for name, stream in streams.items()}
            rates = alternate(sides, context.rounds(5), warm_up=False, budget=10)
            del sides, streams
        yield Row(
            f"{label}, 2 workers", "/s", rates["tfd"], "`DataLoader`", rates["theirs"], min_ratio=target
        )


def _in_python(sample: dict[str, Any]) -> dict[str, Any]:
    """About 0.1 ms of work that holds the GIL, as a tokenizer written in Python would."""
    ids = [(byte * 31 + turn) % 50_000 for turn in range(32) for byte in sample["data"]]
    return {"label": sample["label"], "values": np.array(ids[:256])}


def _as_pixels(sample: dict[str, Any]) -> dict[str, Any]:
    return {"label": sample["label"], "values": 255 - np.frombuffer(sample["image"], np.uint8)}


@suite.measure
def jax_loader(context: Context) -> Iterator[Row]:
    """Steps on four CPU devices, against `Loader` with `make_array_from_process_local_data` by hand."""
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", TPU_SKIP_MDS_QUERY="1")
    jax, share = peers.load("jax"), min(1, context.scale)
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    step = jax.jit(lambda batch: jax.tree.map(lambda column: column + 1, batch))

    def turn(batches: Iterator[Any]) -> float:
        def take() -> int:
            return len(jax.block_until_ready(step(next(batches)))["label"])

        return steady_rate(take, _SETTLING_SECONDS * share, _TURN_SECONDS * share)

    small, image = datasets.small(context), datasets.image(context)
    numbers = {name: small.tfd_spec()[name] for name in ("label", "vec")}
    for label, data, dataset, size in (
        ("small", small, tfd.Dataset(small.files, numbers, index_file=small.tfd_index()), SMALL_BATCH),
        ("10 MB batches", image, image.tfd_dataset().map(_as_pixels), 96),
    ):
        page_cache.warm(data.paths)
        size = max(1, _batch_size(data, size) // mesh.size) * mesh.size
        by_hand = partial(jax.make_array_from_process_local_data, sharding)
        streams = {
            "theirs": map(by_hand, tfd.Loader(dataset, size, epochs=None)),
            "tfd": iter(tfd.jax.Loader(dataset, size, sharding, epochs=None)),
        }
        check_same("a batch", *(as_lists(next(stream)) for stream in streams.values()))
        sides = {name: partial(turn, stream) for name, stream in streams.items()}
        rates = alternate(sides, context.rounds(9), warm_up=False)
        del sides, streams
        yield Row(f"`tfd.jax.Loader`, {label}", "/s", rates["tfd"], "by hand", rates["theirs"], min_ratio=1)


@suite.measure
def resume(context: Context) -> Iterator[Row]:
    """The first batch after resuming at 90% of an epoch, against the first of a fresh one."""
    data = datasets.small(context)
    page_cache.warm(data.paths)
    dataset, size, seeds = data.tfd_dataset(), _batch_size(data, SMALL_BATCH), itertools.count()

    def side(share: float) -> float:
        seed = next(seeds)  # or the batch would be in the CPU's caches
        sampler, steps = tfd.Sampler(dataset, size, seed=seed), int(data.count // size * share)
        state = sampler.state_dict(steps=steps)
        with stopwatch() as watch:
            loader = tfd.Loader(dataset, size, seed=seed)
            if steps:
                loader.load_state_dict(state)
            batches = iter(loader)
            batch = next(batches)
        expected = next(itertools.islice(sampler, steps, None))
        check_same("the first batch", expected.tolist(), dataset.positions(batch["key"].tolist()).tolist())
        return watch.seconds

    times = alternate({"fresh": partial(side, 0), "resumed": partial(side, 0.9)}, context.rounds(25))
    label = "first batch after resuming at 90%"
    yield Row(label, "s", times["resumed"], "a fresh epoch", times["fresh"], max_factor=1.5)


@suite.measure
def huge_order(context: Context) -> Iterator[Row]:
    """The time and the memory to the first batch of a shuffle of ten billion positions."""
    runs = [in_fresh_process(_first_positions, 10**10) for _ in range(context.rounds(3))]
    seconds, memory = np.median(runs, axis=0).tolist()
    yield Row("first batch of 10¹⁰ positions", "s", seconds)
    yield Row("memory for the first batch of 10¹⁰ positions", "B", memory, max_value=10e6, detail=True)


@suite.measure
def worker_memory(context: Context) -> Iterator[Row]:
    """The private memory that a DataLoader worker gains over an epoch, at two sizes of dataset."""
    short, long = datasets.small(context), datasets.small(context, LARGE)
    peers.load("torch.utils.data")
    for data in (short, long):  # both first: what a worker dirties depends on the heap that it inherits
        page_cache.warm(data.paths)
        data.tfd_index()
    gains = [in_forked_process(partial(_worker_gain, data)) for data in (short, long)]
    label = f"private memory a `DataLoader` worker gains, {long.count:,} records"
    yield Row(label, "B", gains[1], f"tfd at {short.count:,}", gains[0], max_factor=1.2)


@suite.measure
def mixing(context: Context) -> Iterator[Row]:
    """How many classes a batch holds when the data is sorted by class."""
    count, steps = context.scaled(LARGE, 200 * SMALL_BATCH), context.scaled(1000, 100)

    def classes(positions: Any) -> float:
        batches = (np.array(positions) * CLASSES // count).reshape(-1, SMALL_BATCH)
        return float(np.mean([len(np.unique(batch)) for batch in batches]))

    theirs = "a shuffle buffer", classes(_buffer_order(count, steps * SMALL_BATCH))
    for name, options in (("full shuffle", {}), ("`block_size=1024`", {"block_size": 1024})):
        order = itertools.islice(tfd.Sampler(count, SMALL_BATCH, **options), steps)
        yield Row(f"classes in a batch, {name}", "", classes(list(order)), *theirs)


def _batch_size(data: Shards, size: int) -> int:
    """Smaller only where `--scale` leaves too few records."""
    return min(size, data.count // 10)


def _rates(context: Context, data: Shards, size: int) -> tuple[float, dict[str, float]]:
    """Records a second: ours, and those of tf.data, DataLoader and Grain under their best settings."""
    page_cache.warm(data.paths)
    dataset, size = data.tfd_dataset(), _batch_size(data, size)
    turn = partial(_turn, share=min(1, context.scale))

    def checked(streams: Mapping[str, Stream]) -> Mapping[str, Stream]:
        for name, stream in streams.items():
            for batch in map(as_lists, itertools.islice(stream, 2 * WORKERS)):
                expected = dataset.get_batch(dataset.positions(batch["key"]))
                check_same(f"{name}: a batch", as_lists(expected), batch)
                check_same(f"{name}: the batch size", size, len(batch["key"]))
        return streams

    def best(streams: Mapping[str, Stream]) -> dict[str, Stream]:
        trials = {name: partial(turn, stream) for name, stream in checked(streams).items()}
        rates = alternate(trials, rounds=1, warm_up=False)
        name = max(rates, key=rates.__getitem__)
        return {name: streams[name]}

    forked = best(loaders.data_loader_streams(data, size))  # before the others start their threads
    theirs = best(loaders.tf_data_streams(data, size)) | forked | best(loaders.grain_streams(data, size))
    sides = {**checked({"tfd": iter(tfd.Loader(dataset, size, epochs=None))}), **theirs}
    turns = {name: partial(turn, stream) for name, stream in sides.items()}
    rates = alternate(turns, context.rounds(5), warm_up=False)
    return rates.pop("tfd"), rates


def _turn(stream: Stream, share: float) -> float:
    def take() -> int:
        return sum(len(next(stream)["label"]) for _ in range(WORKERS))  # workers finish together

    return steady_rate(take, _SETTLING_SECONDS * share, _TURN_SECONDS * share)


def _first_positions(length: int) -> tuple[float, int]:
    make_sampler, before = tfd.Sampler, peak_memory()
    with stopwatch() as watch:
        positions = next(iter(make_sampler(length, SMALL_BATCH)))
    gain = peak_memory() - before
    check_same("distinct positions in range", SMALL_BATCH, len({p for p in positions if 0 <= p < length}))
    return watch.seconds, gain


def _worker_gain(data: Shards) -> int:
    dataset = tfd.Dataset(data.files, {"data": data.tfd_spec()["data"]}, index_file=data.tfd_index())
    started = multiprocessing.get_context("fork").SimpleQueue()
    loader = peers.load("torch.utils.data").DataLoader(
        dataset,
        batch_sampler=tfd.Sampler(dataset, _batch_size(data, SMALL_BATCH), remainder="keep"),
        collate_fn=len,
        num_workers=WORKERS,
        multiprocessing_context="fork",
        persistent_workers=True,  # so that they can be looked at after the epoch
        worker_init_fn=lambda _: started.put((os.getpid(), private_memory())),
    )
    check_same("records read", data.count, sum(loader))
    workers = [started.get() for _ in range(WORKERS)]
    return int(max(private_memory(pid) - before for pid, before in workers))


def _buffer_order(count: int, wanted: int, shards: int = 8) -> NDArray[np.int64]:
    """The first positions out of a shuffle buffer that all the shards feed in turn."""
    turns = np.arange(wanted + SHUFFLE_BUFFER)
    arriving = (turns % shards * (count // shards) + turns // shards).tolist()
    buffer, order = arriving[:SHUFFLE_BUFFER], []
    slots = np.random.default_rng(0).integers(SHUFFLE_BUFFER, size=wanted).tolist()
    for slot, position in zip(slots, arriving[SHUFFLE_BUFFER:], strict=True):
        order.append(buffer[slot])
        buffer[slot] = position
    return np.array(order, np.int64)
