"""What the writers accept as a record."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol

from tfd._features.encoding import column_encoder, encode_example
from tfd._storage.atomic import AtomicFile
from tfd._util.checks import check_choice
from tfd.errors import SchemaError
from tfd.writer._sink import DRAIN_BYTES, InPlace, Sink

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

    from tfd._core import ColumnEncoder

    class Message(Protocol):
        def SerializeToString(self) -> bytes: ...

    Record = ReadableBuffer | Mapping[str, Any] | Message

OnNull = Literal["raise", "omit"]


def payload_of(path: str, record: Any, feature_lists: Mapping[str, Any] | None) -> bytes | memoryview:
    """Return the bytes to store for `record`. `path` is for errors."""
    if type(record) is dict or feature_lists is not None:
        try:
            return encode_example(record, feature_lists)
        except SchemaError as error:
            raise SchemaError(f"{path}: {error}") from None
    serialize = getattr(record, "SerializeToString", None)
    if serialize is not None:
        payload: bytes = serialize()
        return payload
    try:
        view = memoryview(record)
    except TypeError:
        view = None
    if view is None and hasattr(record, "items"):
        return payload_of(path, dict(record.items()), None)
    # NumPy's text and object arrays are buffers too, but of UCS-4 characters and of addresses.
    if view is None or view.format.endswith(("w", "O")):
        hint = "; encode the text first" if isinstance(record, str) else ""
        raise TypeError(
            f"{path}: a record must be bytes-like, a dict or a protobuf message, "
            f"not {type(record).__name__}{hint}"
        )
    return view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()


def write_records(file: AtomicFile, records: Iterable[Any], compression: str | None) -> int:
    """Write bytes or dicts as the whole content of `file`, without publishing it. Return their number."""
    sink, count = Sink(file.target, lambda: InPlace(file.file), compression), 0
    add = sink.buffer.add
    for record in records:
        if add(record if type(record) is bytes else encode_example(record)) >= DRAIN_BYTES:
            sink.drain()
        count += 1
    sink.close()
    return count


def batch_of(
    path: str, columns: Any, feature_lists: Mapping[str, Any] | None, on_null: OnNull
) -> ColumnEncoder:
    check_choice("on_null", on_null, "raise", "omit")
    try:
        return column_encoder(columns, feature_lists, on_null == "omit")
    except SchemaError as error:
        raise SchemaError(f"{path}: {error}") from None
