"""Finishes a writer that nobody closed: it is published, with a warning, unless its user may have failed."""

from __future__ import annotations

import atexit
import gc
import sys
import threading
import warnings
import weakref
from types import CodeType, FrameType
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


# Modules that run a function and catch its exception, which then never shows as a crash.
_TASK_RUNNERS = {
    "threading",
    "concurrent.futures.thread",
    "concurrent.futures.process",
    "multiprocessing.pool",
}
_Task = tuple[int, CodeType, int]


def settle_when_dropped(writer: object, output: Output) -> None:
    """Finish `output` when `writer` is collected, or else when the process exits."""
    worker, task = _worker_frame(), _current_task()
    if task is not None and _note_collection not in gc.callbacks:
        gc.callbacks.append(_note_collection)
    settle = weakref.finalize(writer, _settle, output, type(writer).__name__, worker, task)
    if worker is not None:
        from multiprocessing.util import Finalize

        Finalize(writer, settle, exitpriority=0)  # A forked worker skips the interpreter's exit handlers.
    if not output.location.store.is_mounted:
        atexit.register(settle)  # Ahead of the finalizers that close the store's connections.


def _current_task() -> _Task | None:
    """Return the thread and the instruction at which a thread or a pool is calling its function, if one is.

    A function that returns drops its writer during that call. One that raises leaves the writer in the
    traceback, which is dropped after the call, or by the garbage collector.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and (module := frame.f_globals.get("__name__")) != "multiprocessing.process":
        if module in _TASK_RUNNERS:
            return threading.get_ident(), frame.f_code, frame.f_lasti
        frame = frame.f_back
    return None


_collecting_thread: int | None = None


def _note_collection(phase: str, info: object) -> None:
    global _collecting_thread
    _collecting_thread = threading.get_ident() if phase == "start" else None


def _settle(output: Output, kind: str, worker: FrameType | None, task: _Task | None) -> None:
    if output.closed:
        return
    if not threading.main_thread().is_alive():
        output.location.store.prepare_for_exit()
    if _is_crashing() if worker is None else _worker_is_crashing(worker):
        output.abort()
        outcome = "was abandoned, because the process failed"
    elif task and (task != _current_task() or task[0] == _collecting_thread) and output.would_replace():
        warn(
            f"The unclosed {kind} for {output.location} was not published and the older data kept, because "
            f"the thread or task that opened it may have failed. {output.set_aside()} "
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
    """Return whether this process is exiting because of an uncaught exception."""
    # The interpreter keeps an uncaught exception in sys.last_value. So does a prompt, which lives on.
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1") and not threading.main_thread().is_alive()


def _worker_is_crashing(worker: FrameType) -> bool:
    """Do `_is_crashing` for a worker. multiprocessing catches its exception, and has no public exit code."""
    if "exitcode" in worker.f_locals:
        return bool(worker.f_locals["exitcode"])
    # Older Pythons run the exit handlers earlier, while the exception is still in flight.
    error = sys.exc_info()[1] if sys.modules["multiprocessing.util"].is_exiting() else None
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def _worker_frame() -> FrameType | None:
    """Return the frame in which multiprocessing runs this process's work, if this is one of its workers."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None:
        return None
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        if frame.f_code.co_name == "_bootstrap" and frame.f_globals["__name__"] == "multiprocessing.process":
            return frame
        frame = frame.f_back
    return None
