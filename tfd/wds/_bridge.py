"""Runs a pipeline on a thread for an event loop, and lets that thread wait for coroutines on the loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

from tfd._storage.window import CHUNK_BYTES
from tfd._util.cancel import POLL_SECONDS, CancelToken, cancellation, check_cancelled
from tfd._util.prefetch import END, PENDING, BackgroundIterator
from tfd._util.threads import TaskGroup
from tfd.errors import InputError

_T = TypeVar("_T")

_TIME_SLICE_SECONDS = 0.001  # How long a consumer that always finds an item may keep the loop to itself.
_CLEANUP_SECONDS = 3.0  # How long leaving waits for a thread that is stuck in a call. It ends by itself.
_CHUNKS_AHEAD = 4

_current: contextvars.ContextVar[_Iteration] = contextvars.ContextVar("iteration")


class _Iteration(CancelToken):
    """The cancel token of one `async for`, with its loop and the tasks that it has started there."""

    def __init__(self) -> None:
        super().__init__()
        self.loop = asyncio.get_running_loop()
        self.tasks: set[asyncio.Task[Any]] = set()
        self.ready, self.waiting = asyncio.Event(), False

    def is_set(self) -> bool:
        return super().is_set() or self.loop.is_closed()

    def call_soon(self, function: Callable[..., object], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self.loop.call_soon_threadsafe(function, *arguments)

    def notify(self) -> None:
        """Wake the consumer if it is waiting for an item. Waking it for each would be slow."""
        if self.waiting:
            self.waiting = False
            self.call_soon(self.ready.set)


async def iterate_on_thread(source: Iterable[Any], prefetch: int) -> AsyncGenerator[Any, None]:
    """Yield the items of `source`, made on a thread at most `prefetch` ahead. Closing ends that work."""
    iteration, context = _Iteration(), contextvars.copy_context()

    def start() -> Iterable[Any]:
        for variable, value in context.items():  # The stages see the caller's context variables.
            if variable is not cancellation:
                variable.set(value)
        _current.set(iteration)
        return source

    group, finished = TaskGroup(1, iteration), iteration.loop.create_future()
    # The consumer's current item and the one that is being made also count as bursts.
    items = BackgroundIterator(group, start, prefetch + 2, notify=iteration.notify)
    items.task.add_done_callback(lambda _: iteration.call_soon(finished.set_result, None))
    try:
        slice_ends = 0.0
        while (item := items.take(0)) is not END:
            if item is not PENDING:
                yield item
            elif iteration.waiting:
                await iteration.ready.wait()
                iteration.ready.clear()
            else:
                iteration.waiting = True  # Try once more, since an item may have come before this was set.
            if time.monotonic() > slice_ends:
                await asyncio.sleep(0)
                slice_ends = time.monotonic() + _TIME_SLICE_SECONDS
    finally:
        iteration.set()
        items.wake()
        for task in iteration.tasks:
            task.cancel()
        await asyncio.wait([finished, *iteration.tasks], timeout=_CLEANUP_SECONDS)
        if finished.done():  # Otherwise this would block the loop.
            group.close()


def _start_on_loop(function: Callable[[], Awaitable[_T]]) -> concurrent.futures.Future[_T]:
    """From a pipeline's thread, start a task on its loop. The task ends with the iteration at the latest."""
    if (iteration := _current.get(None)) is None:
        raise InputError("This dataset has async readers or functions. Iterate over it with `async for`.")

    async def tracked() -> _T:
        task = asyncio.current_task()
        if task is None or iteration.is_set():
            raise asyncio.CancelledError
        iteration.tasks.add(task)
        task.add_done_callback(iteration.tasks.discard)
        # The work is cancelled once only: a second cancellation would cut its cleanup short.
        work = asyncio.ensure_future(function())
        try:
            return await asyncio.shield(work)
        finally:
            work.cancel()
            while not work.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([work])

    check_cancelled()
    return asyncio.run_coroutine_threadsafe(tracked(), iteration.loop)


def run_on_loop(function: Callable[[], Awaitable[_T]]) -> _T:
    """From a pipeline's thread, run a coroutine on its loop and return the result."""
    future, done = _start_on_loop(function), threading.Event()
    future.add_done_callback(lambda _: done.set())
    while not done.wait(POLL_SECONDS):
        check_cancelled()
    check_cancelled()
    return future.result()


async def _chunks(reader: Any) -> AsyncIterator[bytes]:
    if hasattr(reader, "read"):
        while inspect.isawaitable(pending := reader.read(CHUNK_BYTES)):
            if not (chunk := await pending):
                return
            yield chunk
    if hasattr(reader, "read") or not hasattr(reader, "__aiter__"):
        raise InputError(
            f"{type(reader).__name__} is no async reader. Give an object with `async def read(size)`, or an "
            "async iterable of bytes."
        )
    async for chunk in reader:
        yield chunk


class BlockingReader:
    """Lets a thread read an async reader. One task on the loop opens it, reads ahead and closes it."""

    def __init__(self, open_reader: Callable[[], Any], owned: bool) -> None:
        self._open, self._owned = open_reader, owned
        self._queue: asyncio.Queue[memoryview | Exception] = asyncio.Queue(_CHUNKS_AHEAD)
        self._task: concurrent.futures.Future[None] | None = None
        self._unread, self._ended = memoryview(b""), False

    async def _opened(self, stack: contextlib.AsyncExitStack) -> Any:
        reader = self._open()
        if not self._owned:
            return reader
        if inspect.isawaitable(reader) and not hasattr(reader, "__aenter__"):
            reader = await reader
        if hasattr(reader, "__aenter__"):
            return await stack.enter_async_context(reader)

        async def close() -> None:
            closer = getattr(reader, "aclose", None) or getattr(reader, "close", None)
            if closer is not None and inspect.isawaitable(closing := closer()):
                await closing

        stack.push_async_callback(close)
        return reader

    async def _fill(self) -> None:
        last: memoryview | Exception = memoryview(b"")
        try:
            async with contextlib.AsyncExitStack() as stack:
                async for chunk in _chunks(await self._opened(stack)):
                    if len(chunk):  # A reader may fill the same buffer again, so only `bytes` is not copied.
                        kept = chunk if isinstance(chunk, bytes) else bytes(memoryview(chunk))
                        await self._queue.put(memoryview(kept))
        except Exception as error:
            last = error
        await self._queue.put(last)

    def read(self, size: int) -> memoryview:
        if self._task is None:
            self._task = _start_on_loop(self._fill)
        if not self._unread and not self._ended:
            if isinstance(chunk := run_on_loop(self._queue.get), Exception):
                raise chunk
            self._unread, self._ended = chunk, not chunk
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    def close(self) -> None:
        if self._task is not None:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self._task.cancel()
