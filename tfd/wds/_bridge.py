"""Runs a pipeline on a thread for an event loop, and lets that thread wait for coroutines on the loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import queue
import threading
import time
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

from tfd._util.cancel import POLL_SECONDS, Cancelled, cancellation, check_cancelled
from tfd.errors import InputError

_T = TypeVar("_T")

_TURN_SECONDS = 0.001  # How long a consumer that always finds an item may keep the loop to itself.
_CLEANUP_SECONDS = 3.0  # How long leaving waits for a thread that is stuck in a call. It ends by itself.

_current: contextvars.ContextVar[_Feed] = contextvars.ContextVar("feed")


class _Feed:
    """One iteration. The thread fills `items`, and sets `ready` when the loop is `waiting`."""

    def __init__(self, prefetch: int) -> None:
        self.loop = asyncio.get_running_loop()
        self.items: queue.Queue[Any] = queue.Queue(prefetch)
        self.ready, self.waiting = asyncio.Event(), False
        self.finished: asyncio.Future[BaseException | None] = self.loop.create_future()
        self.stop = threading.Event()
        self.tasks: set[asyncio.Task[Any]] = set()

    def produce(self, source: Iterable[Any]) -> None:
        _current.set(self)
        cancellation.set(self.stop)
        failure: BaseException | None = None
        try:
            for item in source:
                self._put(item)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # Its frames hold the stages, and they the files.
            failure = None if isinstance(error, Cancelled) else error
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self.loop.call_soon_threadsafe(self._finish, failure)

    def check(self) -> None:
        check_cancelled()
        if self.loop.is_closed():
            raise Cancelled

    def _put(self, item: Any) -> None:
        placed = False
        while not placed:
            with contextlib.suppress(queue.Full):
                self.items.put(item, timeout=POLL_SECONDS)
                placed = True
            self.check()
        if self.waiting:
            self.waiting = False
            self.loop.call_soon_threadsafe(self.ready.set)

    def _finish(self, failure: BaseException | None) -> None:
        self.finished.set_result(failure)
        self.ready.set()

    async def close(self) -> None:
        self.stop.set()
        while not self.items.empty():
            self.items.get_nowait()
        for task in self.tasks:
            task.cancel()
        await asyncio.wait([self.finished, *self.tasks], timeout=_CLEANUP_SECONDS)


async def iterate_on_thread(source: Iterable[Any], prefetch: int) -> AsyncGenerator[Any, None]:
    """The items of `source`, made on a thread at most `prefetch` ahead. Closing ends what it started."""
    feed = _Feed(prefetch)
    run = contextvars.copy_context().run
    threading.Thread(target=run, args=(feed.produce, source), name="tfd-async", daemon=True).start()
    try:
        turn_ends = 0.0
        while True:
            if time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + _TURN_SECONDS
            if not feed.items.empty():
                yield feed.items.get_nowait()
            elif feed.finished.done():
                break
            else:
                feed.ready.clear()
                feed.waiting = True
                if feed.items.empty():
                    await feed.ready.wait()
        if (failure := feed.finished.result()) is not None:
            raise failure
    finally:
        await feed.close()


def start_on_loop(function: Callable[[], Awaitable[_T]]) -> concurrent.futures.Future[_T]:
    """From a pipeline's thread, start a task on its loop. The task ends with the iteration at the latest."""
    if (feed := _current.get(None)) is None:
        raise InputError("This dataset has async readers or functions. Iterate over it with `async for`.")

    async def tracked() -> _T:
        task = asyncio.current_task()
        if task is None or feed.stop.is_set():
            raise asyncio.CancelledError
        feed.tasks.add(task)
        task.add_done_callback(feed.tasks.discard)
        # The work is cancelled once only: a second cancellation would cut its cleanup short.
        work = asyncio.ensure_future(function())
        try:
            return await asyncio.shield(work)
        finally:
            work.cancel()
            while not work.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([work])

    feed.check()
    return asyncio.run_coroutine_threadsafe(tracked(), feed.loop)


def run_on_loop(function: Callable[[], Awaitable[_T]]) -> _T:
    """`start_on_loop`, and wait for the result."""
    future, done, feed = start_on_loop(function), threading.Event(), _current.get()
    future.add_done_callback(lambda _: done.set())
    while not done.wait(POLL_SECONDS):
        feed.check()
    feed.check()
    return future.result()


def call_off(future: concurrent.futures.Future[Any]) -> None:
    """Cancel a task that `start_on_loop` started."""
    with contextlib.suppress(RuntimeError):  # The loop is closed.
        future.cancel()
