"""Keeps what the workers of PyTorch's DataLoader draw ahead from a Sampler from counting as consumed.

The DataLoader's iterator numbers its batches, and keeps those that are under way in a dict, which outlasts
the loop. The cursor is copied after each draw. Whatever lies between the loader and the sampler, the copy for
the last batch that was handed over is then the cursor that there would be without workers.
"""

from __future__ import annotations

import collections
import functools
import math
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from tfd._order.cursor import Cursor, Producer
from tfd._order.order import ReadPosition, State
from tfd._order.statements import ForStatement
from tfd._order.torch_loader import asking, drawing, starting
from tfd._order.wrappers import Demand
from tfd.errors import InputError

_T = TypeVar("_T")


class _Requests:
    """Counts the batches that a loop has asked for, as infinite after its end, which leaves no other trace.

    It takes the place of a method of the DataLoader's iterator. Samplers under one loader share it.
    """

    def __init__(self, iterator: Any) -> None:
        self._iterator, self.under_way = weakref.ref(iterator), iterator._task_info
        self.count: float = iterator._rcvd_idx

    def __call__(self) -> Any:
        iterator: Any = self._iterator()
        self.count = iterator._rcvd_idx + 1
        try:
            return type(iterator)._next_data(iterator)
        except StopIteration:
            self.count = math.inf
            raise


class _Draws:
    """Those of one loop of a DataLoader. `on_end` is called when its iterator is gone."""

    def __init__(self, iterator: Any, start: Cursor, on_end: Callable[[object], None]) -> None:
        self._iterator, self._under_way = weakref.ref(iterator, on_end), iterator._task_info
        if getattr(iterator._next_data, "under_way", None) is not self._under_way:
            iterator._next_data = _Requests(iterator)
        self._requests: _Requests = iterator._next_data
        self._is_in_order = getattr(iterator, "_in_order", True)
        self.marks = collections.deque([(-1, start)])  # After each draw, with the batch that it was for.
        self._statement: ForStatement | None = None

    def is_by(self, iterator: Any) -> bool:
        return getattr(iterator, "_task_info", None) is self._under_way

    def add(self, iterator: Any, mark: Cursor) -> None:
        self.marks.append((iterator._send_idx, mark))
        while self.marks[1][0] < min(self._under_way, default=iterator._send_idx):
            self.marks.popleft()
        if iterator._persistent_workers and not self._statement:
            self._statement = ForStatement.drawing()

    def is_running(self) -> bool:
        return self.is_by(self._iterator()) and self._asked_for() < math.inf

    def _asked_for(self) -> float:
        """torchdata can restore a loop that has ended, and never asks that for a batch."""
        return self._requests.count if self._requests.count or self._under_way else math.inf

    def give_way(self, iterator: Any) -> None:
        """Check that the next loop can go on from this one."""
        if iterator is self._iterator() is not None and self._statement and self._statement.is_running():
            raise InputError(
                "A DataLoader with persistent workers has only one iterator, so it cannot begin a loop "
                "inside its own. Make a second DataLoader, or pass persistent_workers=False."
            )
        if not self.was_look():
            self.require_order()

    def require_order(self) -> None:
        if not self._is_in_order and self._asked_for() < math.inf:
            raise InputError(
                "With in_order=False, a Sampler cannot tell which batches the DataLoader has handed over. "
                "Pass in_order=True, or use no mask, save between epochs, and call set_epoch after a break."
            )

    def was_look(self) -> bool:
        return self._requests.count <= 1

    def used(self) -> Cursor:
        handed_over = min(self._under_way, default=self._asked_for())
        # With in_order=False, every mark may be for a later batch.
        mark = next((mark for batch, mark in reversed(self.marks) if batch < handed_over), self.marks[0][1])
        # torchdata's own snapshots save nothing yet.
        mark._is_left = not self.is_running() or drawing() is not None
        return mark


