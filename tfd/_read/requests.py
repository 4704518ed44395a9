"""Merges byte ranges into requests, and reads those into memory that the kernel's batches can use."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._core import IoCounter
from tfd._util.cancel import check_cancelled

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Extents = NDArray[Any]  # Of `_core.EXTENT`.

# Fills a buffer from an offset of a file, and returns how much it could.
ReadInto = Callable[[int, int, memoryview, IoCounter | None], int]
FetchInto = Callable[[int, int, memoryview, IoCounter | None], Awaitable[int]]

_BLOCK = 4 << 20  # The most to read at once.


class Costs(NamedTuple):
    """What reading costs in each of some files."""

    overheads: NDArray[np.int64]  # A request costs as much as reading this many more bytes.
    gaps: NDArray[np.int64]  # Reading a gap of this size is cheaper than another request.
    limits: NDArray[np.int64]  # A larger request saves next to nothing, and delays its first bytes.


def in_file_order(extents: Extents) -> Extents:
    files, offsets = extents["file"], extents["offset"]
    if np.where(files[1:] == files[:-1], offsets[1:] >= offsets[:-1], files[1:] > files[:-1]).all():
        return extents
    return extents[np.lexsort((offsets, files))]


def unmerged(extents: Extents) -> _core.Prefetched:
    """Return a request for each extent, or for each group of them that overlap."""
    zeros = np.zeros(int(extents["file"].max(initial=0)) + 1, np.int64)
    return _core.Prefetched(in_file_order(extents), zeros, zeros)


def _new_memory(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


class Requests:
    """The requests that read some extents, in the order of the `steps` that first need them."""

    def __init__(
        self, extents: Extents, costs: Costs, allocate: Callable[[int], memoryview] = _new_memory
    ) -> None:
        self.prefetched = _core.Prefetched(in_file_order(extents), costs.gaps, costs.limits)
        self._memory = allocate(self.prefetched.size)
        self.prefetched.keep_in(self._memory)
        self._order = np.argsort(self.prefetched.requests["step"], kind="stable")
        self.steps = self.prefetched.requests["step"][self._order]

    def __len__(self) -> int:
        return len(self._order)

    def file_and_size(self, number: int) -> tuple[int, int]:
        file, _, _, size = self.prefetched.requests[self._order[number]].item()
        return file, size

    def _blocks(self, number: int) -> Iterator[tuple[int, int, memoryview]]:
        """Yield each file, offset and buffer to fill. A request's bytes are used only if all of them come."""
        request = int(self._order[number])
        file, _, start, total = self.prefetched.requests[request].item()
        for offset in range(start, start + total, _BLOCK):
            check_cancelled()
            size = min(_BLOCK, start + total - offset)
            at = self.prefetched.find(file, offset, size)
            buffer = _new_memory(size) if at < 0 else self._memory[at : at + size]
            yield file, offset, buffer
            if at < 0:
                self.prefetched.fill(file, offset, buffer)
        self.prefetched.finish(request)

    def read(self, number: int, read_into: ReadInto, counter: IoCounter | None = None) -> None:
        """Make one request."""
        for file, offset, buffer in self._blocks(number):
            if read_into(file, offset, buffer, counter) < len(buffer):
                return

    async def fetch(self, number: int, fetch_into: FetchInto, counter: IoCounter | None = None) -> None:
        """`read`, for a coroutine."""
        for file, offset, buffer in self._blocks(number):
            if await fetch_into(file, offset, buffer, counter) < len(buffer):
                return
