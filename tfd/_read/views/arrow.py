"""Any view as a stream of Arrow batches, all of one schema."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.columns import absent_rows
from tfd._features.nested import Nested, uniform_levels, with_nulls, wrap_in_lists
from tfd._features.ragged import Ragged, offsets_of
from tfd._features.schemaless import Schemaless
from tfd._features.sparse import Sparse
from tfd._read.views.selection import Selection
from tfd._read.views.view import Context, View, evenly, in_chunks, walk
from tfd._util.imports import require_extra
from tfd._util.threads import ordered_map
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.views.view import Positions

_BATCH_BYTES, _BATCH_SAMPLES = 16 << 20, 1 << 14
_COMPUTED_SAMPLES = 64  # In a batch, where the stored size says nothing of a sample's.
_PROBES = 1024
_READ_AHEAD = 4  # Batches.


class ArrowStream:
    """Arrow wants the schema first. Stored samples are all read for it; of computed ones, some are tried."""

    def __init__(self, view: View, context: Context) -> None:
        self.view, known = view, view.description
        most = _COMPUTED_SAMPLES if known.is_computed else _BATCH_SAMPLES
        self.size = known.batch_size(_BATCH_BYTES, most)
        self.context = context._replace(as_samples=known.is_mapped)
        while not view.length and isinstance(view, Selection):
            view = view.parent  # An empty selection has the columns of what it selects from.
        chunks = in_chunks(view.length, self.size)
        if known.is_computed or not self.view.length:
            probes = evenly(view.length, _PROBES)
            chunks = (probes[rows] for rows in in_chunks(len(probes), self.size))
        self.stored, lists = (
            self.pa.schema([]),
            {n for n, f in known.schema.items() if f.is_list or f.collated},
        )
        for positions, columns in self._read(view, chunks if view.length else [np.empty(0, np.int64)]):
            self.stored = self._widened(columns, positions)
            lists.update(name for name, column in columns.items() if not self._has_single_values(column))
        # Without a spec every feature is a list. One that always has a single value becomes that value.
        parsers = (getattr(getattr(each, "batches", None), "parser", None) for each in walk(view))
        self.singles = (
            set(self.stored.names) - lists if any(type(p) is Schemaless for p in parsers) else set()
        )
        self.schema = self.pa.schema(
            (f.name, f.type.value_type if f.name in self.singles else f.type) for f in self.stored
        )

    @property
    def pa(self) -> Any:
        return require_extra("pyarrow", "pyarrow", "Arrow output")

    def reader(self) -> Any:
        return self.pa.RecordBatchReader.from_batches(self.schema, self._batches())

    def _batches(self) -> Iterator[Any]:
        pa = self.pa
        for positions, columns in self._read(self.view, in_chunks(self.view.length, self.size)):
            wider, arrays = self._widened(columns, positions), []
            for name, kind in zip(wider.names, wider.types, strict=True):
                column = columns.get(name, pa.nulls(len(positions)))
                is_known = name in self.stored.names and kind == self.stored.field(name).type
                if not is_known or (name in self.singles and not self._has_single_values(column)):
                    raise SchemaError(
                        f"Near sample {positions[0]:,}, {name!r} is {column.type}, unlike in the samples "
                        "that gave the Arrow schema. Give every sample that field with one type, or save "
                        "the view with write() and open the result."
                    )
                with self._naming(name, positions):
                    column = column.cast(kind)
                if name in self.singles:
                    valid = column.is_valid().to_numpy(zero_copy_only=False)
                    column = column.flatten().take(pa.array(valid.cumsum() - 1, mask=~valid))
                arrays.append(column)
            rows = pa.array([{}] * len(positions), pa.struct([])) if not arrays else None
            yield pa.record_batch(arrays, self.schema) if arrays else pa.RecordBatch.from_struct_array(rows)

    def _has_single_values(self, column: Any) -> bool:
        if not self.pa.types.is_list(column.type):
            return bool(column.null_count == len(column))
        return bool((column.value_lengths().drop_null().to_numpy() == 1).all())

    @contextlib.contextmanager
    def _naming(self, name: str, positions: Positions) -> Iterator[None]:
        try:
            yield
        except (self.pa.ArrowException, TypeError, OverflowError) as error:
            raise SchemaError(
                f"Near sample {positions[:1].sum():,}, {name!r} does not fit one Arrow type: {error}. "
                "Give it one type with map, or leave it out with features=[...]."
            ) from None

    def _widened(self, columns: dict[str, Any], positions: Positions) -> Any:
        """Return the schema that holds these columns too."""
        pa, kinds = self.pa, dict(zip(self.stored.names, self.stored.types, strict=True))
        for name, column in columns.items():
            if kinds.setdefault(name, column.type) != column.type:
                with self._naming(name, positions):
                    both = [pa.schema([(name, kind)]) for kind in (kinds[name], column.type)]
                    kinds[name] = pa.unify_schemas(both, promote_options="permissive").types[0]
        return pa.schema(kinds)

    def _read(self, view: View, chunks: Iterable[Positions]) -> Iterator[tuple[Positions, dict[str, Any]]]:
        """Read ahead of the consumer, unless a user's function would have to run on threads."""
        threads = 0 if view.description.is_mapped else _READ_AHEAD
        return ordered_map(lambda chunk: (chunk, self._columns(view, chunk)), chunks, threads, _READ_AHEAD)

    def _columns(self, view: View, positions: Positions) -> dict[str, Any]:
        batch = view.read(positions, self.context)
        if self.context.as_samples:
            batch = _transposed([_fields(sample) for sample in batch])
        arrays = {}
        for name, column in _fields(batch).items():
            with self._naming(name, positions):
                arrays[str(name)] = _array(self.pa, column)
        return arrays


