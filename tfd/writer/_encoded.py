"""Turns a view's samples into what shards hold. What no function has touched is taken as it is stored."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.ragged import Ragged
from tfd._features.stored_arrays import stored_form
from tfd._features.values import as_array, cannot_store
from tfd._read.tables.tar import KEY_COLUMN, TarTable
from tfd._read.tables.tfrecord import RecordTable
from tfd._read.views.copies import Copies
from tfd._read.views.files import Records
from tfd._read.views.joining import Joined
from tfd._read.views.mixing import Labelled
from tfd._read.views.selection import Choice
from tfd._read.views.tabular import Tabular
from tfd._read.views.tracing import attach_sample, key_of
from tfd._read.views.view import Context, Part, View, walk
from tfd._util.imports import import_late
from tfd.errors import SchemaError
from tfd.writer._members import ENCODERS, encode_value
from tfd.writer._records import payload_of

if TYPE_CHECKING:
    from tfd._read.views.view import Positions


_COPIED_BYTES = 2048  # Up to this size, a copy of a record is quicker to make than a memoryview.


def is_stored(view: View, table: type = object) -> bool:
    """Return whether the samples are stored ones, from that kind of table, at most with added features."""
    if isinstance(view, (Choice, Copies, Labelled, Joined)):
        sources = view.children[:1] if isinstance(view, Joined) else set(view.children)
        return all(is_stored(source, table) for source in sources)
    return isinstance(view, Records) and isinstance(view.table, table)


class Encoded(View):
    """A read gives framed TFRecord records, and their offsets. `where` names the output in errors."""

    def __init__(self, view: View, context: Context, where: str) -> None:
        super().__init__(view.length, view.description, [view])
        self._context, self._where = context, where

    def parts(self, positions: Positions, context: Context) -> list[Part]:
        """The draws are those of iterating over the dataset, whatever the Loader's are."""
        return [Part(self.children[0], positions, self._context._replace(reads=context.reads))]

    def read(self, positions: Positions, context: Context) -> Any:
        records, buffer = self.records(*self.parts(positions, context)[0][:3]), _core.FrameBuffer()
        ends = np.fromiter(map(buffer.add, records), np.int64, len(records))
        return np.frombuffer(buffer.take(), np.uint8), np.append(0, ends)

    def records(self, view: View, positions: Positions, context: Context) -> list[Any]:
        if isinstance(view, (Choice, Copies)):
            parts = view.parts(positions, context)
            if len(parts) == 1:
                return self.records(*parts[0][:3])
            found: dict[int, Any] = {}
            for part in parts:
                found.update(zip(np.asarray(part.rows).tolist(), self.records(*part[:3]), strict=True))
            return [found[row] for row in range(len(positions))]
        if isinstance(view, Records) and (stored := self.stored(view, positions, context)) is not None:
            return stored
        pairs: Any
        if isinstance(view, (Joined, Labelled)):
            own = self.records(view.children[0], positions, context)
            pairs = zip(own, _added(view, positions, context), strict=True)
        else:
            is_tar = isinstance(view, Records) and isinstance(view.table, TarTable)
            whole = _members(view, positions, context) if is_tar else view.read(positions, context)
            pairs = ((None, sample) for sample in whole)
        records = []
        for position, (record, sample) in zip(positions.tolist(), pairs, strict=True):
            try:
                records.append(
                    self.encode(sample, view, position) if record is None else self.merge(record, sample)
                )
            except Exception as error:
                attach_sample(error, view, position, context)
                raise
        return records

    def stored(self, view: Records, positions: Positions, context: Context) -> list[Any] | None:
        if not isinstance(view.table, RecordTable):
            return None
        batch = view.table.batch(positions, context.reads)[0]
        return list(batch.payloads(batch.size < _COPIED_BYTES * batch.count).tolist())

    def encode(self, sample: Any, view: View, position: int) -> Any:
        if isinstance(sample, Mapping):
            sample = _flat(sample)
            if KEY_COLUMN in sample and "key" not in sample:
                sample["key"] = sample.pop(KEY_COLUMN)
            elif KEY_COLUMN in sample and isinstance(view, Records):
                raise SchemaError(f"{self._where}: the member 'key' would hide the key. Rename it with map.")
            return _payload(self._where, sample)
        return payload_of(self._where, sample, None)

    def merge(self, record: Any, added: dict[str, Any]) -> Any:
        """Appending the new features would read the same, but leave the replaced values in the file."""
        if not added:
            return record
        message = import_late("tfd.pb2").SequenceExample.FromString(bytes(record))
        for name in added:
            message.context.feature.pop(name, None)
            message.feature_lists.feature_list.pop(name, None)
        message.MergeFromString(_payload(self._where, added))
        return message.SerializeToString(deterministic=True)


