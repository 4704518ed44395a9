"""An archive's whole samples in order, with no index: a pass over the headers, then one over the data."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Generator, Iterator
from typing import IO, Any

import numpy as np

from tfd import _core
from tfd._formats import TAR
from tfd._formats.sniff import open_window, window_over
from tfd._formats.tar import walk as tar
from tfd._formats.tar.listing import SPARSE, KeyRule
from tfd._storage.store import Location
from tfd._storage.window import CHUNK_BYTES, FileStream, Window, out_of_memory
from tfd._util.resources import Closing
from tfd.errors import CorruptDataError, InputError

Sample = tuple[str, dict[str, Any]]  # The key, and each field's content as a bytes-like object.
OnProgress = Callable[[int], None] | None

_ROWS_AT_ONCE = 1024


def _changed(path: str, offset: int) -> CorruptDataError:
    message = (
        f"{path}, offset {offset}: the archive changed while it was read. Try again when it is complete."
    )
    return CorruptDataError(message, path, offset)


class SequentialEntries(Closing):
    """Reads `members` in one pass over a window. One that comes early, or is used twice, is saved to disk.

    The scratch file is read and written by position, since a forked child shares its offset.
    """

    def __init__(self, window: Window, members: Any, folder: str | None = None) -> None:
        self._offsets, first, self._uses = np.unique(members["header"], return_index=True, return_counts=True)
        self._sizes = members["stored"][first].astype(np.uint64) + members["header_size"][first]
        self._saved_at = np.full(len(first), -1, np.int64)
        self._next = self._scratch_size = 0
        self._window, self._folder = window, folder
        self._scratch: IO[bytes] | None = None

    def read_at(self, offset: int, size: int) -> memoryview:
        wanted = int(self._offsets.searchsorted(self._offsets.dtype.type(offset)))
        if wanted < self._next:
            return self._load(wanted, size)
        self.save_first(wanted)
        entry = self._take(wanted)
        if self._uses[wanted] > 1:
            self._save(wanted, entry)
        return entry

    def save_first(self, count: int | None = None) -> None:
        """Save the unread members among the first `count`, or all. Reading those needs no window."""
        for number in range(len(self._offsets))[self._next : count]:
            self._save(number, self._take(number))

    def _take(self, number: int) -> memoryview:
        window, offset, size = self._window, int(self._offsets[number]), int(self._sizes[number])
        if not (window.skip(offset - window.offset) and window.need(size)):
            raise _changed(window.path, offset)
        entry = window.data[:size]
        window.advance(size)
        self._next = number + 1
        return entry

    def _save(self, number: int, entry: memoryview) -> None:
        if self._scratch is None:
            self._scratch = tempfile.TemporaryFile(dir=self._folder, prefix=".tfd-")  # noqa: SIM115
        self._saved_at[number] = self._scratch_size
        while entry:
            written = os.pwrite(self._scratch.fileno(), entry[:CHUNK_BYTES], self._scratch_size)
            entry, self._scratch_size = entry[written:], self._scratch_size + written

    def _load(self, number: int, size: int) -> memoryview:
        assert self._scratch is not None
        entry, start = np.empty(size, np.uint8).data, int(self._saved_at[number])
        for at in range(0, size, CHUNK_BYTES):
            entry[at : at + CHUNK_BYTES] = os.pread(
                self._scratch.fileno(), min(CHUNK_BYTES, size - at), start + at
            )
        return entry

    def close(self) -> None:
        self._window.close()
        if self._scratch is not None:
            self._scratch.close()


class Archive:
    """The samples of one tar file, which is listed here. Holds no file open between calls.

    `progress` gets byte counts that add up to about the file's size over the two passes.
    """

    def __init__(
        self, path: Location, key_rule: KeyRule, on_damage: tar.OnDamage = None, progress: OnProgress = None
    ) -> None:
        self.location, self.path = path, path.text
        self._progress = progress
        self._reported = 0
        file = path.open()
        if file.size is None:
            file.close()
            raise InputError(f"{path} is not a regular file. Save the archive to one: it is read twice.")
        with window_over(file, TAR) as window:
            self._compressed = window.stream.compression is not None
            self.listing = tar.list_archive(
                window, on_damage, lambda: self._report(window.stream.consumed if self._compressed else 0)
            )
        self.grouping = self.listing.samples(key_rule)

    def samples(self, scratch: str | None = None) -> Generator[Sample, None, None]:
        """Yield each sample. `scratch` is the folder for a temporary file, should one be needed."""
        self._reported = 0
        entries: Window | SequentialEntries
        if self._compressed:
            window = open_window(self.location, TAR)
            entries = SequentialEntries(window, self.listing.members[self.grouping.sources], scratch)
        else:
            entries = window = Window(FileStream(self.location.open()))
        with entries:
            read, rows = entries.read_at, self._rows()
            for key, members in self.grouping:
                fields = {}
                for field, member in members:
                    header, header_size, stored, crc, kind = next(rows)
                    try:
                        entry = read(header, header_size + stored)
                        if len(entry) < header_size + stored or _core.crc32c(entry[:header_size]) != crc:
                            raise _changed(self.path, header)
                        data = self._expanded(entry, member) if kind == SPARSE else entry[header_size:]
                    except MemoryError:
                        size = int(self.listing.members["size"][member])
                        raise out_of_memory(self.path, header, size) from None
                    fields[field] = data
                yield key, fields
                if window.stream.consumed > self._reported:
                    self._report(window.stream.consumed)

    def _report(self, consumed: int) -> None:
        if self._progress is not None:
            self._progress((consumed - self._reported) // (2 if self._compressed else 1))
        self._reported = consumed

    def _rows(self) -> Iterator[tuple[int, int, int, int, int]]:
        """Yield each member's offset and sizes, in the order of use. NumPy is slow one row at a time."""
        sources = self.grouping.sources
        for start in range(0, len(sources), _ROWS_AT_ONCE):
            rows = self.listing.members[sources[start : start + _ROWS_AT_ONCE]]
            yield from rows[["header", "header_size", "stored", "crc", "kind"]].tolist()

    def _expanded(self, entry: memoryview, member: int) -> bytes | memoryview:
        row = self.listing.members[member]
        try:
            return tar.member_data(entry, row)
        except ValueError as error:
            offset, name = int(row["header"]), self.listing.name(member)
            message = f"{self.path}, offset {offset}: cannot expand {name}: {error}. Restore the file."
            raise CorruptDataError(message, self.path, offset) from None
