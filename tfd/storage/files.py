"""One file's stored bytes, read by offset."""

from __future__ import annotations

import os
import stat
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from types import TracebackType
    from typing import TypeVar

    _T = TypeVar("_T")


class Closing:
    """Makes a class with a `close` method a context manager."""

    __slots__ = ()

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: _T) -> _T:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()


class File(Closing):
    """An open file. One whose `size` is None can only be read in order."""

    path: str
    size: int | None
    stamp: int

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill some of `buffer`, and return how much: 0 only at the end."""
        raise NotImplementedError

    def read_at(self, offset: int, size: int) -> bytes:
        """`size` bytes, or as many as there are."""
        buffer = memoryview(bytearray(size))
        filled = 0
        while filled < size and (got := self.read_into(buffer[filled:], offset + filled)):
            filled += got
        return bytes(buffer[:filled])


class LocalFile(File):
    def __init__(self, path: str) -> None:
        self.path = path
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        status = os.fstat(self._file.fileno())
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self.stamp = status.st_mtime_ns

    def fileno(self) -> int:
        return self._file.fileno()

    def read_into(self, buffer: memoryview, offset: int) -> int:
        try:
            if self.size is None:
                return self._file.readinto(buffer)
            # macOS refuses reads of 2 GiB.
            return os.preadv(self._file.fileno(), [buffer[: 1 << 30]], offset)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None

    def close(self) -> None:
        self._file.close()


def open_file(path: str) -> File:
    return LocalFile(path)


def size_and_stamp(path: str) -> tuple[int, int]:
    """A file's size, and a number that changes when it is written to."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
