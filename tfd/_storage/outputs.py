"""Copying, backing up and locking the files that tfd writes."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO

from tfd._storage.atomic import AtomicFile, is_stream, open_in_place
from tfd._storage.store import Location, temp_name
from tfd._util.cancel import sleep

_BLOCK_BYTES = 4 << 20
_LOCK_TRIES, _LOCK_PAUSE = 200, 0.01


def download(location: Location, out: BinaryIO, on_progress: Callable[[int], None] | None = None) -> None:
    """Copy a whole file to `out`."""
    buffer, offset = memoryview(bytearray(_BLOCK_BYTES)), 0
    with location.open() as file:
        while got := file.read_into(buffer, offset):
            out.write(buffer[:got])
            offset += got
            if on_progress is not None:
                on_progress(got)


@contextlib.contextmanager
def writing(path: Location, *, replace: bool, sync: bool = False) -> Iterator[BinaryIO]:
    """Open an output: a stream is written to as it is, and anything else is an `AtomicFile`."""
    if is_stream(path):
        with open_in_place(path.path) as stream:
            yield stream
    else:
        with AtomicFile(path, sync=sync, replace=replace) as output:
            yield output.file


def back_up(path: Location) -> Location:
    """Save a file that is about to be replaced under a new hidden name beside it, and return that name.

    A local file is renamed, and a remote one is copied.
    """
    path = path.resolved()
    backup = path.sibling(temp_name(path.name, ".bak"))
    if path.store.is_mounted:
        path.store.move(path, backup)
    else:
        with AtomicFile(backup) as copy:
            download(path, copy.file)
    return backup


@contextlib.contextmanager
def locked(location: Location) -> Iterator[None]:
    """Lock a local file or folder against other tfd processes, for a check and the change that follows it.

    Such a step takes moments. A lock held for seconds is another program's, such as flock(1)'s, so the
    block then runs without it, as it does for a URL and on a file system that has no locks.
    """
    with contextlib.ExitStack() as stack:
        if path := location.local_path:
            with contextlib.suppress(OSError):
                # NFS grants an exclusive lock only on a file that is open for writing.
                writable = os.path.isfile(path) and os.access(path, os.W_OK)
                descriptor = os.open(path, (os.O_RDWR if writable else os.O_RDONLY) | os.O_NONBLOCK)
                stack.callback(os.close, descriptor)
                for _ in range(_LOCK_TRIES):
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    sleep(_LOCK_PAUSE)
        yield
