"""Datasets made of other datasets."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence, Sized
from fractions import Fraction
from typing import Literal

import numpy as np

from tfd._read.views.combining import Joined, Mixed
from tfd._read.views.flattening import concatenated, picked
from tfd._read.views.node import Node, in_chunks
from tfd._util.checks import at_least, check_choice
from tfd._util.messages import warn
from tfd.dataset import Dataset, as_dataset
from tfd.errors import InputError

__all__ = ["concat", "join", "mix"]

_KEYS_CHECKED = 1 << 17


def _checked_list(datasets: Iterable[Dataset | Sized], caller: str) -> list[Dataset]:
    if isinstance(datasets, Dataset):
        raise TypeError(f"{caller} takes a list of tfd.Dataset objects")
    if not (listed := [as_dataset(dataset, caller) for dataset in datasets]):
        raise InputError(f"{caller} needs at least one dataset")
    return listed


def concat(datasets: Iterable[Dataset | Sized]) -> Dataset:
    """Return a view of the datasets, one after another.

    Args:
        datasets: `Dataset` objects, or any with `__len__` and either `get_batch` or `__getitem__`.

    Raises:
        TypeError: An item is neither.
        InputError: There are none.
    """
    listed = _checked_list(datasets, "concat")
    return listed[0]._of(concatenated([dataset._node for dataset in listed]))


def join(a: Dataset, b: Dataset, *, on_missing: Literal["raise", "skip"] = "raise") -> Dataset:
    """Return a view of `a` in which each sample also has the features of `b`'s sample with the same key.

    Args:
        a: Gives the keys and their order.
        b: Gives more features. Where both have a feature, this one's is used.
        on_missing: For keys that `b` lacks. "skip" looks up every key now, and leaves those samples out
            with a warning.

    Raises:
        SchemaError: With "raise", `b` lacks a key. Up to 131,072 keys spread over `a` are checked now, and
            the others when they are read.
    """
    if not isinstance(a, Dataset) or not isinstance(b, Dataset):
        raise TypeError("join takes two tfd.Dataset objects")
    check_choice("on_missing", on_missing, "raise", "skip")
    joined = Joined(a._node if on_missing == "raise" else _matched(a._node, b._node), b._node)
    if on_missing == "raise":
        joined.matches(np.arange(0, len(a), -(-len(a) // _KEYS_CHECKED) or 1, dtype=np.int64))
    return a._of(joined)


def _matched(node: Node, other: Node) -> Node:
    """Return `node` without the samples whose keys `other` lacks, with a warning if there are any."""
    present = np.empty(node.length, bool)
    for positions in in_chunks(node.length):
        present[positions] = other.find(node.keys(positions)) >= 0
    if present.all():
        return node
    first = node.key(int(present.argmin()))
    warn(f"The join leaves out {(~present).sum()} samples that the second dataset lacks, such as {first!r}")
    return picked(node, np.flatnonzero(present))


def mix(
    datasets: Iterable[Dataset | Sized],
    weights: Sequence[float] | None = None,
    length: int | None = None,
    seed: int = 0,
) -> Dataset:
    """Return a view that interleaves the datasets in exact, evenly spread proportions.

    Each dataset is sampled without replacement, and starts a new permutation when it runs out. The view is
    the same in every epoch, so give it the length of the whole run if a dataset is too large for its share.

    Args:
        datasets: `Dataset` objects, or any with `__len__` and either `get_batch` or `__getitem__`.
        weights: Each dataset's share, in any unit. By default they are equal.
        length: The number of samples. By default, the sum of the datasets' lengths.
        seed: Selects the permutations.

    Raises:
        InputError: The weights are invalid, or an empty dataset has a weight above 0.
    """
    listed = _checked_list(datasets, "mix")
    shares = [1.0] * len(listed) if weights is None else [float(weight) for weight in weights]
    if len(shares) != len(listed) or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise InputError(
            f"mix needs a weight of 0 or more for each of {len(listed)} datasets, not {weights!r}"
        )
    for number, (dataset, share) in enumerate(zip(listed, shares, strict=True)):
        if share and not len(dataset):
            raise InputError(f"Dataset {number} of the mix is empty. Check its inputs, or give it weight 0.")
    total = sum(map(len, listed)) if length is None else at_least("length", length, 0)
    mixed = Mixed([dataset._node for dataset in listed], _apportion(total, shares), operator.index(seed))
    return listed[0]._of(mixed)


def _apportion(total: int, shares: list[float]) -> list[int]:
    """Divide `total` into whole numbers in proportion to `shares`, by largest remainder."""
    whole = sum(map(Fraction, shares))
    exact = [total * Fraction(share) / whole for share in shares]
    counts = [math.floor(share) for share in exact]
    for number in sorted(range(len(exact)), key=lambda i: counts[i] - exact[i])[: total - sum(counts)]:
        counts[number] += 1
    return counts
