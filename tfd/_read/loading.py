"""Makes one step's batch, on a thread or in a worker: reads it, replaces what fails, and transforms it."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._features.collate import one_type_per_column
from tfd._features.ragged import Ragged
from tfd._order.shuffles import derive
from tfd._read.views.failures import blame, explain, is_blamed
from tfd._read.views.node import EpochSeed, Node
from tfd._read.windows import Parcel
from tfd._storage.damage import Damage, damage_of
from tfd._storage.store import IoCounter, io_counter
from tfd.errors import CorruptDataError, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.views.node import Positions

    Mask = NDArray[np.bool_]

MASK_COLUMN = "__mask__"

_SUBSTITUTE_TRIES = 1000


class Step(NamedTuple):
    """What one batch is made of. `start` is where it begins in the epoch's order."""

    positions: Positions
    mask: Mask | None
    epoch_seed: EpochSeed
    start: int

    def alone(self, row: int) -> Step:
        """Return a step of only one of the samples."""
        return Step(self.positions[[row]], np.ones(1, bool), self.epoch_seed.take([row]), self.start)


class Failure(NamedTuple):
    """A sample on which a decoder or a function has raised an exception."""

    message: str
    error: Exception


class Made(NamedTuple):
    """A batch, and what its consumer has to count and to say about it."""

    batch: Any
    losses: list[Damage | Failure]
    warning: str | None
    io: IoCounter


def _row_counts(columns: Any) -> set[int]:
    """Return the lengths of the columns, at any depth."""
    if isinstance(columns, (dict, tuple)):
        return set().union(*map(_row_counts, columns.values() if isinstance(columns, dict) else columns))
    if isinstance(columns, (list, Ragged)):
        return {len(columns)}
    return set(tuple(getattr(columns, "shape", ()))[:1])


@dataclass
class BatchMaker:
    """Holds all that a batch depends on beside its step, and nothing that changes."""

    node: Node
    transform: Callable[[Any], Any] | None
    skips_damage: bool
    skips_errors: bool
    # The rest is for tfd.torch.
    collate: Callable[[list[Any]], Any] | None = None
    one_type_per_column: bool = False
    masks_tuples: bool = True
    worker_init: Callable[[int], object] | None = None

    def prepare_worker(self, number: int) -> None:
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # Its thread pool does not survive a fork.
        if self.worker_init is not None:
            self.worker_init(number)

    def make_in_worker(self, job: tuple[Step, Parcel | None]) -> Made:
        """Seed the global generators by the step, or every forked worker would draw the same numbers."""
        step, parcel = job
        seed = derive("worker", step.epoch_seed.seed, step.epoch_seed.epoch, step.start)
        random.seed(seed)
        np.random.seed(seed >> 32)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)
        return self.make(step, parcel.opened(self.node) if parcel else _core.BatchReads([], {}))

    def make(self, step: Step, reads: _core.BatchReads) -> Made:
        io = IoCounter()
        previous = _core.batch_reads.set(reads), io_counter.set(io)
        strict = one_type_per_column.set(self.one_type_per_column)
        try:
            batch, losses, warning = self._make(step)
        finally:
            _core.batch_reads.reset(previous[0])
            io_counter.reset(previous[1])
            one_type_per_column.reset(strict)
        io.add(reads.requests, reads.bytes_read, reads.bytes_used)
        return Made(batch, losses, warning, io)

    def _make(self, step: Step) -> tuple[Any, list[Damage | Failure], str | None]:
        losses: list[Damage | Failure] = []
        # After an error each sample is tried alone, and after a second one, as a transformed batch of one.
        for whole in (False, True):
            try:
                batch, warning = self._batch(step)
                return batch, losses, warning
            except Exception as error:
                if step.mask is None or not self._skips(error):
                    raise
                found = [self._loss_at(step.alone(row), whole) for row in range(len(step.positions))]
                intact = np.array([loss is None for loss in found])
                substitute = int(step.positions[intact][0]) if intact.any() else self._any_intact(step, whole)
                if substitute is None:
                    raise
            losses += [loss for loss, real in zip(found, step.mask, strict=True) if loss and real]
            # A substitute keeps the draw with which it has been seen to work.
            seed = step.epoch_seed.take(np.where(intact, np.arange(len(intact)), intact.argmax()))
            step = Step(np.where(intact, step.positions, substitute), step.mask & intact, seed, step.start)
        batch, warning = self._batch(step)
        return batch, losses, warning

    def _skips(self, error: Exception) -> bool:
        if isinstance(error, CorruptDataError) and self.skips_damage:
            return True
        is_covered = is_blamed(error) or isinstance(error, SchemaError)
        return self.skips_errors and is_covered and not isinstance(error, MemoryError)

    def _loss_at(self, step: Step, whole: bool) -> Damage | Failure | None:
        position = int(step.positions[0])
        try:
            if whole:
                self._batch(step)
            else:
                self.node.sample(position, step.epoch_seed)
        except Exception as error:
            if not self._skips(error):
                raise
            if isinstance(error, CorruptDataError):
                return damage_of(error)
            return Failure(explain(error, self.node, position), error)
        return None

    def _any_intact(self, step: Step, whole: bool) -> int | None:
        """Find an intact sample anywhere, for a batch that has none."""
        length = self.node.length
        spread = range(step.start, step.start + length, -(-length // _SUBSTITUTE_TRIES))
        tries = (step.alone(0)._replace(positions=np.array([at % length], np.int64)) for at in spread)
        return next((int(one.positions[0]) for one in tries if self._loss_at(one, whole) is None), None)

    def _batch(self, step: Step) -> tuple[Any, str | None]:
        if self.collate is None:
            batch = self.node.batch(step.positions, step.epoch_seed)
        else:
            batch = self._called(self.collate, list(self.node.samples(step.positions, step.epoch_seed)), step)
        if (mask := step.mask) is not None:
            batch = self._masked(batch, mask)
        if self.transform is None:
            return batch, None
        batch = self._called(self.transform, batch, step)
        if mask is None or not isinstance(batch, dict) or batch.get(MASK_COLUMN, mask) is not mask:
            return batch, None
        # The transform's result keeps the mask, unless it has another number of rows.
        columns = {name: column for name, column in batch.items() if name != MASK_COLUMN}
        counts = _row_counts(columns)
        if not counts or len(mask) in counts:
            return batch if MASK_COLUMN in batch else self._masked(batch, mask), None
        warning = (
            f"The transform changed a batch's {len(mask)} rows to {min(counts)}, so the batch has no "
            f"{MASK_COLUMN} and its padding counts as data. Have the transform drop the rows where "
            "the mask is false, or return a mask for the new rows."
        )
        return columns, None if mask.all() else warning

    def _called(self, function: Callable[[Any], Any], batch: Any, step: Step) -> Any:
        try:
            return function(batch)
        except Exception as error:
            blame(error, self.node, int(step.positions[0]), "the batch that starts with ")
            raise

    def _masked(self, batch: Any, mask: Mask) -> Any:
        if isinstance(batch, Mapping):
            return {**batch, MASK_COLUMN: mask}
        if not self.masks_tuples:
            return batch
        return (*batch, mask) if isinstance(batch, tuple) else (batch, mask)
