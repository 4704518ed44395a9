"""Reads ranges of TFRecord files in order, and cuts their records into batches before any is parsed."""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from tfd import _core
from tfd._formats import TFRECORD
from tfd._formats.sniff import open_window
from tfd._formats.tfrecord import BAD_HEADER, HEADER, OVERHEAD, frame_ahead, read_chunks
from tfd._read.scan.planning import FileRange, Shard
from tfd._storage.damage import Damage, damage_of
from tfd._storage.store import Location
from tfd._storage.window import CHUNK_BYTES, FileStream, Window
from tfd._util.resources import Closing
from tfd._util.threads import TaskGroup, result_or_call
from tfd.errors import CorruptDataError, InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# How much of the next files is prefetched while one is read, and of how many of them at most.
_NEXT_BYTES = 128 << 20
_FIRST_NEXT_BYTES = 8 << 20  # During the first remote file, of which a few records may be enough.
_NEXT_FILES = 16
# When skipping records, only the next header is read after one this large.
_HOP_BYTES = 16 << 10
_CHECKPOINT_BYTES = 1 << 20


class Piece(NamedTuple):
    """Consecutive records of one file."""

    data: memoryview
    spans: NDArray[np.int64]
    path: str
    offset: int  # Of `data` in the file.
    first: int  # The number of its first record in the file.


class Unparsed(NamedTuple):
    """A batch of records, and where they came from."""

    records: _core.Batch
    pieces: list[Piece]

    @classmethod
    def of(cls, pieces: list[Piece]) -> Unparsed:
        return cls(_core.Batch([piece[:2] for piece in pieces], True), pieces)

    def describe(self, record: int) -> str:
        """Name a record's file, its number there and its offset, for a message."""
        for _, spans, path, offset, first in self.pieces:
            if record < len(spans):
                return f"{path}, record {first + record} (offset {offset + int(spans[record, 0]) - HEADER})"
            record -= len(spans)
        raise IndexError(record)


def read_pieces(
    window: Window, on_damage: Callable[[Damage], None] | None, verify: bool, number: int = 0
) -> Iterator[Piece]:
    """Yield a window's records, numbered from `number`. An error also gives the damaged record's number."""
    try:
        for data, spans, offset in read_chunks(window, on_damage, verify):
            yield Piece(data, spans, window.path, offset, number)
            number += len(spans)
    except CorruptDataError as error:
        error.args = (f"{error} Reading stopped at record {number} of the file.",)
        raise


def missing_shard(path: Location | str) -> InputError:
    return InputError(
        f"{path} is listed in dataset_info.json, but does not exist. Finish the download, or copy it back."
    )


def miscount(path: Location | str, found: int | str, listed: int) -> CorruptDataError:
    return CorruptDataError(
        f"{path} has {found} examples, but shardLengths in dataset_info.json says {listed}. "
        "Restore the file.",
        str(path),
    )


def _corrupt(path: str, offset: int, what: str) -> CorruptDataError:
    """Return the error for damage in a listed file. Repairing or skipping it would break its count."""
    return CorruptDataError(f"{path}, offset {offset}: {what}. Restore the file.", path, offset)


@functools.lru_cache(256)
def _checkpoints_of(path: str, size: int | None, version: int) -> list[tuple[int, int]]:
    """Return the sorted (number, offset) of some records of one version of a file, for readers to add to.

    The process shares them, so a worker that is sent shard after shard walks each file only once.
    """
    return [(0, 0)]


