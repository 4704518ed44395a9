"""What the decoders of all compressions have in common."""

from __future__ import annotations

from typing import Any

_FIRST_FEED = 4 << 10
_MAX_OUTPUT = 256 << 10


class Decoder:
    """Decodes one member of a file: a gzip member, a zstd frame, or a stream of the other formats."""

    ended = False
    error: str | None = None
    # Whether all output before an error is delivered. If not, the failing call's output is lost.
    exact = True
    # Set by a call that stopped where `resume` can start: how many bits of the used input lie after there.
    mark: int | None = None

    def decode(self, data: memoryview, out: memoryview, pause: int) -> tuple[int, int]:
        """Returns how much of `data` was used, and of `out` filled; (0, 0) for no data asks for more.

        At the member's end, the first is negative if earlier calls took too much. Unless `pause` is
        negative, a mark is wanted once that many more bytes have come out.
        """
        raise NotImplementedError

    def window(self) -> bytes:
        """What resuming at the mark needs to know."""
        return b""


class LibraryDecoder(Decoder):
    """Drives an object that works like `bz2.BZ2Decompressor`."""

    exact = False

    def __init__(self, inner: Any, errors: type[Exception]) -> None:
        self._inner = inner
        self._errors = errors
        self._busy = False
        # The library copies what it is fed beyond the member's end, so small members get small feeds.
        self._feed = _FIRST_FEED

    def take(self, data: memoryview) -> tuple[int, bytes | memoryview]:
        """How much of `data` to use next, and what to feed for it. All earlier output has been delivered."""
        # A trailer at the end of the input goes in alone, so that its failure costs no output.
        size = min(self._feed, len(data) - 8 if len(data) > 8 else len(data))
        self._feed = min(2 * self._feed, 1 << 20)
        return size, data[:size]

    def decode(self, data: memoryview, out: memoryview, pause: int) -> tuple[int, int]:
        used, feed = (0, b"") if self._busy else self.take(data)
        try:
            piece = self._inner.decompress(feed, min(len(out), _MAX_OUTPUT))
        except self._errors as error:
            self.error = str(error)
            return used, 0
        out[: len(piece)] = piece
        self._busy = bool(piece)
        if self._inner.eof:
            self.ended = True
            used -= len(self._inner.unused_data)
        return used, len(piece)
