"""Decompresses a file as a stream."""

from __future__ import annotations

import re
from typing import TypeGuard

from tfd._compression.codecs import MAGIC_BYTES, Codec
from tfd._compression.decoder import MemberDecoder
from tfd._compression.points import CHECK_BYTES, SeekPoints
from tfd._storage.damage import Damage
from tfd._storage.window import FileStream, Stream, Window, out_of_memory
from tfd._util.cancel import check_cancelled

_READ_BYTES = 256 << 10
_RETRY_STEP = 64
_NOT_ZERO = re.compile(rb"[^\0]")


class InflatedStream(Stream):
    """Decodes member after member from `stored`, a window on a file. Closing closes that.

    Damage ends the stream and sets `failure`. If bytes already delivered may be wrong, `suspect_from` is
    where they start. To start inside a member, pass its resumed decoder as `first`.
    """

    stored: Window

    def __init__(
        self,
        stored: Window,
        codec: Codec,
        points: SeekPoints | None = None,
        first: MemberDecoder | None = None,
    ) -> None:
        self.path = stored.path
        self.compression = codec.name
        self.points = points
        self.inflated = 0
        self.suspect_from: int | None = None
        self.consumed = stored.offset
        self.file, self.stored, self._codec = stored.stream.file, stored, codec
        self._decoder = first
        self._member = stored.offset, 0  # Where it starts, stored and inflated.
        self._may_retry = first is None and self.file.size is not None
        self._retried = False
        self._ended = False
        self.limit: Damage | None = None  # Damage known beforehand, at whose offset the stream ends.
        if points is not None:
            points.check(stored.data, stored.offset)

    def read_into(self, buffer: memoryview) -> int:
        if self.limit is not None:
            buffer = buffer[: max(0, self.limit.offset - self.inflated)]
            if self.inflated >= self.limit.offset:
                self._end(self.limit)
        filled = 0
        while filled < len(buffer) and not self._ended:
            check_cancelled()
            # A pipe may have nothing more for a long time, so what there is goes out first.
            if filled and self.file.size is None and not self._input():
                break
            if self._decoder is None:
                self._next_member()
            else:
                filled += self._step(self._decoder, buffer[filled:])
        return filled

    def _input(self) -> memoryview:
        return self.stored.data[self.consumed - self.stored.offset :]

    def _need(self, size: int) -> bool:
        stored = self.stored
        if len(self._input()) >= size:
            return True
        stored.advance(self.consumed - stored.offset)
        enough = stored.need(size, _READ_BYTES)
        if self.points is not None:
            self.points.check(stored.data, stored.offset)
        return enough

    def _next_member(self) -> None:
        magic = self._codec.magic
        # Zeros are padding before a magic number. Without one, they are part of a size.
        while magic and self._need(1):
            check_cancelled()
            found = _NOT_ZERO.search(self._input())
            self.consumed += found.start() if found else len(self._input())
            if found:
                break
        if not self._need(1):
            self._end(None)
            return
        self._need(MAGIC_BYTES)
        if magic and not magic.match(self._input()):
            name = self._codec.name
            self._fail(f"what follows byte {self.consumed} of the file is not {name} data")
            return
        self._member, self._retried = (self.consumed, self.inflated), False
        self._decoder = self._codec.start(self._input(), self.points is not None)
        if self.points is not None:
            self.points.add_member(self.inflated, self.consumed)

    def _step(self, decoder: MemberDecoder, out: memoryview) -> int:
        data, points = self._input(), self.points
        if self._retried and not decoder.exact:
            out = out[:_RETRY_STEP]
        try:
            used, made = decoder.decode(data, out, -1 if points is None else points.until_next(self.inflated))
        except MemoryError:  # For a dictionary or a chunk of the size that a header declares.
            raise out_of_memory(self.path, self.inflated) from None
        self.consumed += used
        self.inflated += made
        if decoder.error is not None:
            if decoder.exact or self._retried or not self._may_retry or not self._retry():
                self.suspect_from = self._member[1]
                self._fail(f"the {self._codec.name} data is damaged ({decoder.error})")
        elif decoder.ended:
            self._decoder = None
            self._add_block_points()
        elif points is not None and decoder.mark is not None:
            points.add_inside(self.inflated, 8 * self.consumed - decoder.mark, decoder.window())
        elif not (made or data or self._need(1)):
            self._fail(f"the {self._codec.name} data is truncated")
        return made

    def _add_block_points(self) -> None:
        if self.points is not None and self._codec.block_ends and self.file.size is not None:
            start, before = self._member
            for stored, inflated, window in self._codec.block_ends(self.file, start, self.consumed):
                self.points.add_inside(before + inflated, 8 * stored, window)

    def _retry(self) -> bool:
        """Decode the member again up to here with an exact decoder, to recover the output before damage."""
        start, before = self._member
        stored = Window(FileStream(self.file, start, self.stored.stream.size), start)
        again = InflatedStream(stored, self._codec, first=self._codec.start(stored.data, True))
        if again.skip(self.inflated - before) < self.inflated - before or again._ended:
            stored.stop_prefetching()
            return False
        self.stored.stop_prefetching()
        self.stored, self._decoder, self.consumed = stored, again._decoder, again.consumed
        self._retried = True
        if self.points is not None:
            self._check_up_to(stored.offset + len(stored.data), self.points)
        return True

    def _check_up_to(self, stop: int, points: SeekPoints) -> None:
        if stop > points.checked:
            points.check(memoryview(self.file.read_at(points.checked, stop - points.checked)), points.checked)

    def _fail(self, what: str) -> None:
        unread = max(0, (self.file.size or 0) - self.consumed)
        self._end(Damage(self.path, self.inflated, unread, what))

    def _end(self, failure: Damage | None) -> None:
        self.failure, self._ended, self._decoder = failure, True, None

    def seek_points(self) -> SeekPoints:
        """Complete the last CRC, and return the seek points. Call it after reading."""
        assert self.points is not None
        self._check_up_to(self.points.checked + -self.points.checked % CHECK_BYTES, self.points)
        return self.points

    def close(self) -> None:
        self._end(self.failure)
        self.stored.close()


def is_suspect(stream: Stream) -> TypeGuard[InflatedStream]:
    """Return whether some bytes that a stream has given failed a later check of their compression."""
    return isinstance(stream, InflatedStream) and stream.suspect_from is not None


def is_cut(window: Window) -> bool:
    """Return whether a stream has ended early, and not because its compressed data failed a check."""
    return window.failure is not None and not is_suspect(window.stream)


def stop_before_suspect(window: Window, earlier: InflatedStream) -> None:
    """Make a new window end before the bytes that an earlier read of its file found suspect."""
    assert isinstance(window.stream, InflatedStream)
    assert earlier.failure is not None and earlier.suspect_from is not None
    lost = earlier.inflated - earlier.suspect_from + earlier.failure.size
    window.stream.limit = earlier.failure._replace(offset=earlier.suspect_from, size=lost)
    window.data, window.ended = window.data[: earlier.suspect_from], False
