"""Mixes several streams into one."""

from __future__ import annotations

import bisect
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

from tfd._order.shuffles import derive
from tfd.errors import InputError
from tfd.wds._base import EpochIterable, iterate
from tfd.wds._epochs import EpochPass, current_worker, rank_and_world_size

_END = object()


class _Mix(EpochIterable):
    def __init__(self, datasets: Iterable[Iterable[Any]], longest: bool = False) -> None:
        super().__init__()
        self.datasets, self.longest = list(datasets), longest

    def _start(self, epoch_pass: EpochPass) -> list[Iterator[Any]]:
        return [iterate(dataset, epoch_pass) for dataset in self.datasets]


class RoundRobin(_Mix):
    """Takes one item from each of `datasets` in turn, until one ends or, with `longest`, all have."""

    def _iterate(self, epoch_pass: EpochPass) -> Iterator[Any]:
        sources = self._start(epoch_pass)
        while sources:
            for source in tuple(sources):
                if (item := next(source, _END)) is not _END:
                    yield item
                elif self.longest:
                    sources = [other for other in sources if other is not source]
                else:
                    return


class RandomMix(_Mix):
    """Takes each item from one of `datasets`, chosen at random.

    Args:
        probs: A weight for each dataset. They are equal by default.
        longest: Go on until all datasets have ended, not only one.
        seed: Makes the choices depend only on it, the epoch, the rank and the worker. By default they come
            from the `random` module.

    Raises:
        InputError: A weight is missing, negative or not finite, or all are 0.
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
        if not valid or len(self.probs) != len(self.datasets) or isinstance(probs, Mapping | Set):
            raise InputError(
                f"RandomMix needs a list with a weight of 0 or more for each of its {len(self.datasets)} "
                f"datasets, and one above 0, but has {probs!r}."
            )

    def _iterate(self, epoch_pass: EpochPass) -> Iterator[Any]:
        uniform = random.random
        if self.seed is not None:
            key = derive("mix", self.seed, *epoch_pass, rank_and_world_size()[0], current_worker().number)
            uniform = random.Random(key).random
        live = [pair for pair in zip(self._start(epoch_pass), self.probs, strict=True) if pair[1] > 0]
        while live:
            *edges, total = itertools.accumulate(weight for _, weight in live)
            while (item := next(live[at := bisect.bisect(edges, uniform() * total)][0], _END)) is not _END:
                yield item
            if not self.longest:
                return
            del live[at]


def round_robin_shortest(*sources: Iterable[Any]) -> Iterator[Any]:
    """Take one item from each source in turn, until one ends."""
    return iter(RoundRobin(map(iter, sources)))


def round_robin_longest(*sources: Iterable[Any]) -> Iterator[Any]:
    """Take one item from each source in turn, until all have ended."""
    return iter(RoundRobin(map(iter, sources), longest=True))


def random_samples(
    sources: Iterable[Iterable[Any]], probs: Iterable[float] | None = None, longest: bool = False
) -> Iterator[Any]:
    """Iterate over a `RandomMix` of the sources."""
    return iter(RandomMix(map(iter, sources), probs, longest))
