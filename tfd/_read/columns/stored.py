"""A column's companion file: scans the shards that no earlier one covers, and maps the result."""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features import exact
from tfd._features.ragged import Ragged, offsets_of, unchecked_ragged
from tfd._index.companion import PART, PARTS, Companion, current_versions, opened_versions, parts_of
from tfd._index.container import Container, ContainerWriter
from tfd._read.columns.reading import Query, Rows
from tfd._read.requests import Requests
from tfd._read.table import Table, recovering
from tfd._util.machine import cpu_count
from tfd._util.progress import Progress
from tfd._util.threads import ordered_map
from tfd.errors import CorruptDataError, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Positions = NDArray[np.int64]

VERSION = 1

_CHUNK_BYTES = 2 << 20
_REMOTE_THREADS = 32


class StoredColumn:
    """An open column. `width` is how many values each sample has, if all that have the feature agree."""

    def __init__(self, file: Container) -> None:
        self.file = file
        meta = json.loads(file.array("meta", "u1").tobytes())
        self.length: int = meta["length"]
        self.width: int | None = meta["width"]
        self.absent: Positions = file.array("absent", "<i8")
        self.offsets: Positions = file.array("offsets", "<i8")  # Empty if they follow from the width.
        self.values: Any = file.array("values", "u1" if meta["dtype"] == "bytes" else meta["dtype"])
        if meta["dtype"] == "bytes":
            self.values = unchecked_ragged(self.values, file.array("ends", "<i8"))

    def rows(self, chosen: Positions | slice) -> Rows:
        if not len(self.offsets):
            starts = np.arange(*chosen.indices(self.length)) if isinstance(chosen, slice) else chosen
            width = self.width or 0
            taken = (starts[:, None] * width + np.arange(width)).reshape(-1)
            offsets = np.arange(len(starts) + 1) * width
            return Rows(unchecked_ragged(self.values[taken], offsets), self.absent)
        absent = np.zeros(self.length, bool)
        absent[self.absent] = True
        return Rows(unchecked_ragged(self.values, self.offsets)[chosen], np.flatnonzero(absent[chosen]))


def open_column(table: Table, query: Query, publish: bool = False) -> StoredColumn:
    """Open the column, or build it. `publish` uploads it to where a remote index is published."""
    config, seen = table.config, opened_versions(table.config.paths)

    def how_to_build() -> str:
        if query.dtype is not None:
            return 'Call pack once with build="auto"'
        name = ":".join([query.name, ".".join(map(str, query.item))]) if query.item else query.name
        return "Build it with: " + config.command(
            "--lengths" if query.measure == "lengths" else "--column", name
        )

    def fill(out: ContainerWriter) -> None:
        parts = _parts(table, versions := current_versions(config.paths))
        # The table may hold a file open that has been replaced, and its values are not those of this version.
        current = table if versions == seen else copy.copy(table)
        rows: Iterable[Rows] = _gathered(current, query, parts, companion.relatives())
        _write(out, _promoted(list(rows), query.name) if query.is_json else rows, table, query.name)
        out.add(PARTS, [parts])

    recipe = json.dumps([VERSION, table.prefix, *query[:4]])
    companion = Companion(config, table.index, "column", recipe, fill, how_to_build)
    file = companion.open(verify=True)
    if publish:
        companion.publish(file)
    return StoredColumn(file)


@recovering
def _parts(table: Table, versions: list[int]) -> NDArray[Any]:
    return parts_of(table.index, table.prefix, versions)


