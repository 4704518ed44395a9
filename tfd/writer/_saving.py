"""Writes a view as a set of shards. A Loader reads ahead, and runs the view's functions."""

from __future__ import annotations

import bisect
import contextlib
import tarfile
from typing import Any

from tfd._formats import TAR
from tfd._read.tables.tar import TarTable
from tfd._util.checks import check_choice
from tfd._util.progress import Progress
from tfd.dataset import Dataset
from tfd.errors import SchemaError
from tfd.loader import in_order
from tfd.writer._encoded import Encoded, Members, is_stored
from tfd.writer._members import DEFAULT_MTIME, MemberEncoder
from tfd.writer.sharded import ShardedWriter

# They must not depend on `workers`, which seed the global generators for each batch.
_BATCH_BYTES, _BATCH_RECORDS, _BATCH_COMPUTED = 1 << 20, 4096, 64


class ViewWriter(ShardedWriter):
    """`counts` has the records of each full shard, and `total` the bytes of all."""

    encoded = Encoded

    def save(self, ds: Dataset, workers: int) -> list[str]:
        view, known = ds._view, ds._view.description
        self.counts: list[int] = []
        self.total = 0
        is_copy = is_stored(view)
        with self, Progress("Writing", view.length, " samples") as progress:
            self._shards.refuse_to_replace([path for table in known.tables for path in table.config.paths])
            most = _BATCH_RECORDS if is_copy else _BATCH_COMPUTED
            size = known.batch_size(_BATCH_BYTES, most)
            if view.length:
                encoded = Dataset._of(ds, self.encoded(view, ds._context, self._prefix))
                threads = 0 if known.is_mapped else 1 if is_copy else None
                loader = in_order(encoded, size, threads, workers)
                with loader, contextlib.closing(iter(loader)) as batches:  # type: ignore[type-var]
                    for batch in batches:
                        progress.add(self._append(batch))
            self._finish()
        return self.paths

    def _append(self, batch: Any) -> int:
        """Write whole records, given with their offsets, and return their number."""
        (data, offsets), row = batch, 0
        while row < (count := len(offsets) - 1):
            room = min(self._max_bytes - self._bytes, len(data))
            fits = bisect.bisect(offsets, offsets[row] + room) - 1  # NumPy would give up the GIL.
            stop = min(max(fits, row + (not self._records)), row + self._max_records - self._records)
            if stop == row:
                self.counts.append(self._records)
                self._next_shard()
                continue
            self._sink.write(piece := memoryview(data)[offsets[row] : offsets[stop]])
            self._records, self._bytes, row = self._records + stop - row, self._bytes + len(piece), stop
        self.total += len(data)
        return count

    def _finish(self) -> None:
        """Called once every record is written, before publishing."""


class _TarWriter(ViewWriter):
    encoded, _extension, _ending = Members, ".tar", bytes(2 * tarfile.BLOCKSIZE)
    last_dot = False
    _keys: set[str]  # Of the current shard, in which readers gather a key's members wherever they are.

    def _append(self, batch: Any) -> int:
        owner = tarfile.TarInfo()
        owner.mtime = DEFAULT_MTIME
        encoder = MemberEncoder(self._prefix, False, True, owner, None)
        encoder.last_dot = self.last_dot
        for sample in batch:
            if self._records and sample["__key__"] in self._keys:
                raise SchemaError(
                    f"{self._prefix}: two samples have the key {sample['__key__']!r}, and a tar would make "
                    'one of them. Pass format="tfrecord" to keep both, or write ds.unique().'
                )
            data = b"".join(encoder.encode(sample)[0])
            super()._append((data, [0, len(data)]))
            if self._records == 1:
                self._keys = set()
            self._keys.add(sample["__key__"])
        return len(batch)


def save(ds: Dataset, prefix: Any, format: str | None, workers: int, options: dict[str, Any]) -> list[str]:
    check_choice("format", format, None, "tfrecord", "tar")
    first = ds._view.description.tables[0].config if is_stored(ds._view) else None
    if format == "tar" or (format is None and is_stored(ds._view, TarTable)):
        writer = _TarWriter(prefix, **options)
        writer.last_dot = any(table.access.key_rule == "last_dot" for table in ds._view.description.tables)
        return writer.save(ds, workers)
    if first and first.key and first.format is not TAR:
        options = {"key": first.key, **options}
    return ViewWriter(prefix, **options).save(ds, workers)
