"""What bounds a loader on many cores: the GIL, and the cost of handing batches over."""

import io
import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import tfd
from benchmarks.harness import archives, datasets, page_cache, peers, photographs, prepared
from benchmarks.harness.gil import gil_share
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, check_same
from benchmarks.harness.timing import alternate, steady_rate, stopwatch

suite = Suite(["numpy", "simplejpeg", "cykooz.resizer", "pillow", "torch"])

_TINY = 32


def _small(context: Context) -> tfd.Dataset:
    data = datasets.small(context, shards=16)
    page_cache.warm(data.paths)
    return data.tfd_dataset()


def _tar(data: archives.Archives) -> tfd.Dataset:
    page_cache.warm(data.paths)
    return tfd.Dataset(data.files, ["jpg", "cls"], index_file=data.tfd_index())


def _mix(context: Context) -> tfd.Dataset:
    ds = _small(context)
    return tfd.mix([ds[part::100] for part in range(100)])


def _tiny_samples(kind: str, positions: range) -> Iterator[archives.Sample]:
    pillow, files = peers.load("PIL.Image"), []
    for sample in photographs.samples(positions[:64]):
        files.append(io.BytesIO())
        pillow.open(io.BytesIO(sample["jpg"])).resize((_TINY, _TINY)).save(files[-1], kind)
    for position, file in zip(positions, itertools.cycle(files)):
        yield {"jpg": file.getvalue(), "cls": b"%d" % position}


def _tiny(context: Context, kind: str) -> tfd.Dataset:
    name, generate = f"tiny-{kind.lower()}", partial(_tiny_samples, kind)
    ds = _tar(archives.dataset(context, name, context.scaled(8_192), 1, ".tar", generate))
    return ds.decode_images({"jpg": tfd.image.Resize((_TINY, _TINY))})


def _gil_rows(context: Context, name: str, ds: tfd.Dataset, size: int, percent: float) -> Iterator[Row]:
    size = min(size, len(ds))
    with tfd.Loader(ds, size, epochs=None) as loader:
        batches = iter(loader)

        def take() -> int:
            next(batches)
            return size

        gil_share(take, 0 if context.smoke else 0.5)
        share, seconds = gil_share(take, 0 if context.smoke else 3)
    yield Row(f"% of CPU time that holds the GIL, {name}", "", 100 * share, max_value=percent)
    yield Row(f"CPU time for a sample, {name}", "s", seconds, detail=True)


@suite.measure
def gil_jpeg(context: Context) -> Iterator[Row]:
    """The GIL's share of random 224×224 crops of 500×375 JPEGs."""
    crop = tfd.image.RandomResizedCrop(224, flip=True)
    ds = _tar(photographs.snapshots(context, shards=8)).decode_images({"jpg": crop})
    yield from _gil_rows(context, "JPEG crops", ds, 32, 2.5)


@suite.measure
def gil_steps(context: Context) -> Iterator[Row]:
    """The GIL's share of RLDS steps with one camera and 16 actions."""
    data = prepared.robot(context)
    data.warm()
    ds = tfd.TFDSDataset(data.path).steps({"observation/image": 0, "action": range(16)})
    yield from _gil_rows(context, "RLDS steps with a camera", ds, 64, 2.5)


@suite.measure
def gil_small(context: Context) -> Iterator[Row]:
    """The GIL's share of small records."""
    yield from _gil_rows(context, "small", _small(context), 256, 30)


@suite.measure
def gil_tar(context: Context) -> Iterator[Row]:
    """The GIL's share of tar samples of 8 KB, not decoded."""
    yield from _gil_rows(context, "undecoded tar", _tar(archives.photos(context)), 256, 35)


@suite.measure
def gil_mix(context: Context) -> Iterator[Row]:
    """The GIL's share of a mix of 100 sources of small records."""
    yield from _gil_rows(context, "a mix of 100", _mix(context), 256, 35)


@suite.measure
def gil_png(context: Context) -> Iterator[Row]:
    """The GIL's share of decoding 32×32 PNGs."""
    yield from _gil_rows(context, "32×32 PNGs", _tiny(context, "PNG"), 256, 35)


@suite.measure
def default_threads(context: Context) -> Iterator[Row]:
    """The default against `threads=0`, where threads mostly compete for the GIL."""

    def rate(ds: tfd.Dataset, threads: int | None) -> float:
        size = min(256, len(ds))
        with tfd.Loader(ds, size, epochs=None, threads=threads) as loader:
            batches = iter(loader)
            return size * steady_rate(lambda: len([next(batches)]), *((0, 0) if context.smoke else (0.5, 1)))

    for name, ds in {"32×32 JPEGs": _tiny(context, "JPEG"), "a mix of 100": _mix(context)}.items():
        sides = {"default": partial(rate, ds, None), "none": partial(rate, ds, 0)}
        rates = alternate(sides, context.rounds(3), warm_up=False)
        yield Row(
            f"default threads, {name}", "/s", rates["default"], "`threads=0`", rates["none"], min_ratio=0.95
        )


@suite.measure
def buckets_start(context: Context) -> Iterator[Row]:
    """The first batch with `buckets=` of 10 million samples, against sorting their ids as bytes."""
    ids = np.random.default_rng(0).integers(16, size=context.scaled(10_000_000, 4096))
    as_bytes = ids.astype(np.uint8)

    def first_batch() -> float:
        with stopwatch() as watch:
            batch = next(iter(tfd.Sampler(len(ids), 64, buckets=ids)))
        check_same("the buckets in a batch", 1, len(set(ids[batch].tolist())))
        return watch.seconds

    def sort() -> float:
        with stopwatch() as watch:
            np.argsort(as_bytes, kind="stable")
        return watch.seconds

    times = alternate({"tfd": first_batch, "sort": sort}, context.rounds(5))
    label = f"first batch with `buckets=`, {len(ids):,} samples"
    yield Row(label, "s", times["tfd"], "sorting them as bytes", times["sort"], max_factor=3)


@suite.measure
def torch_bytes(context: Context) -> Iterator[Row]:
    """The CPU time of `tfd.torch.DataLoader` against `Loader`, on small records with two bytes columns."""
    ds, count = _small(context), context.scaled(1_000, 2)

    def cost(loader: Any) -> float:
        began = time.process_time()
        samples = sum(len(batch["key"]) for batch in itertools.islice(loader, count))
        return (time.process_time() - began) / samples

    loaders = {
        "torch": peers.load("tfd.torch").DataLoader(ds, 256, shuffle=True),
        "plain": tfd.Loader(ds, 256),
    }
    costs = alternate({name: partial(cost, loader) for name, loader in loaders.items()}, context.rounds(9))
    label = "CPU time for a sample, `tfd.torch.DataLoader`, small"
    yield Row(label, "s", costs["torch"], "`Loader`", costs["plain"], max_factor=1.4)
