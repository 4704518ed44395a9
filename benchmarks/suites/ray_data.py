"""`to_ray()` against Ray Data's own TFRecord reader."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import tfd
from benchmarks.harness import datasets, loopback, page_cache, peers
from benchmarks.harness.datasets import Shards
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, Unavailable, check_same
from benchmarks.harness.timing import alternate, stopwatch

suite = Suite(["numpy", "pyarrow", "ray"])

PEER = "`ray.data.read_tfrecords`"


@suite.measure
def to_ray(context: Context) -> Iterator[Row]:
    """Small records into a materialized Ray dataset."""
    if context.smoke:
        raise Unavailable("Ray is too slow to start for --smoke")
    with context.scratch() as folder:
        result = folder / "rates.json"
        loopback.run_python("-m", __name__, str(context.data), str(context.scale), str(result), timeout=1800)
        rates = json.loads(result.read_text())
    yield Row("`to_ray()`, 200,000 small records", "/s", rates["tfd"], PEER, rates[PEER], min_ratio=10)


def _rates(context: Context) -> dict[str, float]:
    ray_data = peers.load("ray.data")
    data, tiny = datasets.small(context, 200_000), datasets.small(context, 64)
    page_cache.warm(data.paths)
    latest = {}

    def read(name: str, shards: Shards) -> float:
        blocks = shards.shard_count
        with stopwatch() as watch:
            if name == PEER:
                dataset = ray_data.read_tfrecords(shards.files, override_num_blocks=blocks)
            else:
                scan = tfd.read_tfrecords(shards.files, features=shards.tfd_spec(), file_path_column=None)
                dataset = scan.to_ray(override_num_blocks=blocks)
            latest[name] = dataset.materialize()
        return shards.count / watch.seconds

    with loopback.local_ray():
        for name in ("tfd", PEER):
            read(name, tiny)
        sides = {name: partial(read, name, data) for name in ("tfd", PEER)}
        rates = alternate(sides, context.rounds(5), warm_up=False, budget=3)
        for feature in data.features:
            ours, theirs = (_values(latest[name], feature) for name in sides)
            check_same("records", data.count, len(ours))
            check_same(feature, ours, theirs)
    return rates


def _values(dataset: Any, feature: str) -> list[Any]:
    """Block by block, because the peer's blocks differ in the order of their columns."""
    blocks = peers.load("ray").get(dataset.to_arrow_refs())
    return [value for block in blocks for value in block[feature].to_pylist()]


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(_rates(Context(Path(sys.argv[1]), float(sys.argv[2])))))
