"""Counts a dataset's epochs, also when only short-lived copies of it, in worker processes, are iterated."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import pickle
import random
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfd._order.shuffles import derive
from tfd._util.checks import at_least
from tfd._util.fork import reset_after_fork
from tfd.wds._workers import current_place, current_worker, inherit_place


class Turn(NamedTuple):
    """One pass over a source. `lap` tells apart the passes within an epoch, and is 0 for the first."""

    epoch: int
    lap: int = 0

    def branch(self, number: int) -> Turn:
        return Turn(self.epoch, derive("lap", self.lap, number)) if number else self

    def rng(self, seed: int) -> random.Random:
        """The same on every rank and worker. A first pass is seeded as webdataset seeds it."""
        return random.Random(derive(seed, *self) if self.lap else seed + self.epoch)


# A worker that is stopped before it starts never joins its epoch, so only this many are kept open.
_MAX_OPEN_EPOCHS = 256


@dataclass
class _Count:
    """What the processes of one rank share about one dataset."""

    owner: int  # The process that iterates over the loader.
    upcoming: tuple[int, int] = (0, 0)  # (calls of `set_epoch`, next epoch). The largest pair is the newest.
    # (team, epoch, workers) for each epoch that some workers of a team have yet to join.
    open: list[tuple[int, int, set[int]]] = field(default_factory=list)


_Counts = dict[tuple[str, int], _Count]  # By dataset and rank: ranks may share a parent, but count apart.


class _Table:
    """The counts of a process and its descendants, in one nameless file that is overwritten in place."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._new_lock()
        reset_after_fork(self, _Table._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()  # `lockf` keeps out other processes only.

    @contextlib.contextmanager
    def edit(self) -> Iterator[_Counts]:
        """Lock and load the counts, then save them without those of datasets that no longer exist."""
        with self._lock:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                data = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)
                counts: _Counts = pickle.loads(data) if data else {}
                yield counts
                pid = os.getpid()
                counts = {
                    key: count for key, count in counts.items() if count.owner != pid or key[0] in _live
                }
                os.pwrite(self.descriptor, pickle.dumps(counts), 0)
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        return _attach, (DupFd(self.descriptor), current_place())


_live: weakref.WeakValueDictionary[str, Epochs] = weakref.WeakValueDictionary()


def _attach(handle: Any, place: tuple[int, int]) -> _Table:
    inherit_place(place)
    return _Table(handle.detach())


@functools.cache
def _own_table() -> _Table:
    if hasattr(os, "memfd_create"):
        return _Table(os.memfd_create("tfd-epochs"))
    with tempfile.TemporaryFile() as file:
        return _Table(os.dup(file.fileno()))


class Epochs:
    """Gives each iteration the next epoch, and all the workers of one iteration the same."""

    def __init__(self, first: int = 0, name: str | None = None, table: _Table | None = None) -> None:
        self._name = name or os.urandom(8).hex()
        self._table = table or _own_table()
        self._next = (0, first)
        _live[self._name] = self

    def _count(self, counts: _Counts) -> _Count:
        owner = os.getpid()
        if current_worker().team is not None and (module := sys.modules.get("multiprocessing")):
            owner = getattr(module.parent_process(), "pid", owner)
        return counts.setdefault((self._name, current_place()[0]), _Count(owner))

    def _upcoming(self, counts: _Counts) -> tuple[int, int]:
        count = counts.get((self._name, current_place()[0]))
        return self._next if count is None else max(self._next, count.upcoming)

    def begin(self) -> Turn:
        """Start the next epoch, or join the one that another worker of the same loader has started."""
        worker = current_worker()
        with self._table.edit() as counts:
            resets, epoch = self._upcoming(counts)
            if worker.team is None:
                self._next = resets, epoch + 1
                return Turn(epoch)
            count, team = self._count(counts), derive(worker.team, worker.total)
            joined = next((one for one in count.open if one[0] == team and worker.number in one[2]), None)
            if joined is None:
                count.upcoming = resets, epoch + 1
                count.open.append(joined := (team, epoch, {*range(worker.total)}))
            joined[2].remove(worker.number)
            count.open = [one for one in count.open if one[2]][-_MAX_OPEN_EPOCHS:]
            return Turn(joined[1])

    def set(self, epoch: int) -> None:
        epoch = at_least("epoch", epoch, 0)
        with self._table.edit() as counts:
            self._next = self._count(counts).upcoming = self._upcoming(counts)[0] + 1, epoch

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that is being started shares the count. Any other copy goes on from it alone."""
        context = sys.modules.get("multiprocessing.context")
        if context is not None and context.get_spawning_popen() is not None:
            return Epochs, (0, self._name, self._table), {"_next": self._next}
        with self._table.edit() as counts:
            return Epochs, (self._upcoming(counts)[1],)
