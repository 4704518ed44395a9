"""PyTorch's `IterableDataset`, `DataLoader` and `TorchTensor`, or empty classes if it is not installed."""

from __future__ import annotations

import functools
from typing import Any

from tfd._util.imports import MissingExtra, require_extra

_HOMES = {"IterableDataset": "torch.utils.data", "DataLoader": "torch.utils.data", "TorchTensor": "torch"}


@functools.cache
def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(require_extra(_HOMES[name], "torch", name), name.removeprefix("Torch"))
    except MissingExtra:
        return type(name, (), {"__module__": __name__})
