"""Reads ahead for a Loader, across batches, in few and long requests of which many are in flight.

The order to come is cut into windows that each fit half of the buffer. A window's positions are mapped
through the views to byte ranges, which are merged into requests. While batches use one window, the next one
is read. The planner is only a cache: what storage fails to give it, a batch reads by itself, and so the error
is raised at its place in the order. If a request has already used up its retries, the batch raises that error
instead of retrying.
"""

from __future__ import annotations

import bisect
import contextlib
import threading
from collections.abc import Callable, Iterator

from tfd import _core
from tfd._core import IoCounter
from tfd._order.order import ReadPosition
from tfd._order.schedule import Schedule
from tfd._read.views.view import View
from tfd._read.windows import READ_FAULTS, PlannedWindow, WindowPlanner
from tfd._storage.store import IO_EXECUTOR
from tfd._util.cancel import POLL_SECONDS, Cancelled, check_cancelled
from tfd._util.resources import Closing
from tfd._util.threads import TaskGroup

# In flight. That is 2 GB/s for requests of 64 ms, and bounds the memory of those that read across gaps.
_MOST_BYTES = 128 << 20

_Request = tuple[PlannedWindow, int, int]  # With its number there, and its size.


class Planner(Closing):
    """Reads ahead from `start` to the end of the schedule's run. Every step must go through `reading`."""

    def __init__(
        self, view: View, schedule: Schedule, start: ReadPosition, buffer_bytes: int, counter: IoCounter
    ) -> None:
        self._schedule, self._counter = schedule, counter
        self._plans = WindowPlanner(view, schedule, buffer_bytes // 2)
        self._changed = threading.Condition()
        self._windows: list[PlannedWindow] = []
        self._planned = (start.epoch, start.position)  # Where the last window ends.
        self._limits = max(table.concurrency() for table in view.description.tables)
        self._reading = self._bytes = 0  # The requests in flight, and their size.
        self._waiting = 0  # The batches that wait for them.
        self._bug: BaseException | None = None
        self._readers, self._planning = TaskGroup(IO_EXECUTOR), TaskGroup(1)
        self._planner = self._planning.submit(self._plan_run, start)

    def close(self) -> None:
        self._readers.cancel()
        self._planning.close()
        self._readers.close()
        # Cancelled tasks leave reference cycles, which must not keep the buffer until the next collection.
        self._plans.free()
        for window in self._windows:
            window.requests = None

    def _wait(self, condition: Callable[[], bool]) -> None:
        while not self._changed.wait_for(condition, POLL_SECONDS):
            check_cancelled()

    @contextlib.contextmanager
    def reading(self, progress: ReadPosition) -> Iterator[_core.BatchReads]:
        """Wait for the bytes of one step, and hold them while its batch is read."""
        size = self._schedule.global_batch_size
        epoch, start, stop = progress.epoch, progress.position, progress.position + size
        with self._changed:
            end = epoch, min(stop, self._schedule.order.length)
            self._wait(lambda: self._planned >= end or self._planner.done())
            if self._planner.done():
                self._planner.result()
            windows = [w for w in self._windows if w.epoch == epoch and w.start < stop and start < w.stop]
            prefetched = [self._wait_for(w, (start - w.origin) // size) for w in windows if w.requests]
        try:
            yield _core.BatchReads(prefetched, self._plans.first_files())
        finally:
            prefetched.clear()
            with self._changed:
                for window in windows:
                    window.steps_left -= 1
                    if not window.steps_left:
                        window.requests = None
                        self._windows.remove(window)
                        self._changed.notify_all()

    def _wait_for(self, window: PlannedWindow, step: int) -> _core.Prefetched:
        assert window.requests is not None
        needed = bisect.bisect_right(window.requests.steps.data, step)
        if window.has_read(needed) and not self._bug:
            return window.requests.prefetched
        earlier = len(window.outages)  # The server may be back since those, so the batch asks again.

        def outage() -> ConnectionError | None:
            return next((error for number, error in window.outages[earlier:] if number < needed), None)

        self._waiting += 1
        try:
            self._start_readers()
            self._wait(lambda: window.has_read(needed) or outage() is not None)
        finally:
            self._waiting -= 1
        if error := self._bug or outage():
            raise error
        return window.requests.prefetched

    def _plan_run(self, start: ReadPosition) -> None:
        for window in self._plans.each(start):
            with self._changed:
                self._windows.append(window)
                self._planned = window.epoch, window.stop
                self._changed.notify_all()
                self._start_readers()
                self._wait(lambda: len(self._windows) < 2)

    def _start_readers(self, takes_one: bool = False) -> _Request | None:
        """Start the most urgent requests: coroutines for remote files, and threads' calls for others.

        With `takes_one`, return the first remote one for the caller to make.
        """
        taken = None
        for window in self._windows:
            while (requests := window.requests) and (number := window.started) < len(requests):
                if self._reading >= self._limits[self._waiting > 0] or self._bytes >= _MOST_BYTES:
                    return taken
                file, size = requests.file_and_size(number)
                window.started += 1
                window.running[number] = None
                self._reading, self._bytes = self._reading + 1, self._bytes + size
                if not self._plans.is_remote(file):
                    self._readers.submit(self._read, window, number, size)
                elif takes_one and taken is None:
                    taken = window, number, size
                else:
                    self._readers.start(self._fetch, (window, number, size))
        return taken

    def _read(self, window: PlannedWindow, number: int, size: int) -> None:
        try:
            if window.requests:
                window.requests.read(number, self._plans.read_into, self._counter)
        except (Exception, Cancelled) as error:
            self._note_failure(window, number, error)
        self._finish(window, number, size, takes_one=False)

    async def _fetch(self, request: _Request | None) -> None:
        """Go from one request to the next. A task for each would start them in bursts, which are slower."""
        while request:
            window, number, size = request
            try:
                if window.requests:
                    await window.requests.fetch(number, self._plans.fetch_into, self._counter)
            except (Exception, Cancelled) as error:
                self._note_failure(window, number, error)
            request = self._finish(window, number, size, takes_one=True)

    def _note_failure(self, window: PlannedWindow, number: int, error: BaseException) -> None:
        if isinstance(error, ConnectionError):
            window.outages.append((number, error.with_traceback(None)))
        elif not isinstance(error, (*READ_FAULTS, Cancelled)):  # A bug must not show only as slowness.
            self._bug = error

    def _finish(self, window: PlannedWindow, number: int, size: int, takes_one: bool) -> _Request | None:
        """Note that a request has ended, and start the next."""
        with contextlib.suppress(Cancelled), self._changed:
            check_cancelled()
            del window.running[number]
            self._reading, self._bytes = self._reading - 1, self._bytes - size
            if self._waiting and window.has_read(number + 1):
                self._changed.notify_all()
            return self._start_readers(takes_one)
        return None
