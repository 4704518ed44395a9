"""Opens a file, local or remote, to read its stored bytes by offset."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence

from tfd._storage.file_base import File
from tfd._storage.remote.http import HttpFile
from tfd._storage.remote.objects import ObjectFile
from tfd._storage.remote.s3 import S3File, is_s3
from tfd._storage.remote.urls import CONNECTIONS, Url, is_http
from tfd._util.fork import require_process
from tfd._util.machine import is_local_disk
from tfd._util.threads import ordered_map


class LocalFile(File):
    def __init__(self, path: str) -> None:
        self.path = path
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        status = os.fstat(self._file.fileno())
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self.stamp = status.st_mtime_ns
        self._pid = os.getpid()

    def fileno(self) -> int:
        return self._file.fileno()

    def read_into(self, buffer: memoryview, offset: int) -> int:
        try:
            if self.size is None:
                require_process(self._pid, f"Reading {self.path}")  # The bytes would be lost to the parent.
                return self._file.readinto(buffer)
            # macOS refuses reads of 2 GiB.
            return os.preadv(self._file.fileno(), [buffer[: 1 << 30]], offset)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None

    def close(self) -> None:
        self._file.close()


def open_file(path: str) -> File:
    if isinstance(path, Url):
        return HttpFile(path) if is_http(path) else S3File(path) if is_s3(path) else ObjectFile(path)
    return LocalFile(path)


def size_and_stamp(path: str) -> tuple[int, int]:
    """A file's size, and a number that changes when it is written to."""
    if isinstance(path, Url):
        with open_file(path) as file:
            return file.size or 0, file.stamp
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def waiting_threads(paths: Sequence[str]) -> int:
    """How many threads pay for a small request about each file: none on a local disk."""
    if len(paths) > 1 and isinstance(paths[0], Url):
        return min(len(paths), CONNECTIONS)
    return 16 if len(paths) > 64 and not is_local_disk(os.path.dirname(paths[0])) else 0


def sizes_and_stamps(paths: Sequence[str]) -> list[tuple[int, int]]:
    """`size_and_stamp` for many files. What a listing said of one is believed, once."""

    def facts(path: str) -> tuple[int, int]:
        return (vars(path).pop("listed", None) if isinstance(path, Url) else None) or size_and_stamp(path)

    return list(ordered_map(facts, paths, waiting_threads(paths)))
