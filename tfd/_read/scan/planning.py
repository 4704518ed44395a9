"""Packs files, or ranges of them, into units of work."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tfd._formats.tfrecord import OVERHEAD
from tfd._read.tables import RecordTable
from tfd._storage.store import Location, stat_many

_log = logging.getLogger("tfd")


@dataclass(frozen=True)
class FileRange:
    """`size` stored bytes of a file from `start`, where its record number `first` begins."""

    path: Location
    size: int
    start: int = 0
    first: int = 0
    whole: bool = True


@dataclass(frozen=True)
class Shard:
    """A unit of work of `read_tfrecords`."""

    ranges: tuple[FileRange, ...]

    @property
    def paths(self) -> list[str]:
        return [part.path.text for part in self.ranges]

    @property
    def size(self) -> int:
        """In stored bytes."""
        return sum(part.size for part in self.ranges)


def _split(table: RecordTable, number: int, file: FileRange, wanted: list[int]) -> list[FileRange]:
    """Cut the index's file `number` at the first record that starts at or after each wanted offset."""
    if table.index.shards["compression"][number]:
        return [file]
    firsts, offsets = table.first_records(number, wanted)
    starts = [0, *offsets]
    return [
        FileRange(file.path, stop - start, start, first, whole=False)
        for start, stop, first in zip(starts, [*starts[1:], file.size], [0, *firsts], strict=True)
    ]


def _split_large(
    table: RecordTable, files: list[FileRange], target: int, count: int | None
) -> list[FileRange]:
    """Files above `target` are cut into equal parts, or with `count`, where the shards' shares end."""
    total, start = sum(file.size for file in files), 0
    numbers = {path: number for number, path in enumerate(table.request.paths)}
    ranges = []
    for file in files:
        if file.size <= target:
            ranges.append(file)
        elif count is None:
            parts = min(-(-file.size // target), file.size // OVERHEAD)
            wanted = [file.size * cut // parts for cut in range(1, parts)]
            ranges += _split(table, numbers[file.path], file, wanted)
        else:
            cuts = range(start * count // total + 1, -(-(start + file.size) * count // total))
            ranges += _split(table, numbers[file.path], file, [total * cut // count - start for cut in cuts])
        start += file.size
    return ranges


def _spread(ranges: list[FileRange], count: int) -> list[Shard]:
    """Each range goes to the shard whose share of all bytes holds its middle."""
    total, start = sum(part.size for part in ranges), 0
    shards: dict[int, list[FileRange]] = {}
    for part in ranges:
        shards.setdefault((start + part.size // 2) * count // (total + 1), []).append(part)
        start += part.size
    return [Shard(tuple(parts)) for parts in shards.values()]


def _pack(ranges: list[FileRange], target: int, count: int | None) -> Iterator[Shard]:
    """A shard ends before the range that would take it above its share. The last takes what is left."""
    total, made, size = sum(part.size for part in ranges), 0, 0
    current: list[FileRange] = []
    for part in ranges:
        share = target if count is None else total // count + (made < total % count)
        if current and size + part.size > share and (count is None or made < count - 1):
            yield Shard(tuple(current))
            current, size, made = [], 0, made + 1
        current.append(part)
        size += part.size
    yield Shard(tuple(current))


def plan(
    paths: list[Location], target: int, count: int | None, index: Callable[[], RecordTable] | None
) -> list[Shard]:
    """Shards of about `target` bytes, or at most `count` of them. With `index`, large files are split."""
    ranges = [FileRange(path, info.size) for path, info in zip(paths, stat_many(paths), strict=True)]
    if count is not None:
        target = max(1, -(-sum(file.size for file in ranges) // count))
    if index is not None and any(file.size > target for file in ranges):
        ranges = _split_large(index(), ranges, target, count)
    if count is not None and len(ranges) < count:
        hint = "" if index else "; split_files=True splits large ones"
        _log.warning("%d shards were asked for, but there are only %d files%s", count, len(ranges), hint)
    if count is not None and not all(part.whole for part in ranges):
        return _spread(ranges, count)
    return list(_pack(ranges, target, count))
