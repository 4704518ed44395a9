"""Saving a filtered view, against copying its files."""

import os
import subprocess
from collections.abc import Iterator

import numpy as np

import tfd
from benchmarks.harness import datasets, page_cache
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, check_same
from benchmarks.harness.timing import alternate, stopwatch

suite = Suite(["numpy"])


def _against_cp(context: Context, name: str, data: datasets.Shards, target: float) -> Row:
    """Nine records in ten are kept. The time includes indexing, and each side counts the bytes it writes."""
    ds = tfd.Dataset(data.files, index_file=str(data.tfd_index()))
    view = ds.select(np.random.default_rng(0).random(len(ds)) < 0.9)
    page_cache.warm(data.paths)

    def write() -> float:
        with context.scratch() as folder:
            with stopwatch() as watch:
                paths = view.write(folder / "train")
            with tfd.Dataset(paths, build="never") as saved:
                check_same("saved", (len(view), view.raw(-1)), (len(saved), saved.raw(-1)))
            return sum(map(os.path.getsize, paths)) / watch.seconds

    def copy() -> float:
        with context.scratch() as folder, stopwatch() as watch:
            subprocess.run(["cp", *data.files, folder], check=True)
        return sum(map(os.path.getsize, data.files)) / watch.seconds

    rates = alternate({"write": write, "cp": copy}, context.rounds(5))
    label = f"`write` of a filtered view, {name}"
    return Row(label, "B/s", rates["write"], "`cp`", rates["cp"], min_ratio=target)


@suite.measure
def write(context: Context) -> Iterator[Row]:
    """A view whose records are copied."""
    yield _against_cp(context, "image", datasets.image(context, 4000), 0.6)
    yield _against_cp(context, "small", datasets.small(context), 0.25)
