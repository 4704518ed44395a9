"""TFDS's split syntax, such as `train[:10%]+test`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from tfd._read.scan.planning import FileRange
from tfd._storage.store import Location
from tfd.errors import InputError

_BOUND = r"(?:(-?\d+(?:_\d+)*(?:\.\d+)?)(%|shard)?)?"
_SLICE = re.compile(rf"([\w.-]+)(?:\[{_BOUND}(:)?{_BOUND}\])?")


class Instruction(Protocol):
    """A split object of tensorflow_datasets, such as a `ReadInstruction` or one of `even_splits`."""

    def to_absolute(self, split_infos: Any) -> Any: ...


class Split(NamedTuple):
    name: str
    paths: list[Location]
    lengths: list[int]  # The examples in each file.
    size: int  # In bytes of payload, or 0 if it is not given.

    @property
    def examples(self) -> int:
        return sum(self.lengths)


class Slice(NamedTuple):
    """A range of a split's examples, in file order."""

    split: Split
    start: int
    stop: int

    def ranges(self, input: int = 0) -> Iterator[FileRange]:
        """Yield its part of each file. A whole split includes the empty files, so they too are checked."""
        split, start, stop = self
        before, whole = 0, stop - start == split.examples
        for path, listed in zip(split.paths, split.lengths, strict=True):
            first, last = max(0, start - before), min(listed, stop - before)
            if first < last or whole:
                yield FileRange(path, last - first, first, None, True, listed, input, split.name, before)
            before += listed


def _as_text(instruction: Instruction, splits: Mapping[str, Split], where: str) -> str:
    """Let the object work out its own ranges, so that they are those of its version of TFDS."""
    infos = {
        name: SimpleNamespace(
            name=name, num_examples=split.examples, shard_lengths=split.lengths, num_shards=len(split.lengths)
        )
        for name, split in splits.items()
    }
    try:
        parts = instruction.to_absolute(infos)
    except (AssertionError, KeyError, ValueError) as error:
        raise InputError(
            f"The split {instruction!r} does not fit {where} ({error}). Its splits are: {', '.join(splits)}."
        ) from None
    return "+".join(
        f"{part.splitname}[{part.from_ or 0}:{'' if part.to is None else part.to}]" for part in parts
    )


def select(text: str | Instruction, splits: Mapping[str, Split], where: str) -> list[Slice]:
    """Parse a selection of splits. `where` names the dataset in error messages."""
    if hasattr(text, "to_absolute") and not isinstance(text, str):
        text = _as_text(text, splits, where)
    if not isinstance(text, str):
        raise InputError(f"split is a str such as 'train[:10%]+test', not {text!r}")
    slices = []
    for part in map(str.strip, text.split("+")):
        match = _SLICE.fullmatch(part)
        if part == "all":
            slices += [Slice(split, 0, split.examples) for split in splits.values()]
        elif match is None:
            raise InputError(
                f"Cannot read the split {part!r}. Write it as train, train[10:20] or train[:10%]."
            )
        elif match[1] not in splits:
            raise InputError(
                f"{where} has no split {match[1]!r}. Its splits are: {', '.join(splits) or 'none'}."
            )
        else:
            slices.append(_slice(splits[match[1]], match))
    if not any(part.stop > part.start for part in slices) and "[" in text:
        raise InputError(f"The split {text!r} selects no examples of {where}. Widen it.")
    return slices


def _slice(split: Split, match: re.Match[str]) -> Slice:
    text, (_, first, first_unit, colon, last, last_unit) = match[0], match.groups()
    if "[" not in text:
        return Slice(split, 0, split.examples)
    unit = first_unit or last_unit
    single = not colon and unit == "shard" and last is None
    if (first is None and last is None) or not (colon or single) or (last_unit or unit) != unit:
        raise InputError(
            f"Cannot read the split {text!r}. Give one end or both, in one unit: train[10%:20%]."
        )
    count = len(split.lengths) if unit == "shard" else split.examples

    def bound(number: str | None, default: int) -> int:
        if number is None:
            return default
        value = float(number) if unit == "%" or "." in number else int(number)
        if abs(value) > (100 if unit == "%" else count) or (unit != "%" and isinstance(value, float)):
            limit = "100%" if unit == "%" else f"{count} {'shards' if unit else 'examples'}"
            raise InputError(f"The split {text!r} does not fit: {split.name} has {limit}.")
        at = round(value * count / 100) if unit == "%" else int(value)
        return at + count if at < 0 else at

    start = bound(first, 0)
    stop = start + 1 if single else bound(last, count)
    if stop > count:
        raise InputError(f"The split {text!r} does not fit: {split.name} has {count} shards.")
    if unit == "shard":
        start, stop = sum(split.lengths[:start]), sum(split.lengths[:stop])
    return Slice(split, start, max(start, stop))
