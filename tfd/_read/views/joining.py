"""The view that adds the features of another view, by key."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.columns import absent_rows, concatenate, merge, spread
from tfd._features.ragged import Ragged, as_array
from tfd._read.columns.reading import Query
from tfd._read.views.identity import digest
from tfd._read.views.key_index import key_text
from tfd._read.views.keys import values_as_keys
from tfd._read.views.presence import stores
from tfd._read.views.tabular import Tabular
from tfd._read.views.tracing import key_of
from tfd._read.views.view import PLAIN, Context, Part, View, combined, evenly, find, in_chunks
from tfd._util.lazy import cached_property
from tfd._util.sharing import Shared
from tfd.errors import CorruptDataError, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.views.view import Positions

    Mask = NDArray[np.bool_]

_RECORDS_SEEN = 32
_SETTING = "the second side and on= of join (in tfd 0.2, on= never named a feature: call that column key)"


class Joined(View):
    """The parent's samples, each with the features of `other`'s sample of the same key, which win.

    Where `other` has no value, a join that `keeps` gives the parent's own, and otherwise there is a null.
    With `on`, that feature of the parent's stands for its keys.
    """

    no_record = "A joined sample is two records. Read their bytes from the datasets that it joins."

    def __init__(self, parent: View, other: View, keeps: bool, on: str | None = None) -> None:
        own, theirs = parent.description, other.description
        identity = digest("join", own.identity, theirs.identity, *([on] if on else []))
        description = combined(identity, [parent, other]).changed(_SETTING, splits=own.splits)
        super().__init__(parent.length, description, [parent, other])
        self.parent, self.other, self.keeps, self.on = parent, other, keeps, on
        self.random_stream = ("join", identity) if theirs.random_layers else None
        self._rows = None if on is None else Shared(matches_of(parent, other, on))
        self._is_uneven = theirs.is_uneven and not theirs.is_mapped

    def keys(self, positions: Positions, strict: bool = True) -> list[Any]:
        return self.parent.keys(positions, strict)

    def matches(self, positions: Positions) -> Positions:
        """Return where the samples are in `other`, or -1."""
        if self._rows is not None:
            found = self._rows.array[positions]
        else:
            chunks = (self.parent.keys(positions[rows]) for rows in in_chunks(len(positions)))
            found = np.concatenate([positions[:0], *(find(self.other, keys) for keys in chunks)])
        if not self.keeps and len(found) and found.min() < 0:
            raise SchemaError(
                f"The key {joining_key(self.parent, self.on, int(positions[found.argmin()]))!r} is in the "
                "first dataset of a join, but not in the second. To leave such samples out, pass "
                'on_missing="skip"; to keep them, "keep".'
            )
        return found

    def parts(self, positions: Positions, context: Context) -> list[Part]:
        parts = [Part(self.parent, positions, context)]
        if self.other.description.tables:
            rows = np.flatnonzero((found := self.matches(positions)) >= 0)
            parts.append(Part(self.other, found[rows], context.take(rows), rows))
        return parts

    @cached_property
    def _usual(self) -> dict[str, Any]:
        """Empty columns of the features that some matches have. Without a spec, only records can tell."""
        positions = evenly(self.length, _RECORDS_SEEN)
        found = self._rows.array[positions] if self._rows else find(self.other, self.parent.keys(positions))
        usual: dict[str, Any] = {}
        for one in np.append(np.unique(found[found >= 0]), [0] * bool((found < 0).all())).astype(np.int64)[
            :, None
        ]:
            context = Context(failures=[])
            try:
                usual = _empty(_dict(self.other.read(one, context))) | usual
            except Exception as error:  # A bad sample is reported by the batch that has it.
                if not isinstance(error, (CorruptDataError, SchemaError)) and not context.failures:
                    raise
            if usual and not self._is_uneven:
                break
        return usual

    def _has(self, name: str, found: Positions) -> Mask:
        """Return which of these matches have a value, as far as is known without reading them."""
        return (
            (found >= 0) & ~self.other.is_null(name, found) if isinstance(self.other, Tabular) else found >= 0
        )

    def _with_nulls(self, name: str, column: Any, has: Mask, positions: Positions) -> Any:
        """Spread a column over the rows that have a value."""
        if has.all():
            return column
        if isinstance(column, dict | tuple) or (
            isinstance(column, np.ndarray) and column.dtype.kind not in "fcmMO"
        ):
            key = joining_key(self.parent, self.on, int(positions[has.argmin()]))
            raise SchemaError(
                f"The join has no {name!r} for the key {key!r}, and its type has no NaN. Fill the gaps, make "
                'it a float, or leave out absent keys with on_missing="skip".'
            )
        return spread(column, has)  # With NaN, NaT or None.

    def read(self, positions: Positions, context: Context) -> Any:
        found = self.matches(positions)
        own = self.parent.read(positions, context)
        theirs = self.other.read(found[found >= 0], context.take(found >= 0))
        if context.as_samples:
            return self._samples(positions, found, own, iter(theirs))
        batch, theirs = dict(_dict(own)), _dict(theirs)
        usual = self._usual if self._is_uneven or not theirs else {}
        for name, column in (usual | theirs).items():
            has = self._has(name, found) & (name in theirs)
            if self._is_uneven and name in theirs:
                has[found >= 0] = ~absent_rows(column)
            if name in theirs and not has[found >= 0].all():
                column = column[has[found >= 0]]
            if self._is_uneven and name in batch:
                batch[name] = self._overlaid(name, batch[name], column, has)
            elif (
                self.keeps and name in batch
            ):  # Also when nothing is missing, so that all batches have one type.
                batch[name] = _replaced(name, batch[name], column, has, self.description.paddings)
            else:
                batch[name] = self._with_nulls(name, column, has, positions)
        return batch

    def sample(self, position: int, context: Context) -> Any:
        found = self.matches(positions := np.array([position], np.int64))
        theirs = (self.other.sample(match, context) for match in found.tolist())
        return next(self._samples(positions, found, [self.parent.sample(position, context)], theirs))

    def _samples(
        self, positions: Positions, found: Positions, given: Any, theirs: Iterator[Any]
    ) -> Iterator[Any]:
        usual = self._usual if self.keeps or isinstance(self.other, Tabular) else {}
        has = {name: self._has(name, found) for name in usual}
        for number, own in enumerate(map(_dict, given)):
            new = _dict(next(theirs)) if found[number] >= 0 else {}
            sample = own | new
            for name in own.keys() & new.keys() if self.keeps or self._is_uneven else ():
                sample[name] = _in_form_of(own[name], new[name], self._is_uneven)
            for name in (name for name, present in has.items() if not present[number]):
                if self.keeps and name in own:
                    sample[name] = own[name]
                else:
                    sample[name] = self._with_nulls(
                        name, usual[name], np.zeros(1, bool), positions[[number]]
                    )[0]
            yield sample

    def _overlaid(self, name: str, own: Any, new: Any, has: Mask) -> Any:
        """Replace some rows of the parent's column. It keeps its type, as a batch may replace none."""
        if not has.any():
            return own
        values, paddings = new.values if isinstance(new, Ragged) else new, self.description.paddings
        fits = type(new) is not tuple and getattr(own, "dtype", None) == values.dtype and name not in paddings
        if fits and isinstance(own, np.ndarray):
            lengths = new.lengths if isinstance(new, Ragged) else np.ones(1)
            fits = isinstance(values, np.ndarray) and bool((lengths == math.prod(own.shape[1:])).all())
            new = values.reshape(-1, *own.shape[1:]) if fits else new
        if not fits and not has.all():
            raise SchemaError(
                f"Only some of the joined records have {name!r}, and in another type or shape than the first "
                "dataset has. Open both with the same spec for it, or leave it out of one with features=."
            )
        return _replaced(name, own, new, has, {}) if fits else new

    def _theirs(self, query: Query, positions: Positions | None) -> tuple[Positions, Mask, bool] | None:
        """If `other` stores a column: the matches, which have it, and whether the parent has the rest."""
        along = (*query.along, query) if query.cached else ()  # Asking who stores it may take a pass.
        choices = query.name.split(";") if query.header else [query.name]
        if not (theirs := [each for each in choices if stores(self.other, each, along)]):
            return None
        found = self.matches(np.arange(self.length) if positions is None else positions)
        has = self._has(theirs[0], found)
        gives_way = (self.keeps or self._is_uneven) and any(stores(self.parent, n, along) for n in choices)
        if gives_way and self._is_uneven:
            lengths = [self.other.column(Query(n, "lengths", default=-1), found[found >= 0]) for n in theirs]
            has[found >= 0] = np.max(lengths, axis=0) >= 0
        return found, has, gives_way

    def sides(self, query: Query, positions: Positions) -> list[Part]:
        found, has, _ = self._theirs(query, positions) or (positions, positions < 0, True)
        own, theirs = np.flatnonzero(~has), np.flatnonzero(has)
        return [Part(self.parent, positions[own], PLAIN, own), Part(self.other, found[has], PLAIN, theirs)]

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        if (theirs := self._theirs(query, positions)) is None:
            return self.parent.column(query, positions, context)
        positions = np.arange(self.length) if positions is None else positions
        name, (found, has, gives_way) = query.name, theirs
        column = self.other.column(query, found[has], context.take(has))
        if has.all():
            return column
        if gives_way:
            rest = self.parent.column(query, positions[~has], context.take(~has))
        elif query.default is not None or query.measure == "lengths":
            rest = as_array([0 if query.default is None else query.default]).repeat((~has).sum(), axis=0)
        else:
            return self._with_nulls(name, column, has, positions)
        return concatenate([rest, column], name)[has.argsort(kind="stable").argsort()]


