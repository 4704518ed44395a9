"""Lets one thread call off the reading that another is doing for it."""

from __future__ import annotations

import threading
from contextvars import ContextVar

POLL_SECONDS = 0.05

# A thread whose work may be called off puts an event here, and its owner sets that.
cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)


class Cancelled(BaseException):
    """Unwinds a thread whose work was called off. It is no `Exception`, so no error handler can go on."""


def check_cancelled() -> None:
    if (event := cancellation.get()) is not None and event.is_set():
        raise Cancelled