class SamplerCursor(Cursor):
    """Only the DataLoader that is drawing, and the user's code that it calls, see how far it has drawn."""

    _draws: _Draws | None = None
    _interrupted: tuple[_Draws, ReadPosition] | None = None  # By a seek, and where its next batch begins.
    _asked: tuple[Callable[[], object], str, Cursor] | None = None  # See `loop`.
    _demand: Demand | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self._used().__getstate__()

    @property
    def epoch(self) -> int:
        return self._used().epoch

    def require_order(self) -> None:
        if self._draws and self._is_ahead():
            self._draws.require_order()

    def save(self) -> dict[str, Any]:
        return self.state() if asking()[0] else super().save()  # torchdata's own snapshots save nothing yet.

    def state(self, progress: ReadPosition | None = None) -> dict[str, Any]:
        self.require_order()
        if progress is None and self._demand and asking()[0] is None:
            self._demand.require_even()
        if not self._is_ahead():
            return super().state(progress)
        used = self._used()
        return used.state(progress or self._after_zip(used.progress))

    def set_epoch(self, epoch: int) -> None:
        self._interrupt()
        super().set_epoch(epoch)

    def load(self, state: State) -> None:
        self._interrupt()
        super().load(state)

    def loop(self, produce: Producer[_T], look: int = 1) -> Generator[_T, None, None]:
        """A DataLoader asks for a loop several times as it starts, and a wrapper may list each at once."""
        iterator, method = starting()
        asker, earlier, before = self._asked or (object, "", self)
        if iterator is not None and asker() is not iterator:
            before = self._used()
        elif iterator is not None and method != earlier and not self._draws:
            self._restore(before)
        self._asked = None if iterator is None else (weakref.ref(iterator), method, before)
        return super().loop(produce, look)

    def draw(self, items: Iterator[_T]) -> _T:
        """Take the next item of a loop."""
        asker, item = asking(), None
        try:
            item = self._draw(items, drawing(asker))
            return item
        finally:
            if asker[0] is not None:
                self._demand = self._demand or Demand()
                self._demand.note(*asker, item is None)

    def _draw(self, items: Iterator[_T], iterator: Any) -> _T:
        former = self._draws
        if self._interrupted:
            self._go_on(iterator, *self._interrupted)
        if self._draws and not self._draws.is_by(iterator):
            self._draws.give_way(iterator)
            self._restore(self._used())
        if iterator is None:
            return next(items)
        if self._draws is None:
            outer = former if former and former.is_running() else None
            self._draws = _Draws(iterator, self._mark(), functools.partial(self._go_back_to, outer))
        try:
            return next(items)
        finally:
            self._draws.add(iterator, self._mark())

    def _may_look_inside(self) -> bool:
        return self._draws.is_running() if self._draws else super()._may_look_inside()

    def _mark(self) -> Cursor:
        mark = object.__new__(Cursor)
        vars(mark).update(vars(self), _draws=None, _interrupted=None, _asked=None)
        vars(mark).pop("_demand", None)
        return mark

    def _is_ahead(self) -> bool:
        return self._draws is not None and not self._draws.is_by(drawing())

    def _used(self) -> Cursor:
        return self._draws.used() if self._draws and self._is_ahead() else self._mark()

    def _restore(self, mark: Cursor) -> None:
        seeks = self._seeks + (mark.progress != self.progress)
        vars(self).update(vars(mark), _seeks=seeks, _loops=self._loops, _is_left=self._is_left)

    def _interrupt(self) -> None:
        self._asked, self._demand, draws = None, None, self._draws
        if draws and self._is_ahead():
            self._restore(self._used())
            self._interrupted = None if self._is_left else (draws, self.next_start())

    def _go_on(self, iterator: Any, draws: _Draws, start: ReadPosition) -> None:
        """A loop with batches under way can outlast only a seek to where it is anyway."""
        if draws.is_by(iterator):
            if self.next_start()[:2] != start[:2]:
                raise InputError(
                    "The DataLoader drew batches before the Sampler's set_epoch or load_state_dict, and "
                    "those would come first. Call it before the DataLoader's iterator is made."
                )
            vars(self).update(vars(draws.marks[-1][1]), _is_left=False, _draws=draws)
        self._interrupted = None

    def _go_back_to(self, outer: _Draws | None, _: object) -> None:
        """After a look inside another loop, let that go on undisturbed."""
        if outer and outer.is_running() and self._draws and self._draws.was_look():
            vars(self).update(vars(outer.marks[-1][1]), _draws=outer)