class Members(Encoded):
    """A read gives a list of tar samples, whose values are bytes."""

    def read(self, positions: Positions, context: Context) -> Any:
        return self.records(*self.parts(positions, context)[0][:3])

    def stored(self, view: Records, positions: Positions, context: Context) -> list[Any] | None:
        if isinstance(view.table, TarTable):
            return _members(view, positions, context)
        samples = view.table.batches(None, True).samples(positions, context.reads)
        return [self.encode(sample, view, at) for sample, at in zip(samples, positions.tolist(), strict=True)]

    def encode(self, sample: Any, view: View, position: int) -> Any:
        if not isinstance(sample, Mapping):
            raise SchemaError(f"{self._where}: a tar sample is a dict, not {type(sample).__name__}.")
        members = self.merge({}, _flat(sample))
        has_other_key = isinstance(view, Records) and view.table.config.key not in ("key", None)
        key = members.pop(KEY_COLUMN if KEY_COLUMN in members or has_other_key else "key", None)
        text = key_of(view, position) if key is None else key.decode("utf-8", "surrogateescape")
        return {KEY_COLUMN: text, **members}

    def merge(self, record: Any, added: dict[str, Any]) -> Any:
        for name, value in added.items():
            is_array = name.endswith((".npy", ".npy.gz")) or name == "npy"
            if not is_array and isinstance(value, (np.ndarray, np.generic)) and value.size == 1:
                value = value.item()
            if isinstance(value, list) and len(value) == 1 and isinstance(value[0], (bytes, memoryview)):
                value = value[0]
            if not is_array and isinstance(value, (int, float)) and name.rpartition(".")[2] not in ENCODERS:
                value = str(+value)  # A boolean is 0 or 1, as in TFRecord.
            try:
                gzipped = name.endswith(".gz") and not isinstance(value, (bytes, memoryview))
                record[name] = encode_value(value, name, gzipped, ENCODERS)
            except (ValueError, TypeError) as error:
                raise SchemaError(
                    f"{self._where}: {name!r} cannot be a tar member: {error}. Or name it '{name}.npy'."
                ) from None
        return record


def _payload(where: str, sample: dict[str, Any]) -> Any:
    """Samples hold a feature list of bytes as lists in a list, which the writers would flatten."""
    lists = {}
    for name, value in sample.items():
        for number in _rounded(name, value):
            advice = "Store an integer, or tobytes() for a RawFeature. To round it, cast it to float32."
            raise SchemaError(f"{where}: float32 would change the whole part of {name!r}, {number}. {advice}")
        is_nested = type(value) is list and set(map(type, value)) == {list}
        if is_nested and all(isinstance(item, (bytes, str, memoryview)) for step in value for item in step):
            lists[name] = value
    return payload_of(where, {name: sample[name] for name in sample if name not in lists}, lists or None)


def _rounded(name: str, value: Any) -> Iterator[float]:
    """Yield the floats that lose more than a fraction as float32, which holds every integer up to 2**24."""
    if isinstance(value, (Ragged, list, tuple)) or (getattr(value, "dtype", None) == "O" and value.ndim):
        for item in [value.values] if isinstance(value, Ragged) else value:
            yield from () if type(item) in (int, float) and abs(item) <= 2**24 else _rounded(name, item)
    elif (array := as_array(name, np.array(value) if isinstance(value, float) else value)) is not None:
        large = array[(abs(array) > 2**24) & (abs(array) < 3.4e38)] if array.dtype == np.float64 else ()
        yield from (number for number in large if np.float32(number) != np.trunc(number))


def _flat(sample: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Name nested features "a/b", and leave out None. A dict for a JSON member stays whole."""
    named: dict[str, Any] = {}
    for key, value in sample.items():
        is_group = isinstance(value, Mapping) and (prefix or str(key).rpartition(".")[2] != "json")
        own = _flat(value, f"{prefix}{key}/") if is_group else {f"{prefix}{key}": value}
        for name in own.keys() & named.keys():
            raise cannot_store(name, "two values have this name once dicts are flat. Rename one")
        named |= own
    return {name: value for name, value in named.items() if value is not None}


def _members(view: Any, positions: Positions, context: Context) -> list[Any]:
    return list(view.table.batches(None, True).samples(positions, context.reads))


def _added(view: Joined | Labelled, positions: Positions, context: Context) -> Iterator[dict[str, Any]]:
    """Yield the features that each sample gains. It keeps its key, and a null adds nothing."""
    if isinstance(view, Labelled):
        yield from [{view.name: view.number}] * len(positions)
        return
    found, other = view.matches(positions), view.other
    keys = {
        KEY_COLUMN,
        *("key" if isinstance(t, TarTable) else t.config.key for t in view.parent.description.tables[:1]),
    }
    theirs = iter(other.read(found[found >= 0], context.take(found >= 0)))
    sources = () if other.description.is_computed else walk(other)
    arrays = {name: spec for one in sources if isinstance(one, Records) for name, spec in one.arrays.items()}
    for match in found[:, None]:
        added = _flat(next(theirs)) if match[0] >= 0 else {}
        for name, spec in arrays.items():  # They stay bytes, as an Example's lists would change their type.
            if (
                isinstance(array := added.get(name), (np.ndarray, np.generic))
                and array.dtype.name == spec.dtype
            ):
                added[name] = stored_form(spec, np.asarray(array))
        nulls = {name for name in added if isinstance(other, Tabular) and other.is_null(name, match)[0]}
        yield {name: value for name, value in added.items() if name not in keys and name not in nulls}
