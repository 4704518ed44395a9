"""Tar shards of real JPEGs: seeded crops of the two photographs that scikit-learn ships."""

import importlib.metadata
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import archives, peers
from benchmarks.harness.archives import Archives, Sample
from benchmarks.harness.cache import cached
from benchmarks.harness.datasets import encode_example, write_tfrecord
from benchmarks.harness.suite import Context

SIDE, QUALITY = 256, 90
WIDTH, HEIGHT = 500, 375


def jpegs(context: Context, count: int = 3_072, shards: int = 12) -> Archives:
    """Plain tars. A sample is a 256×256 JPEG in `jpg` and a class number in `cls`."""
    return archives.dataset(context, "jpegs", context.scaled(count), shards, ".tar", samples)


def snapshots(context: Context, shards: int) -> Archives:
    """Plain tars of 500×375 JPEGs of about 100 KB, as in ImageNet, in `jpg`, and class numbers in `cls`."""
    return archives.dataset(context, "snapshots", context.scaled(2_048), shards, ".tar", snapshot_samples)


def thumbnails(context: Context) -> Path:
    """A TFRecord file with a 32×32 PNG in the `png` of each record."""
    count = context.scaled(2_048, at_least=256)

    def pngs() -> Iterator[bytes]:
        photographs, rng = _originals(), np.random.default_rng(8)
        for position in range(count):
            left, top, file = rng.integers(480), rng.integers(260), io.BytesIO()
            crop = photographs[position % 2].resize((32, 32), box=(left, top, left + 160, top + 160))
            crop.save(file, "PNG", icc_profile=None)
            yield encode_example({"png": [file.getvalue()]})

    return cached(context.data / f"thumbnails-{count}/a.tfrecord", lambda path: write_tfrecord(path, pngs()))


def _originals() -> list[Any]:
    pillow, package = peers.load("PIL.Image"), importlib.metadata.distribution("scikit-learn")
    paths = [package.locate_file(f"sklearn/datasets/images/{name}.jpg") for name in ("china", "flower")]
    return [pillow.open(path).convert("RGB") for path in paths]


def snapshot_samples(positions: range) -> Iterator[Sample]:
    """A sample depends only on its position, so sets with other numbers of shards hold the same files."""
    photographs = _originals()
    for position in positions:
        photograph, rng = photographs[position % len(photographs)], np.random.default_rng([7, position])
        width, height = np.multiply((WIDTH, HEIGHT), rng.uniform(1, photograph.height / HEIGHT))
        left, top = rng.uniform(0, np.subtract(photograph.size, (width, height)))
        file = io.BytesIO()
        crop = photograph.resize((WIDTH, HEIGHT), box=(left, top, left + width, top + height))
        crop.save(file, "JPEG", quality=95, subsampling="4:4:4")
        yield {"jpg": file.getvalue(), "cls": b"%d" % position}


def samples(positions: range) -> Iterator[Sample]:
    photographs = _originals()
    rng = np.random.default_rng([6, positions.start])
    for position in positions:
        photograph = photographs[position % len(photographs)]
        side = rng.integers(SIDE, min(photograph.size))
        left, top = (rng.integers(length - side + 1) for length in photograph.size)
        file = io.BytesIO()
        crop = photograph.resize((SIDE, SIDE), box=(left, top, left + side, top + side))
        crop.save(file, "JPEG", quality=QUALITY)
        yield {"jpg": file.getvalue(), "cls": b"%d" % position}
