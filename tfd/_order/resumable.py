"""The state that Sampler and Loader share: how far the consumer has come."""

from __future__ import annotations

import operator
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, TypeVar

from tfd._order import ranks
from tfd._order.schedule import Cursor, Remainder, Schedule
from tfd._order.shuffles import Order
from tfd._util.checks import at_least, check_choice
from tfd.errors import InputError

STATE_VERSION = 1
DEFAULT_WINDOW = 64

_T = TypeVar("_T")


def make_schedule(
    length: int,
    batch_size: int,
    *,
    shuffle: bool,
    seed: int,
    rank: int | None,
    world_size: int | None,
    remainder: Remainder,
    block_size: int | None,
    window: int,
    epochs: int | None,
) -> Schedule:
    check_choice("remainder", remainder, "drop", "pad", "keep")
    if not hasattr(seed, "__index__"):
        raise InputError(f"seed must be a whole number, the same on every rank, not {seed!r}")
    blocks = None if block_size is None else at_least("block_size", block_size, 1)
    order = Order(length, bool(shuffle), operator.index(seed), blocks, at_least("window", window, 1))
    count = None if epochs is None else at_least("epochs", epochs, 1)
    size = at_least("batch_size", batch_size, 1)
    schedule = Schedule(order, size, *ranks.place(rank, world_size), remainder, count)
    if length == 0:
        raise InputError("The dataset is empty, so there is nothing to sample. Check its inputs.")
    if schedule.is_finished(Cursor()):
        raise InputError(
            f"The dataset has {length} samples, fewer than one global batch of {schedule.stride} "
            f"(batch_size {size} × {schedule.world_size} ranks), so every epoch would be empty. "
            'Use a smaller batch_size, or remainder="pad" or "keep".'
        )
    if remainder == "keep" and length < schedule.world_size:
        raise InputError(
            f"The dataset has {length} samples for {schedule.world_size} ranks, so every epoch would be "
            'empty on some. Use remainder="pad".'
        )
    return schedule


class Resumable:
    def __init__(self, schedule: Schedule, dataset: str | None) -> None:
        self._schedule = schedule
        self._dataset = dataset
        self._cursor = Cursor()
        self._origin = Cursor()  # Where the latest iteration began.
        self._restored = False  # Whether the cursor is as load_state_dict left it.
        self._pinned = False  # Whether set_epoch asked for the restored epoch, even if nothing is left of it.
        self._moves = 0  # Tells an iteration that the cursor was moved under it.

    @property
    def batch_size(self) -> int:
        """Per rank."""
        return self._schedule.batch_size

    @property
    def rank(self) -> int:
        return self._schedule.rank

    @property
    def world_size(self) -> int:
        return self._schedule.world_size

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch; between iterations, of the next one."""
        return (self._start() if self._restored else self._cursor).epoch

    def __len__(self) -> int:
        """The steps in a whole iteration, however many have been taken."""
        if self._schedule.epochs is None:
            raise TypeError("with epochs=None there is no end, and so no length")
        return self._schedule.steps_left(0) * self._schedule.epochs

    def __bool__(self) -> bool:
        return True

    def _start(self) -> Cursor:
        finished = self._schedule.is_finished(self._cursor) and not self._pinned
        return self._schedule.next_epoch(self._cursor) if finished else self._cursor

    def _move(self, cursor: Cursor, restored: bool = False, pinned: bool = False) -> None:
        self._cursor, self._restored, self._pinned = cursor, restored, pinned
        self._origin = self._start()
        self._moves += 1

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Just after `load_state_dict`, the restored epoch keeps its place."""
        epoch = at_least("epoch", epoch, 0)
        if self._restored and epoch == self._cursor.epoch:
            self._move(self._cursor, restored=True, pinned=True)
        elif self._restored and epoch == self._schedule.next_epoch(self._cursor).epoch:
            self._move(self._schedule.next_epoch(self._cursor))  # The restored run still ends where it would.
        else:
            self._move(Cursor(epoch, 0, epoch))

    def _iterate(
        self, produce: Callable[[Iterator[Cursor]], Generator[tuple[Cursor, _T], None, None]]
    ) -> Generator[_T, None, None]:
        """`produce` makes each step's item, as far ahead as it likes. A step counts once handed over."""
        self._origin = self._start()
        return self._run(produce)

    def _run(
        self, produce: Callable[[Iterator[Cursor]], Generator[tuple[Cursor, _T], None, None]]
    ) -> Generator[_T, None, None]:
        schedule = self._schedule
        while True:
            self._move(self._start(), pinned=self._pinned)
            moves, origin, self._pinned = self._moves, self._cursor, False
            with closing(produce(schedule.steps(origin))) as items:
                for cursor, item in items:
                    self._cursor = schedule.after(cursor)
                    yield item
                    if self._moves != moves:
                        break
                else:
                    epoch = max(origin.epoch + 1, origin.first_epoch + (schedule.epochs or 0))
                    self._cursor = Cursor(epoch, 0, epoch)
                    return

    def _identity(self) -> dict[str, Any]:
        order = self._schedule.order
        blocks = order.block_size if order.shuffle else None
        return {
            "length": order.length,
            "dataset": self._dataset,
            "shuffle": order.shuffle,
            "seed": order.seed,
            "block_size": blocks,
            "window": order.window if blocks else None,
        }

    def _state(self, cursor: Cursor) -> dict[str, Any]:
        return {"version": STATE_VERSION, **cursor._asdict(), **self._identity()}

    def state_dict(self) -> dict[str, Any]:
        """What has been consumed, as plain JSON values. It is the same on every rank."""
        return self._state(self._cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. The batch size and the number of ranks may have changed."""
        identity = self._identity()
        if not isinstance(state, Mapping) or "version" not in state:
            raise InputError(f"This is not the state of a tfd Sampler or Loader: {state!r:.200}")
        if state["version"] != STATE_VERSION:
            raise InputError(
                f"The state has version {state['version']!r}; this tfd reads {STATE_VERSION}. Upgrade tfd."
            )
        if missing := [name for name in (*Cursor._fields, *identity) if name not in state]:
            raise InputError(f"The state lacks {', '.join(missing)}. Pass all that state_dict returned.")
        if None in (state["dataset"], self._dataset):
            del identity["dataset"]  # One side was given only a length.
        if differing := [name for name, value in identity.items() if state[name] != value]:
            facts = "; ".join(
                f"{name} is {state[name]!r} there and {identity[name]!r} here" for name in differing
            )
            raise InputError(
                f"The state is for another order: {facts}. Use the same data and settings, or start anew."
            )
        cursor = Cursor(*(at_least(f"the state's {name}", state[name], 0) for name in Cursor._fields))
        if cursor.position > identity["length"] or cursor.first_epoch > cursor.epoch:
            raise InputError(f"The state is damaged: {dict(state)}")
        epochs = self._schedule.epochs
        if epochs is not None and cursor.epoch >= cursor.first_epoch + epochs:
            cursor = cursor._replace(first_epoch=cursor.epoch)
        self._move(cursor, restored=True)
