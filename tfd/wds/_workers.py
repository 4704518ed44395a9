"""Which rank and which loader worker the calling code is, found without importing any framework."""

from __future__ import annotations

import os
import sys
import threading
from typing import NamedTuple

from tfd._order import ranks
from tfd.errors import InputError


class Worker(NamedTuple):
    """`team` is the same for the workers that one loader started together, and None outside a loader."""

    number: int
    total: int
    team: int | None


_thread = threading.local()
_parent_place = (0, 1)


def become(worker: Worker) -> None:
    """Make the calling thread a loader's worker."""
    _thread.worker = worker


def current_worker() -> Worker:
    own: Worker | None = getattr(_thread, "worker", None)
    if own is not None:
        return own
    info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)()
    team = None if info is None else info.seed - info.id
    number, total = os.environ.get("WORKER"), os.environ.get("NUM_WORKERS")
    if number and total:
        if not (number.isdecimal() and total.isdecimal() and int(number) < int(total)):
            raise InputError(f"WORKER={number!r} must be a number below NUM_WORKERS={total!r}.")
        return Worker(int(number), int(total), team)
    return Worker(0, 1, None) if info is None else Worker(info.id, info.num_workers, team)


def inherit_place(place: tuple[int, int]) -> None:
    """A spawned worker is outside its parent's process group, so it has to be told the rank."""
    global _parent_place
    _parent_place = place


def current_place() -> tuple[int, int]:
    """(rank, world size)."""
    place = ranks.resolve(None, None)
    return _parent_place if place[1] == 1 and current_worker().team is not None else place
