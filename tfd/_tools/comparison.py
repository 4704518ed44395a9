"""Finds a shard's existing index, and compares its rows with those of a new scan."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._formats.sniff import Format
from tfd._formats.tar.listing import decode_name
from tfd._formats.tfrecord import OVERHEAD
from tfd._index import naming, published
from tfd._index.container import ForeignFile
from tfd._index.journal import load
from tfd._index.layout import Index, Part, item_type, table_prefix
from tfd._index.request import Request
from tfd._inputs.resolve import Files
from tfd._storage.store import Location
from tfd._tools.report import Problem
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray


def section(part: Part, name: str) -> NDArray[Any]:
    pieces = [load(piece).view(np.uint8) for piece in part.pieces.get(name, ())]
    joined = pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint8), *pieces])
    return joined.view(item_type(name))


class Extents(NamedTuple):
    """A shard's records, or its samples' members: where each lies, its checksum, and its row."""

    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    crcs: NDArray[np.uint32]
    rows: NDArray[np.int64]
    key_ends: NDArray[np.uint32]
    text: NDArray[np.uint8]

    @classmethod
    def of(cls, part: Part, prefix: str) -> Extents:
        rows, text = section(part, prefix + "rows"), section(part, prefix + "keys")
        if not prefix:
            starts = rows["offset"].astype(np.int64)
            stops = starts + rows["length"] + OVERHEAD
            return cls(starts, stops, rows["crc"], np.arange(len(rows)), rows["key_end"], text)
        members = section(part, prefix + "members")
        starts = members["header"].astype(np.int64)
        owners = np.repeat(np.arange(len(rows)), rows["length"])
        if len(owners) != len(members):
            raise _core.IndexFault("the index's samples and members disagree")
        stops = starts + members["header_size"] + members["stored"].astype(np.int64)
        return cls(starts, stops, members["crc"], owners, rows["key_end"], text)

    def keys(self, chosen: NDArray[np.bool_]) -> tuple[str, ...]:
        spans = (
            (int(self.key_ends[row - 1]) if row else 0, int(self.key_ends[row]))
            for row in np.unique(self.rows[chosen]).tolist()
        )
        return tuple(
            decode_name(self.text[start : stop - 1].tobytes()) for start, stop in spans if stop > start
        )

    def within(self, offset: int, size: int) -> NDArray[np.bool_]:
        return (self.starts < offset + max(size, 1)) & (self.stops > offset)

    def missing_from(self, other: Extents) -> NDArray[np.bool_]:
        if not len(other.starts):
            return np.ones(len(self.starts), bool)
        order = np.argsort(other.starts, kind="stable")
        nearest = order[np.minimum(np.searchsorted(other.starts, self.starts, sorter=order), len(order) - 1)]
        same = (other.starts[nearest] == self.starts) & (other.stops[nearest] == self.stops)
        missing: NDArray[np.bool_] = ~(same & (other.crcs[nearest] == self.crcs))
        return missing


def existing_index(request: Request, problems: list[Problem]) -> Index | None:
    """Return the first valid index of these files, fresh or not. Add damaged ones to `problems`."""
    for url in naming.published_urls(request):
        published.fetch(url, again=True)
    for path in [path for places in naming.local_paths(request) for path in places]:
        try:
            index = Index(path)
            if not index.is_for(request):
                raise ForeignFile("it is for other files or another key")
            if index.file.is_valid():
                return index
        except (ForeignFile, OSError) as error:
            if path == request.index_file:
                raise InputError(
                    f"Cannot compare the data with {path}: {getattr(error, 'strerror', error)}."
                ) from None
            continue
        except _core.IndexFault:
            pass
        problems.append(Problem(path, None, None, "the index is damaged. `tfd prebuild` rebuilds it"))
    return None


def indexed_extents(source: Location, format: Format) -> Extents | None:
    """Return a file's rows from its own index, or else from the newest one of a dataset that includes it."""
    request = Request.of(Files([source], format))
    prefix = table_prefix(request.format, None)
    with contextlib.suppress(_core.IndexFault):
        if index := existing_index(request, []):
            return Extents.of(index.part(0), prefix)
    for index, covered in naming.open_each(request, naming.relatives(request)):
        with contextlib.suppress(_core.IndexFault):
            if source.text in covered:
                return Extents.of(index.part(covered.index(source.text)), prefix)
    return None
