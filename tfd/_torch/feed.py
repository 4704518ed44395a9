"""Keeps a loader's cursor in step with a job whose ranks and epochs a framework decides."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Generator, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from tfd._order import ranks
from tfd._order.cursor import Cursor
from tfd._order.order import ReadPosition
from tfd._order.sampling import Sampling
from tfd._order.schedule import Schedule
from tfd._read.loading import BatchMaker
from tfd._read.pipeline import Pipeline
from tfd._torch.tensors import to_tensors
from tfd._util.checks import from_arguments
from tfd._util.messages import warn
from tfd.dataset import Dataset
from tfd.errors import InputError


def running_accelerate() -> Any:
    """Return the accelerate package if an Accelerator has been made."""
    accelerate = sys.modules.get("accelerate")
    return accelerate if accelerate and accelerate.state.is_initialized() else None


def _finish(device: int | None, batch: Any) -> Any:
    """`device` is the GPU to pin memory for. A new thread would turn to the first one."""
    with contextlib.nullcontext() if device is None else torch.cuda.device(device):
        return to_tensors(batch, device is not None)


class _Loop(SimpleNamespace):
    """What Accelerate reads of a running loop, to sync gradients and to trim gathered metrics."""

    __eq__, __ne__ = object.__eq__, object.__ne__


class Feed:
    """`arguments` are those of a Loader, and of its BatchMaker. A `remainder` of None suits the job."""

    def __init__(self, dataset: Dataset, arguments: Mapping[str, Any], pin_memory: bool) -> None:
        self.dataset, self.pin_memory, self.to_device = dataset, pin_memory, False
        self.remainder, self._ranks = arguments["remainder"], (arguments["rank"], arguments["world_size"])
        self.sampling = from_arguments(Sampling, arguments, remainder=self.remainder or "spread")
        maker = from_arguments(BatchMaker, arguments, view=dataset._view)
        # A mask that nobody has asked for must not change the length of a tuple.
        maker.masks_tuples = maker.skips or self.remainder == "pad"
        self.pipeline = from_arguments(Pipeline, arguments, maker=maker)
        self._dataset_context: object = None  # The latest that `set_epoch` gave the dataset.
        rank, known = self._ranks[0] or 0, dataset._view.description
        self._job: tuple[int, int, Any] = rank, self._ranks[1] or rank + 1, self.sampling.remainder
        self._schedule = self._new_schedule(*self._job)
        self._cursor = Cursor(self._schedule, known.identity, known.settings, arguments["restart"])
        self._placed = self._job

    def _new_schedule(self, rank: int, world_size: int, remainder: Any) -> Schedule:
        view, sampling = self.dataset._view, dataclasses.replace(self.sampling, remainder=remainder)
        return sampling.schedule(view.length, view.description.sizes, rank, world_size)

    def schedule(self, starting: bool = False) -> Schedule:
        """Return the schedule for the job as it is now. A loader may be made before its ranks are known."""
        try:
            rank, size = ranks.resolve(*self._ranks)
        except InputError:
            if starting:
                raise
            rank, size, _ = self._job  # Lightning sets only half of the variables at first.
        # Accelerate gathers an evaluation's results, for which all ranks need batches of one size.
        gathers = size > 1 and not self.sampling.shuffle and running_accelerate()
        if (job := (rank, size, self.remainder or ("pad" if gathers else "spread"))) != self._job:
            self._schedule, self._job = self._new_schedule(*job), job
        return self._schedule

    def cursor(self, starting: bool = False, moving: bool = False) -> Cursor:
        """Return the cursor. An epoch that has been begun keeps its schedule until the next loop starts."""
        schedule, cursor = self.schedule(starting), self._cursor
        if self._placed != self._job and (
            starting or moving or cursor.is_restored or not cursor.progress.position
        ):
            cursor.move_to(schedule)
            self._placed = self._job
        # Not the class's default, of which an unpickled Feed would have a copy.
        if (context := vars(self.dataset).get("_context")) is not self._dataset_context and context:
            self._dataset_context = context
            self.set_epoch(context.epoch)
        return cursor

    def set_epoch(self, epoch: int) -> None:
        cursor = self.cursor()
        if cursor.is_restored and epoch < cursor.progress.epoch:
            warn(
                f"The loader was restored in epoch {cursor.progress.epoch}, and is now set back to epoch "
                f"{epoch}. If a framework counts the epochs, restore its count too."
            )
        cursor.set_epoch(epoch)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cursor(moving=True).load(state)

    def batches(self, start: ReadPosition | None = None) -> Generator[Any, None, None]:
        """Run one loop. It begins at the first `next`, since Lightning sets the epoch after `iter`."""
        cursor = self.cursor(starting=True)
        if start is not None:
            cursor.seek(start, restored=True)
        pins = self.pin_memory and torch.cuda.is_available()
        self.pipeline.finish = functools.partial(_finish, torch.cuda.current_device() if pins else None)
        with contextlib.closing(cursor.loop(self.pipeline.batches)) as batches:
            accelerate = running_accelerate()
            yield from self._under(accelerate, cursor, batches) if accelerate else batches

    def _under(self, accelerate: Any, cursor: Cursor, batches: Iterator[Any]) -> Iterator[Any]:
        """Do what a loader that Accelerate has made would."""
        gradients, schedule = accelerate.state.GradientState(), cursor.schedule
        loop = _Loop(end_of_dataloader=False, remainder=0)
        gradients.dataloader_references += [loop]
        try:
            position = cursor.next_start().position
            for batch in batches:
                loop.end_of_dataloader = schedule.is_finished(cursor.progress)
                if schedule.remainder == "pad" and not schedule.order.is_strided:
                    loop.remainder = (schedule.order.length - position) % schedule.global_batch_size
                position = 0 if loop.end_of_dataloader else position
                if self.to_device:
                    device = accelerate.PartialState().device
                    batch = accelerate.utils.send_to_device(batch, device, non_blocking=self.pin_memory)
                yield batch
        finally:
            gradients.dataloader_references = [
                each for each in gradients.dataloader_references if each != loop
            ]
