"""The interface that every compression's decoder implements."""

from __future__ import annotations

from typing import Any

_FIRST_FEED = 4 << 10
_MAX_OUTPUT = 256 << 10


class MemberDecoder:
    """Decodes one member of a file: a gzip member, a zstd frame, or a stream of the other formats."""

    ended = False
    error: str | None = None
    # Whether all output before an error is delivered. If not, the failing call's output is lost.
    exact = True
    # Set by a call that stopped where `resume` can start: how many bits of the used input lie after there.
    mark: int | None = None

    def decode(self, data: memoryview, out: memoryview, pause: int) -> tuple[int, int]:
        """Decode from `data` into `out`. Return (bytes used, bytes written); (0, 0) asks for more data.

        At the member's end, the bytes used are negative if earlier calls took too many. Unless `pause` is
        negative, the caller wants a `mark` once that many more bytes have been written.
        """
        raise NotImplementedError

    def window(self) -> bytes:
        """Return the state needed to resume at the mark, such as deflate's last 32 KiB."""
        return b""


class LibraryDecoder(MemberDecoder):
    """Drives an object that works like `bz2.BZ2Decompressor`."""

    exact = False

    def __init__(self, inner: Any, errors: type[Exception]) -> None:
        self._inner = inner
        self._errors = errors
        self._output_pending = False
        # The library copies what it is fed beyond the member's end, so small members get small feeds.
        self._feed = _FIRST_FEED

    def take(self, data: memoryview) -> tuple[int, bytes | memoryview]:
        """Return how much of `data` to use next, and the library's input for it. No output is pending."""
        # A trailer at the end of the input goes in alone, so that its failure costs no output.
        size = min(self._feed, len(data) - 8 if len(data) > 8 else len(data))
        self._feed = min(2 * self._feed, 1 << 20)
        return size, data[:size]

    def decode(self, data: memoryview, out: memoryview, pause: int) -> tuple[int, int]:
        used, feed = (0, b"") if self._output_pending else self.take(data)
        try:
            piece = self._inner.decompress(feed, min(len(out), _MAX_OUTPUT))
        except self._errors as error:
            self.error = str(error)
            return used, 0
        out[: len(piece)] = piece
        self._output_pending = bool(piece)
        if self._inner.eof:
            self.ended = True
            used -= len(self._inner.unused_data)
        return used, len(piece)
