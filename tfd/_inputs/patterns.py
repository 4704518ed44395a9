"""Brace ranges and `name@N` shard notation."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfd.errors import InputError

MAX_NAMES = 10_000_000

_NUMBERS = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?")
_LETTERS = re.compile(r"([A-Za-z])\.\.([A-Za-z])(?:\.\.-?(\d+))?")
_SHARDED = re.compile(r"(.*)@(\d+)([^/@]*)", re.DOTALL)


class _Names(NamedTuple):
    """The texts that a piece of a pattern stands for, which are made only when they are asked for."""

    size: int
    generate: Callable[[], Iterator[str]]


def _listed(*texts: str) -> _Names:
    return _Names(len(texts), lambda: iter(texts))


def _union(choices: list[_Names]) -> _Names:
    size = sum(choice.size for choice in choices)
    return _Names(size, lambda: (name for choice in choices for name in choice.generate()))


def _product(pieces: list[_Names]) -> _Names:
    if len(pieces) < 2:
        return pieces[0] if pieces else _listed("")
    left, right = _product(pieces[: len(pieces) // 2]), _product(pieces[len(pieces) // 2 :])
    return _Names(left.size * right.size, lambda: (a + b for a in left.generate() for b in right.generate()))


def _limit(count: int, pattern: str) -> None:
    if count > MAX_NAMES:
        raise InputError(f"{pattern!r} stands for more than {MAX_NAMES:,} names. Check its ranges.")


def _inclusive(first: int, last: int, step: str | None) -> range:
    size = int(step or 1) or 1
    return range(first, last + 1, size) if first <= last else range(first, last - 1, -size)


def _range(body: str) -> _Names | None:
    if match := _NUMBERS.fullmatch(body):
        ends = match[1], match[2]
        padded = any(re.match(r"-?0\d", end) for end in ends)
        width = max(map(len, ends)) if padded else 0
        numbers = _inclusive(int(ends[0]), int(ends[1]), match[3])
        _limit(abs(numbers.stop - numbers.start) // abs(numbers.step), "{" + body + "}")
        return _Names(len(numbers), lambda: (str(number).zfill(width) for number in numbers))
    if match := _LETTERS.fullmatch(body):
        letters = map(chr, _inclusive(ord(match[1]), ord(match[2]), match[3]))
        return _listed(*filter(str.isalpha, letters))
    return None


def _group(pattern: str, start: int) -> tuple[_Names, int]:
    """Return the alternatives of the group that opens at `start`, and where it ends."""
    depth, cuts, at = 0, [start], start
    while at < len(pattern):
        char = pattern[at]
        depth += {"{": 1, "}": -1}.get(char, 0)
        if depth == 0 or (depth == 1 and char == ","):
            cuts.append(at)
        if depth == 0:
            parts = [pattern[a + 1 : b] for a, b in itertools.pairwise(cuts)]
            if len(parts) > 1:
                return _union([_parse(part) for part in parts]), at + 1
            return _range(parts[0]) or _product([_listed("{"), _parse(parts[0]), _listed("}")]), at + 1
        at += 2 if char == "\\" else 1
    raise InputError(f"{pattern!r} has unbalanced braces. Close the brace, or escape it with a backslash.")


def _parse(pattern: str) -> _Names:
    pieces, at = [], 0
    while at < len(pattern):
        if pattern[at] == "{":
            piece, at = _group(pattern, at)
        else:
            plain = re.compile(r"(?:\\[{},]|[^{])+").match(pattern, at)
            assert plain is not None
            piece, at = _listed(re.sub(r"\\([{},])", r"\1", plain[0])), plain.end()
        pieces.append(piece)
    names = _product(pieces)
    _limit(names.size, pattern)
    return names


def iter_braces(pattern: str) -> Iterator[str]:
    """Expand `{a,b}` and `{000..146}` lazily, as a shell would. A backslash escapes a brace or a comma."""
    return _parse(pattern).generate()


def iter_shards(pattern: str) -> Iterator[str]:
    """Expand `train@2.tfrecord` lazily to `train-00000-of-00002.tfrecord` and the name after it."""
    match = _SHARDED.fullmatch(pattern)
    if match is None or int(match[2]) == 0:
        return iter([pattern])
    count = int(match[2])
    _limit(count, pattern)
    width = max(5, len(str(count)))
    return (f"{match[1]}-{shard:0{width}}-of-{count:0{width}}{match[3]}" for shard in range(count))
