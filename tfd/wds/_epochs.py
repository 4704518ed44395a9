"""Finds the caller's rank, loader worker and epoch, without importing any framework.

Epochs are counted also when only short-lived copies of a dataset, in worker processes, are iterated.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import itertools
import os
import pickle
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfd._order import ranks
from tfd._order.shuffles import derive
from tfd._order.torch_loader import lead, worker_info
from tfd._util.checks import at_least
from tfd._util.fork import reset_after_fork
from tfd._util.machine import nameless_file
from tfd.errors import InputError


class Worker(NamedTuple):
    """A loader's worker. Those that were started together share a `loader_id`, which is None elsewhere."""

    number: int
    total: int
    loader_id: int | None


_thread_local = threading.local()
_parent_rank_and_size: tuple[int, int] | None = None


def set_current_worker(worker: Worker) -> None:
    """Make the calling thread a loader's worker."""
    _thread_local.worker = worker


def current_worker() -> Worker:
    """Identify the caller: a WebLoader thread, else by `$WORKER`, else a `DataLoader` process."""
    own: Worker | None = getattr(_thread_local, "worker", None)
    if own is not None:
        return own
    info = worker_info()
    loader_id = None if info is None else info.seed - info.id
    number, total = os.environ.get("WORKER"), os.environ.get("NUM_WORKERS")
    if number and total:
        if not (number.isdecimal() and total.isdecimal() and int(number) < int(total)):
            raise InputError(f"WORKER={number!r} must be a number below NUM_WORKERS={total!r}.")
        return Worker(int(number), int(total), loader_id)
    return Worker(0, 1, None) if info is None else Worker(info.id, info.num_workers, loader_id)


def rank_and_world_size(group: Any = None) -> tuple[int, int]:
    """Return the caller's rank and the number of ranks, in the job or in a `torch.distributed` group."""
    if group is not None:
        distributed = sys.modules["torch.distributed"]
        return distributed.get_rank(group), distributed.get_world_size(group)
    return _known_rank() or ranks.resolve(None, None)


def _known_rank() -> tuple[int, int] | None:
    """A spawned worker is outside the process group."""
    return ranks.known() or (_parent_rank_and_size if current_worker().loader_id is not None else None)


class EpochPass(NamedTuple):
    """One pass over a source. `repetition` identifies it within the epoch, and is 0 for the first."""

    epoch: int
    repetition: int = 0

    def repeated(self, number: int) -> EpochPass:
        """Identify repetition `number` of a source that is rerun within this pass."""
        return EpochPass(self.epoch, derive("lap", self.repetition, number)) if number else self

    def rng(self, seed: int) -> random.Random:
        """Make a generator that all ranks and workers agree on. A first pass is seeded as in webdataset."""
        return random.Random(derive(seed, *self) if self.repetition else seed + self.epoch)


# A worker that is stopped before it starts never joins its epoch, so only this many are remembered.
_MAX_UNJOINED_EPOCHS = 256


@dataclass
class _Counter:
    """The epoch count of one dataset, which the processes of one rank share."""

    owner: int  # The process that iterates over the loader.
    upcoming: tuple[int, int] = (0, 0)  # (calls of `set_epoch`, next epoch). The largest pair is the newest.
    # (loader ID, epoch, workers) for each epoch that some of its workers have yet to join.
    unjoined: list[tuple[int, int, set[int]]] = field(default_factory=list)


# By dataset and rank: ranks may share a parent, but count separately.
_Counters = dict[tuple[str, int], _Counter]


