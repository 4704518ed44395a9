"""Columns of what the headers of audio, image and video files say. Of a tar member, only parts are read."""

from __future__ import annotations

import io
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.ragged import Ragged, bytes_of
from tfd._read.columns.reading import Query, Rows, rows_of
from tfd._read.tables.member import Member
from tfd._read.tables.tar import TarTable
from tfd._util.probing import HEADERS, read_headers
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.table import Positions, Reads, Table

    Fetch = Callable[[list[Any]], Reads]

_END = 16 << 10  # So much of a member's start and of its end are read ahead. The end shows a cut.
_LARGEST_READ = 4 << 20


class _File(Member, io.RawIOBase):
    """A member for libraries that take a short read for the end. Each request is larger than the last."""

    _step = _END

    def seekable(self) -> bool:
        return True

    readable = seekable

    def read(self, size: int = -1) -> bytes:
        parts, stop = [], self.size if size < 0 else min(self.size, self._at + size)
        while self._at < stop and not self.failure:
            if not self._known(self._at):
                self._step = min(2 * self._step, _LARGEST_READ)
                self.fetch(self._at, max(stop, self._at + self._step))
            parts.append(super().read(stop - self._at))
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _members(table: TarTable, name: str, positions: Positions, fetch: Fetch) -> Iterator[list[Any]]:
    def file_at(at: int, reads: Reads = None) -> _File | None:
        field = next(filter(table.fields(at).__contains__, name.split(";")), None)
        return None if field is None else _File(table, at, field, reads)

    large = {f.position: f.size for f in map(file_at, positions.tolist()) if f and not f._is_whole}
    owners = np.repeat(np.array(list(large), np.int64), 2)
    starts = np.array([(0, size - _END) for size in large.values()], np.int64).ravel()
    small = table.column_extents(Query(name), np.setdiff1d(positions, owners))
    reads = fetch([small, table.range_extents(name, owners, starts, np.full_like(starts, _END))])
    for at in positions.tolist():
        if file := file_at(at, reads):
            file.fetch(0, _END)
            file.fetch(max(0, file.size - _END), file.size)
        yield [file] if file else []
        if file and file.failure:
            raise file.failure


def _whole(table: Table, name: str, positions: Positions, reads: Reads) -> Iterator[list[Any]]:
    """Yield each record's files, from the first of the alternatives that it has."""
    columns = [table.column(Query(each), positions, reads).ragged for each in name.split(";")]
    for row, at in enumerate(positions.tolist()):
        values = next((column[row] for column in columns if len(column[row])), None)
        if values is not None and not isinstance(values, Ragged):
            raise SchemaError(f"{table.describe(at)}: {name!r} holds numbers, not a file. Leave out header=.")
        yield [] if values is None else list(map(io.BytesIO, bytes_of(values)))


def header_rows(
    table: Table, name: str, wanted: Collection[str], positions: Positions, reads: Reads, fetch: Fetch | None
) -> dict[str, Rows]:
    """Return each header's rows. A bad file counts as absent. With `fetch`, members are read in part."""
    if fetch and isinstance(table, TarTable):
        samples = _members(table, name, positions, fetch)
    else:
        samples = _whole(table, name, positions, reads)
    found = [[read_headers(file, wanted) for file in files] for files in samples]

    def rows(header: str) -> Rows:
        values = [[f[header] for f in files] if all(header in f for f in files) else [] for files in found]
        counts = np.array(list(map(len, values)))
        return rows_of(np.array([v for row in values for v in row], HEADERS[header]), counts, counts == 0)

    return {header: rows(header) for header in wanted}
