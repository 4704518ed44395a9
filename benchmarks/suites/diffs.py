"""Comparing two versions of a dataset, against reading one."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import tfd
from benchmarks.harness import datasets, page_cache
from benchmarks.harness.cache import cached
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, check_same
from benchmarks.harness.timing import alternate, stopwatch

suite = Suite(["numpy"])


@suite.measure
def by_key(context: Context) -> Iterator[Row]:
    """Two indexed sets of 10 M small records, of which every hundredth has another `data`."""
    old = datasets.small(context, 10_000_000, 32)
    new = replace(old, folder=old.folder.with_name(f"changed-{old.folder.name}"))

    def write(folder: Path) -> None:
        folder.mkdir()
        for shard, path in enumerate(old.paths):
            pairs = zip(old.positions(shard), tfd.read_records(path), strict=True)
            records = (r if at % 100 else r[:-1] + bytes([r[-1] ^ 1]) for at, r in pairs)
            datasets.write_tfrecord(folder / path.name, records)

    cached(new.folder / "shards", write)
    indexes = {data.folder: data.tfd_index() for data in (old, new)}
    page_cache.warm(old.paths + new.paths)

    def diff() -> float:
        with stopwatch() as watch:
            a, b = (tfd.Dataset(data.files, index_file=indexes[data.folder]) for data in (old, new))
            found = tfd.diff(a, b)
        changed = -(-old.count // 100)
        check_same("the diff", ({"data": changed}, old.count - changed), (found.features, found.same))
        return watch.seconds

    def scan() -> float:
        with stopwatch() as watch:
            batches = tfd.read_tfrecords(old.files, features=old.tfd_spec(), batch_size=4096)
            count = sum(len(batch["label"]) for batch in batches)
        check_same("records", old.count, count)
        return watch.seconds

    times = alternate({"diff": diff, "scan": scan}, context.rounds(3))
    label = "`tfd.diff` by key, 10 M small records, 1% changed"
    yield Row(label, "s", times["diff"], "one scan", times["scan"], max_factor=1)
