"""Reading ahead of a parser on other threads: the bytes of a window, and the next files."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from tfd._storage.damage import Damage
from tfd._storage.local import LocalFile
from tfd._storage.store import IO_EXECUTOR, File, Location
from tfd._storage.window import CHUNK_BYTES, FileStream, Stream, Window, out_of_memory
from tfd._util.cancel import result_of
from tfd._util.resources import Closing
from tfd._util.threads import TaskGroup, ordered_map

BLOCK_BYTES = 4 << 20

# How much of the next remote files is requested while one is read, and how many of them at most.
_NEXT_BYTES = 64 << 20
_FIRST_NEXT_BYTES = 8 << 20  # While the first file is read, since a few records may be all that is wanted.
_NEXT_FILES = 16

# Left free before each block, so that the record cut by the last block's end is completed in place.
_HEADROOM = 512 << 10

# Reads (descriptor, offset, buffer), and examines the bytes while they are in its CPU's cache. Returns how
# many it read, and what it found. Whatever stops it early is met again by the ordinary read that follows.
Examine = Callable[[int, int, memoryview], tuple[int, Any]]


class _Block(NamedTuple):
    buffer: memoryview
    size: int
    failure: Damage | None
    finding: Any = None


def _new_buffer(size: int) -> memoryview:
    """Allocate a block. Do so on the reader's thread, or each thread's malloc heap would keep freed ones."""
    return np.empty(_HEADROOM + size, np.uint8).data


def _fill(buffer: memoryview, stream: Stream, size: int = 0, finding: Any = None) -> _Block:
    while _HEADROOM + size < len(buffer) and (got := stream.read_into(buffer[_HEADROOM + size :])):
        size += got
    return _Block(buffer, size, stream.failure, finding)


def _inflated_blocks(stream: Stream, ahead: int) -> Generator[_Block, None, None]:
    """Read a stream's blocks on one thread, which is at work when this returns."""
    ended = False

    def read(buffer: memoryview | None) -> _Block:
        nonlocal ended
        if ended or buffer is None:
            return _Block(memoryview(b""), 0, None)
        block = _fill(buffer, stream)
        ended = block.size < BLOCK_BYTES
        return block

    buffers = (None if ended or not number else _new_buffer(BLOCK_BYTES) for number in itertools.count())
    blocks = ordered_map(read, buffers, 1, ahead)
    next(blocks)
    return blocks


def _stored_blocks(
    file: LocalFile, start: int, end: int, threads: int, examine: Examine | None
) -> Generator[_Block, None, None]:
    def read(part: tuple[int, memoryview]) -> _Block:
        offset, buffer = part
        size, finding = examine(file.fileno(), offset, buffer[_HEADROOM:]) if examine else (0, None)
        return _fill(buffer, FileStream(file, offset + size, offset + len(buffer) - _HEADROOM), size, finding)

    parts = ((at, _new_buffer(min(BLOCK_BYTES, end - at))) for at in range(start, end + 1, BLOCK_BYTES))
    return ordered_map(read, parts, threads, ahead=threads + 1)


def _blocks(
    stream: Stream, threads: int, inflated_bytes: int, examine: Examine | None
) -> Generator[_Block, None, None]:
    if isinstance(stream, FileStream) and isinstance(stream.file, LocalFile) and stream.size is not None:
        return _stored_blocks(stream.file, stream.consumed, stream.size, threads, examine)
    return _inflated_blocks(stream, max(2, inflated_bytes // BLOCK_BYTES))


class _AheadWindow(Window):
    def __init__(self, window: Window, threads: int, inflated_bytes: int, examine: Examine | None) -> None:
        super().__init__(window.stream, window.offset)
        self.data = window.data
        self._blocks = _blocks(window.stream, threads, inflated_bytes, examine)
        self._findings: collections.deque[tuple[int, Any]] = collections.deque(maxlen=2)

    def need(self, size: int, ahead: int = CHUNK_BYTES) -> bool:
        # Raised outside a handler, so that the error does not keep the blocks that were gathered.
        with contextlib.suppress(MemoryError):
            return self._gather(size)
        raise out_of_memory(self.path, self.offset, size)

    def _gather(self, size: int) -> bool:
        have, blocks = len(self.data), []
        while have < size and not self.ended:
            block = next(self._blocks)
            blocks.append(block)
            if block.finding is not None:
                self._findings.append((self.offset + have, block.finding))
            have += block.size
            if block.size < BLOCK_BYTES:
                self.ended, self.failure = True, block.failure
        if len(blocks) == 1 and len(self.data) <= _HEADROOM:
            buffer, start = blocks[0].buffer, _HEADROOM - len(self.data)
            buffer[start:_HEADROOM] = self.data
            self.data = buffer[start : start + have]
        elif blocks:
            parts = [self.data, *(block.buffer[_HEADROOM : _HEADROOM + block.size] for block in blocks)]
            self.data = np.concatenate([np.frombuffer(part, np.uint8) for part in parts]).data
        return have >= size

    def next_finding(self) -> tuple[int, Any] | None:
        return self._findings.popleft() if self._findings else None

    def skip(self, size: int) -> bool:
        while size and self.need(1):
            step = min(size, len(self.data))
            self.advance(step)
            size -= step
        return size == 0

    def close(self) -> None:
        self._blocks.close()
        super().close()


def read_ahead(
    window: Window, threads: int, inflated_bytes: int = 0, examine: Examine | None = None
) -> Window:
    """Take over a window. A plain file is read on `threads` threads, and a compressed one inflated on one.

    Inflating starts at once, and stays ahead by two blocks, or by `inflated_bytes` if that is more.
    `examine` sees the blocks of a plain local file, and what it finds is the window's `next_finding`.
    A pipe is left as it is, because a thread waiting on it could not be stopped.
    """
    stream = window.stream
    stored = getattr(getattr(stream, "file", None), "size", None)
    if threads <= 0 or window.ended or stored is None or stored <= BLOCK_BYTES // 8:
        return window
    return _AheadWindow(window, threads, inflated_bytes, examine)


class FileOpener(Closing):
    """Opens files that are read one after another. The next remote ones start early."""

    def __init__(self, paths: Iterable[Location]) -> None:
        self._coming = collections.deque(path for path in paths if not path.store.is_mounted)
        self._started: collections.deque[tuple[File, Future[int]]] = collections.deque()
        self._group: TaskGroup | None = None

    def open(self, path: Location) -> File:
        """Open any file. One that is next among `paths` may have some of its bytes already."""
        if not self._coming or path != self._coming[0]:
            return path.open()
        self._coming.popleft()
        ahead = _NEXT_BYTES if self._group else _FIRST_NEXT_BYTES
        self._group = self._group or TaskGroup(IO_EXECUTOR)
        self._group.require_process()
        size = _NEXT_BYTES
        if self._started:
            if not (future := self._started[0][1]).cancel():
                size = result_of(future)
            file = self._started.popleft()[0]
        else:
            file = path.open()
        count = min(max(1, _NEXT_BYTES // max(size, 1)), _NEXT_FILES)
        for following in itertools.islice(self._coming, len(self._started), max(count, len(self._started))):
            opened = following.open()
            self._started.append((opened, self._group.submit(_start_reading, opened, ahead // count)))
        return file

    def close(self) -> None:
        if self._group is not None:
            self._group.close()
        while self._started:
            self._started.pop()[0].close()


def _start_reading(file: File, size: int) -> int:
    """Request the start of a file, and return the file's size."""
    with contextlib.suppress(Exception):  # It is raised again when the file is read.
        file.start_reading(size)
        return file.size or 0
    return _NEXT_BYTES
