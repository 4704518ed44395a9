"""The content of a compressed file, by offset."""

from __future__ import annotations

import bisect
import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._compression import deflate
from tfd._compression.codecs import Codec
from tfd._compression.points import CHECK_BYTES, PACKED
from tfd._compression.stream import InflatedStream
from tfd._core import IoCounter
from tfd._storage.store import File, Location
from tfd._storage.window import FileStream, Window, out_of_memory
from tfd._util.fork import leave_to_parent, reset_after_fork

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Items = Callable[[int, int], NDArray[Any]]  # Returns a range of an array.

# A cursor decodes a little ahead and remembers a little behind, for the neighbours of what was asked for.
_AHEAD = 4 << 10
_BEHIND = 128 << 10
_CACHE_WEIGHT = 32
_LARGEST_REQUEST = 4 << 20
_LARGEST_LEAD = 2 << 20  # Further from a seek point, going on from an idle cursor may save much.
_MOST_SPANS = 16


class Mismatch(Exception):
    """The stored bytes are not those that the seek points were made from. The argument says how."""


class Fetched(NamedTuple):
    """Stored bytes that have been read already."""

    start: int
    data: memoryview


class _CheckedFile(File):
    """The stored bytes for one read, which is likely to need them up to `until`. All match their CRC."""

    fetched: Fetched | None = None

    def __init__(
        self, location: Location, size: int, check: Items, until: int, counter: IoCounter | None
    ) -> None:
        self.path, self.size, self.counter = location.text, size, counter
        self._location, self._size, self._check, self._until = location, size, check, until
        self._start, self._data = 0, memoryview(b"")

    def read_into(self, buffer: memoryview, offset: int) -> int:
        if not self._start <= offset < self._start + len(self._data):
            start = offset - offset % CHECK_BYTES
            stop = min(max(offset + 1, self._until), start + _LARGEST_REQUEST)
            self._start, self._data = start, self._fetch(start, min(self._size, stop + -stop % CHECK_BYTES))
        data = self._data[offset - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        return len(data)

    def _fetch(self, start: int, stop: int) -> memoryview:
        """Return the blocks of a range up to the first that is damaged, unless that is the first."""
        first, data = self.fetched or (0, memoryview(b""))
        if first <= start and start + min(CHECK_BYTES, stop - start) <= first + len(data):
            data = data[start - first :]
            stop = (
                start + len(data) if start + len(data) == self._size else (start + len(data)) & -CHECK_BYTES
            )
        else:
            buffer = np.empty(stop - start, np.uint8).data
            with self._location.open(self.counter) as file:
                data = buffer[: file.read_range(buffer, start)]
        checks = self._check(start // CHECK_BYTES, -(-stop // CHECK_BYTES)).tolist()
        for at, check in zip(range(0, stop - start, CHECK_BYTES), checks, strict=True):
            end = min(stop - start, at + CHECK_BYTES)
            if len(data) < end or _core.crc32c(data[at:end]) != check:
                if at:
                    return data[:at]
                raise Mismatch(f"bytes {start} to {start + end} of the file fail their checksum")
        return data[: stop - start]

    def close(self) -> None:
        self._data, self.fetched = memoryview(b""), None


class _Cursor:
    """A live decoder in one span of a file. `recent` is the content just before `position`."""

    def __init__(self, owner: object, stream: InflatedStream, start: int, end: int, weight: int) -> None:
        self.owner, self.stream, self.weight = owner, stream, weight
        self.position, self.end = start, end
        self.recent = memoryview(b"")

    def read(self, offset: int, stop: int) -> memoryview:
        if stop > self.position:
            start = max(offset - _BEHIND, self.position - len(self.recent))
            kept = self.recent[start - self.position :] if start < self.position else self.recent[:0]
            if start > self.position:
                self.position += self.stream.skip(start - self.position)
            buffer = np.empty(min(stop + _AHEAD, self.end) - start, np.uint8).data
            buffer[: len(kept)] = kept
            got = self.stream.read_into(buffer[len(kept) :])
            self.position += got
            self.recent = buffer[: len(kept) + got]
            if self.position < stop:
                raise Mismatch(self.stream.failure.what if self.stream.failure else "the data ends early")
        first = self.position - len(self.recent)
        data = self.recent[offset - first : stop - first]
        if len(self.recent) > 4 * _BEHIND:
            self.recent = memoryview(bytes(self.recent[-_BEHIND:]))
        return data


class _IdleCursors:
    """The process's idle cursors, oldest first. A thread owns one by popping it, which is atomic."""

    def __init__(self) -> None:
        self.cursors: dict[int, _Cursor] = {}
        reset_after_fork(self, _IdleCursors._replace)

    def _replace(self) -> None:
        """Without the GIL a dict has a lock of its own, which a fork can catch held."""
        leave_to_parent(self.cursors)
        self.cursors = {}


_idle = _IdleCursors()
_tickets = itertools.count()


def _take(owner: object, offset: int, floor: int) -> _Cursor | None:
    """Return the cursor that is nearest to `offset`, if it is no further back than `floor`."""
    usable = [
        (cursor.position, ticket)
        for ticket, cursor in _idle.cursors.copy().items()
        if cursor.owner is owner
        and floor <= cursor.position
        and cursor.position - len(cursor.recent) <= offset < cursor.end
    ]
    return _idle.cursors.pop(max(usable)[1], None) if usable else None


def _put(cursor: _Cursor) -> None:
    _idle.cursors[next(_tickets)] = cursor
    weight_left = _CACHE_WEIGHT
    for ticket, other in reversed(_idle.cursors.copy().items()):
        weight_left -= other.weight
        if weight_left < 0:
            _idle.cursors.pop(ticket, None)


def _forget(owner: object) -> None:
    for ticket, cursor in _idle.cursors.copy().items():
        if cursor.owner is owner:
            _idle.cursors.pop(ticket, None)


class SeekableFile:
    """Reads ranges of a compressed file's content, from any thread. Raises Mismatch, never wrong bytes.

    `windows` and `checks` give a range of the items of what SeekPoints noted.
    """

    def __init__(
        self,
        location: Location,
        codec: Codec,
        size: int,
        inflated: int,
        points: NDArray[Any],
        windows: Items,
        checks: Items,
    ) -> None:
        self.token = object()
        # Unlike `__del__`, this does not run at exit, when the module's globals may be gone.
        weakref.finalize(self, _forget, self.token).atexit = False
        self._location, self._checks = location, checks
        self._codec, self._size, self._inflated = codec, size, inflated
        self._points, self._windows = points, windows
        self._starts = points["inflated"].view("<i8")

    def spans(self) -> NDArray[np.int64]:
        """Return the sizes of the stretches that can only be decoded from their start."""
        sizes = np.diff(self._starts, append=self._inflated)
        return sizes[sizes > 0]

    def stored_range(self, offset: int, size: int) -> range:
        """Estimate which stored bytes a `read` needs. Empty if it should not start from a seek point."""
        if offset >= (stop := min(offset + size, self._inflated)):
            return range(0)
        start = self._points[bisect.bisect_right(self._starts, offset) - 1].item()[1] // 8 & -CHECK_BYTES
        until = min(self._size, (self._stored_offset(stop) + 2 * CHECK_BYTES) & -CHECK_BYTES)
        return range(start, until if until - start <= size + _LARGEST_LEAD else 0)

    def read(
        self, offset: int, size: int, counter: IoCounter | None = None, fetched: Fetched | None = None
    ) -> bytes | memoryview:
        """Return a range of the content. It is short if that ends first."""
        stop = min(offset + size, self._inflated)
        if offset >= stop:
            return b""
        until = self._stored_offset(stop) + CHECK_BYTES // 4
        with _CheckedFile(self._location, self._size, self._checks, until, counter) as file:
            file.fetched = fetched
            try:
                return self._read(file, offset, stop)
            except MemoryError:
                raise out_of_memory(file.path, offset, size) from None

    def _stored_offset(self, offset: int) -> int:
        """Estimate how much of the file it takes to decode the content before `offset`."""
        point = bisect.bisect_left(self._starts, offset) - 1
        (start, bit), (end, next_bit) = self._points[point].item()[:2], self._span_end(point)
        return int(bit + (next_bit - bit) * (offset - start) // max(1, end - start)) // 8

    def _span_end(self, point: int) -> tuple[int, int]:
        """Return where a point's span ends, in the content and in bits of the file."""
        if point + 1 == len(self._points):
            return self._inflated, 8 * self._size
        end, bit = self._points[point + 1].item()[:2]
        return min(end, self._inflated), bit

    def _read(self, file: File, offset: int, stop: int) -> bytes | memoryview:
        pieces = []
        while offset < stop:
            point = bisect.bisect_right(self._starts, offset) - 1
            cursor = _take(self.token, offset, int(self._starts[point])) or self._cursor_at(file, point, stop)
            cursor.stream.file = cursor.stream.stored.stream.file = file  # An idle one has an earlier read's.
            try:
                pieces.append(cursor.read(offset, min(stop, cursor.end)))
            except Mismatch:  # A fast decoder loses the valid bytes just before damage.
                cursor = self._cursor_at(file, point, offset, exact=True)
                pieces.append(cursor.read(offset, min(stop, cursor.end)))
            offset += len(pieces[-1])
            _put(cursor)
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def _cursor_at(self, file: File, point: int, until: int, exact: bool = False) -> _Cursor:
        """Start a decoder for a point's span, and for those up to `until` that go on in the same stream."""
        start, bit, window, window_size, inside = self._points[point].item()
        last = point
        if self._codec.resume is deflate.resume:  # The others' resumed decoders know only their own block.
            for later, _, _, _, is_inside in self._points[point + 1 : point + _MOST_SPANS].tolist():
                if later >= until or not is_inside:
                    break
                last += 1
        end, next_bit = self._span_end(last)
        # No further, since a resumed decoder would reject its member's trailer. bzip2 needs a spare byte.
        stop = min(self._size, (next_bit + 15) // 8)
        first = None
        if inside and self._codec.resume:
            before = self._windows(window, window + window_size).tobytes()
            first = self._codec.resume(
                deflate.unpack_window(before) if inside == PACKED else before, bit % 8, exact
            )
        stored = Window(FileStream(file, bit // 8, stop), bit // 8)
        stream = InflatedStream(stored, self._codec, first=first)
        return _Cursor(self.token, stream, start, end, self._codec.weight)
