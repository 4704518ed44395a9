"""Runs an iterator on a thread, ahead of its consumer. For independent calls, see `ordered_map`."""

from __future__ import annotations

import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from tfd._util.cancel import POLL_SECONDS, Cancelled, check_cancelled
from tfd._util.threads import TaskGroup

END, PENDING = object(), object()  # What `take` returns after the last item, and after a timeout.

_BURST_SECONDS = 0.002
_END_OF_BURST = object()


class BackgroundIterator:
    """Iterates over `start()` in one task of `group`, so on one thread, at most `ahead` bursts ahead.

    A burst is one slow item, or up to `burst` quick ones that share one thread switch. The task calls
    `notify` after each burst and at its end.
    """

    def __init__(
        self,
        group: TaskGroup,
        start: Callable[[], Iterable[Any]],
        ahead: int,
        burst: int = 1,
        notify: Callable[[], None] = lambda: None,
    ) -> None:
        self._items: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()  # Far quicker than a Semaphore.
        for _ in range(ahead):
            self._permits.put(None)
        self._burst, self._notify = burst, notify
        self.task = group.submit(self._run, start)
        self.task.add_done_callback(self._finish)

    def _run(self, start: Callable[[], Iterable[Any]]) -> None:
        try:
            self._produce(start())
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the iterator, and it may hold files.
            raise

    def _produce(self, source: Iterable[Any]) -> None:
        items, put, clock = iter(source), self._items.put, time.perf_counter
        while True:
            self._wait_for_permit()
            deadline = clock() + _BURST_SECONDS
            for _ in range(self._burst):
                if (item := next(items, END)) is END:
                    return
                put(item)
                if clock() > deadline:
                    break
            put(_END_OF_BURST)
            self._notify()

    def _wait_for_permit(self) -> None:
        while True:
            try:
                return self._permits.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            finally:
                check_cancelled()

    def _finish(self, task: object) -> None:
        self._items.put(END)
        self._notify()

    def take(self, timeout: float | None) -> Any:
        """Return the next item, END or PENDING. An exception of the iterator is raised in place of END."""
        try:
            while (item := self._items.get(timeout=timeout)) is _END_OF_BURST:
                self._permits.put(None)
        except queue.Empty:
            return PENDING
        if item is END:
            was_cancelled = self.task.cancelled() or isinstance(self.task.exception(), Cancelled)
            if was_cancelled and not threading.main_thread().is_alive():
                raise SystemExit  # The process is exiting. This ends a daemon thread without a traceback.
            self.task.result()
        return item

    def wake(self) -> None:
        """Make a cancelled task notice that at once, if it is waiting for the consumer."""
        self._permits.put(None)
