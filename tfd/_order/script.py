"""Refuses a script that keeps part of its position to itself, and so would not resume as it goes on."""

from __future__ import annotations

import gc
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from tfd._order.statements import mentions
from tfd._order.zips import unwrapped
from tfd.errors import InputError


class Script:
    """What one loader has seen of the code that loops over it."""

    def __init__(self) -> None:
        self.counts_our_epochs = False  # Whether it asked for the epoch before its first loop.
        self.has_saved_a_rest = False  # A state with the rest of an epoch that it had left.
        self.thread: int | None = None  # The one that took the latest batch.
        self._site: int | None = None  # Of the latest loop that was more than a look.
        self._suspects: list[weakref.ref[Iterator[Any]]] = []  # What a cycle may have been given.
        self._cycles: set[int] = set()

    def note_loop(self, site: int, is_new_epoch: bool) -> None:
        """A `break` may end an epoch or the run. Only the next loop shows which."""
        has_gone_on = self.has_saved_a_rest and site == self._site and is_new_epoch
        self._site, self.has_saved_a_rest = site, False
        if has_gone_on:
            raise InputError(
                "A state was saved after an epoch that ended early. It would resume with the rest of that "
                "epoch, but this run has gone on to the next. Call the loader's set_epoch(epoch + 1) before "
                "you save. To resume from that state, call it after load_state_dict."
            )

    def note_iterator(self, iterator: Iterator[Any]) -> None:
        if mentions("cycle"):
            self._suspects = [ref for ref in self._suspects if ref()] + [weakref.ref(iterator)]

    def find_cycles(self) -> None:
        """Search the heap. Call this as a loop ends too, since a cycle then lets go of the iterator."""
        if ours := self._cycles | {id(ref()) for ref in self._suspects if ref()}:
            cycles = (each for each in gc.get_objects() if type(each) is itertools.cycle)
            self._cycles = {id(each) for each in cycles if ours & set(unwrapped(each, itertools.cycle, zip))}
            self._suspects.clear()

    def note_state(self, is_midway: bool, is_left: bool) -> None:
        is_elsewhere = self.thread not in (None, threading.get_ident())
        if is_midway and not is_left and is_elsewhere:
            raise InputError(
                "Another thread takes this loader's batches, so its state may count some that you have not "
                "used. Loop over the loader itself, which reads ahead, or have that thread pass on a "
                "state_dict() with each batch."
            )
        self.has_saved_a_rest |= is_midway and is_left
        self.find_cycles()
        if self._cycles:
            raise InputError(
                "itertools.cycle repeats the batches that it has kept, and no state holds those. Resuming "
                "could repeat a part of the data forever. Pass epochs=None in its place, which also "
                "shuffles each epoch anew."
            )
