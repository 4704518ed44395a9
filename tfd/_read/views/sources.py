"""The leaf that reads a user's own object."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.collate import tuple_like
from tfd._order.stream import RUN_BYTES, default_run_length
from tfd._read.table import Table
from tfd._read.views.failures import blame
from tfd._read.views.node import EpochSeed, Node, digest
from tfd._util.cancel import check_cancelled
from tfd._util.fork import reset_after_fork
from tfd.errors import InputError, SchemaError

if TYPE_CHECKING:
    from tfd._read.requests import Extents
    from tfd._read.views.node import Positions

_NO_KEYS = "A source of your own has no keys and no records. Ask a tfd.Dataset, before you combine them."
# Objects with these take a key or a column's number in brackets, not a sample's position.
_NOT_BY_POSITION = "keys", "__arrow_c_stream__"


class Source(Node):
    """Calls the object from one thread at a time: most are written for processes, and may share a file."""

    def __init__(self, source: Any, caller: str) -> None:
        self._has_batches, self._has_items = hasattr(source, "get_batch"), hasattr(source, "__getitem__")
        if (
            not (hasattr(source, "__len__") and (self._has_batches or self._has_items))
            or isinstance(source, (str, bytes))
            or any(hasattr(type(source), name) for name in _NOT_BY_POSITION)
        ):
            raise TypeError(
                f"{caller} reads a tfd.Dataset, or an object with __len__ and a get_batch or __getitem__ "
                f"that takes positions, not {type(source).__name__}."
            )
        self.source, self.length = source, len(source)
        self._new_lock()

    def _new_lock(self) -> None:
        self._lock = threading.RLock()
        reset_after_fork(self, Source._new_lock)

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.source, "A worker")

    def sample(self, position: int, epoch_seed: EpochSeed) -> Any:
        if not self._has_items:
            return super().sample(position, epoch_seed)
        check_cancelled()
        try:
            with self._lock:
                return self.source[position]
        except Exception as error:
            blame(error, self, position)
            raise

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        if self._has_items and not (self._has_batches and len(positions) > 1):
            return [self.sample(position, epoch_seed) for position in positions.tolist()]
        batch = self.batch(positions, epoch_seed)
        return [_row(batch, number) for number in range(len(positions))]

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        if not self._has_batches:
            return super().batch(positions, epoch_seed)
        if not len(positions):
            return {}
        try:
            with self._lock:
                batch = self.source.get_batch(np.array(positions))
        except Exception as error:
            blame(error, self, int(positions[0]), "the batch that starts with " * (len(positions) > 1))
            raise
        for column in _columns(batch):
            if not hasattr(column, "__len__") or len(column) != len(positions):
                raise InputError(
                    f"{type(self.source).__name__}.get_batch must return a row for each of {len(positions)} "
                    f"positions, in an array or a list, or in a dict or tuple of those. Not {column!r:.80}"
                )
        return batch

    def extents(
        self, positions: Positions, steps: Positions, epoch_seed: EpochSeed
    ) -> Iterator[tuple[Table, Extents]]:
        return iter(())

    def sample_bytes(self) -> int:
        """Unknown. This gives the stream order that a Sampler has for a plain length."""
        return RUN_BYTES // default_run_length(None)

    def origins(self, position: int) -> list[tuple[str, str]]:
        return [(f"the {type(self.source).__name__}", f"sample {position}")]

    def identity(self) -> str:
        return digest("source", self.length)

    def is_mapped(self) -> bool:
        return True

    def tables(self) -> list[Table]:
        return []

    def raw(self, position: int) -> bytes:
        raise SchemaError(_NO_KEYS)

    def keys(self, positions: Positions) -> list[str]:
        raise SchemaError(_NO_KEYS)

    def find(self, keys: list[Any]) -> Positions:
        raise SchemaError(_NO_KEYS)


def _columns(batch: Any) -> list[Any]:
    if not isinstance(batch, (Mapping, tuple)):
        return [batch]
    return [c for part in (batch.values() if isinstance(batch, Mapping) else batch) for c in _columns(part)]


def _row(batch: Any, number: int) -> Any:
    if isinstance(batch, Mapping):
        return {name: _row(column, number) for name, column in batch.items()}
    if isinstance(batch, tuple):
        return tuple_like(batch, [_row(column, number) for column in batch])
    return batch[number]
