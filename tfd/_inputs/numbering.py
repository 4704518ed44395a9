"""Checks sets of shards with names such as `train-00002-of-00008`."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from tfd._inputs.names import uncompressed
from tfd._storage.damage import Shortfall
from tfd._storage.store import Location

_NUMBERED = re.compile(r"(|.*\D)(\d{1,9})([-_]of[-_](\d{1,9})(?:\.[A-Za-z]+\d?)*)", re.DOTALL | re.ASCII)
_SPLIT = re.compile(
    r"(?<![a-z])(?:(train(?:ing)?)|test(?:ing)?|val(?:id(?:ation)?)?|eval|dev)(?![a-z])", re.I
)
_TFDS_START = re.compile(r"[^-]+-(.+)\.tfrecord-")
_NO_DIGITS = str.maketrans("", "", "0123456789")
_NAMES_TRIED = 100_000  # Of one gap, against a glob.

_Shards = list[tuple[str, Location]]  # Each one's number as it is written, and its path.
_Sets = dict[tuple[str, str, int], _Shards]


def sets_of(paths: list[Location]) -> _Sets:
    """Group the shards by the text before their number, the uncompressed text after it, and their total."""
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
            shards = sets.setdefault((found[1], uncompressed(after), int(found[4])), [])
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


def gaps(sets: _Sets, asked_for: Callable[[str], bool] = bool) -> Iterator[tuple[Location, int]]:
    """Yield the first path and the length of each run of missing shards.

    A run starts at the first name that `asked_for` accepts, and is not missing if that file exists.
    """
    for (start, _, total), shards in _joined(sets).items():
        for one_set in _by_folder(shards):
            width, beside = min(map(len, numbers := dict(one_set))), one_set[0][1]
            end = beside.name[len(start) + len(one_set[0][0]) :]
            for run in _runs(set(map(int, numbers)), total):
                names = ((n, f"{start}{n:0{width}}{end}") for n in run[:_NAMES_TRIED])
                for first, name in itertools.islice((each for each in names if asked_for(each[1])), 1):
                    if path := _absent(name, beside):
                        yield path, run.stop - first


def _joined(sets: _Sets) -> _Sets:
    """Leave out the sets that complete each other, as when each name starts with its worker's."""
    numbers: dict[tuple[str, int], list[int]] = {}
    for (_, end, total), shards in sets.items() if len(sets) > 1 else ():
        numbers.setdefault((end, total), []).extend(int(number) for number, _ in shards)
    whole = {key for key, found in numbers.items() if len(found) == len(set(found)) == key[1]}
    return {key: shards for key, shards in sets.items() if key[1:] not in whole}


def mixtures(sets: _Sets) -> Iterator[str]:
    """Yield a message for each folder that holds sets which should be read apart."""
    folders: dict[str, dict[str, dict[int, Location]]] = {}
    for (start, _, total), shards in sets.items() if len(sets) > 1 else ():
        for folder, path in {path.folder: path for _, path in reversed(shards)}.items():
            folders.setdefault(folder, {}).setdefault(start, {})[total] = path
    for folder, starts in folders.items():
        for first, *others in (totals.values() for totals in starts.values()):
            if others:
                yield (
                    f"{first} and {others[0]} belong to sets of different sizes. Remove the older set, or "
                    "choose one with a glob."
                )
        splits = {found[1]: start for start in starts if (found := _TFDS_START.fullmatch(start))}
        if len(splits) > 1 and not _absent("dataset_info.json", first):
            yield (
                f"{folder[:-1]} is a TFDS directory with the splits {', '.join(sorted(splits))}. Choose one "
                f"with tfd.TFDSDataset or tfd.read_tfds, or a glob such as '{splits[min(splits)]}*'."
            )


def short_of_tfds(paths: Sequence[Location], count: Callable[[int], int]) -> Iterator[Shortfall]:
    """Yield the shards of whole TFDS splits that lack records. `count` gives those of the nth path."""
    if not (".tfrecord-" in paths[0].name and paths[0].folder == paths[-1].folder):
        return
    info, places = paths[0].sibling("dataset_info.json"), {path.name: n for n, path in enumerate(paths)}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError), info.open() as file:
        listed = json.loads(file.read_at(0, info.stat().size))
        for split in listed["splits"]:
            lengths, start = split["shardLengths"], f"{listed['name']}-{split['name']}.tfrecord"
            found = [places.get(f"{start}-{n:05}-of-{len(lengths):05}", -1) for n in range(len(lengths))]
            for n, length in zip(found, lengths, strict=True) if -1 not in found else ():
                if count(n) < int(length):
                    yield Shortfall(
                        paths[n].text, 0, 0, f"it has {count(n)} of the {length} records in {info.name}"
                    )


def merged_splits(paths: list[Location]) -> Iterator[str]:
    """Yield a message if some of the files are for training, and others are held out."""
    texts = "\0".join([path.text for path in paths]).translate(_NO_DIGITS)  # Far quicker than one by one.
    stems = dict(zip(reversed(texts.split("\0")), reversed(paths), strict=False))
    if len(stems) > 1 and (pair := _train_and_held_out(stems)):
        training, held_out = (stems[stem] for stem in pair)
        yield f"{training} is a training shard, and {held_out} a held-out shard. Choose one set with a glob."


def _train_and_held_out(starts: Iterable[str]) -> tuple[str, str] | None:
    """Find two names that differ only in that one says "train" where the other names a held-out split."""
    alike: dict[tuple[str, str], dict[bool, str]] = {}
    for start in starts:
        for word in _SPLIT.finditer(start):
            pair = alike.setdefault((start[: word.start()], start[word.end() :]), {})
            pair[bool(word[1])] = start
            if len(pair) == 2:
                return pair[True], pair[False]
    return None


def _by_folder(shards: _Shards) -> list[_Shards]:
    """Split a set by folder if a number occurs twice. Otherwise it is one set, spread over folders."""
    if len(dict(shards)) == len(shards):
        return [shards]
    folders: dict[str, _Shards] = {}
    for shard in shards:
        folders.setdefault(shard[1].folder, []).append(shard)
    return list(folders.values())


def _runs(numbers: set[int], total: int) -> Iterator[range]:
    """Yield the numbers of each gap. Numbers start at 0, or at 1 if the last one is `total`."""
    if max(numbers) <= total and (len(numbers) < total or {0, total} <= numbers):
        bounds = (0, total + 1) if total in numbers else (-1, total)
        for before, after in itertools.pairwise(sorted({*numbers, *bounds})):
            if after - before > 1:
                yield range(before + 1, after)
