"""Does what a loader that Accelerate has made would, and lets it gather batches that differ in size."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tfd._order import frameworks
from tfd._order.cursor import Cursor
from tfd._order.order import ReadPosition
from tfd._read.keys import MASK_COLUMN


class _Updates:
    """Notices optimizer steps. Its hook only sets a flag, so that a compiled step is not compiled again."""

    def __init__(self) -> None:
        self._count, self._is_new = 0, False
        register_optimizer_step_post_hook(lambda *_: setattr(self, "_is_new", True))

    def count(self) -> int:
        self._count, self._is_new = self._count + self._is_new, False
        return self._count


updates = cache(_Updates)


class Loop:
    """A running loop. Accelerate reads its first two fields, to sync gradients and to trim metrics."""

    end_of_dataloader, remainder = False, 0
    evaluated: ReadPosition | None = None  # Its last step, if it has ended and was an evaluation.

    def __init__(self, cursor: Cursor, accelerator: Any, is_shuffled: bool) -> None:
        self._cursor, self._schedule = cursor, cursor.schedule
        self._accelerator, self._is_shuffled = accelerator, is_shuffled

    def run(self, batches: Generator[Any, None, None], is_pinned: bool) -> Generator[Any, None, None]:
        accelerate, accelerator, schedule = frameworks.accelerate(), self._accelerator, self._schedule
        gradients, trained = accelerate.state.GradientState(), self._trained()
        # Trimming the end suits one rank, or ranks that all have their own slice of a step.
        size = schedule.world_size
        trims = size == 1 or (
            size == accelerate.PartialState().num_processes and not schedule.order.is_strided
        )
        gradients.dataloader_references += [self]
        try:
            for batch in batches:
                progress: Any = self._cursor.step
                self._step = progress, batch.get(MASK_COLUMN) if isinstance(batch, Mapping) else None
                self.end_of_dataloader = next(schedule.steps(schedule.after(progress)), None) is None
                left = schedule.order.length - progress.position
                self.remainder = (
                    left if trims and not schedule.order.budget and left < schedule.global_batch_size else 0
                )
                if accelerator and accelerator.device_placement:
                    batch = accelerate.utils.send_to_device(batch, accelerator.device, non_blocking=is_pinned)
                yield batch
        finally:
            batches.close()
            gradients.dataloader_references = [
                each for each in gradients.dataloader_references if each != self
            ]
            if self._trained() != trained:
                self._cursor.end_look(was_used=True)
            elif accelerator:
                trains = accelerator._optimizers or not self._is_shuffled
                self.evaluated = self._cursor.step if trains and len(accelerator._dataloaders) > 1 else None

    def _trained(self) -> object:
        return updates().count(), self._accelerator and self._accelerator.step

    def real_rows(self, rows: Any) -> Any:
        """Drop the padding and substitutes from a result that has a row for each sample, or a full batch."""
        progress, mask = self._step
        mask = self._schedule.mask(progress) if mask is None else mask
        if getattr(rows, "ndim", 1) == 0 or len(rows) not in (len(mask), self._schedule.batch_size):
            return rows
        kept = list(itertools.compress(range(len(rows)), mask.tolist()))
        return (
            rows
            if len(kept) == len(rows)
            else rows[kept]
            if torch.is_tensor(rows)
            else [rows[n] for n in kept]
        )


def extend_gathering(accelerator: Any) -> None:
    """Accelerate's own methods need batches of one size, with any padding at the very end."""
    accelerator.gather = partial(_gather, accelerator)
    accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)


def _gather(accelerator: Any, tensor: Any) -> Any:
    gather = partial(type(accelerator).gather, accelerator)

    def joined(rows: Any) -> Any:
        sizes = gather(torch.tensor([len(rows)], device=rows.device)).tolist() if rows.ndim else [1]
        if min(sizes) == max(sizes):
            return gather(rows)
        padded = torch.cat([rows, rows.new_zeros(max(sizes) - len(rows), *rows.shape[1:])])
        return torch.cat(
            [part[:size] for part, size in zip(gather(padded).split(max(sizes)), sizes, strict=True)]
        )

    if accelerator.num_processes == 1:
        return gather(tensor)
    return frameworks.accelerate().utils.recursively_apply(joined, tensor, error_on_other_type=True)


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    if isinstance(loop := accelerator.gradient_state.active_dataloader, Loop):
        try:
            apply = frameworks.accelerate().utils.recursively_apply
            input_data = apply(loop.real_rows, input_data, error_on_other_type=True)
        except TypeError:  # Not all tensors, so a list with an object for each sample.
            input_data = loop.real_rows(input_data) if isinstance(input_data, list | tuple) else input_data
            use_gather_object = True
    return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
