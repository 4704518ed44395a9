"""Reads ahead for a Loader, across batches, in few and long requests of which many are in flight.

The order to come is cut into windows that each fit half of the buffer. A window's positions are mapped
through the views to byte ranges, which are merged into requests. While batches use one window, the next one
is read. The planner is only a cache: whatever it fails to read, a batch reads by itself, and so any error is
raised there, at its place in the order. Only an outage that a batch has waited out is not waited out again.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._order.schedule import ReadPosition, Schedule
from tfd._order.shuffles import Order
from tfd._order.stream import StreamOrder
from tfd._read.requests import Costs, Requests
from tfd._read.views.node import Node
from tfd._storage.store import IO_EXECUTOR
from tfd._util.cancel import POLL_SECONDS, Cancelled, check_cancelled
from tfd._util.resources import Closing
from tfd._util.threads import TaskGroup

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.requests import Extents

_EXTENT_BYTES = 32  # What keeping track of a range takes from the buffer.
_MOST_EXTENTS = 1 << 21  # In a window. This bounds the memory that planning one takes, and its steps.
_SMALL_DATA = 16 << 20
_PROBES = 16
_GROWTH = 8


def is_cached(node: Node, order: Order | StreamOrder, epoch: int, start: int, stop: int) -> bool:
    """Guess from a few samples whether a stretch of the order is in plain files in the page cache."""
    tables = node.tables()
    if not all(table.is_direct for table in tables):
        return False
    if sum(table.stored_bytes for table in tables) <= _SMALL_DATA:
        return True
    # New ones each time, since a probe brings its page into the cache.
    indices = np.random.default_rng().integers(start, stop, _PROBES)
    with contextlib.suppress(Exception):
        hits = [
            table.shards.is_cached(file, offset)
            for table, extents in node.extents(order.at(epoch, indices), np.zeros(_PROBES, np.int64))
            for file, _, offset, _ in extents[:: len(extents) // _PROBES or 1].tolist()
        ]
        return 4 * sum(hits) > 3 * len(hits)
    return True  # The batches will meet the same error.


class _Window:
    """The indices `start` to `stop` of an epoch's order. Its first step begins at index `origin`."""

    def __init__(self, epoch: int, origin: int, start: int, stop: int) -> None:
        self.epoch, self.origin, self.start, self.stop = epoch, origin, start, stop
        self.requests: Requests | None = None
        self.steps_left = 0
        self.started = 0
        self.running: set[int] = set()
        self.outages: list[tuple[int, ConnectionError]] = []  # The requests that ran out of tries.

    def has_read(self, count: int) -> bool:
        """Return whether the first `count` requests have ended."""
        return min(self.running, default=self.started) >= count


