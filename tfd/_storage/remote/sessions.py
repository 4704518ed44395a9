"""File systems that keep one connection or one open file, so that their calls may not overlap."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from tfd._util.cancel import POLL_SECONDS, check_cancelled

CONNECTED = {"sftp", "ssh", "ftp"}
_ARCHIVES = {"zip", "tar", "libarchive"}
_CACHES = {"simplecache", "filecache", "blockcache"}  # Another thread would read a half-downloaded file.


def protocols_of(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def layers_of(fs: Any) -> list[Any]:
    """Return a file system and those that it wraps, outermost first."""
    wrapped = getattr(fs, "fs", None)
    return [fs, *layers_of(wrapped)] if hasattr(wrapped, "storage_options") else [fs]


def has_connection(fs: Any) -> bool:
    """Return whether a file system logs in when it is made, and never again."""
    return not CONNECTED.isdisjoint(protocols_of(fs))


def session_of(fs: Any) -> Any:
    """Return the innermost layer of a file system whose calls may not overlap, or None if all may."""
    serial = CONNECTED | _ARCHIVES | _CACHES
    return next((layer for layer in reversed(layers_of(fs)) if protocols_of(layer) & serial), None)


@contextlib.contextmanager
def exclusive(fs: Any) -> Iterator[None]:
    """Hold a file system's lock. That is kept on it, since fsspec gives one instance to many stores."""
    attributes = object.__getattribute__(fs, "__dict__")  # fsspec's caches redirect `vars`.
    # One for each process, since a fork may happen while another thread holds it.
    lock = attributes.setdefault(f"_tfd_lock_{os.getpid()}", threading.RLock())
    while not lock.acquire(timeout=POLL_SECONDS):
        check_cancelled()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def standard_errors(session: Any = None) -> Iterator[None]:
    """Turn the refusals of SFTP and FTP servers into errors that are not retried."""
    try:
        yield
    except Exception as error:
        ftplib, paramiko = sys.modules.get("ftplib"), sys.modules.get("paramiko")
        if (ftplib and isinstance(error, ftplib.error_perm)) or (
            paramiko and isinstance(error, paramiko.AuthenticationException)
        ):
            raise PermissionError(str(error)) from None
        # paramiko raises the same bare OSError for a refusal as for a closed connection.
        is_bare = type(error) is OSError and error.errno is None
        if is_bare and session and "sftp" in protocols_of(session) and not session.ftp.get_channel().closed:
            raise ValueError(str(error)) from None
        raise
