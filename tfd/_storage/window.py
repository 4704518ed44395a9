"""Bytes in order, and a sliding window over them for the parsers."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tfd._storage.damage import Damage
from tfd._storage.local import LocalFile
from tfd._storage.prefetch import Prefetcher, ReadBlock
from tfd._storage.store import File
from tfd._util.cancel import check_cancelled
from tfd._util.resources import Closing
from tfd.errors import Error

CHUNK_BYTES = 1 << 20
BLOCK_BYTES = 4 << 20  # What a thread reads from a local file, or inflates, at once.

_INFLATED_BYTES = 32 << 20  # The most that is inflated ahead of a parser.
# A stream of unknown size has to deliver this much before a larger buffer is made for it.
_UNPROVEN_BYTES = 32 << 20

# Reads (descriptor, offset, buffer), and examines the bytes while they are in its CPU's cache. Returns how
# many it read, and what it found.
Examine = Callable[[int, int, memoryview], tuple[int, Any]]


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

    file: File
    path: str
    stored: Window | None = None  # The compressed bytes that it inflates.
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
    A remote file is always read ahead. Any other is read ahead only after a call of `prefetch`.
    """

    def __init__(self, stream: Stream, offset: int = 0) -> None:
        self.stream = stream
        self.path = stream.path
        self.offset = offset
        self.data = memoryview(b"")
        self.ended = False
        self.failure: Damage | None = None
        self.findings: collections.deque[tuple[int, Any]] = collections.deque(maxlen=2)
        self._prefetcher: Prefetcher | None = None
        self._by_offset = False  # Whether the prefetcher reads the file itself, and not through the stream.
        self._jumped_to = offset
        if isinstance(stream, FileStream):
            file, blocks = stream.file, stream.file.blocks()
            self.data = memoryview(file.head)[offset : stream.size]
            stream.consumed += len(self.data)
            if blocks:
                self._prefetch_file(functools.partial(_fetch, file), *blocks)

    def _prefetch_file(self, read: ReadBlock, block_bytes: int, depth: int, threads: int = 0) -> Prefetcher:
        start, stop = self.stream.consumed, self.stream.size or 0
        self._prefetcher, self._by_offset = Prefetcher(read, start, stop, block_bytes, depth, threads), True
        return self._prefetcher

    def prefetch(
        self, threads: int, size: int = 0, examine: Examine | None = None, record: int = 0
    ) -> Window:
        """Read a local file ahead on `threads` threads, or inflate a compressed one on one. Returns `self`.

        Reading starts now on the first `size` bytes of a remote or compressed file. `examine` reads the
        blocks of a plain local file, and `findings` gets the offset and result of the latest ones. Each block
        has room before it for a `record` of that size, which the last one cut.
        """
        stream, file = self.stream, self.stream.file
        if stream.stored is not None:
            stream.stored.prefetch(0, size)
        if self._prefetcher is not None:
            self._prefetcher.start(max(size, BLOCK_BYTES if threads else 0))
        elif not threads or self.ended or (file.size or 0) <= BLOCK_BYTES // 8:
            pass  # A pipe has no size. A thread that waited on it could not be stopped.
        elif stream.stored is None and isinstance(file, LocalFile):

            def read(buffer: memoryview, at: int) -> tuple[int, Any]:
                return examine(file.fileno(), at, buffer) if examine else (file.read_into(buffer, at), None)

            self._prefetch_file(read, BLOCK_BYTES, threads + 2, threads).room = min(2 * record, BLOCK_BYTES)
        else:
            depth = max(2, min(size, _INFLATED_BYTES) // BLOCK_BYTES)
            fill = functools.partial(_fill, stream)
            self._prefetcher = Prefetcher(fill, 0, sys.maxsize, BLOCK_BYTES, depth + 1, threads=1)
            self._prefetcher.start(depth * BLOCK_BYTES)
        return self

    def stop_prefetching(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.restart(0)
            self._prefetcher = None

    def _take_blocks(self, size: int, ahead: int) -> None:
        """Add prefetched blocks to `data`. After a short one, an ordinary read finds out what is wrong."""
        parts, have = [self.data], len(self.data)
        while have < size and self._prefetcher and self.offset + have != self.stream.size:
            (buffer, start, _), got, found = self._prefetcher.take(size - have + ahead)
            if found is not None:
                self.findings.append((self.offset + have, found))
            if self._by_offset:
                self.stream.consumed += got
            if start + got < len(buffer):
                self.stop_prefetching()
            parts.append(buffer[start : start + got])
            have += got
        if len(parts) == 2 and len(self.data) <= start:
            buffer[start - len(self.data) : start] = self.data
            self.data = buffer[start - len(self.data) : start + got]
        elif len(parts) > 1:
            self.data = np.concatenate([np.frombuffer(part, np.uint8) for part in parts]).data

    def need(self, size: int, ahead: int = CHUNK_BYTES) -> bool:
        """Fill `data` to `size` bytes, and about `ahead` more. Returns False if the stream ends first."""
        if len(self.data) >= size or self.ended:
            return len(self.data) >= size
        # Raised outside a handler, so that the error does not keep the blocks that were gathered.
        with contextlib.suppress(MemoryError):
            if self._prefetcher is not None:
                self._take_blocks(size, ahead)
            return len(self.data) >= size or self._read(size, ahead)
        raise out_of_memory(self.path, self.offset, size)

    def _read(self, size: int, ahead: int) -> bool:
        if self.stream.size is None and size > 2 * _UNPROVEN_BYTES and not self.need(_UNPROVEN_BYTES, 0):
            return False
        have = len(self.data)
        capacity = max(size + min(ahead, 512), have + ahead)  # The next header saves recopying a chunk.
        if self.stream.size is not None:
            capacity = min(capacity, max(have, self.stream.size - self.offset) + 1)
        buffer = np.empty(capacity, np.uint8).data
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

    def advance(self, size: int) -> None:
        self.data = self.data[size:]
        self.offset += size

    def skip(self, size: int) -> bool:
        """Advance, even beyond what has been read. Returns False if the stream ends first."""
        target = self.offset + size
        while self._prefetcher and self.offset + len(self.data) < target and not self.ended:
            if self._by_offset and not self._prefetcher.reaches(target):
                self._prefetcher.restart(min(target, self.stream.size or 0))
                break
            self.advance(len(self.data))
            self.need(1, target - self.offset)
        self.advance(min(target - self.offset, len(self.data)))
        if (beyond := target - self.offset) <= 0:
            return True
        skipped = 0 if self.ended else self.stream.skip(beyond)
        self.offset += skipped
        self.ended = skipped < beyond
        if self.ended:
            self.failure = self.stream.failure
        return not self.ended

    def read_at(self, offset: int, size: int) -> memoryview:
        """Return a range of a plain file, short if that ends first. Reading ahead grows between jumps."""
        at = offset - self.offset
        if not 0 <= at <= len(self.data) - size:
            if not 0 <= at <= len(self.data) + 4096:
                self._jumped_to = offset
            if at < 0:
                self.offset = self.stream.consumed = offset
                self.data, self.ended = memoryview(b""), False
                if self._prefetcher is not None:
                    self._prefetcher.restart(offset)
            self.skip(offset - self.offset)
            self.need(size, min(offset - self._jumped_to, CHUNK_BYTES))
        return self.data[offset - self.offset :][:size]

    def close(self) -> None:
        self.stop_prefetching()
        self.stream.close()


async def _fetch(file: File, buffer: memoryview, offset: int) -> tuple[int, None]:
    return await file.fetch_block(buffer, offset), None


def _fill(stream: Stream, buffer: memoryview, offset: int) -> tuple[int, None]:
    size = 0
    while size < len(buffer) and (got := stream.read_into(buffer[size:])):
        size += got
    return size, None
