"""Cuts the order to come into windows that fit a budget of memory, and plans each one's requests."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._core import IoCounter
from tfd._order.order import ReadPosition
from tfd._order.schedule import Schedule
from tfd._read.requests import Costs, Requests, in_file_order, unmerged
from tfd._read.table import Table
from tfd._read.views.view import Context, View
from tfd._util.machine import memory_bytes
from tfd.errors import Error

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.requests import Extents
    from tfd._read.views.view import Positions

# What the data or its storage can cause. Reading ahead passes over these, since the batch will meet them too.
READ_FAULTS = OSError, MemoryError, Error

_EXTENT_BYTES = 32  # What keeping track of a range takes from the buffer.
_MOST_EXTENTS = 1 << 21  # In a window. This bounds the memory that planning one takes, and its steps.
_SMALL_DATA = 16 << 20
_PROBES = 16
_GROWTH = 8
_REQUESTS_PER_LANE = 3  # A window that would need more reads across more gaps instead.
_SLOWER, _NEGLIGIBLE_BYTES = 3, 32 << 20
# On an SSD, a planned request and a batch's read of one record take as long as reading this many more bytes.
_LOCAL_REQUEST_BYTES, _LOCAL_RECORD_BYTES = 16 << 10, 8 << 10


def is_cached(view: View, schedule: Schedule, epoch: int, start: int, stop: int) -> bool:
    """Guess from a few samples whether a stretch of the order is in plain files in the page cache."""
    tables = view.description.tables
    if not all(table.is_direct for table in tables):
        return False
    if sum(table.stored_bytes for table in tables) <= _SMALL_DATA:
        return True
    # New ones each time, since a probe brings its page into the cache.
    indices = np.random.default_rng().integers(start, stop, _PROBES)
    with contextlib.suppress(*READ_FAULTS):
        positions, context = schedule.order.at(epoch, indices), Context(schedule.order.seed, epoch)
        hits = [
            table.shards.is_cached(file, offset)
            for table, extents in view.extents(positions, np.zeros(_PROBES, np.int64), context)
            for file, _, offset, _ in extents[:: len(extents) // _PROBES or 1].tolist()
        ]
        return 4 * sum(hits) > 3 * len(hits)
    return True  # The batches will meet the same error.


def _sharing(schedule: Schedule) -> int:
    """Return how many ranks divide an order's runs among them. With 1, all read the same runs."""
    return schedule.world_size if schedule.order.base.is_strided else 1


def slow_order_advice(view: View, schedule: Schedule, buffer_bytes: int) -> str | None:
    """Return a warning if this order must read uncached data several times over, or record by record."""
    order, tables, size = schedule.order.base, view.description.tables, view.description.sample_bytes
    if all(table.is_direct for table in tables) and sum(t.stored_bytes for t in tables) < memory_bytes() // 2:
        return None  # It will be cached after one epoch.
    indices, advice = order.buffer_advice()
    sharing = _sharing(schedule)
    needed = 2 * size * min(indices, order.length) // sharing
    overhead = max(float(table.costs().overheads.mean()) for table in tables)
    times = min(
        max(needed / max(1, buffer_bytes), (indices > 1) * schedule.world_size / sharing), 1 + overhead / size
    )
    if run := size * order.layout(0).get("run_length", 0):  # A buffer that holds less cuts runs short.
        whole = 2 * size * min(order.period, order.length) // sharing
        request = max(size, run * min(1, buffer_bytes / max(1, whole)))
        times, needed = max(times, (1 + overhead / request) / (1 + overhead / run)), whole
    if times < _SLOWER or times * size * order.length / schedule.world_size < _NEGLIGIBLE_BYTES:
        return None
    larger = f", or raise buffer_bytes to {1.25 * needed / 1e6:,.0f} MB" * (needed > buffer_bytes)
    cost = f"In each epoch this shuffle will cost about {times:,.0f} times the reads that it needs."
    return f"{cost} {advice}{larger}."


def _first_files(view: View) -> dict[Table, int]:
    """Number the files of all a view's tables in one series, and return where each table starts."""
    tables = view.description.tables
    starts = itertools.accumulate((len(table.config.paths) for table in tables), initial=0)
    return dict(zip(tables, starts, strict=False))


