"""A table's records decoded by a TFDS schema, as samples and as columns."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features import exact
from tfd._features.collate import Field
from tfd._features.ragged import Ragged, bytes_of, object_array
from tfd._read.columns.building import Scan
from tfd._read.columns.reading import Query
from tfd._read.columns.stored import StoredColumn
from tfd._read.tables import RecordTable
from tfd._read.views.files import Records
from tfd._read.views.view import PLAIN, Context, View
from tfd._tfds.choosing import as_image_file, is_under
from tfd._tfds.decoding import BatchDecoder, as_samples, mismatch_error
from tfd._tfds.leaf_decoding import (
    SchemaMismatch,
    Stored,
    absent_records,
    decode_leaf,
    item_size,
    stored_keys,
)
from tfd._tfds.schema import Leaf, Schema, leaves, rewritten, shape_of, steps_name
from tfd._tfds.step_index import StepIndex, step_leaves
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.views.view import Positions


def first_sizes(column: Any) -> Positions:
    """Return the size of each row's first axis, for a column whose rows differ in it."""
    return column.lengths if isinstance(column, Ragged) else np.array(list(map(len, column)), np.int64)


def _counted(leaf: Leaf) -> tuple[str, int]:
    """Return the stored key whose count of values tells a feature's length, and how many make one, or 0."""
    if leaf.outer:
        is_nested = len(leaf.outer) > 1
        return stored_keys(leaf)[is_nested][0], 1 if is_nested else item_size(leaf.feature) or 0
    return leaf.key, math.prod(n or 0 for n in shape_of(leaf)[1:]) * (leaf.feature.encoding == "none")


