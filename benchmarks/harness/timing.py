"""Timing: sides take turns, and each side's figure is the median of its rounds."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness.suite import check_same

LOOKUP_ROUNDS, PERCENTILE_ROUNDS = 25, 6


def alternate(
    sides: Mapping[str, Callable[[], float]], rounds: int = 7, warm_up: bool = True, budget: float = 5.0
) -> dict[str, float]:
    """The median of what each side returns. The order of the sides reverses every round.

    A side that has run for `budget` seconds sits out the remaining rounds.
    """
    if warm_up:
        for side in sides.values():
            side()
    samples: dict[str, list[float]] = {name: [] for name in sides}
    spent = dict.fromkeys(sides, 0.0)
    order = list(sides)
    for _ in range(rounds):
        for name in order:
            if spent[name] < budget:
                start = time.perf_counter()
                samples[name].append(sides[name]())
                spent[name] += time.perf_counter() - start
        order.reverse()
    return {name: statistics.median(values) for name, values in samples.items()}


@dataclass
class Watch:
    seconds: float = 0.0


@contextmanager
def stopwatch() -> Iterator[Watch]:
    """Time a block with the cycle collector off, as `timeit` does."""
    watch = Watch()
    collecting = gc.isenabled()
    gc.disable()
    start = time.perf_counter()
    try:
        yield watch
    finally:
        watch.seconds = time.perf_counter() - start
        if collecting:
            gc.enable()


def steady_rate(take: Callable[[], int], settling: float, seconds: float) -> float:
    """Items a second from calls of `take`, which returns their count, after `settling` untimed seconds.

    In those this side's queues empty, and the queues of the side before fill.
    """

    def drain(duration: float) -> float:
        count = 0
        with stopwatch() as watch:
            end = time.perf_counter() + duration
            while not count or time.perf_counter() < end:
                count += take()
        return count / watch.seconds

    drain(settling)
    return drain(seconds)


@dataclass(frozen=True)
class Lookup:
    """One side's way to read one record. `call` is timed bare: a wrapper would cost 5% of a fast lookup."""

    call: Callable[..., Any]
    argument: Callable[[int], Any] = int  # position -> first argument, made before the clock starts
    feature: Any = None  # second argument
    unwrap: Callable[[Any], Any] | None = None  # result -> the value to compare, never timed

    def value(self, position: int) -> Any:
        rest = () if self.feature is None else (self.feature,)
        result = self.call(self.argument(position), *rest)
        return self.unwrap(result) if self.unwrap else result

    def mean(self, positions: Sequence[int]) -> float:
        """Seconds for one call, from one clock reading around all of them."""
        call, feature, arguments = self.call, self.feature, [self.argument(p) for p in positions]
        with stopwatch() as watch:
            if feature is None:
                for argument in arguments:
                    call(argument)
            else:
                for argument in arguments:
                    call(argument, feature)
        return watch.seconds / len(arguments)

    def each(self, positions: Sequence[int]) -> list[float]:
        """Seconds for every call. Each figure includes one reading of the clock."""
        call, feature, arguments = self.call, self.feature, [self.argument(p) for p in positions]
        clock, nanoseconds = time.perf_counter_ns, []
        with stopwatch():
            for argument in arguments:
                start = clock()
                call(argument) if feature is None else call(argument, feature)
                nanoseconds.append(clock() - start)
        return [value / 1e9 for value in nanoseconds]


@dataclass(frozen=True)
class Latency:
    mean: float
    p50: float
    p99: float


def check_lookups(sides: Mapping[str, Lookup], positions: Sequence[int]) -> None:
    """Every side must find each of these records, and return the same value."""
    what = " / ".join(sides)
    for position in positions:
        values = [side.value(position) for side in sides.values()]
        check_same(f"{what}: record {position} is found", True, values[0] is not None)
        check_same(f"{what}: record {position}", *values)


def compare_lookups(
    sides: Mapping[str, Lookup], records: int, calls: int, check: bool = True
) -> dict[str, Latency]:
    """Warm latency of random reads, in many short rounds, so that a drift in speed reaches all sides alike.

    A side's turn is `calls` untimed lookups, which win back the CPU's caches from the side before, and then
    `calls` timed ones. Both draw new positions, so no record is in those caches because it was just read.
    """
    rng = np.random.default_rng(0)
    first = rng.permutation(records)[:50_000].tolist()
    if check:
        check_lookups(sides, first)
    else:
        for side in sides.values():
            side.mean(first)

    def warm_up_and_draw(side: Lookup) -> list[int]:
        side.mean(rng.integers(records, size=calls).tolist())
        timed: list[int] = rng.integers(records, size=calls).tolist()
        return timed

    def turn(side: Lookup) -> float:
        return side.mean(warm_up_and_draw(side))

    turns = {name: partial(turn, side) for name, side in sides.items()}
    means = alternate(turns, LOOKUP_ROUNDS, warm_up=False, budget=math.inf)
    singles: dict[str, list[float]] = {name: [] for name in sides}
    for name in (*sides, *reversed(list(sides))) * (PERCENTILE_ROUNDS // 2):
        singles[name] += sides[name].each(warm_up_and_draw(sides[name]))
    return {name: Latency(means[name], *np.percentile(singles[name], [50, 99]).tolist()) for name in sides}
