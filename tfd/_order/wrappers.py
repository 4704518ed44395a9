"""Notices a wrapper between a Sampler and PyTorch's DataLoader that keeps batches for later.

One that takes equally many for each batch that it gives keeps none. Any other may.
"""

from __future__ import annotations

import weakref
from typing import Any

from tfd.errors import InputError


def _requests(iterator: Any) -> int:
    return int(iterator._send_idx if iterator._num_workers else iterator._num_yielded)


class Demand:
    """Counts what one loop of a DataLoader takes from a Sampler: in all, and for its first batch."""

    def __init__(self) -> None:
        self._iterator: Any = lambda: None
        self._start = self._latest = self._taken = self._first = 0
        self._has_ended = False

    def note(self, iterator: Any, method: str, has_ended: bool) -> None:
        request = _requests(iterator) if method == "_next_index" else 0
        if iterator is not self._iterator() or request < self._latest:
            self._iterator, self._start, self._taken, self._first = weakref.ref(iterator), request, 0, 0
        self._latest, self._has_ended = request, has_ended
        self._taken += not has_ended
        self._first += not has_ended and request == self._start

    def require_even(self) -> None:
        iterator, taken, first = self._iterator(), self._taken, self._first
        if iterator is None or getattr(iterator, "_finished", False):
            return
        if not iterator._task_info if iterator._num_workers else taken == iterator._num_yielded:
            return
        given = _requests(iterator) - self._start
        lacking = given * first - taken
        if not (0 <= lacking < first if self._has_ended else lacking == 0) or given == 1 < first:
            raise InputError(
                "What wraps this Sampler takes its batches ahead of the DataLoader, so it cannot tell which "
                "were used. Pass state_dict(steps=...) with their number, or save the state between epochs."
            )
