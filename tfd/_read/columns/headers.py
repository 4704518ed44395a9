"""Columns of what the headers of audio, image and video files say. Of a tar member, only parts are read."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.ragged import Ragged, bytes_of
from tfd._read.columns.reading import Query, Rows, rows_of
from tfd._read.tables.tar import TarTable
from tfd._util.probing import HEADERS, read_headers
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.requests import Extents
    from tfd._read.table import Positions, Reads, Table

    Fetch = Callable[[list[Extents]], Reads]

_END = 16 << 10  # So much of a member's start and of its end are read ahead. The end shows a cut.
_LARGEST_READ = 4 << 20


class _Member(io.RawIOBase):
    """A tar member as a file, which reads what it is asked for beyond the `parts` that it has."""

    def __init__(self, size: int, parts: dict[int, Any], fetch: Callable[[int, int], Any]) -> None:
        self.size, self.parts, self.fetch = size, parts, fetch
        self.at, self.step = 0, _END
        self.failure: BaseException | None = None  # Codecs would hide it, or take it for a bad file.

    def seekable(self) -> bool:
        return True

    readable = seekable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.at = max(0, offset + (0, self.at, self.size)[whence])
        return self.at

    def readinto(self, buffer: Any) -> int:
        out, first = memoryview(buffer), self.at
        while self.at < (stop := min(self.size, first + len(out))) and not self.failure:
            start = next((n for n, part in self.parts.items() if n <= self.at < n + len(part)), self.at)
            try:
                if start not in self.parts:
                    self.step = min(2 * self.step, _LARGEST_READ)
                    self.parts = dict(list(self.parts.items())[-16:])
                    self.parts[start] = self.fetch(start, min(self.step, self.size - start))
            except BaseException as error:
                self.failure = error
                break
            part = self.parts[start][self.at - start : stop - start]
            out[self.at - first : self.at - first + len(part)] = part
            self.at += len(part)
        return self.at - first


def _members(table: TarTable, name: str, positions: Positions, fetch: Fetch) -> Iterator[list[Any]]:
    places = {}
    for at in positions.tolist():
        with contextlib.suppress(LookupError):  # It is absent or sparse.
            places[at] = table.member_place(at, name)[-1]
    owners, sizes = np.repeat(np.array(list(places), int), 2), np.array(list(places.values()), int)
    starts = np.c_[0 * sizes, np.maximum(sizes - _END, 0)].ravel()
    ranges = name, owners, starts, np.minimum(sizes, _END).repeat(2)
    reads = fetch([table.range_extents(*ranges)]) if places else None
    parts = zip(starts.tolist(), table.read_ranges(*ranges, reads) if places else (), strict=True)
    for at in positions.tolist():

        def read(start: int, size: int, at: int = at) -> Any:
            return table.read_ranges(name, np.array([at]), np.array([start]), np.array([size]), reads)[0]

        if at in places:
            yield [member := _Member(places[at], dict([next(parts), next(parts)]), read)]
            if member.failure:
                raise member.failure
        else:
            yield from _whole(table, name, np.array([at]), None)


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
