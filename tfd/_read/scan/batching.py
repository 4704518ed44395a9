"""Cuts the records of a shard into batches, before any is parsed."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tfd import _core
from tfd._formats.sniff import open_window
from tfd._formats.tfrecord import HEADER, Chunk, frame_ahead, read_chunks
from tfd._read.scan.planning import FileRange, Shard
from tfd._storage.damage import Damage
from tfd._storage.window import FileStream, Window
from tfd.errors import CorruptDataError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Batches go to the threads in groups of this size, so that handing them over costs little.
_GROUP_BYTES = 2 << 20
_GROUP_BATCHES = 64
# How far each of two compressed files, the current one and the next, is inflated ahead of the parser.
_INFLATED_BYTES = 32 << 20


def counted_chunks(
    window: Window, on_damage: Callable[[Damage], None] | None, verify: bool, number: int = 0
) -> Iterator[Chunk]:
    """`read_chunks`, whose error also gives the damaged record's number. The first record has `number`."""
    try:
        for chunk in read_chunks(window, on_damage, verify):
            number += len(chunk.spans)
            yield chunk
    except CorruptDataError as error:
        error.args = (f"{error} Reading stopped at record {number} of the file.",)
        raise


class Piece(NamedTuple):
    """Consecutive records of one file."""

    data: memoryview
    spans: NDArray[np.int64]
    path: str
    offset: int  # Of `data` in the file.
    first: int  # The number of its first record in the file.


class Unparsed(NamedTuple):
    records: _core.Batch
    pieces: list[Piece]

    @classmethod
    def of(cls, pieces: list[Piece]) -> Unparsed:
        return cls(_core.Batch([piece[:2] for piece in pieces], True), pieces)

    def place(self, record: int) -> tuple[str, int, int]:
        """A record's file, its number there, and its offset."""
        for piece in self.pieces:
            if record < len(piece.spans):
                return piece.path, piece.first + record, piece.offset + int(piece.spans[record, 0]) - HEADER
            record -= len(piece.spans)
        raise IndexError(record)

    def describe(self, record: int) -> str:
        return "{}, record {} (offset {})".format(*self.place(record))


class Batching(NamedTuple):
    """How to read and cut. `threads` read ahead, and in a plain local file also check the records."""

    size: int
    compression: str | None = "auto"
    threads: int = 0
    verify: bool = True
    on_damage: Callable[[Damage], None] | None = None

    def _open(self, part: FileRange) -> Window:
        if part.whole:
            window = open_window(part.path, "tfrecord", self.compression)
        else:
            window = Window(FileStream(part.path.open(), part.start, part.start + part.size), part.start)
        return frame_ahead(window, self.threads, self.verify, _INFLATED_BYTES)

    def _windows(self, shards: Sequence[Shard]) -> Generator[Window, None, None]:
        """One for each range, open until the next is asked for. After a compressed one, that starts early."""
        parts = [part for shard in shards for part in shard.ranges]
        early = None
        try:
            for part, following in itertools.zip_longest(parts, parts[1:]):
                window, early = early or self._open(part), None
                with window:
                    # Opening a pipe could wait for ever.
                    if (
                        self.threads
                        and window.stream.compression
                        and following
                        and following.path.store.is_mounted
                        and following.path.is_file()
                    ):
                        with contextlib.suppress(Exception):  # It is raised again when its turn comes.
                            early = self._open(following)
                    yield window
        finally:
            if early is not None:
                early.close()

    def _pieces(self, shard: Shard, windows: Iterator[Window]) -> Generator[Piece, None, None]:
        """None of them crosses the end of a batch."""
        room = self.size
        for part in shard.ranges:
            number, window = part.first, next(windows)
            for data, spans, offset in counted_chunks(window, self.on_damage, self.verify, number):
                while len(spans):
                    taken, spans = spans[:room], spans[room:]
                    yield Piece(data, taken, part.path.text, offset, number)
                    number += len(taken)
                    room = room - len(taken) or self.size

    def _batches(self, shard: Shard, windows: Iterator[Window]) -> Iterator[Unparsed]:
        pieces, count = [], 0
        try:
            for piece in self._pieces(shard, windows):
                pieces.append(piece)
                count += len(piece.spans)
                if count == self.size:
                    yield Unparsed.of(pieces)
                    pieces, count = [], 0
        except CorruptDataError:
            if pieces:
                yield Unparsed.of(pieces)
            raise
        if pieces:
            yield Unparsed.of(pieces)

    def batches(self, *shards: Shard) -> Generator[Unparsed, None, None]:
        """The records before any damage come as a short batch, and then the error."""
        with contextlib.closing(self._windows(shards)) as windows:
            for shard in shards:
                yield from self._batches(shard, windows)

    def groups(self, shards: Sequence[Shard]) -> Generator[list[Unparsed], None, None]:
        """The batches before an error are given before it is raised."""
        group: list[Unparsed] = []
        size = 0
        try:
            for batch in self.batches(*shards):
                group.append(batch)
                size += batch.records.size
                if size >= _GROUP_BYTES or len(group) >= _GROUP_BATCHES or not self.threads:
                    full, group, size = group, [], 0
                    yield full
        except Exception:
            yield group
            raise
        yield group
