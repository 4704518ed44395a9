"""Checks sets of shards with names such as `train-00002-of-00008`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator

from tfd._storage.store import Location

_NUMBERED = re.compile(r"(|.*\D)(\d{1,9})([-_]of[-_](\d{1,9})(?:\.[A-Za-z]+\d?)*)", re.DOTALL | re.ASCII)

_Shards = list[tuple[str, Location]]  # Each one's number as it is written, and its path.
_Sets = dict[tuple[str, str, int], _Shards]


def sets_of(paths: list[Location]) -> _Sets:
    """Group the shards by the text before their number, the text after it, and their total."""
    sets: _Sets = {}
    before = after = "\0"  # The text around the latest number. Most paths share it, which spares a match.
    shards: _Shards = []
    for path in paths:
        if "of" not in path.text:
            continue
        number = path.text[len(before) : -len(after)]
        if number.isdecimal() and len(number) < 10 and path.text == before + number + after:
            shards.append((number, path))
        elif found := _NUMBERED.fullmatch(path.name):
            before, after = path.folder + found[1], found[3]
            shards = sets.setdefault((found[1], after, int(found[4])), [])
            shards.append((found[2], path))
    return sets


def _absent(name: str, beside: Location) -> Location | None:
    """Return the location of `name` in the folder of `beside`, unless there is such a file."""
    path = beside.sibling(name)
    try:
        path.stat()
    except OSError:  # S3 answers 403, not 404, when the caller may not list the bucket.
        return path
    return None


def gaps(sets: _Sets, asked_for: Callable[[str], bool] | None = None) -> Iterator[tuple[Location, int]]:
    """Yield the first path and the length of each run of missing shards.

    A run is not missing if its first file exists, or if `asked_for` rejects that file's name.
    """
    for (start, end, total), shards in sets.items():
        for one_set in _by_folder(shards):
            width = min(map(len, numbers := dict(one_set)))
            for first, count in _runs(set(map(int, numbers)), total):
                name = f"{start}{first:0{width}}{end}"
                if (asked_for is None or asked_for(name)) and (path := _absent(name, one_set[0][1])):
                    yield path, count


def mixtures(sets: _Sets) -> Iterator[str]:
    """Yield a message for each folder that holds sets which should be read apart."""
    if len(sets) < 2:
        return
    totals: dict[tuple[str, str], dict[int, Location]] = {}
    for (start, _, total), shards in sets.items():
        for folder, path in {path.folder: path for _, path in reversed(shards)}.items():
            totals.setdefault((folder, start), {})[total] = path
    splits: dict[str, dict[str, Location]] = {}
    for (folder, start), firsts in totals.items():
        first, *others = firsts.values()
        if others:
            yield (
                f"{first} and {others[0]} belong to sets of different sizes, and both sets are read. "
                "Remove the older set, or choose one with a glob."
            )
        if split := re.fullmatch(r".+-(.+)\.tfrecord-", start):
            splits.setdefault(folder, {})[split[1]] = first
    for folder, found in splits.items():
        if len(found) > 1 and not _absent("dataset_info.json", next(iter(found.values()))):
            yield (
                f"{folder[:-1]} is a TFDS directory, and its splits {', '.join(sorted(found))} are read as "
                f"one dataset. Choose one with tfd.read_tfds, or a glob such as '*-{min(found)}.tfrecord*'."
            )


def _by_folder(shards: _Shards) -> list[_Shards]:
    """Split a set by folder if a number occurs twice. Otherwise it is one set, spread over folders."""
    if len(dict(shards)) == len(shards):
        return [shards]
    folders: dict[str, _Shards] = {}
    for shard in shards:
        folders.setdefault(shard[1].folder, []).append(shard)
    return list(folders.values())


def _runs(numbers: set[int], total: int) -> Iterator[tuple[int, int]]:
    """Yield each gap's first number and length. Numbers start at 0, or at 1 if the last one is `total`."""
    if max(numbers) <= total and (len(numbers) < total or {0, total} <= numbers):
        bounds = (0, total + 1) if total in numbers else (-1, total)
        for before, after in itertools.pairwise(sorted({*numbers, *bounds})):
            if after - before > 1:
                yield before + 1, after - before - 1