def _extents_of(view: View, positions: Positions, steps: Positions, context: Context) -> Extents:
    first_files, parts = _first_files(view), []
    for table, extents in view.extents(positions, steps, context):
        extents["file"] += first_files[table]
        parts.append(extents)
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, _core.EXTENT), *parts])


def share_reads(
    view: View,
    positions: Positions,
    context: Context,
    reads: _core.BatchReads,
    allocate: Callable[[int], memoryview],
) -> Extents | None:
    """Copy what was read ahead for a batch into a worker's shared memory. Returns the ranges copied."""
    with contextlib.suppress(*READ_FAULTS):  # The batch will meet the same error.
        wanted = unmerged(_extents_of(view, positions, positions & 0, context))
        return reads.extract(wanted.requests, allocate(wanted.size))
    return None


def shared_reads(view: View, extents: Extents, memory: memoryview) -> _core.BatchReads:
    """In the worker, read from where `share_reads` has put the bytes."""
    prefetched = unmerged(extents)
    prefetched.keep_in(memory)
    for request in range(len(prefetched.requests)):
        prefetched.finish(request)
    return _core.BatchReads([prefetched], {table.shards: n for table, n in _first_files(view).items()})


@dataclass(eq=False)
class PlannedWindow:
    """The indices `start` to `stop` of an epoch's order. Its first step begins at index `origin`."""

    epoch: int
    origin: int
    start: int
    stop: int
    requests: Requests | None = None  # None if the batches are to read for themselves.

    # How far the planner has come with it.
    steps_left: int = 0
    started: int = 0
    running: dict[int, None] = field(default_factory=dict)  # In ascending order.
    outages: list[tuple[int, ConnectionError]] = field(default_factory=list)  # Requests out of tries.

    def has_read(self, count: int) -> bool:
        """Return whether the first `count` requests have ended."""
        return next(iter(self.running), self.started) >= count


