"""Makes one step's batch, on a thread or in a worker: reads it, replaces what fails, and transforms it."""

from __future__ import annotations

import gc
import random
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._core import IoCounter
from tfd._order.budget import BudgetOrder
from tfd._order.order import ReadPosition
from tfd._order.schedule import Schedule
from tfd._order.shuffles import derive
from tfd._read.masks import masked, with_mask_kept
from tfd._read.views.tracing import attach_sample, describe, files_of
from tfd._read.views.view import Context, View, evenly
from tfd._read.windows import shared_reads
from tfd._storage.damage import Damage, damage_of
from tfd._util.checks import check_choice
from tfd._util.messages import escape
from tfd.errors import CorruptDataError, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.requests import Extents
    from tfd._read.views.view import Positions

    Mask = NDArray[np.bool_]

_SUBSTITUTE_TRIES = 1000


class Step(NamedTuple):
    """What one batch is made of. `start` is where it begins in the epoch's order."""

    positions: Positions
    mask: Mask | None
    context: Context
    start: int
    progress: ReadPosition

    def alone(self, row: int) -> Step:
        """Return a step of only one of the samples."""
        return self._replace(
            positions=self.positions[[row]], mask=np.ones(1, bool), context=self.context.take([row])
        )

    def is_at_fault(self, error: Exception) -> bool:
        """Return whether a decoder or a user's function has raised this for one of the samples."""
        return any(error is each for each in self.context.failures or ())


class Failure(NamedTuple):
    """A sample on which a decoder or a function has raised an exception."""

    message: str
    error: Exception


class BatchResult(NamedTuple):
    """A batch, and what its consumer has to count."""

    batch: Any
    losses: list[Damage | Failure]
    io: IoCounter


