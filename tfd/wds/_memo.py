"""Stages that keep the samples of their first whole pass, apart for each rank and worker."""

from __future__ import annotations

import copy
import itertools
import os
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from tfd._util.imports import require_extra
from tfd.errors import InputError
from tfd.wds._base import PipelineStage
from tfd.wds.utils import pytorch_worker_info


def _shallow_copy(sample: Any) -> Any:
    """Copy a sample's container, since stages such as `map_dict` change it in place."""
    return copy.copy(sample) if isinstance(sample, (dict, list)) else sample


class Cached(PipelineStage):
    """Keeps samples in memory. Worker processes keep theirs only if they persist."""

    def __init__(self) -> None:
        self._kept: dict[tuple[int, ...], list[Any]] = {}

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        reader, samples = pytorch_worker_info(), []
        if reader in self._kept:
            yield from map(_shallow_copy, self._kept[reader])
            return
        for sample in source:
            samples.append(_shallow_copy(sample))
            yield sample
        self._kept[reader] = samples


class LMDBCached(PipelineStage):
    """Keeps samples in the LMDB database `fname`, whose name gets a suffix if there are several readers.

    Args:
        map_size: The most bytes that the database may take.
        pickler: Has `dumps` and `loads`. With `pickle`, whoever can write the database can run code.
        chunksize: How many samples are written at once.
    """

    def __init__(
        self,
        fname: str | os.PathLike[str],
        map_size: float = 1e12,
        pickler: Any = pickle,
        chunksize: int = 500,
    ) -> None:
        self.fname, self.map_size, self.chunksize = os.fspath(fname), int(map_size), chunksize
        self._dumps, self._loads = pickler.dumps, pickler.loads

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        rank, ranks, worker, workers = pytorch_worker_info()
        path = self.fname if ranks == workers == 1 else f"{self.fname}-{rank}of{ranks}-{worker}of{workers}"
        with require_extra("lmdb", "lmdb", "LMDBCached").open(path, map_size=self.map_size) as database:
            with database.begin() as reading:
                if reading.get(b"_") is not None:  # Written last, so the pass was whole.
                    values = (reading.get(b"%d" % number) for number in itertools.count())
                    yield from map(self._loads, iter(values.__next__, None))
                    return
            yield from self._fill(database, source)

    def _fill(self, database: Any, source: Iterable[Any]) -> Iterator[Any]:
        def store(rows: list[tuple[bytes, bytes]]) -> None:
            with database.begin(write=True) as writing:
                writing.cursor().putmulti(rows)
            rows.clear()

        with database.begin(write=True) as writing:
            if writing.get(b"_tfd") is None and writing.cursor().first():
                raise InputError(f"{database.path()} holds other data. Give LMDBCached a new name.")
            writing.put(b"_tfd", b"1")
            number = 0
            while writing.delete(b"%d" % number):  # What an unfinished pass left.
                number += 1
        rows = []
        for number, sample in enumerate(source):
            rows.append((b"%d" % number, self._dumps(sample)))
            if len(rows) >= self.chunksize:
                store(rows)
            yield sample
        store([*rows, (b"_", b"1")])
