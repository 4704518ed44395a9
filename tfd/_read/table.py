"""An index joined to its open files: what every reader by key or position reads through."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Concatenate, Literal, NamedTuple, ParamSpec, TypeVar

import numpy as np

from tfd import _core
from tfd._core import IoCounter
from tfd._formats.tar.listing import KEY_RULES, KeyRule
from tfd._index.config import IndexConfig
from tfd._index.freshness import is_unchanged
from tfd._index.layout import Index, item_type
from tfd._index.opening import IndexFile
from tfd._read.external import ExternalShards
from tfd._read.requests import Costs
from tfd._storage.damage import Skipped
from tfd._storage.store import Location, most_requests
from tfd._storage.window import OutOfMemory
from tfd._util.checks import check_choice
from tfd._util.machine import cpu_share, is_local_disk, memory_bytes
from tfd._util.messages import warn
from tfd._util.threads import ordered_map
from tfd.errors import Error, MissingShardError, SchemaError, StaleIndexError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._features.schemaless import Features
    from tfd._read.columns.reading import Query, Rows
    from tfd._read.requests import Extents
    from tfd._read.tables.tar import TarBatches
    from tfd._read.tables.tfrecord import RecordBatches

    Positions = NDArray[np.int64]
    Reads = _core.BatchReads | None
    Recover = Callable[[Exception], Any]

IoMode = Literal["auto", "mmap", "pread"]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Table = TypeVar("_Table", bound="Table")

DUPLICATE_ADVICE = 'Make the keys unique, or let the last win with on_duplicate="last".'
TRUNCATED = "the file has been truncated or replaced"

_FAULTS = (_core.IndexFault, _core.ReadFault, _core.NotAnExample, FileNotFoundError, MemoryError)
_OPEN_PARTS = ("index", "key_table", "shards", "external", "reader")  # What `close` drops.
_MAPPED_SHARDS = 4096
_MAPPED_BYTES = 64 << 30  # Every worker's page tables take 1/512 of the mapped bytes that it touches.
_RECOVERIES = 100
_DISK_REQUESTS = 16


class Access(NamedTuple):
    """How a table reads its files."""

    io: IoMode = "auto"
    verify: bool = True
    descriptors: int | None = None  # The most to keep open, within the process's own bound.
    pinned: bool = True  # Whether positions must keep their meaning when the index is opened again.
    key_rule: KeyRule | None = None  # For tar.


def recovering(method: Callable[Concatenate[_Table, _P], _R]) -> Callable[Concatenate[_Table, _P], _R]:
    """Make a function of a table repeat after a damaged index is rebuilt, and explain any other fault."""

    @functools.wraps(method)
    def attempt(table: _Table, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        while True:
            try:
                return method(table, *args, **kwargs)
            except _FAULTS as caught:
                fault = caught.with_traceback(None)
            table.recover(fault)

    return attempt


class _Closed:
    """Replaces an attribute of a closed table, and opens the table again on first use."""

    def __init__(self, table: Table, name: str) -> None:
        self._table = weakref.proxy(table)
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._table.open()[self._name], attribute)


class Table:
    """The rows of an index. A subclass in `tables/` adds what is particular to a format.

    Its methods, and those of the kernel's `reader`, recover from faults by themselves. It holds no lock, so
    it is safe across `fork`. A read holds on to the kernel objects that it uses, so `close` is always safe.
    """

    index: Index
    key_table: _core.KeyTable
    shards: _core.Shards
    external: ExternalShards
    reader: _core.Records | _core.Samples
    is_direct: bool  # Whether all its files are plain and mounted, and so may be in the page cache.
    _SIZES: tuple[str, str]  # The section and field that have the size of each thing that is read whole.
    _versions: tuple[str, NDArray[np.uint64]] | None = (
        None  # A host, and each file's inode and version there.
    )
    _recoveries = 0

    def __init__(self, config: IndexConfig, access: Access, force: bool = False) -> None:
        check_choice("io", access.io, "auto", "mmap", "pread")
        check_choice("key_rule", access.key_rule, None, *KEY_RULES)
        self.config = config
        self.access = access
        self.prefix = config.format.table_prefix(access.key_rule)
        self.content: str | None = None
        self.skipped = Skipped()
        self.open(force)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.config, self.access, self.prefix, self.content, self.skipped, self._versions

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        config, self.access, self.prefix, self.content, self.skipped, self._versions = state
        # The sender has checked the files' freshness already, and every read is checked.
        self.config = replace(config, trusted=self.content)
        self.open()
        self.config = config

    def open(self, force: bool = False, verify: bool = False) -> dict[str, Any]:
        """Open or build the index, and return the attributes that `close` drops."""
        try:
            return self._use(IndexFile(self.config).open(verify, force))
        except _core.IndexFault:
            return self._use(IndexFile(self.config).open(verify=True))
        except FileNotFoundError as error:
            if self.content is None or error.filename not in self.config.texts:
                raise
            raise _missing(error) from None

    def _use(self, index: Index) -> dict[str, Any]:
        if self.access.pinned and self.content not in (None, index.content):
            raise StaleIndexError(
                f"The files of {index.path} have changed since this dataset was opened, so its positions "
                "no longer mean the same records. Open the dataset again."
            )
        key_table, expected = index.key_table(self.prefix), self._expected(index)
        external = ExternalShards(index, self.config, expected)
        paths = external.kernel_paths()
        descriptors = max(1, self.access.descriptors or len(paths))
        shards = _core.Shards(paths, self._maps(index), descriptors, external, expected)
        # A weak reference, so that dropping a table releases its files at once.
        reader = self._reader(index, key_table, shards, functools.partial(Table.recover, weakref.proxy(self)))
        self.is_direct = None not in paths
        if self.content != index.content:
            self.skipped = index.count_skipped(self.config.texts)
        self.content = index.content
        self.index_file = index.path
        self.counts = index.tables[self.prefix]
        live = dict(zip(_OPEN_PARTS, (index, key_table, shards, external, reader), strict=True))
        for name, value in live.items():
            setattr(self, name, value)
        return live

    def _reader(self, index: Index, keys: _core.KeyTable, shards: _core.Shards, recover: Recover) -> Any:
        raise NotImplementedError

    def _expected(self, index: Index) -> NDArray[np.uint64] | None:
        """Return what files are compared with when they are opened, unless each record proves itself."""
        return None

    def _explain(self, fault: _core.ReadFault | _core.NotAnExample) -> Error:
        """Work out why the bytes at an indexed place are not the indexed ones: damage, or a changed file."""
        raise NotImplementedError

    def describe(self, position: int) -> str:
        """Say where a record is, for messages."""
        raise NotImplementedError

    def entry(self, position: int) -> dict[str, Any]:
        """Say where a record is, as tfd-utils' index does."""
        raise NotImplementedError

    def raw(self, position: int) -> bytes:
        raise NotImplementedError

    def fields(self, position: int) -> list[str] | None:
        """Return the names that a record has, or None if it is not made of features."""
        raise NotImplementedError

    def batches(self, features: Features, copy: bool) -> RecordBatches | TarBatches:
        """Return what reads these features, as samples or as columns."""
        raise NotImplementedError

    def column(self, query: Query, positions: Positions, reads: Reads = None) -> Rows:
        """Read one feature of some records, whatever its type, and note which of them lack it."""
        raise NotImplementedError

    def column_extents(self, query: Query, positions: Positions) -> Extents | None:
        """Return the byte ranges that `column` would read, or None if the index has the answer."""
        raise NotImplementedError

    def report_notes(self, on_duplicate: str) -> None:
        """Warn of what the scan found odd in the files."""

    def _is_unchanged(self, file: int) -> bool:
        return is_unchanged(self.config.paths[file], self.index.shards[file].item(), True)

    def _maps(self, index: Index) -> bool:
        if self.access.io != "auto":
            return self.access.io == "mmap"
        paths = self.config.texts
        fits = int(index.shards["size"].sum()) <= min(_MAPPED_BYTES, memory_bytes() * 3 // 4)
        if not fits or len(paths) > _MAPPED_SHARDS:
            return False
        # A shard may be a link to another mount, so ask of files, unless they are to be left untouched.
        ends = {paths[0], paths[-1]}
        return all(is_local_disk(path if self.config.check_fresh else os.path.dirname(path)) for path in ends)

    def close(self) -> None:
        for name in _OPEN_PARTS:
            setattr(self, name, _Closed(self, name))

    def open_files(self, threads: int) -> None:
        """Open as many files as will stay open, for forked workers to inherit."""
        count = min(len(self.config.paths), _core.descriptor_limit())
        threads = 0 if is_local_disk(self.config.root) else min(threads, count)
        list(ordered_map(self.shards.open, range(count), threads))

    def recover(self, fault: Exception) -> Any:
        """Rebuild a damaged index and return the new reader, or raise the fault's true cause."""
        try:
            if isinstance(fault, (_core.ReadFault, _core.NotAnExample)):
                raise self._explain(fault) from None
            if isinstance(fault, MemoryError) and not isinstance(fault, OutOfMemory):
                raise self._out_of_memory() from None
            raise fault
        except FileNotFoundError as error:
            raise _missing(error) from None
        except _core.IndexFault:
            pass
        self._recoveries += 1
        if self._recoveries > _RECOVERIES:
            command = self.config.command("--force")
            raise StaleIndexError(f"{self.index_file} is damaged. Rebuild it with: {command}") from None
        return self.open(verify=True)["reader"]

    def _out_of_memory(self) -> OutOfMemory:
        """Name the likeliest cause, since the kernel does not say which allocation failed."""
        section = self.prefix + self._SIZES[0]
        sizes = self.index.array(section, item_type(section))[self._SIZES[1]]
        row = int(sizes.argmax())
        path = self.config.paths[np.searchsorted(self.index.starts(section), row, "right") - 1]
        return OutOfMemory(
            f"Not enough memory for this read. {path} has the largest record or member, of {sizes[row]:,} "
            "bytes. Raise the memory limit, read fewer at once, or leave the file out."
        )

    def __len__(self) -> int:
        return self.counts["rows"]

    @property
    def stored_bytes(self) -> int:
        """The size of the files' content, once inflated."""
        return int(self.index.shards["inflated"].sum())

    @recovering
    def costs(self) -> Costs:
        return self.external.costs

    def concurrency(self) -> tuple[int, int]:
        """Return how many requests to keep in flight: while batches have their bytes, and while one waits."""
        if remote := [path for path in self.config.paths if not path.store.is_mounted]:
            limit = most_requests() if remote[0].store.executor_for(remote) else 1
            return limit, limit
        if self.is_direct:
            return _DISK_REQUESTS, _DISK_REQUESTS
        return max(1, cpu_share() - 1), cpu_share()  # Inflating takes CPUs from the batches.

    def read_into(self, file: int, offset: int, buffer: memoryview, counter: IoCounter | None) -> int:
        """Fill a buffer with a file's content, in one request. It is short if the file has changed."""
        if not self.external.is_direct(file):
            return self.external.read_into(file, offset, buffer, counter, recheck=True)
        if counter is not None:
            counter.add(1, len(buffer))
        return len(buffer) if self.shards.read_into(file, offset, buffer) else 0

    @recovering
    def find_all(self, keys: list[Any]) -> Positions:
        """Return each key's position, or -1."""
        return self.key_table.find_all(keys)

    def position_in(self, target: Positions | list[Any], row: int) -> int:
        """Return the position that a row of an array of positions, or of a list of keys, stands for."""
        return self.reader.find(target[row]) if isinstance(target, list) else int(target[row])

    @recovering
    def keys(self, positions: Positions) -> list[str | None]:
        return self.key_table.keys(positions)

    @recovering
    def key(self, position: int) -> str | None:
        return self.key_table.key(position)

    @recovering
    def distinct_keys(self, start: int, stop: int) -> list[str]:
        """Return the keys that first appear in a range of rows."""
        return self.key_table.distinct_keys(start, stop)

    @recovering
    def file_of(self, position: int) -> Location:
        return self.config.paths[self.key_table.place(position)[0]]

    @recovering
    def origin(self, position: int) -> tuple[str, str]:
        """Return a record's file, and say which of its records it is."""
        file = self.key_table.place(position)[0]
        return self.config.paths[file].text, f"record {position - int(self.starts()[file])}"

    @recovering
    def starts(self) -> Positions:
        """Return where each file's rows start, then where the last one's end."""
        return self.index.starts(self.prefix + "rows")

    @recovering
    def shard_facts(self, file: int) -> tuple[int, int, int]:
        """Return a file's size, fingerprint and CRC of its rows' CRCs, which are the same in any index."""
        return self.index.shard_facts(self.prefix, file)

    @recovering
    def keys_per_file(self) -> list[int]:
        """Count in each file the keys whose winning record it has."""
        counts = np.diff(self.starts())
        if self.counts["keyed"] < len(self):
            counts = np.array([np.count_nonzero(self._has_key(file)) for file in range(len(counts))])
        hidden = self.index.array(self.prefix + "hidden", "<i8")
        return list((counts - hidden if len(hidden) else counts).tolist())

    def _has_key(self, file: int) -> NDArray[np.bool_]:
        return np.greater(np.diff(self.index.piece(self.prefix + "rows", file)["key_end"], prepend=0), 0)

    @recovering
    def first_without_key(self) -> int:
        for file, start in enumerate(self.starts()[:-1].tolist()):
            if not (has_key := self._has_key(file)).all():
                return int(start + has_key.argmin())
        raise _core.IndexFault("the index's counts disagree with its rows")

    def missing_key_error(self, position: int, advice: str) -> SchemaError:
        if (names := self.fields(position)) is None:
            has, advice = "It is not an Example", "Such records have no keys: read them by position."
        else:
            has = f"Its features are: {', '.join(sorted(names)) or 'none'}"
        return SchemaError(
            f"{self.describe(position)} has no value for the key feature {self.config.key!r}. {has}. {advice}"
        )

    @recovering
    def repeats(self, few: bool = False) -> Positions:
        """Return the rows whose key occurred earlier, or with `few` only the first of them."""
        bits = self.index.array(self.prefix + "repeats", "u1")
        marked = (bits != 0).argmax(keepdims=True) if few else np.flatnonzero(bits)
        found = np.flatnonzero(np.unpackbits(bits[marked], bitorder="little"))
        return np.add(8 * marked[found // 8], found % 8, dtype=np.int64)

    def report_repeats(self, on_duplicate: str) -> None:
        if count := self.counts["keyed"] - self.counts["distinct"]:
            position = int(self.repeats(few=True)[0])
            fact = (
                f"The key {self.key(position)!r} is repeated at {self.describe(position)}; "
                f"{count} duplicate key{'s' if count > 1 else ''} in all"
            )
            if on_duplicate == "error":
                raise SchemaError(f"{fact}. {DUPLICATE_ADVICE}")
            warn(f"{fact}. The last record of a key wins; tfd.Dataset reads them all by position.")


def _missing(error: FileNotFoundError) -> MissingShardError:
    if isinstance(error, MissingShardError):
        return error
    advice = "It was there when the dataset was indexed. Restore it, or open the dataset again"
    return MissingShardError(error.errno, f"{error.strerror}. {advice}", error.filename)
