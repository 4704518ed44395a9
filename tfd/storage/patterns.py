"""Brace ranges and `name@N` shard notation."""

from __future__ import annotations

import itertools
import re

from tfd.errors import InputError

MAX_NAMES = 10_000_000

_NUMBERS = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?")
_LETTERS = re.compile(r"([A-Za-z])\.\.([A-Za-z])(?:\.\.-?(\d+))?")
_SHARDED = re.compile(r"(.*)@(\d+)([^/@]*)", re.DOTALL)


def _limit(count: int, pattern: str) -> None:
    if count > MAX_NAMES:
        raise InputError(f"{pattern!r} stands for more than {MAX_NAMES:,} names. Check its ranges.")


def _inclusive(first: int, last: int, step: str | None) -> range:
    size = int(step or 1) or 1
    return range(first, last + 1, size) if first <= last else range(first, last - 1, -size)


def _range(body: str) -> list[str] | None:
    if match := _NUMBERS.fullmatch(body):
        ends = match[1], match[2]
        padded = any(re.match(r"-?0\d", end) for end in ends)
        width = max(map(len, ends)) if padded else 0
        numbers = _inclusive(int(ends[0]), int(ends[1]), match[3])
        _limit(abs(numbers.stop - numbers.start) // abs(numbers.step), "{" + body + "}")
        return [str(number).zfill(width) for number in numbers]
    if match := _LETTERS.fullmatch(body):
        letters = map(chr, _inclusive(ord(match[1]), ord(match[2]), match[3]))
        return [letter for letter in letters if letter.isalpha()]
    return None


def _group(pattern: str, start: int) -> tuple[list[str], int]:
    """The alternatives of the group that opens at `start`, and where it ends."""
    depth, cuts, at = 0, [start], start
    while at < len(pattern):
        char = pattern[at]
        depth += (char == "{") - (char == "}")
        if depth == 0 or (depth == 1 and char == ","):
            cuts.append(at)
        if depth == 0:
            parts = [pattern[a + 1 : b] for a, b in itertools.pairwise(cuts)]
            if len(parts) > 1:
                return [name for part in parts for name in expand_braces(part)], at + 1
            return _range(parts[0]) or ["{" + name + "}" for name in expand_braces(parts[0])], at + 1
        at += 2 if char == "\\" else 1
    raise InputError(f"{pattern!r} has unbalanced braces. Close the brace, or escape it with a backslash.")


def expand_braces(pattern: str) -> list[str]:
    """Expand `{a,b}` and `{000..146}` as a shell does. A backslash escapes a brace or a comma."""
    names, at = [""], 0
    while at < len(pattern):
        if pattern[at] == "{":
            choices, at = _group(pattern, at)
        else:
            plain = re.compile(r"(?:\\[{},]|[^{])+").match(pattern, at)
            assert plain is not None
            choices, at = [re.sub(r"\\([{},])", r"\1", plain[0])], plain.end()
        _limit(len(names) * len(choices), pattern)
        names = [name + choice for name in names for choice in choices]
    return names


def expand_shards(pattern: str) -> list[str]:
    """`train@2.tfrecord` is `train-00000-of-00002.tfrecord` and `train-00001-of-00002.tfrecord`."""
    match = _SHARDED.fullmatch(pattern)
    if match is None or int(match[2]) == 0:
        return [pattern]
    count = int(match[2])
    _limit(count, pattern)
    width = max(5, len(str(count)))
    return [f"{match[1]}-{shard:0{width}}-of-{count:0{width}}{match[3]}" for shard in range(count)]
