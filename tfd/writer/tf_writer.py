"""Writes one TFRecord file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tfd._core import masked_crc32c
from tfd._features.values import convert
from tfd._storage.locate import locate_output
from tfd.writer._records import OnNull, batch_of, payload_of
from tfd.writer._sink import DRAIN_BYTES, Sink, SinkWriter, open_output
from tfd.writer._unclosed import settle_when_dropped

if TYPE_CHECKING:
    from tfd.writer._records import Record

__all__ = ["TFRecordWriter"]


class TFRecordWriter(SinkWriter):
    """Writes records to a TFRecord file, which appears under its name only when it is complete.

    An exception inside `with`, a failed write or a kill leaves an older file of that name untouched.
    Threads may share a writer. Processes may not.

    A symbolic link is written through, and a replaced file keeps its permissions. After a failed write, later
    writes and `close()` raise the same error. In a forked child, an inherited writer is closed, and nothing
    the child does reaches the parent's file.

    Args:
        path: The file or URL to write. `data_path` is another name for it.
        compression: `"gzip"`, `"zlib"`, None, or `"auto"` to go by the suffix (`.gz`, `.zlib`, `.zz`).
        compression_level: 0 (fastest) to 9 (smallest).
        atomic: False writes in place, so that readers see each `flush()`. Pipes are always written in place.
        sync: Make `flush()` and `close()` wait until the data is on the disk.
        fs: An fsspec file system to write to.
        storage_options: What fsspec needs to open the URL.

    Raises:
        InputError: The compression or its level cannot be written, or a URL has `atomic=False`.
        OSError: The file cannot be created, or its file system cannot rename it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        compression: str | None = "auto",
        *,
        compression_level: int = 6,
        atomic: bool = True,
        sync: bool = False,
        data_path: str | os.PathLike[str] | None = None,
        fs: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        target = data_path if path is None else path
        if target is None or (path is not None and data_path is not None):
            raise TypeError("TFRecordWriter takes one file name, as either `path` or `data_path`")
        location = locate_output(target, fs, storage_options)
        self._sink = Sink(
            location, lambda: open_output(location, atomic, sync), compression, compression_level
        )
        self._frames, self._sync = self._sink.buffer, sync
        settle_when_dropped(self, self._sink)

    @property
    def path(self) -> str:
        """The file's name, as it was given; a URL's is without credentials."""
        return self._sink.path

    def write(self, record: Record, feature_lists: Mapping[str, Any] | None = None) -> None:
        """Append one record: a bytes-like object, a dict of features, or a protobuf message from any library.

        With `feature_lists`, a dict from names to their steps, the record is the context of a
        SequenceExample. A value that cannot be stored raises `SchemaError`, and nothing is written.
        """
        item: Any = record
        kind = type(item)
        if feature_lists is not None or (kind is not dict and kind is not bytes):
            item, kind = payload_of(self._sink.path, item, feature_lists), bytes
        try:
            held = self._frames.add_example(item, convert) if kind is dict else self._frames.add(item)
        except ValueError:
            payload_of(self._sink.path, item, None)  # Which says what is wrong with a dict, and where.
            if self._frames.closed:
                raise self._sink.refusal() from None
            raise  # A signal handler's. The record may be in the buffer, so it must not be added again.
        if held >= DRAIN_BYTES:
            self._sink.drain()

    def write_batch(
        self, columns: Any, feature_lists: Mapping[str, Any] | None = None, *, on_null: OnNull = "raise"
    ) -> None:
        """Append one record for each row of `columns`: a DataFrame, or a dict of arrays, lists or `Ragged`.

        The columns in `feature_lists`, and nested `Ragged` ones, have steps as their second axis and make the
        records SequenceExamples. A value that cannot be stored raises `SchemaError`, and no row is written.
        So does a null, unless `on_null="omit"`, which leaves that feature out of that record.

        Each row is flattened. In a list or Series, rows may differ in length, and one float makes the whole
        column float.
        """
        batch, row = batch_of(self._sink.path, columns, feature_lists, on_null), 0
        while True:
            frames, row = batch.frames(row, batch.count, DRAIN_BYTES, True)
            self._sink.extend(frames)
            if row == batch.count:
                return

    def flush(self) -> None:
        """Hand the records so far to the operating system. Readers see them only with `atomic=False`.

        A gzip or zlib file has no end until `close()`, so they need `on_corrupt="skip"` to read it.
        """
        self._sink.flush(self._sync)

    @staticmethod
    def masked_crc(data: bytes) -> bytes:
        """Return the four checksum bytes that follow `data` in a TFRecord file."""
        return masked_crc32c(data).to_bytes(4, "little")
