"""The one way work is spread over threads."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def ordered_map(
    function: Callable[[_In], _Out],
    items: Iterable[_In],
    threads: int,
    ahead: int | None = None,
    cancel: Callable[[], None] | None = None,
) -> Generator[_Out, None, None]:
    """`map` on threads, with at most `ahead` items started before they are asked for (None: all).

    An exception surfaces at its item's place. However the generator ends, it calls `cancel`, to hurry
    the running items, and joins its threads.
    """
    if threads <= 0:
        yield from map(function, items)
        return
    source = iter(items)
    pool = ThreadPoolExecutor(threads, thread_name_prefix="tfd")
    try:
        pending = collections.deque(pool.submit(function, item) for item in itertools.islice(source, ahead))
        while pending:
            pending.extend(pool.submit(function, item) for item in itertools.islice(source, 1))
            yield pending.popleft().result()
    finally:
        if cancel is not None:
            cancel()
        pool.shutdown(cancel_futures=True)
