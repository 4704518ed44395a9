"""The table of TFRecord records, and the table of tar samples."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._formats import TAR
from tfd._formats.tar.listing import decode_name
from tfd._formats.tfrecord import OVERHEAD
from tfd._index.freshness import is_unchanged
from tfd._index.layout import SAMPLE_SECTIONS, Index
from tfd._index.request import Request
from tfd._read.diagnosis import diagnose_member, diagnose_record
from tfd._read.table import Access, Table, recovering
from tfd.errors import Error, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray


def open_table(request: Request, access: Access) -> RecordTable | TarTable:
    return (TarTable if request.format is TAR else RecordTable)(request, access)


def _is_unchanged(table: Table, file: int) -> Callable[[], bool]:
    return functools.partial(is_unchanged, table.request.paths[file], table.index.shards[file].item(), True)


class RecordTable(Table):
    reader: _core.Records
    _SIZES = "rows", "length"

    def _reader(
        self,
        index: Index,
        key_table: _core.KeyTable,
        shards: _core.Shards,
        recover: Callable[[Exception], Any],
    ) -> _core.Records:
        return _core.Records(key_table, shards, self.access.verify, recover=recover)

    def not_an_example(self, position: int) -> SchemaError:
        return SchemaError(f"{self.describe(position)} is not an Example. Read its bytes as they are.")

    def _explain(self, fault: _core.ReadFault | _core.NotAnExample) -> Error:
        position = fault.args[0]
        if isinstance(fault, _core.NotAnExample):
            return self.not_an_example(position)
        file, offset, length, crc = self.key_table.place(position)
        number, key = position - int(self.index.starts("rows")[file]), self.key_table.key(position)
        return diagnose_record(
            self.request.texts[file],
            f"record {number}" + ("" if key is None else f" (key {key!r})"),
            (offset, length, crc),
            bytes(self.external.read(file, offset, length + OVERHEAD)),
            _is_unchanged(self, file),
            self.request.command("--force"),
        )

    @recovering
    def describe(self, position: int) -> str:
        file, offset, _, _ = self.key_table.place(position)
        return f"{self.request.paths[file]}, record {position - int(self.starts()[file])} (offset {offset})"

    @recovering
    def entry(self, position: int) -> dict[str, Any]:
        file, offset, length, _ = self.key_table.place(position)
        return {"file": self.request.texts[file], "offset": offset, "length": length}

    @recovering
    def first_records(self, file: int, offsets: list[int]) -> tuple[list[int], list[int]]:
        """Return the numbers and offsets of the first records at or after some offsets of a plain file."""
        starts = self.index.piece("rows", file)["offset"]
        numbers = np.unique(np.searchsorted(starts, np.array(offsets, np.uint64)))
        numbers = numbers[(numbers > 0) & (numbers < len(starts))]
        return numbers.tolist(), starts[numbers].tolist()

    def batch(
        self, target: NDArray[np.int64] | list[Any], reads: _core.BatchReads | None = None
    ) -> tuple[_core.Batch, Callable[[int], str]]:
        """Read positions, or a list of keys, for a parser. The function says where each record is."""
        return self.reader.gather(target, reads), lambda row: self.describe(self.position_in(target, row))


class TarTable(Table):
    reader: _core.Samples
    _SIZES = "members", "size"

    def _reader(
        self,
        index: Index,
        key_table: _core.KeyTable,
        shards: _core.Shards,
        recover: Callable[[Exception], Any],
    ) -> _core.Samples:
        sections = [index.span(self.prefix + name) for name in SAMPLE_SECTIONS]
        return _core.Samples(key_table, shards, *sections, recover=recover)

    def _expected(self, index: Index) -> NDArray[np.uint64]:
        """Return each file's size and fingerprint, and its inode and version when the dataset was opened."""
        host = os.uname().nodename
        if self._versions is None or self._versions[0] != host or self.content != index.content:
            infos = [path.info for path in self.request.paths]
            seen = [(info.inode, info.version % 2**64) if info else (0, 0) for info in infos]
            self._versions = host, np.array(seen, np.uint64)
        return np.column_stack([index.shards["size"], index.shards["fingerprint"], self._versions[1]])

    def _explain(self, fault: _core.ReadFault | _core.NotAnExample) -> Error:
        position = fault.args[0]
        file = self.key_table.place(position)[0]
        return diagnose_member(
            self.request.texts[file],
            f"sample {self.key_table.key(position)!r}",
            self.reader.places(position).values(),
            lambda offset, size: bytes(self.external.read(file, offset, size)),
            _is_unchanged(self, file),
            self.request.command("--force"),
        )

    def describe(self, position: int) -> str:
        return f"{self.file_of(position)}, sample {self.key(position)!r}"

    @recovering
    def entry(self, position: int) -> dict[str, Any]:
        file, key = self.key_table.place(position)[0], self.key(position)
        entry = {}
        for field, (header, header_size, _, _, size) in self.reader.places(position).items():
            text = _core.TarScanner().scan(bytes(self.external.read(file, header, header_size)), header)[1]
            name = decode_name(text.partition(b"\0")[0])
            if _core.split_name(name, self.access.key_rule == "first_dot") != (key, field):
                name = f"{key}.{field}"  # A link: the header is its target's.
            entry[field] = {
                "file": self.request.texts[file],
                "member_name": name,
                "data_offset": header + header_size,
                "size": size,
            }
        return entry
