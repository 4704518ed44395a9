"""Several streams as one."""

from __future__ import annotations

import bisect
import itertools
import math
import random
from collections.abc import Iterable, Iterator
from typing import Any

from tfd._order.shuffles import derive
from tfd.errors import InputError
from tfd.wds._base import Source, iterate
from tfd.wds._epochs import Turn
from tfd.wds._workers import current_place, current_worker

_END = object()


class _Mix(Source):
    def __init__(self, datasets: Iterable[Iterable[Any]], longest: bool = False) -> None:
        super().__init__()
        self.datasets, self.longest = list(datasets), longest

    def _start(self, turn: Turn) -> list[Iterator[Any]]:
        return [iterate(dataset, turn) for dataset in self.datasets]


class RoundRobin(_Mix):
    """One item from each dataset in turn, until one is spent or, with `longest`, all are."""

    def _iterate(self, turn: Turn) -> Iterator[Any]:
        sources = self._start(turn)
        while sources:
            for source in tuple(sources):
                if (item := next(source, _END)) is not _END:
                    yield item
                elif self.longest:
                    sources = [other for other in sources if other is not source]
                else:
                    return


class RandomMix(_Mix):
    """Each item from a dataset drawn by weight, until one is spent or, with `longest`, all are.

    Draws come from the `random` module or, given a `seed`, follow from it, the epoch, rank and worker.
    """

    def __init__(
        self,
        datasets: Iterable[Iterable[Any]],
        probs: Iterable[float] | None = None,
        longest: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(datasets, longest)
        self.seed = seed
        self.probs = [1.0] * len(self.datasets) if probs is None else [float(weight) for weight in probs]
        valid = all(0 <= weight < math.inf for weight in self.probs) and any(self.probs)
        if not valid or len(self.probs) != len(self.datasets):
            raise InputError(
                f"RandomMix needs a weight of 0 or more for each of its {len(self.datasets)} datasets, and "
                f"one above 0, but has {self.probs}."
            )

    def _iterate(self, turn: Turn) -> Iterator[Any]:
        draw = random.random
        if self.seed is not None:
            key = derive("mix", self.seed, *turn, current_place()[0], current_worker().number)
            draw = random.Random(key).random
        live = [pair for pair in zip(self._start(turn), self.probs, strict=True) if pair[1]]
        while live:
            *edges, total = itertools.accumulate(weight for _, weight in live)
            while (item := next(live[at := bisect.bisect(edges, draw() * total)][0], _END)) is not _END:
                yield item
            if not self.longest:
                return
            del live[at]
