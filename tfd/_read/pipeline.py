"""Turns a schedule's steps into batches: reads ahead, and makes them on threads or in worker processes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from tfd import _core
from tfd._core import IoCounter
from tfd._order.order import ReadPosition
from tfd._order.schedule import PositionsAhead, Schedule
from tfd._read.loading import BatchMaker, BatchResult, Failure, Step
from tfd._read.masks import masked
from tfd._read.planner import Planner
from tfd._read.tuning import ThreadTuner, map_while_quick
from tfd._read.views.view import Context
from tfd._read.windows import is_cached, share_reads, slow_order_advice
from tfd._storage.damage import Skipped
from tfd._util.cancel import result_of
from tfd._util.checks import at_least, check_choice
from tfd._util.machine import cpu_share, local_world_size, memory_bytes
from tfd._util.messages import add_note, warn
from tfd._util.processes import CALLS_PER_WORKER, WorkerPool
from tfd._util.threads import TaskGroup, ordered_map

if TYPE_CHECKING:
    from tfd._order.order import Positions

_WORKERS_PER_THREAD = 4  # One thread sends them their steps, and one receives their batches.
_LIGHT_BYTES, _HEAVY_BYTES = 256 << 10, 8 << 20  # Of a batch.
_FAILURE_SPAN, _MOST_FAILURES = 100, 0.9  # More failures than that, among so many samples, are a bug.


def _rows(schedule: Schedule) -> float:
    return schedule.batch_size * schedule.order.density


@dataclasses.dataclass(eq=False)
class Pipeline:
    """The options are those of `Loader`. `finish` is applied to each batch in this process, on a thread."""

    maker: BatchMaker
    threads: int | None
    prefetch: int
    buffer_bytes: int
    workers: int
    start_method: str | None
    finish: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        check_choice("start_method", self.start_method, None, *multiprocessing.get_all_start_methods())
        for name in ("prefetch", "buffer_bytes", "workers", *["threads"] * (self.threads is not None)):
            setattr(self, name, at_least(name, getattr(self, name), 0))
        self.buffer_bytes = min(self.buffer_bytes, memory_bytes() // 2 // local_world_size())
        self._tuner: ThreadTuner | None = None
        self.skipped, self._io, self._waited = Skipped(), IoCounter(), 0.0
        self._pool: WorkerPool | None = None
        self._advised = False
        self._recent_samples = self._recent_failures = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None, "_tuner": None}

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def stats(self) -> dict[str, float]:
        io = self._io
        return {
            "requests": io.requests,
            "bytes_read": io.bytes,
            "bytes_used": io.used,
            "wait_seconds": self._waited,
        }

    def batches(
        self, schedule: Schedule, steps: Iterator[ReadPosition]
    ) -> Generator[tuple[ReadPosition, Any], None, None]:
        while True:
            process, asked = os.getpid(), time.perf_counter()
            with contextlib.closing(self._results(schedule, steps)) as results:
                for progress, result in results:
                    if self.maker.skips:
                        self._account_for(schedule, progress, result)
                    self._waited += time.perf_counter() - asked
                    yield progress, result.batch
                    asked = time.perf_counter()
                    if os.getpid() != process:
                        # A fork leaves the threads behind, and the batches that they had begun.
                        steps = itertools.islice(schedule.steps(progress), 1, None)
                        break
                else:
                    return

    def _account_for(self, schedule: Schedule, progress: ReadPosition, result: BatchResult) -> None:
        if self.maker.on_error == "skip":
            self._refuse_many(
                schedule, progress, [loss for loss in result.losses if isinstance(loss, Failure)]
            )
        for loss in result.losses:
            if isinstance(loss, Failure):
                self.skipped.records += 1
                warn(f"Skipped {loss.message}")
            else:
                self.skipped.count(loss)

    def _refuse_many(self, schedule: Schedule, progress: ReadPosition, failures: list[Failure]) -> None:
        samples = self._recent_samples + int(schedule.mask(progress).sum())
        failed = self._recent_failures + len(failures)
        share = min(self.maker.view.length, schedule.order.base.length) // schedule.world_size
        is_enough = samples >= min(_FAILURE_SPAN, share, schedule.steps_left(0) * _rows(schedule))
        self._recent_samples, self._recent_failures = (0, 0) if is_enough else (samples, failed)
        if is_enough and failures and failed > _MOST_FAILURES * samples:
            add_note(
                failures[-1].error, f"It is not skipped, since {failed} of {samples} samples have failed."
            )
            raise failures[-1].error

    def _results(
        self, schedule: Schedule, steps: Iterator[ReadPosition]
    ) -> Generator[tuple[ReadPosition, BatchResult], None, None]:
        if (first := next(steps, None)) is None:
            return
        if self.maker.skips and self.maker.schedule is not schedule:
            self.maker = dataclasses.replace(self.maker, schedule=schedule)
            self.close()  # The workers have the old one.
        maker, known = self.maker, self.maker.view.description
        if self.workers and not (self._pool and self._pool.is_usable()):
            self.close()
            self._pool = WorkerPool(
                maker.make_in_worker, maker.prepare_worker, self.workers, self.start_method
            )
        has_functions = known.is_mapped or maker.transform or maker.collate
        size, threads = known.sample_bytes * _rows(schedule), self.threads
        is_light = size <= _LIGHT_BYTES and not has_functions
        is_remote = not any(table.config.paths[0].store.is_mounted for table in known.tables)
        if threads is None and is_remote and size >= _HEAVY_BYTES and not (has_functions or known.decoded):
            threads = 1  # It copies faster than the bytes come, and each thread's heap keeps a few batches.
        planner = self._start_planner(schedule, first)
        positions, steps = PositionsAhead(schedule), itertools.chain([first], steps)
        load = functools.partial(self._load, schedule, positions, planner)
        with planner or contextlib.nullcontext():
            if self._pool is not None:
                yield from self._from_workers(self._pool, schedule, planner, steps)
            elif threads is not None:
                yield from ordered_map(load, steps, threads, max(1, threads - 1 + self.prefetch))
            else:
                yield from map_while_quick(load, steps) if is_light else ()
                self._tuner = self._tuner or ThreadTuner(cpu_share(), self.prefetch)
                yield from self._tuner.map(load, steps)

    def _start_planner(self, schedule: Schedule, start: ReadPosition) -> Planner | None:
        view = self.maker.view
        if is_cached(view, schedule, start.epoch, 0, schedule.order.length):
            return None
        if not self._advised and (advice := slow_order_advice(view, schedule, self.buffer_bytes)):
            self._advised = True
            warn(advice)
        return Planner(view, schedule, start, self.buffer_bytes, self._io)

    def _step(self, schedule: Schedule, progress: ReadPosition, positions: Positions) -> Step:
        return Step(
            positions,
            schedule.mask(progress) if self.maker.skips or schedule.remainder == "pad" else None,
            Context(schedule.order.seed, progress.epoch, schedule.draws(progress)),
            progress.position + schedule.rank * schedule.batch_size,
            progress,
        )

    def _load(
        self, schedule: Schedule, positions: PositionsAhead, planner: Planner | None, progress: ReadPosition
    ) -> tuple[ReadPosition, BatchResult]:
        step = self._step(schedule, progress, positions(progress))
        if planner is None:
            result = self.maker.make(step, _core.BatchReads([], {}))
        else:
            with planner.reading(progress) as reads:
                result = self.maker.make(step, reads)
        return self._finished(schedule, step, result)

    def _from_workers(
        self, pool: WorkerPool, schedule: Schedule, planner: Planner | None, steps: Iterator[ReadPosition]
    ) -> Iterator[tuple[ReadPosition, BatchResult]]:
        def send(progress: ReadPosition) -> Future[tuple[ReadPosition, BatchResult]]:
            step = self._step(schedule, progress, schedule.positions(progress))
            finish = functools.partial(self._finished, schedule, step)
            if planner is None:
                return pool.submit(lambda _: (step, None), receivers, finish)
            with planner.reading(progress) as reads:
                share = functools.partial(share_reads, self.maker.view, step.positions, step.context, reads)
                return pool.submit(lambda allocate: (step, share(allocate)), receivers, finish)

        threads, ahead = -(-self.workers // _WORKERS_PER_THREAD), CALLS_PER_WORKER * self.workers - 1
        with (
            contextlib.closing(TaskGroup(threads)) as receivers,
            contextlib.closing(ordered_map(send, steps, threads, ahead + self.prefetch)) as calls,
        ):
            yield from (result_of(call) for call in calls)

    def _finished(
        self, schedule: Schedule, step: Step, result: BatchResult
    ) -> tuple[ReadPosition, BatchResult]:
        progress = step.progress
        self._io.add(result.io.requests, result.io.bytes, result.io.used)
        if step.mask is None and schedule.must_pad(progress) and isinstance(result.batch, Mapping):
            result = result._replace(batch=masked(result.batch, schedule.mask(progress)))
        return progress, result if self.finish is None else result._replace(batch=self.finish(result.batch))
