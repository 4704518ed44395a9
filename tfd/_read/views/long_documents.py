"""Finds where a packed row can read its part of a long document, and nothing more of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._features.ragged import Ragged, offsets_of, unchecked_ragged
from tfd._index.companion import Companion
from tfd._index.container import ContainerWriter
from tfd._index.stamps import Stamp, current_stamps
from tfd._read.columns.pieces import Pieces, can_divide
from tfd._read.views.files import Records
from tfd._read.views.identity import digest
from tfd._read.views.tokens import Tokens
from tfd._read.views.view import PLAIN, View
from tfd._util.cancel import check_cancelled
from tfd.errors import CorruptDataError, SchemaError, StaleIndexError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.views.view import Positions

VERSION = 1

_COPIES_KEPT = 16


class Long(NamedTuple):
    """Some documents, sorted. For each and each feature: its `Pieces` or `Copied`, and its record there."""

    documents: Positions
    stores: NDArray[Any]
    records: Positions


class Copied:
    """The tokens of some records that cannot be read in part, such as JSON, decoded once into a file."""

    def __init__(self, leaf: Records, tokens: Tokens, wanted: Positions) -> None:
        self._arguments, self.dtype, table = (leaf, tokens, wanted), tokens.dtype, leaf.table
        self.size = tokens.width * tokens.dtype.itemsize

        def write(out: ContainerWriter) -> list[Stamp]:
            companion.keep_newest(_COPIES_KEPT - 1)
            stamps, sizes = current_stamps(table.config.paths), np.zeros(len(wanted), np.int64)

            def documents() -> Iterator[NDArray[Any]]:
                for at, one in enumerate(wanted[:, None]):
                    check_cancelled()
                    with contextlib.suppress(CorruptDataError, SchemaError):  # Its rows will report it.
                        if (whole := tokens.read(leaf, one, PLAIN)) is not None:
                            sizes[at] = whole.offsets[-1]
                            yield whole.values.view(np.uint8)

            out.add("values", documents())
            out.add("records", [wanted[sizes > 0]])
            out.add("starts", [offsets_of(sizes[sizes > 0])])
            return stamps

        # Unchecked records must not pass for checked ones later.
        form = repr((leaf.decoding(tokens.query), tokens.form[:4], table.access.verify))
        recipe = digest(VERSION, leaf.description.identity, form, wanted.tolist())
        companion = Companion(table.config, table.index, "tokens", recipe, write)
        file = companion.open(verify=True)
        self.records, self._starts = file.array("records", "<i8"), file.array("starts", "<i8")
        self._values = file.array("values", "u1")

    def __reduce__(self) -> tuple[Any, ...]:
        return Copied, self._arguments

    def read(self, records: Positions, segments: NDArray[Any], reads: Any) -> tuple[Ragged, Positions]:
        """As `Pieces.read`."""
        at, skipped = self.records.searchsorted(records), segments["start"].astype(np.int64)
        starts = self._starts[at] + skipped
        stops = np.minimum(starts + segments["size"], self._starts[at + 1])  # An eos is not stored.
        parts = [self._values[a:b] for a, b in zip(starts * self.size, stops * self.size, strict=True)]
        return unchecked_ragged(np.concatenate(parts).view(self.dtype), offsets_of(stops - starts)), skipped


def long_documents(view: View, features: Sequence[Tokens], documents: Positions) -> Long:
    """Return those of the documents whose features can all be read in part."""
    records = np.full((len(documents), len(features)), -1)
    stores = np.empty(records.shape, object)
    for number, tokens in enumerate(features if len(documents) else ()):
        found: dict[Records, list[Positions]] = {}
        for leaf, places in _origins(view, tokens, np.arange(len(documents)), documents):
            found.setdefault(leaf, []).append(places)
        for leaf, each in found.items():
            rows, own = np.concatenate(each, axis=1)
            query = leaf.stored_as(tokens.query._replace(measure="lengths"))
            is_plain = type(leaf) is Records and can_divide(query[0], tokens.dtype)
            for in_place in [True] * is_plain + [False]:
                try:
                    store = (
                        Pieces(leaf.table, query[0], tokens.dtype, tokens.shape)
                        if in_place
                        else Copied(leaf, tokens, np.unique(own))
                    )
                except StaleIndexError:
                    if leaf.table.config.build != "never":
                        raise
                    continue
                has = np.isin(own, store.records)
                stores[rows[has], number], records[rows[has], number] = store, own[has]
                rows, own = rows[~has], own[~has]
                if not len(rows):
                    break
    kept = np.flatnonzero((records >= 0).all(axis=1))
    return Long(documents[kept], stores[kept], records[kept])


def _origins(view: View, tokens: Tokens, rows: Positions, at: Positions) -> Iterator[tuple[Records, Any]]:
    """Follow `column` down to the files. Yield each leaf, with its `rows` above their records."""
    if isinstance(view, Records):
        yield view, np.stack([rows, at])
    for part in view.sides(tokens.query, at):
        if len(part.positions):
            yield from _origins(part.view, tokens, rows[part.rows], part.positions)