@dataclass
class BatchMaker:
    """Holds all that a batch depends on beside its step, and nothing that changes."""

    view: View
    transform: Callable[[Any], Any] | None
    on_corrupt: str
    on_error: str
    schedule: Schedule | None = None  # If it skips: where substitutes come from.
    # The rest is for tfd.torch.
    collate: Callable[[list[Any]], Any] | None = None
    masks: bool = True
    masks_tuples: bool = True
    worker_init: Callable[[int], object] | None = None

    def __post_init__(self) -> None:
        check_choice("on_corrupt", self.on_corrupt, "raise", "skip")
        check_choice("on_error", self.on_error, "raise", "skip")
        self.skips = "skip" in (self.on_corrupt, self.on_error)

    def prepare_worker(self, number: int) -> None:
        gc.freeze()  # A full collection would walk all of the parent's objects, and so copy their pages.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # Its thread pool does not survive a fork.
        if self.worker_init is not None:
            self.worker_init(number)

    def make_in_worker(self, job: tuple[Step, Extents | None], memory: memoryview) -> BatchResult:
        """Seed the global generators by the step, or every forked worker would draw the same numbers."""
        step, extents = job
        seed = derive("worker", step.context.seed, step.context.epoch, step.start)
        random.seed(seed)
        np.random.seed(seed >> 32)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)
        reads = _core.BatchReads([], {}) if extents is None else shared_reads(self.view, extents, memory)
        return self.make(step, reads)

    def make(self, step: Step, reads: _core.BatchReads) -> BatchResult:
        io = reads.counter = IoCounter()
        positions, mask, given, start, progress = step
        as_samples = self.collate is not None
        context = Context(given.seed, given.epoch, given.draws, as_samples, given.encoded, reads, [])
        batch, losses = self._make(Step(positions, mask, context, start, progress))
        return BatchResult(batch, losses, io)

    def _make(self, step: Step) -> tuple[Any, list[Damage | Failure]]:
        losses: list[Damage | Failure] = []
        # After an error each sample is tried alone, and after a second one, as a transformed batch of one.
        for whole in (False, True):
            try:
                return self._batch(step), losses
            except Exception as error:
                if step.mask is None or not self._skips(error, step):
                    raise
                found = [self._loss_at(step.alone(row), whole) for row in range(len(step.positions))]
                intact = np.array([loss is None for loss in found])
                if (mended := self._mended(step, intact, whole)) is None:
                    raise
            losses += [loss for loss, real in zip(found, step.mask, strict=True) if loss and real]
            step = mended._replace(mask=(step.mask & intact)[: len(mended.positions)])
        return self._batch(step), losses

    def _mended(self, step: Step, intact: Mask, whole: bool) -> Step | None:
        """Give each failed row another sample from outside the batch, or failing that, repeat its rows."""
        positions, works, seen = step.positions.copy(), intact.copy(), set(step.positions.tolist())
        step = step._replace(positions=positions)

        def fill(candidates: Iterable[int], rows: list[int]) -> None:
            fresh = (position for position in candidates if position not in seen)
            for row in rows:
                for positions[row] in fresh:
                    seen.add(int(positions[row]))
                    if self._loss_at(step.alone(row), whole) is None:
                        works[row] = True
                        break

        assert self.schedule is not None
        spares = self.schedule.spares(step.progress)
        fill((position for some in spares for position in some.tolist()), np.flatnonzero(~intact).tolist())
        if not works.any():  # Then any one sample will do, from whatever bucket.
            length = self.schedule.order.length
            fill(self.schedule.order.at(step.progress.epoch, evenly(length, _SUBSTITUTE_TRIES)).tolist(), [0])
            if isinstance(self.schedule.order, BudgetOrder):  # It may be too large to repeat.
                works = works[:1]
        if not works.any():
            return None
        rows = np.arange(len(works))  # A repeat keeps the draw with which it has been seen to work.
        rows[~works] = np.resize(rows[works], (~works).sum())
        return step._replace(positions=positions[rows], context=step.context.take(rows))

    def _skips(self, error: Exception, step: Step) -> bool:
        if isinstance(error, CorruptDataError) and self.on_corrupt == "skip":
            return True
        is_covered = step.is_at_fault(error) or isinstance(error, SchemaError)
        return self.on_error == "skip" and is_covered and not isinstance(error, MemoryError)

    def _loss_at(self, step: Step, whole: bool) -> Damage | Failure | None:
        position = int(step.positions[0])
        try:
            if whole:
                self._batch(step)
            else:
                self.view.sample(position, step.context._replace(as_samples=True))
        except Exception as error:
            if not self._skips(error, step):
                raise
            if isinstance(error, CorruptDataError):
                return damage_of(error)
            return Failure(self._explain(error, step), error)
        return None

    def _explain(self, error: Exception, step: Step) -> str:
        """Name a sample and what has failed on it. Our own errors may name it already."""
        sample = self.view, int(step.positions[0]), step.context
        name, text = describe(*sample), escape(str(error))
        has_place = not step.is_at_fault(error) and any(escape(path) in text for path in files_of(*sample))
        return f"a sample: {text}" if name in text or has_place else f"{name}: {type(error).__name__}: {text}"

    def _batch(self, step: Step) -> Any:
        batch = self.view.read(step.positions, step.context)
        if self.collate is not None:
            batch = self._called(self.collate, list(batch), step)
        if (mask := step.mask if self.masks else None) is not None and (
            self.masks_tuples or isinstance(batch, Mapping)
        ):
            batch = masked(batch, mask)
        if self.transform is None:
            return batch
        result = self._called(self.transform, batch, step)
        if mask is None or not (self.masks_tuples or isinstance(result, Mapping)):
            return result
        return with_mask_kept(result, batch, mask)

    def _called(self, function: Callable[[Any], Any], batch: Any, step: Step) -> Any:
        try:
            return _core.call_detached(function, batch)
        except Exception as error:
            attach_sample(
                error, self.view, int(step.positions[0]), step.context, "the batch that starts with "
            )
            raise
