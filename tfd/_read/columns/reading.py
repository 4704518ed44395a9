"""Reads one feature of some records, whatever its type, and notes which of them lack it."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from tfd import _core
from tfd._features import exact
from tfd._features.arrays import from_npy
from tfd._features.parser import DTYPES, Parser
from tfd._features.ragged import Ragged, offsets_of, unchecked_ragged
from tfd._features.specs import VarLenFeature
from tfd._read.table import Table, recovering
from tfd._read.tables import RecordTable, TarTable
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Positions = NDArray[np.int64]

_Fail = Callable[[int, str], SchemaError]  # Makes the error for a row.


class Query(NamedTuple):
    """What is wanted of each sample. The first four fields name a stored column: never change them."""

    name: str
    measure: Literal["values", "lengths"] = "values"
    item: tuple[str | int, ...] = ()  # The feature is JSON, and this is the path to the value.
    dtype: str | None = None  # The feature's bytes are an array: "npy", "json", or raw values of a dtype.
    default: Any = None
    cached: bool = True  # False reads the records, and gives a Ragged whose values keep any further axes.

    @property
    def is_json(self) -> bool:
        return bool(self.item) or self.dtype == "json"

    @property
    def counts_stored(self) -> bool:
        """Whether it asks how much is stored, which for tar the index knows."""
        return self.measure == "lengths" and self.dtype is None and not self.item

    @property
    def label(self) -> str:
        return repr(self.name) + "".join(f"[{step!r}]" for step in self.item)

    @property
    def choices(self) -> list[bytes]:
        """The tar fields to try in order."""
        return self.name.encode("utf-8", "surrogateescape").split(b";")


class Rows(NamedTuple):
    """Each record's values, and the records that lack the feature. Bytes values are a Ragged of uint8."""

    ragged: Ragged
    absent: Positions


def read_rows(
    table: Table, query: Query, positions: Positions, reads: _core.BatchReads | None = None
) -> Rows:
    def fail(row: int, problem: str) -> SchemaError:
        return SchemaError(f"{table.describe(int(positions[row]))}: {query.name!r} {problem}.")

    if isinstance(table, RecordTable):
        rows = _feature(query.name, *table.batch(positions, reads), fail)
    elif query.counts_stored:
        return _member_sizes(table, query.choices, positions)
    else:
        assert isinstance(table, TarTable)
        _, _, owners, _, members = table.reader.gather(positions, [query.choices], False, reads)
        counts = np.bincount(np.arange(len(members)) if owners is None else owners, minlength=len(positions))
        rows = _rows(_binary(members), counts, counts == 0)
    if query.item or query.dtype:
        rows = _decoded(rows, query, fail)
    if query.measure == "values":
        return rows
    present = np.ones(len(positions), bool)
    present[rows.absent] = False
    return _rows(rows.ragged.lengths[present], present, ~present)


def _rows(values: Any, counts: NDArray[Any], absent: NDArray[np.bool_]) -> Rows:
    return Rows(unchecked_ragged(values, offsets_of(counts)), np.flatnonzero(absent))


def _binary(values: Any) -> Ragged:
    return unchecked_ragged(np.frombuffer(b"".join(values), np.uint8), offsets_of(list(map(len, values))))


@functools.lru_cache(64)
def _parser(name: str, dtype: str) -> Parser:
    return Parser({name: VarLenFeature(dtype)}, listed=frozenset(), nulls=True)


def _feature(name: str, batch: _core.Batch, locate: Callable[[int], str], fail: _Fail) -> Rows:
    def parse(dtype: str) -> tuple[Parser, _core.Parsed]:
        return _parser(name, dtype).resolve_lists(batch, _parser(name, dtype).kernel.parse([batch])[0])

    parser, parsed = parse("int64")
    if (failure := parsed.failure) and failure[0] == "kind":
        parser, parsed = parse(DTYPES[str(failure[4])])
    if (failure := parsed.failure) and failure[0] == "kind":
        raise fail(failure[1], "has another type here than in other records, and a column has one type")
    levels: list[Any]
    values, levels, _, absent, *_ = parser.finish(parsed, locate, "binary")[0][name]
    offsets: Any = functools.reduce(np.take, levels)  # A feature list's steps are joined.
    values = unchecked_ragged(values[1], values[0]) if isinstance(values, tuple) else values
    return Rows(unchecked_ragged(values, offsets), np.empty(0, np.int64) if absent is None else absent)


