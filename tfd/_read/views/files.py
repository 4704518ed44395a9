"""The leaves: a dataset's own files."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.parser import Parser
from tfd._features.schemaless import Features, feature_names
from tfd._features.specs import RaggedFeature, SparseFeature, VarLenFeature, normalize_specs
from tfd._read.columns.reading import Query, read_rows
from tfd._read.columns.shaping import from_rows, from_stored
from tfd._read.columns.stored import open_column
from tfd._read.notices import missing_key_error, report_repeats, report_tar_notes
from tfd._read.table import Table
from tfd._read.tables import RecordTable, TarTable
from tfd._read.views.batches import RecordBatches, batches_for
from tfd._read.views.node import STEP_BITS, EpochSeed, Node, digest, in_chunks
from tfd._read.views.selection import Runs
from tfd._storage.store import Location
from tfd.errors import InputError, SchemaError

if TYPE_CHECKING:
    from tfd._read.requests import Extents
    from tfd._read.views.node import Positions

_NAME_A_KEY = "Name the key feature with key=."


class FileNode(Node):
    """The rows of a table, in its order. `key` is the Dataset's argument."""

    def __init__(
        self,
        table: RecordTable | TarTable,
        key: str | None,
        features: Features,
        copy: bool,
        on_duplicate: str = "warn",
    ) -> None:
        self.table = table
        self.batches = batches_for(table, features, copy)
        self.length = len(table)
        self._specs = normalize_specs(features) if isinstance(features, Mapping) else {}
        self._names = None if features is None else feature_names(list(self._specs) or features)  # type: ignore[arg-type]
        self._stored: dict[str, bool] = {}
        self._keyed = key is not None
        self.last_wins, self.reads_all = on_duplicate == "last", features is None
        self.repeats_reported = on_duplicate != "warn"
        if on_duplicate == "error":
            report_repeats(table, on_duplicate)
        if key is not None and self.length and table.key(0) is None:
            if key == "auto":
                self._keyed = False
            elif not table.counts["keyed"]:
                raise self._keyless(0, _NAME_A_KEY)

    def sample(self, position: int, epoch_seed: EpochSeed) -> Any:
        return self.batches.sample(position)

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        return self.batches.samples(positions)

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        return self.batches.columns(positions)

    def raw(self, position: int) -> bytes:
        return self.table.reader.raw_at(position)  # type: ignore[union-attr]

    def column(self, query: Query, positions: Positions | None) -> Any:
        spec = None if query.item or query.dtype else self._specs.get(query.name)
        if isinstance(spec, SparseFeature):
            if query.measure != "lengths":
                raise SchemaError(f"{query.name!r} is a SparseFeature, not a column. Read it with get_batch.")
            query, spec = query._replace(name=spec.value_key), VarLenFeature(spec.dtype)
        if isinstance(spec, RaggedFeature) and spec.value_key:
            query = query._replace(name=spec.value_key)
        if spec is not None and isinstance(self.table, TarTable) and query.measure == "lengths":
            default = self.batches.defaults().get(query.name.partition(";")[0])
            spec, query = None, query if default is None else query._replace(default=len(default[0]))

        def describe(row: int) -> str:
            return self.table.describe(row if positions is None else int(positions[row]))

        if positions is not None and not query.cached:
            return from_rows(read_rows(self.table, query, positions), query, spec, None, describe)
        return from_stored(open_column(self.table, query), query, spec, positions, describe)

    def stores(self, name: str) -> bool:
        if self._names is not None:
            return name in self._names
        if name not in self._stored:
            self._stored[name] = len(open_column(self.table, Query(name, "lengths")).absent) < self.length
        return self._stored[name]

    def has(self, query: Query) -> bool:
        spec = self._specs.get(query.name)
        query = query._replace(name=getattr(spec, "value_key", None) or query.name)
        return len(open_column(self.table, query).absent) < self.length

    def fields(self, position: int) -> list[str]:
        """Return the names that a record has."""
        if isinstance(self.table, TarTable):
            return list(self.table.reader.places(position))
        with contextlib.suppress(_core.MalformedMessage):
            return list(_core.example_features(self.raw(position)))
        return []

    def shared_parser(self) -> Parser | None:
        batches = self.batches
        if isinstance(batches, RecordBatches) and isinstance(batches.parser, Parser):
            return batches.parser if batches.copy and self.table.is_direct else None
        return None

    def _keyless(self, position: int, advice: str) -> SchemaError:
        assert isinstance(self.table, RecordTable)  # A tar sample always has a key.
        return missing_key_error(self.table, position, advice)

    def _require_keys(self) -> None:
        if self._keyed:
            return
        if self.table.request.key is None:
            other = self.table.index.key
            indexed = "" if other is None else f" Its index was built for key={other!r}."
            raise SchemaError(f"This dataset was opened without a key (key=None).{indexed} {_NAME_A_KEY}")
        raise self._keyless(0, _NAME_A_KEY)

    def key(self, position: int) -> str:
        self._require_keys()
        if (key := self.table.key(position)) is None:
            raise self._keyless(position, "Read it by position.")
        return key

    def keys(self, positions: Positions) -> list[str]:
        self._require_keys()
        keys = self.table.keys(positions)
        return [self.key(int(positions[i])) if key is None else key for i, key in enumerate(keys)]

    def origins(self, position: int) -> list[tuple[str, str]]:
        return [self.table.origin(position)]

    def extents(
        self, positions: Positions, steps: Positions, epoch_seed: EpochSeed
    ) -> Iterator[tuple[Table, Extents]]:
        # Sorted rows are read from the index in order, and give sorted extents. This sort is the fastest.
        packed = positions << STEP_BITS | steps
        packed.sort()
        steps = packed & (1 << STEP_BITS) - 1
        packed >>= STEP_BITS
        yield self.table, self.table.reader.extents(packed, steps, self.batches.choices)

    def identity(self) -> str:
        return digest(self.table.content, self.length)

    def paddings(self) -> dict[str, Any]:
        return self.batches.paddings()

    def holds_list(self, name: str) -> bool:
        return self.batches.holds_list(name)

    def find(self, keys: list[Any]) -> Positions:
        self._require_keys()
        if not self.repeats_reported:
            self.repeats_reported = True
            report_repeats(self.table, "warn")
        return self.table.find_all(keys)

    def tables(self) -> list[Table]:
        return [self.table]


