"""The lock that lets one of many processes build an index.

It only saves work: an index is published by a rename, so two builders cannot harm each other.
Network file systems cannot be trusted on flock, mtime or O_EXCL, so the heartbeat is in the lock's content,
and the content is read back after writing.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import stat
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from tfd._storage.outputs import remove_leftovers, temp_files
from tfd._util.cancel import check_cancelled
from tfd._util.machine import is_local_disk

HEARTBEAT_SECONDS = 30.0
STALE_SECONDS = 300.0
QUIET_SECONDS = 10.0  # A wait for a running process of this machine is announced only after this long.

_UNREADABLE_SECONDS = 2.0  # An owner writes its lock at once; one that stays unreadable has no owner.
_SETTLE_SECONDS = 0.5  # For another process's write to show on a network file system.

_log = logging.getLogger("tfd")


def _pid_space() -> str:
    """Identify the PID namespace: containers can share a host name without sharing PIDs."""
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
    """Read a lock. Returns None if there is none, or if the name is not a regular file's."""
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return None
        with open(path, "rb") as file:
            return file.read(4096)
    except FileNotFoundError:
        return None
    except PermissionError:
        return b""


class _Owner(NamedTuple):
    host: str
    pid: int
    age: float  # Of its last heartbeat.
    local: bool  # Whether `pid` is in this PID namespace.


def _owner(content: bytes) -> _Owner | None:
    try:
        fields, space = json.loads(content), _pid_space()
        local = fields["host"] == os.uname().nodename and fields.get("pid_space", space) == space
        return _Owner(fields["host"], int(fields["pid"]), time.time() - fields["heartbeat"], local)
    except (ValueError, KeyError, TypeError, OverflowError):
        return None


def _is_abandoned(owner: _Owner | None, unchanged_for: float) -> bool:
    if owner is None:
        return unchanged_for > _UNREADABLE_SECONDS
    return (owner.local and not _is_running(owner.pid)) or max(owner.age, unchanged_for) > STALE_SECONDS


def _wait_for_release(path: str, index_path: str) -> None:
    """Wait until there is no lock. An abandoned one is removed, with its owner's temporary files."""
    began = since = time.monotonic()
    seen, pause, announced = None, 0.002, False
    while (content := _read(path)) is not None:
        if content != seen:
            seen, since = content, time.monotonic()
        owner = _owner(content)
        if _is_abandoned(owner, time.monotonic() - since):
            # List first: if the lock is still the same afterwards, none of these files is the next builder's.
            leftovers = temp_files(index_path)
            if _read(path) != content:
                continue
            _log.info("replacing the abandoned lock %s", path)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            remove_leftovers(leftovers)
            return
        if owner and not announced and (not owner.local or time.monotonic() - began > QUIET_SECONDS):
            announced = True
            _log.warning(
                "Waiting for process %d on host %r, which is building this index. If that process is gone, "
                "delete %s; tfd does so itself after %.0f s without a heartbeat.",
                *(owner.pid, owner.host, path, STALE_SECONDS),
            )
        check_cancelled()
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)


class _Claim:
    """A lock file made by this process. Raises FileExistsError if there is one already."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._token = os.urandom(8).hex()
        self._local = is_local_disk(os.path.dirname(path))
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._keep_beating, name="tfd-lock", daemon=True)
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def confirm(self) -> bool:
        try:
            self._beat()
        except OSError as error:
            os.unlink(self._path)
            raise OSError(error.errno, error.strerror, self._path) from None
        self._heartbeat.start()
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
        if self._heartbeat.is_alive():
            self._heartbeat.join()
        with contextlib.suppress(OSError):
            os.close(self._fd)
        if self._is_mine():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)


@contextlib.contextmanager
def try_lock(index_path: str) -> Iterator[bool]:
    """Yield True while holding the lock, or False after waiting for another holder to release it."""
    path = index_path + ".lock"
    try:
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):  # It leads to the lock of another folder's index.
            os.unlink(path)
    except FileNotFoundError:
        mode = stat.S_IFREG
    if not stat.S_ISREG(mode) and not stat.S_ISLNK(mode):
        yield True  # Something that tfd did not make has the name, so build without a lock.
        return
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
    _wait_for_release(path, index_path)
    yield False
