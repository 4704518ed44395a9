"""Cuts an order into steps and ranks. Everything here is a pure function of a Cursor."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from tfd._order.shuffles import Order

if TYPE_CHECKING:
    from numpy.typing import NDArray

Remainder = Literal["drop", "pad", "keep"]


class Cursor(NamedTuple):
    """`position` samples of `epoch` are consumed, by all ranks together, in a run begun at `first_epoch`."""

    epoch: int = 0
    position: int = 0
    first_epoch: int = 0


class Schedule(NamedTuple):
    order: Order
    batch_size: int
    rank: int
    world_size: int
    remainder: Remainder
    epochs: int | None

    @property
    def stride(self) -> int:
        return self.batch_size * self.world_size

    def steps_left(self, position: int, everyone: bool = False) -> int:
        """This rank's steps in the rest of an epoch; or with `everyone`, the most that any rank has."""
        steps, rest = divmod(self.order.length - position, self.stride)
        if self.remainder == "keep" and not everyone:
            return steps + (rest > self.rank)
        return steps + (rest > 0 and self.remainder != "drop")

    def is_finished(self, cursor: Cursor) -> bool:
        return self.steps_left(cursor.position, everyone=True) == 0

    def next_epoch(self, cursor: Cursor) -> Cursor:
        """Where the next epoch starts. After a run's last, so does a new run."""
        epoch = cursor.epoch + 1
        done = self.epochs is not None and epoch >= cursor.first_epoch + self.epochs
        return Cursor(epoch, 0, epoch if done else cursor.first_epoch)

    def after(self, cursor: Cursor, steps: int = 1) -> Cursor:
        """The cursor after steps within its epoch. The last step consumes a dropped remainder too."""
        moved = cursor._replace(position=min(self.order.length, cursor.position + steps * self.stride))
        return moved._replace(position=self.order.length) if steps and self.is_finished(moved) else moved

    def steps(self, cursor: Cursor) -> Iterator[Cursor]:
        """The cursor before each of this rank's steps, to the end of the run."""
        while True:
            left = self.steps_left(cursor.position)
            for position in range(cursor.position, cursor.position + left * self.stride, self.stride):
                yield Cursor(cursor.epoch, position, cursor.first_epoch)
            cursor = self.next_epoch(cursor)
            if cursor.first_epoch == cursor.epoch:
                return

    def before_step(self, cursor: Cursor, step: int) -> Cursor | None:
        """Item `step` of `steps(cursor)`, or None."""
        left = self.steps_left(cursor.position)
        if step < left:
            return self.after(cursor, step)
        epochs, step = divmod(step - left, self.steps_left(0))
        epoch = cursor.epoch + 1 + epochs
        if self.epochs is not None and epoch >= cursor.first_epoch + self.epochs:
            return None
        return Cursor(epoch, step * self.stride, cursor.first_epoch)

    def turns(self, cursor: Cursor) -> NDArray[np.int64]:
        """This rank's places in the order at one step. Those past its length are padding."""
        start, size = cursor.position + self.rank * self.batch_size, self.batch_size
        left = self.order.length - cursor.position
        if self.remainder == "keep" and left < self.stride:
            size, extra = divmod(left, self.world_size)
            start = cursor.position + self.rank * size + min(self.rank, extra)
            size += self.rank < extra
        return np.arange(start, start + size, dtype=np.int64)

    def positions(self, cursor: Cursor) -> NDArray[np.int64]:
        turns = self.turns(cursor)
        return self.order.at(
            cursor.epoch, turns if turns[-1] < self.order.length else turns % self.order.length
        )

    def mask(self, cursor: Cursor) -> NDArray[np.bool_]:
        return self.turns(cursor) < self.order.length
