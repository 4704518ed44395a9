"""Finishes a writer that nobody closed.

It is published, unless the process has crashed. Threads and multiprocessing catch their function's exception,
so there a crash can look like success: such a writer never replaces older data.
"""

from __future__ import annotations

import atexit
import sys
import threading
import warnings
import weakref
from typing import Protocol

from tfd._storage.store import Location
from tfd._util.messages import warn


class Output(Protocol):
    """The part of a writer that outlives it. It never refers to the writer, and is closed in a child."""

    location: Location

    @property
    def closed(self) -> bool: ...

    def close(self) -> None: ...

    def abort(self) -> None: ...

    def would_replace(self) -> bool: ...

    def set_aside(self) -> str:
        """Finish the output under a hidden name, and return a sentence that says where."""


def settle_when_dropped(writer: object, output: Output) -> None:
    """Finish `output` when `writer` is collected, or else when the process exits."""
    multiprocessing = sys.modules.get("multiprocessing")
    in_worker = multiprocessing is not None and multiprocessing.parent_process() is not None
    in_task = in_worker or threading.current_thread() is not threading.main_thread()
    settle = weakref.finalize(writer, _settle, output, type(writer).__name__, in_task)
    if in_worker:
        from multiprocessing.util import Finalize

        Finalize(writer, settle, exitpriority=0)  # A forked worker skips the interpreter's exit handlers.
    if not output.location.store.is_mounted:
        atexit.register(settle)  # Ahead of the finalizers that close the store's connections.


def _settle(output: Output, kind: str, in_task: bool) -> None:
    if output.closed:
        return
    if not threading.main_thread().is_alive():
        output.location.store.prepare_for_exit()
    if _is_crashing():
        output.abort()
        outcome = "was abandoned, because the process failed"
    elif in_task and output.would_replace():
        warn(
            f"The unclosed {kind} for {output.location} was not published and the older data kept, because "
            f"its thread or worker process may have failed. {output.set_aside()} "
            "Use a `with` block or call close()."
        )
        return
    else:
        output.close()
        outcome = "was closed for you"
    warnings.warn(
        f"unclosed {kind} for {output.location} {outcome}; use a `with` block or call close()",
        ResourceWarning,
        stacklevel=1,
    )


def _is_crashing() -> bool:
    """Return whether this process is known to be exiting because of an uncaught exception."""
    workers = sys.modules.get("multiprocessing.util")
    # Some Pythons run a worker's exit handlers while its exception is still in flight.
    if workers is not None and workers.is_exiting() and (error := sys.exc_info()[1]) is not None:
        return not isinstance(error, SystemExit) or bool(error.code)
    # The interpreter keeps an uncaught exception in sys.last_value. So does a prompt, which lives on.
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1") and not threading.main_thread().is_alive()