class TarNode(FileNode):
    table: TarTable

    def __init__(self, table: TarTable, features: Features, copy: bool, on_duplicate: str) -> None:
        super().__init__(table, "auto", features, copy, on_duplicate)
        report_tar_notes(table, on_duplicate)

    def raw(self, position: int) -> bytes:
        raise InputError("raw() reads TFRecord files. A tar sample is several files: read it with ds[i].")


class _Reordered(Runs):
    """An index's files in another order. A repeated key's last record in this order wins."""

    parent: FileNode
    _winners: Positions | None = None

    def locate(self, find_in: Callable[[Node], Positions]) -> Positions:
        found = find_in(self.parent)
        positions = np.where(found < 0, -1, self.inverse(found))
        if not self.parent.repeats_keys():
            return positions
        if self._winners is None:
            self._winners = self._find_winners()
        rows, winners = self._winners
        at = np.searchsorted(rows, found, "right") - 1
        return np.where(rows[at] == found, np.maximum(positions, winners[at]), positions)

    def _find_winners(self) -> Positions:
        """For each record that the index hides, in columns and sorted: the row it gives, and our position."""
        table, pairs = self.parent.table, []
        for rows in in_chunks(self.parent.length):
            keys = table.keys(rows)
            rows = rows[[key is not None for key in keys]]
            found = table.find_all([key for key in keys if key is not None])
            pairs.append(np.stack([found, self.inverse(rows)])[:, found != rows])
        shadowed = np.concatenate(pairs, axis=1)
        return shadowed[:, np.lexsort(shadowed[::-1])]


def in_order_of(node: FileNode, paths: list[Location]) -> Node:
    """Return the node's records with its files in the order given, where the index has them sorted."""
    table = node.table
    if tuple(paths) == table.request.paths:
        return node
    numbers = {path: number for number, path in enumerate(table.request.paths)}
    order = [numbers[path] for path in paths]
    starts = table.starts()
    return _Reordered(node, starts[order], np.diff(starts)[order])
