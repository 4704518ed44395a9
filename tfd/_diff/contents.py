"""What a view's samples hold, in a form that can be compared between formats."""

from __future__ import annotations

import marshal
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.ragged import has_steps
from tfd._read.table import Table, recovering
from tfd._read.tables import RecordTable
from tfd._read.views.files import Payloads, Records
from tfd._read.views.selection import Choice
from tfd._read.views.view import Context, View, in_chunks, walk
from tfd._util.threads import ordered_map
from tfd.dataset import Dataset
from tfd.errors import SchemaError
from tfd.pb2 import SequenceExample

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.views.view import Positions

WHOLE = "(record)"  # Stands for what is in no feature.
_CHUNK_BYTES = 8 << 20
_HASHED_ROWS = 1 << 13  # They stay in the CPU's cache.


def is_stored(view: View) -> bool:
    """Return whether the samples are whole records, and not parts of them or computed."""
    return all(
        isinstance(each, (Choice, Payloads))
        or (isinstance(each, Records) and each.description.is_uneven)
        or (isinstance(each, Records) and set(getattr(each, "leaves", [""])) <= set(each.description.schema))
        for each in walk(view)
    )


class Contents:
    """Reads a dataset's records if `stored`, and otherwise its samples. `names` are the features to keep."""

    def __init__(self, dataset: Dataset, stored: bool, names: Sequence[str] | None) -> None:
        self.view, self.context, self.stored, self.names = dataset._view, dataset._context, stored, names
        self.ignored = {name for t in self.view.description.tables if (name := t.index.key_name(t.config))}
        self.chunk = self.view.description.batch_size(_CHUNK_BYTES, 4096)
        self.found: set[str] = set()  # Of `names`.

    def _stored(self, view: View, positions: Positions) -> NDArray[Any]:
        if isinstance(view, Records) and isinstance(view.table, RecordTable):
            return view.table.batch(positions)[0].payloads(True)
        items = np.empty(len(positions), object)
        if isinstance(view, Records):
            items[:] = view.batches.samples(positions)
        for part in view.parts(positions, self.context):
            items[part.rows] = self._stored(part.view, part.positions)
        return items

    def read(self, positions: Positions) -> Iterator[Any]:
        chunks = (positions[start : start + self.chunk] for start in range(0, len(positions), self.chunk))
        if self.stored:
            return chain.from_iterable(ordered_map(lambda some: self._stored(self.view, some), chunks, 1, 2))
        return chain.from_iterable(self.view.read(some, self.context) for some in chunks)

    def features(self, item: Any, twin: Any = None) -> dict[str, Any]:
        """Return each feature that is not `ignored`, as values that `marshal` can write.

        With a `twin` to compare it to, it may leave out what they share, and what is in no feature.
        """
        found: dict[str, Any]
        if not self.stored:
            found = dict(_flattened(item, ""))
        elif isinstance(item, dict):
            found = {name: ("bytes", [bytes(v)]) for name, v in item.items() if not isinstance(v, str)}
        else:
            found = _parsed(item, twin if self.names is None and isinstance(twin, bytes) else b"")
        if self.names is None:
            for name in self.ignored:
                found.pop(name, None)
            return found
        kept = {name: found[name] for name in self.names if name in found}
        self.found.update(kept)
        return kept

    def digests(self, positions: Positions) -> NDArray[np.bytes_]:
        """Return a digest of each sample's features, which is empty if it has none of `names`."""
        each = (sorted(self.features(item).items()) for item in self.read(positions))
        digests = (sha256(marshal.dumps(own, 2)).digest() if own or not self.names else b"" for own in each)
        return np.fromiter(digests, "S16", len(positions))


def _parsed(payload: bytes, twin: bytes) -> dict[str, Any]:
    """Without a `twin`, fields that a SequenceExample does not define are found too."""
    try:
        found: dict[str, Any] = _core.example_features(payload, twin)
        for name, steps in _core.example_feature_lists(payload).items():
            found[name] = found.get(name), steps
    except ValueError:
        return {WHOLE: payload}
    if not twin:
        if not any(any(value) for value in found.values()):  # Other messages often parse as empty Examples.
            return {WHOLE: payload}
        message = SequenceExample.FromString(payload)
        message.ClearField("context")
        message.ClearField("feature_lists")
        if rest := message.SerializeToString():
            found[WHOLE] = rest
    return found


def _flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        yield path or WHOLE, _plain([value] if isinstance(value, (str, bytes, memoryview)) else value)
        return
    for name, inner in value.items():
        yield from _flattened(inner, f"{path}/{name}" if path else str(name))


def _plain(value: Any) -> Any:
    if isinstance(value, (str, bytes, memoryview)):
        return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else bytes(value)
    if value is None or isinstance(value, Mapping):
        return None if value is None else sorted(_flattened(value, ""))
    if has_steps(value):
        return [_plain([step] if isinstance(step, bytes) else step) for step in value]  # Records store these.
    kinds = set(map(type, value)) if isinstance(value, list) else None
    if kinds == {list} and len(set(map(len, value))) == 1:  # Text with a shape.
        return _plain(list(chain.from_iterable(value)))
    is_numbers = kinds in ({float}, {bool}) or (kinds == {int} and max(map(abs, value)) < 1 << 63)
    if is_numbers or isinstance(value, (int, float)) or hasattr(value, "__array__"):
        try:
            array = np.asarray(value).ravel()
        except (TypeError, ValueError):  # Ragged.
            array = np.empty(0, object)
        if array.dtype.kind not in "OSU":
            array = _narrowed(array)
            return array.dtype.str, array.tobytes()
        value = array.tolist() if array.size else value
    if not hasattr(value, "__len__"):
        raise SchemaError(f"diff cannot compare a {type(value).__name__}. Map it to arrays, bytes or text.")
    return [_plain(inner) for inner in value]


def _narrowed(array: NDArray[Any]) -> NDArray[Any]:
    """Give equal numbers one type. A record stores neither their width nor their shape."""
    if array.dtype.kind in "biuf":
        for dtype in (np.float32, np.float64) if array.dtype.kind == "f" else (np.uint8, np.int64):
            with np.errstate(all="ignore"):
                cast = array.astype(dtype, copy=False)
            if cast is array or np.array_equal(cast, array, equal_nan=array.dtype.kind == "f"):
                return cast
    return array


@recovering
def _table_marks(table: Table) -> NDArray[np.uint64]:
    marks, rows = np.empty(len(table), np.uint64), table.index.array("rows", _core.ROW)
    words = rows.view("<u8")[1::3]  # Each row's length and CRC.
    for start in range(0, len(table), _HASHED_ROWS):
        stop = min(len(table), start + _HASHED_ROWS)
        hashed = _core.hash_rows(table.key_table, None, start, stop, 1)[0]
        np.bitwise_xor(hashed["hash"], words[start:stop], out=marks[start:stop])
    return marks


def marks(view: View, context: Context) -> NDArray[np.uint64] | None:
    """Return a mix of each record's key, length and CRC, or None unless the indexes have them for all."""
    tables = view.description.tables
    if not all(isinstance(table, RecordTable) and table.counts["keyed"] == len(table) for table in tables):
        return None
    if isinstance(view, Records):
        return _table_marks(view.table)
    inner: dict[View, Any] = {child: marks(child, context) for child in set(view.children)}
    found = np.empty(view.length, np.uint64)
    for positions in in_chunks(view.length, 1 << 18):
        for part in view.parts(positions, context):
            found[positions[part.rows]] = inner[part.view][part.positions]
    return found
