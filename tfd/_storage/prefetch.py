"""The one prefetcher for reading in order: a queue of blocks that are being read ahead of a `Window`."""

from __future__ import annotations

import collections
import contextlib
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from tfd._util.cancel import CancelToken, result_of
from tfd._util.fork import reset_after_fork
from tfd._util.threads import TaskGroup

PROCESS_BYTES = 256 << 20  # For all remote files together. Once it is used up, each file gets one block.

_FIRST_BLOCK_BYTES = 64 << 10
_SNIFF_BYTES = 256 << 10  # A reader that has taken no more than this may want only the file's start.
_HEADROOM = 8  # The space before a block is its size divided by this.
_GROWTH = 16  # How many bytes are requested ahead for each one that the reader has taken.

# Fills a buffer from an offset. Returns the number of bytes, and what it has found in them, or None.
ReadBlock = Callable[[memoryview, int], Any]


class Block(NamedTuple):
    """`buffer[start:]` is to be filled. The space before it is for the record that the last block cut."""

    buffer: memoryview
    start: int
    future: Future[tuple[int, Any]]


class _Budget:
    """Shares PROCESS_BYTES among the prefetchers of remote files."""

    def __init__(self) -> None:
        self._reset()
        reset_after_fork(self, _Budget._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._claims: weakref.WeakKeyDictionary[Prefetcher, int] = weakref.WeakKeyDictionary()

    def claim(self, owner: Prefetcher, wanted: int, held: int) -> int:
        """Replace the owner's claim, and return how many bytes it may hold now."""
        with self._lock:
            self._claims.pop(owner, None)
            others = list(self._claims.values())
            granted = min(wanted, PROCESS_BYTES // (len(others) + 1), PROCESS_BYTES - sum(others))
            if max(granted, held) > 0:
                self._claims[owner] = max(granted, held)
            return granted


_budget = _Budget()

# Spare memory by block size, for as long as a prefetcher or a block of that size lives.
_pools: weakref.WeakValueDictionary[int, collections.deque[mmap.mmap]] = weakref.WeakValueDictionary()


def _pooled_buffer(pool: collections.deque[mmap.mmap], size: int) -> memoryview:
    """Return a block that goes back to `pool`. From malloc, each thread's heap would keep the freed ones."""
    try:
        memory = pool.pop()
    except IndexError:
        memory = mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE)  # The second half is aligned for huge pages.
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not always.
            memory.madvise(mmap.MADV_HUGEPAGE, size)
    array = np.frombuffer(memory, np.uint8, offset=size - size // _HEADROOM)
    weakref.finalize(array, pool.append, memory).atexit = False
    return array.data


class Prefetcher:
    """Keeps up to `depth` blocks of `block_bytes` in flight, from `offset` to `stop`.

    With `threads`, it reads on that many of its own. Without, `read` is a coroutine that waits for a
    server: blocks then start small and few, grow as the reader goes on, and count against PROCESS_BYTES.

    Each block has a new buffer, which the reader keeps. So a block is dropped just by cancelling its future.
    """

    def __init__(
        self, read: ReadBlock, offset: int, stop: int, block_bytes: int, depth: int, threads: int = 0
    ) -> None:
        self._read, self._stop, self._block_bytes = read, stop, block_bytes
        self._depth, self._threads = depth, threads
        self._blocks: collections.deque[Block] = collections.deque()
        self._pool = _pools.setdefault(block_bytes, collections.deque(maxlen=128))
        self._group: TaskGroup | None = None
        self._is_started = False
        self.room = 0  # The least space before a block of a local file.
        self.restart(offset)

    def restart(self, offset: int) -> None:
        """Cancel all blocks. Reading may go on from `offset`."""
        if self._group is not None:
            self._group.close()
            _budget.claim(self, 0, 0)
        self._blocks.clear()
        self._group, self._pid = None, os.getpid()
        self._offset = self._end = offset  # Of the first block, and after the last.
        self._taken = 0

    def reaches(self, offset: int) -> bool:
        """Return whether reading on to `offset` is cheaper than restarting there."""
        return offset <= self._end + _SNIFF_BYTES

    def start(self, size: int) -> None:
        """Request the next `size` bytes now, for a reader that will go on to the end."""
        self._taken, self._is_started = max(size, self._taken), True
        self._request(size, min(max(size, _FIRST_BLOCK_BYTES), self._block_bytes))

    def take(self, wanted: int) -> tuple[Block, int, Any]:
        """Return the next block, with `read`'s result. The reader has use for `wanted` bytes."""
        if self._threads:
            self._request(self._depth * self._block_bytes, self._block_bytes)
            assert self._group is not None
            self._group.require_process()
            size, found = result_of(self._blocks[0].future)
        else:
            if self._pid != os.getpid():
                self.restart(self._offset)
            size = min(max(wanted, _GROWTH * self._taken, _FIRST_BLOCK_BYTES), self._block_bytes)
            if not self._blocks:
                self._add(size)
            self._request(max(wanted, _GROWTH * self._taken if self._taken > _SNIFF_BYTES else 0), size)
            buffer, start, future = self._blocks[0]
            if future.done() and future.exception():  # The failure may be over.
                future = self._submit(buffer[start:], self._offset)
            size, found = result_of(future)
        self._offset += size
        self._taken += size
        return self._blocks.popleft(), size, found

    def _request(self, ahead: int, size: int) -> None:
        """Add blocks of `size` bytes, as many as fit in `ahead` bytes."""
        ahead = min(ahead, self._depth * self._block_bytes, self._stop - self._offset)
        if not self._threads and ahead > size:
            ahead = _budget.claim(self, ahead, self._end - self._offset)
        while self._end < self._stop and min(self._end + size, self._stop) <= self._offset + ahead:
            self._add(size)

    def _submit(self, buffer: memoryview, offset: int) -> Future[tuple[int, Any]]:
        """Start a block. Nothing else here depends on what completes its future."""
        # A file may outlive the task that opened it, so only `restart` cancels its blocks.
        group = self._group = self._group or TaskGroup(self._threads, CancelToken(inherit=False))
        return (group.submit if self._threads else group.start)(self._read, buffer, offset)

    def _add(self, size: int) -> None:
        start, size = size // _HEADROOM, min(size, self._stop - self._end)
        if size == self._block_bytes and (self._is_started or not self._threads):
            buffer = _pooled_buffer(self._pool, size)
        else:  # The few blocks of a local file come from the reader's own heap, which outlasts the file.
            start = max(start, self.room)
            buffer = np.empty(start + size, np.uint8).data
        self._blocks.append(Block(buffer, start, self._submit(buffer[start:], self._end)))
        self._end += size
