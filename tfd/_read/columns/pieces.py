"""Says where each piece of a long document is in its record or member, so that a row reads only its own.

The file is a stored format: with other constants, it needs another version.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.arrays import from_npy
from tfd._features.ragged import Ragged, offsets_of, unchecked_ragged
from tfd._features.specs import KINDS
from tfd._index.companion import Companion
from tfd._index.container import ContainerWriter
from tfd._index.stamps import Stamp, current_stamps
from tfd._read.columns.building import open_column
from tfd._read.columns.reading import Query
from tfd._read.columns.shaping import from_stored
from tfd._read.table import Table, recovering
from tfd._read.tables.tar import TarTable
from tfd._util.machine import cpu_count
from tfd._util.threads import ordered_map
from tfd.errors import CorruptDataError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.table import Positions

VERSION = 1

LONG = 16384  # A document of up to so many tokens is read whole.
PIECE = 256


def can_divide(query: Query, dtype: np.dtype[Any]) -> bool:
    """Return whether the values are a list of numbers, raw ones or a .npy file."""
    is_plain = not query.is_json and query.dtype != "tensor"
    return dtype.kind in "biuf" and bool(query.dtype or dtype.name in KINDS) and is_plain


def _lengths(table: Table, query: Query) -> Positions:
    query = query._replace(measure="lengths", cached=True)
    column = from_stored(open_column(table, query), query._replace(default=0), None, None, table.describe)
    return np.asarray(column, np.int64)


def publish_pieces(table: Table, lengths: Query) -> None:
    """If a feature has long documents, spare every host that packs them a read of them all."""
    stored, shape = open_column(table, lengths).layout
    if can_divide(lengths, dtype := np.dtype(stored)) and (_lengths(table, lengths) > LONG).any():
        (companion := Pieces(table, lengths, dtype, shape).companion()).publish(companion.open(verify=True))


class Pieces:
    """The offset and checksum of every PIECE tokens of one feature, in the long documents of a table."""

    def __init__(self, table: Table, query: Query, dtype: np.dtype[Any], shape: tuple[int, ...] = ()) -> None:
        """`query` names what is stored. `shape` is that of a token."""
        self.table, self.query, self.dtype, self.shape = table, query, dtype, shape
        self.width, self._is_npy = math.prod(shape), query.dtype == "npy"
        self._kind = None if query.dtype else KINDS[dtype.name]
        self._open()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pieces, (self.table, self.query, self.dtype, self.shape)

    def companion(self) -> Companion:
        form = [self.dtype.str, self.shape] if self._is_npy else self._kind or self.query.dtype
        recipe = json.dumps([VERSION, self.query.name, form, self.width])
        return Companion(self.table.config, self.table.index, "pieces", recipe, self._write)

    def _open(self) -> None:
        file = self.companion().open(verify=True)
        self.records, self._starts = file.array("records", "<i8"), file.array("starts", "<i8")
        self._frames = _core.Frames(file.map, file.span("frames"), 1)
        self._places = file.array("frames", _core.FRAME)

    def _write(self, out: ContainerWriter) -> list[Stamp]:
        table, stamps, size = self.table, current_stamps(self.table.config.paths), PIECE * self.width
        values = _lengths(table, self.query)
        long, counts = np.flatnonzero(values > LONG * self.width), []

        def frames_of(position: int) -> NDArray[Any]:
            # A record that is damaged or unusual is left out, and so is read whole.
            with contextlib.suppress(ValueError, LookupError, CorruptDataError):
                bounds = np.r_[: values[position] : size, values[position]]
                if isinstance(table, TarTable):
                    at, stored = np.array([position]), table.member_place(position, self.query.name)[4]
                    (member,) = table.read_ranges(self.query.name, at, at & 0, np.array([stored]))
                    return self._divide(member.tobytes(), 0, bounds)
                record = table.raw(position)
                if _core.masked_crc32c(record) == table.key_table.place(position)[3]:
                    return self._locate(record, bounds)
            return np.empty(0, _core.FRAME)

        def rows() -> Iterator[NDArray[Any]]:
            threads = table.config.workers or cpu_count()
            for frames in ordered_map(frames_of, long.tolist(), threads, 2 * threads):
                counts.append(len(frames))
                yield frames

        out.add("frames", rows())
        out.add("records", [long[np.flatnonzero(counts)]])
        out.add("starts", [offsets_of([count for count in counts if count])])
        return stamps

    def _locate(self, record: bytes, bounds: Positions) -> NDArray[Any]:
        if self._kind:
            return _core.locate_frames(record, self.query.name.encode(), self._kind, bounds)
        (data,) = _core.example_features(record)[self.query.name][1]
        return self._divide(data, record.index(data), bounds)

    def _divide(self, data: bytes, offset: int, bounds: Positions) -> NDArray[Any]:
        """Return the frames of an array's bytes, which lie at `offset`. The values must be their end."""
        ends = len(data) - (bounds[-1] - bounds) * self.dtype.itemsize
        if self._is_npy:
            array = from_npy(data)
            is_alike = array.dtype == self.dtype and array.shape[array.ndim - len(self.shape) :] == self.shape
            if not is_alike or data[ends[0] :] != array.tobytes():
                raise ValueError
        if offset + len(data) >> 32:  # A frame's offset has 32 bits.
            raise ValueError
        spans = itertools.pairwise(ends.tolist())
        return np.array([(offset + a, b - a, _core.crc32c(data[a:b])) for a, b in spans], _core.FRAME)

    def _ranges(self, records: Positions, pieces: Positions, counts: Positions) -> tuple[str, Any, Any, Any]:
        """Return the arguments of `read_ranges`. In a member, a segment's pieces are one range."""
        first, last = (
            self._places[pieces[counts.cumsum() - counts]],
            self._places[pieces[counts.cumsum() - 1]],
        )
        starts = first["offset"].astype(np.int64)
        return self.query.name, records, starts, last["offset"] - starts + last["size"]

    def _covering(self, records: Positions, segments: NDArray[Any]) -> tuple[Positions, Positions, Positions]:
        """Return the pieces that hold the segments, how many each takes, and the tokens before its first."""
        at = self.records.searchsorted(records)
        bases, starts = self._starts[at], segments["start"].astype(np.int64)
        final = self._starts[at + 1] - bases - 1  # An eos lies beyond the last piece.
        firsts = np.minimum(starts // PIECE, final)
        counts = np.minimum((starts + segments["size"] - 1) // PIECE, final) - firsts + 1
        pieces = (bases + firsts + counts - counts.cumsum()).repeat(counts)
        return pieces + np.arange(len(pieces)), counts, firsts * PIECE

    def read(
        self, records: Positions, segments: NDArray[Any], reads: _core.BatchReads | None
    ) -> tuple[Ragged, Positions]:
        """Return the pieces around each segment as `Tokens.read` would, and how many tokens they skip."""
        pieces, counts, skipped = self._covering(records, segments)
        owners = records.repeat(counts)

        def read(table: Table) -> tuple[NDArray[Any], Positions]:
            try:
                reader: Any = table.reader
                return self._frames.read(reader.itself(), owners, pieces, 0, self._kind, True, reads)
            except _core.IndexFault:
                self._open()
                raise

        if isinstance(self.table, TarTable):
            parts = self.table.read_ranges(*self._ranges(records, pieces, counts), reads=reads)
            values, ends = np.concatenate(parts), offsets_of(list(map(len, parts)))
        else:
            values, ends = recovering(read)(self.table)
            ends = ends[offsets_of(counts)]
        width = self.width if self._kind else self.width * self.dtype.itemsize
        stored = self.dtype if self._is_npy else self.query.dtype or self.dtype
        return unchecked_ragged(values.view(stored).astype(self.dtype, copy=False), ends // width), skipped

    def extents(self, records: Positions, segments: NDArray[Any], steps: Positions) -> NDArray[Any]:
        """Return what `read` would read. The steps are in order, and a piece gets the first that needs it."""
        pieces, counts, _ = self._covering(records, segments)
        if isinstance(self.table, TarTable):
            extents = self.table.range_extents(*self._ranges(records, pieces, counts))
            extents["step"] = steps.repeat(2)
            return extents
        pieces, firsts = np.unique(pieces, return_index=True)
        reader: Any = self.table.reader
        extents = self._frames.extents(reader.itself(), records.repeat(counts)[firsts], pieces, 0)
        extents["step"] = steps.repeat(counts)[firsts]
        return extents
