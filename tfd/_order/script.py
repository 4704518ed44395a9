"""Refuses a script that keeps part of its position to itself, and so would not resume as it goes on."""

from __future__ import annotations

import gc
import itertools
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tfd._order.zips import is_plain
from tfd._util.frames import stack
from tfd.errors import InputError


def _held_by(iterator: object) -> set[int]:
    """Return the identities of what an iterator reaches through others. Of a running one, that is a frame."""
    found, waiting = set(), [iterator]
    while waiting:
        if id(each := waiting.pop()) not in found:
            found.add(id(each))
            is_wrapper = not each.f_back if type(each) is FrameType else isinstance(each, Iterator)
            waiting += gc.get_referents(each) if is_wrapper or is_plain(each) else ()
    return found


class Script:
    """What one loader has seen of the code that loops over it. `length` names the loader in errors."""

    def __init__(self, length: int) -> None:
        self._name = f"the loader of {length:,} samples"
        self.counts_our_epochs = False  # As in `range(loader.epoch, epochs)`.
        self.has_saved_a_rest = False  # A state with the rest of an epoch that it had left.
        self.saved_at: tuple[int, int] | None = None  # The epoch and position of the latest state.
        self.thread: int | None = None  # The one that took the latest batch.
        self._sites: set[int] = set()  # Of the loops that were more than a look.
        self._suspects: list[weakref.ref[Iterator[Any]]] = []  # What a cycle may have been given.
        self._cycles: set[int] = set()

    def note_loop(self, site: int, is_new_epoch: bool) -> None:
        """A `break` may end an epoch or the run. Only coming back to an earlier loop shows which."""
        has_gone_on = self.has_saved_a_rest and site in self._sites
        self._sites.add(site)
        self.has_saved_a_rest, self._cycles = False, set()
        if has_gone_on and (is_new_epoch or self.counts_our_epochs):
            raise InputError(
                f"The state of {self._name} was saved where its loop ended early. It would resume with "
                "the rest of that epoch, but this run has gone on to the next. Call set_epoch(epoch + 1) on "
                "it before you save. To use the state that is saved already, call that after loading it."
            )

    def note_early_end(self, position: tuple[int, int]) -> None:
        self.has_saved_a_rest |= self.counts_our_epochs and position == self.saved_at

    def note_iterator(self, iterator: Iterator[Any]) -> None:
        if any("cycle" in frame.f_code.co_names for frame in stack(sys._getframe(1))):
            self._suspects = [ref for ref in self._suspects if ref()] + [weakref.ref(iterator)]

    def find_cycles(self) -> None:
        """Search the heap. Call this as a loop ends too, since a cycle then lets go of the iterator."""
        if ours := self._cycles | {id(ref()) for ref in self._suspects if ref()}:
            ours |= set(map(id, stack(sys._getframe(1))))
            cycles = (each for each in gc.get_objects() if type(each) is itertools.cycle)
            self._cycles, self._suspects = {id(each) for each in cycles if ours & _held_by(each)}, []

    def note_state(self, is_midway: bool, is_left: bool) -> None:
        is_prefetched = self.thread not in (None, threading.get_ident(), threading.main_thread().ident)
        if is_midway and not is_left and is_prefetched:
            raise InputError(
                f"Another thread takes the batches of {self._name}, so its state may count some that you "
                "have not used. Loop over the loader itself, which reads ahead, or have that thread pass on "
                "a state_dict() with each batch."
            )
        self.has_saved_a_rest |= is_midway and is_left
        self.find_cycles()
        if self._cycles:
            raise InputError(
                f"itertools.cycle repeats the batches that it has kept from {self._name}, and no state holds "
                "those. Resuming could repeat a part of the data forever. Remove the cycle, and make the "
                "loader with epochs=None."
            )