def _fields(sample: Any) -> Mapping[Any, Any]:
    if isinstance(sample, tuple):
        return dict(zip(getattr(sample, "_fields", range(len(sample))), sample, strict=True))
    return sample if isinstance(sample, Mapping) else {"value": sample}


def _transposed(samples: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: [sample.get(name) for sample in samples] for name in names}


def _array(pa: Any, column: Any) -> Any:
    """Convert a column, or a list of values. Dicts and tuples become structs."""
    if isinstance(column, (Mapping, tuple)):
        parts = _fields(column)
        return pa.StructArray.from_arrays([_array(pa, part) for part in parts.values()], map(str, parts))
    if isinstance(column, Ragged):
        lists = wrap_in_lists(pa, _array(pa, column.values), [column.offsets])
        return with_nulls(pa, lists, np.flatnonzero(absent_rows(column)))
    if not isinstance(column, np.ndarray):
        return _objects(pa, list(column))
    flat = np.ascontiguousarray(column, column.dtype.newbyteorder("=")).reshape(-1)
    values = _objects(pa, flat.tolist()) if flat.dtype.kind in "OSU" else Nested(flat, []).arrow(pa)
    return wrap_in_lists(pa, values, uniform_levels(len(column), column.shape[1:]))


def _objects(pa: Any, items: list[Any]) -> Any:
    kinds = set(map(type, items)) - {type(None)}
    if kinds and all(issubclass(kind, (bytes, str, memoryview)) for kind in kinds):
        if kinds != {bytes}:
            items = [
                each.encode(errors="surrogateescape") if isinstance(each, str) else each for each in items
            ]
        array = pa.array(items, pa.binary())
        with contextlib.suppress(pa.ArrowInvalid):  # What is not UTF-8 stays binary.
            return array.cast(pa.string())
        return array
    if Sparse in kinds:
        items = [{"indices": v.indices, "values": v.values} if type(v) is Sparse else v for v in items]
    items = [np.asarray(v)[()] if hasattr(v, "__array__") else v for v in items]  # Tensors too.
    present = [item for item in items if item is not None]
    absent = np.flatnonzero([item is None for item in items])
    if present and all(isinstance(item, (Mapping, tuple)) for item in present):
        parts = _transposed([{} if item is None else _fields(item) for item in items])
        arrays, mask = [_objects(pa, part) for part in parts.values()], pa.array([v is None for v in items])
        return (
            pa.StructArray.from_arrays(arrays, map(str, parts), mask=mask) if parts else pa.nulls(len(items))
        )
    if present and all(isinstance(item, (list, np.ndarray, Ragged)) for item in present):
        alike = len({(v.dtype, v.shape[1:]) if isinstance(v, np.ndarray) else None for v in present}) == 1
        is_array = alike and isinstance(present[0], np.ndarray)
        values = np.concatenate(present) if is_array else [value for item in present for value in item]
        offsets = offsets_of([0 if item is None else len(item) for item in items])
        return with_nulls(pa, wrap_in_lists(pa, _array(pa, values), [offsets]), absent)
    if any(isinstance(item, (bytes, str, list, np.ndarray, Mapping, tuple)) for item in present):
        raise TypeError(f"it has {' and '.join(sorted(kind.__name__ for kind in kinds))}")
    if len(kinds) > 1:  # Python's numbers are converted exactly, or refused.
        items = [item.item() if isinstance(item, np.number) else item for item in items]
    return pa.array(items)
