"""Shuffled batches, read ahead on threads."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.ragged import Ragged
from tfd._order.resumable import DEFAULT_WINDOW, Resumable, make_schedule
from tfd._order.schedule import Progress, Remainder
from tfd._read.views.node import Draw, sample_bytes
from tfd._storage.damage import Damage, OnCorrupt, Skipped, damage_of
from tfd._util.checks import at_least, check_choice
from tfd._util.machine import cpu_count, memory_bytes
from tfd._util.messages import warn
from tfd._util.threads import ordered_map
from tfd.dataset import Dataset
from tfd.errors import CorruptDataError

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["Loader"]

MASK_COLUMN = "__mask__"

_MOST_THREADS = 4
_STAND_IN_TRIES = 1000
_SHARED_READ = 16 << 10


def _masked(batch: Any, mask: NDArray[np.bool_]) -> Any:
    if isinstance(batch, dict):
        return {**batch, MASK_COLUMN: mask}
    return (*batch, mask) if isinstance(batch, tuple) else (batch, mask)


def _row_counts(columns: Any) -> set[int]:
    """The lengths of the columns, at any depth."""
    if isinstance(columns, (dict, tuple)):
        return set().union(*map(_row_counts, columns.values() if isinstance(columns, dict) else columns))
    if isinstance(columns, (list, Ragged)):
        return {len(columns)}
    return set(tuple(getattr(columns, "shape", ()))[:1])


class Loader(Resumable):
    """Iterates over this rank's batches of a dataset, as columns, in the order of a `Sampler`.

    Args:
        transform: Applied to each batch, on the threads.
        threads: By default one for each CPU, up to 4. With 0, all work is done in the caller.
        prefetch: How many more batches to prepare than there are threads.
        on_corrupt: "skip" puts a stand-in where a record is damaged, with a warning, and counts it in
            `.skipped`.

    The other arguments are those of `Sampler`. Under `remainder="pad"` or `on_corrupt="skip"`, a batch has a
    column `__mask__` that is false for padding and stand-ins. In a tuple, it is the last item.
    """

    def __init__(
        self,
        ds: Dataset,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: Remainder = "drop",
        block_size: int | None = None,
        window: int = DEFAULT_WINDOW,
        epochs: int | None = 1,
        transform: Callable[[Any], Any] | None = None,
        threads: int | None = None,
        prefetch: int = 2,
        on_corrupt: OnCorrupt = "raise",
    ) -> None:
        if not isinstance(ds, Dataset):
            raise TypeError(f"Loader reads a tfd.Dataset, not {type(ds).__name__}. Sampler takes any length.")
        check_choice("on_corrupt", on_corrupt, "raise", "skip")
        schedule = make_schedule(
            len(ds),
            batch_size,
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world_size=world_size,
            remainder=remainder,
            block_size=block_size,
            window=window,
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
        self._prefetch = at_least("prefetch", prefetch, 0)
        self._skips = on_corrupt == "skip"
        self._reads_blocks = shuffle and block_size is not None and self._whole_blocks_pay()

    def _whole_blocks_pay(self) -> bool:
        """Asking for whole blocks pays if the cache holds them, and if little of them is for other ranks."""
        size = sample_bytes(self.dataset._node)
        fits = self._schedule.order.window_length * size < memory_bytes() // 8
        return fits and (self.world_size == 1 or self.world_size * size <= _SHARED_READ)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self._batches)

    def _batches(self, steps: Iterator[Progress]) -> Generator[tuple[Progress, Any], None, None]:
        while True:
            process = os.getpid()
            with contextlib.closing(self._loaded(steps)) as loaded:
                for cursor, batch, losses in loaded:
                    for damage in losses:
                        self.skipped.count(damage)
                    yield cursor, batch
                    if os.getpid() != process:
                        # A fork leaves the threads behind, and the batches that they had begun.
                        steps = itertools.islice(self._schedule.steps(cursor), 1, None)
                        break
                else:
                    return

    def _loaded(self, steps: Iterator[Progress]) -> Generator[tuple[Progress, Any, list[Damage]], None, None]:
        if self._reads_blocks:
            steps = self._reading_blocks(steps)
        if not self._threads:
            # Not `map`, which would take a StopIteration from the transform for the end of the epoch.
            return (self._load(cursor) for cursor in steps)
        return ordered_map(self._load, steps, self._threads, max(1, self._threads - 1 + self._prefetch))

    def _reading_blocks(self, steps: Iterator[Progress]) -> Iterator[Progress]:
        """Have each window's blocks read in long runs as the steps reach it."""
        order, reached = self._schedule.order, (-1, -1)
        for cursor in steps:
            last = (
                min(order.length - 1, cursor.position + self._schedule.global_batch_size - 1)
                // order.window_length
            )
            first = reached[1] + 1 if reached[0] == cursor.epoch else cursor.position // order.window_length
            reached = cursor.epoch, last
            if first <= last:
                turns = np.arange(
                    first * order.window_length, min(order.length, (last + 1) * order.window_length)
                )
                self.dataset._node.will_need(order.shuffle_blocks(cursor.epoch, turns))
            yield cursor

    def _load(self, cursor: Progress) -> tuple[Progress, Any, list[Damage]]:
        schedule, node = self._schedule, self.dataset._node
        positions, draw = schedule.positions(cursor), Draw(schedule.order.seed, cursor.epoch)
        mask = schedule.mask(cursor) if self._skips or schedule.remainder == "pad" else None
        losses: list[Damage] = []
        try:
            batch = node.batch(positions, draw)
        except CorruptDataError:
            if not self._skips or mask is None:
                raise
            found = [self._damage_at(position, draw) for position in positions.tolist()]
            sound = np.array([damage is None for damage in found])
            losses = [damage for damage, real in zip(found, mask, strict=True) if damage and real]
            stand_in = int(positions[sound][0]) if sound.any() else self._stand_in(cursor, draw)
            if stand_in is None:
                raise
            batch, mask = node.batch(np.where(sound, positions, stand_in), draw), mask & sound
        if mask is not None:
            batch = _masked(batch, mask)
        if self._transform is not None:
            batch = self._transform(batch)
            if mask is not None and isinstance(batch, dict) and batch.get(MASK_COLUMN, mask) is mask:
                batch = self._masked_if_it_fits(batch, mask)
        return cursor, batch, losses

    def _masked_if_it_fits(self, batch: dict[Any, Any], mask: NDArray[np.bool_]) -> Any:
        """A transform's result with the mask, or without it if the transform changed the number of rows."""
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

    def _damage_at(self, position: int, draw: Draw) -> Damage | None:
        try:
            self.dataset._node.sample(position, draw)
        except CorruptDataError as error:
            return damage_of(error)
        return None

    def _stand_in(self, cursor: Progress, draw: Draw) -> int | None:
        """A sound sample from anywhere, for a batch that has none."""
        length = self._schedule.order.length
        spread = range(cursor.position, cursor.position + length, -(-length // _STAND_IN_TRIES))
        return next((at % length for at in spread if self._damage_at(at % length, draw) is None), None)
