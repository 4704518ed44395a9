"""A writer that nobody closes publishes, with a warning, unless its process is crashing."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Protocol

from tfd.storage.remote import Url


class Output(Protocol):
    """The part of a writer that outlives it. It never refers to the writer, and is closed in a child."""

    path: str

    @property
    def closed(self) -> bool: ...

    def close(self) -> None: ...

    def abort(self) -> None: ...


def settle_when_dropped(writer: object, output: Output) -> None:
    """Close or abort `output` when `writer` is collected, or else when the process exits."""
    worker = _worker_frame()
    settle = weakref.finalize(writer, _settle, output, type(writer).__name__, worker)
    if worker is None and isinstance(output.path, Url):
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


def _settle(output: Output, kind: str, worker: FrameType | None) -> None:
    if output.closed:
        return
    if _is_crashing() if worker is None else _worker_is_crashing(worker):
        output.abort()
        outcome = "was abandoned, because the process failed"
    else:
        output.close()
        outcome = "was closed for you"
    warnings.warn(
        f"unclosed {kind} for {output.path} {outcome}; use a `with` block or call close()",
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
