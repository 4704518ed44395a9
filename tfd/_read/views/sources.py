"""The leaf that reads a user's own object."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.columns import leaves
from tfd._order.stream import SampleSizes
from tfd._read.views.identity import digest
from tfd._read.views.tracing import Leaf, attach_sample
from tfd._read.views.view import Context, Description
from tfd._util.cancel import check_cancelled
from tfd._util.fork import reset_after_fork
from tfd.errors import InputError

if TYPE_CHECKING:
    from tfd._read.views.view import Positions

# Objects with these take a key or a column's number in brackets, not a sample's position.
_NOT_BY_POSITION = "keys", "__arrow_c_stream__"


class Source(Leaf):
    """Calls the object from one thread at a time: most are written for processes, and may share a file."""

    no_keys = no_record = (
        "A source of your own has no keys and no records. Ask a tfd.Dataset, before you combine them."
    )

    def __init__(self, source: Any, caller: str) -> None:
        self._has_batches, self._has_items = hasattr(source, "get_batch"), hasattr(source, "__getitem__")
        if (
            not (hasattr(source, "__len__") and (self._has_batches or self._has_items))
            or isinstance(source, (str, bytes))
            or any(hasattr(type(source), name) for name in _NOT_BY_POSITION)
        ):
            raise TypeError(
                f"{caller} reads a tfd.Dataset, or an object with __len__ and a get_batch or __getitem__ "
                f"that takes positions, not {type(source).__name__}."
            )
        # A sample's size is unknown. This one gives the stream order that a Sampler has for a plain length.
        size = SampleSizes().sample_bytes
        super().__init__(
            len(source), Description(digest("source", len(source)), sample_bytes=size, is_mapped=True)
        )
        self.source = source
        self._new_lock()

    def _new_lock(self) -> None:
        self._lock = threading.RLock()
        reset_after_fork(self, Source._new_lock)

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.source, "A worker")

    def _item(self, position: int, context: Context) -> Any:
        check_cancelled()
        try:
            with self._lock:
                return self.source[position]
        except Exception as error:
            attach_sample(error, self, position, context)
            raise

    def read(self, positions: Positions, context: Context) -> Any:
        is_single = context.as_samples and self._has_items and len(positions) == 1
        if is_single or not self._has_batches or not len(positions):
            return context.from_samples([self._item(at, context) for at in positions.tolist()], {})
        try:
            with self._lock:
                batch = self.source.get_batch(np.array(positions))
        except Exception as error:
            attach_sample(
                error, self, int(positions[0]), context, "the batch that starts with " * (len(positions) > 1)
            )
            raise
        for column in leaves(batch):
            if not hasattr(column, "__len__") or len(column) != len(positions):
                raise InputError(
                    f"{type(self.source).__name__}.get_batch must return a row for each of {len(positions)} "
                    f"positions, in an array or a list, or in a dict or tuple of those. Not {column!r:.80}"
                )
        return context.from_columns(batch, len(positions))

    def origin(self, position: int) -> tuple[str, str]:
        return f"the {type(self.source).__name__}", f"sample {position}"
