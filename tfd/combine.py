"""Datasets made of other datasets."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from tfd._read.views.copies import separate
from tfd._read.views.flattening import concatenated, picked
from tfd._read.views.joining import Joined, joining_key, matches_of
from tfd._read.views.keys import hidden_by_repeats
from tfd._read.views.mixing import Labelled, Mixed, Resampled, row_lengths
from tfd._read.views.presence import seen_features
from tfd._read.views.tabular import Tabular
from tfd._read.views.tracing import key_of
from tfd._read.views.view import View, evenly, walk
from tfd._util.checks import at_least, check_choice
from tfd._util.messages import warn
from tfd.dataset import Dataset, as_dataset
from tfd.errors import InputError, SchemaError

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

    A random view's sample that comes again draws other random numbers.

    Args:
        datasets: `Dataset` objects, or any with `__len__` and either `get_batch` or `__getitem__`.

    Raises:
        TypeError: An item is neither.
        InputError: There are none.
    """
    listed = _checked_list(datasets, "concat")
    return listed[0]._of(concatenated(separate([dataset._view for dataset in listed])))


def join(
    a: Dataset,
    b: Any,
    *,
    on: str = "key",
    on_missing: Literal["raise", "skip", "keep"] = "raise",
    on_duplicate: Literal["error", "last"] = "error",
) -> Dataset:
    """Return a view of `a` in which each sample also has the features of `b`'s sample with the same key.

    Workers share a table. A loader's saved state checks its keys, but not its values.

    Args:
        a: Gives the keys and their order.
        b: Gives more features. Where both samples have a feature, this one's is used. It is a Dataset, or a
            table: a dict of columns, an Arrow table, or anything that gives an Arrow stream. A table's text
            becomes bytes, its lists a `Ragged`, and its nulls NaN, None or empty lists.
        on: The table's column that holds its keys, as text or integers. If `a` has a stored feature of this
            name, that is looked up in `b`, and otherwise the keys of `a` are.
        on_missing: For keys that `b` lacks. "skip" looks up every key now, and leaves those samples out
            with a warning. "keep" leaves them, and those with a null, their own values; a feature that `a`
            does not have is then null.
        on_duplicate: "last" takes the last of `b`'s samples with one key. So does opening `b` with it.

    Raises:
        SchemaError: `b` repeats a key. With "raise", it lacks one: up to 131,072 keys spread over `a` are
            checked now, and the others when they are read. Or an integer or a boolean would have to be null.
        InputError: The table lacks the column `on`, or has a column of a type that cannot be used.
    """
    if not isinstance(a, Dataset):
        raise TypeError(f"join takes a tfd.Dataset first, not {type(a).__name__}")
    check_choice("on_missing", on_missing, "raise", "skip", "keep")
    check_choice("on_duplicate", on_duplicate, "error", "last")
    feature = on if _is_feature(a, on) else None
    if isinstance(b, Dataset) and on != "key" and (_is_feature(b, on) or not (feature or _is_key(b, on))):
        raise InputError(f"on= names no key of the second Dataset. Open it with key={on!r}.")
    other = b._view if isinstance(b, Dataset) else Tabular(b, on)
    if (repeated := _repeated_key(other)) is not None and on_duplicate != "last":
        raise SchemaError(
            f"The second side of the join has the key {repeated!r} more than once, so a sample might get "
            "another's features. If each shard numbers its samples anew, join shard by shard and concat the "
            'results. If the last one is the right one, pass on_duplicate="last".'
        )
    keeps = on_missing == "keep"
    joined = Joined(
        _matched(a._view, other, feature) if on_missing == "skip" else a._view, other, keeps, feature
    )
    if on_missing != "skip":
        found = joined.matches(evenly(len(a), _KEYS_CHECKED))
        if len(found) and found.max() < 0:
            warn(
                f"The join finds none of the {len(found):,} keys that it has tried, such as "
                f"{joining_key(a._view, feature, 0)!r}"
            )
    return a._of(joined if other.length or not keeps else a._view)


def _is_key(ds: Dataset, name: str) -> bool:
    return all(table.index.key == name for table in ds._view.description.tables)


