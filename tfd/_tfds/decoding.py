"""Decodes a batch of records to columns nested like the schema, and converts those to samples or Arrow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._features.columns import split_rows, to_arrow
from tfd._features.nested import Nested, Uniform, to_columns, with_nulls, wrap_in_lists
from tfd._features.parser import Locate, Parser
from tfd._features.ragged import Ragged, object_array, offsets_of, unchecked_ragged
from tfd._features.schemaless import Schemaless
from tfd._features.specs import FixedLenFeature, VarLenFeature
from tfd._tfds.choosing import is_under
from tfd._tfds.leaf_decoding import (
    SchemaMismatch,
    Stored,
    absent_records,
    decode_leaf,
    stored_dtype,
    stored_keys,
)
from tfd._tfds.schema import Leaf, Path, Schema, empty_groups, leaves, numpy_dtype, shape_of
from tfd.errors import SchemaError


def nest(items: Iterable[tuple[Path, Any]]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, value in items:
        branch = tree
        for name in path[:-1]:
            branch = branch.setdefault(name, {})
        branch[path[-1]] = value
    return tree


class _Nullable(NamedTuple):
    """A column on its way to Arrow, and the rows that are to be null there."""

    column: Any
    absent: Any


class _Plain(NamedTuple):
    """How to give a feature whose stored values need only a shape and a cast. -1 is any length."""

    shape: tuple[int, ...]
    cast: str | None


def _plain_form(leaf: Leaf) -> _Plain | None:
    feature, shape = leaf.feature, tuple(-1 if size is None else size for size in shape_of(leaf))
    if feature.encoding != "none" or feature.optional or feature.dtype == "float16" or len(leaf.outer) > 1:
        return None
    if 0 in shape or -1 in shape[1:] or (len(shape) > 1 and feature.dtype == "string"):
        return None
    is_stored = feature.dtype == stored_dtype(feature)
    return _Plain(shape, None if is_stored else numpy_dtype(feature.dtype).name)


def _decode_one(leaf: Leaf, values: list[Any]) -> Any:
    stored = [Stored(object_array(v) if type(v) is list else v, np.array([0, len(v)])) for v in values]
    return decode_leaf(leaf.feature, [sequence.length for sequence in leaf.outer], stored)


class BatchDecoder:
    """Decodes batches by a schema; with None, it gives the stored features. Threads can share one."""

    def __init__(self, schema: Schema | None) -> None:
        self.schema = schema
        self.leaves = [] if schema is None else list(leaves(schema))
        self._empty = [] if schema is None else list(empty_groups(schema))
        self._keys = [[] if leaf.feature.encoding == "stored" else stored_keys(leaf) for leaf in self.leaves]
        self._parser = Parser({key: VarLenFeature(dtype) for keys in self._keys for key, dtype in keys})
        # Values that are decoded further need no copy of their own.
        self._views = all(leaf.feature.dtype != "string" for leaf in self.leaves)
        self._plain = list(map(_plain_form, self.leaves))
        fixed = {
            leaf.key: FixedLenFeature(plain.shape, keys[0][1])
            for leaf, keys, plain in zip(self.leaves, self._keys, self._plain, strict=True)
            if plain and -1 not in plain.shape
        }
        self._single = Parser(self._parser.specs | fixed) if self._keys and all(self._keys) else None

    def sample(self, reader: Any, position: int) -> dict[str, Any] | None:
        """Decode one record of a table. None if it is unusual, for `columns` to decode or reject."""
        if not (stored := self._single and reader.sample_at(position, self._single.prepared, True)):
            return None
        items = []
        try:
            for leaf, keys, plain in zip(self.leaves, self._keys, self._plain, strict=True):
                if plain is None:
                    value = as_samples(_decode_one(leaf, [stored[key] for key, _ in keys]), 1)[0]
                else:
                    value = stored[keys[0][0]]
                    value = value.astype(plain.cast) if plain.cast else value
                    value = value.reshape(plain.shape) if len(plain.shape) > 1 else value
                items.append((leaf.path or ("",), value))
        except (SchemaMismatch, ValueError):
            return None
        return nest(items + [(path, {}) for path in self._empty] if self._empty else items)

    def columns(self, batch: _core.Batch, locate: Locate, nulls: bool = False) -> dict[str, Any]:
        """Decode a batch. With `nulls`, it is for `arrow`, where an optional feature's None is null."""
        if self.schema is None:
            return to_columns(Schemaless(None).parse(batch, locate))
        parsed = self._parser.parse(batch, locate, "views" if self._views else "bytes")
        unknown = {} if all(self._keys) else to_columns(Schemaless(None).parse(batch, locate))
        columns = []
        for leaf, keys in zip(self.leaves, self._keys, strict=True):
            try:
                column = (
                    self._column(leaf, keys, parsed, nulls)
                    if keys
                    else _as_stored(leaf, unknown, batch.count)
                )
            except SchemaMismatch as mismatch:
                record, why = mismatch.args
                raise mismatch_error(locate(record), leaf, why) from None
            columns.append((leaf.path or ("",), column))
        return nest(columns + [(path, {}) for path in self._empty])

    @staticmethod
    def _column(leaf: Leaf, keys: list[tuple[str, str]], parsed: dict[str, Nested], nulls: bool) -> Any:
        stored = [Stored(parsed[key].values, np.asarray(parsed[key].levels[0])) for key, _ in keys]
        column = decode_leaf(leaf.feature, [sequence.length for sequence in leaf.outer], stored)
        if nulls and leaf.feature.optional and not leaf.outer:
            return _Nullable(column, absent_records(leaf.feature, stored[0]))
        return column

    def arrow(self, pa: Any, columns: dict[str, Any]) -> Any:
        """Convert columns to a RecordBatch. Its types depend only on the dataset's schema, if known."""
        known = {leaf.path: leaf for leaf in self.leaves}

        def fields(group: dict[str, Any], path: Path) -> tuple[list[Any], list[str]]:
            arrays = {}
            for name, column in group.items():
                if not isinstance(column, dict):
                    arrays[name] = _arrow_array(pa, column, known.get((*path, name)))
                elif (inner := fields(column, (*path, name)))[0]:  # Parquet cannot hold an empty struct.
                    arrays[name] = pa.StructArray.from_arrays(*inner)
            return list(arrays.values()), list(arrays)

        return pa.RecordBatch.from_arrays(*fields(columns, ()))


