"""Finds the rank and the loader worker of the calling code, without importing any framework."""

from __future__ import annotations

import os
import sys
import threading
from typing import Any, NamedTuple

from tfd._order import ranks
from tfd.errors import InputError


class Worker(NamedTuple):
    """A loader's worker. Those that were started together share a `loader_id`, which is None elsewhere."""

    number: int
    total: int
    loader_id: int | None


_thread_local = threading.local()
_parent_rank_and_size = (0, 1)


def set_current_worker(worker: Worker) -> None:
    """Make the calling thread a loader's worker."""
    _thread_local.worker = worker


def current_worker() -> Worker:
    """Identify the caller: a WebLoader thread, else by `$WORKER`, else a `DataLoader` process."""
    own: Worker | None = getattr(_thread_local, "worker", None)
    if own is not None:
        return own
    info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)()
    loader_id = None if info is None else info.seed - info.id
    number, total = os.environ.get("WORKER"), os.environ.get("NUM_WORKERS")
    if number and total:
        if not (number.isdecimal() and total.isdecimal() and int(number) < int(total)):
            raise InputError(f"WORKER={number!r} must be a number below NUM_WORKERS={total!r}.")
        return Worker(int(number), int(total), loader_id)
    return Worker(0, 1, None) if info is None else Worker(info.id, info.num_workers, loader_id)


def inherit_rank(rank_and_size: tuple[int, int]) -> None:
    """Tell a spawned worker its rank and world size, since it is outside its parent's process group."""
    global _parent_rank_and_size
    _parent_rank_and_size = rank_and_size


def rank_and_world_size(group: Any = None) -> tuple[int, int]:
    """Return the caller's rank and the number of ranks, in the job or in a `torch.distributed` group."""
    if group is not None:
        distributed = sys.modules["torch.distributed"]
        return distributed.get_rank(group), distributed.get_world_size(group)
    rank_and_size = ranks.resolve(None, None)
    return (
        _parent_rank_and_size
        if rank_and_size[1] == 1 and current_worker().loader_id is not None
        else rank_and_size
    )
