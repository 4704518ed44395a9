"""`tfd.wds` against the webdataset package: streaming, decoding and writing."""

import os
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.harness import archives, page_cache, peers, photographs
from benchmarks.harness.archives import Archives
from benchmarks.harness.datasets import key
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, check_same
from benchmarks.harness.timing import alternate, stopwatch
from tfd import wds

suite = Suite(["numpy", "pillow", "isal", "torch", "webdataset"])

BATCH_SIZE, THREADS = 64, 2
PEER_WORKERS = (2, 3, 4)


@suite.measure
def stream(context: Context) -> Iterator[Row]:
    """Undecoded samples from plain tars, in one process."""
    yield _stream_row("undecoded samples", context, archives.photos(context, 10_000), min_ratio=20)


@suite.measure
def stream_gzip(context: Context) -> Iterator[Row]:
    """The same samples from gzipped tars, and prose, which takes longer to inflate."""
    photos = archives.photos(context, 10_000, suffix=".tar.gz")
    yield _stream_row("undecoded samples, `.tar.gz`, with `isal`", context, photos, min_ratio=4)
    yield _stream_row(
        "undecoded prose, `.tar.gz`, with `isal`", context, archives.texts(context, 5_000, shards=4)
    )


@suite.measure
def own_pipeline(context: Context) -> Iterator[Row]:
    """The same samples through `url_opener`, `tar_file_expander` and a grouping function in Python."""

    def build(module: Any, files: list[str]) -> Any:
        tar = module.tariterators
        stages = tar.url_opener, tar.tar_file_expander, partial(_grouped, tar)
        return module.DataPipeline(module.SimpleShardList(files), *stages)

    yield _stream_row("undecoded samples, own grouping", context, archives.photos(context, 10_000), 10, build)


@suite.measure
def decode(context: Context) -> Iterator[Row]:
    """JPEGs decoded to `rgb8` and batched, on all cores."""
    data = photographs.jpegs(context)
    page_cache.warm(data.paths)
    theirs, torch_data = peers.load("webdataset"), peers.load("torch.utils.data")
    warnings.filterwarnings("ignore", "This DataLoader will create")

    def batches(module: Any) -> Any:
        samples = module.WebDataset(data.files, shardshuffle=False)
        return samples.decode("rgb8").to_tuple("jpg", "cls").batched(BATCH_SIZE)

    def data_loader(workers: int) -> Any:
        # Tensors come back through shared memory, and the workers are started only once.
        options = {"persistent_workers": True, "multiprocessing_context": "fork"}
        return torch_data.DataLoader(batches(theirs), batch_size=None, num_workers=workers, **options)

    loaders = {
        f"webdataset, {workers} workers": data_loader(workers)
        for workers in (PEER_WORKERS[:1] if context.smoke else PEER_WORKERS)
    }
    loaders["tfd"] = wds.WebLoader(batches(wds), batch_size=None, num_workers=THREADS)
    check_same("decoded images", *map(_image_checksums, loaders.values()))
    rates = _rates(context, data, loaders, lambda loader: sum(len(labels) for _, labels in loader))
    ours = rates.pop("tfd")
    best = max(rates, key=rates.__getitem__)
    yield Row("256×256 JPEGs to `rgb8` batches", "/s", ours, best, rates[best], min_ratio=1.5)


@suite.measure
def tar_writer(context: Context) -> Iterator[Row]:
    """Open a `TarWriter`, write samples of 8 KB and a class number, close."""
    data = archives.photos(context, 10_000)
    samples = [
        {"__key__": key(position), "jpg": sample["jpg"], "cls": int(sample["cls"])}
        for position, sample in enumerate(islice(data.samples(), context.scaled(5_000)))
    ]
    checksums = {}

    def side(module: Any) -> float:
        with context.scratch() as folder:
            # A whole number as `mtime` spares webdataset a pax header for every member.
            with stopwatch() as watch, module.TarWriter(str(folder / "0.tar"), mtime=1) as writer:
                for sample in samples:
                    writer.write(sample)
            if module not in checksums:
                checksums[module] = zlib.crc32((folder / "0.tar").read_bytes())
        os.sync()  # or the removal would be written during the next side's turn
        return len(samples) / watch.seconds

    sides = {"tfd": partial(side, wds), "webdataset": partial(side, peers.load("webdataset"))}
    rates = alternate(sides, context.rounds(7), warm_up=not context.smoke)
    check_same("the files written", *checksums.values())
    yield Row("`TarWriter`", "/s", rates["tfd"], "webdataset", rates["webdataset"], min_ratio=5)


def _grouped(tar: Any, members: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Group as training code does that starts a new sample at a repeated field, instead of failing."""
    split, is_valid, sample = tar.base_plus_ext, tar.valid_sample, None
    for member in members:
        if not member:
            continue
        name, field = split(member["fname"])
        if name is None:
            continue
        field = field.lower()
        if sample is None or name != sample["__key__"] or field in sample:
            if is_valid(sample):
                yield sample
            sample = {"__key__": name, "__url__": member["__url__"]}
        sample[field] = member["data"]
    if is_valid(sample):
        yield sample


def _standard(module: Any, files: list[str]) -> Any:
    return module.WebDataset(files, shardshuffle=False)


def _stream_row(
    label: str,
    context: Context,
    data: Archives,
    min_ratio: float | None = None,
    build: Callable[..., Any] = _standard,
) -> Row:
    page_cache.warm(data.paths)
    modules = {"tfd": wds, "webdataset": peers.load("webdataset")}
    pipelines = {name: build(module, data.files) for name, module in modules.items()}
    for samples in zip(*pipelines.values(), strict=True):
        check_same(label, *samples)
    rates = _rates(context, data, pipelines, lambda pipeline: sum(1 for _ in pipeline))
    return Row(label, "/s", rates["tfd"], "webdataset", rates["webdataset"], min_ratio=min_ratio)


def _rates(
    context: Context, data: Archives, sources: Mapping[str, Any], count: Callable[[Any], int]
) -> dict[str, float]:
    """Samples a second over whole epochs. The comparison of the sides' values has warmed them up."""

    def epoch(name: str) -> float:
        with stopwatch() as watch:
            seen = count(sources[name])
        check_same(f"{name}: samples in an epoch", data.count, seen)
        return seen / watch.seconds

    sides = {name: partial(epoch, name) for name in sources}
    return alternate(sides, context.rounds(5), warm_up=False, budget=3)


def _image_checksums(loader: Iterable[Any]) -> list[tuple[int, int]]:
    return sorted(
        (label, zlib.crc32(image))
        for images, labels in loader
        for image, label in zip(np.asarray(images), labels.tolist(), strict=True)
    )
