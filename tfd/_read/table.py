"""An index joined to its open files: what every random-access reader reads through."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from tfd import _core
from tfd._formats.tar.listing import KeyRule
from tfd._formats.tfrecord import OVERHEAD
from tfd._index.freshness import is_unchanged
from tfd._index.layout import Index, item_type, table_prefix
from tfd._index.opening import open_index
from tfd._index.prebuild import count_skipped
from tfd._index.request import Request
from tfd._read.diagnosis import diagnose_member, diagnose_record
from tfd._read.external import ExternalShards
from tfd._storage.damage import Skipped
from tfd._storage.window import OutOfMemory
from tfd._util.checks import check_choice
from tfd._util.machine import is_local_disk, memory_bytes
from tfd._util.threads import ordered_map
from tfd.errors import Error, MissingShardError, SchemaError, StaleIndexError

IoMode = Literal["auto", "mmap", "pread"]

# What the kernel raises for `Source.recover` to deal with.
FAULTS = (_core.IndexFault, _core.ReadFault, _core.NotAnExample, FileNotFoundError, MemoryError)

_T = TypeVar("_T")
Seen = tuple[str, NDArray[np.uint64]]  # A host, and each file's inode and mtime there at the open.
_MAPPED_SHARDS = 4096
_MAPPED_BYTES = 64 << 30  # Every worker's page tables take 1/512 of the mapped bytes that it touches.
_RECOVERIES = 100
_LIVE = ("index", "table", "shards", "records", "samples", "external")


class Access(NamedTuple):
    """How a source reads its files."""

    io: IoMode = "auto"
    verify: bool = True
    descriptors: int | None = None  # The most to keep open, within the process's own bound.
    pinned: bool = True  # Whether positions must keep their meaning when the index is opened again.
    key_rule: KeyRule | None = None  # For tar.


class _Closed:
    """Stands in for a closed source's attribute, and opens the source again on first use."""

    def __init__(self, source: Source, name: str) -> None:
        self._source = weakref.proxy(source)
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._source.open()[self._name], attribute)