def mismatch_error(where: str, leaf: Leaf, why: str) -> SchemaError:
    return SchemaError(
        f"{where}: feature {leaf.key!r}: {why}. Check that features.json belongs to this data."
    )


def _as_stored(leaf: Leaf, stored: dict[str, Any], count: int) -> Any:
    """Collect the columns of a feature of unknown class, stored under its own key or keys below it."""
    found = {
        key[len(leaf.key) :].lstrip("/"): column for key, column in stored.items() if is_under(key, leaf.key)
    }
    if not found:
        return unchecked_ragged(np.empty(0, object), np.zeros(count + 1, np.int64))
    return found[""] if list(found) == [""] else dict(sorted(found.items()))


def _arrow_array(pa: Any, column: Any, leaf: Leaf | None) -> Any:
    if isinstance(column, _Nullable):
        return with_nulls(pa, _arrow_array(pa, column.column, leaf), column.absent)
    if leaf is None or leaf.feature.encoding == "stored" or None not in leaf.feature.shape[1:]:
        return to_arrow(pa, column, lambda values: pa.array(values, pa.binary()))
    return to_arrow(pa, column, lambda values: _arrow_of_arrays(pa, values.tolist(), leaf))


def _arrow_of_arrays(pa: Any, arrays: list[Any], leaf: Leaf) -> Any:
    """Convert arrays of different shapes to nested lists, of fixed size where the schema gives one."""
    shape, dtype = leaf.feature.shape, numpy_dtype(leaf.feature.dtype)
    sizes = np.array([array.shape for array in arrays], np.int64).reshape(-1, len(shape))
    levels: list[Any] = []
    rows = np.ones(len(arrays), np.int64)
    for axis, size in enumerate(shape):
        level = (
            offsets_of(np.repeat(sizes[:, axis], rows)) if size is None else Uniform(int(rows.sum()), size)
        )
        levels.insert(0, level)
        rows *= sizes[:, axis]
    values = np.concatenate([np.empty(0, dtype), *(array.reshape(-1) for array in arrays)])
    return wrap_in_lists(pa, pa.array(values, pa.binary() if dtype.kind == "O" else None), levels)


def as_samples(batch: Any, count: int, lists: bool = True) -> list[Any]:
    """Split a decoded batch into samples. With `lists`, arrays of bytes become lists."""
    return split_rows(
        batch, count, lambda c: (_as_sample(row, lists) for row in c) if c.dtype == object else c
    )


def _as_sample(row: Any, lists: bool) -> Any:
    """Convert one row of an object column, stacking its arrays if they all have one shape."""
    if isinstance(row, Ragged):
        return [_as_sample(inner, lists) for inner in row] if lists else row
    if not isinstance(row, np.ndarray) or row.dtype != object:
        return row
    items = row.reshape(-1).tolist()
    if items and all(isinstance(item, np.ndarray) and item.shape == items[0].shape for item in items):
        return _as_sample(np.stack(items).reshape(row.shape + items[0].shape), lists)
    return row.tolist() if lists else row
