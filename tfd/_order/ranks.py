"""Finds this process's rank in a distributed job, without importing any framework."""

from __future__ import annotations

import os
import sys
from typing import Any

from tfd._util.checks import at_least
from tfd._util.messages import warn
from tfd.errors import InputError

# The environment variables that hold a job's size. For each launcher, the first one that is set is used.
_LAUNCHERS = {
    "Horovod": ("HOROVOD_SIZE",),
    "MPI": ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE"),
    "Slurm": ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
}


def from_frameworks() -> tuple[int, int] | None:
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    jax = sys.modules.get("jax")
    distributed: Any = getattr(jax, "distributed", None)
    if jax is not None and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    return None


def _from_environment() -> tuple[int, int] | None:
    rank, size = os.environ.get("RANK") or None, os.environ.get("WORLD_SIZE") or None
    if size in (None, "1") and rank in (None, "0"):
        return None
    if not (rank and size and rank.isdecimal() and size.isdecimal()):
        raise InputError(
            f"RANK={rank!r} and WORLD_SIZE={size!r} do not give this process a rank. Set both, or pass "
            "rank= and world_size=. Under Lightning, use tfd.torch.DataLoader."
        )
    return int(rank), int(size)


def _detect() -> tuple[int, int]:
    """Return (rank, world size) from a running framework or the environment, or (0, 1)."""
    rank, size = from_frameworks() or _from_environment() or (0, 1)
    for launcher, variables in _LAUNCHERS.items():
        tasks = next(filter(None, map(os.environ.get, variables)), "")
        if size == 1 and tasks.isdecimal() and int(tasks) > 1:
            warn(
                f"This {launcher} job has {tasks} tasks, but this process seems to be alone, so every task "
                "would read the same samples. Start torch.distributed or JAX first, or pass rank= and "
                "world_size=."
            )
            break
    return rank, size


def resolve(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return a checked (rank, world size), detecting whichever is None."""
    if world_size is None:
        found, world_size = _detect()
        rank = found if rank is None else rank
    elif rank is None:
        rank, found = (0, 1) if at_least("world_size", world_size, 1) == 1 else _detect()
        if found != world_size:
            raise InputError(f"world_size is {world_size}, but this job has {found}. Pass rank= as well.")
    rank, world_size = at_least("rank", rank, 0), at_least("world_size", world_size, 1)
    if rank >= world_size:
        raise InputError(f"rank must be below world_size, but they are {rank} and {world_size}")
    return rank, world_size
