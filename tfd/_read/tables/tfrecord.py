"""Reads TFRecord records through an index."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.collate import Field, Schema
from tfd._features.columns import split_rows
from tfd._features.nested import Nested, to_columns
from tfd._features.parser import DTYPES, Parser, not_an_example
from tfd._features.ragged import unchecked_ragged
from tfd._features.schemaless import Features, Schemaless, parser_for
from tfd._features.specs import ArrayFeature, FixedLenFeature, Spec, VarLenFeature, default_values
from tfd._formats.tfrecord import BAD_HEADER, BAD_PAYLOAD, HEADER, OVERHEAD
from tfd._index.layout import Index
from tfd._read.columns.reading import Query, Rows, measured
from tfd._read.table import TRUNCATED, Table, recovering
from tfd._storage.damage import Damage
from tfd.errors import Error, SchemaError

if TYPE_CHECKING:
    from tfd._read.requests import Extents
    from tfd._read.table import Positions, Reads, Recover

_SHAPED = FixedLenFeature, ArrayFeature


class RecordTable(Table):
    reader: _core.Records
    _SIZES = "rows", "length"

    def _reader(
        self, index: Index, keys: _core.KeyTable, shards: _core.Shards, recover: Recover
    ) -> _core.Records:
        return _core.Records(keys, shards, self.access.verify, recover=recover)

    def not_an_example(self, position: int) -> SchemaError:
        return not_an_example(self.describe(position))

    def _explain(self, fault: _core.ReadFault | _core.NotAnExample) -> Error:
        position = fault.args[0]
        if isinstance(fault, _core.NotAnExample):
            return self.not_an_example(position)
        file, offset, length, crc = self.key_table.place(position)
        frame = bytes(self.external.read(file, offset, length + OVERHEAD))
        if len(frame) < length + OVERHEAD:
            return self.config.changed(file, offset, TRUNCATED)
        _, stop, state, claimed = _core.split_frames(frame)
        valid_header = stop > 0 or state != "bad header"
        # If the payload or its stored checksum is the indexed one, this is that record, damaged.
        if crc not in (_core.masked_crc32c(memoryview(frame)[HEADER:-4]), *struct.unpack("<I", frame[-4:])):
            is_another_record = stop or (valid_header and claimed != length)
            if is_another_record or not self._is_unchanged(file):
                return self.config.changed(file, offset)
        (path, record), key = self.origin(position), self.key(position)
        what = f"{BAD_PAYLOAD if valid_header else BAD_HEADER}, in {record}"
        what += "" if key is None else f" (key {key!r})"
        return Damage(path, offset, len(frame), what).error()

    @recovering
    def describe(self, position: int) -> str:
        return "{}, {} (offset {})".format(*self.origin(position), self.key_table.place(position)[1])

    @recovering
    def entry(self, position: int) -> dict[str, Any]:
        file, offset, length, _ = self.key_table.place(position)
        return {"file": self.config.texts[file], "offset": offset, "length": length}

    @recovering
    def first_records(self, file: int, offsets: list[int]) -> tuple[list[int], list[int]]:
        """Return the numbers and offsets of the first records at or after some offsets of a plain file."""
        starts = self.index.piece("rows", file)["offset"]
        numbers = np.unique(np.searchsorted(starts, np.array(offsets, np.uint64)))
        numbers = numbers[(numbers > 0) & (numbers < len(starts))]
        return numbers.tolist(), starts[numbers].tolist()

    def raw(self, position: int) -> bytes:
        return self.reader.raw_at(position)

    def fields(self, position: int) -> list[str] | None:
        try:
            return list(_core.survey(_core.Batch([self.raw(position)]), False))
        except _core.MalformedMessage:
            return None

    def batch(
        self, target: Positions | list[Any], reads: Reads = None
    ) -> tuple[_core.Batch, Callable[[int], str]]:
        """Read positions, or a list of keys, for a parser. The function says where each record is."""
        return self.reader.gather(target, reads), lambda row: self.describe(self.position_in(target, row))

    def batches(self, features: Features, copy: bool) -> RecordBatches:
        return RecordBatches(self, features, copy)

    def column_extents(self, query: Query, positions: Positions) -> Extents:
        return self.reader.extents(positions, positions & 0, None)

    def column(self, query: Query, positions: Positions, reads: Reads = None) -> Rows:
        return column_of(query, *self.batch(positions, reads))


def column_of(query: Query, batch: _core.Batch, locate: Callable[[int], str]) -> Rows:
    name = query.name

    def parse(dtype: str) -> tuple[Parser, _core.Parsed]:
        return _parser(name, dtype).resolve_lists(batch, _parser(name, dtype).kernel.parse([batch])[0])

    parser, parsed = parse("int64")
    if (first := parsed.failure) and first[0] == "kind":
        parser, parsed = parse(DTYPES[str(first[4])])
        if (other := parsed.failure) and other[0] == "kind":
            (before, usual), (at, odd) = sorted((each[1], DTYPES[str(each[4])]) for each in (first, other))
            raise SchemaError(
                f"{locate(at)}: {name!r} has another type here, {odd}, than the {usual} of {locate(before)}. "
                "Write all of its values with one type."
            )
    levels: list[Any]
    values, levels, _, absent, *_ = parser.finish(parsed, locate, "binary")[0][name]
    offsets: Any = functools.reduce(np.take, levels)  # A feature list's steps are joined.
    values = unchecked_ragged(values[1], values[0]) if isinstance(values, tuple) else values
    rows = Rows(unchecked_ragged(values, offsets), np.empty(0, np.int64) if absent is None else absent)
    return measured(rows, query, locate)


@functools.lru_cache(64)
def _parser(name: str, dtype: str) -> Parser:
    return Parser({name: VarLenFeature(dtype)}, listed=frozenset(), nulls=True)


class RecordBatches:
    choices = None  # A record is read whole.

    def __init__(self, table: RecordTable, features: Features, copy: bool) -> None:
        self.parser = parser_for(features)
        self.table, self.copy, self._reads_all = table, copy, features is None

    def for_column(self, query: Query, spec: Spec | None) -> tuple[Query, Spec | None]:
        return query, spec

    def paddings(self) -> dict[str, Any]:
        return self.parser.paddings() if isinstance(self.parser, Parser) else {}

    def schema(self) -> Schema:
        if isinstance(self.parser, Schemaless):
            return dict.fromkeys(self.parser.names or (), Field())
        paddings = self.paddings()
        return {
            name: Field(paddings.get(name), is_list=not isinstance(spec, _SHAPED) or bool(spec.shape))
            for name, spec in self.parser.specs.items()
        }

    def parse(self, target: Positions | list[Any], reads: Reads) -> dict[str, Nested]:
        return self.parser.parse(*self.table.batch(target, reads), "bytes" if self.copy else "views")

    def defaults(self) -> dict[str, Any]:
        """Return the flat default values of the features that have some."""
        specs = self.parser.specs if isinstance(self.parser, Parser) else {}
        return {
            name: default_values(spec.default_value, spec.dtype, math.prod(spec.shape))
            for name, spec in specs.items()
            if isinstance(spec, FixedLenFeature) and spec.default_value is not None
        }

    def columns(self, target: Positions | list[Any], reads: Reads = None) -> dict[str, Any]:
        """Read an array of positions, or a list of keys."""
        table, spec = self.table, self.parser.prepared
        if spec is not None and (columns := table.reader.columns(target, spec, self.copy, reads)) is not None:
            return columns
        return to_columns(self.parse(target, reads))

    def sample(self, position: int) -> dict[str, Any]:
        parser, sample = self.parser, None
        if parser.prepared is not None or (self.copy and self._reads_all):
            sample = self.table.reader.sample_at(position, parser.prepared, self.copy)
        return sample or self.samples(np.array([position], np.int64))[0]

    def samples(self, positions: Positions, reads: Reads = None) -> list[dict[str, Any]]:
        if len(positions) < 2 or not isinstance(self.parser, Schemaless):
            return split_rows(self.parse(positions, reads), len(positions), Nested.samples)
        # Without a spec, a sample must not depend on its neighbours: they may hold other kinds, and
        # a batch cannot tell an empty list from an absent one.
        try:
            features = self.parser.parse_if_dense(
                *self.table.batch(positions, reads), "bytes" if self.copy else "views"
            )
        except SchemaError:
            features = None
        if features is None:
            return [self.samples(one, reads)[0] for one in positions[:, None]]
        samples = split_rows(features, len(positions), Nested.samples)
        doubtful = np.zeros(len(positions), bool)
        for nested in features.values():
            doubtful |= np.diff(nested.levels[-1]) == 0
        for row in np.flatnonzero(doubtful).tolist():
            samples[row] = self.samples(positions[row : row + 1], reads)[0]
        return samples
