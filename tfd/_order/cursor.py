"""Tracks, saves and restores how much of a schedule has been consumed."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, TypeVar

from tfd._order.order import ReadPosition, State
from tfd._order.schedule import Schedule
from tfd._order.script import Script
from tfd._order.statements import call_site, counts_from_it, is_repeating
from tfd._order.states import check_state
from tfd._order.zips import Loops
from tfd._util.checks import at_least
from tfd._util.messages import warn
from tfd.errors import InputError

_CUT_SHORT = (
    "This epoch ended early. The checkpoint is from the last step of the shorter of two loaders, and the "
    "longer one resumed with only the rest of that epoch. Call set_epoch(epoch) on the longer one at "
    "the start of every epoch, and resume from the same checkpoint."
)

_T = TypeVar("_T")
Producer = Callable[[Schedule, Iterator[ReadPosition]], Generator[tuple[ReadPosition, _T], None, None]]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps, self.cursors = 0, weakref.WeakSet[Cursor]()


class Cursor:
    """`dataset` is the data's identity, or None for a bare length, and depends on the arguments `settings`.

    With `restart`, each loop is a new epoch, except just after `load`.
    """

    _stepped_at = -1  # The thread's steps at our latest.
    _cut_by: Cursor | None = None  # Whose loop has ended since, beside ours.
    # If the latest loop began as restored, and without `set_epoch`: the epoch and the steps that came before.
    _resumed_after: tuple[int, int] | None = None
    _is_repeated = False  # Whether the latest loop's end would not reach the loops beside it.
    _is_cut_short = False

    def __init__(
        self, schedule: Schedule, dataset: str | None, settings: Iterable[str] = (), restart: bool = False
    ) -> None:
        self.schedule, self._own_order = schedule, schedule.order  # A saved state can change the schedule's.
        self._dataset, self._settings, self._restart = dataset, sorted(settings), restart
        self.progress = self.loop_start = ReadPosition()
        self.step: ReadPosition | None = None  # Where the latest item began, if there was no seek since.
        self.is_restored = False  # Whether the progress is as `load` left it.
        self._pinned = False  # Whether set_epoch asked for the restored epoch, even if nothing is left of it.
        self._loaded: State | None = None  # The state that was loaded since the latest loop began.
        self._seeks = self._loops = 0  # So that a running loop notices a seek, or another loop.
        self._may_look = True  # Whether the next loop may turn out to be a look, wherever it is.
        self._looked_at = frozenset[int]()  # If not, the call sites at which it may not.
        self._undo: tuple[ReadPosition, bool, bool] | None = None  # While a loop may be only a look.
        self._is_left = True  # Whether the latest loop has ended.
        self._has_looked_inside = False  # At its latest step.
        self._script = Script(schedule.order.base.length)

    def __getstate__(self) -> dict[str, Any]:
        undo, script = self._undo if self._is_left else None, Script(self.schedule.order.base.length)
        return {**vars(self), "_undo": undo, "_cut_by": None, "_script": script}

    @property
    def epoch(self) -> int:
        self._script.counts_our_epochs |= not self._loops and counts_from_it()
        return (self.next_start() if self.is_restored else self.progress).epoch

    def next_start(self) -> ReadPosition:
        """Return where a loop would start now."""
        if self._restart and self.progress.position and not self.is_restored:
            return ReadPosition(self.progress.epoch + 1, 0, self.progress.epoch + 1)
        finished = self.schedule.is_finished(self.progress) and not self._pinned
        return self.schedule.next_epoch(self.progress) if finished else self.progress

    def seek(self, progress: ReadPosition, restored: bool = False, pinned: bool = False) -> None:
        self.progress, self.is_restored, self._pinned = progress, restored, pinned
        if not progress.position and (order := self.schedule.order.restarted()) is not self.schedule.order:
            self.schedule = self.schedule._replace(order=order)
        self.loop_start, self.step = self.next_start(), None
        self._seeks, self._undo, self._may_look = self._seeks + 1, None, True

    def set_epoch(self, epoch: int) -> None:
        epoch = at_least("epoch", epoch, 0)
        self._script.has_saved_a_rest &= self._script.counts_our_epochs
        if self._undo is not None:
            self.seek(*self._undo)
        if self.is_restored and epoch in (self.progress.epoch, self.progress.first_epoch):
            self.seek(self.progress, restored=True, pinned=True)
        elif self.is_restored and epoch == self.schedule.next_epoch(self.progress).epoch:
            self.seek(self.schedule.next_epoch(self.progress))  # The restored run still ends where it would.
        else:
            self.seek(ReadPosition(epoch, 0, epoch))

    def move_to(self, schedule: Schedule) -> None:
        """Go on under another schedule of the same data, as when the job's ranks have become known."""
        self.end_look()
        progress, flags, may_look = self.progress, (self.is_restored, self._pinned), self._may_look
        state = self._loaded if self.is_restored and self._loaded else self.state()
        if not self.is_restored and (start := self.next_start()).position == 0:
            progress, state = start, self.state(start)
        self.schedule, self._own_order = schedule, schedule.order
        if progress.position or self._loaded:
            self.load(state)
            progress = self.progress
        self.seek(progress, *flags)
        self._may_look = may_look

    def loop(self, produce: Producer[_T], look: int = 1) -> Generator[_T, None, None]:
        """Iterate over the items of `produce`, which may run ahead. A step is consumed once yielded.

        A loop that is left within `look` steps was only a look, so the next starts where it did. That does
        not hold if a state was saved in it, or if the same line has just had a look.
        """
        self._has_looked_inside &= not self._is_left
        outer = dict(vars(self)) if self._may_look_inside() else None
        self.end_look()
        self.loop_start = self.next_start()
        return self._run(produce, look, outer)

    def _may_look_inside(self) -> bool:
        return not (self._is_left or self._has_looked_inside)

    def hand_out(self, iterator: Iterator[_T]) -> Iterator[_T]:
        """Note the iterator over a loop that the user gets."""
        _loops.add(iterator, self)
        self._is_repeated = is_repeating()
        if self.schedule.epochs and not self._is_repeated:
            self._script.note_iterator(iterator)
        return iterator

    def end_look(self, was_used: bool = False) -> None:
        """Take back a loop that has been only a look, unless its batch is known to have been used."""
        if was_used:
            self._undo, self._may_look = None, True
        elif self._undo is not None:
            self.seek(*self._undo)
            self._may_look = False

    def _run(
        self, produce: Producer[_T], look: int, outer: dict[str, Any] | None
    ) -> Generator[_T, None, None]:
        self._refuse_if_cut_short()
        self.end_look()
        loop = self._loops = self._loops + 1
        self._stepped_at, self._resumed_after = _thread.steps, self._last_restored_step()
        _thread.cursors.add(self)
        while True:
            schedule, undo = self.schedule, (self.progress, self.is_restored, self._pinned)
            site, earlier = call_site(), frozenset() if self._may_look else self._looked_at
            may_look, self._looked_at, self._is_left = site not in earlier, earlier | {site}, False
            self._loaded = self._loaded if may_look else None
            self.seek(self.next_start(), pinned=self._pinned)
            seeks, origin, self._pinned, self._may_look = self._seeks, self.progress, False, False
            # Looking again and again moves on, but must not throw away the rest of a restored epoch.
            moved_on = (schedule.after(origin), True, False) if self._restart and origin.position else None
            self._undo = undo if may_look else moved_on
            with closing(produce(schedule, schedule.steps(origin))) as items:
                for count, (progress, item) in enumerate(items):
                    if count == look:
                        self._script.note_loop(site, not origin.position)
                        self._undo, self._loaded, self._may_look = None, None, True
                    self.step, self.progress, self._cut_by = progress, schedule.after(progress), None
                    self._stepped_at = _thread.steps = _thread.steps + 1
                    self._script.thread = threading.get_ident()
                    try:
                        yield item
                    except GeneratorExit:
                        if self._loops == loop:
                            self._leave(origin)
                            if outer and count < look:  # The loop around this one goes on undisturbed.
                                vars(self).update(outer, _has_looked_inside=True)
                        raise
                    if self._loops != loop:
                        raise InputError(
                            "Another loop has begun over this loader, which has only one position. For zip "
                            "or a loop inside a loop, make a second loader."
                        )
                    self._has_looked_inside = False
                    if self._seeks != seeks and not self._restart:
                        self._may_look, self._looked_at = False, frozenset([call_site()])
                        break
                else:
                    epoch = max(origin.epoch + 1, origin.first_epoch + (schedule.epochs or 0))
                    self.progress, self._is_left = ReadPosition(epoch, 0, epoch), True
                    self.end_look(was_used=True)
                    self._script.find_cycles()
                    for other in _thread.cursors:  # `zip` leaves the others unfinished, but has used them.
                        if other._stepped_at > self._stepped_at and not other._is_left:
                            other.end_look(was_used=True)
                            other._cut_by = self
                    return

    def _last_restored_step(self) -> tuple[int, int] | None:
        if not self.is_restored or self._pinned:
            return None
        (epoch, position, first), steps = self.next_start(), self.schedule.steps_left
        if position:
            return epoch, steps(0) - steps(position)
        return (epoch - 1, steps(0)) if epoch == first else None  # Otherwise its loop had not ended.

    def _ender(self) -> Cursor | None:
        """Return the cursor whose loop has ended beside ours, unless either has gone on."""
        return self._cut_by if self._cut_by and self._cut_by._used()._is_left else None

    def _leave(self, origin: ReadPosition) -> None:
        """Note that a loop was left unfinished, perhaps because the one beside it has ended."""
        self._is_left = True
        if self._is_midway():
            self._script.note_early_end(self.progress[:2])
        if other := self._ender():
            if not (origin.position or self._is_repeated) and self._loses_steps_to(other):
                self._is_cut_short = True
                warn(_CUT_SHORT)  # A generator that is being dropped cannot raise, and no call may follow.
            if self._restart:
                self.progress = self.next_start()

    def _loses_steps_to(self, other: Cursor) -> bool:
        """Return whether a longer loop resumed at the step that ended our epoch, and ends in our next."""
        is_longer = other.schedule.steps_left(0) > self.schedule.steps_left(0)
        was_beside = other._resumed_after == self._resumed_after is not None
        return other._restart and is_longer and was_beside and not self.schedule.is_finished(self.progress)

    def _refuse_if_cut_short(self) -> None:
        if self._is_cut_short:
            raise InputError(_CUT_SHORT)

    def _used(self) -> Cursor:
        """Return the cursor as the user's loop sees it."""
        return self

    def _is_midway(self) -> bool:
        """Return whether a loop, and not a look or a seek, has brought the progress into an epoch."""
        has_rest = self.progress.position and not self.schedule.is_finished(self.progress)
        return bool(has_rest and self.step and not self._undo)

    def _is_in_last_step(self) -> bool:
        used = self._used()
        following = used.schedule.next_epoch(used.progress)
        is_last = used.schedule.is_finished(used.progress) and following.first_epoch == following.epoch
        return is_last and not used._is_left

    def _after_zip(self, progress: ReadPosition) -> ReadPosition:
        """In the last step of a `zip`, or after it, return where that leaves the progress."""
        if self._used()._is_left or self._is_in_last_step():
            return progress
        schedule, ender = self.schedule, self._ender()
        is_last, drops_next = _loops.last_step(self, lambda other: other is ender or other._is_in_last_step())
        if drops_next and not ender:
            progress = schedule.after(next(schedule.steps(progress), progress))
        if is_last and self._restart:
            start = ReadPosition(progress.epoch + 1, 0, progress.epoch + 1)
            return progress._replace(position=schedule.order.length) if schedule.epochs == 1 else start
        return progress

    def save(self) -> dict[str, Any]:
        """Return the state for the user's code to save."""
        used = self._used()
        self._script.note_state(used._is_midway(), used._is_left)
        state = self.state()
        self._script.saved_at = state["epoch"], state["position"]
        return state

    def state(self, progress: ReadPosition | None = None) -> dict[str, Any]:
        """Return the state to save. Its keys are a stored format."""
        self._refuse_if_cut_short()
        progress, order = progress or self._after_zip(self.progress), self.schedule.order
        self._undo = self._undo if self._is_left else None
        fields = {
            "dataset": self._dataset and str(self._dataset),
            **order.identity(),
            **order.layout(progress.epoch),
        }
        return {"version": order.version, **progress._asdict(), **fields}

    def load(self, state: State) -> None:
        self._is_cut_short = self._script.has_saved_a_rest = False
        check_state(state, self.state(), self._own_order, self._dataset, self._settings)
        progress = ReadPosition(
            *(at_least(f"the state's {name}", state[name], 0) for name in ReadPosition._fields)
        )
        order, position = self._own_order.resumed(state, progress, self.schedule.world_size)
        if position > order.length or progress.first_epoch > progress.epoch:
            raise InputError(f"The state is damaged: {dict(state)}")
        epochs = self.schedule.epochs
        if epochs is not None and progress.epoch >= progress.first_epoch + epochs:
            progress = progress._replace(first_epoch=progress.epoch)
        self.schedule, self._loaded = self.schedule._replace(order=order), state
        self.seek(progress._replace(position=position), restored=True)


_thread, _loops = _Thread(), Loops[Cursor]()
