"""Reads ranges of examples without an index, and checks each file's count."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Generator, Iterator
from typing import Any

from tfd import _core
from tfd._formats.sniff import open_window
from tfd._formats.tfrecord import BAD_HEADER, HEADER, OVERHEAD, frame_ahead, read_chunks
from tfd._read.scan.batching import Batching, Piece
from tfd._storage.damage import damage_of
from tfd._storage.store import Location
from tfd._storage.window import CHUNK_BYTES, FileStream, Window
from tfd._tfds.planning import ExampleRange
from tfd._tfds.prepared import miscount, missing_shard
from tfd.errors import CorruptDataError

# After a record this large, only the next header is read.
_HOP_BYTES = 16 << 10
_MARK_BYTES = 1 << 20

_Mark = tuple[int, int]


@functools.lru_cache(256)
def _marks_of(path: str, size: int | None, stamp: int) -> list[_Mark]:
    """(number, offset) of records met in one version of a file, in order.

    They belong to the process, so a worker that is sent shard after shard walks each file only once.
    """
    return [(0, 0)]


def _corrupt(path: Location | str, offset: int, what: str) -> CorruptDataError:
    return CorruptDataError(f"{path}, offset {offset}: {what}. Restore the file.", str(path), offset)


class Cursor:
    """One open file. A range that starts where the last one stopped goes on from there."""

    def __init__(self, threads: int, verify: bool) -> None:
        self._threads, self._verify = threads, verify
        self._window: Window | None = None
        self._marks: list[_Mark] = []
        self._number = 0  # Of the next record.
        self._chunks: Iterator[Piece] = iter(())
        self._rest: Piece | None = None

    def close(self) -> None:
        window, self._window, self._rest = self._window, None, None
        if window is not None:
            window.close()

    def _mark(self, number: int, offset: int) -> None:
        if offset >= self._marks[-1][1] + _MARK_BYTES:
            bisect.insort(self._marks, (number, offset))

    def _open(self, part: ExampleRange) -> None:
        self.close()
        try:
            window = self._window = open_window(part.path, "tfrecord")
        except FileNotFoundError:
            raise missing_shard(part.path) from None
        file = window.stream.file if isinstance(window.stream, FileStream) else None
        self._marks = (
            _marks_of(str(part.path), file.size, file.version) if file and file.version else [(0, 0)]
        )
        self._skip(window, part)
        self._window = frame_ahead(window, self._threads, self._verify)
        self._number, self._chunks = part.start, self._read(self._window, part.start)

    def _skip(self, window: Window, part: ExampleRange) -> None:
        """Go from header to header, from the nearest known record."""
        marks = list(self._marks)
        number, offset = marks[bisect.bisect_left(marks, (part.start + 1, 0)) - 1]
        window.skip(offset)
        ahead = 0
        while number < part.start:
            offset = window.offset
            self._mark(number, offset)
            if not window.need(HEADER, ahead):
                raise miscount(part.path, number, part.listed)
            spans, _, state, length = _core.split_frames(window.data, False)
            if len(spans := spans[: part.start - number]):
                start, length = spans[-1].tolist()
                window.advance(start - HEADER + length + OVERHEAD)
            elif state != "cut":
                raise _corrupt(part.path, offset, BAD_HEADER)
            elif not window.skip(length + OVERHEAD):
                raise _corrupt(part.path, offset, f"the file is truncated inside a record of {length} bytes")
            number += len(spans) or 1
            ahead = 0 if length >= _HOP_BYTES else CHUNK_BYTES

    def _read(self, window: Window, number: int) -> Iterator[Piece]:
        try:
            for data, spans, offset in read_chunks(window, None, self._verify):
                self._mark(number + len(spans), offset + len(data))
                yield Piece(data, spans, window.path, offset, number)
                number += len(spans)
        except CorruptDataError as error:
            damage = damage_of(error)
            raise _corrupt(damage.path, damage.offset, damage.what) from None

    def take(self, part: ExampleRange, size: int, room: int) -> Iterator[Piece]:
        """The range's records, cut after `room` of them and then after every `size`."""
        if self._window is None or (self._window.path, self._number) != (part.path.text, part.start):
            self._open(part)
        while self._number < part.stop:
            piece = self._rest or next(self._chunks, None)
            if piece is None:
                raise miscount(part.path, self._number, part.listed)
            count = min(room, part.stop - self._number, len(piece.spans))
            self._number += count
            data, spans, path, offset, first = piece
            self._rest = (
                Piece(data, spans[count:], path, offset, self._number) if count < len(spans) else None
            )
            room = room - count or size
            yield Piece(data, spans[:count], path, offset, first)
        if part.stop == part.listed:
            extra = len(self._rest.spans) if self._rest else 0
            if extra := extra + sum(len(piece.spans) for piece in self._chunks):
                raise miscount(part.path, part.listed + extra, part.listed)
            self.close()


class RangeBatching(Batching):
    """Batching whose shards are lists of ExampleRange, all read through one Cursor."""

    def _windows(self, shards: Any) -> Generator[Any, None, None]:
        with contextlib.closing(Cursor(min(1, self.threads), self.verify)) as cursor:
            while True:
                yield cursor

    def _pieces(self, shard: Any, windows: Iterator[Any]) -> Generator[Piece, None, None]:
        cursor, done = next(windows), 0
        for part in shard:
            yield from cursor.take(part, self.size, self.size - done % self.size)
            done += part.stop - part.start
