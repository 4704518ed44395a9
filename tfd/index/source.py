"""An index joined to its open files: what every random-access reader reads through."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeVar, cast

from tfd import _core
from tfd.errors import Error, SchemaError, StaleIndexError
from tfd.index.diagnosis import diagnose_record
from tfd.index.freshness import is_unchanged
from tfd.index.layout import Index
from tfd.index.opening import open_index
from tfd.index.request import Request
from tfd.index.summary import count_skipped
from tfd.storage.damage import Skipped, check_choice, warn
from tfd.storage.files import open_file
from tfd.storage.frames import OVERHEAD
from tfd.storage.mounts import is_local_disk, memory_bytes
from tfd.storage.threads import ordered_map

IoMode = Literal["auto", "mmap", "pread"]

# What the kernel raises for `Source.recover` to deal with.
FAULTS = (_core.IndexFault, _core.ReadFault, _core.NotAnExample)

_T = TypeVar("_T")
_MAPPED_SHARDS = 4096
_MAPPED_BYTES = 64 << 30  # Every worker's page tables take 1/512 of the mapped bytes that it touches.
_RECOVERIES = 100


class Access(NamedTuple):
    """How a source reads its files."""

    io: IoMode = "auto"
    verify: bool = True
    descriptors: int | None = None  # The most to keep open, within the process's own bound.
    pinned: bool = True  # Whether positions must keep their meaning when the index is opened again.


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
    records: _core.Records

    def __init__(self, request: Request, access: Access, content: str | None = None) -> None:
        check_choice("io", access.io, "auto", "mmap", "pread")
        self.request = request
        self.access = access
        self.prefix = ""
        self.content = content
        self.skipped = Skipped()
        self._recoveries = 0
        self.open()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.request, tuple(self.access), self.content, self.skipped)

    def open(self, force: bool = False, thorough: bool = False) -> dict[str, Any]:
        try:
            return self._use(open_index(self.request, force=force, thorough=thorough)[0])
        except _core.IndexFault:
            return self._use(open_index(self.request, thorough=True)[0])

    def _use(self, index: Index) -> dict[str, Any]:
        if self.access.pinned and self.content not in (None, index.content):
            raise StaleIndexError(
                f"The files of {index.path} have changed since this dataset was opened, so its positions "
                "no longer mean the same records. Open the dataset again."
            )
        table = index.key_table(self.prefix)
        paths = [os.fsencode(path) for path in self.request.paths]
        shards = _core.Shards(paths, self._maps(index), self.access.descriptors or len(paths))
        records = _core.Records(table, shards, self.access.verify)
        if self.content != index.content:
            self.skipped = count_skipped(index, self.request)
        self.content = index.content
        self.index_file = index.path
        self.counts = index.tables[self.prefix]
        self.index, self.table, self.shards, self.records = index, table, shards, records
        return {"index": index, "table": table, "shards": shards, "records": records}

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
        for name in ("index", "table", "shards", "records"):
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
                raise self.explain(fault) from None
        except _core.IndexFault:
            pass
        self._recoveries += 1
        if self._recoveries > _RECOVERIES:
            command = self.request.command("--force")
            raise StaleIndexError(f"{self.index_file} is damaged. Rebuild it with: {command}") from None
        self.open(thorough=True)

    def explain(self, fault: Exception) -> Error:
        position = cast("int", fault.args[0])
        if isinstance(fault, _core.NotAnExample):
            return SchemaError(f"{self.describe(position)} is not an Example. Read its bytes as they are.")
        file, offset, length, crc = self.table.place(position)
        path = self.request.paths[file]
        frame = self.read_range(file, offset, length + OVERHEAD)
        shard = self.index.shards[file].item()
        return diagnose_record(
            path,
            (offset, length, crc),
            frame,
            lambda: is_unchanged(path, shard, look=True),
            self.request.command("--force"),
        )

    def read_range(self, file: int, offset: int, size: int) -> bytes:
        """A range of a file's content, unchecked. Short if the file ends first."""
        with open_file(self.request.paths[file]) as stored:
            return stored.read_at(offset, size)

    def describe(self, position: int) -> str:
        """A record's place, for messages."""
        file, offset, _, _ = self.table.place(position)
        number = position - int(self.index.starts(self.prefix + "rows")[file])
        return f"{self.request.paths[file]}, record {number} (offset {offset})"

    def first_without_key(self) -> int:
        """The position of the first row that has no key. There must be one."""
        rows = self.index.file.array(self.prefix + "rows", _core.ROW)
        step = 1 << 16
        for start in range(0, len(rows), step):
            block = rows[max(0, start - 1) : start + step]
            same = (block["key_end"][1:] == block["key_end"][:-1]) & (block["file"][1:] == block["file"][:-1])
            lacking = block["key_end"] == 0
            lacking[1:] |= same
            if lacking.any():
                return max(0, start - 1) + int(lacking.argmax())
        raise _core.IndexFault("the index's counts disagree with its rows")

    def missing_key_error(self, position: int, advice: str) -> SchemaError:
        try:
            features = _core.example_features(self.records.raw_at(position))
            has = f"Its features are: {', '.join(sorted(features)) or 'none'}"
        except _core.MalformedMessage:
            has = "It is not an Example"
        return SchemaError(
            f"{self.describe(position)} has no value for the key feature {self.request.key!r}. "
            f"{has}. {advice}"
        )

    def report_repeats(self, on_duplicate: str) -> None:
        count = self.counts["keyed"] - self.counts["distinct"]
        if not count:
            return
        repeats = self.index.file.array(self.prefix + "repeats", "u1")
        byte = int((repeats != 0).argmax())
        bits = int(repeats[byte])
        position = 8 * byte + (bits & -bits).bit_length() - 1
        fact = (
            f"The key {self.table.key(position)!r} is repeated at {self.describe(position)}; "
            f"{count} duplicate key{'s' if count > 1 else ''} in all"
        )
        if on_duplicate == "error":
            raise SchemaError(f'{fact}. Make the keys unique, or let the last win with on_duplicate="last".')
        warn(f"{fact}. The last record of a key wins; tfd.Dataset reads them all by position.")


def _unpickle(request: Request, access: tuple[Any, ...], content: str, skipped: Skipped) -> Source:
    # The sender has looked at the files already, and every read is checked.
    source = Source(replace(request, check_fresh=False), Access(*access), content)
    source.request = request
    if source.content == content:
        source.skipped = skipped
    return source
