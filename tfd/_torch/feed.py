"""Keeps a Loader in step with a job whose ranks and epochs a framework decides."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Generator, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from tfd._order import ranks
from tfd._order.buckets import BucketOrder
from tfd._order.schedule import ReadPosition
from tfd._order.stream import StreamOrder
from tfd._read.loading import Made
from tfd._read.planner import Planner
from tfd._read.views.view import Context
from tfd._torch.tensors import to_tensors
from tfd._util.messages import warn
from tfd.dataset import Dataset
from tfd.errors import InputError
from tfd.loader import Loader


def running_accelerate() -> Any:
    """Return the accelerate package if an Accelerator has been made."""
    accelerate = sys.modules.get("accelerate")
    return accelerate if accelerate and accelerate.state.is_initialized() else None


class _TensorLoader(Loader):
    pin_for: int | None = None  # The GPU to pin memory for. A new thread would turn to the first one.

    def _load(self, planner: Planner | None, progress: ReadPosition) -> tuple[ReadPosition, Made]:
        _, made = super()._load(planner, progress)
        with contextlib.nullcontext() if self.pin_for is None else torch.cuda.device(self.pin_for):
            return progress, made._replace(batch=to_tensors(made.batch, self.pin_for is not None))


class _Loop(SimpleNamespace):
    """What Accelerate reads of a running loop, to sync gradients and to trim gathered metrics."""

    __eq__, __ne__ = object.__eq__, object.__ne__


@dataclasses.dataclass(eq=False)
class Feed:
    """A DataLoader may be made before the job's ranks are known, so its Loader is remade when they change."""

    dataset: Dataset
    batch_size: int
    options: dict[str, Any]  # Of the Loader.
    making: dict[str, Any]  # Of its BatchMaker.
    pin_memory: bool
    to_device: bool = False

    def __post_init__(self) -> None:
        self._ranks = self.options.pop("rank", None), self.options.pop("world_size", None)
        self._dataset_epoch: Context | None = None  # The latest that was set on the dataset.
        # What has been asked for since the latest loop began, to ask it of a new Loader too.
        self._state: Mapping[str, Any] | None = None
        self._epoch: int | None = None
        self._loader = self._new_loader(self._ranks[0] or 0, self._ranks[1] or (self._ranks[0] or 0) + 1)

    def _remainder(self, world_size: int) -> Any:
        # Accelerate gathers an evaluation's results, for which all ranks need batches of one size.
        gathers = world_size > 1 and not self.options["shuffle"] and running_accelerate()
        return self.options["remainder"] or ("pad" if gathers else "spread")

    def _new_loader(self, rank: int, world_size: int) -> _TensorLoader:
        options = {**self.options, "remainder": self._remainder(world_size)}
        loader = _TensorLoader(self.dataset, self.batch_size, rank=rank, world_size=world_size, **options)
        maker = loader._maker
        # A mask that nobody has asked for must not change the length of a tuple.
        is_asked = maker.skips_damage or maker.skips_errors or self.options["remainder"] == "pad"
        loader._maker = dataclasses.replace(maker, masks_tuples=is_asked, **self.making)
        if self.making["collate"] is not None:
            loader._may_skip_threads = False
        return loader

    def loader(self, starting: bool = False) -> _TensorLoader:
        """Return the Loader for the job as it is now."""
        old = self._loader
        try:
            rank, size = ranks.resolve(*self._ranks)
        except InputError:
            if starting:
                raise
            rank, size = old.rank, old.world_size  # Lightning sets only half of the variables at first.
        if (rank, size, self._remainder(size)) != (old.rank, old.world_size, old._schedule.remainder):
            self._loader = self._new_loader(rank, size)
            self._loader.skipped = old.skipped
            if self._state is not None:
                self._loader.load_state_dict(self._state)
            elif self._epoch is None and isinstance(old._schedule.order, BucketOrder):
                start = old._next_start()  # The new ranks may cut the buckets into other steps.
                self._loader._seek(start._replace(position=0))
                if start.position:
                    self._loader.load_state_dict(old.state_dict())
            elif self._epoch is None:
                self._loader._seek(old._progress)
                if old._progress.position and isinstance(order := old._schedule.order, StreamOrder):
                    # A state saved now must have the lanes that this epoch was read with.
                    resumed = old._progress.epoch, *order.shape(old._progress.epoch)
                    schedule = self._loader._schedule
                    assert isinstance(schedule.order, StreamOrder)
                    self._loader._schedule = schedule._replace(order=schedule.order._replace(resumed=resumed))
            if self._epoch is not None:
                self._loader.set_epoch(self._epoch)
        # Not the class's default, of which an unpickled Feed would have a copy.
        if (seed := vars(self.dataset).get("_context")) is not self._dataset_epoch and seed:
            self._dataset_epoch = seed
            self.set_epoch(seed.epoch)
        return self._loader

    def set_epoch(self, epoch: int) -> None:
        loader = self.loader()
        if loader._restored and epoch < loader._progress.epoch:
            warn(
                f"The loader was restored in epoch {loader._progress.epoch}, and is now set back to epoch "
                f"{epoch}. If a framework counts the epochs, restore its count too."
            )
        loader.set_epoch(epoch)
        self._epoch = epoch

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader().load_state_dict(state)
        self._state, self._epoch = state, None

    def batches(self, start: ReadPosition | None = None) -> Generator[Any, None, None]:
        """Run one loop. It begins at the first `next`, since Lightning sets the epoch after `iter`."""
        loader = self.loader(starting=True)
        self._state = self._epoch = None
        if start is not None:
            loader._seek(start, restored=True)
        if self.pin_memory and torch.cuda.is_available():
            loader.pin_for = torch.cuda.current_device()
        with contextlib.closing(loader._iterate(loader._batches)) as batches:
            accelerate = running_accelerate()
            yield from self._under(accelerate, loader, batches) if accelerate else batches

    def _under(self, accelerate: Any, loader: Loader, batches: Iterator[Any]) -> Iterator[Any]:
        """Do what a loader that Accelerate has made would."""
        gradients, schedule = accelerate.state.GradientState(), loader._schedule
        loop = _Loop(end_of_dataloader=False, remainder=0)
        gradients.dataloader_references += [loop]
        try:
            position = loader._next_start().position
            for batch in batches:
                loop.end_of_dataloader = schedule.is_finished(loader._progress)
                if schedule.remainder == "pad" and not isinstance(schedule.order, StreamOrder):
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
