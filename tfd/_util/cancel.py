"""The one cancel token, by which a consumer stops the work that other threads do for it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
from contextvars import ContextVar
from typing import TypeVar

POLL_SECONDS = 0.05

_T = TypeVar("_T")


class Cancelled(BaseException):
    """Unwinds a thread whose work was cancelled. It is no `Exception`, so no error handler can go on."""


class CancelToken:
    """Cancels a group of tasks. With `inherit`, so does cancelling the task that makes the token."""

    def __init__(self, inherit: bool = True) -> None:
        self._parent = cancellation.get() if inherit else None
        self._cancelled = False

    def set(self) -> None:
        self._cancelled = True

    def is_set(self) -> bool:
        return self._cancelled or (self._parent is not None and self._parent.is_set())


# The token of the task that this thread is running. Ctrl-C does the same job on the main thread.
cancellation: ContextVar[CancelToken | None] = ContextVar("cancellation", default=None)


def check_cancelled() -> None:
    """Raise Cancelled if this thread's task has been. Call it in any loop that can run long."""
    if (token := cancellation.get()) is not None and token.is_set():
        raise Cancelled


def sleep(seconds: float) -> None:
    """Sleep, unless this thread's task is cancelled meanwhile."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, POLL_SECONDS))
        check_cancelled()


def result_of(future: concurrent.futures.Future[_T]) -> _T:
    """Wait for a future's result, unless this thread's task is cancelled meanwhile."""
    while not future.done():  # One long wait would also miss a Ctrl-C that comes just before it.
        check_cancelled()
        with contextlib.suppress(concurrent.futures.TimeoutError):
            future.exception(POLL_SECONDS)
    return future.result()
