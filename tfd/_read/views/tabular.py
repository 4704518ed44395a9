"""The leaf that holds a table in memory, as the second side of a join."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.flat import Flat, flat_column
from tfd._features.ragged import Ragged
from tfd._read.columns.reading import Query
from tfd._read.table import Table
from tfd._read.views.node import EpochSeed, Node, digest, in_chunks
from tfd._util.imports import require_extra
from tfd._util.sharing import Shared
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.requests import Extents
    from tfd._read.views.node import Positions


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


class Tabular(Node):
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
        hashes = np.empty(self.length, np.uint64)
        for rows in in_chunks(self.length):
            hashes[rows] = _core.hash_keys(self._key_bytes(rows))
        order = np.argsort(hashes, kind="stable")
        self._order, self._hashes = Shared(order), Shared(hashes := hashes[order])
        self._identity = digest("table", self.length, _core.crc32c(hashes))

    def repeats_keys(self) -> bool:
        return bool((self._hashes.array[1:] == self._hashes.array[:-1]).any())

    def _key_bytes(self, rows: Positions) -> list[Any]:
        keys = self._keys.take(rows)
        return list(keys) if keys.dtype == object else [b"%d" % key for key in keys.tolist()]

    def keys(self, positions: Positions) -> list[str]:
        return [key.decode("utf-8", "surrogateescape") for key in self._key_bytes(positions)]

    def find(self, keys: list[Any]) -> Positions:
        keys = [
            key.decode("utf-8", "surrogateescape") if isinstance(key, bytes) else str(key) for key in keys
        ]
        hashes, wanted = self._hashes.array, _core.hash_keys(keys)
        found, waiting = np.full(len(keys), -1), np.arange(len(keys))
        places = np.searchsorted(hashes, wanted, "right")
        while self.length and len(waiting):  # More than once only if two keys have one hash.
            places[waiting] -= 1
            waiting = waiting[(places[waiting] >= 0) & (hashes[places[waiting]] == wanted[waiting])]
            rows = self._order.array[places[waiting]]
            same = np.array([key == keys[i] for key, i in zip(self.keys(rows), waiting, strict=True)], bool)
            found[waiting[same]] = rows[same]
            waiting = waiting[~same]
        return found

    def is_null(self, name: str, positions: Positions) -> NDArray[np.bool_]:
        nulls = self._columns[name].nulls
        return nulls.array[positions] if nulls else np.zeros(len(positions), bool)

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        batch = self.batch(positions, epoch_seed)
        return [{name: column[row] for name, column in batch.items()} for row in range(len(positions))]

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        return {name: column.take(positions) for name, column in self._columns.items()}

    def stores(self, name: str) -> bool:
        return name in self._columns

    def column(self, query: Query, positions: Positions | None) -> Any:
        if query.item or query.dtype not in (None, "npy"):  # `pack` guesses that from the name.
            raise InputError(f"{query.name!r} comes from a table, where item= and dtype= do not apply.")
        column = self._columns[query.name].take(np.arange(self.length) if positions is None else positions)
        if query.measure == "values":
            return column
        return column.lengths if isinstance(column, Ragged) else np.full(len(column), column[:1].size)

    def holds_list(self, name: str) -> bool:
        return name in self._columns and isinstance(self._columns[name].values, Flat)

    def extents(
        self, positions: Positions, steps: Positions, epoch_seed: EpochSeed
    ) -> Iterator[tuple[Table, Extents]]:
        return iter(())

    def identity(self) -> str:
        return self._identity

    def tables(self) -> list[Table]:
        return []
