"""Batches of like samples: their padding, and what reading them from a server costs."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import tfd
from benchmarks.harness import datasets
from benchmarks.harness.rows import Row
from benchmarks.harness.server import serving
from benchmarks.harness.suite import Context, Suite

suite = Suite(["numpy", "aiohttp"])

BUDGET, BATCH = 200, 32


def _durations(count: int) -> Any:
    return np.random.default_rng(0).lognormal(2, 0.7, count).clip(1, 30)


@suite.measure
def padding(context: Context) -> Iterator[Row]:
    """Log-normal durations of 1 to 30 s in the stream order, on 8 ranks."""
    seconds = _durations(context.scaled(200_000, 2000))

    def shares(size: int | tfd.Budget) -> tuple[float, float]:
        options: dict[str, Any] = {"shuffle": "stream", "world_size": 8}
        batches = [b for rank in range(8) for b in tfd.Sampler(len(seconds), size, rank=rank, **options)]
        real = sum(seconds[batch].sum() for batch in batches)
        padded = sum(len(batch) * seconds[batch].max() for batch in batches)
        return 100 * (1 - real / padded), 100 * (1 - real / (BUDGET * len(batches)))

    padded, unused = shares(tfd.Budget(seconds, BUDGET))
    yield Row(f"percent padding, batches of {BATCH}", "", shares(BATCH)[0])
    yield Row(f"percent padding, a budget of {BUDGET} s", "", padded, max_value=5)
    yield Row("percent of that budget without audio", "", unused, max_value=15)


@suite.measure
def bucket_reads(context: Context) -> Iterator[Row]:
    """One rank's epoch of 110 KB records from the server, against the plain stream order."""
    data = datasets.image(context, 40_000, 4 if context.smoke else 32)
    seconds = _durations(data.count)
    ids = np.argsort(np.argsort(seconds)) * (2 if context.smoke else 10) // data.count
    with serving(context.data) as server, context.scratch() as folder:
        urls = [server.url(path, "http") for path in data.paths]
        ds = tfd.Dataset(urls, data.tfd_spec(), index_file=folder / "index")

        def cost(ranks: int, size: int | tfd.Budget, **options: Any) -> dict[str, float]:
            options |= {"shuffle": "stream", "remainder": "spread", "rank": 0, "world_size": ranks}
            with tfd.Loader(ds, size, **options) as loader:
                for _ in loader:
                    pass
                return loader.stats()

        for ranks in (1, 8):
            plain = cost(ranks, BATCH)
            for name, ours in (
                ("`Budget`", cost(ranks, tfd.Budget(seconds, BUDGET))),
                ("`buckets`", cost(ranks, BATCH, buckets=ids)),
            ):
                for what, unit, most in (("bytes_read", "B", 1.3), ("requests", "", 2)):
                    label = f"{name}, world size {ranks}: {what.replace('_', ' ')}"
                    yield Row(label, unit, ours[what], "plain stream order", plain[what], max_factor=most)
        ds.close()
