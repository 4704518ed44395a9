"""The one way tfd publishes a file: write a temporary sibling, then rename it; or upload it whole."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from tfd._storage.local import local
from tfd._storage.store import Location, temp_name
from tfd._util.fork import reset_after_fork
from tfd._util.resources import Publishing

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d{1,9})")


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """Have a block's errors name `path`."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


class OwnedFile(io.FileIO):
    """An unbuffered output file that belongs to the process that opened it.

    A forked child finds it closed, so a buffer on top of it is never written twice. Errors name `path`,
    and the first failed write is kept in `failure`.
    """

    def __init__(self, descriptor: int, mode: str, path: str) -> None:
        super().__init__(descriptor, mode)
        self.path = path
        self.failure: OSError | None = None
        reset_after_fork(self, OwnedFile.close_quietly)

    def close_quietly(self) -> None:
        with contextlib.suppress(OSError):
            self.close()

    def write(self, data: ReadableBuffer, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = self.failure or OSError(*error.args)
            raise OSError(error.errno, error.strerror, self.path) from None


def _descriptor_of(path: str) -> int | None:
    """Return the open descriptor that a path such as /dev/stdout or /dev/fd/3 names, or None."""
    found = _DESCRIPTOR.fullmatch(path)
    return int(found[1]) if found else _STANDARD_STREAMS.get(path)


def is_stream(location: Location) -> bool:
    """Return whether this is a pipe, a device or an open descriptor, which must not be renamed over."""
    path = location.local_path
    return path is not None and (
        _descriptor_of(path) is not None or location.kind() in ("other", "directory")
    )


def open_in_place(path: str) -> BinaryIO:
    """Open `path` for writing. A descriptor is duplicated: reopening it would empty a file behind `>>`."""
    inherited = _descriptor_of(path)
    with _naming(path):
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        descriptor = os.open(path, flags, 0o666) if inherited is None else os.dup(inherited)
    return io.BufferedWriter(OwnedFile(descriptor, "wb", path))


def require_rename(location: Location) -> None:
    """Raise before the writing if `location` is on a mount that cannot rename, such as Mountpoint for S3."""
    if not location.store.is_mounted or is_stream(location):
        return
    folder = os.path.dirname(location.resolved().path)
    before, after = (os.path.join(folder, temp_name("probe")) for _ in range(2))
    try:
        open(before, "xb").close()
    except OSError:
        return  # Creating the output gives the better error.
    try:
        os.replace(before, after)
    except OSError as error:
        problem = f"This file system cannot rename files ({error.strerror}), which tfd needs to publish one"
        advice = "Write to another folder or, for a mounted bucket, to its URL"
        raise OSError(error.errno, f"{problem}. {advice}", location.text) from None
    finally:
        for path in before, after:
            with contextlib.suppress(OSError):
                os.unlink(path)


class AtomicFile(Publishing):
    """A file that appears under `path` only when it is committed.

    Write to `file`, then call `commit()` or `discard()`. A `with` block commits, unless it ends in an
    exception. If `path` is a symbolic link, the file it points to is replaced. A replaced file passes on
    its permissions; a new one gets them from the umask. With `sync`, a commit survives a power cut.

    Unless `replace` is true at the commit, that raises `FileExistsError` if `path` is taken by then.

    For a remote `path`, the file waits in the system's temporary folder, and `commit()` uploads it.

    In a forked child `file` is closed, and `commit()` and `discard()` do nothing.
    """

    _pending = False

    def __init__(
        self, path: Location | str | os.PathLike[str], *, sync: bool = False, replace: bool = True
    ) -> None:
        location = path if isinstance(path, Location) else local(path)
        remote = location.local_path is None
        self.path, self.replace = location.text, replace
        self._sync = sync and not remote
        self._pid = os.getpid()
        self.target = location.resolved()
        if remote and not location.name:
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), self.path)
        location.store.connect()  # A missing package is better found before all the writing.
        folder = tempfile.gettempdir() if remote else os.path.dirname(self.target.path)
        self.temp_path = os.path.join(folder, temp_name(self.target.name))
        on_disk = self.temp_path if remote else self.path  # What a full disk's error should name.
        with _naming(on_disk):
            permissions = None if remote else _permissions_to_keep(self.path)
            mode = 0o600 if remote else 0o666
            descriptor = os.open(self.temp_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        self._raw = OwnedFile(descriptor, "r+b", on_disk)
        self.file: BinaryIO = io.BufferedRandom(self._raw)
        self._pending = True
        if permissions is not None:
            with contextlib.suppress(OSError):  # Some mounts have no permissions to set.
                os.fchmod(descriptor, permissions)

    def commit(self) -> None:
        """Publish the file. If that fails, or a write has failed, discard it and raise."""
        if not self._is_ours():
            return
        try:
            self.finish()
            self.publish()
        finally:
            self.discard()

    def finish(self) -> Location:
        """Complete the temporary file, and return it. Then `publish` or `keep` it, and at last `discard`."""
        with _naming(self.path):
            if self._raw.failure is not None:
                raise self._raw.failure
            if not self.file.closed:
                self.file.flush()
            if self._sync:
                sync_path(self.temp_path)
            self.file.close()
        return local(self.temp_path)

    def publish(self) -> None:
        with _naming(self.path):
            self.target.store.put(self.temp_path, self.target, self.replace)
            if self._sync:
                sync_path(os.path.dirname(self.target.path))

    def keep(self) -> str:
        """Leave the temporary file for the user, and return a sentence that says where it is."""
        self._pending = False
        return f"What was written is kept in {self.temp_path}."

    def discard(self) -> None:
        """Remove the temporary file and leave `path` as it was. Does nothing after a commit."""
        if not self._is_ours():
            return
        self._pending = False
        self._raw.close_quietly()  # Closing below the buffer drops what the buffer holds.
        with contextlib.suppress(OSError):
            os.unlink(self.temp_path)

    def _is_ours(self) -> bool:
        return self._pending and self._pid == os.getpid()

    close, abort = commit, discard

    def __del__(self) -> None:
        self.discard()


def _permissions_to_keep(path: str) -> int | None:
    """Return the permissions of the file at `path`, or None if there is none. Refuse all but files."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        if not os.path.basename(path):
            raise
        return None
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode) or _descriptor_of(path) is not None:
        raise OSError(errno.EINVAL, "Only a regular file can be replaced")
    return mode & 0o777


def sync_path(path: str) -> None:
    """Force a file or folder to the disk, where the file system can."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # A folder may be writable without being readable.
        return
    try:
        sync_descriptor(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def sync_and_evict(path: str) -> None:
    """Force a file and the folders above it to the disk, and have the next read come from there."""
    sync_path(path := os.path.realpath(path))
    sync_path(folder := os.path.dirname(path))
    while folder != (folder := os.path.dirname(folder)):  # They too may be new.
        with contextlib.suppress(OSError):
            sync_path(folder)
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file, contextlib.suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync_descriptor(descriptor: int) -> None:
    """Force an open file to the disk. On macOS, `fsync` only reaches the drive's cache."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):  # As on network mounts.
                raise
    os.fsync(descriptor)
