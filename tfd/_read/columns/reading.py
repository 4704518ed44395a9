"""What a column asks of each sample, and the decoding of JSON and arrays, which every format shares."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from tfd._features import exact
from tfd._features.arrays import from_npy
from tfd._features.ragged import Ragged, offsets_of, unchecked_ragged
from tfd._features.tensors import parse_tensor
from tfd._util.probing import HEADERS
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Positions = NDArray[np.int64]

_Fail = Callable[[int, str], SchemaError]  # Makes the error for a row.

Layout = tuple[str, tuple[int, ...]]  # The dtype of a sample's values, and their axes after the first.
UNKNOWN: Layout = "|O", ()


class Query(NamedTuple):
    """What is wanted of each sample. The first four fields name a stored column: never change them."""

    name: str
    measure: Literal["values", "lengths"] = "values"
    item: tuple[str | int, ...] = ()  # The feature is JSON, and this is the path to the value.
    dtype: str | None = None  # How to read its bytes: "npy", "json", "tensor", a dtype, or in HEADERS.
    default: Any = None
    cached: bool = True  # False reads the records, and gives a Ragged whose values keep any further axes.
    blank: bool = (
        False  # Without `cached`: only the dtype and shape matter, so zeros may stand for the values.
    )
    along: tuple[Query, ...] = ()  # If this one takes a pass over the shards, that builds these too.

    @classmethod
    def of(cls, text: str, features: Collection[str]) -> Query:
        """Read NAME, NAME=HEADER, or NAME:A.B for an item of JSON. One of `features` is taken as it is."""
        name, _, header = text.rpartition("=")
        if name and header in HEADERS and text not in features:
            return cls(name, dtype=header)
        name, _, item = (text, "", "") if text in features else text.partition(":")
        return cls(name, item=tuple(item.split(".")) if item else ())

    @property
    def is_json(self) -> bool:
        return bool(self.item) or self.dtype == "json"

    @property
    def header(self) -> str | None:
        return self.dtype if self.dtype in HEADERS else None

    @property
    def counts_stored(self) -> bool:
        """Whether it asks how much is stored, which for tar the index knows."""
        return self.measure == "lengths" and self.dtype is None and not self.item

    @property
    def label(self) -> str:
        if self.header:
            return f"a readable {self.header!r} in {self.name!r}"
        return repr(self.name) + "".join(f"[{step!r}]" for step in self.item)


class Rows(NamedTuple):
    """Each record's values, and the records that lack the feature. Bytes values are a Ragged of uint8."""

    ragged: Ragged
    absent: Positions
    layouts: frozenset[Layout] = frozenset()  # For lengths: those of the values that were counted.


def measured(rows: Rows, query: Query, locate: Callable[[int], str]) -> Rows:
    """Turn a feature's stored values into what the query asks for. `locate` says where a row's record is."""

    def fail(row: int, problem: str) -> SchemaError:
        return SchemaError(f"{locate(row)}: {query.name!r} {problem}.")

    if query.item or query.dtype:
        rows = _decoded(rows, query, fail)
    if query.measure == "values":
        return rows
    present = np.ones(len(rows.ragged), bool)
    present[rows.absent] = False
    values, layouts = rows.ragged.values, rows.layouts - {UNKNOWN}
    if len(values) and not layouts:  # In JSON, a sample's numbers may be integers among others' floats.
        is_plain = isinstance(values, np.ndarray) and (not query.is_json or values.dtype.kind == "i")
        layouts = frozenset([(values.dtype.str, ()) if is_plain else UNKNOWN])
    return rows_of(rows.ragged.lengths[present], present, ~present)._replace(layouts=layouts)


def rows_of(values: Any, counts: NDArray[Any], absent: NDArray[np.bool_]) -> Rows:
    return Rows(unchecked_ragged(values, offsets_of(counts)), np.flatnonzero(absent))


def binary(values: Any) -> Ragged:
    return unchecked_ragged(np.frombuffer(b"".join(values), np.uint8), offsets_of(list(map(len, values))))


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
        layouts = frozenset((row.dtype.newbyteorder("=").str, row.shape[1:]) for row in decoded if len(row))
        arrays = exact.promoted([row for row in decoded if len(row)] or [np.empty(0, "i8")], query.name)
        if query.cached or query.measure == "lengths" or len({array.shape[1:] for array in arrays}) > 1:
            arrays, decoded = [array.reshape(-1) for array in arrays], list(map(np.ravel, decoded))
        return rows_of(np.concatenate(arrays), np.array(list(map(len, decoded))), absent)._replace(
            layouts=layouts
        )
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
        return rows_of(binary([text.encode("utf-8", "surrogatepass") for text in flat]), counts, absent)
    return rows_of(exact.array_of(flat, query.name), counts, absent)


def _decode(data: bytes, query: Query) -> Any:
    """Return a list or an array of values, or None if there is no such item."""
    if query.dtype == "tensor":
        return np.ravel(parse_tensor(data))
    if not query.is_json:
        return np.atleast_1d(from_npy(data)) if query.dtype == "npy" else np.frombuffer(data, query.dtype)
    value: Any = json.loads(data)
    for step in query.item:
        try:
            value = None if isinstance(value, str) else value[step]
        except (LookupError, TypeError):
            return None
    return value if value is None or isinstance(value, list) else [value]
