"""Learns about a DataLoader of PyTorch's own that is calling, which says nothing of its epochs."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tfd._util.frames import stack
from tfd.errors import InputError

_ITERATORS = "torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader"
_DRAWING = "_next_index", "_get_main_state"
_ASKING = *_DRAWING, "_reset", "__init__"
_DEPTH = 12  # Enough for a few of the user's wrappers.


def _callers(*modules: str) -> Iterator[FrameType]:
    for frame in itertools.islice(stack(sys._getframe(2) if "torch" in sys.modules else None), _DEPTH):
        if frame.f_globals.get("__name__") in modules:
            yield frame


def worker_info() -> Any:
    return getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)()


class Uncopied:
    """Has a position in the data, which copies in the DataLoader's workers would not share."""

    def _note_process(self, rank: int | None) -> None:
        worker, self._has_own_rank, self._made_in = worker_info(), rank is not None, os.getpid()
        self._is_shared = rank is None and worker is not None and worker.num_workers > 1

    def _refuse_copies(self) -> None:
        if worker_info() is not None and (self._is_shared or self._made_in != os.getpid()):
            raise InputError(
                "Each worker of PyTorch's DataLoader has its own copy of this tfd loader or sampler, so they "
                "would repeat samples and epochs. Replace PyTorch's DataLoader with tfd.torch.DataLoader("
                "dataset, num_workers=...), or give PyTorch's num_workers=0 and the tfd loader the workers."
            )


def is_fetching() -> bool:
    return any(_callers("torch.utils.data._utils.fetch"))


def lead() -> tuple[int, int]:
    """Count the items of a batch, and the batches drawn ahead, for a DataLoader that is starting a loop."""
    for frame in _callers(*_ITERATORS):
        if (loader := frame.f_locals.get("loader")) is not None:
            return loader.batch_size or 1, loader.num_workers * (loader.prefetch_factor or 0)
    return 1, 0


def starting() -> tuple[Any, str]:
    """Return the iterator that a DataLoader is making, and the method in which that asks for a loop."""
    frames = list(_callers(*_ITERATORS))
    made = next((frame.f_locals["self"] for frame in frames if frame.f_code.co_name == "__init__"), None)
    return (None, "") if made is None or drawing() is not None else (made, frames[0].f_code.co_name)


def asking() -> tuple[Any, str]:
    """Return the iterator of a DataLoader that is calling its sampler, and the method in which it does."""
    for frame in stack(sys._getframe(1) if "torch" in sys.modules else None):
        if frame.f_code.co_name in _ASKING and frame.f_globals.get("__name__") in _ITERATORS:
            return frame.f_locals["self"], frame.f_code.co_name
    return None, ""


def drawing(asker: tuple[Any, str] | None = None) -> Any:
    """Return the iterator of a DataLoader with workers, if it is drawing a batch or noting where it is."""
    iterator, method = asker or asking()
    return iterator if method in _DRAWING and iterator._num_workers else None
