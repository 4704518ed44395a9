"""Counts a dataset's epochs, also when only short-lived copies of it, in worker processes, are iterated."""

from __future__ import annotations

import contextlib
import fcntl
import os
import random
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfd.order.shuffles import derive
from tfd.storage.damage import at_least
from tfd.wds.workers import current_place, current_worker, inherit_place


class Turn(NamedTuple):
    """One pass over a source. `lap` tells apart the passes within an epoch, and is 0 for the first."""

    epoch: int
    lap: int = 0

    def branch(self, number: int) -> Turn:
        return Turn(self.epoch, derive("lap", self.lap, number)) if number else self

    def rng(self, seed: int) -> random.Random:
        """The same on every rank and worker. A first pass is seeded as webdataset seeds it."""
        return random.Random(derive(seed, *self) if self.lap else seed + self.epoch)


class _Entry(NamedTuple):
    """A worker began `epoch`. `era` counts the calls of `set_epoch`, each of which outranks all before it."""

    era: int
    epoch: int
    team: int
    worker: int


class _Log:
    """A nameless file of lines that a process shares with its descendants."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with _lock:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def read(self, name: bytes) -> list[_Entry]:
        lines = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0).splitlines()
        return [_Entry(*map(int, line[len(name) :].split())) for line in lines if line.startswith(name)]

    def add(self, name: bytes, entry: _Entry) -> None:
        os.pwrite(self.descriptor, name + b"%d %d %d %d\n" % entry, os.fstat(self.descriptor).st_size)

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        return _attach, (DupFd(self.descriptor), current_place())


_lock = threading.RLock()
_log: _Log | None = None


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


def _attach(handle: Any, place: tuple[int, int]) -> _Log:
    inherit_place(place)
    return _Log(handle.detach())


def _own_log() -> _Log:
    global _log
    with _lock:
        if _log is None and hasattr(os, "memfd_create"):
            _log = _Log(os.memfd_create("tfd-epochs"))
        elif _log is None:
            with tempfile.TemporaryFile() as file:
                _log = _Log(os.dup(file.fileno()))
        return _log


class Epochs:
    """Gives each iteration the next epoch, and all the workers of one iteration the same."""

    def __init__(self, first: int = 0) -> None:
        self._id = os.urandom(8).hex()
        self._log = _own_log()
        self._next = (0, first)

    def _name(self) -> bytes:
        # Ranks that were started from one parent share its log, but count for themselves.
        return f"{self._id}:{current_place()[0]} ".encode()

    def _upcoming(self, entries: list[_Entry]) -> tuple[int, int]:
        return max([self._next, *((entry.era, entry.epoch + 1) for entry in entries)])

    def begin(self) -> Turn:
        worker, name = current_worker(), self._name()
        with self._log.locked():
            entries = self._log.read(name)
            era, epoch = self._upcoming(entries)
            if worker.team is None:
                self._next = era, epoch + 1
                return Turn(epoch)
            team = derive(worker.team, worker.total)
            ours = [entry for entry in entries if entry.team == team]
            last = max((entry[:2] for entry in ours if entry.worker == worker.number), default=(-1, 0))
            era, epoch = min((entry[:2] for entry in ours if entry[:2] > last), default=(era, epoch))
            self._log.add(name, _Entry(era, epoch, team, worker.number))
            return Turn(epoch)

    def set(self, epoch: int) -> None:
        epoch, name = at_least("epoch", epoch, 0), self._name()
        with self._log.locked():
            self._next = self._upcoming(self._log.read(name))[0] + 1, epoch
            self._log.add(name, _Entry(self._next[0], epoch - 1, -1, -1))

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that is being started shares the count. Any other copy goes on from it alone."""
        context = sys.modules.get("multiprocessing.context")
        if context is not None and context.get_spawning_popen() is not None:
            return Epochs, (), vars(self)
        with self._log.locked():
            return Epochs, (self._upcoming(self._log.read(self._name()))[1],)
