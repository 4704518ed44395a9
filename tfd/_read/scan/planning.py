"""Packs files, or ranges of them, into units of work."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tfd._formats.tfrecord import OVERHEAD
from tfd._read.table import Source
from tfd._storage.files import sizes_and_stamps

_log = logging.getLogger("tfd")


@dataclass(frozen=True)
class FileRange:
    """`size` stored bytes of a file from `start`, where its record number `first` begins."""

    path: str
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
        return [part.path for part in self.ranges]

    @property
    def size(self) -> int:
        """In stored bytes."""
        return sum(part.size for part in self.ranges)


def _split(source: Source, number: int, file: FileRange, wanted: list[int]) -> list[FileRange]:
    """Cut the index's file `number` at the first record that starts at or after each wanted offset."""
    if source.index.shards["compression"][number]:
        return [file]
    offsets = source.index.piece("rows", number)["offset"]
    firsts = np.unique(np.searchsorted(offsets, np.array(wanted, np.uint64)))
    firsts = firsts[(firsts > 0) & (firsts < len(offsets))]
    starts = [0, *offsets[firsts].tolist()]
    return [
        FileRange(file.path, stop - start, start, first, whole=False)
        for start, stop, first in zip(starts, [*starts[1:], file.size], [0, *firsts.tolist()], strict=True)
    ]


def _split_large(source: Source, files: list[FileRange], target: int, count: int | None) -> list[FileRange]:
    """Files above `target` are cut into equal parts, or with `count`, where the shards' shares end."""
    total, start = sum(file.size for file in files), 0
    numbers = {path: number for number, path in enumerate(source.request.paths)}
    ranges = []
    for file in files:
        if file.size <= target:
            ranges.append(file)
        elif count is None:
            parts = min(-(-file.size // target), file.size // OVERHEAD)
            wanted = [file.size * cut // parts for cut in range(1, parts)]
            ranges += _split(source, numbers[file.path], file, wanted)
        else:
            cuts = range(start * count // total + 1, -(-(start + file.size) * count // total))
            ranges += _split(source, numbers[file.path], file, [total * cut // count - start for cut in cuts])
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


def plan(paths: list[str], target: int, count: int | None, index: Callable[[], Source] | None) -> list[Shard]:
    """Shards of about `target` bytes, or at most `count` of them. With `index`, large files are split."""
    ranges = [FileRange(path, size) for path, (size, _) in zip(paths, sizes_and_stamps(paths), strict=True)]
    if count is not None:
        target = max(1, -(-sum(file.size for file in ranges) // count))
    if index is not None and any(file.size > target for file in ranges):
        source, files = index(), ranges
        ranges = source.attempt(lambda: _split_large(source, files, target, count))
    if count is not None and len(ranges) < count:
        hint = "" if index else "; split_files=True splits large ones"
        _log.warning("%d shards were asked for, but there are only %d files%s", count, len(ranges), hint)
    if count is not None and not all(part.whole for part in ranges):
        return _spread(ranges, count)
    return list(_pack(ranges, target, count))