def _empty(column: Any) -> Any:
    return {name: _empty(each) for name, each in column.items()} if isinstance(column, dict) else column[:0]


def _replaced(name: str, own: Any, new: Any, has: Mask, paddings: dict[str, Any]) -> Any:
    """Return a column with the rows of `new` where `has` is true. Its type is one for both."""
    if isinstance(own, dict) or isinstance(new, dict):
        kept = {key: column[~has] for key, column in _dict(own).items()}
        return merge([kept, _dict(new)], [np.flatnonzero(~has), np.flatnonzero(has)], paddings)
    order = np.where(has, len(own) + np.cumsum(has) - 1, np.arange(len(own)))
    return concatenate([own, new], name, paddings.get(name), keep_empty=True)[order]


def _in_form_of(own: Any, value: Any, is_flat: bool) -> Any:
    """Make a single value a row of one where it replaces a row, and give flat values the shape of `own`."""
    if isinstance(value, (bytes, np.generic)):
        return as_array([value]) if isinstance(own, np.ndarray) and own.ndim == 1 else value
    if not is_flat or not isinstance(own, (bytes, np.generic, np.ndarray)) or len(value) != np.size(own):
        return value
    return value[0] if np.ndim(own) == 0 else np.reshape(value, np.shape(own))


def _dict(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise SchemaError("join needs samples that are dicts. Apply map after the join.")
    return fields


def joining_key(view: View, on: str | None, position: int) -> str:
    if on is None:
        return key_of(view, position)
    return key_text(values_as_keys(view, on, "join", np.array([position], np.int64))[0])


def matches_of(view: View, other: View, on: str | None) -> Positions:
    """Return where each sample's key, or its value of `on`, is in `other`, or -1."""
    values = None if on is None else values_as_keys(view, on, "join")
    found = np.empty(view.length, np.int64)
    for positions in in_chunks(view.length):
        found[positions] = find(other, view.keys(positions) if values is None else values[positions].tolist())
    return found