class _Table:
    """The counters of a process and its descendants, in one anonymous file that is overwritten."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._new_lock()
        reset_after_fork(self, _Table._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()  # `lockf` keeps out other processes only.

    @contextlib.contextmanager
    def edit(self) -> Iterator[_Counters]:
        """Lock and load the counters, then save them without those of datasets that no longer exist."""
        with self._lock:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                data = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)
                counters: _Counters = pickle.loads(data) if data else {}
                yield counters
                pid = os.getpid()
                counters = {
                    key: counter
                    for key, counter in counters.items()
                    if counter.owner != pid or key[0] in _live
                }
                os.pwrite(self.descriptor, pickle.dumps(counters), 0)
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        return _attach, (DupFd(self.descriptor), _known_rank())


_live: weakref.WeakValueDictionary[str, Epochs] = weakref.WeakValueDictionary()


def _attach(handle: Any, rank_and_size: tuple[int, int] | None) -> _Table:
    """Open the table in a spawned worker, which also needs its rank: it is outside the process group."""
    global _parent_rank_and_size
    _parent_rank_and_size = rank_and_size
    return _Table(handle.detach())


@functools.cache
def _own_table() -> _Table:
    return _Table(nameless_file())


def _undone_if_left(items: Iterator[Any], count: int, before: list[tuple[Epochs, int]]) -> Iterator[Any]:
    try:
        yield from itertools.islice(items, count)
    except GeneratorExit:
        getattr(items, "close", bool)()
        for epochs, epoch in before:
            if epochs.upcoming() == epoch + 1:
                epochs.set(epoch, is_first=False)
        raise
    yield from items


class Epochs:
    """Gives each iteration the next epoch, and all the workers of one iteration the same."""

    def __init__(self, first: int = 0, name: str | None = None, table: _Table | None = None) -> None:
        self._name = name or os.urandom(8).hex()
        self._table = table or _own_table()
        self._next, self._is_first = (0, first), True
        _live[self._name] = self

    def _key(self) -> tuple[str, int]:
        return self._name, (_known_rank() or (0, 1))[0]

    def _counter(self, counters: _Counters) -> _Counter:
        owner = os.getpid()
        if current_worker().loader_id is not None and (module := sys.modules.get("multiprocessing")):
            owner = getattr(module.parent_process(), "pid", owner)
        return counters.setdefault(self._key(), _Counter(owner))

    def _upcoming(self, counters: _Counters) -> tuple[int, int]:
        counter = counters.get(self._key())
        return self._next if counter is None else max(self._next, counter.upcoming)

    def begin(self) -> EpochPass:
        """Start the next epoch, or join the one that another worker of the same loader has started."""
        worker = current_worker()
        with self._table.edit() as counters:
            resets, epoch = self._upcoming(counters)
            if worker.loader_id is None:
                self._next = resets, epoch + 1
                return EpochPass(epoch)
            counter, loader_id = self._counter(counters), derive(worker.loader_id, worker.total)
            joined = next(
                (entry for entry in counter.unjoined if entry[0] == loader_id and worker.number in entry[2]),
                None,
            )
            if joined is None:
                counter.upcoming = resets, epoch + 1
                counter.unjoined.append(joined := (loader_id, epoch, {*range(worker.total)}))
            joined[2].remove(worker.number)
            counter.unjoined = [entry for entry in counter.unjoined if entry[2]][-_MAX_UNJOINED_EPOCHS:]
            return EpochPass(joined[1])

    def loop(
        self, iterate: Callable[[EpochPass], Iterator[Any]], inner: Epochs | None = None
    ) -> Iterator[Any]:
        """Iterate over the next epoch. A first loop that is left after one batch does not count.

        `inner` counts the epochs of the dataset that a DataLoader reads for this one.
        """
        if not self._is_first or current_worker().loader_id is not None:
            return iterate(self.begin())
        before, self._is_first = [(each, each.upcoming()) for each in (self, inner) if each], False
        size, ahead = lead()
        return _undone_if_left(iterate(self.begin()), size * (1 + ahead), before)

    def upcoming(self) -> int:
        """Return the epoch that the next iteration will be."""
        with self._table.edit() as counters:
            return self._upcoming(counters)[1]

    def set(self, epoch: int, is_first: bool = True) -> None:
        epoch, self._is_first = at_least("epoch", epoch, 0), is_first
        with self._table.edit() as counters:
            self._next = self._counter(counters).upcoming = self._upcoming(counters)[0] + 1, epoch

    def __reduce__(self) -> tuple[Any, ...]:
        """Share the count with a process that is being spawned. Any other copy counts on by itself."""
        context = sys.modules.get("multiprocessing.context")
        if context is not None and context.get_spawning_popen() is not None:
            return Epochs, (0, self._name, self._table), {"_next": self._next}
        return Epochs, (self.upcoming(),)
