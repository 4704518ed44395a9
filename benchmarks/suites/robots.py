"""The mix of three RLDS datasets in examples/robots.py: against tf.data, and from object storage."""

import os
import runpy
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import tfd
from benchmarks import ROOT
from benchmarks.harness import prepared, robot_mix
from benchmarks.harness.rows import Row
from benchmarks.harness.server import serving
from benchmarks.harness.suite import Context, Suite, check_same
from benchmarks.harness.timing import alternate, stopwatch

suite = Suite(["numpy", "pillow", "simplejpeg", "tensorflow", "tensorflow-cpu", "tensorflow-datasets"])

_BATCH_SIZE, _SHUFFLE_BUFFER, _TURN_BATCHES = 64, 2_000, 6
_COLUMNS = ["action", "observation/state", "language_instruction"]


def _example() -> dict[str, Any]:
    return runpy.run_path(str(ROOT / "examples/robots.py"))


@suite.measure
def robots_cpu(context: Context) -> Iterator[Row]:
    """Samples for each CPU second."""
    root, size = prepared.robots(context), context.scaled(_BATCH_SIZE, 4)
    theirs = partial(robot_mix.batches, root, size, context.scaled(_SHUFFLE_BUFFER))
    streams = {
        "tfd": iter(tfd.Loader(_example()["robot_mix"](root), size, epochs=None, threads=0)),
        "tf.data": theirs(antialias=True),
    }
    if not context.smoke:
        streams["tf.data, without antialiasing"] = theirs(antialias=False)
    ours, other = next(streams["tfd"]), next(streams["tf.data"])
    ours |= ours["image"] | {"goal": ours["goal"]["primary"]}
    check_same(
        "the shapes",
        {name: ours[name].shape for name in other},
        {name: tuple(other[name].shape) for name in other},
    )

    def turn(stream: Iterator[Any]) -> float:
        start = time.process_time()
        count = sum(len(next(stream)["action"]) for _ in range(context.scaled(_TURN_BATCHES, 1)))
        _wait_until_idle()  # tf.data makes a batch ahead, which must not be charged to the next side.
        return count / (time.process_time() - start)

    rates = alternate({name: partial(turn, stream) for name, stream in streams.items()}, context.rounds(5))
    for peer in list(streams)[1:]:
        label = "a mix of three robots, samples for each CPU second"
        yield Row(label, "", rates["tfd"], peer, rates[peer], min_ratio=4)


@suite.measure
def robots_bucket(context: Context) -> Iterator[Row]:
    """An epoch from S3 on a new machine, with the wait for its first batch."""
    root, example = prepared.robots(context), _example()
    for name in robot_mix.ROBOTS:
        tfd.prebuild(root / name / "1.0.0", columns=_COLUMNS)
    with (
        serving(context.data) as server,
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TFD_CACHE_DIR=cache),
    ):
        options = {"build": "never", "storage_options": server.storage_options("s3")}
        ds = example["robot_mix"](server.url(root, "s3"), **options)
        before = server.traffic()
        with stopwatch() as watch, tfd.Loader(ds, _BATCH_SIZE, shuffle="stream") as loader:
            count = sum(len(batch["robot"]) for batch in loader)
        fetched = (server.traffic() - before).bytes
    yield Row("the mix from `s3://`", "/s", count / watch.seconds, "the target", 1_000, min_ratio=1)

    for peer, used in _used(example, root).items():
        yield Row("fetched for the mix, `s3://`", "B", fetched, peer, used, max_factor=1.3)


def _wait_until_idle() -> None:
    before = -1.0
    while time.process_time() - before > 0.002:
        before = time.process_time()
        time.sleep(0.05)


def _used(example: dict[str, Any], root: Path) -> dict[str, int]:
    """The size of an epoch's frames: once for each sample that has them, and once in all."""
    robots = [example["steps_of"](name, root) for name in robot_mix.ROBOTS]
    mixed = tfd.mix(robots, [robot[0] for robot in robot_mix.ROBOTS.values()])
    files: Counter[bytes] = Counter()
    for step in mixed:
        files.update({step["goal"]["primary"], *np.concatenate(list(step["image"].values()))})
    each = sum(len(file) * count for file, count in files.items())
    return {"the samples' frames": each, "the distinct frames": sum(map(len, files))}
