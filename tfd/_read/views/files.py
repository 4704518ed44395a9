"""The leaves: a dataset's own files."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.columns import split_rows
from tfd._features.nested import Nested, to_columns
from tfd._features.parser import Parser
from tfd._features.ragged import object_array
from tfd._features.schemaless import Features
from tfd._features.specs import (
    ArrayFeature,
    RaggedFeature,
    SparseFeature,
    Spec,
    VarLenFeature,
    normalize_specs,
)
from tfd._read.columns.arrays import stored_dtype
from tfd._read.columns.building import Scan, find_column, open_column
from tfd._read.columns.reading import Query, Rows
from tfd._read.columns.shaping import from_rows, from_stored
from tfd._read.columns.stored import StoredColumn
from tfd._read.table import Table
from tfd._read.tables.tar import KEY_COLUMN, TarBatches, present_members
from tfd._read.tables.tfrecord import RecordBatches, RecordTable, column_of
from tfd._read.views.identity import digest
from tfd._read.views.selection import Runs
from tfd._read.views.tracing import Leaf
from tfd._read.views.view import PLAIN, Context, Description, Found, Search, Together, View
from tfd._storage.store import Location
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.requests import Extents
    from tfd._read.views.view import Positions

_STEP_BITS = 22  # A window of the planner has fewer steps.


class Records(Leaf):
    """The rows of a table, in its order. `key` is the Dataset's argument."""

    key_advice = "Name the key feature with key=."

    def __init__(
        self,
        table: Table,
        key: str | None,
        features: Features,
        copy: bool,
        on_duplicate: str = "warn",
    ) -> None:
        self.table = table
        self.batches = batches = table.batches(features, copy)
        description = Description(
            digest(table.content, len(table)),
            batches.schema(),
            [table],
            max(1, table.stored_bytes // max(1, len(table))),
            is_uneven=features is None,
        )
        super().__init__(len(table), description)
        self._specs = normalize_specs(features) if isinstance(features, Mapping) else {}
        self.arrays = {name: spec for name, spec in self._specs.items() if isinstance(spec, ArrayFeature)}
        self._keyed, self._known = key is not None, dict[Any, bool]()
        self.last_wins, self.repeats_reported = on_duplicate == "last", on_duplicate != "warn"
        if on_duplicate == "error":
            table.report_repeats(on_duplicate)
        if key is not None and self.length and table.key(0) is None:
            if key == "auto":
                self._keyed = False
            elif not table.counts["keyed"]:
                raise self.table.missing_key_error(0, self.key_advice)
        table.report_notes(on_duplicate)

    def sample(self, position: int, context: Context) -> Any:
        return self.batches.sample(position)

    def read(self, positions: Positions, context: Context) -> Any:
        read: Any = self.batches.samples if context.as_samples else self.batches.columns
        if context.in_part and isinstance(self.batches, TarBatches):
            return read(positions, context.reads, context.in_part)
        return read(positions, context.reads)

    def extents(
        self, positions: Positions, steps: Positions, context: Context
    ) -> Iterator[tuple[Table, Extents]]:
        # Sorted rows are read from the index in order, and give sorted extents. This sort is the fastest.
        packed = positions << _STEP_BITS | steps
        packed.sort()
        steps = packed & (1 << _STEP_BITS) - 1
        packed >>= _STEP_BITS
        if context.in_part and isinstance(self.batches, TarBatches):
            yield self.table, self.batches.extents_in_part(packed, steps, context.in_part)
        else:
            yield self.table, self.table.reader.extents(packed, steps, self.batches.choices)

    def raw(self, position: int) -> bytes:
        return self.table.raw(position)

    def origin(self, position: int) -> tuple[str, str]:
        return self.table.origin(position)

    @classmethod
    def together(cls, views: Sequence[Records]) -> Together | None:
        tars = [view.batches for view in views if isinstance(view.batches, TarBatches)]
        if len(tars) == len(views) and all(t.wanted == tars[0].wanted and not t.defaults() for t in tars):
            return _Tars(tars)
        each = [view.batches for view in views if isinstance(view.batches, RecordBatches)]
        if cls is not Records or len(each) < len(views) or len({one.copy for one in each}) > 1:
            return None
        # Specs may hold arrays, so equal ones are told by their pickles.
        if len(set(map(pickle.dumps, {one.parser for one in each}))) > 1:
            return None
        return _Alike(views, each[0])

    def with_spec(self, query: Query) -> tuple[Query, Spec | None]:
        """Return the query for what is stored, and the spec that shapes its column."""
        spec = None if query.item or query.dtype else self._specs.get(query.name)
        if isinstance(spec, ArrayFeature):
            is_lengths = query.measure == "lengths"
            return (self.stored_as(query)[0], None) if is_lengths else (query._replace(blank=False), spec)
        if isinstance(spec, SparseFeature):
            if query.measure != "lengths":
                raise SchemaError(f"{query.name!r} is a SparseFeature, not a column. Read it with get_batch.")
            query, spec = query._replace(name=spec.value_key), VarLenFeature(spec.dtype)
        if isinstance(spec, RaggedFeature) and spec.value_key:
            query = query._replace(name=spec.value_key)
        return self.batches.for_column(query, spec)

    def decoding(self, query: Query) -> Any:
        """Return all that a column depends on, beside the query and the records."""
        return self._specs.get(query.name)

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        query, spec = self.with_spec(query)

        def describe(row: int) -> str:
            return self.table.describe(row if positions is None else int(positions[row]))

        if positions is not None and not query.cached:
            return from_rows(self.rows(query, positions, context), query, spec, None, describe)
        return from_stored(self.cached(query), query, spec, positions, describe)

    def rows(self, query: Query, positions: Positions, context: Context) -> Rows:
        """Read a feature of some records, or make blanks for it from its cached lengths."""
        opened, key = {} if context.opened is None else context.opened, (self.table, *query[:4])
        if query.blank and key not in opened:
            opened[key] = find_column(self.table, query._replace(measure="lengths"))
        lengths = opened[key] if query.blank else None
        return (lengths and lengths.blanks(positions)) or self.table.column(query, positions, context.reads)

    def cached(self, query: Query) -> StoredColumn:
        along = (each for other in query.along for each in self.stored_as(other))
        return open_column(self.table, query, along, self.scanner)

    def stored_as(self, query: Query) -> list[Query]:
        """List the cached columns that answer a query."""
        spec = self._specs.get(query.name)
        if isinstance(spec, ArrayFeature) and query.counts_stored:
            query = query._replace(dtype=stored_dtype(spec))
        return [query._replace(name=getattr(spec, "value_key", None) or query.name)]

    def scanner(self, queries: list[Query]) -> Scan | None:
        """Return a way to build these columns without reading whole records, if there is one."""
        return None

    def has(self, query: Query) -> bool:
        """Return whether any record has what the query asks for. That takes a scan, which is cached."""
        query = Records.stored_as(self, query)[0]
        if (key := query[:4]) not in self._known:
            self._known[key] = len(self.cached(query).absent) < self.length
        return self._known[key]

    def _require_keys(self) -> None:
        if self._keyed:
            return
        if self.table.config.key is None:
            other = self.table.index.key
            indexed = "" if other is None else f" Its index was built for key={other!r}."
            raise SchemaError(f"This dataset was opened without a key (key=None).{indexed} {self.key_advice}")
        raise self.table.missing_key_error(0, self.key_advice)

    def key(self, position: int) -> str:
        self._require_keys()
        if (key := self.table.key(position)) is None:
            raise self.table.missing_key_error(position, "Read it by position.")
        return key

    def keys(self, positions: Positions, strict: bool = True) -> list[Any]:
        self._require_keys()
        keys = self.table.keys(positions)
        if strict and None in keys:
            self.key(int(positions[keys.index(None)]))
        return keys

    @property
    def repeats_keys(self) -> bool:
        return self.table.counts["keyed"] > self.table.counts["distinct"]

    def find(self, search: Search) -> Found:
        self._require_keys()
        if not self.repeats_reported:
            self.repeats_reported = True
            self.table.report_repeats("warn")
        return Found(self.table.find_all(search.keys), self.repeats_keys)


class Payloads(Records):
    """A TFRecord table's records, unparsed. Views above treat them as they do a function's samples."""

    table: RecordTable

    def __init__(self, table: Table, key: str | None, copy: bool, on_duplicate: str) -> None:
        super().__init__(table, key, None, copy, on_duplicate)
        self.description, self._copy = self.description.changed(is_mapped=True, is_uneven=False), copy

    def sample(self, position: int, context: Context) -> Any:
        return self.raw(position) if self._copy else memoryview(self.raw(position))

    def read(self, positions: Positions, context: Context) -> Any:
        payloads = self.table.batch(positions, context.reads)[0].payloads(self._copy)
        return payloads.tolist() if context.as_samples else payloads


class _Alike(Together):
    """Gathers records from all the tables, and parses them once. Its errors are dropped, and name nothing."""

    def __init__(self, views: Sequence[Records], batches: RecordBatches) -> None:
        self.first, self.tables = views[0], [view.table for view in views]
        self.parser, self.copy = batches.parser, batches.copy

    def read(self, sources: Positions, positions: Positions, context: Context) -> Any:
        if not isinstance(parser := self.parser, Parser):
            return None  # Without a spec, each table has features and types of its own.
        if (batch := _core.gather_several(self.tables, sources, positions, context.reads)) is None:
            return None
        with contextlib.suppress(SchemaError, MemoryError):
            if parser.prepared and not context.as_samples:
                return parser.prepared.columns(batch, self.copy)
            parsed = parser.parse(batch, str, "bytes" if self.copy else "views")
            return (
                split_rows(parsed, batch.count, Nested.samples) if context.as_samples else to_columns(parsed)
            )
        return None

    def column(self, query: Query, sources: Positions, positions: Positions, context: Context) -> Any:
        batch = None if query.blank else _core.gather_several(self.tables, sources, positions, context.reads)
        with contextlib.suppress(SchemaError, MemoryError):
            query, spec = self.first.with_spec(query)
            return batch and from_rows(column_of(query, batch, str), query, spec, None, str)
        return None


class _Tars(Together):
    """Gathers members from each table, and makes columns of them once."""

    def __init__(self, each: Sequence[TarBatches]) -> None:
        self.each, self.names = each, [name.partition(";")[0] for name in each[0].wanted or ()]

    def read(self, sources: Positions, positions: Positions, context: Context) -> Any:
        if context.in_part:
            return None
        order, counts = sources.argsort(kind="stable"), np.bincount(sources).tolist()
        positions, reads, names = positions[order], context.reads, self.names.copy()
        keys: list[str] = []
        cells = []
        for one, count in zip(self.each, counts, strict=False):
            if count:
                own = positions[(start := len(keys)) : start + count]
                some, found, rows, numbers, values = one.table.reader.gather(
                    own, one.choices, one.copy, reads
                )
                if rows is not None and one.wanted is not None:
                    return None
                if found and found != names:
                    names += [name for name in found if name not in names]
                    numbers = np.array(list(map(names.index, found)))[numbers]
                keys += some
                cells.append((values, numbers, rows, start))
        members, columns, owners, starts = zip(*cells, strict=True)
        table = np.empty((len(names), len(keys)), object)
        if owners[0] is None:
            table[:, order] = np.concatenate(members).reshape(len(keys), -1).T
        else:
            places = np.concatenate(owners) + np.repeat(starts, list(map(len, owners)))
            table[np.concatenate(columns), order[places]] = np.concatenate(members)
        batch = {KEY_COLUMN: object_array(keys)[order.argsort()], **dict(zip(names, table, strict=True))}
        return present_members(batch) if context.as_samples else batch


class _Reordered(Runs):
    """An index's files in another order. A repeated key's last record in this order wins."""

    def find(self, search: Search) -> Found:
        is_repeated = search.within(self.parent).is_repeated
        return self.key_index.find(self, search.keys) if is_repeated else super().find(search)


def in_order_of(view: Records, paths: list[Location]) -> View:
    """Return the records with their files in the order given, where the index has them sorted."""
    table = view.table
    if tuple(paths) == table.config.paths:
        return view
    numbers = {path: number for number, path in enumerate(table.config.paths)}
    order = [numbers[path] for path in paths]
    starts = table.starts()
    return _Reordered(view, starts[order], np.diff(starts)[order])
