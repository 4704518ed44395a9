"""Writes a dataset as numbered TFRecord files of bounded size."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tfd._formats.tfrecord import OVERHEAD
from tfd._index.config import IndexConfig
from tfd._index.opening import publish_index
from tfd._inputs.resolve import resolve
from tfd._storage.locate import PathLike, locate_output
from tfd.errors import InputError
from tfd.writer._records import OnNull, batch_of, payload_of
from tfd.writer._shard_set import ShardSet
from tfd.writer._sink import DRAIN_BYTES, Sink, SinkWriter, resolve_compression
from tfd.writer._unclosed import settle_when_dropped

if TYPE_CHECKING:
    from tfd.writer._records import Record

__all__ = ["ShardedWriter"]


class ShardedWriter(SinkWriter):
    """Writes `<prefix>-00000-of-00012.tfrecord` and so on. The files appear, indexed, on `close()`.

    They replace every older shard of that prefix, whatever its count or compression. An exception inside
    `with` or a failed write leaves those untouched. Threads may share a writer. Processes may not.

    If publishing fails, the older shards are moved back where possible. The hidden folder then holds the new
    shards as `00000.tfd-tmp` and so on, and any remaining older one as `old-<number>-<its name>.tfd-tmp`.
    If only the indexing fails, the shards stay published.

    Args:
        prefix: The folder, which is made if need be, and the start of each name. It may be a URL.
        max_bytes: The most that a shard holds before compression, unless one record is larger; or None.
        max_records: The most records in a shard, or None.
        compression: `"gzip"`, `"zlib"` or None. It adds `.gz` or `.zlib` to the names.
        compression_level: 0 (fastest) to 9 (smallest).
        index: False leaves indexing to the first reader.
        key: The feature to index. `"auto"` is the feature "key", for the records that have it.
        sync: Make `close()` wait until the data is on the disk.
        fs: An fsspec file system to write to.
        storage_options: What fsspec needs to open the URL.

    Raises:
        InputError: The prefix is a folder, or a limit or the compression is invalid.
        OSError: The folder cannot be written, or its file system cannot rename files.
    """

    _extension, _ending = ".tfrecord", b""  # Of each shard's name, and of its content.
    _beside: Mapping[str, bytes] = {}

    def __init__(
        self,
        prefix: PathLike,
        max_bytes: int | None = 256 * 1024 * 1024,
        max_records: int | None = None,
        *,
        compression: str | None = None,
        compression_level: int = 6,
        index: bool = True,
        key: str | None = "auto",
        sync: bool = False,
        fs: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        prefix = locate_output(prefix, fs, storage_options)
        self._prefix = prefix.text
        self._max_bytes = self._limit("max_bytes", max_bytes)
        self._max_records = self._limit("max_records", max_records)
        if not isinstance(key, (str, type(None))):
            raise TypeError(f"the key feature's name is a str, not {type(key).__name__}")
        self._index, self._key = index, key
        self._bytes = self._records = 0  # In the open shard.
        compression = resolve_compression(self._prefix, compression)

        def open_shards() -> ShardSet:
            self._shards = ShardSet(prefix, self._extension, compression, sync, self._beside)
            return self._shards

        ending = self._ending
        self._sink = Sink(
            prefix, open_shards, compression, compression_level, (lambda _: ending) if ending else None
        )
        settle_when_dropped(self, self._sink)

    def _limit(self, name: str, given: float | None) -> int:
        if given is None:
            return sys.maxsize
        limit = int(given) if isinstance(given, float) else operator.index(given)
        if limit < 1:
            raise InputError(f"{self._prefix}: {name} must be at least 1, or None; not {given!r}")
        return min(limit, sys.maxsize)

    @property
    def paths(self) -> list[str]:
        """The shards' absolute paths or URLs, in order. Empty until they are published."""
        return [path.text for path in self._shards.paths]

    def write(self, record: Record, feature_lists: Mapping[str, Any] | None = None) -> None:
        """Append one record, as `TFRecordWriter.write` does."""
        plain = type(record) is bytes and feature_lists is None
        payload: Any = record if plain else payload_of(self._prefix, record, feature_lists)
        size = len(payload) + OVERHEAD
        with self._sink.lock:
            if self._records == self._max_records or (self._records and self._bytes + size > self._max_bytes):
                self._next_shard()
            try:
                held = self._sink.buffer.add(payload)
            except ValueError:
                raise self._sink.refusal() from None
            self._records += 1
            self._bytes += size
            if held >= DRAIN_BYTES:
                self._sink.drain()

    def write_batch(
        self, columns: Any, feature_lists: Mapping[str, Any] | None = None, *, on_null: OnNull = "raise"
    ) -> None:
        """Append one record for each row, as `TFRecordWriter.write_batch` does."""
        batch, row = batch_of(self._prefix, columns, feature_lists, on_null), 0
        with self._sink.lock:
            if self._sink.buffer.closed:
                raise self._sink.refusal()
            while row < batch.count:
                stop = min(batch.count, row + self._max_records - self._records)
                space = max(self._max_bytes - self._bytes, 0)
                frames, end = batch.frames(row, stop, min(space, DRAIN_BYTES), True)
                if end == row or (self._records and len(frames) > space):
                    self._next_shard()
                else:
                    self._sink.extend(frames)
                    self._records += end - row
                    self._bytes += len(frames)
                    row = end

    def close(self) -> None:
        """Publish and index the shards.

        Raises:
            InputError: No record would replace older ones, or another writer has published this prefix.
            OSError: A write failed. Or publishing did: the shards are then kept, and the message says where.
        """
        with self._sink.lock:
            was_open = not self.closed
            self._sink.close()
            if was_open and self._index:
                publish_index(IndexConfig.of(resolve(self._shards.paths), self._key), force=True)

    def _next_shard(self) -> None:
        self._sink.restart(self._shards.end_shard)
        self._bytes = self._records = 0
