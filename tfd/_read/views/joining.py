"""The view that adds the features of another node, by key."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.collate import merge
from tfd._features.ragged import ABSENT, Ragged, absent_rows, as_array
from tfd._features.sparse import Sparse, spread
from tfd._read.columns.reading import Query
from tfd._read.columns.shaping import end_to_end
from tfd._read.table import Table
from tfd._read.views.node import EpochSeed, Node, Wrapper, digest, in_chunks, traits_of, walk
from tfd._read.views.presence import evenly
from tfd._read.views.tabular import Tabular
from tfd._util.sharing import Shared
from tfd.errors import Error, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.requests import Extents
    from tfd._read.views.node import Positions

_KEYS_AT_ONCE = 1 << 12
_RECORDS_SEEN = 64


class Joined(Wrapper):
    """The parent's samples, each with the features of `other`'s sample of the same key, which win.

    Where `other` has no value, a join that `keeps` gives the parent's own, and otherwise there is a null.
    With `on`, that feature of the parent's stands for its keys.
    """

    settings = "the second side and on= of join (in tfd 0.2, on= never named a feature: call that column key)"

    def __init__(self, parent: Node, other: Node, keeps: bool, on: str | None = None) -> None:
        super().__init__(parent)
        self.other, self.keeps, self.on = other, keeps, on
        self.traits = traits_of([parent, other])._replace(splits=parent.splits())
        self._identity = digest("join", parent.identity(), other.identity(), *([on] if on else []))
        self._rows = None if on is None else Shared(matches_of(parent, other, on))
        # Without a spec, each record has features of its own.
        self._is_uneven = not other.is_mapped() and any(
            getattr(each, "reads_all", False) for each in walk(other)
        )

    def random_stream(self) -> Hashable:
        return ("join", self.identity()) if self.other.random_layers() else None

    def matches(self, positions: Positions) -> Positions:
        """Return where the samples are in `other`, or -1."""
        if self._rows is not None:
            found = self._rows.array[positions]
        else:
            parts = np.array_split(positions, len(positions) // _KEYS_AT_ONCE + 1)
            found = np.concatenate([self.other.find(self.parent.keys(part)) for part in parts])
        if not self.keeps and len(found) and found.min() < 0:
            raise SchemaError(
                f"The key {self.joining_key(int(positions[found.argmin()]))!r} is in the first dataset of a "
                'join, but not in the second. To leave such samples out, pass on_missing="skip"; to keep '
                'them, "keep".'
            )
        return found

    def joining_key(self, position: int) -> str:
        return joining_key(self.parent, self.on, position)

    @functools.cached_property
    def _usual(self) -> dict[str, Any]:
        """Empty columns of the features that some records of `other` have, whichever a batch needs."""
        with contextlib.suppress(Error):  # The batches that have such a record will say so.
            batch = self.other.batch(evenly(self.other.length, _RECORDS_SEEN), EpochSeed())
            return {name: column[:0] for name, column in batch.items() if not isinstance(column, dict)}
        return {}

    def _has(self, name: str, rows: Positions, column: Any = None) -> NDArray[np.bool_]:
        """Return which of these matches have a value. `column` is what was read for them."""
        has = rows >= 0
        if isinstance(self.other, Tabular):
            has &= ~self.other.is_null(name, rows)
        elif self._is_uneven and column is not None and has.any():
            has[rows >= 0] = ~_absent(column)
        return has

    def _null(self, name: str, like: Any, position: int) -> Any:
        """Return a column like this one, of one row that stands for no value."""
        if isinstance(like, Ragged):
            return absent_rows(like, 1)
        if isinstance(like, Sparse):
            return spread(like[:0], np.zeros(1, bool))
        if isinstance(like, np.ndarray) and like.dtype.kind in "fcmMO":
            return np.full((1, *like.shape[1:]), None, like.dtype)  # NaN, NaT or None.
        raise SchemaError(
            f"The join has no {name!r} for the key {self.joining_key(position)!r}, and its type has no NaN. "
            'Fill the gaps, make it a float, or leave out absent keys with on_missing="skip".'
        )

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterator[Any]:
        rows = self.matches(positions)
        theirs = iter(self.other.samples(rows[rows >= 0], epoch_seed.take(rows >= 0)))
        like = {}
        if self.keeps or isinstance(self.other, Tabular):
            like = self._usual if self._is_uneven else _dict(self.other.batch(_read(rows)[:1], EpochSeed()))
        has = {name: self._has(name, rows) for name in like}

        def united(number: int, own: dict[str, Any]) -> dict[str, Any]:
            new = _dict(next(theirs)) if rows[number] >= 0 else {}
            sample = own | new
            for name in own.keys() & new.keys() if self.keeps or self._is_uneven else ():
                sample[name] = _in_form_of(own[name], new[name], self._is_uneven)
            for name, present in has.items():
                if not present[number]:
                    is_kept = self.keeps and name in own
                    sample[name] = (
                        own[name] if is_kept else self._null(name, like[name], int(positions[number]))[0]
                    )
            return sample

        return (united(n, _dict(own)) for n, own in enumerate(self.parent.samples(positions, epoch_seed)))

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        batch, rows = dict(_dict(self.parent.batch(positions, epoch_seed))), self.matches(positions)
        seed = epoch_seed.take(rows >= 0) if (rows >= 0).any() else EpochSeed()
        theirs = _dict(self.other.batch(rows[rows >= 0] if self._is_uneven else _read(rows), seed))
        for name, column in ((self._usual if self._is_uneven else {}) | theirs).items():
            has = self._has(name, rows, column) if name in theirs else np.zeros(len(rows), bool)
            places = np.cumsum(rows >= 0) - 1
            if self._is_uneven and name in batch:
                column = self._overlaid(name, batch[name], column[places[has]], has)
            elif self.keeps and name in batch and len(rows):
                # Also when nothing is missing, so that all batches have one type.
                order = np.where(has, len(rows) + places, np.arange(len(rows)))
                column = self._rows_of(name, [batch[name], column], order)
            elif not has.all():
                null = self._null(name, column, int(positions[has.argmin()]))
                column = self._rows_of(name, [null, column], np.where(has, 1 + places, 0))
            batch[name] = column
        return batch

    def _overlaid(self, name: str, own: Any, new: Any, has: NDArray[np.bool_]) -> Any:
        """Replace some rows of the parent's column. It keeps its type, as a batch may replace none."""
        if not has.any():
            return own
        values = new.values if isinstance(new, Ragged) else new
        fits = getattr(own, "dtype", None) == values.dtype
        if fits and isinstance(own, np.ndarray) and name not in self.paddings():
            lengths = new.lengths if isinstance(new, Ragged) else np.ones(1)
            fits = isinstance(values, np.ndarray) and bool((lengths == math.prod(own.shape[1:])).all())
            new = values.reshape(-1, *own.shape[1:]) if fits else new
        if fits and (name not in self.paddings() or isinstance(new, np.ndarray)):
            return self._rows_of(
                name, [own, new], np.where(has, len(own) + np.cumsum(has) - 1, np.arange(len(own)))
            )
        if not has.all():
            raise SchemaError(
                f"Only some of the joined records have {name!r}, and in another type or shape than the first "
                "dataset has. Open both with the same spec for it, or leave it out of one with features=."
            )
        return new

    def _rows_of(self, name: str, columns: list[Any], order: Positions, pads: bool = True) -> Any:
        """Put two columns end to end, and take some rows."""
        is_nested = any(
            isinstance(c, (dict, Sparse)) or isinstance(getattr(c, "values", 0), Ragged) for c in columns
        )
        if is_nested or (pads and name in self.paddings()):
            return merge([{name: c} for c in columns], list(map(len, columns)), order, self.paddings())[name]
        return end_to_end(columns, name)[order]

    def extents(
        self, positions: Positions, steps: Positions, epoch_seed: EpochSeed
    ) -> Iterator[tuple[Table, Extents]]:
        yield from self.parent.extents(positions, steps, epoch_seed)
        if self.other.tables():
            rows = self.matches(positions)
            yield from self.other.extents(rows[rows >= 0], steps[rows >= 0], epoch_seed.take(rows >= 0))

    def stores(self, name: str) -> bool:
        return self.other.stores(name) or self.parent.stores(name)

    def has(self, query: Query) -> bool:
        return (self.other.stores(query.name) and self.other.has(query)) or self.parent.has(query)

    def column(self, query: Query, positions: Positions | None) -> Any:
        if not self.other.stores(name := query.name):
            return self.parent.column(query, positions)
        chosen = np.arange(self.length) if positions is None else positions
        rows = self.matches(chosen)
        if gives_way := self._is_uneven and self.parent.stores(name):
            lengths = self.other.column(Query(name, "lengths", default=-1), rows[rows >= 0])
            rows[np.flatnonzero(rows >= 0)[lengths < 0]] = -1
            if rows.max(initial=-1) < 0:
                return self.parent.column(query, positions)
        column, has = self.other.column(query, _read(rows)), self._has(name, rows)
        if has.all():
            return column
        gaps = np.zeros(len(rows), np.int64)
        if gives_way or (self.keeps and self.parent.stores(name)):
            rest, gaps = self.parent.column(query, chosen[~has]), np.cumsum(~has) - 1
        elif query.default is not None:
            rest = as_array([query.default])
        elif query.measure == "lengths":
            rest = np.zeros(1, np.int64)
        else:
            rest = self._null(name, column, int(chosen[has.argmin()]))
        order = np.where(has, len(rest) + np.cumsum(rows >= 0) - 1, gaps)
        return self._rows_of(name, [rest, column], order, pads=False)  # A stored column is never padded.

    def origins(self, position: int) -> list[tuple[str, str]]:
        match = int(self.matches(np.array([position], np.int64))[0])
        return self.parent.origins(position) + (self.other.origins(match) if match >= 0 else [])

    def raw(self, position: int) -> bytes:
        raise SchemaError("A joined sample is two records. Read their bytes from the datasets that it joins.")