class Planner(Closing):
    """Reads ahead from `start` to the end of the schedule's run. Every step must go through `reading`."""

    def __init__(self, node: Node, schedule: Schedule, start: ReadPosition, buffer_bytes: int) -> None:
        self._node, self._schedule, self._budget = node, schedule, buffer_bytes // 2
        self._tables = node.tables()
        counts = (len(table.request.paths) for table in self._tables)
        self._first_files = list(itertools.accumulate(counts, initial=0))
        self._costs = Costs(
            *map(np.concatenate, zip(*(table.costs() for table in self._tables), strict=True))
        )
        self._samples_per_window = self._samples_that_fit(node.sample_bytes(), 1)
        self._ramp = 0  # Windows start at one batch and grow, so that the first batches come early.
        self._spare: list[NDArray[np.uint8]] = []
        self._changed = threading.Condition()
        self._windows: list[_Window] = []
        self._planned = (start.epoch, start.position)  # Where the last window ends.
        self._limits = max(table.concurrency() for table in self._tables)
        self._reading = self._waiting = 0  # The tasks that make requests, and the batches that wait for them.
        self._readers, self._planning = TaskGroup(IO_EXECUTOR), TaskGroup(1)
        self._planner = self._planning.submit(self._plan_run, start)

    def close(self) -> None:
        self._readers.cancel()
        self._planning.close()
        self._readers.close()
        # Cancelled tasks leave reference cycles, which must not keep the buffer until the next collection.
        self._spare = []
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
            pairs = zip(self._tables, self._first_files, strict=False)
            yield _core.BatchReads(prefetched, {table.shards: first for table, first in pairs})
        finally:
            prefetched.clear()
            with self._changed:
                for window in windows:
                    window.steps_left -= 1
                    if not window.steps_left:
                        window.requests = None
                        self._windows.remove(window)
                        self._changed.notify_all()

    def _wait_for(self, window: _Window, step: int) -> _core.Prefetched:
        assert window.requests is not None
        needed = bisect.bisect_right(window.requests.steps.data, step)
        if window.has_read(needed):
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
        if error := outage():
            raise error
        return window.requests.prefetched

    def _plan_run(self, progress: ReadPosition) -> None:
        size = self._schedule.global_batch_size
        while True:
            start = progress.position
            end = min(self._schedule.order.length, start + self._schedule.steps_left(start) * size)
            while start < end:
                with self._changed:
                    self._wait(lambda: len(self._windows) < 2)
                window = _Window(progress.epoch, start - (start - progress.position) % size, start, end)
                self._plan(window)
                window.steps_left = -((window.origin - window.stop) // size)
                self._publish(window)
                start = window.stop
            progress = self._schedule.next_epoch(progress)
            if progress.first_epoch == progress.epoch:
                return

    def _shorten(self, window: _Window, length: int) -> None:
        """Make a window about this long. None is shorter than a step, so that a step needs at most two."""
        if (stop := window.start + length) < window.stop:
            least = window.start + self._schedule.global_batch_size
            stop = self._schedule.order.cut(window.epoch, least - 1, stop)
            window.stop = min(window.stop, max(least, stop))

    def _plan(self, window: _Window) -> None:
        schedule = self._schedule
        self._shorten(window, min(self._ramp, self._samples_per_window * schedule.world_size))
        self._ramp = max(self._ramp, schedule.order.period, _GROWTH * (window.stop - window.start))
        if is_cached(self._node, schedule.order, window.epoch, window.start, window.stop):
            return
        with contextlib.suppress(Exception):
            while True:
                extents, samples = self._extents(window)
                size, stop = int(extents["size"].sum()), window.stop
                self._samples_per_window = self._samples_that_fit(size / samples, len(extents) / samples)
                if size + _EXTENT_BYTES * len(extents) <= self._budget:
                    window.requests = Requests(extents, self._costs, self._allocate)
                    return
                del extents
                self._shorten(window, self._samples_per_window * schedule.world_size * 7 // 8)
                if window.stop == stop:
                    return

    def _samples_that_fit(self, size: float, extents: float) -> int:
        """Count the samples of a window, given the bytes and the extents of one."""
        fitting = 0.98 * self._budget / (size + _EXTENT_BYTES * extents)
        return int(min(fitting, _MOST_EXTENTS / max(1, extents)))

    def _extents(self, window: _Window) -> tuple[Extents, int]:
        """Return what this rank reads in a window, and for how many samples."""
        schedule = self._schedule
        starts = np.arange(0, window.stop - window.origin, schedule.global_batch_size)
        indices = starts[:, None] + schedule.indices(ReadPosition(window.epoch, window.origin))
        inside = (indices >= window.start) & (indices < window.stop)
        steps = np.repeat(np.arange(len(starts)), inside.sum(axis=1))
        positions = schedule.order.at(window.epoch, indices[inside])
        del indices
        first_files, parts = dict(zip(self._tables, self._first_files, strict=False)), []
        for table, extents in self._node.extents(positions, steps):
            extents["file"] += first_files[table]
            parts.append(extents)
        return parts[0] if len(parts) == 1 else np.concatenate(parts), len(positions)

    def _allocate(self, size: int) -> memoryview:
        """Return an earlier window's memory if nothing uses it any more: new pages cost more than a copy."""
        memory = self._spare.pop() if self._spare else None
        self._spare.clear()
        if memory is None or len(memory) < size:
            memory = np.empty(min(self._budget, 2 * size), np.uint8)
        used: NDArray[Any] = memory[:size]
        weakref.finalize(used, self._spare.append, memory).atexit = False
        return used.data

    def _publish(self, window: _Window) -> None:
        with self._changed:
            self._windows.append(window)
            self._planned = window.epoch, window.stop
            self._changed.notify_all()
            self._start_readers()

    def _start_readers(self) -> None:
        unstarted = sum(len(window.requests or ()) - window.started for window in self._windows)
        for _ in range(min(unstarted, self._limits[self._waiting > 0] - self._reading)):
            self._reading += 1
            self._readers.submit(self._read_next)

    def _read_next(self) -> None:
        """Make the most urgent request. Each is a task of its own, so that other readers get their turns."""
        with self._changed:
            window = next((w for w in self._windows if w.started < len(w.requests or ())), None)
            if window is None or window.requests is None or self._reading > self._limits[self._waiting > 0]:
                self._reading -= 1
                return
            number = window.started
            window.started += 1
            window.running.add(number)
        try:
            with contextlib.suppress(Exception, Cancelled):
                try:
                    window.requests.read(number, self._read_into)
                except ConnectionError as error:
                    window.outages.append((number, error.with_traceback(None)))
        finally:
            with self._changed:
                window.running.remove(number)
                if window.has_read(number + 1):
                    self._changed.notify_all()
            self._readers.submit(self._read_next)

    def _read_into(self, file: int, offset: int, buffer: memoryview) -> bool:
        number = bisect.bisect_right(self._first_files, file) - 1
        return self._tables[number].read_into(file - self._first_files[number], offset, buffer)
