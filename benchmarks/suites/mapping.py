"""What `map` and `random_map` cost, beside the function that they call."""

import time
from collections.abc import Iterator
from functools import partial

import tfd
from benchmarks.harness import datasets, page_cache
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, as_lists, check_same
from benchmarks.harness.timing import alternate

suite = Suite(["numpy"])

BATCH_SIZE = 256


@suite.measure
def identity_maps(context: Context) -> Iterator[Row]:
    """CPU time of a shuffled batch of small records, through functions that return their sample."""
    data = datasets.small(context)
    page_cache.warm(data.paths)
    ds = data.tfd_dataset()
    views = {"no map": ds, "map": ds.map(lambda s: s), "random_map": ds.random_map(lambda s, rng: s)}
    sides = {name: iter(tfd.Loader(view, BATCH_SIZE, epochs=None, threads=0)) for name, view in views.items()}
    check_same("the first batch", *(as_lists(next(batches)) for batches in sides.values()))

    def turn(batches: Iterator[object], count: int = 200) -> float:
        start = time.process_time()
        for _ in range(count):
            next(batches)
        return (time.process_time() - start) / count

    times = alternate({name: partial(turn, batches) for name, batches in sides.items()}, context.rounds(7))
    for name, target in (("map", 5), ("random_map", 12)):
        label = f"identity `{name}`, CPU time of {BATCH_SIZE} small"
        yield Row(label, "s", times[name], "no map", times["no map"], max_factor=target)
