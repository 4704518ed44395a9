"""Cuts the selected examples into units of work, from the metadata alone."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfd import _core
from tfd._storage.store import Location
from tfd._tfds.splits import Slice


class ExampleRange(NamedTuple):
    """Examples `start` to `stop` of a file that is said to hold `listed`."""

    path: Location
    start: int
    stop: int
    listed: int
    input: int  # Which of the directories it is in.
    split: str
    before: int  # The split's examples in earlier files.


@dataclass(frozen=True)
class TFDSShard:
    """A unit of work of `read_tfds`."""

    ranges: tuple[ExampleRange, ...]

    @property
    def paths(self) -> list[str]:
        return [part.path.text for part in self.ranges]

    @property
    def num_examples(self) -> int:
        return _count(self.ranges)

    def by_input(self) -> list[list[ExampleRange]]:
        return [list(parts) for _, parts in itertools.groupby(self.ranges, operator.attrgetter("input"))]


def _count(ranges: Sequence[ExampleRange]) -> int:
    return sum(part.stop - part.start for part in ranges)


def file_ranges(slices: list[Slice], input: int) -> Iterator[ExampleRange]:
    """A whole split includes the files listed as empty, so that this too is checked."""
    for split, start, stop in slices:
        before, whole = 0, stop - start == split.examples
        for path, listed in zip(split.paths, split.lengths, strict=True):
            first, last = max(0, start - before), min(listed, stop - before)
            if first < last or whole:
                yield ExampleRange(path, first, last, listed, input, split.name, before)
            before += listed


def shuffled(inputs: list[list[ExampleRange]], seed: int) -> list[list[ExampleRange]]:
    """The inputs in a new order, and the files within each."""

    def order(size: int, salt: int) -> list[int]:
        key = _core.hash_key(f"{seed} {salt}".encode())
        return _core.permute(np.arange(size, dtype=np.int64), size, key).tolist() if size else []

    return [[inputs[i][j] for j in order(len(inputs[i]), i)] for i in order(len(inputs), -1)]


def _cut(ranges: list[ExampleRange], cuts: Iterator[int]) -> list[TFDSShard]:
    """`cuts` rise, and lie between 0 and the total."""
    shards: list[list[ExampleRange]] = [[]]
    cut, done = next(cuts, None), 0
    for part in ranges:
        while cut is not None and cut < done + part.stop - part.start:
            middle = part.start + cut - done
            if middle > part.start:
                shards[-1].append(part._replace(stop=middle))
            shards.append([])
            part, done, cut = part._replace(start=middle), cut, next(cuts, None)
        shards[-1].append(part)
        done += part.stop - part.start
    return [TFDSShard(tuple(parts)) for parts in shards if parts]


def plan(inputs: list[list[ExampleRange]], size: int, count: int | None) -> list[TFDSShard]:
    """Each input in shards of `size` examples; or all of them in `count` even ones, none of them empty."""
    if count is None:
        return [shard for ranges in inputs for shard in _cut(ranges, iter(range(size, _count(ranges), size)))]
    ranges = list(itertools.chain.from_iterable(inputs))
    total = _count(ranges)
    count = min(count, total)
    return _cut(ranges, (number * total // count for number in range(1, count)))
