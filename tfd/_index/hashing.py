"""Builds a table's hash slots, one partition at a time.

Runs of rows are hashed and grouped by partition. For a large table they wait in temporary files, and come
back a band of partitions at a time. A file that has been read leaves its disk space and cache to the slots.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from tfd import _core
from tfd._index.container import ContainerWriter
from tfd._index.layout import SAMPLE_SECTIONS
from tfd._storage.store import TEMP_SUFFIX
from tfd._util.resources import Closing
from tfd._util.threads import ordered_map
from tfd.errors import Error

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PARTITION_ROWS = 1 << 16
_ROWS_IN_MEMORY = 1 << 22
_BAND_ROWS = 1 << 21
_FILES = 8
_SHORTEST_RUN, _LONGEST_RUN = 1 << 17, 1 << 20
_ITEM = _core.HASHED.itemsize


class _Runs(Closing):
    """The hashed rows of a range of partitions: in memory, or with a `folder`, in a nameless file there."""

    def __init__(self, folder: str | None, first: int, last: int) -> None:
        self._own = slice(first, last + 1)
        self._file: BinaryIO | None = None
        if folder is not None:
            self._file = tempfile.TemporaryFile(dir=folder, prefix=".", suffix=TEMP_SUFFIX)  # noqa: SIM115
        self._runs: list[Any] = []  # Arrays, or offsets in the file.
        self._bounds: list[NDArray[np.int32]] = []
        self.sizes: Any = 0  # Of the partitions.

    def add(self, hashed: NDArray[Any], bounds: NDArray[np.int64]) -> None:
        bounds = bounds[self._own]
        hashed = hashed[bounds[0] : bounds[-1]]
        self._bounds.append((bounds - bounds[0]).astype(np.int32))
        self.sizes += np.diff(bounds)
        if self._file is None:
            self._runs.append(hashed.view(np.uint8))
        else:
            self._runs.append(self._file.tell())
            self._file.write(hashed.view(np.uint8).data)
            self._file.flush()

    def _read(self, run: int, first: int, last: int) -> NDArray[np.uint8]:
        start, stop = int(self._bounds[run][first]) * _ITEM, int(self._bounds[run][last]) * _ITEM
        if self._file is None:
            part: NDArray[np.uint8] = self._runs[run][start:stop]
            return part
        return np.frombuffer(os.pread(self._file.fileno(), stop - start, self._runs[run] + start), np.uint8)

    def partitions(self) -> Iterator[tuple[int, Iterable[NDArray[np.uint8]]]]:
        """Yield each partition's size, and its rows in order of position, in one or more arrays."""
        runs, ends, first = range(len(self._runs)), np.cumsum(self.sizes), 0
        while runs and first < len(ends):
            last = int(np.searchsorted(ends, ends[first] - self.sizes[first] + _BAND_ROWS, "right"))
            if last == first:  # One key is repeated very often.
                yield int(self.sizes[first]), (self._read(run, first, first + 1) for run in runs)
                first += 1
                continue
            band = [self._read(run, first, last) for run in runs]
            cuts = [((bounds[first : last + 1] - bounds[first]) * _ITEM).tolist() for bounds in self._bounds]
            for at in range(last - first):
                pieces = [data[cut[at] : cut[at + 1]] for data, cut in zip(band, cuts, strict=True)]
                yield int(self.sizes[first + at]), [np.concatenate(pieces)]
            first = last

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def add_slots(
    out: ContainerWriter, prefix: str, shard_count: int, threads: int, folder: str
) -> dict[str, int]:
    """Add the slots of the table whose rows and keys are written. Returns its counts."""
    spans = [out.sections[prefix + name] for name in ("rows", "keys", "keys.starts")]
    tar_spans = [out.sections[prefix + name] for name in SAMPLE_SECTIONS if prefix + name in out.sections]
    rows = spans[0][1] // _core.ROW.itemsize
    keyed_rows = rows if spans[1][1] else 0
    partitions = -(-keyed_rows // _PARTITION_ROWS)
    step = min(max(_SHORTEST_RUN, rows // 64), _LONGEST_RUN)
    repeats, hidden, starts = np.zeros(-(-rows // 8), np.uint8), np.zeros(shard_count, np.uint64), [0]
    mapping = out.mapper()

    def hash_run(start: int) -> tuple[NDArray[Any], NDArray[np.int64]]:
        # A mapping for each run, so that the pages of finished runs leave this process.
        table = _core.KeyTable(mapping(), *spans)
        samples = _core.Samples(table, _core.Shards([], False, 0), *tar_spans) if tar_spans else None
        return _core.hash_rows(table, samples, start, min(rows, start + step), partitions)

    def fill(size: int, groups: Iterable[NDArray[np.uint8]]) -> NDArray[Any]:
        # Only a much repeated key makes a partition this large, and it needs but one slot.
        slots = np.zeros(min(size, 4 * _PARTITION_ROWS) * 4 // 3 + 1, _core.SLOT)
        table = _core.KeyTable(mapping(), *spans)
        for group in groups:
            if not _core.fill_slots(table, slots.view(np.uint64), group, partitions, repeats, hidden):
                raise Error("These keys collide far more than chance allows. Choose another key feature.")
        starts.append(starts[-1] + len(slots))
        return slots

    def filled() -> Iterator[NDArray[Any]]:
        for runs in stripes:
            with runs:
                yield from itertools.starmap(fill, runs.partitions())

    spill, files = (folder, min(_FILES, partitions)) if keyed_rows > _ROWS_IN_MEMORY else (None, 1)
    cuts = itertools.pairwise(partitions * number // files for number in range(files + 1))
    threads = min(threads, keyed_rows // step)
    with contextlib.ExitStack() as stack:
        stripes = [stack.enter_context(_Runs(spill, *cut)) for cut in cuts]
        for hashed, bounds in ordered_map(hash_run, range(0, keyed_rows, step), threads, threads):
            for runs in stripes:
                runs.add(hashed, bounds)
        out.add(prefix + "slots", filled())
    out.add(prefix + "partitions", [np.array(starts, "<u8")])
    keyed, repeated = sum(int(np.sum(runs.sizes)) for runs in stripes), int(hidden.sum())
    if repeated:
        out.add(prefix + "repeats", [repeats])
        out.add(prefix + "hidden", [hidden])
    return {"rows": rows, "keyed": keyed, "distinct": keyed - repeated}
