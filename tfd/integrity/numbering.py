"""Finds the shards that are missing from a set with names such as `train-00002-of-00008`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from tfd.integrity.report import Problem
from tfd.storage.outputs import beside, is_file

_NUMBERED = re.compile(r"(|.*\D)(\d{1,9})([-_]of[-_](\d{1,9})(?:\.[A-Za-z]+\d?)*)", re.DOTALL | re.ASCII)

_Shards = list[tuple[str, str]]  # Each one's number as it is written, and its path.


def missing_shards(paths: list[str]) -> Iterator[Problem]:
    """One problem for each run of numbers. Files that exist, and were only not asked for, are none."""
    sets: dict[tuple[str, str, int], _Shards] = {}
    for path in paths:
        if found := _NUMBERED.fullmatch(path.rpartition("/")[2]):
            sets.setdefault((found[1], found[3], int(found[4])), []).append((found[2], path))
    for (start, end, total), shards in sets.items():
        for one_set in _by_folder(shards):
            width = min(len(number) for number, _ in one_set)
            for first, count in _gaps({int(number) for number, _ in one_set}, total):
                path = beside(one_set[0][1], f"{start}{first:0{width}}{end}")
                if not is_file(path):
                    more = f", the first of {count} in a row" if count > 1 else ""
                    yield Problem(str(path), None, None, f"the shard is missing{more}. Copy the set again")


def _by_folder(shards: _Shards) -> list[_Shards]:
    """A set may be spread over folders. Where a number occurs twice, each folder has a set of its own."""
    if len(dict(shards)) == len(shards):
        return [shards]
    folders: dict[str, _Shards] = {}
    for shard in shards:
        folders.setdefault(shard[1].rpartition("/")[0], []).append(shard)
    return list(folders.values())


def _gaps(numbers: set[int], total: int) -> Iterator[tuple[int, int]]:
    """Each gap's first number and length. Numbers start at 0, or at 1 if the last one is `total`."""
    if max(numbers) <= total:
        bounds = (0, total + 1) if total in numbers else (-1, total)
        for before, after in itertools.pairwise(sorted({*numbers, *bounds})):
            if after - before > 1:
                yield before + 1, after - before - 1
