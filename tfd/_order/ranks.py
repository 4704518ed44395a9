"""Finds this process's rank in a distributed job, without importing any framework."""

from __future__ import annotations

import os
import sys
from typing import Any

from tfd._util.checks import at_least
from tfd.errors import InputError

# The environment variables that hold a job's size. For each launcher, the first one that is set is used.
_LAUNCHERS = {
    "Horovod": ("HOROVOD_SIZE",),
    "MPI": ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE"),
    "Slurm": ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
}


def from_frameworks() -> tuple[int, int] | None:
    """Ask those that are running. Asking any other would start it."""
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    xla = sys.modules.get("torch_xla.runtime")
    if xla is not None and sys.modules["torch_xla"]._XLAC._xla_runtime_is_initialized():
        return (
            (xla.process_index(), xla.process_count())
            if xla.is_spmd()
            else (xla.global_ordinal(), xla.world_size())
        )
    jax: Any = sys.modules.get("jax")
    if getattr(getattr(jax, "distributed", None), "is_initialized", bool)():
        return jax.process_index(), jax.process_count()
    # The hosts of a TPU pod find each other without `jax.distributed`.
    if (
        getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", bool)()
        and jax.process_count() > 1
    ):
        return jax.process_index(), jax.process_count()
    return None


def _from_environment() -> tuple[int, int] | None:
    rank, size = os.environ.get("RANK") or None, os.environ.get("WORLD_SIZE") or None
    if size in (None, "1") and rank in (None, "0"):
        return (0, 1) if size else None
    if not (rank and size and rank.isdecimal() and size.isdecimal()):
        raise InputError(
            f"RANK={rank!r} and WORLD_SIZE={size!r} do not give this process a rank. Set both, or pass "
            "rank= and world_size=. Under Lightning, use tfd.torch.DataLoader."
        )
    return int(rank), int(size)


def known() -> tuple[int, int] | None:
    """Return (rank, world size) from a running framework or the environment, if either says."""
    return from_frameworks() or _from_environment()


def _detect() -> tuple[int, int]:
    if found := known():
        return found
    is_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ  # It runs only once.
    for launcher, variables in _LAUNCHERS.items():
        tasks = next(filter(None, map(os.environ.get, variables)), "")
        if tasks.isdecimal() and int(tasks) > 1 and not (launcher == "Slurm" and is_batch_script):
            raise InputError(
                f"This {launcher} job has {tasks} tasks, but this process has no rank, so every task would "
                "read the same samples. Start torch.distributed or JAX first, or pass rank= and "
                "world_size=, or set RANK and WORLD_SIZE. If each task is to read everything, pass "
                "world_size=1 or set WORLD_SIZE=1."
            )
    return 0, 1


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
