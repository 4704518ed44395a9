"""Chooses how many threads make a loader's batches, by timing them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from tfd._util.threads import ordered_map

_QUICK_SECONDS, _MOST_EXCESS_SECONDS = 0.0003, 0.05
_TIMED_EVERY = 17  # While loads are quick. Reading a thread's clock is a system call.
_TRIAL_SECONDS = 0.05
_FIRST_HOLD_SECONDS = 0.3
# A choice stands so many times as long as its trials took. A new one may be down to a pause in the storage.
_NEW_HOLD, _CONFIRMED_HOLD = 3, 50
_BUSY = 0.8  # Threads that run for this share of the time are not in each other's way.

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def map_while_quick(load: Callable[[_In], _Out], steps: Iterator[_In]) -> Iterator[_Out]:
    """Load in the caller for as long as that costs about as little as a handover from a thread would."""
    excess = 0.0
    for number, step in enumerate(steps):
        if not excess and number % _TIMED_EVERY:
            yield load(step)
            continue
        began = time.thread_time()
        loaded = load(step)
        excess = max(0.0, excess + time.thread_time() - began - _QUICK_SECONDS)
        yield loaded
        if excess > _MOST_EXCESS_SECONDS:
            return


class ThreadTuner:
    """Starts with `most` threads. If the consumer waits while they stand idle, it tries fewer, and none.

    Threads that compete for the GIL are slower than one. The count that makes the consumer wait least wins.
    """

    def __init__(self, most: int, prefetch: int) -> None:
        self.most = self.threads = most
        self._prefetch, self._hold = prefetch, _FIRST_HOLD_SECONDS

    def map(self, load: Callable[[_In], _Out], steps: Iterator[_In]) -> Generator[_Out, None, None]:
        counts = [self.most, *(self.most >> n for n in range(2, self.most.bit_length() - 1, 2)), 0]
        while True:
            yield from self._run(load, steps, self.threads, is_trial=False)
            began, waits = time.perf_counter(), {}
            for count in counts:
                waits[count] = yield from self._run(load, steps, count, is_trial=True)
                if not waits[count]:  # The steps have run out.
                    return
                if waits[count] > 2 * min(waits.values()):
                    break
            before, self.threads = self.threads, min(waits, key=waits.__getitem__)
            self._hold = (time.perf_counter() - began) * (
                _CONFIRMED_HOLD if self.threads == before else _NEW_HOLD
            )

    def _run(
        self, load: Callable[[_In], _Out], steps: Iterator[_In], threads: int, is_trial: bool
    ) -> Generator[_Out, Any, float]:
        """Yield batches until it is time to choose again. Returns the consumer's wait for one of them."""
        ahead, waited, done = max(1, threads - 1 + self._prefetch), 0.0, 0

        def until_due() -> Iterator[_In]:
            nonlocal waited
            began = last = time.perf_counter()
            cpu = time.process_time()
            for step in steps:
                yield step
                now = time.perf_counter()
                if is_trial:
                    if now - began > _TRIAL_SECONDS and done >= 2 * threads:
                        return
                    continue
                self._hold, last = self._hold - (now - last), now
                if self._hold <= 0:
                    is_idle = time.process_time() - cpu < _BUSY * max(2, threads) * (now - began)
                    if threads < self.most or (is_idle and 2 * waited > now - began):
                        return
                    self._hold, began, cpu, waited = _FIRST_HOLD_SECONDS, now, time.process_time(), 0.0

        asked = time.perf_counter()
        with contextlib.closing(ordered_map(load, until_due(), threads, ahead)) as batches:
            for batch in batches:
                waited, done = waited + time.perf_counter() - asked, done + 1
                yield batch
                asked = time.perf_counter()
        return waited / max(1, done)
