"""Reads a remote file in order, with several of its ranges in flight."""

from __future__ import annotations

import collections
import os
import threading
import weakref
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._storage.remote.retry import changed
from tfd._storage.store import IO_EXECUTOR, File, Location
from tfd._util.cancel import Cancelled, check_cancelled, result_of
from tfd._util.fork import reset_after_fork
from tfd._util.threads import TaskGroup

if TYPE_CHECKING:
    from numpy.typing import NDArray

PROCESS_BYTES = 128 << 20  # For all files together. Each may hold one block besides.
FILE_BYTES = 64 << 20
BLOCK_BYTES = 2 << 20

_FIRST_BLOCK_BYTES = 64 << 10
_SNIFF_BYTES = 256 << 10  # A reader that has taken no more than this may want only the file's start.
_GROWTH = 16  # How many bytes are read ahead for each one that the reader has taken.


class _Budget:
    """Shares `PROCESS_BYTES` among the files. One that is dropped unclosed gives its part back too."""

    def __init__(self) -> None:
        self._reset()
        reset_after_fork(self, _Budget._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._held: weakref.WeakKeyDictionary[Prefetcher, int] = weakref.WeakKeyDictionary()

    def claim(self, owner: Prefetcher, wanted: int, in_use: int) -> int:
        """Replace the owner's claim, and return how much it may hold now."""
        with self._lock:
            self._held[owner] = 0
            granted = min(wanted, PROCESS_BYTES // len(self._held), PROCESS_BYTES - sum(self._held.values()))
            self._held[owner] = max(granted, in_use)
            return granted

    def release(self, owner: Prefetcher) -> None:
        with self._lock:
            self._held.pop(owner, None)


_budget = _Budget()


class _Block(NamedTuple):
    start: int
    stop: int
    data: NDArray[Any]
    future: Future[int] | None  # None once the data is there.


class Prefetcher:
    """The blocks of one file from the reader's position on. They grow in size and number as it reads on."""

    def __init__(self, location: Location, size: int) -> None:
        self._location, self._size = location, size
        self._blocks: collections.deque[_Block] = collections.deque()
        self._group: TaskGroup | None = None
        self._pid = os.getpid()
        self._position = 0
        self._taken = 0  # Bytes since the last jump.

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
        part = block.data[offset - block.start :][: len(buffer)]
        np.frombuffer(buffer, np.uint8)[: len(part)] = part  # NumPy copies without the GIL.
        self._position = offset + len(part)
        self._taken += len(part)
        if self._position == self._size and self._group is not None:
            self.close()
        return len(part)

    def _block_at(self, file: File, offset: int, wanted: int) -> _Block:
        blocks = self._blocks
        while blocks and blocks[0].stop <= offset:
            if (skipped := blocks.popleft().future) is not None and not skipped.cancel():
                result_of(skipped)  # Until it ends, it holds its memory.
        if blocks and blocks[0].future is None:
            return blocks[0]
        stop = file.stop if file.stop is not None and offset < file.stop < self._size else self._size
        size = min(max(wanted, _GROWTH * self._taken, _FIRST_BLOCK_BYTES), BLOCK_BYTES)
        if not blocks:
            end = min(offset + size, stop)
            blocks.append(_Block(offset, end, np.empty(end - offset, np.uint8), Future()))
        ahead = max(wanted, _GROWTH * self._taken if self._taken > _SNIFF_BYTES else 0)
        self._request_up_to(file, min(offset + ahead, stop), size, stop)
        start, end, data, future = blocks[0]
        assert future is not None
        # A block that no thread has begun is read here, since this may be a thread that it is waiting for.
        got = file.read_range(data.data, start) if future.cancel() else result_of(future)
        if got < end - start:
            raise changed(self._location)
        blocks[0] = _Block(start, end, data, None)
        return blocks[0]

    def _request_up_to(self, file: File, goal: int, size: int, stop: int) -> None:
        """Start blocks of `size` bytes until they reach `goal`, as far as the memory allows."""
        first, start = self._blocks[0].stop, self._blocks[-1].stop
        if start >= goal and self._group is None:
            return
        limit = first + _budget.claim(self, min(max(goal, start) - first + size, FILE_BYTES), start - first)
        self._group = self._group or TaskGroup(IO_EXECUTOR)
        while start < goal and (end := min(start + size, stop)) <= limit:
            data = np.empty(end - start, np.uint8)
            self._blocks.append(
                _Block(start, end, data, self._group.submit(file.read_range, data.data, start))
            )
            start = end

    def close(self) -> None:
        """Stop the requests and free the blocks. Reading may start again."""
        group, self._group = self._group, None
        if group is not None:
            group.close()
            _budget.release(self)
        self._blocks.clear()
        self._taken, self._pid = 0, os.getpid()
