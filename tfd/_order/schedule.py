"""Divides an order into steps and among ranks. Everything here is a pure function of a `ReadPosition`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from tfd._order.order import Order, ReadPosition, Share

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._order.order import Positions

Remainder = Literal["drop", "pad", "keep", "spread"]

_AHEAD = 8192  # Samples.
_NEAR_STEPS = 32


class Schedule(NamedTuple):
    """One rank's batches over a run of `epochs` epochs. None means that the run never ends."""

    order: Order
    batch_size: int
    rank: int
    world_size: int
    remainder: Remainder
    epochs: int | None

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.world_size

    def steps_left(self, position: int) -> int:
        """Count this rank's steps from `position` to the end of an epoch."""
        steps, rest = divmod(self.order.length - position, self.global_batch_size)
        if self.remainder == "keep":
            return steps + (rest > self._rank_offset(position))
        return steps + (rest >= self._least_step or self.is_short(position))

    def steps_in_loop(self) -> int:
        if self.epochs is None:
            raise TypeError("with epochs=None there is no end, and so no length")
        return self.steps_left(0) * self.epochs

    @property
    def _least_step(self) -> int:
        """The fewest samples that make a step of their own."""
        if self.remainder == "drop":
            return self.global_batch_size
        return self.world_size if self.remainder == "spread" and not self.order.budget else 1

    def _rank_offset(self, position: int) -> int:
        """Return this rank's place in a step."""
        return (self.rank - position) % self.world_size if self.order.is_strided else self.rank

    def is_finished(self, progress: ReadPosition) -> bool:
        """Return whether no rank has a step left in the epoch."""
        return self.order.length - progress.position < self._least_step and not self.is_short(
            progress.position
        )

    def is_short(self, position: int) -> bool:
        """Return whether "spread" has fewer samples left than ranks, after resuming on more. It then pads."""
        return self.remainder == "spread" and 0 < self.order.length - position < self.world_size

    def must_pad(self, progress: ReadPosition) -> bool:
        """Return whether a step has too few samples for the ranks, and so is padded under any remainder."""
        if self.order.base is self.order:
            return self.is_short(progress.position)
        return not self.mask(progress).all()

    def next_epoch(self, progress: ReadPosition) -> ReadPosition:
        """Return the start of the next epoch. After a run's last epoch, that starts a new run."""
        epoch = progress.epoch + 1
        done = self.epochs is not None and epoch >= progress.first_epoch + self.epochs
        return ReadPosition(epoch, 0, epoch if done else progress.first_epoch)

    def after(self, progress: ReadPosition, steps: int = 1) -> ReadPosition:
        """Advance by `steps` within the epoch. The last step also consumes a dropped remainder."""
        (epoch, position, first_epoch), length, size = progress, self.order.length, self.global_batch_size
        position += steps * size
        if (left := length - position) < size and left < (self._least_step if steps else 0):
            position = length
        return ReadPosition(epoch, position, first_epoch)

    def steps(self, progress: ReadPosition) -> Iterator[ReadPosition]:
        """Yield the progress before each of this rank's steps, to the end of the run."""
        while True:
            left = self.steps_left(progress.position)
            for position in range(
                progress.position, progress.position + left * self.global_batch_size, self.global_batch_size
            ):
                yield ReadPosition(progress.epoch, position, progress.first_epoch)
            progress = self.next_epoch(progress)
            if progress.first_epoch == progress.epoch:
                return

    def before_step(self, progress: ReadPosition, step: int) -> ReadPosition | None:
        """Compute item `step` of `steps(progress)`. Return None if the run ends before it."""
        left = self.steps_left(progress.position)
        if step < left:
            return self.after(progress, step)
        epochs, step = divmod(step - left, self.steps_left(0))
        epoch = progress.epoch + 1 + epochs
        if self.epochs is not None and epoch >= progress.first_epoch + self.epochs:
            return None
        return ReadPosition(epoch, step * self.global_batch_size, progress.first_epoch)

    def indices(self, progress: ReadPosition) -> Positions:
        """Return this rank's indices into the epoch's order for one step. Those past its end are padding."""
        left = self.world_size if self.is_short(progress.position) else self.order.length - progress.position
        takes_rest = self.remainder in ("keep", "spread") and left < self.global_batch_size + self._least_step
        if self.order.is_strided:
            size = left if takes_rest else self.global_batch_size
            start = progress.position + self._rank_offset(progress.position)
            return np.arange(start, progress.position + size, self.world_size, dtype=np.int64)
        start, size = progress.position + self.rank * self.batch_size, self.batch_size
        if takes_rest:
            size, extra = divmod(left, self.world_size)
            start = progress.position + self.rank * size + min(self.rank, extra)
            if self.rank < extra:
                size += 1
        return np.arange(start, start + size, dtype=np.int64)

    def _share(self, epoch: int, start: int, stop: int) -> Share | None:
        """Return this rank's part of the steps between two indices, if those differ in size."""
        if not self.order.has_shares:
            return None
        return self.order.share(epoch, np.arange(start, stop, self.global_batch_size), self.rank)

    def stretch(
        self, epoch: int, origin: int, start: int, stop: int
    ) -> tuple[Positions, Positions, Positions | None]:
        """Return this rank's positions between two indices, their steps from `origin`, and their draws."""
        if share := self._share(epoch, origin, stop):
            return share.positions, (share.steps - origin) // self.global_batch_size, share.draws
        starts = np.arange(0, stop - origin, self.global_batch_size)
        indices = starts[:, None] + self.indices(ReadPosition(epoch, origin))
        inside = (indices >= start) & (indices < stop)
        indices, steps = indices[inside], np.repeat(np.arange(len(starts)), inside.sum(axis=1))
        return self.order.at(epoch, indices), steps, indices + 1 if self.order.has_draws else None

    def samples_per_epoch(self) -> int:
        """Count what this rank's batches hold in a whole epoch, with any padding."""
        if share := self._share(0, 0, self.steps_left(0) * self.global_batch_size):
            return len(share.positions)
        steps = self.steps_left(0) - 1
        return steps * self.batch_size + len(self.indices(self.after(ReadPosition(), steps)))

    def draws(self, progress: ReadPosition) -> Positions | None:
        """Under weights, number the draws of this rank's batch from 1, among all of the epoch's."""
        if self.order.has_draws and (share := self._share(*progress[:2], progress.position + 1)):
            return share.draws
        return self.indices(progress) + 1 if self.order.has_draws else None

    def positions(self, progress: ReadPosition) -> Positions:
        """Return the dataset positions of this rank's batch for one step."""
        if share := self._share(progress.epoch, progress.position, progress.position + 1):
            return share.positions
        indices = self.indices(progress)
        if indices[-1] >= self.order.length:
            indices %= self.order.length  # Padding repeats the start of the epoch.
        return self.order.at(progress.epoch, indices)

    def spares(self, progress: ReadPosition) -> Iterator[Positions]:
        """Yield positions that may replace the failed samples of a step, from the same bucket.

        The first are those of this rank's next steps, which are read ahead anyway. Later ones are further on.
        """
        if self.order.base is not self.order:
            yield from self.order.spares(progress.epoch, progress.position, self.rank)
            return
        indices, size = self.indices(progress), self.global_batch_size
        steps = -(-self.order.length // size)
        for ahead in [
            *range(1, min(steps, _NEAR_STEPS)),
            *(_NEAR_STEPS << n for n in range((steps // _NEAR_STEPS).bit_length())),
        ]:
            yield self.order.later(progress.epoch, indices, ahead * size)

    def mask(self, progress: ReadPosition) -> NDArray[np.bool_]:
        """Return a mask of that batch, false for padding."""
        if share := self._share(progress.epoch, progress.position, progress.position + 1):
            return share.mask
        return self.indices(progress) < self.order.length


class PositionsAhead:
    """A schedule's `positions`, computed for many steps at once, which is far cheaper for small batches."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._size = schedule, schedule.global_batch_size
        self._steps = 0 if schedule.order.has_shares else _AHEAD // schedule.batch_size
        self._known = -1, 0, np.empty((0, 0), np.int64)  # An epoch, an index in it, and the steps from there.

    def __call__(self, progress: ReadPosition) -> Positions:
        (epoch, start, rows), schedule = self._known, self._schedule
        step = (progress.position - start) // self._size
        if epoch == progress.epoch and 0 <= step < len(rows):
            return rows[step, :]
        steps = min(self._steps, schedule.steps_left(progress.position) - 1)  # The last may differ in size.
        if steps < 2 or (progress.epoch, progress.position) < (epoch, start):
            return schedule.positions(progress)
        indices = np.arange(steps)[:, None] * self._size + schedule.indices(progress)
        rows = schedule.order.at(progress.epoch, indices.ravel()).reshape(steps, -1)
        self._known = progress.epoch, progress.position, rows
        return rows[0, :]
