"""Chooses a view's samples by their keys alone."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._order.shuffles import derive
from tfd._read.columns.reading import Query
from tfd._read.views.combining import Union
from tfd._read.views.files import Records
from tfd._read.views.flattening import picked
from tfd._read.views.selection import Picked
from tfd._read.views.view import View, find, in_chunks, walk
from tfd.errors import InputError, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.views.view import Positions

_HASHES_CHECKED = 1 << 20
_SETTING = "the fractions and seed of split (in tfd 0.2, a split of a part had rescale=False)"


def values_as_keys(view: View, name: str, caller: str, positions: Positions | None = None) -> NDArray[Any]:
    """Return a feature of one text or integer for each sample, which is to stand for the keys."""
    column = view.column(Query(name), positions)
    if not len(column):
        return np.empty(0, np.int64)
    if not isinstance(column, np.ndarray) or column.size != len(column) or column.dtype.kind not in "iuO":
        raise SchemaError(
            f"{caller} needs one text or integer in each sample's {name!r}. Name another feature."
        )
    return column.reshape(-1)


def _hashes(view: View, on: str | None = None) -> NDArray[np.uint64]:
    hashes, values = (
        np.empty(view.length, np.uint64),
        None if on is None else values_as_keys(view, on, "split"),
    )
    for rows in in_chunks(view.length):
        hashes[rows] = _core.hash_keys(view.keys(rows) if values is None else values[rows].tolist())
    return hashes


def _may_repeat_keys(view: View) -> bool:
    if isinstance(view, Picked):
        return not (view.picked[1:] > view.picked[:-1]).all()
    return isinstance(view, Union) or getattr(view, "repeats_keys", False)


def hidden_by_repeats(view: View) -> Positions:
    """Return the positions of the samples whose key finds another one."""
    if not any(map(_may_repeat_keys, walk(view))):
        return np.empty(0, np.int64)
    for each in walk(view):
        if isinstance(each, Records):
            each.repeats_reported = True  # The caller knows.
    hashes = _hashes(view)
    ordered = np.sort(hashes)
    doubtful = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
    return doubtful.compress(find(view, view.keys(doubtful)) != doubtful)


def unique(view: View) -> View:
    hidden = hidden_by_repeats(view)
    return picked(view, np.delete(np.arange(view.length), hidden)) if len(hidden) else view


def without(view: View, keys: list[Any], must_exist: bool) -> View:
    """Leave out every sample that has one of these keys."""
    for each in walk(view):
        if isinstance(each, Records):
            each.repeats_reported = True
    found = find(view, keys)
    if must_exist and (found < 0).any():
        raise KeyError(keys[found.argmin()])
    keep = np.ones(view.length, bool)
    keep[found := found[found >= 0]] = False
    if any(map(_may_repeat_keys, walk(view))):
        unwanted = set(view.keys(found))
        for rows in in_chunks(view.length):
            keep[rows] = [key not in unwanted for key in view.keys(rows, strict=False)]
    return picked(view, np.flatnonzero(keep))


def split(view: View, shares: Sequence[float], seed: int, on: str | None, rescale: bool) -> list[View]:
    """Divide a view by its keys. Which part a key and a seed give is a stored format: never change it."""
    try:
        hashes = _hashes(view, on)
    except SchemaError as error:
        if on is not None or any(isinstance(each, Union) and each.no_keys for each in walk(view)):
            raise
        raise SchemaError(
            "split needs a key for each sample, or on= with a stored feature that identifies it, such as an "
            f"id or a file name. Without either, take slices of the dataset. {error}"
        ) from None
    # A part of an earlier split has only some of the hashes, so the fractions divide those.
    low, high = 0.0, 1.0
    for (its_seed, its_on), (start, stop) in view.description.splits.items() if rescale else ():
        with contextlib.suppress(SchemaError):  # The view no longer has that feature.
            if its_seed == seed and (its_on == on or np.array_equal(hashes, _hashes(view, its_on))):
                low, high = max(low, start), min(high, stop)
    hashes ^= np.uint64(derive("split", seed))
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # From SplitMix64.
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)
    ends = np.cumsum(shares)
    ends = low + (high - low) * (ends / ends[-1])
    places = (hashes >> np.uint64(11)) / 2.0**53
    parts = np.searchsorted(ends[:-1], places, "right")
    if rescale:
        _refuse_skew(places, low, ends, shares, seed)
    views = [picked(view, np.flatnonzero(parts == number)) for number in range(len(shares))]
    for part, edges in zip(views, itertools.pairwise([low, *ends.tolist()]), strict=True):
        known = part.description
        part.description = known._replace(
            splits={**known.splits, (seed, on): edges}, settings=known.settings | {_SETTING}
        )
    return views


def _refuse_skew(
    places: NDArray[np.float64], low: float, ends: NDArray[np.float64], shares: Sequence[float], seed: int
) -> None:
    """Notice data that was split with this seed and then saved, as its hashes are far from even."""
    distinct = np.unique(places[:: 1 + len(places) // _HASHES_CHECKED])
    counts = np.bincount(np.searchsorted(ends[:-1], distinct, "right"), minlength=len(shares))
    expected = len(distinct) * np.array(shares)
    # Bernstein's bound: chance alone does this less than once in 10**9 times.
    excess = np.abs(counts - expected) - (15 + np.sqrt(44 * expected * (1 - np.array(shares))))
    # Chance leaves such a range empty less than once in 10**10 times. A narrow one does no harm.
    gap = np.diff(np.r_[low, distinct, ends[-1]].clip(low, ends[-1])).max() / (ends[-1] - low or 1)
    has_hole = (len(distinct) + 1) * (1 - gap) ** len(distinct) < 1e-10 and gap > min(
        filter(None, shares)
    ) / 10
    if excess[worst := int(excess.argmax())] > 0 or (has_hole and max(shares) < 1):
        raise InputError(
            f"A part would get {counts[worst] / len(distinct):.1%} of the keys, and not {shares[worst]:.1%}, "
            f"since they come from an earlier split with the seed {seed}. Pass another seed, or "
            "rescale=False to give each key the part that it has in the whole data."
        )
