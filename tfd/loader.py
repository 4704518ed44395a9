"""Shuffled batches, read ahead on threads and made on threads or in worker processes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Generator, Iterator, Sized
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

from tfd import _core
from tfd._order import frameworks
from tfd._order.resumable import DEFAULT_WINDOW, Resumable, Shuffle, make_schedule
from tfd._order.schedule import ReadPosition, Remainder
from tfd._read.advice import slow_order_advice
from tfd._read.loading import BatchMaker, Failure, Made, Step
from tfd._read.planner import Planner
from tfd._read.views.view import Context
from tfd._read.windows import Parcel, is_cached
from tfd._storage.damage import OnCorrupt, Skipped
from tfd._storage.store import IoCounter
from tfd._util.checks import at_least, check_choice
from tfd._util.machine import cpu_count, memory_bytes
from tfd._util.messages import add_note, warn
from tfd._util.processes import CALLS_PER_WORKER, WorkerPool
from tfd._util.resources import Closing
from tfd._util.threads import ordered_map
from tfd.dataset import Dataset, as_dataset

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = ["Loader"]

_MOST_THREADS = 4
_LIGHT_BYTES = 256 << 10
_QUICK_SECONDS = 0.0003
_MOST_EXCESS_SECONDS = 0.05
_FAILURE_SPAN, _MOST_FAILURES = 100, 0.9  # More failures than that, among so many samples, are a bug.

_T = TypeVar("_T")


def _map_while_quick(load: Callable[[ReadPosition], _T], steps: Iterator[ReadPosition]) -> Iterator[_T]:
    """Load in the caller for as long as that costs about as little as a handover from a thread would."""
    excess = 0.0
    for progress in steps:
        began = time.thread_time()
        loaded = load(progress)
        excess = max(0.0, excess + time.thread_time() - began - _QUICK_SECONDS)
        yield loaded
        if excess > _MOST_EXCESS_SECONDS:
            return


class Loader(Resumable, Closing):
    """Iterates over this rank's batches of a dataset, as columns, in the order of a `Sampler`.

    Args:
        ds: A `Dataset`, or any object with `__len__` and either `get_batch` or `__getitem__`.
        transform: Applied to each batch, on the threads or in the workers. It is given `__mask__`, and what
            it returns keeps the mask. If it changes the number of rows, it must return its own.
        threads: By default one for each CPU, up to 4, and none for small batches that take under 0.3 ms and
            run no function of yours. With 0, batches are made in the caller.
        workers: Make the batches in this many processes instead, for functions that hold the GIL. They last
            until the loader is closed or collected.
        start_method: How workers start: "fork", "spawn" or "forkserver". By default, as in multiprocessing.
        prefetch: How many more batches to prepare than are being made.
        buffer_bytes: The most memory to read ahead into, when the data is not in the page cache. It never
            changes the order. Half holds the batches in use, and half is filled with up to 2 million further
            records. Under a full shuffle of data larger than this, batches can therefore come in bursts.
        on_corrupt: "skip" replaces a damaged record with another, warns, and counts it in `.skipped`.
        on_error: "skip" does the same for a sample on which a decoder or a function of yours raises an
            exception, unless nearly all do. The batch's samples are retried one by one to find it.
        restart: Begin each loop with a new epoch, as PyTorch does, except just after `load_state_dict`. By
            default, a loop goes on where the last one stopped.

    Raises:
        InputError: An argument is out of range, or the dataset is too small to give every rank a batch.

    The other arguments are those of `Sampler`. Under `remainder="pad"` or either "skip", a batch has a column
    `__mask__` that is false for padding and replacements. In a tuple, it is the last item.
    """

    def __init__(
        self,
        ds: Dataset | Sized,
        batch_size: int,
        *,
        shuffle: Shuffle = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: Remainder = "drop",
        block_size: int | None = None,
        window: int = DEFAULT_WINDOW,
        lanes: int | None = None,
        run_length: int | None = None,
        epochs: int | None = 1,
        weights: ArrayLike | None = None,
        buckets: ArrayLike | None = None,
        transform: Callable[[Any], Any] | None = None,
        threads: int | None = None,
        prefetch: int = 2,
        buffer_bytes: int = 1 << 30,
        on_corrupt: OnCorrupt = "raise",
        on_error: Literal["raise", "skip"] = "raise",
        workers: int = 0,
        start_method: Literal["fork", "spawn", "forkserver"] | None = None,
        restart: bool = False,
    ) -> None:
        ds = as_dataset(ds, "Loader")
        check_choice("on_corrupt", on_corrupt, "raise", "skip")
        check_choice("on_error", on_error, "raise", "skip")
        check_choice("start_method", start_method, None, *multiprocessing.get_all_start_methods())
        schedule = make_schedule(
            len(ds),
            batch_size,
            sample_bytes=ds._view.description.run_bytes,
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world_size=world_size,
            remainder=remainder,
            block_size=block_size,
            window=window,
            lanes=lanes,
            run_length=run_length,
            epochs=epochs,
            weights=weights,
            buckets=buckets,
        )
        super().__init__(
            schedule, ds._view.description.identity, restart, sorted(ds._view.description.settings)
        )
        self.dataset = ds
        self.skipped = Skipped()
        self._maker = BatchMaker(ds._view, schedule, transform, on_corrupt == "skip", on_error == "skip")
        self._threads = (
            min(cpu_count(), _MOST_THREADS) if threads is None else at_least("threads", threads, 0)
        )
        self._workers, self._start_method = at_least("workers", workers, 0), start_method
        self._pool: WorkerPool | None = None
        is_light = (
            ds._view.description.sample_bytes * self.batch_size <= _LIGHT_BYTES
            and not ds._view.description.is_mapped
        )
        self._may_skip_threads = threads is None and transform is None and is_light and not workers
        self._prefetch = at_least("prefetch", prefetch, 0)
        self._buffer_bytes = min(at_least("buffer_bytes", buffer_bytes, 0), memory_bytes() // 2)
        self._advised = False
        self._recent_samples = self._recent_failures = 0
        self._io = IoCounter()
        self._waited = 0.0

    @property
    def sampler(self) -> NoReturn:
        """Accelerate and transformers ask for this when they resume."""
        raise AttributeError(f"A Loader has no sampler. {frameworks.ADVICE}")

    def close(self) -> None:
        """End the workers. A later loop starts new ones."""
        if self._pool is not None:
            self._pool.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None}

    def stats(self) -> dict[str, float]:
        """Return this loader's totals so far, on this rank.

        Returns:
            `requests` and `bytes_read`, which count repeated requests and what has been read ahead;
            `bytes_used`, the stored size of what went into batches, once inflated; and `wait_seconds`,
            the time that your loop waited for batches.
        """
        io = self._io
        return {
            "requests": io.requests,
            "bytes_read": io.bytes,
            "bytes_used": io.used,
            "wait_seconds": self._waited,
        }

    def __iter__(self) -> Iterator[Any]:
        self._warn_of_framework()
        return self._iterate(self._batches)

    def _batches(self, steps: Iterator[ReadPosition]) -> Generator[tuple[ReadPosition, Any], None, None]:
        while True:
            process, asked = os.getpid(), time.perf_counter()
            with contextlib.closing(self._loaded(steps)) as loaded:
                for progress, made in loaded:
                    self._account_for(progress, made)
                    self._waited += time.perf_counter() - asked
                    yield progress, made.batch
                    asked = time.perf_counter()
                    if os.getpid() != process:
                        # A fork leaves the threads behind, and the batches that they had begun.
                        steps = itertools.islice(self._schedule.steps(progress), 1, None)
                        break
                else:
                    return

    def _account_for(self, progress: ReadPosition, made: Made) -> None:
        if self._maker.skips_errors:
            failures = [loss for loss in made.losses if isinstance(loss, Failure)]
            self._refuse_many(int(self._schedule.mask(progress).sum()), failures)
        for loss in made.losses:
            if isinstance(loss, Failure):
                self.skipped.records += 1
                warn(f"Skipped {loss.message}")
            else:
                self.skipped.count(loss)

    def _refuse_many(self, count: int, failures: list[Failure]) -> None:
        samples, failed = self._recent_samples + count, self._recent_failures + len(failures)
        share = min(len(self.dataset), self._schedule.order.length) // self.world_size
        is_enough = samples >= min(_FAILURE_SPAN, share, self._schedule.steps_left(0) * self.batch_size)
        self._recent_samples, self._recent_failures = (0, 0) if is_enough else (samples, failed)
        if is_enough and failures and failed > _MOST_FAILURES * samples:
            add_note(
                failures[-1].error, f"It is not skipped, since {failed} of {samples} samples have failed."
            )
            raise failures[-1].error

    def _loaded(self, steps: Iterator[ReadPosition]) -> Generator[tuple[ReadPosition, Made], None, None]:
        if (first := next(steps, None)) is None:
            return
        if self._workers and not (self._pool and self._pool.is_usable()):
            self.close()
            maker = self._maker
            self._pool = WorkerPool(
                maker.make_in_worker, maker.prepare_worker, self._workers, self._start_method
            )
        planner, threads = self._start_planner(first), CALLS_PER_WORKER * self._workers or self._threads
        load = functools.partial(self._load, planner)
        steps = itertools.chain([first], steps)
        with planner or contextlib.nullcontext():
            if self._may_skip_threads:
                yield from _map_while_quick(load, steps)
            yield from ordered_map(load, steps, threads, max(1, threads - 1 + self._prefetch))

    def _start_planner(self, start: ReadPosition) -> Planner | None:
        view, order = self.dataset._view, self._schedule.order
        if is_cached(view, self._schedule, start.epoch, 0, order.length):
            return None
        if not self._advised:
            self._advised = True
            if advice := slow_order_advice(view, self._schedule, max(1, self._buffer_bytes)):
                warn(advice)
        return Planner(view, self._schedule, start, self._buffer_bytes, self._io)

    def _load(self, planner: Planner | None, progress: ReadPosition) -> tuple[ReadPosition, Made]:
        schedule, maker = self._schedule, self._maker
        is_masked = maker.skips_damage or maker.skips_errors or schedule.remainder == "pad"
        step = Step(
            schedule.positions(progress),
            schedule.mask(progress) if is_masked else None,
            Context(schedule.order.seed, progress.epoch, schedule.draws(progress)),
            progress.position + schedule.rank * schedule.batch_size,
            progress,
        )
        with (
            planner.reading(progress)
            if planner
            else contextlib.nullcontext(_core.BatchReads([], {})) as reads
        ):
            if self._pool is None:
                made = maker.make(step, reads)
            else:
                parcel = planner and Parcel.of(maker.view, step.positions, step.context, reads)
                made = self._pool.call((step, parcel))
        self._io.add(made.io.requests, made.io.bytes, made.io.used)
        return progress, made
