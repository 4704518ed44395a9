"""The sections of an index, and an open index."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._compression.points import CHECK, POINT
from tfd._formats.tar.endings import Endings
from tfd._formats.tar.notes import NOTE, OPEN_ENDED
from tfd._index.config import IndexConfig
from tfd._index.container import Container
from tfd._storage.damage import Damage, Shortfall, Skipped

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._formats.format import Pieces


class ShardRow(NamedTuple):
    """A row of the section `shards`."""

    size: int
    version: int  # As in `FileInfo`.
    fingerprint: int
    inflated: int  # The size after decompression.
    compression: bytes = b""


SHARD = np.dtype({"names": ShardRow._fields, "formats": ["<u8", "<i8", "<u8", "<u8", "S8"]})
DAMAGE = np.dtype([("offset", "<u8"), ("size", "<u8"), ("what", "S112")])

# Sections that are their shards' pieces joined. `<name>.starts` tells where each shard's piece starts.
SAMPLE_SECTIONS = ("members", "members.starts", "fields", "fields.starts")
PER_SHARD: dict[str, np.dtype[Any]] = {
    "rows": _core.ROW,
    "keys": np.dtype("u1"),
    "damage": DAMAGE,
    "points": POINT,
    "windows": np.dtype("u1"),
    "checks": CHECK,
    "members": _core.MEMBER,
    "fields": np.dtype("u1"),
    "notes": NOTE,
}

MAX_SHARDS = 1 << 24


def item_type(section: str) -> np.dtype[Any]:
    return PER_SHARD[section.rpartition("/")[2]]


@dataclass
class Part:
    """What an index knows of one shard: its row of `shards`, and its pieces of the per-shard sections."""

    shard: ShardRow
    pieces: Pieces

    def section(self, name: str) -> NDArray[Any]:
        pieces = [np.asarray(piece).view(np.uint8) for piece in self.pieces.get(name, ())]
        joined = pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint8), *pieces])
        return joined.view(item_type(name))


class Index(Container):
    """An open index file. Any method may raise IndexFault, since blocks are checked on first use."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.names = self.array("paths", "u1").tobytes()
        self.shards = self.array("shards", SHARD).copy()
        try:
            self.meta: dict[str, Any] = json.loads(self.array("meta", "u1").tobytes())
            self.format: str = self.meta["format"]
            self.key: str | None = self.meta["key"]
            self.content: str = self.meta["content"]
            self.tables: dict[str, dict[str, int]] = self.meta["tables"]
        except (ValueError, KeyError, TypeError):
            raise _core.IndexFault("the index's description is unreadable") from None
        if self.names.count(0) != len(self.shards) or not len(self.shards):
            raise _core.IndexFault("the index's lists of files disagree")

    def is_for(self, config: IndexConfig) -> bool:
        return (
            self.names == config.names
            and self.format == config.format.name
            and config.key in (None, self.key)
        )

    def key_name(self, config: IndexConfig) -> str | None:
        """Return what the keys are called, or None if no record has one."""
        return config.format.own_key or (self.key if self.tables[""]["keyed"] else None)

    def key_table(self, prefix: str) -> _core.KeyTable:
        names = ("rows", "keys", "keys.starts", "slots", "partitions", "repeats")
        return _core.KeyTable(self.map, *(self.span(prefix + name) for name in names))

    def starts(self, section: str) -> NDArray[np.int64]:
        """Return where each shard's piece of a section starts, then where the last ends."""
        return self.array(section + ".starts", "<i8", 0, len(self.shards) + 1).copy()

    def piece(self, section: str, shard: int) -> NDArray[Any]:
        start, stop = self.array(section + ".starts", "<i8", shard, shard + 2).tolist()
        return self.array(section, item_type(section), start, stop)

    def part(self, shard: int) -> Part:
        sections = [name.removesuffix(".starts") for name in self.sections if name.endswith(".starts")]
        known = [name for name in sections if name.rpartition("/")[2] in PER_SHARD]
        return Part(ShardRow(*self.shards[shard].item()), {name: [self.piece(name, shard)] for name in known})

    def shard_facts(self, prefix: str, shard: int) -> tuple[int, int, int]:
        """Return a file's size, fingerprint and CRC of its rows' CRCs, which are the same in any index."""
        size, _, fingerprint, *_ = self.shards[shard].item()
        return size, fingerprint, _core.crc32c(self.piece(prefix + "rows", shard)["crc"].tobytes())

    def _noted(self, *topics: bytes) -> list[int]:
        """List the tar files that have a note on one of `topics`."""
        if not len(noted := self.array("notes", NOTE)["topic"]):
            return []
        found = np.concatenate([np.flatnonzero(noted == topic) for topic in topics])
        return [int(shard) - 1 for shard in np.searchsorted(self.starts("notes"), found, "right")]

    def partial_shards(self) -> list[int]:
        """List the tar files that end inside a sample, which an index built not to skip keeps."""
        return self._noted(b"partial")

    def damaged_shards(self) -> list[int]:
        if not self.span("damage")[1]:
            return []
        return [int(shard) for shard in np.flatnonzero(np.diff(self.starts("damage")))]

    def damage(self, paths: tuple[str, ...]) -> list[Damage]:
        """List what was skipped when the index was built, and the archives that were cut between members."""
        damaged, sizes = self.damaged_shards(), self.shards["inflated"]
        found = [
            (Damage if self.shards["size"][shard] else Shortfall)(
                paths[shard], at, size, what.decode(errors="replace")
            )
            for shard in damaged
            for at, size, what in self.piece("damage", shard).tolist()
        ]
        if open_ended := set(self._noted(*OPEN_ENDED)):
            endings = Endings()
            for shard in sorted(set(range(len(paths))).difference(damaged)):
                found += endings.add(paths[shard], int(sizes[shard]), shard not in open_ended)
        return found

    def count_skipped(self, paths: tuple[str, ...]) -> Skipped:
        """Warn of, and count, the damage that the index passes over."""
        skipped = Skipped()
        for damage in self.damage(paths):
            skipped.count(damage)
        return skipped