class Examples(Records):
    """`known` has every feature, as it would be decoded. `stored` is the directory's own schema.

    The dataset reads only the table's `files`. Its order must not depend on the others.
    """

    key_advice = "Choose TFDS examples by a feature instead, as in ds.select(ds.column(name) != value)."
    table: RecordTable
    _held: dict[tuple[Any, ...], StoredColumn] | None = None

    def __init__(
        self,
        table: RecordTable,
        files: list[int],
        decoder: BatchDecoder,
        known: Schema | None,
        stored: Schema | None,
    ) -> None:
        super().__init__(table, "auto", None, True)
        self.files, self.decoder, self._schema = files, decoder, stored
        self.leaves = {leaf.key: leaf for leaf in leaves(known or {})}
        self.stored_bytes = int(table.index.shards["inflated"][files].sum())
        self.description = self.description._replace(
            schema={leaf.key: Field(is_list=bool(leaf.outer)) for leaf in decoder.leaves},
            sample_bytes=max(1, self.stored_bytes // max(1, int(np.diff(table.starts())[files].sum()))),
            is_uneven=stored is None,
        )
        self._decoders = {frozenset[str](): decoder}

    def _decoder_for(self, encoded: frozenset[str]) -> BatchDecoder:
        """Return a decoder that gives these fields as files."""
        if encoded not in self._decoders:
            schema = self.decoder.schema
            self._decoders[encoded] = BatchDecoder(
                schema
                and rewritten(schema, lambda path, f: as_image_file(f) if "/".join(path) in encoded else f)
            )
        return self._decoders[encoded]

    def read(self, positions: Positions, context: Context) -> Any:
        batch = self._decoder_for(context.encoded).columns(*self.table.batch(positions, context.reads))
        return as_samples(batch, len(positions)) if context.as_samples else batch

    def sample(self, position: int, context: Context) -> Any:
        sample = self._decoder_for(context.encoded).sample(self.table.reader, position)
        return sample or View.sample(self, position, context)

    def step_index(self) -> StepIndex:
        name = steps_name(self._schema)
        assert self._schema is not None and name is not None
        return StepIndex(self.table, self._schema, name)

    def holding(self) -> Examples:
        """Return a copy that keeps its columns mapped, for reading in parts: opening one checks all of it."""
        other = copy.copy(self)
        other._held = {}
        return other

    def cached(self, query: Query) -> StoredColumn:
        held = {} if self._held is None else self._held
        return held.get(query[:4]) or held.setdefault(query[:4], super().cached(query))

    def scanner(self, queries: list[Query]) -> Scan | None:
        stepped = step_leaves(self._schema or {}, steps_name(self._schema))
        keys = {key for leaf in stepped for key, _ in stored_keys(leaf)}
        return self.step_index().scan if all(q.name in keys and not q.header for q in queries) else None

    def stored_as(self, query: Query) -> list[Query]:
        if query.measure == "lengths" and query.name == steps_name(self._schema):
            return []
        leaf = self.leaves.get(query.name)
        if leaf is None or query.item or query.dtype or leaf.feature.encoding == "stored":
            return [query]
        key, size = _counted(leaf)
        if query.measure == "lengths" and shape_of(leaf)[:1] != (None,):
            return []
        if query.measure == "lengths" and size:
            return [Query(key, "lengths")]
        return [Query(key) for key, _ in stored_keys(leaf)]

    def decoding(self, query: Query) -> Any:
        return self.leaves.get(query.name)

    def has(self, query: Query) -> bool:
        return super().has(query) if self._schema is None or query.item or query.header else True

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        if self._schema is None or query.item or query.dtype:
            return super().column(query, positions, context)
        rows = np.arange(self.length) if positions is None else positions
        if query.measure == "lengths" and query.name == steps_name(self._schema):
            return np.diff(self.step_index().starts)[rows]
        unknown = [key for key, leaf in self.leaves.items() if leaf.feature.encoding == "stored"]
        if any(is_under(query.name, key) for key in unknown):
            return super().column(query, positions, context)
        if (leaf := self.leaves.get(query.name)) is None:
            raise SchemaError(
                f"The dataset has no single feature {query.name!r}. Name one of: {', '.join(self.leaves)}."
            )
        if query.measure == "lengths":
            return self._lengths(leaf, rows)
        return self.values(leaf, rows, query, context)

    def _lengths(self, leaf: Leaf, rows: Positions) -> Positions:
        shape = shape_of(leaf)
        if not shape or shape[0] is not None:
            return np.full(len(rows), shape[0] if shape else 1, np.int64)
        key, size = _counted(leaf)
        if size:
            counts = super().column(Query(key, "lengths", default=0), rows)
            if not (counts % size).any():
                return np.asarray(counts // size)
        return first_sizes(self.values(leaf, rows, Query(leaf.key)))

    def values(self, leaf: Leaf, rows: Positions, query: Query, context: Context = PLAIN) -> Any:
        """Decode one feature of some records. A default stands for a value of fixed shape that is None."""
        default, is_plain = query.default, len(leaf.outer) < 2 and leaf.feature.encoding == "none"
        how = Query(
            "", cached=query.cached, blank=query.blank and is_plain, along=(*query.along, Query(leaf.key))
        )
        feature, fills = leaf.feature, default is not None and not leaf.outer and None not in shape_of(leaf)
        feature = replace(feature, optional=True) if fills and feature.encoding != "image" else feature
        try:
            stored = [
                self._read(how._replace(name=key), dtype, rows, context) for key, dtype in stored_keys(leaf)
            ]
            column = decode_leaf(feature, [sequence.length for sequence in leaf.outer], stored)
        except SchemaMismatch as mismatch:
            row, why = mismatch.args
            raise mismatch_error(self.table.describe(int(rows[row])), leaf, why) from None
        if fills and len(absent := absent_records(feature, stored[0])):
            try:
                if column.dtype != object and not exact.holds(column.dtype, np.asarray(default)):
                    raise ValueError
                column = column.copy()
                column[absent] = default
            except (ValueError, TypeError, OverflowError):
                raise SchemaError(f"The default {default!r} does not fit {leaf.key!r}.") from None
        return column

    def _read(self, query: Query, dtype: str, rows: Positions, context: Context) -> Stored:
        found = self.cached(query).rows(rows) if query.cached else self.rows(query, rows, context)
        values, wanted = found.ragged.values, np.dtype(object if dtype == "string" else dtype)
        if isinstance(values, Ragged):
            values = object_array(bytes_of(values))
        if len(values) and values.dtype != wanted:
            raise SchemaMismatch(int((found.ragged.lengths > 0).argmax()), f"it is not stored as {dtype}")
        return Stored(values.astype(wanted, copy=False), found.ragged.offsets)
