"""Attributes that are computed on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class cached_property(Generic[_T]):
    """`functools.cached_property` without its lock. Threads may compute at once, and all get the first value.

    Before Python 3.12 all objects of a class share that lock, so one that waits for a server stops the
    others, and a forked child may find it held for ever.
    """

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: _T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
