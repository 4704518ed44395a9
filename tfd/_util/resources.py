"""Base classes for objects that a `with` block closes."""

from __future__ import annotations

from typing import TypeVar

_T = TypeVar("_T")


class Closing:
    """Makes a class with a `close` method a context manager."""

    __slots__ = ()

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: _T) -> _T:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()


class Publishing(Closing):
    """A context manager that closes, or after an exception, aborts."""

    def abort(self) -> None:
        raise NotImplementedError

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()
