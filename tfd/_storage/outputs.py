"""Names and handles the place of an output, which may be local or remote."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from tfd._storage.atomic import AtomicFile, is_stream, open_in_place
from tfd._storage.files import size_and_stamp
from tfd._storage.locate import PathLike, as_path
from tfd._storage.remote import changes
from tfd._storage.remote.transfer import download
from tfd._storage.remote.urls import Url, is_url, split_query
from tfd._util.cancel import sleep
from tfd.errors import InputError

_FLATTENED_URL = re.compile(r"(s3a?|gs|gcs|az|abfs|hf|https?|sftp|memory):/(?!/)")
_LOCK_TRIES, _LOCK_PAUSE = 200, 0.01


def output_path(
    location: PathLike, fs: Any = None, storage_options: Mapping[str, Any] | None = None, like: str = ""
) -> str:
    """A Url, or a local path as it was given.

    If `like`, an input, is remote, then `fs` and `storage_options` were meant for it, and a URL of another
    service gets neither.
    """
    text = os.fsdecode(location)
    if isinstance(text, Url):
        return text
    if text.startswith("file://"):
        return text.removeprefix("file://")
    if (found := _FLATTENED_URL.match(text)) and not os.path.isdir(found[0]):
        raise InputError(
            f"The output starts with {found[0]}, a URL that has lost a slash, as happens in pathlib.Path. "
            f"Give it as a string that starts with {found[0]}/"
        )
    if is_url(text) and isinstance(like, Url):
        return as_path(text, like=like)
    return as_path(text, fs, storage_options) if fs is not None or is_url(text) else text


def inside(folder: str, name: str) -> str:
    if not isinstance(folder, Url):
        return os.path.join(folder, name)
    path, query = split_query(folder.full)
    return folder.sibling(f"{path.removesuffix('/')}/{name}{query}")


def beside(path: str, name: str) -> str:
    return path.beside(name) if isinstance(path, Url) else os.path.join(os.path.dirname(path), name)


def is_file(path: str) -> bool:
    if not isinstance(path, Url):
        return os.path.isfile(path)
    try:
        size_and_stamp(path)
    except (FileNotFoundError, IsADirectoryError):
        return False
    return True


def remove(path: str) -> None:
    if isinstance(path, Url):
        changes.remove(path)
    else:
        os.remove(path)


@contextlib.contextmanager
def writing(path: str, *, replace: bool, sync: bool = False) -> Iterator[BinaryIO]:
    """Open an output: a stream is written to as it is, and anything else is an `AtomicFile`."""
    if is_stream(path):
        with open_in_place(path) as stream:
            yield stream
    else:
        with AtomicFile(path, sync=sync, replace=replace) as output:
            yield output.file


def back_up(path: str) -> str:
    """Save a file that is about to be replaced under a new hidden name beside it, and return that name.

    A local file is renamed, and a remote one is copied.
    """
    path = path if isinstance(path, Url) else os.path.realpath(path)
    name = os.fsencode(os.path.basename(path))[:200].decode(errors="ignore")
    backup = beside(path, f".{name}.{os.urandom(6).hex()}.bak")
    if isinstance(path, Url):
        with AtomicFile(backup) as copy:
            download(path, copy.file)
    else:
        os.rename(path, backup)
    return backup


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Lock a local file or folder against other tfd processes, for a check and the change that follows it.

    Such a step takes moments. A lock held for seconds is another program's, such as flock(1)'s, so the
    block then runs without it, as it does for a URL and on a file system that has no locks.
    """
    with contextlib.ExitStack() as stack:
        if not isinstance(path, Url):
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
