"""Learns about a DataLoader of PyTorch's own that is calling, which says nothing of its epochs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_DEPTH = 12  # Enough for a few of the user's wrappers.


def _callers(module: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2) if "torch" in sys.modules else None
    for _ in range(_DEPTH):
        if frame is None:
            return
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back


def worker_info() -> Any:
    return getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)()


def is_fetching() -> bool:
    return any(_callers("torch.utils.data._utils.fetch"))


def lead(sampler: object) -> tuple[int, int]:
    """Count the items drawn for a loop's first batch, and those ahead that only `sampler` can track."""
    for frame in _callers("torch.utils.data.dataloader"):
        if (loader := frame.f_locals.get("loader")) is not None:
            ahead = loader.num_workers * (loader.prefetch_factor or 0)
            is_plain = loader._index_sampler is sampler and not hasattr(loader, "state_dict")
            return (1 + ahead) * (loader.batch_size or 1), ahead * is_plain
    return 1, 0
