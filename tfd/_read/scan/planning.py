"""Packs files, or ranges of them, into units of work."""

from __future__ import annotations

import itertools
import logging
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from tfd._formats.tfrecord import OVERHEAD
from tfd._storage.store import Location, stat_many

if TYPE_CHECKING:
    from tfd._read.tables import RecordTable

_T = TypeVar("_T")
_log = logging.getLogger("tfd")


class FileRange(NamedTuple):
    """Consecutive records of a file, measured in stored bytes or, where metadata lists them, counted."""

    path: Location
    weight: int  # Its bytes, or if it is counted, its records.
    first: int = 0  # The number of its first record.
    offset: int | None = None  # Where that record starts, if an index was used to split the file.
    counted: bool = False
    # The rest is what the metadata of a counted range says.
    listed: int = 0  # The records in the whole file.
    input: int = 0  # Which of the datasets it is in.
    split: str = ""
    before: int = 0  # The split's records in earlier files.

    @property
    def stop(self) -> int | None:
        """The number after its last record's, if that is known."""
        return self.first + self.weight if self.counted else None


def _weight(ranges: Iterable[FileRange]) -> int:
    return sum(part.weight for part in ranges)


@dataclass(frozen=True)
class Shard:
    """A scan's unit of work, for `read_shard`."""

    ranges: tuple[FileRange, ...]

    @property
    def paths(self) -> list[str]:
        """The files that it reads, in order."""
        return [part.path.text for part in self.ranges]

    @property
    def size(self) -> int | None:
        """Its stored bytes. None for `read_tfds`."""
        return None if any(part.counted for part in self.ranges) else _weight(self.ranges)

    @property
    def num_examples(self) -> int | None:
        """Its examples or episodes, as the metadata has it. None for `read_tfrecords`."""
        return _weight(self.ranges) if all(part.counted for part in self.ranges) else None

    def by_input(self) -> list[list[FileRange]]:
        """Group the ranges by the dataset that they are in."""
        return [list(parts) for _, parts in itertools.groupby(self.ranges, operator.attrgetter("input"))]


def _spread(items: list[_T], weights: list[int], count: int) -> list[list[_T]]:
    """Put each item in the one of `count` runs whose share of all weight holds its middle. None is empty."""
    total, start = sum(weights), 0
    runs: dict[int, list[_T]] = {}
    for item, weight in zip(items, weights, strict=True):
        runs.setdefault((start + weight // 2) * count // (total + 1), []).append(item)
        start += weight
    return list(runs.values())


def divide(items: list[_T], weights: list[int], count: int) -> list[list[_T]]:
    """Divide items among at most `count` tasks, and at least one."""
    if count >= len(items):
        return [[item] for item in items] or [[]]
    return _spread(items, [2 * weight for weight in weights], count)  # Doubled, to have exact middles.


def _split(table: RecordTable, number: int, file: FileRange, wanted: list[int]) -> list[FileRange]:
    """Cut the index's file `number` at the first record that starts at or after each wanted offset."""
    if table.index.shards["compression"][number]:
        return [file]
    firsts, offsets = table.first_records(number, wanted)
    starts = [0, *offsets]
    return [
        FileRange(file.path, stop - start, first, start)
        for start, stop, first in zip(starts, [*starts[1:], file.weight], [0, *firsts], strict=True)
    ]


def _split_large(
    table: RecordTable, files: list[FileRange], target: int, count: int | None
) -> list[FileRange]:
    """Cut files above `target` into equal parts, or with `count`, where the shards' shares end."""
    total, start = _weight(files), 0
    numbers = {path: number for number, path in enumerate(table.config.paths)}
    ranges = []
    for file in files:
        if file.weight <= target:
            ranges.append(file)
        elif count is None:
            parts = min(-(-file.weight // target), file.weight // OVERHEAD)
            wanted = [file.weight * cut // parts for cut in range(1, parts)]
            ranges += _split(table, numbers[file.path], file, wanted)
        else:
            cuts = range(start * count // total + 1, -(-(start + file.weight) * count // total))
            ranges += _split(table, numbers[file.path], file, [total * cut // count - start for cut in cuts])
        start += file.weight
    return ranges


def _pack(ranges: list[FileRange], target: int, count: int | None) -> Iterator[Shard]:
    """End each shard before the range that would take it above its share. The last takes what is left."""
    total, made, size = _weight(ranges), 0, 0
    current: list[FileRange] = []
    for part in ranges:
        share = target if count is None else total // count + (made < total % count)
        if current and size + part.weight > share and (count is None or made < count - 1):
            yield Shard(tuple(current))
            current, size, made = [], 0, made + 1
        current.append(part)
        size += part.weight
    yield Shard(tuple(current))


def plan_by_size(
    paths: list[Location], target: int, count: int | None, index: Callable[[], RecordTable] | None
) -> list[Shard]:
    """Make shards of about `target` bytes, or at most `count` of them. With `index`, split large files."""
    ranges = [FileRange(path, info.size) for path, info in zip(paths, stat_many(paths), strict=True)]
    if count is not None:
        target = max(1, -(-_weight(ranges) // count))
    if index is not None and any(file.weight > target for file in ranges):
        ranges = _split_large(index(), ranges, target, count)
    if count is not None and len(ranges) < count:
        hint = "" if index else "; split_files=True splits large ones"
        _log.warning("%d shards were asked for, but there are only %d files%s", count, len(ranges), hint)
    if count is not None and any(part.offset is not None for part in ranges):
        return [Shard(tuple(run)) for run in _spread(ranges, [part.weight for part in ranges], count)]
    return list(_pack(ranges, target, count))


def _cut(ranges: list[FileRange], cuts: Iterator[int]) -> list[Shard]:
    """Cut counted ranges into shards. `cuts` rise, and lie between 0 and the total."""
    shards: list[list[FileRange]] = [[]]
    cut, done = next(cuts, None), 0
    for part in ranges:
        while cut is not None and (head := cut - done) < part.weight:
            if head:
                shards[-1].append(part._replace(weight=head))
            shards.append([])
            part = part._replace(first=part.first + head, weight=part.weight - head)
            done, cut = cut, next(cuts, None)
        shards[-1].append(part)
        done += part.weight
    return [Shard(tuple(parts)) for parts in shards if parts]


def plan_by_count(inputs: list[list[FileRange]], size: int, count: int | None) -> list[Shard]:
    """Cut each input into shards of `size` records, or all of them into `count` even ones, none empty."""
    if count is None:
        return [shard for parts in inputs for shard in _cut(parts, iter(range(size, _weight(parts), size)))]
    ranges = list(itertools.chain.from_iterable(inputs))
    total = _weight(ranges)
    count = min(count, total)
    return _cut(ranges, (number * total // count for number in range(1, count)))
