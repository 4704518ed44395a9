"""Shuffled batches, read ahead on threads."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tfd import _core
from tfd._features.ragged import Ragged
from tfd._order.resumable import DEFAULT_WINDOW, Resumable, Shuffle, make_schedule
from tfd._order.schedule import ReadPosition, Remainder
from tfd._read.advice import slow_order_advice
from tfd._read.planner import Planner
from tfd._read.views.node import EpochSeed
from tfd._read.windows import is_cached
from tfd._storage.damage import Damage, OnCorrupt, Skipped, damage_of
from tfd._storage.store import IoCounter, io_counter
from tfd._util.checks import at_least, check_choice
from tfd._util.machine import cpu_count, memory_bytes
from tfd._util.messages import warn
from tfd._util.threads import ordered_map
from tfd.dataset import Dataset
from tfd.errors import CorruptDataError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    _Read = tuple[Any, NDArray[np.bool_] | None, list[Damage]]  # A batch, its mask, and what was skipped.

__all__ = ["Loader"]

MASK_COLUMN = "__mask__"

_MOST_THREADS = 4
_SUBSTITUTE_TRIES = 1000
_LIGHT_BYTES = 256 << 10
_QUICK_SECONDS = 0.0003
_MOST_EXCESS_SECONDS = 0.05

_T = TypeVar("_T")


def _masked(batch: Any, mask: NDArray[np.bool_]) -> Any:
    if isinstance(batch, dict):
        return {**batch, MASK_COLUMN: mask}
    return (*batch, mask) if isinstance(batch, tuple) else (batch, mask)


def _row_counts(columns: Any) -> set[int]:
    """Return the lengths of the columns, at any depth."""
    if isinstance(columns, (dict, tuple)):
        return set().union(*map(_row_counts, columns.values() if isinstance(columns, dict) else columns))
    if isinstance(columns, (list, Ragged)):
        return {len(columns)}
    return set(tuple(getattr(columns, "shape", ()))[:1])


def _map_while_quick(load: Callable[[ReadPosition], _T], steps: Iterator[ReadPosition]) -> Iterator[_T]:
    """Load in the caller for as long as that costs about as little as a handover from a thread would."""
    excess = 0.0
    for progress in steps:
        began = time.thread_time()
        loaded = load(progress)
        excess = max(0.0, excess + time.thread_time() - began - _QUICK_SECONDS)
        yield loaded
        if excess > _MOST_EXCESS_SECONDS:
            return


class Loader(Resumable):
    """Iterates over this rank's batches of a dataset, as columns, in the order of a `Sampler`.

    Args:
        transform: Applied to each batch, on the threads.
        threads: By default one for each CPU, up to 4, and none for small batches that take under 0.3 ms and
            run no function of yours. With 0, batches are made in the caller.
        prefetch: How many more batches to prepare than there are threads.
        buffer_bytes: The most memory to read ahead into, when the data is not in the page cache. It never
            changes the order.
        on_corrupt: "skip" replaces a damaged record with another, warns, and counts it in `.skipped`.

    Raises:
        InputError: An argument is out of range, or the dataset is too small to give every rank a batch.

    The other arguments are those of `Sampler`. Under `remainder="pad"` or `on_corrupt="skip"`, a batch has a
    column `__mask__` that is false for padding and replacements. In a tuple, it is the last item.
    """

    def __init__(
        self,
        ds: Dataset,
        batch_size: int,
        *,
        shuffle: Shuffle = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: Remainder = "drop",
        block_size: int | None = None,
        window: int = DEFAULT_WINDOW,
        lanes: int | None = None,
        run_length: int | None = None,
        epochs: int | None = 1,
        transform: Callable[[Any], Any] | None = None,
        threads: int | None = None,
        prefetch: int = 2,
        buffer_bytes: int = 1 << 30,
        on_corrupt: OnCorrupt = "raise",
    ) -> None:
        if not isinstance(ds, Dataset):
            raise TypeError(f"Loader reads a tfd.Dataset, not {type(ds).__name__}. Sampler takes any length.")
        check_choice("on_corrupt", on_corrupt, "raise", "skip")
        schedule = make_schedule(
            len(ds),
            batch_size,
            sample_bytes=ds._node.sample_bytes(),
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world_size=world_size,
            remainder=remainder,
            block_size=block_size,
            window=window,
            lanes=lanes,
            run_length=run_length,
            epochs=epochs,
        )
        super().__init__(schedule, ds._node.identity())
        self.dataset = ds
        self.skipped = Skipped()
        self._transform = transform
        self._warned_of_mask = False
        self._threads = (
            min(cpu_count(), _MOST_THREADS) if threads is None else at_least("threads", threads, 0)
        )
        is_light = ds._node.sample_bytes() * self.batch_size <= _LIGHT_BYTES and not ds._node.is_mapped()
        self._may_skip_threads = threads is None and transform is None and is_light
        self._prefetch = at_least("prefetch", prefetch, 0)
        self._skips = on_corrupt == "skip"
        self._buffer_bytes = min(at_least("buffer_bytes", buffer_bytes, 0), memory_bytes() // 2)
        self._advised = False
        self._io = IoCounter()
        self._waited = 0.0

    def stats(self) -> dict[str, float]:
        """Return this loader's totals so far, on this rank.

        Returns:
            `requests` and `bytes_read`, which count repeated requests and what has been read ahead;
            `bytes_used`, the stored size of what went into batches, once inflated; and `wait_seconds`,
            the time that your loop waited for batches.
        """
        io = self._io
        return {
            "requests": io.requests,
            "bytes_read": io.bytes,
            "bytes_used": io.used,
            "wait_seconds": self._waited,
        }

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self._batches)

    def _batches(self, steps: Iterator[ReadPosition]) -> Generator[tuple[ReadPosition, Any], None, None]:
        while True:
            process, asked = os.getpid(), time.perf_counter()
            with contextlib.closing(self._loaded(steps)) as loaded:
                for progress, batch, losses in loaded:
                    for damage in losses:
                        self.skipped.count(damage)
                    self._waited += time.perf_counter() - asked
                    yield progress, batch
                    asked = time.perf_counter()
                    if os.getpid() != process:
                        # A fork leaves the threads behind, and the batches that they had begun.
                        steps = itertools.islice(self._schedule.steps(progress), 1, None)
                        break
                else:
                    return

    def _loaded(
        self, steps: Iterator[ReadPosition]
    ) -> Generator[tuple[ReadPosition, Any, list[Damage]], None, None]:
        if (first := next(steps, None)) is None:
            return
        planner = self._start_planner(first)
        load, ahead = functools.partial(self._load, planner), max(1, self._threads - 1 + self._prefetch)
        steps = itertools.chain([first], steps)
        with planner or contextlib.nullcontext():
            if self._may_skip_threads:
                yield from _map_while_quick(load, steps)
            yield from ordered_map(load, steps, self._threads, ahead)

    def _start_planner(self, start: ReadPosition) -> Planner | None:
        node, order = self.dataset._node, self._schedule.order
        if is_cached(node, order, start.epoch, 0, order.length):
            return None
        if not self._advised:
            self._advised = True
            if advice := slow_order_advice(node, self._schedule, max(1, self._buffer_bytes)):
                warn(advice)
        return Planner(node, self._schedule, start, self._buffer_bytes, self._io)

    def _load(
        self, planner: Planner | None, progress: ReadPosition
    ) -> tuple[ReadPosition, Any, list[Damage]]:
        if planner is None:
            batch, mask, losses = self._counted(_core.BatchReads([], {}), progress)
        else:
            with planner.reading(progress) as reads:
                batch, mask, losses = self._counted(reads, progress)
        if mask is not None:
            batch = _masked(batch, mask)
        if self._transform is not None:
            batch = self._transform(batch)
            if mask is not None and isinstance(batch, dict) and batch.get(MASK_COLUMN, mask) is mask:
                batch = self._masked_if_it_fits(batch, mask)
        return progress, batch, losses

    def _counted(self, reads: _core.BatchReads, progress: ReadPosition) -> _Read:
        previous_reads, previous_counter = _core.batch_reads.set(reads), io_counter.set(self._io)
        try:
            return self._read(progress)
        finally:
            _core.batch_reads.reset(previous_reads)
            io_counter.reset(previous_counter)
            self._io.add(reads.requests, reads.bytes_read, reads.bytes_used)

    def _read(self, progress: ReadPosition) -> _Read:
        schedule, node = self._schedule, self.dataset._node
        positions, epoch_seed = schedule.positions(progress), EpochSeed(schedule.order.seed, progress.epoch)
        mask = schedule.mask(progress) if self._skips or schedule.remainder == "pad" else None
        try:
            return node.batch(positions, epoch_seed), mask, []
        except CorruptDataError:
            if not self._skips or mask is None:
                raise
            found = [self._damage_at(position, epoch_seed) for position in positions.tolist()]
            intact = np.array([damage is None for damage in found])
            substitute = int(positions[intact][0]) if intact.any() else self._any_intact(progress, epoch_seed)
            if substitute is None:
                raise
            losses = [damage for damage, real in zip(found, mask, strict=True) if damage and real]
            return node.batch(np.where(intact, positions, substitute), epoch_seed), mask & intact, losses

    def _masked_if_it_fits(self, batch: dict[Any, Any], mask: NDArray[np.bool_]) -> Any:
        """Add the mask to a transform's result, unless the transform changed the number of rows."""
        columns = {name: column for name, column in batch.items() if name != MASK_COLUMN}
        counts = _row_counts(columns)
        if not counts or len(mask) in counts:
            return batch if MASK_COLUMN in batch else _masked(batch, mask)
        if not mask.all() and not self._warned_of_mask:
            self._warned_of_mask = True
            warn(
                f"The transform changed a batch's {len(mask)} rows to {min(counts)}, so the batch has no "
                f"{MASK_COLUMN} and its padding counts as data. Have the transform drop the rows where "
                "the mask is false, or return a mask for the new rows."
            )
        return columns

    def _damage_at(self, position: int, epoch_seed: EpochSeed) -> Damage | None:
        try:
            self.dataset._node.sample(position, epoch_seed)
        except CorruptDataError as error:
            return damage_of(error)
        return None

    def _any_intact(self, progress: ReadPosition, epoch_seed: EpochSeed) -> int | None:
        """Find an intact sample anywhere, for a batch that has none."""
        length = self._schedule.order.length
        spread = range(progress.position, progress.position + length, -(-length // _SUBSTITUTE_TRIES))
        return next((at % length for at in spread if self._damage_at(at % length, epoch_seed) is None), None)
