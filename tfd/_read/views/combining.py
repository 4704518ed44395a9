"""Views over several others."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.columns import common_form, concatenate, in_form, merge
from tfd._features.ragged import offsets_of
from tfd._read.columns.reading import Query
from tfd._read.views.files import Records
from tfd._read.views.gathering import Gatherer, grouped
from tfd._read.views.identity import digest
from tfd._read.views.selection import Choice, Picked, Sliced
from tfd._read.views.view import PLAIN, Context, Found, Part, Search, View, combined
from tfd._util.lazy import cached_property
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.views.view import Positions

_FEW = 16  # Up to so many positions are located sooner one by one.


class Union(Choice):
    """Subclasses say which child each sample is from."""

    @cached_property
    def _gatherer(self) -> Gatherer:
        return Gatherer(self.children)

    def one(self, position: int) -> tuple[View, int]:
        children, positions = self.route(np.array([position], np.int64))
        return self.children[children[0]], int(positions[0])

    def parts(self, positions: Positions, context: Context) -> list[Part]:
        children, inner = self.route(positions)
        parts = [
            Part(self.children[n], inner[rows], context.take(rows), rows) for n, rows in grouped(children)
        ]
        return parts or [Part(self.children[0], positions, context)]

    def read(self, positions: Positions, context: Context) -> Any:
        if self._gatherer.together and len(positions):
            batch = self._gatherer.read(*self.route(positions, context.epoch), context)
            if batch is not None:
                return batch
        if context.as_samples or self.description.is_mapped:
            # Parsed and collated columns differ in form, so beside a map all of the samples are collated.
            parts = self.parts(positions, context._replace(as_samples=True))
            readers = np.empty(len(positions), object)
            for view, own, inner, rows in parts:
                readers[rows] = iter(view.read(own, inner))
            return context.from_samples((next(reader) for reader in readers), self.description.schema)
        parts = self.parts(positions, context)
        batches = [view.read(own, inner) for view, own, inner, _ in parts]
        if form := self._form(context.encoded):
            batches = [in_form(b, form, len(part.positions)) for b, part in zip(batches, parts, strict=True)]
        places: list[Any] = [part.rows for part in parts]
        return batches[0] if len(parts) == 1 else merge(batches, places, self.description.paddings)

    def sides(self, query: Query, positions: Positions) -> list[Part]:
        return self.parts(positions, PLAIN)

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        if positions is not None and not query.cached and self._gatherer.together:
            column = self._gatherer.column(query, *self.route(positions), context)
            if column is not None:
                return column
        return super().column(query, positions, context)

    @cached_property
    def _forms(self) -> dict[frozenset[str], dict[str, Any]]:
        return {}

    def _form(self, encoded: frozenset[str]) -> dict[str, Any]:
        """Return the columns in which the children differ. They get one type, whichever a batch is from."""
        if encoded not in self._forms:
            self._check_decoded()
            nothing, context = np.empty(0, np.int64), Context(encoded=encoded)
            empty = [child.read(nothing, context) for child in self.children if child.length]
            self._forms[encoded] = common_form(empty, self.description.paddings, encoded)
        return self._forms[encoded]

    def _check_decoded(self) -> None:
        """Refuse a decoded field that a child lacks, whose empty rows a model would take for data."""
        each = [child.description for child in self.children if child.length]
        decoded = frozenset().union(*(own.decoded for own in each))
        if names := sorted({name for own in each for name in decoded - own.decoded - own.schema.keys()}):
            raise SchemaError(
                f"Only some of the combined datasets decode {' and '.join(map(repr, names))}. To give them "
                "one name, combine the datasets first and then decode, with the names joined by a semicolon, "
                'as in mix([a, b]).decode_audio({"flac;wav": op}). Or use map to give all the same fields.'
            )


class Concatenated(Union):
    def __init__(self, children: Sequence[View]) -> None:
        self.starts = offsets_of([child.length for child in children])
        identity = digest("concat", *(child.description.identity for child in children))
        super().__init__(int(self.starts[-1]), combined(identity, children), list(children))
        self.has_selections = any(isinstance(child, (Sliced, Picked)) for child in children)
        self._bounds: list[int] = self.starts.tolist()
        self._stops = self.starts[1:]

    def one(self, position: int) -> tuple[View, int]:
        child = bisect.bisect_right(self._bounds, position) - 1
        return self.children[child], position - self._bounds[child]

    def route(self, positions: Positions, epoch: int = 0) -> tuple[Positions, Positions]:
        children = self._stops.searchsorted(positions, "right")
        return children, positions - self.starts[children]

    def read(self, positions: Positions, context: Context) -> Any:
        base, *others = self._gatherer.ends[:2]
        if others or not isinstance(base, Records):
            return super().read(positions, context)
        if len(positions) > _FEW:
            return base.read(self._gatherer.locate(*self.route(positions))[1], context)
        located = []
        for at in positions.tolist():
            view: Any = self
            while view is not base:
                view, at = view.one(at)
            located.append(at)
        return base.read(np.array(located, np.int64), context)

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        if positions is not None:
            return super().column(query, positions, context)
        return concatenate([child.column(query, None, context) for child in self.children], query.name)

    def find(self, search: Search) -> Found:
        found, is_repeated = np.full(len(search.keys), -1), False
        for child, start in zip(self.children, self._bounds, strict=False):
            inner, repeats = search.within(child)
            is_repeated |= repeats or bool(((inner >= 0) & (found >= 0)).any())
            found = np.where(inner < 0, found, start + inner)
        return Found(found, is_repeated)
