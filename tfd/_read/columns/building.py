"""Finds a column's companion, or builds it: from cached columns where it can, and else in a shared pass."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._index.companion import Companion, Fill, parts_of, reuse_keys
from tfd._index.container import Container, ContainerWriter
from tfd._index.stamps import PART, PARTS, Stamp, current_stamps, opened_stamps, recorded_stamps
from tfd._read.columns.headers import header_rows
from tfd._read.columns.reading import Query, Rows, measured
from tfd._read.columns.stored import VERSION, StoredColumn, write_column
from tfd._read.requests import Costs, Requests
from tfd._read.table import Table, recovering
from tfd._util.machine import cpu_count
from tfd._util.progress import Progress
from tfd._util.threads import ordered_map
from tfd.errors import CorruptDataError, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Positions = NDArray[np.int64]

# Fetches what some queries need of consecutive records, and returns the function that answers each.
Scan = Callable[[Table, list[Query], "Positions"], Callable[[Query], Rows]]
Scanner = Callable[[list[Query]], Scan | None]  # Gives a scan that reads less than whole records, if any.

_CHUNK_BYTES = 2 << 20
_REMOTE_THREADS = 32
_HEADER_GAP = 32 << 10  # A larger gap between the parts of members is not read.
_JSON_BYTES = 256 << 20  # A JSON field is kept for further items up to this size, or a quarter of the data.


def _companion(table: Table, query: Query, fill: Fill = lambda out: None) -> Companion:
    def how_to_build() -> str:
        name = ":".join([query.name, ".".join(map(str, query.item))]) if query.item else query.name
        name += f"={query.dtype}" if query.dtype else ""
        option = "--lengths" if query.measure == "lengths" else "--column"
        return "Build it with: " + table.config.command(option, name)

    recipe = json.dumps([VERSION, table.prefix, *query[:4]])
    return Companion(table.config, table.index, "column", recipe, fill, how_to_build)


def find_column(table: Table, query: Query, publish: bool = False) -> StoredColumn | None:
    """Open a column if it is cached or published. `publish` uploads it beside a remote index."""
    companion = _companion(table, query)
    if not isinstance(file := companion.find(verify=True), Container):
        return None
    if publish:
        companion.publish(file)
    return StoredColumn(file)


def _is_in_index(table: Table, query: Query) -> bool:
    return query.counts_stored and table.config.format.fields_are_files


def _source(table: Table, query: Query) -> StoredColumn | None:
    """Return the cached values that lengths or an item can be taken from."""
    is_derived = query[:4] != (whole := Query(query.name))[:4] and not _is_in_index(table, query)
    return find_column(table, whole) if is_derived and not query.header else None


def open_column(
    table: Table,
    query: Query,
    along: Iterable[Query] = (),
    scanner: Scanner = lambda queries: None,
    force: bool = False,
) -> StoredColumn:
    """Open a column, or build it. If that takes a pass, it builds the columns `along` as well."""
    config = table.config

    def derive(out: ContainerWriter, source: StoredColumn) -> list[Stamp]:
        stamps = opened_stamps(config.paths) if config.check_fresh else recorded_stamps(source.file)

        def read(start: int) -> Rows:
            rows = source.rows(slice(start, start + step))
            return measured(rows, query, lambda row: table.describe(start + row))

        step = max(1 << 16, len(table) // 256)
        write_column(out, map(read, range(0, len(table), step)), table, query, _parts(table, stamps))
        return stamps

    def fill(out: ContainerWriter) -> list[Stamp]:
        if source is not None:
            return derive(out, source)
        others = {each[:4]: each for each in along if each[:4] != query[:4]}.values()
        missing = [each for each in others if force or not (find_column(table, each) or _source(table, each))]
        return _Pass(table, [query, *missing], force).write(out, os.path.dirname(companion.writing), scanner)

    companion = _companion(table, query, fill)
    if not force and isinstance(file := companion.find(verify=True), Container):
        return StoredColumn(file)
    source = None if force else _source(table, query)
    if source is not None or _is_in_index(table, query):
        companion.config = replace(config, build="auto")  # It reads no shard, but those `along` would.
        along, companion.reads_shards = along if force else (), False
    return StoredColumn(companion.open(True, force))


@recovering
def _parts(table: Table, stamps: list[Stamp]) -> NDArray[Any]:
    return parts_of(table.index, table.prefix, stamps)


class _Pass:
    """Builds several columns from one reading of the shards.

    The others wait on disk while the first is written. One that fails is left out, and raises when asked for.
    """

    def __init__(self, table: Table, queries: list[Query], force: bool) -> None:
        self.stamps = current_stamps(table.config.paths)
        # The table may hold a file open that has been replaced, and its values are not those of this version.
        self.table = table if self.stamps == opened_stamps(table.config.paths) else copy.copy(table)
        self.parts, self.asked = _parts(table, self.stamps), len(queries)
        fields = {query.name for query in queries if query.item and query.measure == "values"}
        fields -= {query.name for query in queries if query[:4] == Query(query.name)[:4]}
        self.queries = dict(enumerate([*queries, *map(Query, sorted(fields))]))
        self.known = {n: {} if force else self._reusable(query) for n, query in self.queries.items()}
        for number in range(self.asked, len(self.queries)):
            if self.known[0] and not self.known[number]:  # Nobody asked for it, so it is worth no rescan.
                del self.queries[number]

    def _reusable(self, query: Query) -> dict[int, tuple[StoredColumn, int]]:
        """For each shard that an earlier column has as it is now: that column, and the shard's first row."""
        known: dict[tuple[int, ...], tuple[StoredColumn, int]] = {}
        for other in _companion(self.table, query).relatives():
            with contextlib.suppress(_core.IndexFault):
                column, starts = StoredColumn(other), other.array(PARTS, PART)["start"].tolist()
                known |= {
                    k: (column, s) for k, s in zip(reuse_keys(self.table.config, other), starts, strict=True)
                }
        shards = enumerate(zip(self.parts["digest"].tolist(), self.stamps, strict=True))
        found = {
            n: known.get((digest, *now)) or known.get((digest, now[0], 0)) for n, (digest, now) in shards
        }
        return {file: part for file, part in found.items() if part}

    def write(self, out: ContainerWriter, folder: str, scanner: Scanner) -> list[Stamp]:
        """Write the first column to `out`, and the others to files of their own in `folder`."""
        table, queries = self.table, self.queries

        def first() -> Iterator[Rows]:
            for chunk in self._chunks(scanner(list(queries.values())) or _scan):
                for number in queries.keys() - {0}:
                    pickle.dump(chunk.get(number), spools[number])
                    is_large = spools[number].tell() > max(_JSON_BYTES, stored_bytes // 4)
                    if number not in chunk or (is_large and number >= self.asked):
                        del queries[number]
                yield chunk[0]

        def fill(out: ContainerWriter) -> list[Stamp]:
            write_column(out, _spooled(spools[number]), table, queries[number], self.parts)
            return self.stamps

        stored_bytes = table.stored_bytes
        with contextlib.ExitStack() as stack:
            spools = {
                n: stack.enter_context(tempfile.TemporaryFile(prefix=".", dir=folder)) for n in queries if n
            }
            write_column(out, first(), table, queries[0], self.parts)
            # Without their locks: a process that holds one may be waiting for ours.
            for number in queries.keys() - {0}:
                other = _companion(table, queries[number], fill)
                with contextlib.suppress(SchemaError, FileNotFoundError):
                    if other.may_replace(path := os.path.join(folder, other.name)):
                        other.write(path, True)
        return self.stamps

    def _chunks(self, scan: Scan) -> Iterator[dict[int, Rows]]:
        table, starts = self.table, self.table.starts().tolist()
        sizes, counts = table.index.shards["inflated"].tolist(), np.diff(starts).tolist()

        def chunks() -> Iterator[tuple[int, int, int]]:
            for file, (size, count) in enumerate(zip(sizes, counts, strict=True)):
                is_known = all(file in self.known[number] for number in self.queries)
                step = max(1, count if is_known else count * _CHUNK_BYTES // max(1, size))
                for start in range(0, count, step):
                    yield file, start, min(count, start + step)

        def read(chunk: tuple[int, int, int]) -> dict[int, Rows]:
            (file, start, stop), wanted, found = chunk, self.queries.copy(), {}
            progress.add(sizes[file] * (stop - start) // counts[file])
            for number in [number for number in wanted if file in self.known[number]]:
                column, first = self.known[number][file]
                found[number] = column.rows(slice(first + start, first + stop))
                del wanted[number]
            if wanted:
                answer = scan(table, list(wanted.values()), starts[file] + np.arange(start, stop))
            for number, query in wanted.items():
                with contextlib.suppress(*[SchemaError] * (number > 0)):
                    found[number] = answer(query)
            return found

        is_mounted = table.config.paths[0].store.is_mounted
        threads = table.config.workers or (cpu_count() if is_mounted else _REMOTE_THREADS)
        with Progress(f"reading {self.queries[0].name!r}", table.stored_bytes) as progress:
            yield from ordered_map(read, chunks(), threads, 2 * threads)


def _spooled(file: IO[bytes]) -> Iterator[Rows]:
    end = file.tell()
    file.seek(0)
    while file.tell() < end:
        yield pickle.load(file)


def prefetch(table: Table, extents: list[NDArray[Any]], costs: Costs) -> _core.BatchReads | None:
    """Read byte ranges of remote or compressed files in long requests, gaps included."""
    if table.is_direct or not extents:
        return None
    requests = Requests(np.concatenate(extents), costs)
    with contextlib.suppress(CorruptDataError):  # If the damage is not in a gap, the records will meet it.
        for number in range(len(requests)):
            requests.read(number, table.read_into)
    return _core.BatchReads([requests.prefetched], {table.shards: 0})


def _scan(table: Table, queries: list[Query], positions: Positions) -> Callable[[Query], Rows]:
    def fetch(extents: list[NDArray[Any]]) -> _core.BatchReads | None:
        return prefetch(table, extents, costs._replace(gaps=np.minimum(costs.gaps, _HEADER_GAP)))

    @functools.cache
    def headers(name: str) -> dict[str, Rows]:
        wanted = {query.header for query in queries if query.header and query.name == name}
        return header_rows(table, name, wanted, positions, reads, fetch if in_part else None)

    costs, file = table.costs(), table.key_table.place(int(positions[0]))[0]
    in_part = table.config.format.fields_are_files and not table.index.shards["compression"][file]
    whole = [] if table.is_direct else [query for query in queries if not (in_part and query.header)]
    extents = [table.column_extents(query, positions) for query in whole]
    reads = prefetch(table, [each for each in extents if each is not None], costs)
    return lambda q: headers(q.name)[q.header] if q.header else table.column(q, positions, reads)
