"""Reads a remote file in order, with several of its ranges in flight."""

from __future__ import annotations

import collections
import contextlib
import mmap
import os
import threading
import weakref
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from tfd._storage.remote.retry import changed
from tfd._storage.store import IO_EXECUTOR, File, Location
from tfd._util.cancel import Cancelled, check_cancelled, result_of
from tfd._util.fork import reset_after_fork
from tfd._util.threads import TaskGroup

BLOCK_BYTES = 2 << 20
PROCESS_BLOCKS = 64  # For all files together. Once they are taken, each further file gets one.
FILE_BLOCKS = 48

_FIRST_BLOCK_BYTES = 64 << 10
_SNIFF_BYTES = 256 << 10  # A reader that has taken no more than this may want only the file's start.
_GROWTH = 16  # How many bytes are read ahead for each one that the reader has taken.


class _Memory:
    """The buffers of the blocks, and how many each file may hold.

    Buffers are mapped and used again. From malloc, the heap of each reading thread would keep the freed ones.
    """

    def __init__(self) -> None:
        self._reset()
        reset_after_fork(self, _Memory._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        # Weak, so that a file that is dropped unclosed gives its part back too.
        self._held: weakref.WeakKeyDictionary[BlockPrefetcher, int] = weakref.WeakKeyDictionary()
        self._spare: list[mmap.mmap] = []

    def claim(self, owner: BlockPrefetcher, wanted: int, in_use: int) -> int:
        """Replace the owner's claim, and return how many blocks it may hold now. It is always allowed one."""
        with self._lock:
            self._held[owner] = 0
            claims = list(self._held.values())
            share = PROCESS_BLOCKS // (1 + sum(claim > 1 for claim in claims))
            granted = max(1, min(wanted, share, PROCESS_BLOCKS - sum(claims)))
            self._held[owner] = max(granted, in_use)
            return granted

    def release(self, owner: BlockPrefetcher) -> None:
        with self._lock:
            self._held.pop(owner, None)
            if not self._held:
                self._spare.clear()

    def take(self) -> mmap.mmap:
        with self._lock:
            if self._spare:
                return self._spare.pop()
        buffer = mmap.mmap(-1, BLOCK_BYTES, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages, and not always.
            buffer.madvise(mmap.MADV_HUGEPAGE)
        return buffer

    def give(self, buffer: mmap.mmap) -> None:
        """Keep a buffer that no thread writes to any more."""
        with self._lock:
            self._spare.append(buffer)


_memory = _Memory()


class _Block(NamedTuple):
    start: int
    stop: int
    buffer: mmap.mmap
    future: Future[int] | None  # None once the data is there.

    @property
    def data(self) -> memoryview:
        return memoryview(self.buffer)[: self.stop - self.start]


class BlockPrefetcher:
    """The blocks of one file from the reader's position on. They grow in size and number as it reads on."""

    def __init__(self, location: Location, size: int) -> None:
        self._location, self._size = location, size
        self._blocks: collections.deque[_Block] = collections.deque()
        self._group: TaskGroup | None = None
        self._pid = os.getpid()
        self._position = 0
        self._taken = 0  # Bytes since the last jump.

    def start(self, file: File, offset: int, size: int) -> None:
        """Request `size` bytes from `offset`, for a reader that will go on from there to the end."""
        self._position, self._taken = offset, size
        self._request(file, offset, size, BLOCK_BYTES)

    def read_into(self, file: File, buffer: memoryview, offset: int) -> int:
        """Do `File.read_into` by the file's `read_range`."""
        blocks = self._blocks
        first, last = (blocks[0].start, blocks[-1].stop) if blocks else (self._position, self._position)
        if not first <= offset <= last + _SNIFF_BYTES or self._pid != os.getpid():
            self.close()
        try:
            block = self._block_at(file, offset, len(buffer))
        except BaseException as error:
            self.close()
            if not isinstance(error, Cancelled):
                raise
            check_cancelled()  # If this passes, the blocks were those of an earlier task, which is over.
            block = self._block_at(file, offset, len(buffer))
        part = np.frombuffer(block.data[offset - block.start :][: len(buffer)], np.uint8)
        np.frombuffer(buffer, np.uint8)[: len(part)] = part  # NumPy copies without the GIL.
        self._position = offset + len(part)
        self._taken += len(part)
        if self._position == self._size:
            self.close()
        return len(part)

    def _block_at(self, file: File, offset: int, wanted: int) -> _Block:
        blocks = self._blocks
        while blocks and blocks[0].stop <= offset:
            _, _, buffer, future = blocks.popleft()
            if future is not None and not future.cancel():
                result_of(future)  # It was skipped, but writes to its buffer until it ends.
            _memory.give(buffer)
        if blocks and blocks[0].future is None:
            return blocks[0]
        size = min(max(wanted, _GROWTH * self._taken, _FIRST_BLOCK_BYTES), BLOCK_BYTES)
        ahead = max(wanted, _GROWTH * self._taken if self._taken > _SNIFF_BYTES else 1)
        if not blocks:
            blocks.append(
                _Block(offset, min(offset + size, self._stop(file, offset)), _memory.take(), Future())
            )
        self._request(file, offset, ahead, size)
        block = blocks[0]
        assert block.future is not None
        # A block that no thread has begun is read here, since this may be a thread that it is waiting for.
        got = file.read_range(block.data, block.start) if block.future.cancel() else result_of(block.future)
        if got < block.stop - block.start:
            raise changed(self._location)
        blocks[0] = block._replace(future=None)
        return blocks[0]

    def _stop(self, file: File, offset: int) -> int:
        return file.stop if file.stop is not None and offset < file.stop < self._size else self._size

    def _request(self, file: File, offset: int, ahead: int, size: int) -> None:
        """Start blocks of `size` bytes up to `ahead` past `offset`, as far as the memory allows."""
        blocks, stop = self._blocks, self._stop(file, offset)
        starts = range(blocks[-1].stop if blocks else offset, min(offset + ahead, stop), size)
        allowed = _memory.claim(self, min(len(blocks) + len(starts), FILE_BLOCKS), len(blocks))
        for start in starts[: max(0, allowed - len(blocks))]:
            self._group = self._group or TaskGroup(IO_EXECUTOR)
            block = _Block(start, min(start + size, stop), _memory.take(), None)
            blocks.append(block._replace(future=self._group.submit(file.read_range, block.data, start)))

    def close(self) -> None:
        """Stop the requests and free the blocks. Reading may start again."""
        group, self._group = self._group, None
        if group is not None:
            group.close()
        while self._blocks:
            if (block := self._blocks.pop()).future is None:
                _memory.give(block.buffer)
        _memory.release(self)
        self._taken, self._pid = 0, os.getpid()
