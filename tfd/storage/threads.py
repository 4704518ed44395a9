"""The one way work is spread over threads."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def _submitted(
    pool: ThreadPoolExecutor, function: Callable[[_In], _Out], items: Iterable[_In]
) -> Iterator[Future[_Out]]:
    try:
        for item in items:
            yield pool.submit(function, item)
    except Exception as error:
        failed: Future[_Out] = Future()
        failed.set_exception(error)
        yield failed


def ordered_map(
    function: Callable[[_In], _Out],
    items: Iterable[_In],
    threads: int,
    ahead: int | None = None,
    cancel: Callable[[], None] | None = None,
) -> Generator[_Out, None, None]:
    """`map` on threads, with at most `ahead` items started before they are asked for (None: all).

    An exception, also one from `items`, surfaces at its place in the order. However the generator ends, it
    calls `cancel`, to hurry the running items, and joins its threads.
    """
    if threads <= 0:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="tfd")
    futures = _submitted(pool, function, items)
    try:
        pending = collections.deque(itertools.islice(futures, ahead))
        while pending:
            pending.extend(itertools.islice(futures, 1))
            yield pending.popleft().result()
    finally:
        if cancel is not None:
            cancel()
        pool.shutdown(cancel_futures=True)
