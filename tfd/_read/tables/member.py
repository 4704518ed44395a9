"""A tar member as a file object, for decoders that use only a part of it."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tfd._read.table import Reads
    from tfd._read.tables.tar import TarTable

_BLOCK = 16 << 10
_SMALL = 128 << 10  # Reading less than all of it would take longer.


def encoded(field: str) -> bytes:
    return field.encode("utf-8", "surrogateescape")


class Member:
    """Reads nothing until it is asked to, and then no byte twice. `head` is what the planner reads ahead."""

    def __init__(self, table: TarTable, position: int, field: str, reads: Reads = None) -> None:
        self.table, self.position, self.field, self._reads = table, position, field, reads
        self.file = table.key_table.place(position)[0]
        self.offset, self.header_size, _, stored, self.size = table.reader.places(position)[field]
        is_packed = bool(table.index.shards["compression"][self.file])
        # A sparse member has to be expanded, and a compressed one inflated from far before any range.
        self._is_whole = stored != self.size or stored <= _SMALL or is_packed
        self.head = stored if self._is_whole else _BLOCK
        self.failure: Exception | None = None  # Of the storage, and so not the sample's fault.
        self._blocks: dict[int, memoryview] = {}
        self._at = 0

    def fetch(self, start: int, stop: int) -> None:
        """Read a range in one request, less the ends of it that have been read."""
        stop = min(stop, self.size)
        while start < stop and (known := self._known(start)):
            start += len(known)
        for first in sorted(self._blocks, reverse=True):
            if start < first < stop <= first + len(self._blocks[first]):
                stop = first
        if start >= stop or self.failure:
            return
        at = np.array([self.position], np.int64)
        try:
            if self._is_whole:
                start, data = (
                    0,
                    self.table.reader.gather(at, [[encoded(self.field)]], False, self._reads)[4][0],
                )
            else:
                span = np.array([start]), np.array([stop - start])
                (data,) = self.table.read_ranges(self.field, at, *span, self._reads)
            self._blocks[start] = memoryview(data)
        except Exception as error:  # A codec would swallow it, or take it for damage.
            self.failure = error

    def _known(self, start: int) -> Any:
        for first, block in self._blocks.items():
            if first <= start < first + len(block):
                return block[start - first :]
        return b""

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes. After a `failure`, which the caller must raise, there may be none."""
        if not self._known(self._at):
            self.fetch(self._at, self._at + (max(size, _BLOCK) if self._at else _BLOCK))
        data = bytes(self._known(self._at)[:size])
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self.size)[whence])
        return self._at

    def tell(self) -> int:
        return self._at
