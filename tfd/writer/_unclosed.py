"""Ends a writer that nobody closed. It may be unfinished, so it replaces nothing."""

from __future__ import annotations

import atexit
import sys
import threading
import weakref
from typing import Any, Protocol

from tfd._storage.store import Location
from tfd._util.messages import report_unclosed
from tfd._util.threads import is_loop_thread
from tfd.errors import Error


class Output(Protocol):
    """The part of a writer that outlives it. It never refers to the writer, and is closed in a child."""

    location: Location

    @property
    def closed(self) -> bool: ...

    def set_aside(self, may_publish: bool) -> str:
        """End without replacing anything, and return a sentence that says where the data is.

        With `may_publish`, a file that stands alone takes its name if that is free.
        """


def settle_when_dropped(writer: object, output: Output) -> weakref.finalize[Any, Any]:
    """End `output` when `writer` is collected, or else when the process exits."""
    settle = weakref.finalize(writer, _settle, output, type(writer).__name__)
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(writer, settle, exitpriority=0)  # A forked worker skips the interpreter's exit handlers.
    if not output.location.store.is_mounted:
        atexit.register(settle)  # Ahead of the finalizers that close the store's connections.
    return settle


def _settle(output: Output, kind: str) -> None:
    if output.closed:
        return
    if is_loop_thread():  # An upload would wait for this very thread.
        return threading.Thread(target=_settle, args=(output, kind), daemon=False).start()
    if exiting := not threading.main_thread().is_alive():
        output.location.store.prepare_for_exit()
    crashed = exiting and hasattr(sys, "last_value")  # Where Python keeps an uncaught exception.
    try:
        outcome = output.set_aside(may_publish=not crashed)
    except (Error, OSError, ValueError) as error:  # ValueError: the caller's stream is closed.
        outcome = f"Ending it failed: {error}"
    report_unclosed(kind, output.location.text, outcome)
