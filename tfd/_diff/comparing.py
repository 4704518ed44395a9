"""Compares two datasets, by key or by content."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from marshal import dumps
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tfd._diff.contents import Contents, is_stored, marks
from tfd._features.schemaless import feature_names
from tfd._inputs.resolve import Inputs, as_list
from tfd._storage.locate import locate_all
from tfd._tfds.dataset import TFDSDataset
from tfd._tfds.prepared import prepared_in
from tfd._util.checks import at_least, check_choice
from tfd._util.lazy import cached_property
from tfd._util.threads import ordered_map
from tfd.dataset import Dataset
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.views.view import Positions


@dataclass(frozen=True)
class Diff:
    """What `diff` found: true if a record was added, removed or changed.

    `features` counts the changed records in which each feature differs. `positions` and `examples` have
    the records of each of the four counts: those in `a` for "removed", and otherwise those in `b`.
    An example has a `position`, a `key` or None, and if it changed, the `features` that differ.
    """

    added: int
    removed: int
    changed: int
    same: int
    features: dict[str, int]
    examples: dict[str, list[dict[str, Any]]] = field(repr=False)
    _differing: dict[str, Positions] = field(repr=False, compare=False)

    @cached_property
    def positions(self) -> dict[str, Positions]:
        return self._differing | {"same": _same(self._differing, self.same)}

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)


def diff(
    a: Dataset | Inputs,
    b: Dataset | Inputs,
    by: Literal["key", "content"] = "key",
    *,
    features: Sequence[str] | None = None,
    examples: int = 5,
) -> Diff:
    """Compare two datasets, whatever their formats and the order of their records and features.

    Args:
        a: The older data: any view, or inputs for `Dataset`. If either is mapped, joined or reads only some
            features, samples are compared, whatever their arrays' shapes and widths. Otherwise the stored
            records are.
        b: The newer data.
        by: "key" pairs records by key; of a repeated key, equal records first. TFRecord records with the
            same length and CRC in the indexes are taken as the same, unread. "content" reads everything and
            ignores keys: a record is the same if the other side has one with its SHA-256 digest.
        features: The only features to compare. By content, a record with none of them matches nothing.
        examples: How many records of each kind to name.

    Raises:
        SchemaError: By key, a record has no key. Or one of `features` is in no record.
    """
    check_choice("by", by, "key", "content")
    examples = at_least("examples", examples, 0)
    datasets = [_opened(a, b), _opened(b, a)]
    stored, names = all(is_stored(ds._view) for ds in datasets), feature_names(features or []) or None
    old, new = (Contents(ds, stored, names) for ds in datasets)
    # Their key features. By key, one that both store is compared like any other: it may have more values.
    compared = old.ignored & new.ignored if by == "key" and stored else set()
    old.ignored = new.ignored = (old.ignored | new.ignored) - compared
    changes: dict[int, list[str]] = {}
    if by == "key":
        removed, added = _by_key(old, new, changes)
    else:
        x, y = (side.digests(np.arange(side.view.length)) for side in (old, new))
        removed, added = (np.flatnonzero(~np.isin(p, q) | (p == b"")) for p, q in ((x, y), (y, x)))
    found = {"added": added, "removed": removed, "changed": np.sort(np.fromiter(changes, np.int64))}
    same = new.view.length - len(added) - len(changes)
    was_read = old.view.length and new.view.length > (len(added) if by == "key" else 0)
    seen = old.found if by == "key" else old.found & new.found
    if was_read and (unknown := [name for name in names or () if name not in seen]):
        which = "first" if unknown[0] not in old.found else "second"
        raise SchemaError(f"The {which} dataset has no feature {unknown[0]!r}. See `tfd info` for the names.")
    shown = {
        kind: [_example(old if kind == "removed" else new, p) for p in at[:examples].tolist()]
        for kind, at in (found | {"same": _same(found, min(same, examples))}).items()
    }
    for example in shown["changed"]:
        example["features"] = changes[example["position"]]
    counts = dict(collections.Counter(name for own in changes.values() for name in own).most_common())
    return Diff(len(added), len(removed), len(changes), same, counts, shown, found)


def _opened(side: Any, other: Any) -> Dataset:
    """Beside a TFDSDataset, a prepared directory is decoded too."""
    if isinstance(side, Dataset):
        return side
    is_prepared = isinstance(other, TFDSDataset) and prepared_in(locate_all(as_list(side)))
    return TFDSDataset(side) if is_prepared else Dataset(side)


def _same(found: dict[str, Positions], count: int) -> Positions:
    """Return the first `count` positions that are neither added nor changed."""
    others = np.r_[found["added"], found["changed"]]
    return np.setdiff1d(np.arange(count + len(others)), others, assume_unique=True)[:count]


def _example(side: Contents, position: int) -> dict[str, Any]:
    try:
        return {"position": position, "key": side.view.keys(np.array([position]), False)[0]}
    except SchemaError:
        return {"position": position, "key": None}


def _paired(x: NDArray[Any], y: NDArray[Any]) -> tuple[Positions, Positions]:
    """Pair equal values, each at most once, and return where the pairs are in `x` and in `y`."""
    i, j = np.argsort(x, kind="stable"), np.argsort(y, kind="stable")
    x, y = x[i], y[j]
    at = np.searchsorted(y, x) + np.arange(len(x)) - np.searchsorted(x, x)
    has = at < np.searchsorted(y, x, "right")
    return i[has], j[at[has]]


def _mostly_paired(x: NDArray[Any], y: NDArray[Any]) -> tuple[Positions, Positions]:
    """Do most of `_paired` for hashes. Sorting them with places in their low bits is quicker than argsort."""
    both = np.concatenate([x, y])
    low = np.uint64((1 << len(both).bit_length()) - 1)
    order = both & ~low
    order |= np.arange(len(both), dtype=np.uint64)
    order.sort()
    order = np.bitwise_and(order, low, out=order).view(np.int64)
    both, in_x = both[order], order < len(x)
    at = np.flatnonzero((both[:-1] == both[1:]) & in_x[:-1] & ~in_x[1:])
    return order[at], order[at + 1] - len(x)


def _unsettled(old: Contents, new: Contents) -> tuple[Positions, Positions]:
    """Return the records of each side that the indexes do not show to be in the other."""
    if old.stored and old.names is None:
        x, y = ordered_map(lambda side: marks(side.view, side.context), (old, new), 2)
        if x is not None and y is not None:
            common = min(len(x), len(y))
            moved = np.flatnonzero(x[:common] != y[:common])
            i, j = (np.r_[moved, common : len(side)] for side in (x, y))
            for pair in _mostly_paired, _paired:
                p, q = pair(x[i], y[j])
                i, j = np.delete(i, p), np.delete(j, q)
            return i, j
    return np.arange(old.view.length), np.arange(new.view.length)


def _by_key(old: Contents, new: Contents, changes: dict[int, list[str]]) -> tuple[Positions, Positions]:
    """Return the removed and the added records, and note the features that differ in the changed ones."""
    i, j = _unsettled(old, new)
    try:
        keys = [key for side, at in ((old, i), (new, j)) if len(at) for key in side.view.keys(at)]
    except SchemaError as error:
        raise SchemaError(f'{error} To compare records without keys, use by="content".') from None
    numbers: dict[str, int] = {}
    ids = np.fromiter(map(numbers.setdefault, keys, range(len(keys))), np.int64, len(keys))
    x, y = ids[: len(i)], ids[len(i) :]
    repeated = (np.bincount(x, minlength=len(ids)) > 1) | (np.bincount(y, minlength=len(ids)) > 1)
    u, v = np.flatnonzero(repeated[x]), np.flatnonzero(repeated[y])
    p, q = _paired(np.rec.fromarrays([x[u], old.digests(i[u])]), np.rec.fromarrays([y[v], new.digests(j[v])]))
    i, x, j, y = np.delete(i, u[p]), np.delete(x, u[p]), np.delete(j, v[q]), np.delete(y, v[q])
    p, q = _paired(x, y)
    for position, one, other in zip(j[q].tolist(), old.read(i[p]), new.read(j[q]), strict=True):
        if not (old.stored and old.names is None and one == other) and (names := _differing(old, one, other)):
            changes[position] = names
    return np.delete(i, p), np.delete(j, q)


def _differing(side: Contents, one: Any, other: Any) -> list[str]:
    """Name the features that differ. Their bytes decide, since a NaN is not equal to itself."""
    for thorough in False, True:
        x, y = (
            side.features(one, None if thorough else other),
            side.features(other, None if thorough else one),
        )
        names = []
        for name, value in x.items():
            if (value != (twin := y.pop(name, None)) or thorough) and dumps(value, 2) != dumps(twin, 2):
                names.append(name)
        if names or y:
            break
    return sorted([*names, *y])
