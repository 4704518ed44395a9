"""The one executor, and the ways to run work ahead on it."""

from __future__ import annotations

import atexit
import collections
import concurrent.futures
import contextvars
import functools
import inspect
import itertools
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from tfd._util.cancel import Cancelled, CancelToken, cancellation, check_cancelled, result_of
from tfd._util.fork import require_process, reset_after_fork
from tfd._util.imports import import_late

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_IDLE_SECONDS = 1.0
# How long closing waits for running tasks. One that is stuck in a call is then left to end by itself.
_GRACE_SECONDS = 0.7


class Executor:
    """Runs tasks in order on at most `limit` threads, which start on demand and end when idle.

    Unlike those of `ThreadPoolExecutor`, they are daemons, so that a stuck task cannot keep a process alive.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._reset()
        reset_after_fork(self, Executor._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._unfinished = 0

    def submit(self, task: Callable[[], None]) -> None:
        with self._lock:
            if len(self._threads) < min(self.limit, self._unfinished + 1):
                thread = threading.Thread(target=self._work, name="tfd", daemon=True)
                thread.start()
                self._threads.add(thread)
            self._unfinished += 1
            self._tasks.put(task)

    def _work(self) -> None:
        while True:
            try:
                if (task := self._tasks.get(timeout=_IDLE_SECONDS)) is None:
                    return
            except queue.Empty:
                with self._lock:
                    thread = threading.current_thread()
                    # Ctrl-C in `submit` can leave a started thread uncounted.
                    if len(self._threads) > self._unfinished or thread not in self._threads:
                        return self._threads.discard(thread)
                continue
            task()
            del task  # Its result may be large.
            with self._lock:
                self._unfinished -= 1

    def shut_down(self, deadline: float) -> None:
        """End the threads after the tasks that they have, and wait for that until `deadline`."""
        with self._lock:
            threads = list(self._threads)
        for _ in threads:
            self._tasks.put(None)
        for thread in threads:
            if thread is not threading.current_thread():  # The garbage collector can run anywhere.
                thread.join(max(0.0, deadline - time.monotonic()))


def is_loop_thread() -> bool:
    """Return whether this thread runs the event loop. The garbage collector can bring any code there."""
    fsspec = sys.modules.get("fsspec.asyn")
    return getattr(fsspec, "iothread", None) == [threading.current_thread()]


class TaskGroup:
    """Tasks that are cancelled together. They run on a shared executor, or on so many threads of their own.

    A task sees the context variables of its caller. Without `interruptible`, a task that has begun is
    never cancelled, and `close` waits for it to end.
    """

    def __init__(
        self, threads: int | Executor, token: CancelToken | None = None, interruptible: bool = True
    ) -> None:
        self._owns_executor = isinstance(threads, int)
        self._executor = Executor(threads) if isinstance(threads, int) else threads
        self._token = (token or CancelToken()) if interruptible else None
        self._unfinished: set[Future[Any]] = set()
        self._loop: Any = None
        self._coroutines: set[Any] = set()
        self._pid = os.getpid()
        _open_groups.add(self)

    def submit(self, function: Callable[..., _Out], *arguments: Any) -> Future[_Out]:
        self.require_process()
        future: Future[_Out] = Future()
        call = [functools.partial(function, *arguments)]  # Its buffers must be free when the future is done.

        def task() -> None:
            if future.set_running_or_notify_cancel():
                cancellation.set(self._token)
                try:
                    check_cancelled()
                    future.set_result(call.pop()())
                except Cancelled:  # Its traceback would keep all that the task used, in a cycle.
                    future.set_exception(Cancelled())
                except BaseException as error:
                    future.set_exception(error)
            self._unfinished.discard(future)

        self._unfinished.add(future)
        self._executor.submit(functools.partial(contextvars.copy_context().run, task))
        return future

    def start(self, function: Callable[..., Awaitable[_Out]], *arguments: Any) -> Future[_Out]:
        """Start a coroutine on fsspec's event loop. It takes none of the threads."""
        self.require_process()
        self._loop = self._loop or import_late("fsspec.asyn").get_loop()
        future: Future[_Out] = Future()
        future.set_running_or_notify_cancel()

        async def task() -> None:
            import asyncio

            self._coroutines.add(asyncio.current_task())
            cancellation.set(self._token)
            try:
                check_cancelled()
                future.set_result(await function(*arguments))
            except BaseException as error:
                future.set_exception(Cancelled() if isinstance(error, asyncio.CancelledError) else error)
            self._coroutines.discard(asyncio.current_task())
            self._unfinished.discard(future)

        self._unfinished.add(future)
        if is_loop_thread():  # Waking the loop takes two system calls.
            self._loop.create_task(task())
        else:
            self._loop.call_soon_threadsafe(self._loop.create_task, task())
        return future

    def cancel(self) -> None:
        """Cancel the tasks without waiting for them."""
        if self._token is not None:
            self._token.set()
            for task in self._coroutines.copy():
                self._loop.call_soon_threadsafe(task.cancel)

    def require_process(self) -> None:
        """Refuse to wait in a forked child, which has none of the threads."""
        require_process(self._pid, "Reading ahead on threads")

    def close(self) -> None:
        """Cancel the tasks, and wait a moment for those that are running."""
        _open_groups.discard(self)
        if self._pid != os.getpid():
            return
        self.cancel()
        deadline = time.monotonic() + _GRACE_SECONDS
        if running := [future for future in self._unfinished.copy() if not future.cancel()]:
            concurrent.futures.wait(running, _GRACE_SECONDS if self._token else None)
        if self._owns_executor:
            self._executor.shut_down(deadline)


_open_groups: weakref.WeakSet[TaskGroup] = weakref.WeakSet()


@atexit.register
def _close_groups() -> None:
    """Native libraries can crash in a thread that is still at work when the interpreter goes."""
    for group in list(_open_groups):
        group.close()


def result_or_call(future: Future[_Out], call: Callable[[], _Out]) -> _Out:
    """Wait for a call that was submitted early, or make it now if it has failed already or has not begun.

    The failure may be over, and the call may be queued for the very thread that would wait for it.
    """
    return call() if future.cancel() or (future.done() and future.exception()) else result_of(future)


def _submitted(
    group: TaskGroup, function: Callable[[_In], _Out], items: Iterable[_In]
) -> Iterator[Future[_Out]]:
    submit: Any = group.start if inspect.iscoroutinefunction(function) else group.submit
    try:
        for item in items:
            yield submit(function, item)
    except Exception as error:
        failed: Future[_Out] = Future()
        failed.set_exception(error)
        yield failed


def ordered_map(
    function: Callable[[_In], _Out],
    items: Iterable[_In],
    threads: int | Executor,
    ahead: int | None = None,
    *,
    interruptible: bool = True,
) -> Generator[_Out, None, None]:
    """`map` on threads, with at most `ahead` items started before they are asked for (None: all).

    With 0 threads, the caller does the work. An exception, also one from `items`, surfaces at its place in
    the order. However the generator ends, it closes its `TaskGroup`. A coroutine function runs on the event
    loop instead, given any `threads` but 0.
    """
    if isinstance(threads, int) and threads <= 0:
        # Not `map`, which would take a StopIteration from the function for the end of the items.
        yield from (function(item) for item in items)
        return
    group = TaskGroup(threads, interruptible=interruptible)
    futures = _submitted(group, function, items)
    try:
        pending = collections.deque(itertools.islice(futures, ahead))
        while pending:
            group.require_process()
            pending.extend(itertools.islice(futures, 1))
            yield result_of(pending.popleft())
    finally:
        group.close()
