"""The leaf that holds a table in memory, as the second side of a join."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.collate import Field
from tfd._features.flat import Flat, flat_column
from tfd._features.ragged import Ragged
from tfd._read.columns.reading import Query
from tfd._read.views.identity import digest
from tfd._read.views.key_index import KeyIndex, key_text
from tfd._read.views.tracing import Leaf
from tfd._read.views.view import PLAIN, Context, Description, Found, Search
from tfd._util.imports import require_extra
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.views.view import Positions


def _columns_of(table: Any) -> dict[str, Flat]:
    if not isinstance(table, Mapping):
        if not hasattr(table, "__arrow_c_stream__") and not hasattr(table, "schema"):
            raise TypeError(
                f"join takes a tfd.Dataset, an Arrow table or a dict of columns, not {type(table).__name__}"
            )
        arrow = require_extra("pyarrow", "pyarrow", "Joining an Arrow table").table(table)
        table = dict(zip(arrow.column_names, arrow.columns, strict=True))
        if len(table) < arrow.num_columns:
            raise InputError(f"Two of the table's columns have one name: {arrow.column_names}. Rename one.")
    columns = {}
    for name, column in table.items():
        try:
            columns[name] = flat_column(column)
        except ValueError as error:
            raise InputError(f"The table's column {name!r} {error}. Convert it, or leave it out.") from None
    if len(set((lengths := {name: column.length for name, column in columns.items()}).values())) > 1:
        raise InputError(f"The table's columns differ in length: {lengths}")
    return columns


class Tabular(Leaf):
    """Its identity is that of its keys, in any order: new scores for the same keys do not end a run."""

    def __init__(self, table: Any, on: str) -> None:
        self._columns = _columns_of(table)
        if on not in self._columns:
            raise InputError(
                f"The table has no column {on!r}, only {list(self._columns)}. Name its keys with on=."
            )
        self._keys = self._columns.pop(on)
        self.length = self._keys.length
        first = self._keys.take(np.arange(min(1, self.length)))
        is_key = isinstance(first, np.ndarray) and first.ndim == 1 and first.dtype.kind in "iuO"
        if self._keys.nulls or (self.length and not is_key):
            raise InputError(
                f"The table's column {on!r} must have text or an integer in every row, as its key."
            )
        self._index = KeyIndex(self)
        self.repeats_keys = self._index.repeats
        schema = {
            name: Field(is_list=isinstance(column.values, Flat)) for name, column in self._columns.items()
        }
        identity = digest("table", self.length, _core.crc32c(self._index.hashes.array))
        super().__init__(self.length, Description(identity, schema))

    def keys(self, positions: Positions, strict: bool = True) -> list[Any]:
        return list(map(key_text, self._keys.take(positions).tolist()))

    def find(self, search: Search) -> Found:
        return self._index.find(self, search.keys)

    def is_null(self, name: str, positions: Positions) -> NDArray[np.bool_]:
        nulls = self._columns[name].nulls
        return nulls.array[positions] if nulls else np.zeros(len(positions), bool)

    def read(self, positions: Positions, context: Context) -> Any:
        batch = {name: column.take(positions) for name, column in self._columns.items()}
        return context.from_columns(batch, len(positions))

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        if query.item or query.dtype not in (None, "npy"):  # `pack` guesses that from the name.
            raise InputError(
                f"{query.name!r} comes from a table, where item=, dtype= and header= do not apply."
            )
        column = self._columns[query.name].take(np.arange(self.length) if positions is None else positions)
        if query.measure == "values":
            return column
        return column.lengths if isinstance(column, Ragged) else np.full(len(column), column[:1].size)
