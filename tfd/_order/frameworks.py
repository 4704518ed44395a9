"""Notices when a training framework drives a Sampler or Loader, which it would do wrongly."""

from __future__ import annotations

import sys
from types import FrameType

_NAMES = {
    "accelerate": "Accelerate",
    "lightning": "Lightning",
    "lightning_fabric": "Lightning",
    "pytorch_lightning": "Lightning",
    "transformers": "transformers",
}

ADVICE = "Use tfd.torch.DataLoader, which is made for Lightning, Accelerate and transformers."


def any_imported() -> bool:
    return not _NAMES.keys().isdisjoint(sys.modules)


def calling() -> str | None:
    """Return the framework that has made the current call, by itself or through PyTorch."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("tfd", "torch", "torchdata", "lightning_utilities"):
            return _NAMES.get(package)
        frame = frame.f_back
    return None