@recovering
def _member_sizes(table: Table, choices: list[bytes], positions: Positions) -> Rows:
    """Take the sizes from the index. The positions are consecutive, and in one file."""
    file = table.key_table.place(int(positions[0]))[0]
    rows, members, text = (
        table.index.piece(table.prefix + name, file) for name in ("rows", "members", "fields")
    )
    rows = rows[positions - table.starts()[file]]
    owners = np.repeat(np.arange(len(rows)), rows["length"])
    shifts = rows["offset"].astype(np.int64) - offsets_of(rows["length"])[:-1]
    members = members[np.arange(len(owners)) + shifts[owners]]
    sizes = np.full(len(rows), -1)
    for name in reversed(choices):
        alike = np.flatnonzero(members["text_size"] == len(name))
        letters = text[members["text"][alike, None] + np.arange(len(name))]
        found = alike[(letters == np.frombuffer(name, np.uint8)).all(axis=1)]
        sizes[owners[found]] = members["size"][found]
    return _rows(sizes[sizes >= 0], sizes >= 0, sizes < 0)


def _decoded(rows: Rows, query: Query, fail: _Fail) -> Rows:
    """Read each record's bytes as JSON or as an array."""
    values, offsets = rows.ragged.values, rows.ragged.offsets
    if not len(values):
        return Rows(rows.ragged, np.arange(len(rows.ragged)) if query.is_json else rows.absent)
    if not isinstance(values, Ragged):
        if query.dtype == "npy":
            return rows
        raise fail(int(rows.ragged.lengths.argmax()), "holds numbers, not bytes. Leave out item= and dtype=")
    decoded: list[Any] = []
    absent = np.zeros(len(rows.ragged), bool)
    absent[rows.absent] = True
    for row, data in enumerate(unchecked_ragged(values.values, values.offsets[offsets])):
        try:
            found = None if absent[row] else _decode(data.tobytes(), query)
        except (ValueError, RecursionError) as error:
            raise fail(
                row, f"cannot be read as {'JSON' if query.is_json else query.dtype}: {error}"
            ) from None
        absent[row] = found is None
        decoded.append(() if found is None else found)
    if not query.is_json:
        arrays = exact.promoted([row for row in decoded if len(row)] or [np.empty(0, "i8")], query.name)
        if query.cached or query.measure == "lengths" or len({array.shape[1:] for array in arrays}) > 1:
            arrays, decoded = [array.reshape(-1) for array in arrays], list(map(np.ravel, decoded))
        return _rows(np.concatenate(arrays), np.array(list(map(len, decoded))), absent)
    if is_text := any(isinstance(value, str) for row in decoded for value in row):
        for row, found in enumerate(decoded):
            if len(found) == 1 and found[0] != found[0]:  # pandas writes NaN for missing text.
                absent[row], decoded[row] = True, ()
    counts, flat = np.array(list(map(len, decoded))), [value for row in decoded for value in row]
    for at, value in enumerate(flat):
        is_number = isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63)
        if not (isinstance(value, str) if is_text else is_number):
            row = int(np.searchsorted(np.cumsum(counts), at, "right"))
            raise fail(row, f"has {value!r:.80} there. A column holds only text, or only numbers of 64 bits")
    if is_text:
        return _rows(_binary([text.encode("utf-8", "surrogatepass") for text in flat]), counts, absent)
    return _rows(exact.array_of(flat, query.name), counts, absent)


def _decode(data: bytes, query: Query) -> Any:
    """Return a list or an array of values, or None if there is no such item."""
    if not query.is_json:
        return np.atleast_1d(from_npy(data)) if query.dtype == "npy" else np.frombuffer(data, query.dtype)
    value: Any = json.loads(data)
    for step in query.item:
        try:
            value = None if isinstance(value, str) else value[step]
        except (LookupError, TypeError):
            return None
    return value if value is None or isinstance(value, list) else [value]
