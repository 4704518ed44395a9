"""Reads a batch from an index's files, for Dataset and for the readers by key."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.collate import Field, Schema
from tfd._features.columns import split_rows
from tfd._features.nested import Nested, to_columns
from tfd._features.parser import Parser
from tfd._features.ragged import object_array
from tfd._features.schemaless import Features, Schemaless, feature_names, parser_for
from tfd._features.specs import FixedLenFeature, default_values, normalize_specs
from tfd._read.tables import RecordTable, TarTable
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.views.view import Positions

KEY_COLUMN = "__key__"

Reads = _core.BatchReads | None


class RecordBatches:
    choices = None  # A record is read whole.

    def __init__(self, table: RecordTable, features: Features, copy: bool) -> None:
        self.parser = parser_for(features)
        self.table, self.copy, self._reads_all = table, copy, features is None

    def paddings(self) -> dict[str, Any]:
        return self.parser.paddings() if isinstance(self.parser, Parser) else {}

    def schema(self) -> Schema:
        if isinstance(self.parser, Schemaless):
            return dict.fromkeys(self.parser.names or (), Field())
        paddings = self.paddings()
        return {
            name: Field(paddings.get(name), is_list=not isinstance(spec, FixedLenFeature) or bool(spec.shape))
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


class TarBatches:
    """A name such as "jpg;png" takes the first field that is present, under the first name."""

    def __init__(self, table: TarTable, features: Features, copy: bool) -> None:
        self.table, self.copy = table, copy
        self._defaults: dict[str, bytes] = {}
        for name, spec in normalize_specs(features).items() if isinstance(features, Mapping) else ():
            if not isinstance(spec, FixedLenFeature) or spec.shape or spec.dtype != "string":
                raise SchemaError(
                    f"Feature {name!r}: a tar member is one bytes value, not {spec}. Give a list of names, "
                    "and decode them with ds.map."
                )
            if spec.default_value is not None:
                self._defaults[name] = default_values(spec.default_value, "string", 1)[0]
        self.wanted: list[str] | None = None
        self.choices: list[list[bytes]] | None = None
        self._named: dict[str, list[bytes]] | None = None
        if features is not None:
            names = feature_names(list(features) if isinstance(features, Mapping) else features)
            self.wanted = [name for name in names if name != KEY_COLUMN]
            self.choices = [name.encode("utf-8", "surrogateescape").split(b";") for name in self.wanted]
            self._firsts = [name.partition(";")[0] for name in self.wanted]
            self._named = dict(zip(self._firsts, self.choices, strict=True))

    def defaults(self) -> dict[str, Any]:
        return {name.partition(";")[0]: object_array([value]) for name, value in self._defaults.items()}

    def sample(self, position: int) -> dict[str, Any]:
        sample = self.table.reader.sample_at(position, self._named) if self.copy else None
        return sample or self.samples(np.array([position], np.int64))[0]

    def columns(self, target: Positions | list[Any], reads: Reads = None) -> dict[str, Any]:
        """Read an array of positions, or a list of keys."""
        keys, found, rows, numbers, values = self.table.reader.gather(target, self.choices, self.copy, reads)
        names = found if self.wanted is None else self._firsts
        if rows is None:
            columns = [values[number :: len(names)].copy() for number in range(len(names))]
            return {KEY_COLUMN: object_array(keys), **dict(zip(names, columns, strict=True))}
        table = np.empty((len(names), len(keys)), object)
        table[numbers, rows] = values
        if self.wanted is not None:
            absent = np.ones(table.shape, bool)
            absent[numbers, rows] = False
            for row, column in np.argwhere(absent.T).tolist():
                table[column, row] = self._default(target, row, self.wanted[column])
        return {KEY_COLUMN: object_array(keys), **dict(zip(names, table, strict=True))}

    def paddings(self) -> dict[str, Any]:
        return {}

    def schema(self) -> Schema:
        return dict.fromkeys([*(self.wanted or ()), *(self._named or ())], Field())

    def _default(self, target: Positions | list[Any], row: int, name: str) -> bytes:
        if name in self._defaults:
            return self._defaults[name]
        position = self.table.position_in(target, row)
        place, fields = (self.table.describe(position), self.table.reader.places(position))
        raise SchemaError(
            f"{place}: the field {name!r} is missing. Its fields are: {', '.join(fields)}. "
            'Name alternatives as "jpg;png".'
        )

    def samples(self, positions: Positions, reads: Reads = None) -> list[dict[str, Any]]:
        columns = self.columns(positions, reads)
        rows = zip(*[column.tolist() for column in columns.values()], strict=True)
        return [
            {name: value for name, value in zip(columns, row, strict=True) if value is not None}
            for row in rows
        ]


def batches_for(table: RecordTable | TarTable, features: Features, copy: bool) -> RecordBatches | TarBatches:
    if isinstance(table, TarTable):
        return TarBatches(table, features, copy)
    return RecordBatches(table, features, copy)
