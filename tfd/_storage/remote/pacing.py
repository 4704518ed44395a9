"""Has a busy event loop finish a few responses before it reads the next ones.

asyncio reads all ready sockets, and only then runs their tasks. With hundreds of them, the bytes have left
the CPU's cache by the time they are copied, and their objects set off the garbage collector. That costs a
fifth of the rate.
"""

from __future__ import annotations

import selectors
from asyncio import AbstractEventLoop

_SOCKETS = 8  # In one turn of the loop.

_Events = list[tuple[selectors.SelectorKey, int]]


class Pacer:
    """Takes the place of `select` in asyncio's own loop. Others, such as uvloop, are left as they are."""

    def __init__(self, loop: AbstractEventLoop) -> None:
        self._ready: _Events = []
        self._has_polled = False
        if selector := getattr(loop, "_selector", None):
            self._poll, self._keys = selector.select, selector.get_map()
            selector.select = self._select

    def _select(self, timeout: float | None = None) -> _Events:
        if not self._ready:
            self._ready, self._has_polled = self._poll(timeout), True
        events, self._ready = self._ready[:_SOCKETS], self._ready[_SOCKETS:]
        # A socket may have been closed since the poll, and its number given to another.
        return [(key, mask) for key, mask in events if self._keys.get(key.fd) is key]

    def has_caught_up(self) -> bool:
        """Return whether the sockets that were waiting at the last call have all had their turn."""
        has_polled, self._has_polled = self._has_polled, False
        return has_polled or not self._ready
