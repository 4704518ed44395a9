"""The lock that lets one of many processes build an index.

It only saves work: an index is published by a rename, so two builders cannot harm each other.
Network file systems cannot be trusted on mtime or O_EXCL, so the heartbeat is in the lock's content,
and the content is read back after writing.
"""

from __future__ import annotations

import contextlib
import glob
import json
import logging
import os
import threading
import time
from collections.abc import Iterator

from tfd.storage.atomic import TEMP_SUFFIX
from tfd.storage.mounts import is_local_disk

HEARTBEAT_SECONDS = 30.0
STALE_SECONDS = 300.0

_UNREADABLE_SECONDS = 2.0  # An owner writes its lock at once; one that stays unreadable has no owner.
_SETTLE_SECONDS = 0.5  # For a rival's write to show on a network file system.

_log = logging.getLogger("tfd")


def _pid_space() -> str:
    """Containers can share a host name without sharing process numbers."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        pass
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
        return not status.read().rpartition(b") ")[2].startswith(b"Z")
    return True


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read(4096)
    except FileNotFoundError:
        return b"" if os.path.islink(path) else None
    except PermissionError:
        return b""


def _is_abandoned(content: bytes, unchanged_for: float) -> bool:
    try:
        owner = json.loads(content)
        host, pid, age = owner["host"], int(owner["pid"]), time.time() - owner["heartbeat"]
    except (ValueError, KeyError, TypeError):
        return unchanged_for > _UNREADABLE_SECONDS
    space = _pid_space()
    if host == os.uname().nodename and owner.get("pid_space", space) == space and not _is_running(pid):
        return True
    return bool(max(age, unchanged_for) > STALE_SECONDS)


def _wait_for_release(path: str) -> bool:
    """Wait until there is no lock. True if it was abandoned, and so was removed here."""
    seen, since, pause = None, time.monotonic(), 0.002
    while (content := _read(path)) is not None:
        if content != seen:
            seen, since = content, time.monotonic()
        if _is_abandoned(content, time.monotonic() - since) and _read(path) == content:
            _log.info("replacing the abandoned lock %s", path)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            return True
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)
    return False


class _Claim:
    """A lock file made by this process. Raises FileExistsError if there is one already."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._token = os.urandom(8).hex()
        self._local = is_local_disk(os.path.dirname(path))
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, name="tfd-lock", daemon=True)
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def confirm(self) -> bool:
        try:
            self._beat()
        except OSError as error:
            os.unlink(self._path)
            raise OSError(error.errno, error.strerror, self._path) from None
        self._heart.start()
        if not self._local:
            time.sleep(_SETTLE_SECONDS)
        return self._is_mine()

    def _beat(self) -> None:
        owner = {"host": os.uname().nodename, "pid": os.getpid(), "pid_space": _pid_space()}
        text = json.dumps({**owner, "token": self._token, "heartbeat": time.time()})
        os.pwrite(self._fd, text.encode().ljust(512), 0)
        if not self._local:
            os.fsync(self._fd)

    def _keep_beating(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                if self._is_mine():
                    self._beat()

    def _is_mine(self) -> bool:
        return self._token.encode() in (_read(self._path) or b"")

    def release(self) -> None:
        self._released.set()
        if self._heart.is_alive():
            self._heart.join()
        with contextlib.suppress(OSError):
            os.close(self._fd)
        if self._is_mine():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)


def _remove_leftovers(path: str) -> None:
    """Remove the unfinished file of a builder that died."""
    folder, name = os.path.split(path)
    pattern = glob.escape(os.path.join(folder, f".{name}.")) + "[0-9a-f]" * 12 + TEMP_SUFFIX
    for leftover in glob.glob(pattern):
        with contextlib.suppress(OSError):
            os.unlink(leftover)


@contextlib.contextmanager
def try_lock(index_path: str) -> Iterator[bool]:
    """Gives True while holding the lock, or False after waiting for another holder to let go."""
    path = index_path + ".lock"
    try:
        claim = _Claim(path)
    except FileExistsError:
        pass
    else:
        try:
            if claim.confirm():
                yield True
                return
        finally:
            claim.release()
    _log.info("waiting for %s", path)
    if _wait_for_release(path):
        _remove_leftovers(index_path)
    yield False
