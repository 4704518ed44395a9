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


def items_for_first_batch() -> int:
    """Count what the loop that is starting must give before its user has one batch."""
    for frame in _callers("torch.utils.data.dataloader"):
        if (loader := frame.f_locals.get("loader")) is not None:
            return int((1 + loader.num_workers * (loader.prefetch_factor or 0)) * (loader.batch_size or 1))
    return 1