class RangeCursor(Closing):
    """An open file, at the start of a range. A range that continues that one needs no new cursor."""

    def __init__(self, part: FileRange, reader: RangeReader, ahead: int = 0) -> None:
        try:
            if part.offset is None:
                window = open_window(part.path, TFRECORD, reader.compression)
            else:
                window = Window(
                    FileStream(part.path.open(), part.offset, part.offset + part.weight), part.offset
                )
        except FileNotFoundError:
            if not part.counted:
                raise
            raise missing_shard(part.path) from None
        try:
            if part.counted:
                self._seek(window, part)
            if part.counted and window.stream.compression:
                ahead = 0  # The range may end at any point, so inflating far ahead could be wasted.
            self.window = frame_ahead(window, reader.threads, reader.verify, ahead)
        except BaseException:
            window.close()
            raise
        self.pieces = read_pieces(self.window, reader.on_damage, reader.verify, part.first)
        self._rest: Piece | None = None  # What the previous range left of its last piece.

    def _remember(self, number: int, offset: int) -> None:
        if offset >= self._checkpoints[-1][1] + _CHECKPOINT_BYTES:
            bisect.insort(self._checkpoints, (number, offset))

    def _seek(self, window: Window, part: FileRange) -> None:
        """Move to the range's first record, from header to header, starting at the nearest checkpoint."""
        file = window.stream.file if isinstance(window.stream, FileStream) else None
        self._checkpoints: list[tuple[int, int]] = (
            _checkpoints_of(window.path, file.size, file.version) if file and file.version else [(0, 0)]
        )
        known = list(self._checkpoints)  # Other threads may add to them.
        number, offset = known[bisect.bisect_left(known, (part.first + 1, 0)) - 1]
        window.skip(offset)
        ahead = 0
        while number < part.first:
            offset = window.offset
            self._remember(number, offset)
            if not window.need(HEADER, ahead):
                raise miscount(part.path, number, part.listed)
            spans, _, state, length = _core.split_frames(window.data, False)
            if len(spans := spans[: part.first - number]):
                start, length = spans[-1].tolist()
                window.advance(start - HEADER + length + OVERHEAD)
            elif state != "cut":
                raise _corrupt(window.path, offset, BAD_HEADER)
            elif not window.skip(length + OVERHEAD):
                raise _corrupt(
                    window.path, offset, f"the file is truncated inside a record of {length} bytes"
                )
            number += max(1, len(spans))
            ahead = 0 if length >= _HOP_BYTES else CHUNK_BYTES

    def _next_piece(self) -> Piece | None:
        piece, self._rest = self._rest, None
        try:
            if piece is None and (piece := next(self.pieces, None)):
                self._remember(piece.first + len(piece.spans), piece.offset + len(piece.data))
        except CorruptDataError as error:
            damage = damage_of(error)
            raise _corrupt(damage.path, damage.offset, damage.what) from None
        return piece

    def read(self, part: FileRange) -> Iterator[Piece]:
        """Yield the range's records. Where it is counted, check that the file holds as many as are listed."""
        if (stop := part.stop) is None:
            yield from self.pieces
            return
        number = part.first
        while number < stop:
            if (piece := self._next_piece()) is None:
                raise miscount(part.path, number, part.listed)
            if len(piece.spans) > (count := stop - number):
                self._rest = piece._replace(spans=piece.spans[count:], first=stop)
                piece = piece._replace(spans=piece.spans[:count])
            number += len(piece.spans)
            yield piece
        if number == part.listed and (extra := sum(len(p.spans) for p in iter(self._next_piece, None))):
            raise miscount(part.path, number + extra, part.listed)

    def close(self) -> None:
        self.window.close()


def _close_unused(future: Future[RangeCursor]) -> None:
    if not future.cancelled() and future.exception() is None:
        future.result().close()


class RangeReader(NamedTuple):
    """How to read shards. `threads` read ahead, and in a plain local file also check the records."""

    batch_size: int
    compression: str | None = "auto"
    threads: int = 0
    verify: bool = True
    on_damage: Callable[[Damage], None] | None = None

    def cursors(self, parts: Sequence[FileRange]) -> Generator[RangeCursor, None, None]:
        """Yield a cursor for each range. The next files are opened early, if remote or compressed."""
        runs: list[list[FileRange]] = []  # Ranges that continue one another share a cursor.
        for part in parts:
            if not runs or (part.path, part.first) != (runs[-1][-1].path, runs[-1][-1].stop):
                runs.append([])
            runs[-1].append(part)
        group, opening = TaskGroup(_NEXT_FILES), collections.deque[Future[RangeCursor]]()
        try:
            for number, run in enumerate(runs):
                open_now = functools.partial(RangeCursor, run[0], self)
                if opening:
                    group.require_process()
                with result_or_call(opening.popleft(), open_now) if opening else open_now() as cursor:
                    stream, count, ahead = cursor.window.stream, 1, _NEXT_BYTES
                    if not run[0].path.store.is_mounted and number:
                        count = min(max(1, _NEXT_BYTES // (stream.file.size or _NEXT_BYTES)), _NEXT_FILES)
                    elif not run[0].path.store.is_mounted:
                        ahead = _FIRST_NEXT_BYTES
                    for part, *_ in runs[number + 1 + len(opening) : number + 1 + count]:
                        # Opening a pipe could wait for ever.
                        if part.path.store.is_mounted and not (
                            self.threads and stream.compression and part.path.is_file()
                        ):
                            break
                        opening.append(group.submit(RangeCursor, part, self, ahead // count))
                    yield from itertools.repeat(cursor, len(run))
        finally:
            group.close()
            for future in opening:
                future.add_done_callback(_close_unused)

    def _batches(self, parts: list[FileRange], cursors: Iterator[RangeCursor]) -> Iterator[Unparsed]:
        pieces: list[Piece] = []
        wanted = self.batch_size
        try:
            for part in parts:
                for data, spans, path, offset, number in next(cursors).read(part):
                    while len(spans):
                        taken, spans = spans[:wanted], spans[wanted:]
                        pieces.append(Piece(data, taken, path, offset, number))
                        number += len(taken)
                        wanted -= len(taken)
                        if not wanted:
                            yield Unparsed.of(pieces)
                            pieces, wanted = [], self.batch_size
        except CorruptDataError:
            if pieces:
                yield Unparsed.of(pieces)
            raise
        if pieces:
            yield Unparsed.of(pieces)

    def batches(self, *shards: Shard) -> Generator[Unparsed, None, None]:
        """Yield batches that span neither shards nor inputs. Those before damage come before its error."""
        with contextlib.closing(self.cursors([part for shard in shards for part in shard.ranges])) as cursors:
            for shard in shards:
                for parts in shard.by_input():
                    yield from self._batches(parts, cursors)
