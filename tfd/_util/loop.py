"""Crossing between threads and the event loop, on which `TaskGroup.start` runs coroutines.

A coroutine must never block. That includes taking a lock whose holder may be calling a file system, since
those wait for the same loop.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from tfd._util.cancel import result_of
from tfd._util.threads import Executor, TaskGroup, is_loop_thread
from tfd.errors import Error

_T = TypeVar("_T")

# Nothing that runs here waits for a coroutine that needs one of these threads, so they cannot deadlock.
_BLOCKING = Executor(96)


def run_on_loop(function: Callable[..., Awaitable[_T]], *arguments: Any) -> _T:
    """Run a coroutine and wait for it. Ctrl-C, or cancelling this thread's task, cancels it."""
    if is_loop_thread():
        raise Error("tfd cannot make a request from fsspec's event loop. Call it from another thread.")
    group = TaskGroup(_BLOCKING)
    try:
        return result_of(group.start(function, *arguments))
    finally:
        group.close()


async def sleep_on_loop(seconds: float) -> None:
    import asyncio

    await asyncio.sleep(seconds)


async def run_on_thread(function: Callable[..., _T], *arguments: Any, executor: Executor = _BLOCKING) -> _T:
    """Make a call that blocks. Cancelling the coroutine cancels it."""
    import asyncio

    group = TaskGroup(executor)
    try:
        return await asyncio.wrap_future(group.submit(function, *arguments))
    finally:
        group.cancel()
