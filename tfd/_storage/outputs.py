"""Copying, backing up and locking the files that tfd writes."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from tfd._storage.atomic import AtomicFile, is_stream, open_in_place
from tfd._storage.store import TEMP_SUFFIX, Location, temp_name
from tfd._storage.streams import FileReader
from tfd._util.cancel import check_cancelled, sleep

_BLOCK_BYTES = 4 << 20
_LOCK_PAUSE = 0.02


def download(location: Location, out: BinaryIO, on_progress: Callable[[int], None] | None = None) -> None:
    """Copy a whole file to `out`."""
    buffer = memoryview(bytearray(_BLOCK_BYTES))
    with FileReader(location.open()) as file:
        while got := file.readinto(buffer):
            check_cancelled()
            out.write(buffer[:got])
            if on_progress is not None:
                on_progress(got)


def read_note(note: Path) -> bytes:
    """Return what was recorded about a download, or nothing."""
    with contextlib.suppress(OSError):
        if note.is_file():
            return note.read_bytes()
    return b""


def temp_files(path: str) -> list[str]:
    """List the temporary files of the writers of `path`, whether those are running or were killed."""
    folder, name = os.path.split(path)
    start = os.path.join(folder, temp_name(name, "").rpartition(".")[0])
    return glob.glob(f"{glob.escape(start)}.{'[0-9a-f]' * 12}{TEMP_SUFFIX}")


def remove_leftovers(leftovers: list[str]) -> None:
    """Remove `temp_files` that were listed while no writer was running, as far as that is allowed."""
    for leftover in leftovers:
        with contextlib.suppress(OSError):
            os.unlink(leftover)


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
def locked(
    location: Location, timeout: float = 2.0, on_wait: Callable[[], None] | None = None
) -> Iterator[bool]:
    """Lock a local file or folder against other tfd processes, and yield whether the lock is held.

    The block runs without it for a URL, on a file system that has no locks, and after `timeout` seconds.
    The default suits a check and the change that follows: a longer hold is another program's, as flock(1)'s.
    """
    held, deadline = False, time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        if path := location.local_path:
            with contextlib.suppress(OSError):
                # NFS grants an exclusive lock only on a file that is open for writing.
                writable = os.path.isfile(path) and os.access(path, os.W_OK)
                descriptor = os.open(path, (os.O_RDWR if writable else os.O_RDONLY) | os.O_NONBLOCK)
                stack.callback(os.close, descriptor)
                if not (held := _try_flock(descriptor)) and on_wait is not None:
                    on_wait()
                while not held and time.monotonic() < deadline:
                    sleep(_LOCK_PAUSE)
                    held = _try_flock(descriptor)
                if held:  # Closing would not release it if a forked child shares the descriptor.
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield held


def _try_flock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
