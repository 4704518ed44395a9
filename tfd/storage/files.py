"""Opens a file, local or remote, to read its stored bytes by offset."""

from __future__ import annotations

import os
import stat

from tfd.storage.file_base import Closing, File
from tfd.storage.remote.http import HttpFile
from tfd.storage.remote.objects import ObjectFile
from tfd.storage.remote.urls import Url, is_http

__all__ = ["Closing", "File", "LocalFile", "open_file", "size_and_stamp"]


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
    if isinstance(path, Url):
        return HttpFile(path) if is_http(path) else ObjectFile(path)
    return LocalFile(path)


def size_and_stamp(path: str) -> tuple[int, int]:
    """A file's size, and a number that changes when it is written to."""
    if isinstance(path, Url):
        with open_file(path) as file:
            return file.size or 0, file.stamp
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
