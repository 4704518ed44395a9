"""Finds the training framework that is at work, and its mesh, without importing any.

None of them tells a loader what it is doing, so the trainer is looked up on the call stack. Lightning's entry
point would not serve: it runs when a Trainer is made, which may be before tfd is imported, and for every
user.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tfd._util.frames import package_of, stack

_NAMES = {
    "accelerate": "Accelerate",
    "lightning": "Lightning",
    "lightning_fabric": "Lightning",
    "pytorch_lightning": "Lightning",
    "transformers": "transformers",
}

ADVICE = "Use tfd.torch.DataLoader, which is made for Lightning, Accelerate and transformers."


def imported() -> set[str]:
    return {name for package, name in _NAMES.items() if package in sys.modules}


def _frames() -> Iterator[tuple[str, FrameType]]:
    """Yield the callers, from the innermost, each with its package."""
    for frame in stack(sys._getframe(1) if imported() else None):
        yield package_of(frame), frame


def caller() -> str:
    """Return the package that has made the current call, by itself or through PyTorch."""
    between = ("tfd", "torch", "torchdata", "lightning_utilities")
    return next((package for package, _ in _frames() if package not in between), "")


def calling() -> str | None:
    """Return that package's name if it is a framework."""
    return _NAMES.get(caller())


def running() -> tuple[str | None, Any]:
    """Return the innermost Trainer, Fabric or Accelerator that has a method running, after its name."""
    for package, frame in _frames():
        # Reading a frame's variables keeps them alive, so of the user's only `get_train_dataloader` and such.
        if package in _NAMES or frame.f_code.co_name.endswith("_dataloader"):
            owner = frame.f_locals.get("self")
            for base in type(owner).__mro__:
                name = _NAMES.get(base.__module__.partition(".")[0])
                if name and base.__name__ in ("Trainer", "Accelerator", "Fabric"):
                    return "Fabric" if base.__name__ == "Fabric" else name, owner
    return None, None


def accelerate() -> Any:
    """Return the accelerate package if an Accelerator has been made."""
    package = sys.modules.get("accelerate")
    return package if package and package.state.is_initialized() else None


def lightning_ranks(trainer: Any) -> tuple[int, int]:
    """Return the data-parallel rank and size of a Lightning Trainer or a Fabric."""
    mesh = getattr(trainer.strategy, "distributed_sampler_kwargs", None)
    return (mesh["rank"], mesh["num_replicas"]) if mesh else (0, 1)


def accelerate_ranks(rank: int, size: int) -> tuple[int, int]:
    """Return a process's data-parallel rank and size. Tensor- and context-parallel ranks share batches."""
    state = accelerate().state.AcceleratorState() if accelerate() else None
    mesh = getattr(state, "ds_device_mesh", None) or getattr(state, "device_mesh", None)
    axes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)) if mesh else {}
    sharing = axes.get("tp", 1) * axes.get("cp", 1)
    return rank // sharing, size // sharing
