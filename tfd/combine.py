"""Datasets made of other datasets."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence, Sized
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from tfd._read.views.flattening import concatenated, picked
from tfd._read.views.joining import Joined
from tfd._read.views.mixing import Labelled, Mixed, Resampled, row_lengths
from tfd._read.views.node import Node, in_chunks
from tfd._read.views.tabular import Tabular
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


def join(
    a: Dataset, b: Any, *, on: str = "key", on_missing: Literal["raise", "skip", "keep"] = "raise"
) -> Dataset:
    """Return a view of `a` in which each sample also has the features of `b`'s sample with the same key.

    If a table repeats a key, its last row wins, with a warning. Workers share the table. A loader's saved
    state checks the table's keys, but not its values.

    Args:
        a: Gives the keys and their order.
        b: Gives more features. Where both have a feature, this one's is used. It is a Dataset, or a table:
            a dict of columns, an Arrow table, or anything that gives an Arrow stream. A table's text becomes
            bytes, its lists a `Ragged`, and its nulls NaN, None or empty lists.
        on: The table's column that holds the keys of `a`, as text or integers.
        on_missing: For keys that `b` lacks. "skip" looks up every key now, and leaves those samples out
            with a warning. "keep" leaves them, and those with a null, their own values; a feature that `a`
            does not have is then null.

    Raises:
        SchemaError: With "raise", `b` lacks a key. Up to 131,072 keys spread over `a` are checked now, and
            the others when they are read. Or an integer or a boolean would have to be null.
        InputError: The table lacks the column `on`, or has a column of a type that cannot be used.
    """
    if not isinstance(a, Dataset):
        raise TypeError(f"join takes a tfd.Dataset first, not {type(a).__name__}")
    check_choice("on_missing", on_missing, "raise", "skip", "keep")
    if isinstance(b, Dataset) and on != "key":
        raise InputError(f"on= names a table's column. Open the Dataset with key={on!r} instead.")
    other = b._node if isinstance(b, Dataset) else Tabular(b, on)
    keeps = on_missing == "keep"
    joined = Joined(_matched(a._node, other) if on_missing == "skip" else a._node, other, keeps)
    if on_missing != "skip":
        found = joined.matches(np.arange(0, len(a), -(-len(a) // _KEYS_CHECKED) or 1, dtype=np.int64))
        if len(found) and found.max() < 0:
            warn(f"The join finds none of the {len(found):,} keys that it has tried, such as {a.key(0)!r}")
    return a._of(joined if other.length or not keeps else a._node)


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
    *,
    resample: bool = False,
    source_column: str | None = None,
) -> Dataset:
    """Return a view that interleaves the datasets in exact, evenly spread proportions.

    Each dataset is sampled without replacement, and starts a new permutation when it runs out. Packed and
    resampled mixes permute blocks of neighbouring samples, to keep reads long: shuffle them in the Loader.

    Args:
        datasets: `Dataset` objects, or any with `__len__` and either `get_batch` or `__getitem__`.
        weights: Each dataset's share, in any unit. By default they are equal.
        length: The number of samples. By default, the sum of the datasets' lengths.
        seed: Selects the permutations.
        resample: Each epoch draws on where the last one stopped. Such a view has no keys and no `column`.
            Without it every epoch has the same samples, with a warning if some are left out.
        source_column: Adds a feature of this name: the number of the sample's dataset, from 0.

    Raises:
        InputError: The weights are invalid, an empty dataset has a weight above 0, or packed rows differ
            in length.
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
    nodes, counts = [dataset._node for dataset in listed], _apportion(total, shares)
    if len(widths := row_lengths([node for node, share in zip(nodes, shares, strict=True) if share])) > 1:
        raise InputError(
            f"The mix has packed rows of {min(widths)} and of {max(widths)} tokens, so its weights would not "
            "be shares of tokens. Pack all of its datasets to one length."
        )
    if source_column is not None:
        if not isinstance(source_column, str):
            raise TypeError(f"source_column is the name of a new feature, not {source_column!r}")
        nodes = [Labelled(node, source_column, number) for number, node in enumerate(nodes)]
    left_out = [
        f"{node.length - count:,} of the {node.length:,} samples of dataset {number}"
        for number, (node, share, count) in enumerate(zip(nodes, shares, counts, strict=True))
        if share and count < (1 if resample else node.length)
    ]
    if left_out:
        advice = "Give it" if resample else "Pass resample=True to draw others in each epoch, or give it"
        warn(f"Every epoch of this mix leaves out the same {', '.join(left_out)}. {advice} a greater length.")
    return listed[0]._of((Resampled if resample else Mixed)(nodes, counts, operator.index(seed)))


def _apportion(total: int, shares: list[float]) -> list[int]:
    """Divide `total` into whole numbers in proportion to `shares`, by largest remainder."""
    whole = sum(map(Fraction, shares))
    exact = [total * Fraction(share) / whole for share in shares]
    counts = [math.floor(share) for share in exact]
    for number in sorted(range(len(exact)), key=lambda i: counts[i] - exact[i])[: total - sum(counts)]:
        counts[number] += 1
    return counts