def _gathered(table: Table, query: Query, parts: NDArray[Any], others: Iterable[Container]) -> Iterator[Rows]:
    """Yield all rows in order, from other columns where they have the same shard, and else from the shard."""
    known: dict[tuple[int, int], tuple[StoredColumn, int]] = {}
    for other in others:
        with contextlib.suppress(_core.IndexFault):
            column = StoredColumn(other)
            known |= {part[:2]: (column, part[2]) for part in other.array(PARTS, PART).tolist()}
    sizes, counts = table.index.shards["inflated"].tolist(), np.diff(table.starts()).tolist()

    def chunks() -> Iterator[tuple[int, int, int]]:
        for file, (size, count) in enumerate(zip(sizes, counts, strict=True)):
            step = count if parts[file].item()[:2] in known else count * _CHUNK_BYTES // max(1, size)
            for start in range(0, count, max(1, step)):
                yield file, start, min(count, start + max(1, step))

    def read(chunk: tuple[int, int, int]) -> Rows:
        file, start, stop = chunk
        digest, version, first = parts[file].item()
        progress.add(sizes[file] * (stop - start) // counts[file])
        if (digest, version) in known:
            column, first = known[digest, version]
            return column.rows(slice(first + start, first + stop))
        return _scan(table, query, np.arange(first + start, first + stop, dtype=np.int64))

    is_mounted = table.config.paths[0].store.is_mounted
    threads = table.config.workers or (cpu_count() if is_mounted else _REMOTE_THREADS)
    with Progress(f"reading {query.name!r}", table.stored_bytes) as progress:
        yield from ordered_map(read, chunks(), threads, 2 * threads)


def _scan(table: Table, query: Query, positions: Positions) -> Rows:
    """Read consecutive records. Remote and compressed ones come in long requests, gaps included."""
    if table.is_direct or (extents := table.column_extents(query, positions)) is None:
        return table.column(query, positions)
    requests = Requests(extents, table.costs())
    with contextlib.suppress(CorruptDataError):  # If the damage is not in a gap, the records will meet it.
        for number in range(len(requests)):
            requests.read(number, table.read_into)
    return table.column(query, positions, _core.BatchReads([requests.prefetched], {table.shards: 0}))


def _promoted(chunks: list[Rows], name: str) -> list[Rows]:
    """Give all the numbers one dtype: JSON has 1 for 1.0. Beside text, NaN is an absent value."""
    if any(isinstance(ragged.values, Ragged) for ragged, _ in chunks):
        for number, (ragged, _) in enumerate(chunks):
            if isinstance(ragged.values, np.ndarray) and len(ragged.values) and np.isnan(ragged.values).all():
                empty = unchecked_ragged(ragged.values[:0], ragged.offsets & 0)
                chunks[number] = Rows(empty, np.arange(len(ragged)))
    numbers = [ragged for ragged, _ in chunks if isinstance(ragged.values, np.ndarray) and len(ragged.values)]
    for ragged, values in zip(numbers, exact.promoted([r.values for r in numbers], name), strict=True):
        ragged.values = values
    return chunks


def _write(out: ContainerWriter, chunks: Iterable[Rows], table: Table, name: str) -> None:
    counts: list[NDArray[Any]] = []
    sizes: list[NDArray[Any]] = []
    absent: list[Positions] = []
    widths: set[int] = set()
    dtypes: set[str] = set()

    def values() -> Iterator[NDArray[Any]]:
        start = 0
        for ragged, lacking in chunks:
            flat, lengths = ragged.values, ragged.lengths
            if len(flat):
                dtypes.add("bytes" if isinstance(flat, Ragged) else flat.dtype.str)
            if len(dtypes) > 1:
                where = table.describe(start + int((lengths > 0).argmax()))
                raise SchemaError(
                    f"{where}: {name!r} has another type than before, and a column has one type."
                )
            if len(present := np.delete(lengths, lacking)):
                widths.update([int(present.min()), int(present.max())])
            counts.append(lengths.astype(np.min_scalar_type(max(widths, default=0))))
            absent.append(lacking + start)
            start += len(lengths)
            if isinstance(flat, Ragged):
                sizes.append(flat.lengths)
            yield flat.values if isinstance(flat, Ragged) else flat

    out.add("values", values())
    out.add("absent", absent)
    out.add("ends", _running(sizes))
    width = min(widths) if len(widths) == 1 else None
    out.add("offsets", _running(counts) if width is None or any(map(len, absent)) else [])
    meta = {"length": len(table), "width": width, "dtype": min(dtypes, default="<i8")}
    out.add("meta", [json.dumps(meta).encode()])


def _running(chunks: list[NDArray[Any]]) -> Iterator[Positions]:
    """Yield the offsets of rows of these lengths, in parts."""
    yield (offsets := np.zeros(1, np.int64))
    for lengths in filter(len, chunks):
        yield (offsets := offsets_of(lengths)[1:] + offsets[-1])
