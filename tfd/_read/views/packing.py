"""The view that packs documents into rows of one length.

The rows that a seed gives are a stored format: never change them, nor the constants here.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._features.collate import Field
from tfd._features.ragged import Ragged, offsets_of, unchecked_ragged
from tfd._index.companion import Companion
from tfd._index.container import ContainerWriter
from tfd._order.shuffles import derive
from tfd._read.columns.pieces import LONG
from tfd._read.columns.reading import Query
from tfd._read.table import Table
from tfd._read.views.combining import Concatenated
from tfd._read.views.identity import digest
from tfd._read.views.long_documents import Long, long_documents
from tfd._read.views.packed_rows import ADDED, RowReader
from tfd._read.views.tokens import Tokens
from tfd._read.views.tracing import describe
from tfd._read.views.view import PLAIN, Context, Part, Together, View, computed, in_chunks
from tfd._util.cancel import check_cancelled
from tfd._util.lazy import cached_property
from tfd._util.messages import warn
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


class Packing(NamedTuple):
    features: tuple[Tokens, ...]
    length: int
    mode: str
    has_eos: bool
    seed: int | None
    overlong: str = "cut"

    def kept(self, sizes: Positions) -> Positions:
        """Return how many tokens each document puts into rows, counting its eos."""
        kept = sizes + self.has_eos
        if self.overlong != "cut":
            kept[kept > self.length] = self.length if self.overlong == "truncate" else 0
        return kept


class Packed(View):
    """Its plan lists the segments of each row. That is a companion file, which all processes map."""

    no_keys = "Packed rows have no keys. Use the keys before you pack."
    no_record = "A packed row is made of several records. Read their bytes from the dataset underneath."

    def __init__(self, parent: View, packing: Packing) -> None:
        self.parent, self.packing = parent, packing
        if taken := {tokens.name for tokens in packing.features} & set(ADDED):
            raise InputError(f"pack adds a column {min(taken)!r}, so it cannot pack a feature of that name.")
        sizes = self._sizes()
        settings = [packing.length, packing.mode, packing.has_eos, packing.seed]
        if packing.overlong != "cut":  # Stored plans and states do not name the default.
            settings.append(packing.overlong)
            self._report_overlong(sizes)
        self._recipe = json.dumps(
            [VERSION, parent.description.identity, len(sizes), _core.crc32c(sizes), *settings]
        )
        self._open()
        names = [(tokens.name, tokens.query.dtype, *tokens.query.item) for tokens in packing.features]
        length = len(self.plan.offsets) - 1
        stored = parent.description.sample_bytes * parent.length
        if packing.overlong == "drop":  # Dropped documents are never read.
            total, sizes = int(sizes.sum()), np.minimum(sizes, packing.kept(sizes))
            stored = -(-stored * int(sizes.sum()) // total)
        description = parent.description.changed(
            "the arguments of pack (in tfd 0.2, arrays were packed as with shape=())",
            identity=digest("pack", self._recipe, names),
            schema=dict.fromkeys([*(name for name, *_ in names), *ADDED], Field()),
            sample_bytes=-(-stored // length),
            shortest_run=256,  # A run of each source in a mix costs up to _REACH rows more than it uses.
            is_uneven=False,
            random_layers=0,
        )
        super().__init__(length, description, [parent])
        long = np.flatnonzero(sizes > max(LONG, 2 * packing.length))
        self.long = long_documents(parent, packing.features, long)

    def _report_overlong(self, sizes: Positions) -> None:
        packing = self.packing
        whole, kept = sizes + packing.has_eos, packing.kept(sizes)
        if not len(overlong := np.flatnonzero(kept < whole)):
            return
        total, lost, counting = (
            int(whole.sum()),
            int((whole - kept).sum()),
            ", counting eos" * packing.has_eos,
        )
        message = (
            f'overlong="{packing.overlong}" affects {len(overlong):,} of {len(sizes):,} documents, which '
            f"have over {packing.length:,} tokens{counting}. It leaves out {lost:,} of {total:,} tokens "
            f"({lost / total:.1%}), starting with {describe(self.parent, int(overlong[0]), PLAIN)}."
        )
        if not kept[sizes > 0].any():
            raise InputError(f'{message} Nothing is left to pack: raise length, or pass overlong="truncate".')
        warn(message)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("plan", "_rows")}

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
        self.plan = unchecked_ragged(file.array("segments", _core.SEGMENT), file.array("ends", "<i8"))

    def _segments_of(self, positions: Positions) -> Ragged:
        starts = self.plan.offsets[positions]
        counts = self.plan.offsets[positions + 1] - starts
        offsets = offsets_of(counts)
        taken = (starts - offsets[:-1]).repeat(counts) + np.arange(offsets[-1])
        return unchecked_ragged(self.plan.values.take(taken), offsets)

    @cached_property
    def _rows(self) -> RowReader:
        return RowReader(self.parent, self.packing.features, self.packing.length, self.long)

    @classmethod
    def together(cls, views: Sequence[Packed]) -> Together | None:
        forms = {(view.packing.length, *(tokens.form for tokens in view.packing.features)) for view in views}
        return _Packs(views) if len(forms) == 1 else None

    def read(self, positions: Positions, context: Context) -> Any:
        return self._rows.read(self._segments_of(positions), context)

    def parts(self, positions: Positions, context: Context) -> list[Part]:
        rows = self._segments_of(positions)
        owners = np.arange(len(positions)).repeat(rows.lengths)
        return [
            Part(self.parent, rows.values["document"].astype(np.int64), context._replace(draws=None), owners)
        ]

    def extents(
        self, positions: Positions, steps: Positions, context: Context
    ) -> Iterator[tuple[Table, Extents]]:
        order = steps.argsort(kind="stable")
        rows = self._segments_of(positions[order])
        return self._rows.extents(
            rows.values, steps[order].repeat(rows.lengths), context._replace(draws=None)
        )

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        raise computed(query)


class _Packs(Together):
    """Reads the rows of several packs as those of one pack of all their documents."""

    def __init__(self, packs: Sequence[Packed]) -> None:
        self.packs, parent = packs, Concatenated([pack.parent for pack in packs])
        each = [(p.long[0] + start, *p.long[1:]) for p, start in zip(packs, parent.starts, strict=False)]
        self.starts, (features, length, *_) = parent.starts, packs[0].packing
        self.rows = RowReader(parent, features, length, Long(*map(np.concatenate, zip(*each, strict=True))))

    def read(self, sources: Positions, positions: Positions, context: Context) -> Any:
        plans, taken = [self.packs[source].plan for source in sources.tolist()], []
        for plan, at in zip(plans, positions.tolist(), strict=True):
            taken.append(plan.values[plan.offsets.item(at) : plan.offsets.item(at + 1)].tobytes())
        segments = np.frombuffer(bytearray().join(taken), _core.SEGMENT)
        counts = np.array([len(row) // segments.itemsize for row in taken])
        segments["document"] += self.starts[sources].repeat(counts)
        try:
            return self.rows.read(unchecked_ragged(segments, offsets_of(counts)), context)
        except SchemaError:
            return None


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
        own = packing.kept(sizes[documents])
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
