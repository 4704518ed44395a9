"""Tar shards of real JPEGs: seeded crops of the two photographs that scikit-learn ships."""

import importlib.metadata
import io
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import archives, peers
from benchmarks.harness.archives import Archives, Sample
from benchmarks.harness.suite import Context

SIDE, QUALITY = 256, 90


def jpegs(context: Context, count: int = 3_072, shards: int = 12) -> Archives:
    """Plain tars. A sample is a 256×256 JPEG in `jpg` and a class number in `cls`."""
    return archives.dataset(context, "jpegs", context.scaled(count), shards, ".tar", samples)


def samples(positions: range) -> Iterator[Sample]:
    pillow, package = peers.load("PIL.Image"), importlib.metadata.distribution("scikit-learn")
    paths = [package.locate_file(f"sklearn/datasets/images/{name}.jpg") for name in ("china", "flower")]
    photographs = [pillow.open(path).convert("RGB") for path in paths]
    rng = np.random.default_rng([6, positions.start])
    for position in positions:
        photograph = photographs[position % len(photographs)]
        side = rng.integers(SIDE, min(photograph.size))
        left, top = (rng.integers(length - side + 1) for length in photograph.size)
        file = io.BytesIO()
        crop = photograph.resize((SIDE, SIDE), box=(left, top, left + side, top + side))
        crop.save(file, "JPEG", quality=QUALITY)
        yield {"jpg": file.getvalue(), "cls": b"%d" % position}
