"""Records in order, with no index."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from tfd import _core
from tfd._formats import TFRECORD
from tfd._index.config import IndexConfig
from tfd._index.neighbours import emptied_shards
from tfd._inputs.resolve import Inputs, resolve
from tfd._read.scan.planning import FileRange
from tfd._read.scan.reader import RangeReader
from tfd._storage.damage import OnCorrupt, Skipped
from tfd._storage.store import Location
from tfd._util.checks import check_choice
from tfd._util.resources import Closing


def _record_lists(
    paths: list[Location], verify: bool, skipped: Skipped | None
) -> Generator[list[bytes], None, None]:
    checked = False
    reader = RangeReader(0, verify=verify, on_damage=None if skipped is None else skipped.count)
    with contextlib.closing(reader.cursors([FileRange(path, 0) for path in paths])) as cursors:
        for cursor in cursors:
            if cursor.window.stream.size == 0 and not checked:
                checked = True
                for loss in emptied_shards(IndexConfig(tuple(sorted(paths)), TFRECORD)):
                    if skipped is None:
                        raise loss.error()
                    skipped.count(loss)
            for piece in cursor.pieces:
                yield _core.copy_spans(piece.data, piece.spans)


class RecordIterator(Closing, Iterator[bytes]):
    """What `read_records` returns. `skipped` counts the damage passed over so far."""

    def __init__(self, paths: list[Location], verify: bool, on_corrupt: OnCorrupt) -> None:
        self.skipped = Skipped()
        self._lists = _record_lists(paths, verify, self.skipped if on_corrupt == "skip" else None)
        self._records: Iterator[bytes] = itertools.chain.from_iterable(self._lists)

    def __next__(self) -> bytes:
        return next(self._records)

    def close(self) -> None:
        self._records = iter(())
        self._lists.close()


def read_records(
    inputs: Inputs,
    *,
    verify: bool = True,
    on_corrupt: OnCorrupt = "raise",
    fs: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> RecordIterator:
    """Iterate over the bytes of each record of some TFRecord files. Needs no index, and builds none.

    The arguments and errors are those of `read_tfrecords`.
    """
    check_choice("on_corrupt", on_corrupt, "raise", "skip")
    return RecordIterator(
        resolve(inputs, TFRECORD, one_split=True, fs=fs, storage_options=storage_options).paths,
        verify,
        on_corrupt,
    )
