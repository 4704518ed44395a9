"""Keeps a training loader in step with a Lightning Trainer."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tfd._order.cursor import Cursor


def prefetches(trainer: Any) -> bool:
    """Lightning stays a batch ahead of training if an epoch has no length."""
    fetcher = trainer.fit_loop._data_fetcher
    return bool(getattr(fetcher, "prefetch_batches", 0)) and fetcher.length is None


def restore_loaders(trainer: Any) -> None:
    """Lightning leaves their states unloaded if `estimated_stepping_batches` has set them up early."""
    loop = trainer.fit_loop
    if loop._combined_loader_states_to_load and (loop.restarting or trainer.num_training_batches == math.inf):
        states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
        loop._combined_loader._load_state_dicts(states)
        if prefetches(trainer):
            iter(loop._data_fetcher)


def _loop_state(loop: Any, epoch: int, processed: int, batches: int) -> dict[str, Any]:
    """Lightning counts an epoch as done if a run stops in it, and miscounts epochs after some resumes."""
    state: dict[str, Any] = type(loop).state_dict(loop)
    if (progress := loop.epoch_loop.batch_progress).total.ready > batches:
        done = epoch + (progress.is_last_batch and loop.epoch_progress.current.processed > processed)
        for counts in state["epoch_progress"].values():
            counts.update(ready=epoch + 1, started=epoch + 1, processed=done, completed=epoch)
    return state


def begin_epoch(trainer: Any, cursor: Cursor) -> None:
    """Begin or resume a Lightning epoch, in which a short or endless loader runs several of its own."""
    # After a resume, the epoch that Lightning gives to samplers can run ahead of `current_epoch`.
    loop, steps, epoch = trainer.fit_loop, trainer.num_training_batches, trainer.current_epoch
    so_far = loop.epoch_progress.current.processed, loop.epoch_loop.batch_progress.total.ready
    loop.state_dict = partial(_loop_state, loop, epoch, *so_far)
    if steps == math.inf:
        if not loop.restarting and cursor.epoch < epoch:
            cursor.set_epoch(epoch)
        return
    cursor.end_look()
    if loop.restarting and cursor.is_restored and not loop.epoch_loop.batch_progress.is_last_batch:
        cursor.set_epoch(cursor.progress.epoch)
    else:
        cursor.set_epoch(epoch * math.ceil(steps / cursor.schedule.steps_left(0)))
