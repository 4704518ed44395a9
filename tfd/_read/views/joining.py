"""The view that adds the features of another node, by key."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.collate import merge
from tfd._features.ragged import Ragged, as_array, unchecked_ragged
from tfd._features.sparse import Sparse, spread
from tfd._read.columns.reading import Query
from tfd._read.columns.shaping import end_to_end
from tfd._read.table import Table
from tfd._read.views.node import EpochSeed, Node, Wrapper, digest, traits_of
from tfd._read.views.tabular import Tabular
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.requests import Extents
    from tfd._read.views.node import Positions

_KEYS_AT_ONCE = 1 << 12


class Joined(Wrapper):
    """The parent's samples, each with the features of `other`'s sample of the same key, which win.

    Where `other` has no value, a join that `keeps` gives the parent's own, and otherwise there is a null.
    """

    def __init__(self, parent: Node, other: Node, keeps: bool) -> None:
        super().__init__(parent)
        self.other, self.keeps = other, keeps
        self.traits = traits_of([parent, other])
        self._identity = digest("join", parent.identity(), other.identity())

    def matches(self, positions: Positions) -> Positions:
        """Return where the samples are in `other`, or -1."""
        if len(positions) > _KEYS_AT_ONCE:
            parts = np.array_split(positions, len(positions) // _KEYS_AT_ONCE + 1)
            return np.concatenate([self.matches(part) for part in parts])
        keys = self.parent.keys(positions)
        found = self.other.find(keys)
        if not self.keeps and len(found) and found.min() < 0:
            raise SchemaError(
                f"The key {keys[int(found.argmin())]!r} is in the first dataset of a join, but not in the "
                'second. To leave such samples out, pass on_missing="skip"; to keep them, "keep".'
            )
        return found

    def _has(self, name: str, rows: Positions) -> NDArray[np.bool_]:
        """Return which of these matches have a value."""
        return (rows >= 0) & ~self.other.is_null(name, rows) if isinstance(self.other, Tabular) else rows >= 0

    def _null(self, name: str, like: Any, position: int) -> Any:
        """Return a column like this one, of one row that stands for no value."""
        if isinstance(like, Ragged):
            return unchecked_ragged(like.values[:0], np.zeros(2, like.offsets.dtype))
        if isinstance(like, Sparse):
            return spread(like[:0], np.zeros(1, bool))
        if isinstance(like, np.ndarray) and like.dtype.kind in "fcmMO":
            return np.full((1, *like.shape[1:]), None, like.dtype)  # NaN, NaT or None.
        raise SchemaError(
            f"The join has no {name!r} for the key {self.key(position)!r}, and its type has no NaN. "
            'Fill the gaps, make it a float, or leave out absent keys with on_missing="skip".'
        )

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterator[Any]:
        rows = self.matches(positions)
        if not self.keeps and not isinstance(self.other, Tabular):
            pairs = self.parent.samples(positions, epoch_seed), self.other.samples(rows, epoch_seed)
            return (_dict(own) | _dict(new) for own, new in zip(*pairs, strict=True))
        theirs = iter(self.other.samples(rows[rows >= 0], epoch_seed.take(rows >= 0)))
        like = _dict(self.other.batch(_read(rows)[:1], EpochSeed()))
        has = {name: self._has(name, rows) for name in like}

        def united(number: int, own: dict[str, Any]) -> dict[str, Any]:
            sample = own | (_dict(next(theirs)) if rows[number] >= 0 else {})
            for name, present in has.items():
                if self.keeps and name in own:
                    sample[name] = _in_form_of(own[name], sample[name]) if present[number] else own[name]
                elif not present[number]:
                    sample[name] = self._null(name, like[name], int(positions[number]))[0]
            return sample

        return (united(n, _dict(own)) for n, own in enumerate(self.parent.samples(positions, epoch_seed)))

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        batch, rows = dict(_dict(self.parent.batch(positions, epoch_seed))), self.matches(positions)
        seed = epoch_seed.take(rows >= 0) if (rows >= 0).any() else EpochSeed()
        for name, column in _dict(self.other.batch(_read(rows), seed)).items():
            has, places = self._has(name, rows), np.cumsum(rows >= 0) - 1
            if self.keeps and name in batch and len(rows):
                # Also when nothing is missing, so that all batches have one type.
                order = np.where(has, len(rows) + places, np.arange(len(rows)))
                column = self._rows_of(name, [batch[name], column], order)
            elif not has.all():
                null = self._null(name, column, int(positions[has.argmin()]))
                column = self._rows_of(name, [null, column], np.where(has, 1 + places, 0))
            batch[name] = column
        return batch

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

    def column(self, query: Query, positions: Positions | None) -> Any:
        if not self.other.stores(name := query.name):
            return self.parent.column(query, positions)
        chosen = np.arange(self.length) if positions is None else positions
        rows = self.matches(chosen)
        column, has = self.other.column(query, _read(rows)), self._has(name, rows)
        if has.all():
            return column
        gaps = np.zeros(len(rows), np.int64)
        if self.keeps and self.parent.stores(name):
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


def _in_form_of(own: Any, value: Any) -> Any:
    """Make a single value a row of one, where it replaces a row."""
    is_row = isinstance(own, np.ndarray) and own.ndim == 1
    return as_array([value]) if is_row and isinstance(value, (bytes, np.generic)) else value


def _dict(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise SchemaError("join needs samples that are dicts. Apply map after the join.")
    return fields
