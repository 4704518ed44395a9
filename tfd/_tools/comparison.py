"""Compares what a scan finds in a shard with what an index has of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._formats.tar.listing import decode_name
from tfd._formats.tfrecord import OVERHEAD
from tfd._index.journal import load
from tfd._index.layout import Part, item_type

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
            return cls(
                starts,
                starts + rows["length"] + OVERHEAD,
                rows["crc"],
                np.arange(len(rows)),
                rows["key_end"],
                text,
            )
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