def _is_feature(ds: Dataset, name: str) -> bool:
    """Return whether the samples have this feature, and it does not hold their keys."""
    if name == "key" or (ds._view.description.tables and _is_key(ds, name)):
        return False
    if name in seen_features(ds._view):
        return True
    sample = ds[0] if len(ds) else None  # A table, a map or a schema may have added it.
    return isinstance(sample, Mapping) and name in sample and name != "__key__"


def _repeated_key(view: View) -> str | None:
    """Return a key that several samples have, unless their datasets were opened to accept that."""
    if all(getattr(each, "last_wins", False) for each in walk(view) if not each.children):
        return None
    hidden = hidden_by_repeats(view)
    return key_of(view, int(hidden[0])) if len(hidden) else None


def _matched(view: View, other: View, on: str | None) -> View:
    """Return `view` without the samples whose keys `other` lacks, with a warning if there are any."""
    present = matches_of(view, other, on) >= 0
    if present.all():
        return view
    first = joining_key(view, on, int(present.argmin()))
    warn(f"The join leaves out {(~present).sum()} samples that the second dataset lacks, such as {first!r}")
    return picked(view, np.flatnonzero(present))


def mix(
    datasets: Iterable[Dataset | Sized],
    weights: Sequence[float] | None = None,
    length: int | None = None,
    seed: int = 0,
    *,
    resample: bool | None = None,
    source_column: str | None = None,
    allow_overlap: bool = False,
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
            With False, every epoch has the same samples. By default it is True if one epoch would leave
            samples out.
        source_column: Adds a feature of this name: the number of the sample's dataset, from 0.
        allow_overlap: Allow a slice or selection of the mix whose samples are in the rest of it too. By
            default that is refused, since it would leak held-out samples.

    Raises:
        InputError: The weights are invalid, a dataset with a weight above 0 is empty or gets no sample, or
            packed rows differ in length.
    """
    listed = _checked_list(datasets, "mix")
    if isinstance(weights, Mapping | Set):
        raise TypeError(f"mix takes a list of weights, in the order of its datasets, not {weights!r}")
    shares = [1.0] * len(listed) if weights is None else [float(weight) for weight in weights]
    if len(shares) != len(listed) or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise InputError(
            f"mix needs a weight of 0 or more for each of {len(listed)} datasets, not {weights!r}"
        )
    for number, (dataset, share) in enumerate(zip(listed, shares, strict=True)):
        if share and not len(dataset):
            raise InputError(f"Dataset {number} of the mix is empty. Check its inputs, or give it weight 0.")
    total = sum(map(len, listed)) if length is None else at_least("length", length, 0)
    views, counts = [dataset._view for dataset in listed], _apportion(total, shares)
    if len(widths := row_lengths([view for view, share in zip(views, shares, strict=True) if share])) > 1:
        raise InputError(
            f"The mix has packed rows of {min(widths)} and of {max(widths)} tokens, so its weights would not "
            "be shares of tokens. Pack all of its datasets to one length."
        )
    if source_column is not None:
        if not isinstance(source_column, str):
            raise TypeError(f"source_column is the name of a new feature, not {source_column!r}")
        views = [Labelled(view, source_column, number) for number, view in enumerate(views)]
    drawn = [number for number, share in enumerate(shares) if share]
    if resample is not False and total and (unseen := [number for number in drawn if not counts[number]]):
        raise InputError(
            f"Dataset {unseen[0]} would never be read: its weight gives it none of the mix's {total:,} "
            "samples. Give the mix a greater length, or that dataset a greater weight."
        )
    if resample is None:
        resample = any(counts[number] < views[number].length for number in drawn)
    # A resampled mix has a seed for each dataset.
    view = (Resampled if resample else Mixed)(
        views if resample else separate(views), counts, operator.index(seed), not allow_overlap
    )
    return listed[0]._of(view)


def _apportion(total: int, shares: list[float]) -> list[int]:
    """Divide `total` into whole numbers in proportion to `shares`, by largest remainder."""
    whole = sum(map(Fraction, shares))
    exact = [total * Fraction(share) / whole for share in shares]
    counts = [math.floor(share) for share in exact]
    for number in sorted(range(len(exact)), key=lambda i: counts[i] - exact[i])[: total - sum(counts)]:
        counts[number] += 1
    return counts
