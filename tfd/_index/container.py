"""The index's envelope: a header, named sections, a table of them, and a CRC for each block."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import stat
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from tfd import _core
from tfd._formats.sniff import INDEX_MAGIC
from tfd._storage.atomic import AtomicFile
from tfd._util.machine import memory_bytes
from tfd._util.threads import ordered_map

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

VERSION = 1

_HEADER = struct.Struct("<8sIIQQ32x")  # Magic, version, section count, table offset, body size.
_SECTION = struct.Struct("<48sQQ")  # Name, offset, size.
_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20


class ForeignFile(Exception):
    """The file is not an index that this release may read or replace."""


def replacement(path: str) -> AtomicFile:
    """Start the file that replaces `path`. A link there goes, since its target is another folder's file."""
    if os.path.islink(path):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    return AtomicFile(path)


def _map(file: BinaryIO, size: int, body: int = 0) -> tuple[_core.IndexMap, bool]:
    """Map a file, or a temporary copy if its mount refuses, as some FUSE mounts do. True if it was copied."""
    # Reading ahead warms an index quickly, but only churns the cache if the index cannot stay in it.
    random = body > memory_bytes() // 4
    try:
        return _core.IndexMap(file.fileno(), size, body, random), False
    except OSError as error:
        if error.errno not in (errno.ENODEV, errno.ENOSYS, errno.ENOTSUP):
            raise
    with tempfile.TemporaryFile() as copy:
        file.seek(0)
        shutil.copyfileobj(file, copy)
        copy.truncate(size)  # The file may have been cut meanwhile, which the checksums will show.
        return _core.IndexMap(copy.fileno(), size, body, random), True


class Container:
    """An open container. Raises IndexFault if it is damaged, and ForeignFile if it is not ours."""

    def __init__(self, path: str) -> None:
        self.path = path
        if not stat.S_ISREG(mode := os.stat(path).st_mode):  # Opening a FIFO would wait for a writer.
            raise ForeignFile("it is a folder" if stat.S_ISDIR(mode) else "it is not a regular file")
        with open(path, "rb", buffering=0) as file:
            fd = file.fileno()
            self.status = os.fstat(fd)
            self.size = self.status.st_size
            header = os.pread(fd, _HEADER.size, 0)
            # A cut or damaged index is still ours if either of its ends says so.
            if (
                not INDEX_MAGIC.startswith(header[:8])
                and os.pread(fd, 8, max(0, self.size - 8)) != INDEX_MAGIC
            ):
                raise ForeignFile("it is not a tfd index")
            _, version, count, table, body = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            if not body or self.size != body + 4 * -(-body // _core.INDEX_BLOCK) + len(INDEX_MAGIC):
                raise _core.IndexFault("the index is not the size that its header gives")
            self.map, _ = _map(file, self.size, body)
        self.map.check(0, _HEADER.size)
        if version != VERSION:
            raise ForeignFile(f"it is an index of format {version}, from a newer release of tfd")
        entries = _SECTION.iter_unpack(self._bytes(table, count * _SECTION.size))
        self.sections = {name.rstrip(b"\0").decode("latin-1"): (at, size) for name, at, size in entries}

    def _bytes(self, offset: int, size: int) -> memoryview:
        self.map.check(offset, size)
        return memoryview(self.map)[offset : offset + size]

    def span(self, name: str) -> tuple[int, int]:
        """Return a section's offset and size. An absent section is an empty one."""
        return self.sections.get(name, (0, 0))

    def array(self, name: str, dtype: DTypeLike, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Return a checked view of a section, or of a range of its items."""
        offset, size = self.span(name)
        item = np.dtype(dtype).itemsize
        stop = size // item if stop is None else stop
        if not 0 <= start <= stop <= size // item:
            raise _core.IndexFault(f"the section {name!r} is too short")
        return np.frombuffer(self._bytes(offset + start * item, (stop - start) * item), dtype)

    def is_valid(self) -> bool:
        try:
            self.map.check(0, self.map.body)
        except _core.IndexFault:
            return False
        return True


class ContainerWriter:
    """Writes sections one after another to a new, readable and writable file.

    It writes whole huge pages at a time, which lets Linux cache and map the index in huge pages. That saves
    a lookup most of its TLB misses.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._page, self._spare = (np.empty(_HUGE_PAGE, np.uint8).data for _ in range(2))
        self._end = 0
        self._sums: list[bytes] = []  # The blocks' CRCs, for each page that has been written.
        self.sections: dict[str, tuple[int, int]] = {}
        self._append(INDEX_MAGIC.ljust(_HEADER.size, b"\0"))

    def _filled(self, pieces: Iterable[bytes | NDArray[Any]]) -> Iterator[tuple[int, memoryview]]:
        """Copy the pieces into pages, and yield each full one after its offset. Two pages take turns."""
        for piece in pieces:
            data = memoryview(piece) if isinstance(piece, bytes) else piece.view(np.uint8).data
            while data:
                filled = self._end % _HUGE_PAGE
                size = min(len(data), _HUGE_PAGE - filled)
                self._page[filled : filled + size] = data[:size]
                self._end, data = self._end + size, data[size:]
                if filled + size == _HUGE_PAGE:
                    yield self._summed(_HUGE_PAGE)
                    self._page, self._spare = self._spare, self._page

    def _summed(self, size: int) -> tuple[int, memoryview]:
        offset, data = self._end - size, self._page[:size]
        self._sums[offset // _HUGE_PAGE :] = [_core.block_checksums(data).tobytes()]
        return offset, data

    def _write(self, page: tuple[int, memoryview]) -> None:
        offset, data = page
        self._file.seek(offset)
        self._file.write(data)
        self._file.flush()

    def _append(self, piece: bytes) -> None:
        for page in self._filled([piece]):
            self._write(page)

    def _align(self) -> int:
        self._append(bytes(-self._end % _ALIGNMENT))
        return self._end

    def add(self, name: str, pieces: Iterable[bytes | NDArray[Any]]) -> None:
        start = self._align()
        # A thread writes each page while this one prepares the next.
        for _ in ordered_map(self._write, self._filled(pieces), 1, 1, interruptible=False):
            pass
        self.sections[name] = start, self._end - start

    def mapper(self) -> Callable[[], _core.IndexMap]:
        """Return a function that maps what has been written so far."""
        self._write(self._summed(self._end % _HUGE_PAGE))
        first, copied = _map(self._file, self._end)
        return (
            (lambda: first) if copied else functools.partial(_core.IndexMap, self._file.fileno(), self._end)
        )

    def finish(self) -> None:
        table = self._align()
        for name, span in self.sections.items():
            self._append(_SECTION.pack(name.encode(), *span))
        self._write(self._summed(self._end % _HUGE_PAGE))
        self._file.seek(0)
        self._file.write(_HEADER.pack(INDEX_MAGIC, VERSION, len(self.sections), table, self._end))
        self._file.seek(0)
        first = _core.block_checksums(self._file.read(_core.INDEX_BLOCK)).tobytes()  # Now with the header.
        self._file.seek(self._end)
        self._file.write(first + b"".join(self._sums)[len(first) :] + INDEX_MAGIC)
