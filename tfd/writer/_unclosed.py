"""A writer that nobody closes publishes, with a warning, unless its user may have failed."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Protocol

from tfd._storage.atomic import is_stream
from tfd._storage.store import Location
from tfd._util.messages import warn


class Output(Protocol):
    """The part of a writer that outlives it. It never refers to the writer, and is closed in a child."""

    location: Location

    @property
    def closed(self) -> bool: ...

    def close(self) -> None: ...

    def abort(self) -> None: ...


# Modules that run a function and catch its exception, which then never shows as a crash.
_TASK_RUNNERS = {
    "threading",
    "concurrent.futures.thread",
    "concurrent.futures.process",
    "multiprocessing.pool",
}
_Task = tuple[int, CodeType, int]


def settle_when_dropped(writer: object, output: Output, replaces: Callable[[], bool] | None = None) -> None:
    """Close or abort `output` when `writer` is collected, or else when the process exits.

    `replaces` says whether closing would replace older data. By default, whether `output.location` is a file.
    """
    worker, task = _worker_frame(), _current_task()
    if task is not None and _note_collection not in gc.callbacks:
        gc.callbacks.append(_note_collection)
    path = output.location.absolute()
    replaces = replaces or (lambda: not is_stream(path) and path.is_file())
    settle = weakref.finalize(writer, _settle, output, type(writer).__name__, worker, task, replaces)
    if worker is None and not path.store.is_mounted:
        _remote[writer] = settle
        _register_early_exit()
    if worker is not None:
        # A forked multiprocessing worker leaves through os._exit, past the interpreter's exit handlers.
        from multiprocessing.util import Finalize

        Finalize(writer, settle, exitpriority=0)


_remote: weakref.WeakKeyDictionary[object, Callable[[], object]] = weakref.WeakKeyDictionary()


@functools.cache
def _register_early_exit() -> None:
    """An upload needs thread pools, which are shut by the time that ordinary exit handlers run."""
    with contextlib.suppress(AttributeError, RuntimeError):
        threading._register_atexit(_settle_remote)  # type: ignore[attr-defined]


def _settle_remote() -> None:
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    still_writing = any(not thread.daemon and not thread.name.startswith("asyncio") for thread in others)
    if still_writing or _has_uncaught_exception():
        return
    for settle in list(_remote.values()):
        try:
            settle()
        except Exception as error:  # It must not keep the interpreter from shutting down.
            sys.excepthook(type(error), error, error.__traceback__)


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


def _settle(
    output: Output, kind: str, worker: FrameType | None, task: _Task | None, replaces: Callable[[], bool]
) -> None:
    if output.closed:
        return
    if _is_crashing() if worker is None else _worker_is_crashing(worker):
        output.abort()
        outcome = "was abandoned, because the process failed"
    elif task and (task != _current_task() or task[0] == _collecting_thread) and replaces():
        output.abort()
        warn(
            f"The unclosed {kind} for {output.location} was abandoned and the older data kept, because the "
            "thread or task that opened it may have failed. Use a `with` block or call close()."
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


def _has_uncaught_exception() -> bool:
    # The interpreter keeps an uncaught exception in sys.last_value. So does a prompt, which lives on.
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def _is_crashing() -> bool:
    """Is this process on its way out because of an uncaught exception?"""
    return _has_uncaught_exception() and not threading.main_thread().is_alive()


def _worker_is_crashing(worker: FrameType) -> bool:
    """The same for a multiprocessing worker, which catches its exception and keeps only an exit code."""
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