class Source:
    """Holds no lock, so it is safe across `fork`. A read holds on to the kernel objects that it uses,
    so `close` can drop them at any time.

    Call the kernel through `attempt`, or on a hot path catch FAULTS, call `recover` and try again.
    """

    index: Index
    table: _core.KeyTable
    shards: _core.Shards
    external: ExternalShards
    records: _core.Records  # For TFRecord.
    samples: _core.Samples  # For tar.

    def __init__(
        self, request: Request, access: Access, content: str | None = None, seen: Seen | None = None
    ) -> None:
        check_choice("io", access.io, "auto", "mmap", "pread")
        self.request = request
        self.access = access
        self.prefix = table_prefix(request.format, access.key_rule)
        self.content = content
        self._seen = seen
        self.skipped = Skipped()
        self._recoveries = 0
        self.open()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.request, tuple(self.access), self.content, self.skipped, self._seen)

    def open(self, force: bool = False, thorough: bool = False) -> dict[str, Any]:
        if force:
            self._seen = None
        try:
            return self._use(open_index(self.request, force=force, thorough=thorough)[0])
        except _core.IndexFault:
            return self._use(open_index(self.request, thorough=True)[0])
        except FileNotFoundError as error:
            if self.content is None or error.filename not in self.request.paths:
                raise
            raise _missing(error) from None

    def _use(self, index: Index) -> dict[str, Any]:
        if self.access.pinned and self.content not in (None, index.content):
            raise StaleIndexError(
                f"The files of {index.path} have changed since this dataset was opened, so its positions "
                "no longer mean the same records. Open the dataset again."
            )
        table = index.key_table(self.prefix)
        external = ExternalShards(index, self.request)
        paths = [
            None if elsewhere else os.fsencode(path)
            for path, elsewhere in zip(self.request.paths, external.is_external, strict=True)
        ]
        shards = _core.Shards(
            paths,
            self._maps(index),
            max(1, self.access.descriptors or len(paths)),
            external,
            self._expected(index, paths),
        )
        records = _core.Records(table, shards, self.access.verify)
        samples = index.samples(self.prefix, table, shards)
        if self.content != index.content:
            self.skipped = count_skipped(index, self.request)
        self.content = index.content
        self.index_file = index.path
        self.counts = index.tables[self.prefix]
        self.index, self.table, self.shards = index, table, shards
        self.records, self.samples, self.external = records, samples, external
        return dict(zip(_LIVE, (index, table, shards, records, samples, external), strict=True))

    def _expected(self, index: Index, paths: list[bytes | None]) -> NDArray[np.uint64] | None:
        """What the kernel compares tar files with. Their data has no checksum that would show a change."""
        if self.request.format != "tar":
            return None
        host = os.uname().nodename
        if self._seen is None or self._seen[0] != host or self.content != index.content:
            files = np.zeros((len(paths), 2), np.uint64)
            for number, path in enumerate(paths if self.request.check_fresh else ()):
                if path is not None:
                    status = os.stat(path)
                    files[number] = status.st_ino, status.st_mtime_ns % 2**64
            self._seen = host, files
        return np.column_stack([index.shards["size"], index.shards["fingerprint"], self._seen[1]])

    def _maps(self, index: Index) -> bool:
        if self.access.io != "auto":
            return self.access.io == "mmap"
        paths = self.request.paths
        fits = int(index.shards["size"].sum()) <= min(_MAPPED_BYTES, memory_bytes() * 3 // 4)
        if not fits or len(paths) > _MAPPED_SHARDS:
            return False
        # A shard may be a link to another mount, so ask of files, unless they are to be left untouched.
        ends = {paths[0], paths[-1]}
        return all(
            is_local_disk(path if self.request.check_fresh else os.path.dirname(path)) for path in ends
        )

    def close(self) -> None:
        for name in _LIVE:
            setattr(self, name, _Closed(self, name))

    def open_files(self, threads: int) -> None:
        """Open as many files as will stay open, for forked workers to inherit."""
        count = min(len(self.request.paths), _core.descriptor_limit())
        threads = 0 if is_local_disk(self.request.root) else min(threads, count)
        list(ordered_map(self.shards.open, range(count), threads))

    def attempt(self, read: Callable[[], _T]) -> _T:
        while True:
            try:
                return read()
            except FAULTS as caught:
                fault = caught.with_traceback(None)
            self.recover(fault)

    def recover(self, fault: Exception) -> None:
        """Mend a damaged index, after which the read can be tried again, or raise the fault's true cause."""
        try:
            if not isinstance(fault, _core.IndexFault):
                raise fault if isinstance(fault, OSError) else self.explain(fault) from None
        except FileNotFoundError as error:
            raise _missing(error) from None
        except _core.IndexFault:
            pass
        self._recoveries += 1
        if self._recoveries > _RECOVERIES:
            command = self.request.command("--force")
            raise StaleIndexError(f"{self.index_file} is damaged. Rebuild it with: {command}") from None
        self.open(thorough=True)

    def _out_of_memory(self) -> OutOfMemory:
        """The kernel does not say which allocation failed, so this names the likeliest cause."""
        if self.request.format == "tar":
            section, sizes = self.prefix + "members", "size"
        else:
            section, sizes = self.prefix + "rows", "length"
        found = self.index.file.array(section, item_type(section))[sizes]
        row = int(found.argmax())
        path = self.request.paths[np.searchsorted(self.index.starts(section), row, "right") - 1]
        return OutOfMemory(
            f"Not enough memory for this read. {path} has the largest record or member, of {found[row]:,} "
            "bytes. Raise the memory limit, read fewer at once, or leave the file out."
        )

    def explain(self, fault: Exception) -> Error:
        if isinstance(fault, MemoryError):
            return fault if isinstance(fault, OutOfMemory) else self._out_of_memory()
        position = cast("int", fault.args[0])
        if isinstance(fault, _core.NotAnExample):
            return SchemaError(f"{self.describe(position)} is not an Example. Read its bytes as they are.")
        file, offset, length, crc = self.table.place(position)
        path = self.request.paths[file]
        unchanged = functools.partial(is_unchanged, path, self.index.shards[file].item(), True)
        command = self.request.command("--force")
        if self.request.format == "tar":
            read = functools.partial(self.read_range, file)
            return diagnose_member(
                path,
                f"sample {self.table.key(position)!r}",
                self.samples.places(position).values(),
                read,
                unchanged,
                command,
            )
        frame = self.read_range(file, offset, length + OVERHEAD)
        number, key = position - int(self.index.starts("rows")[file]), self.table.key(position)
        record = f"record {number}" + ("" if key is None else f" (key {key!r})")
        return diagnose_record(path, record, (offset, length, crc), frame, unchanged, command)

    def read_range(self, file: int, offset: int, size: int) -> bytes:
        """A range of a file's content, unchecked. Short if the file ends first."""
        return bytes(self.external.read(file, offset, size))

    def describe(self, position: int) -> str:
        """A record's place, for messages."""
        file, offset, _, _ = self.table.place(position)
        if self.request.format == "tar":
            return f"{self.request.paths[file]}, sample {self.table.key(position)!r}"
        number = position - int(self.index.starts(self.prefix + "rows")[file])
        return f"{self.request.paths[file]}, record {number} (offset {offset})"


def _missing(error: FileNotFoundError) -> MissingShardError:
    if isinstance(error, MissingShardError):
        return error
    advice = "It was there when the dataset was indexed. Restore it, or open the dataset again"
    return MissingShardError(error.errno, f"{error.strerror}. {advice}", error.filename)


def _unpickle(
    request: Request, access: tuple[Any, ...], content: str, skipped: Skipped, seen: Seen | None
) -> Source:
    # The sender has looked at the files already, and every read is checked.
    source = Source(replace(request, trusted=content), Access(*access), content, seen)
    source.request = request
    if source.content == content:
        source.skipped = skipped
    return source
