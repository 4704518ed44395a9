"""What a file format provides below the index. Its `Table` in `_read/tables/` reads through the index."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._formats.tar.listing import KeyRule, decode_name
from tfd._storage.damage import Damage
from tfd._storage.store import Location
from tfd._storage.window import Window
from tfd._util.progress import Progress

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Piece = Any  # An array, or a stand-in for one on disk, which `np.asarray` loads.
    Pieces = dict[str, list[Piece]]  # One shard's share of each section of an index.
    Keep = Callable[[NDArray[Any]], Piece]
    Sections = Callable[[str], NDArray[Any]]  # Returns one shard's share of a section, whole.

_PIECE_BYTES = 1 << 20


class Format:
    """A file format. Each has one instance, so compare them with `is`."""

    name: str  # As stored in an index. `.<name>` is the usual suffix of its files.
    title: str
    noun: str  # One of its files, in a message.
    suffixes: str  # A regular expression, where {shard} is a shard number and {packed} a codec's suffix.
    index_suffix: str
    own_key: str | None = None  # The name of the keys, if the format gives them and no feature does.
    fields_are_files = False  # Whether a field's name is a file's extension.
    has_checksums: bool  # Whether the data has them, and not only its headers.

    def __reduce__(self) -> str:
        return self.name.upper()

    def starts(self, head: bytes) -> bool:
        """Return whether a stream that starts with `head` is of this format."""
        raise NotImplementedError

    def find_header(self, data: memoryview) -> int:
        """Return the offset of the first valid header, or -1."""
        raise NotImplementedError

    def index_stem(self, first: str, paths: Sequence[str]) -> str:
        """Name the index of several files, as tfd-utils does. `first` is the stem of the first one."""
        return f"{first}_unified"

    def table_prefix(self, key_rule: KeyRule | None = None) -> str:
        """Return how the names of a table's sections start."""
        return ""

    def scan(self, window: Window, job: ScanJob) -> Pieces:
        """Return the rows and keys of a file, and any other sections that its table needs."""
        raise NotImplementedError

    def ranges(self, section: Sections) -> RecordRanges:
        """Return where the records of a scanned file lie."""
        raise NotImplementedError

    def check(self, path: Location, reopen: Callable[[], Window], section: Sections) -> list[Damage]:
        """For `verify`: warn of what may be a loss in a scanned file, and return damage that scans miss."""
        return []

    def copy_intact(
        self, reopen: Callable[[], Window], found: Salvage, progress: Progress
    ) -> Iterator[bytes | memoryview]:
        """For `repair`: yield the content of a valid file that has all the intact records."""
        raise NotImplementedError


class ScanJob(NamedTuple):
    key: str | None
    on_damage: Callable[[Damage], None] | None
    progress: Progress
    keep: Keep  # May move an array out of memory.
    cpus: int


class Spool:
    """Gathers one section's small arrays into pieces, which `keep` takes over."""

    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self._pieces: list[Piece] = []
        self._waiting: list[NDArray[Any]] = []
        self._size = 0

    def add(self, array: NDArray[Any]) -> None:
        self._waiting.append(array)
        self._size += array.nbytes + 256
        if self._size >= _PIECE_BYTES:
            self.pieces()

    def pieces(self) -> list[Piece]:
        if self._waiting:
            joined = np.concatenate([array.view(np.uint8) for array in self._waiting])
            self._pieces.append(self._keep(joined.view(self._waiting[0].dtype)))
            self._waiting, self._size = [], 0
        return self._pieces


@dataclass
class Salvage:
    """What `copy_intact` finds. `indexed` is what the file held when it was indexed, if it was."""

    indexed: RecordRanges | None
    damage: list[Damage] = field(default_factory=list)
    left_out: list[tuple[int, str, tuple[str, ...]]] = field(default_factory=list)  # Offset, reason and keys.
    records: int = 0
    end: int = 0  # Of the last record or member that was found.
    truncated: bool = False


class RecordRanges(NamedTuple):
    """A shard's records, or its samples' members: where each lies, its checksum, and its row."""

    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    crcs: NDArray[np.uint32]
    rows: NDArray[np.int64]
    key_ends: NDArray[np.uint32]
    text: NDArray[np.uint8]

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

    def missing_from(self, other: RecordRanges) -> NDArray[np.bool_]:
        if not len(other.starts):
            return np.ones(len(self.starts), bool)
        order = np.argsort(other.starts, kind="stable")
        nearest = order[np.minimum(np.searchsorted(other.starts, self.starts, sorter=order), len(order) - 1)]
        same = (other.starts[nearest] == self.starts) & (other.stops[nearest] == self.stops)
        missing: NDArray[np.bool_] = ~(same & (other.crcs[nearest] == self.crcs))
        return missing