def _read(rows: Positions) -> Positions:
    """Return the matches to read. If all are missing, any one tells the names and types of the features."""
    found = rows[rows >= 0]
    return found if len(found) or not len(rows) else np.zeros(1, np.int64)


def _absent(column: Any) -> NDArray[np.bool_]:
    """Return which rows of a column that was read without a spec stand for no value."""
    if isinstance(column, Ragged) and column.missing is not None:
        return np.asarray(column.missing == ABSENT)
    if isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1:
        return np.array([item is None for item in column], bool)
    return np.zeros(len(column), bool)


def _in_form_of(own: Any, value: Any, is_flat: bool) -> Any:
    """Make a single value a row of one where it replaces a row, and give flat values the shape of `own`."""
    if isinstance(value, (bytes, np.generic)):
        return as_array([value]) if isinstance(own, np.ndarray) and own.ndim == 1 else value
    if not is_flat or not isinstance(own, (bytes, np.generic, np.ndarray)) or len(value) != np.size(own):
        return value
    return value[0] if np.ndim(own) == 0 else np.reshape(value, np.shape(own))


def _joining_values(node: Node, on: str, positions: Positions | None) -> NDArray[Any]:
    column = node.column(Query(on), positions)
    is_single = isinstance(column, np.ndarray) and column.size == len(column) and column.dtype.kind in "iuO"
    if len(column) and not is_single:
        raise SchemaError(f"join needs one text or integer in each sample's {on!r}. Name another feature.")
    return np.reshape(column, -1) if len(column) else np.empty(0, np.int64)


def joining_key(node: Node, on: str | None, position: int) -> str:
    if on is None:
        return node.key(position)
    (value,) = _joining_values(node, on, np.array([position], np.int64))
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)


def matches_of(node: Node, other: Node, on: str | None) -> Positions:
    """Return where each sample's key, or its value of `on`, is in `other`, or -1."""
    values = None if on is None else _joining_values(node, on, None)
    found = np.empty(node.length, np.int64)
    for positions in in_chunks(node.length):
        found[positions] = other.find(node.keys(positions) if values is None else values[positions].tolist())
    return found


def _dict(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise SchemaError("join needs samples that are dicts. Apply map after the join.")
    return fields
