"""Fills packed rows with the tokens that their segments name."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.ragged import Ragged
from tfd._read.columns.pieces import Pieces
from tfd._read.table import Table
from tfd._read.views.gathering import grouped
from tfd._read.views.long_documents import Long
from tfd._read.views.tokens import Tokens
from tfd._read.views.tracing import describe
from tfd._read.views.view import PLAIN, Context, View
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.requests import Extents
    from tfd._read.views.view import Positions

ADDED = "segment_ids", "positions"


class RowReader:
    """Reads only what is needed of the parent's `long` documents, and the others whole."""

    def __init__(self, parent: View, features: Sequence[Tokens], length: int, long: Long) -> None:
        self.parent, self.features, self.length, self.long = parent, features, length, long

    def _divide(self, documents: Positions) -> tuple[Any, list[list[tuple[Any, Positions, Positions]]]]:
        """Return the segments of short documents, and by feature each store with its segments and records."""
        known, stores, records = self.long
        at = known.searchsorted(documents)
        if not len(known) or not (is_long := known.take(at, mode="clip") == documents).any():
            return slice(None), [[]] * len(self.features)
        long, at = np.flatnonzero(is_long), at[is_long]
        return ~is_long, [
            [(own[rows[0]], long[rows], places[rows]) for _, rows in grouped(np.array(list(map(id, own))))]
            for own, places in zip(stores[at].T, records[at].T, strict=True)
        ]

    def read(self, rows: Ragged, context: Context) -> Any:
        short, divided = self._divide(named := rows.values["document"])
        owners, batch = np.empty(len(named), np.int64), {}
        documents, owners[short] = np.unique(named[short], return_inverse=True)
        for tokens, stores in zip(self.features, divided, strict=True):
            segments, count, parts = rows.values.copy(), len(documents), []
            if count or not stores:
                if (whole := tokens.read(self.parent, documents, Context(reads=context.reads))) is None:
                    raise self._unplanned(tokens, documents)
                parts.append(whole)
            for store, own, records in stores:  # The pieces around a segment stand in for its document.
                part, skipped = store.read(records, segments[own], context.reads)
                segments["start"][own] -= skipped.astype(np.uint32)
                owners[own], count = count + np.arange(len(own)), count + len(own)
                parts.append(part)
            values, offsets = parts[0].values, parts[0].offsets
            if len(parts) > 1:
                values = np.concatenate([part.values for part in parts])
                offsets = np.concatenate([[0], *(part.lengths for part in parts)]).cumsum()
            filled = _core.fill_rows(
                segments, rows.offsets, self.length, values, offsets, owners, tokens.pad, tokens.eos
            )
            if filled is None:
                raise self._unplanned(tokens, named)
            batch[tokens.name] = filled[0].view(tokens.dtype).reshape(len(rows), self.length, *tokens.shape)
        assert filled is not None
        batch |= {name: flat.reshape(-1, self.length) for name, flat in zip(ADDED, filled[1:], strict=True)}
        return context.from_columns(batch, len(rows))

    def _unplanned(self, tokens: Tokens, documents: Positions) -> SchemaError:
        return SchemaError(
            f"{tokens.name!r} has another type or length than was planned for, in the batch of "
            f"{describe(self.parent, int(documents.min()), PLAIN)}. Give all samples one type, and pack "
            "again."
        )

    def extents(
        self, segments: NDArray[Any], steps: Positions, context: Context
    ) -> Iterator[tuple[Table, Extents]]:
        """The steps are in order. A document that is read whole is kept once, from its first step on."""
        short, divided = self._divide(segments["document"])
        documents, firsts = np.unique(segments["document"][short], return_index=True)
        yield from self.parent.extents(documents, steps[short][firsts], context)
        for store, own, records in itertools.chain(*divided):
            if isinstance(store, Pieces):
                yield store.table, store.extents(records, segments[own], steps[own])
