"""The view that packs documents into rows of one length.

The rows that a seed gives are a stored format: never change them, nor the constants here.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._features.ragged import Ragged, offsets_of, unchecked_ragged
from tfd._index.companion import Companion
from tfd._index.container import ContainerWriter
from tfd._order.shuffles import derive
from tfd._read.columns.reading import Query
from tfd._read.table import Table
from tfd._read.views.failures import describe
from tfd._read.views.node import EpochSeed, Node, View, digest, in_chunks
from tfd._util.cancel import check_cancelled
from tfd.errors import InputError, SchemaError, StaleIndexError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.requests import Extents
    from tfd._read.views.node import Positions

VERSION = 1

_SHUFFLED = 32  # The seed shuffles each window of this many documents.
_REACH = 48  # A row's documents lie within this many rows' worth of tokens, so that reads stay long.
_STRETCH = 1 << 18  # Documents that are planned together.
_PLANS_KEPT = 16
_ADDED = "segment_ids", "positions"


class Packing(NamedTuple):
    """How to pack. Each of `eos` and `pad` has a value for each query."""

    queries: tuple[Query, ...]
    length: int
    mode: str
    eos: tuple[Any, ...] | None
    pad: tuple[Any, ...]
    seed: int | None


class Packed(View):
    """Its plan lists the segments of each row. That is a companion file, which all processes map."""

    shortest_run = 256  # A run of each source in a mix costs up to _REACH rows more than it uses.

    def __init__(self, parent: Node, packing: Packing) -> None:
        self.parent, self.packing = parent, packing
        if taken := {query.name for query in packing.queries} & set(_ADDED):
            raise InputError(f"pack adds a column {min(taken)!r}, so it cannot pack a feature of that name.")
        sizes = self._sizes()
        settings = packing.length, packing.mode, packing.eos is not None, packing.seed
        self._recipe = json.dumps([VERSION, parent.identity(), len(sizes), _core.crc32c(sizes), *settings])
        self._open()
        names = [(query.name, query.dtype) for query in packing.queries]
        super().__init__([parent], len(self._ends) - 1, digest("pack", self._recipe, names))
        if not self.length:
            raise InputError(f"There is nothing to pack: no sample has values in {names[0][0]!r}.")
        row_bytes = -(-parent.sample_bytes() * parent.length // self.length)
        self.traits = self.traits._replace(paddings={}, random_layers=0, sample_bytes=row_bytes)
        # A batch of empty documents cannot tell the types.
        first = np.array([(sizes > 0).argmax()])
        self._fillers = [self._fillers_of(number, first) for number in range(len(packing.queries))]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_segments", "_ends")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def _sizes(self) -> Positions:
        first, *others = (query._replace(measure="lengths", cached=True) for query in self.packing.queries)
        sizes: Positions = np.ascontiguousarray(self.parent.column(first, None), np.int64)
        for query in others:
            for at in np.flatnonzero(self.parent.column(query, None) != sizes)[:1].tolist():
                raise SchemaError(
                    f"{first.name!r} and {query.name!r} differ in length in {describe(self.parent, at)}, so "
                    "they cannot be packed together."
                )
        return sizes

    def _fillers_of(self, number: int, document: Positions) -> tuple[NDArray[Any], bytes]:
        """Return a feature's padding, in the dtype that it has in a document, and the bytes of its eos."""
        queries, _, _, eos, pad, _ = self.packing
        name, dtype = queries[number].name, self._documents(queries[number], document).dtype
        if dtype.kind not in "biuf":
            raise SchemaError(f'{name!r} holds bytes. Say which numbers they are, as in dtype="uint16".')
        values = [pad[number], *([eos[number]] if eos else [])]
        fillers = np.array(values).astype(dtype)
        if dtype.kind != "f" and fillers.tolist() != values:
            raise InputError(f"{name!r} is {dtype}, which cannot hold the pad and eos {values}.")
        return fillers[:1], fillers[1:].tobytes()

    def _open(self) -> None:
        table = self.parent.tables()[0]
        request = replace(table.request, build="auto")  # Planning reads no shard.
        companion = Companion(request, table.index, "pack", self._recipe, "")

        def write(out: ContainerWriter) -> None:
            companion.keep_newest(_PLANS_KEPT - 1)
            sizes, ends = self._sizes(), [np.zeros(1, np.int64)]
            if _core.crc32c(sizes) != json.loads(self._recipe)[3]:
                raise StaleIndexError(f"{request.root} has changed since it was packed. Open it again.")
            out.add("segments", _plan(sizes, self.packing, ends))
            out.add("ends", ends)

        file = companion.open(write, verify=True)
        self._segments, self._ends = file.array("segments", _core.SEGMENT), file.array("ends", "<i8")

    def _segments_of(self, positions: Positions) -> Ragged:
        starts = self._ends[positions]
        counts = self._ends[positions + 1] - starts
        offsets = offsets_of(counts)
        taken = (starts - offsets[:-1]).repeat(counts) + np.arange(offsets[-1])
        return unchecked_ragged(self._segments.take(taken), offsets)

    def _documents(self, query: Query, documents: Positions) -> Ragged:
        column = self.parent.column(query, documents)
        if isinstance(column, Ragged):
            return column
        return unchecked_ragged(column.reshape(-1), np.arange(len(column) + 1) * math.prod(column.shape[1:]))

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        rows, length, batch = self._segments_of(positions), self.packing.length, {}
        documents, owners = np.unique(rows.values["document"], return_inverse=True)
        for query, (pad, eos) in zip(self.packing.queries, self._fillers, strict=True):
            tokens = self._documents(query, documents)
            values, filled = _as_dtype(tokens.values, pad.dtype), None
            if values is not None:
                filled = _core.fill_rows(
                    rows.values, rows.offsets, length, values, tokens.offsets, owners, pad.tobytes(), eos
                )
            if filled is None:
                raise SchemaError(
                    f"{query.name!r} has another type or length than was planned for, in the batch of "
                    f"{describe(self.parent, int(documents[0]))}. Give all samples one type, and pack again."
                )
            batch[query.name] = filled[0].view(pad.dtype)
            added = dict(zip(_ADDED, filled[1:], strict=True))
        return {name: column.reshape(len(positions), length) for name, column in (batch | added).items()}

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        batch = self.batch(positions, epoch_seed)
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def extents(
        self, positions: Positions, steps: Positions, epoch_seed: EpochSeed
    ) -> Iterator[tuple[Table, Extents]]:
        rows = self._segments_of(positions)
        steps = steps.repeat(rows.lengths)
        order = steps.argsort(kind="stable")  # A long document is kept once, from its first step on.
        documents, firsts = np.unique(rows.values["document"][order], return_index=True)
        return self.parent.extents(documents, steps[order[firsts]], epoch_seed._replace(draws=None))

    def origins(self, position: int) -> list[tuple[str, str]]:
        documents = self._segments["document"][self._ends[position] : self._ends[position + 1]]
        return [
            (path, f"the row that starts in {place}")
            for path, place in self.parent.origins(int(documents[0]))
        ]

    def raw(self, position: int) -> bytes:
        raise SchemaError(
            "A packed row is made of several records. Read their bytes from the dataset underneath."
        )

    def keys(self, positions: Positions) -> list[str]:
        raise SchemaError("Packed rows have no keys. Use the keys before you pack.")

    def locate(self, find_in: Any) -> Positions:
        raise SchemaError("Packed rows have no keys. Use the keys before you pack.")


def _as_dtype(tokens: Any, dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """Convert tokens from a source of another width, as in a join or a concat. None if any would change."""
    if tokens.dtype != dtype and len(tokens) and not {tokens.dtype.kind, dtype.kind} <= set("iu"):
        return None
    converted: NDArray[Any] = tokens.astype(dtype, copy=False)
    return converted if converted is tokens or np.array_equal(converted, tokens) else None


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
        own = sizes[documents] + (packing.eos is not None)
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