class WindowPlanner:
    """Plans the windows of one rank's schedule."""

    def __init__(self, view: View, schedule: Schedule, budget: int) -> None:
        self._view, self._schedule, self._budget = view, schedule, budget
        self._tables = view.description.tables
        self._first_files = list(_first_files(view).values())
        costs = [table.costs() for table in self._tables]
        self._costs = Costs(*map(np.concatenate, zip(*costs, strict=True)))
        self._samples_per_window = self._samples_that_fit(view.description.sample_bytes, 1)
        # Windows start at one batch and grow, so that the first batches come early. That is skipped where a
        # batch's samples lie so close that reading them would read their whole runs.
        order, base = schedule.order, schedule.order.base
        runs = min(base.period, base.length) * view.description.sample_bytes // _sharing(schedule)
        are_close = runs <= schedule.batch_size * self._costs.gaps.max(initial=0)
        self._ramp = order.period if are_close or order.budget else 0
        self._spare: list[NDArray[np.uint8]] = []

    def each(self, progress: ReadPosition) -> Iterator[PlannedWindow]:
        """Yield the windows from `progress` to the end of the run."""
        size = self._schedule.global_batch_size
        while True:
            start = progress.position
            end = min(self._schedule.order.length, start + self._schedule.steps_left(start) * size)
            while start < end:
                window = PlannedWindow(progress.epoch, start - (start - progress.position) % size, start, end)
                self._plan(window)
                window.steps_left = -((window.origin - window.stop) // size)
                start = window.stop
                yield window
            progress = self._schedule.next_epoch(progress)
            if progress.first_epoch == progress.epoch:
                return

    def _shorten(self, window: PlannedWindow, length: int) -> None:
        """Make a window about this long. None is shorter than a step, so that a step needs at most two."""
        if (stop := window.start + length) < window.stop:
            least = window.start + self._schedule.global_batch_size
            stop = self._schedule.order.cut(window.epoch, least - 1, stop)
            window.stop = min(window.stop, max(least, stop))

    def _plan(self, window: PlannedWindow) -> None:
        schedule = self._schedule
        self._shorten(window, min(self._ramp, self._samples_per_window * schedule.world_size))
        self._ramp = max(self._ramp, schedule.order.period, _GROWTH * (window.stop - window.start))
        if is_cached(self._view, schedule, window.epoch, window.start, window.stop):
            return
        with contextlib.suppress(*READ_FAULTS):
            while True:
                extents, samples = self._extents(window)
                if not len(extents):  # This rank has no sample here, or none from files.
                    return
                size, stop = int(extents["size"].sum()), window.stop
                self._samples_per_window = self._samples_that_fit(size / samples, len(extents) / samples)
                if size + _EXTENT_BYTES * len(extents) <= self._budget:
                    requests = Requests(extents, self._costs_for(window.epoch, extents), self._allocate)
                    window.requests = requests if self._is_worth(requests, size, len(extents)) else None
                    return
                del extents
                self._shorten(window, self._samples_per_window * schedule.world_size * 7 // 8)
                if window.stop == stop:
                    return

    def _costs_for(self, epoch: int, extents: Extents) -> Costs:
        """Keep the stream order's requests from reading across the runs of other ranks and later rounds."""
        order, stored = self._schedule.order.base, sum(table.stored_bytes for table in self._tables)
        if stored <= _SMALL_DATA or "lanes" not in (layout := order.layout(epoch)):
            return self._costs
        # A run's size in the files includes what the view leaves out. Compressed gaps are inflated anyway.
        run = stored * min(layout["run_length"] / order.length, 1 / layout["lanes"])
        is_plain = np.concatenate([table.index.shards["compression"] == b"" for table in self._tables])
        gaps = np.where(is_plain, np.minimum(self._costs.gaps, int(run / 2)), self._costs.gaps)
        requests = len(_core.Prefetched(extents, gaps, self._costs.limits).requests)
        is_few = requests <= _REQUESTS_PER_LANE * layout["lanes"]
        return self._costs._replace(gaps=gaps) if is_few else self._costs

    def _is_worth(self, requests: Requests, size: int, extents: int) -> bool:
        """Return whether these requests beat the kernel, which reads scattered local records cheaply."""
        planned = int(requests.prefetched.requests["size"].sum()) + _LOCAL_REQUEST_BYTES * len(requests)
        return planned < size + _LOCAL_RECORD_BYTES * extents or not all(t.is_direct for t in self._tables)

    def _samples_that_fit(self, size: float, extents: float) -> int:
        """Count the indices of a window, given the bytes and the extents of one sample."""
        fitting = 0.98 * self._budget / (size + _EXTENT_BYTES * extents)
        return int(min(fitting, _MOST_EXTENTS / max(1, extents)) / self._schedule.order.density)

    def _extents(self, window: PlannedWindow) -> tuple[Extents, int]:
        """Return what this rank reads in a window, and for how many samples."""
        schedule = self._schedule
        positions, steps, draws = schedule.stretch(window.epoch, window.origin, window.start, window.stop)
        context = Context(schedule.order.seed, window.epoch, draws)
        return in_file_order(_extents_of(self._view, positions, steps, context)), len(positions)

    def _allocate(self, size: int) -> memoryview:
        """Return an earlier window's memory if nothing uses it any more: new pages cost more than a copy."""
        memory = next((spare for spare in self._spare if len(spare) >= size), None)
        self._spare.clear()
        if memory is None:
            memory = np.empty(min(self._budget, 2 * size), np.uint8)
            memory[:size:4096] = 0  # Or the event loop would wait for the new pages, holding the GIL.
        used: NDArray[Any] = memory[:size]
        weakref.finalize(used, self._spare.append, memory).atexit = False
        return used.data

    def free(self) -> None:
        """Stop keeping memory for later windows."""
        self._spare = []

    def first_files(self) -> dict[_core.Shards, int]:
        """Return the number that each table's first file has in the requests."""
        return {table.shards: first for table, first in zip(self._tables, self._first_files, strict=True)}

    def _locate(self, file: int) -> tuple[Table, int]:
        """Return a file's table and its number there, given its number among those of all the tables."""
        number = bisect.bisect_right(self._first_files, file) - 1
        return self._tables[number], file - self._first_files[number]

    def is_remote(self, file: int) -> bool:
        table, file = self._locate(file)
        return not table.config.paths[file].store.is_mounted

    def read_into(self, file: int, offset: int, buffer: memoryview, counter: IoCounter | None) -> int:
        table, file = self._locate(file)
        return table.read_into(file, offset, buffer, counter)

    async def fetch_into(self, file: int, offset: int, buffer: memoryview, counter: IoCounter | None) -> int:
        table, file = self._locate(file)
        return await table.external.fetch_into(file, offset, buffer, counter, recheck=True)
