"""The view that packs documents into rows of one length.

The rows that a seed gives are a stored format: never change them, nor the constants here.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._features.collate import Field
from tfd._features.ragged import Ragged, offsets_of, unchecked_ragged
from tfd._index.companion import Companion
from tfd._index.container import ContainerWriter
from tfd._order.shuffles import derive
from tfd._read.columns.reading import Query
from tfd._read.table import Table
from tfd._read.views.identity import digest
from tfd._read.views.tokens import Tokens
from tfd._read.views.tracing import describe
from tfd._read.views.view import PLAIN, Context, Part, View, computed, in_chunks
from tfd._util.cancel import check_cancelled
from tfd.errors import InputError, SchemaError, StaleIndexError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.requests import Extents
    from tfd._read.views.view import Positions

VERSION = 1

_SHUFFLED = 32  # The seed shuffles each window of this many documents.
_REACH = 48  # A row's documents lie within this many rows' worth of tokens, so that reads stay long.
_STRETCH = 1 << 18  # Documents that are planned together.
_PLANS_KEPT = 16
_ADDED = "segment_ids", "positions"


class Packing(NamedTuple):
    features: tuple[Tokens, ...]
    length: int
    mode: str
    has_eos: bool
    seed: int | None


class Packed(View):
    """Its plan lists the segments of each row. That is a companion file, which all processes map."""

    no_keys = "Packed rows have no keys. Use the keys before you pack."
    no_record = "A packed row is made of several records. Read their bytes from the dataset underneath."

    def __init__(self, parent: View, packing: Packing) -> None:
        self.parent, self.packing = parent, packing
        if taken := {tokens.name for tokens in packing.features} & set(_ADDED):
            raise InputError(f"pack adds a column {min(taken)!r}, so it cannot pack a feature of that name.")
        sizes = self._sizes()
        settings = packing.length, packing.mode, packing.has_eos, packing.seed
        self._recipe = json.dumps(
            [VERSION, parent.description.identity, len(sizes), _core.crc32c(sizes), *settings]
        )
        self._open()
        names = [(tokens.name, tokens.query.dtype, *tokens.query.item) for tokens in packing.features]
        length = len(self._ends) - 1
        description = parent.description.changed(
            "the arguments of pack (in tfd 0.2, arrays were packed as with shape=())",
            identity=digest("pack", self._recipe, names),
            schema=dict.fromkeys([*(name for name, *_ in names), *_ADDED], Field()),
            sample_bytes=-(-parent.description.sample_bytes * parent.length // length),
            shortest_run=256,  # A run of each source in a mix costs up to _REACH rows more than it uses.
            is_uneven=False,
            random_layers=0,
        )
        super().__init__(length, description, [parent])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_segments", "_ends")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def _sizes(self) -> Positions:
        first, *others = self.packing.features
        sizes = first.counts(self.parent)
        for other in others:
            for at in np.flatnonzero(other.counts(self.parent) != sizes)[:1].tolist():
                raise SchemaError(
                    f"{first.name!r} and {other.name!r} differ in length in "
                    f"{describe(self.parent, at, PLAIN)}, so they cannot be packed together."
                )
        return sizes

    def _open(self) -> None:
        table = self.parent.description.tables[0]
        config = replace(table.config, build="auto")  # Planning reads no shard.

        def write(out: ContainerWriter) -> None:
            companion.keep_newest(_PLANS_KEPT - 1)
            sizes, ends = self._sizes(), [np.zeros(1, np.int64)]
            if _core.crc32c(sizes) != json.loads(self._recipe)[3]:
                raise StaleIndexError(f"{config.root} has changed since it was packed. Open it again.")
            out.add("segments", _plan(sizes, self.packing, ends))
            out.add("ends", ends)

        companion = Companion(config, table.index, "pack", self._recipe, write)
        file = companion.open(verify=True)
        self._segments, self._ends = file.array("segments", _core.SEGMENT), file.array("ends", "<i8")

    def _segments_of(self, positions: Positions) -> Ragged:
        starts = self._ends[positions]
        counts = self._ends[positions + 1] - starts
        offsets = offsets_of(counts)
        taken = (starts - offsets[:-1]).repeat(counts) + np.arange(offsets[-1])
        return unchecked_ragged(self._segments.take(taken), offsets)

    def read(self, positions: Positions, context: Context) -> Any:
        rows, length, batch = self._segments_of(positions), self.packing.length, {}
        documents, owners = np.unique(rows.values["document"], return_inverse=True)
        for tokens in self.packing.features:
            read = tokens.read(self.parent, documents, Context(reads=context.reads))
            filled = (
                None
                if read is None
                else _core.fill_rows(
                    rows.values,
                    rows.offsets,
                    length,
                    read.values,
                    read.offsets,
                    owners,
                    tokens.pad,
                    tokens.eos,
                )
            )
            if filled is None:
                raise SchemaError(
                    f"{tokens.name!r} has another type or length than was planned for, in the batch of "
                    f"{describe(self.parent, int(documents[0]), PLAIN)}. Give all samples one type, and pack "
                    "again."
                )
            batch[tokens.name] = filled[0].view(tokens.dtype).reshape(len(positions), length, *tokens.shape)
        assert filled is not None
        batch |= {name: column.reshape(-1, length) for name, column in zip(_ADDED, filled[1:], strict=True)}
        return context.from_columns(batch, len(positions))

    def parts(self, positions: Positions, context: Context) -> list[Part]:
        rows = self._segments_of(positions)
        owners = np.arange(len(positions)).repeat(rows.lengths)
        return [
            Part(self.parent, rows.values["document"].astype(np.int64), context._replace(draws=None), owners)
        ]

    def extents(
        self, positions: Positions, steps: Positions, context: Context
    ) -> Iterator[tuple[Table, Extents]]:
        ((_, documents, context, owners),) = self.parts(positions, context)
        order = steps[owners].argsort(kind="stable")  # A long document is kept once, from its first step on.
        documents, firsts = np.unique(documents[order], return_index=True)
        return self.parent.extents(documents, steps[owners][order[firsts]], context)

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        raise computed(query)


def _plan(sizes: Positions, packing: Packing, ends: list[Positions]) -> Iterator[NDArray[Any]]:
    """Yield the segments of all rows, and add to `ends` where each row's end."""
    total = used = 0
    for documents in in_chunks(len(sizes), _STRETCH):
        check_cancelled()
        if packing.seed is not None:
            slots = np.arange(documents[0], documents[-1] // _SHUFFLED * _SHUFFLED + _SHUFFLED)
            key = derive("pack", packing.seed)
            within = slots % _SHUFFLED
            slots += _core.permute(within, _SHUFFLED, key, slots // _SHUFFLED) - within
            documents = slots[slots < len(sizes)]
        own = sizes[documents] + packing.has_eos
        if packing.mode == "fit":
            segments, stops = _core.pack_whole(documents, own, packing.length, _REACH * packing.length)
        else:
            segments, stops = _core.pack_joined(documents, own, packing.length, used)
            used = (used + int(own.sum())) % packing.length
        ends.append(stops + total)
        total += len(segments)
        yield segments
    if used:
        ends.append(np.array([total]))
