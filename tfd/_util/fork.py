"""The one registry of what must be reset in a forked child."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from tfd.errors import Error

_T = TypeVar("_T")

_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], object]] = weakref.WeakKeyDictionary()
_inherited: list[object] = []

FORK_BARRIER = threading.RLock()  # A fork waits while another thread holds it.


def reset_after_fork(owner: _T, reset: Callable[[_T], object]) -> None:
    """Have each forked child call `reset(owner)`, for as long as `owner` lives.

    Only the forking thread survives in a child, so a lock may be held for ever, and a thread pool is empty.
    `reset` must not refer to `owner`: pass a method by its class.
    """
    _resets[owner] = reset


def leave_to_parent(resource: object) -> None:
    """Keep an inherited object from being finalized, which could close the parent's connections."""
    _inherited.append(resource)


def require_process(pid: int, what: str) -> None:
    """Refuse to go on with something that belongs to the process `pid`."""
    if pid != os.getpid():
        raise Error(f"{what} began before this process was forked. Start a new iteration in the child.")


def _reset_all() -> None:
    FORK_BARRIER.release()
    for owner, reset in list(_resets.items()):
        reset(owner)


os.register_at_fork(
    before=FORK_BARRIER.acquire, after_in_parent=FORK_BARRIER.release, after_in_child=_reset_all
)
