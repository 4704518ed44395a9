"""Bytes in order, and a sliding window over them for the parsers."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfd._storage.damage import Damage
from tfd._storage.store import File
from tfd._util.cancel import check_cancelled
from tfd._util.resources import Closing
from tfd.errors import Error

CHUNK_BYTES = 1 << 20

# A stream of unknown size has to deliver this much before a larger buffer is made for it.
_UNPROVEN_BYTES = 32 << 20


class OutOfMemory(Error, MemoryError):
    """A file holds, or declares, more in one piece than there is memory for."""


def out_of_memory(path: str, offset: int, size: int | None = None) -> OutOfMemory:
    """Return the error for a failed allocation while reading `path`."""
    what = "the data there" if size is None else f"{size:,} bytes in one piece"
    return OutOfMemory(
        f"{path}, offset {offset}: not enough memory to read {what}. Raise the memory limit, or leave the "
        "file out."
    )


class Stream(Closing):
    """Bytes in order. `size` is where they end, if that is known; `consumed` counts stored bytes."""

    path: str
    compression: str | None = None
    size: int | None = None
    consumed: int = 0
    failure: Damage | None = None  # Why the bytes end early.

    def read_into(self, buffer: memoryview) -> int:
        """Fill some of `buffer`, and return how much: 0 only at the end."""
        raise NotImplementedError

    def skip(self, size: int) -> int:
        """Pass over `size` bytes, and return how many there were."""
        scratch = np.empty(min(size, CHUNK_BYTES), np.uint8).data
        left = size
        while left and (got := self.read_into(scratch[:left])):
            check_cancelled()
            left -= got
        return size - left


class FileStream(Stream):
    """A file's stored bytes from `start` to `stop`. Closing it closes the file."""

    def __init__(self, file: File, start: int = 0, stop: int | None = None) -> None:
        self.file = file
        self.path = file.path
        self.size = file.size if stop is None else stop
        self.consumed = start
        file.stop = stop

    def read_into(self, buffer: memoryview) -> int:
        if self.size is not None:
            buffer = buffer[: max(0, self.size - self.consumed)]
        got = self.file.read_into(buffer, self.consumed) if buffer else 0
        self.consumed += got
        if buffer and not got and self.size is not None:
            lost = self.size - self.consumed
            self.failure = Damage(self.path, self.consumed, lost, "the file was truncated while it was read")
        return got

    def skip(self, size: int) -> int:
        if self.size is None:
            return super().skip(size)
        size = min(size, max(0, self.size - self.consumed))
        self.consumed += size
        return size

    def close(self) -> None:
        self.file.close()


class Window(Closing):
    """`data` is the stream's content from `offset` on, as far as it has been read.

    A buffer is never written to once it has been `data`, so slices of it can be kept. A stream that
    turns out to be damaged ends there, and leaves the reason in `failure` for the parser to report.
    """

    def __init__(self, stream: Stream, offset: int = 0) -> None:
        self.stream = stream
        self.path = stream.path
        self.offset = offset
        self.data = memoryview(b"")
        self.ended = False
        self.failure: Damage | None = None

    def need(self, size: int, ahead: int = CHUNK_BYTES) -> bool:
        """Fill `data` to `size` bytes, and up to `ahead` more. Returns False if the stream ends first."""
        have = len(self.data)
        if have >= size or self.ended:
            return have >= size
        if self.stream.size is None and size > 2 * _UNPROVEN_BYTES:
            if not self.need(_UNPROVEN_BYTES, ahead=0):
                return False
            have = len(self.data)
        capacity = max(size, have + ahead)
        if self.stream.size is not None:
            capacity = min(capacity, max(have, self.stream.size - self.offset) + 1)
        try:
            buffer = np.empty(capacity, np.uint8).data
        except MemoryError:
            raise out_of_memory(self.path, self.offset, size) from None
        buffer[:have] = self.data
        while have < size and not self.ended:
            check_cancelled()
            got = self.stream.read_into(buffer[have:])
            have += got
            self.ended = got == 0
        self.data = buffer[:have]
        if self.ended:
            self.failure = self.stream.failure
        return have >= size

    def next_finding(self) -> tuple[int, Any] | None:
        """Return the offset of the next block that was examined while reading ahead, and the result."""
        return None

    def advance(self, size: int) -> None:
        self.data = self.data[size:]
        self.offset += size

    def skip(self, size: int) -> bool:
        """Advance, even beyond what has been read. Returns False if the stream ends first."""
        beyond = size - len(self.data)
        self.advance(min(size, len(self.data)))
        if beyond <= 0:
            return True
        skipped = 0 if self.ended else self.stream.skip(beyond)
        self.offset += skipped
        self.ended = skipped < beyond
        if self.ended:
            self.failure = self.stream.failure
        return not self.ended

    def close(self) -> None:
        self.stream.close()
