"""The one way tfd publishes a file: write a temporary sibling, then rename it; or upload it whole."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import stat
import tempfile
import weakref
from typing import TYPE_CHECKING, BinaryIO

from tfd._storage.files import size_and_stamp
from tfd._storage.remote import Url, changes

if TYPE_CHECKING:
    from types import TracebackType

    from _typeshed import ReadableBuffer

TEMP_SUFFIX = ".tfd-tmp"

# File systems allow 255 bytes in a name. The rest is for the dots, the random part and the suffix.
_NAME_BYTES = 200
_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d{1,9})")


def _naming(path: str, error: OSError) -> OSError:
    """Return the same failure, told about `path`."""
    return OSError(error.errno, error.strerror, str(path))


class OwnedFile(io.FileIO):
    """An unbuffered output file that belongs to the process that opened it.

    A forked child finds it closed, so a buffer on top of it is never written twice. Errors name `path`,
    and the first failed write is kept in `failure`.
    """

    def __init__(self, descriptor: int, mode: str, path: str) -> None:
        super().__init__(descriptor, mode)
        self.path = path
        self.failure: OSError | None = None
        _owned_files.add(self)

    def write(self, data: ReadableBuffer, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = self.failure or _naming(self.path, error)
            raise _naming(self.path, error) from None


_owned_files: weakref.WeakSet[OwnedFile] = weakref.WeakSet()


def _close_inherited_files() -> None:
    for file in list(_owned_files):
        with contextlib.suppress(OSError):
            file.close()


os.register_at_fork(after_in_child=_close_inherited_files)


def _descriptor_of(path: str) -> int | None:
    """Return the open descriptor that a path such as /dev/stdout or /dev/fd/3 names, or None."""
    found = _DESCRIPTOR.fullmatch(path)
    return int(found[1]) if found else _STANDARD_STREAMS.get(path)


def is_stream(path: str) -> bool:
    """Return whether `path` is a pipe, a device or an open descriptor, which must not be renamed over."""
    return _descriptor_of(path) is not None or (os.path.exists(path) and not os.path.isfile(path))


def open_in_place(path: str) -> BinaryIO:
    """Open `path` for writing. A descriptor is duplicated: reopening it would empty a file behind `>>`."""
    inherited = _descriptor_of(path)
    try:
        if inherited is None:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        else:
            descriptor = os.dup(inherited)
    except OSError as error:
        raise _naming(path, error) from None
    return io.BufferedWriter(OwnedFile(descriptor, "wb", path))


class AtomicFile:
    """A file that appears under `path` only when it is committed.

    Write to `file`, then call `commit()` or `discard()`. A `with` block commits, unless it ends in an
    exception. If `path` is a symbolic link, the file it points to is replaced. A replaced file passes on
    its permissions; a new one gets them from the umask. With `sync`, a commit survives a power cut.

    Unless `replace` is true at the commit, that raises `FileExistsError` if `path` is taken by then.

    For a `Url`, the file waits in the system's temporary folder, and `commit()` uploads it.

    In a forked child `file` is closed, and `commit()` and `discard()` do nothing.
    """

    _pending = False

    def __init__(self, path: str | os.PathLike[str], *, sync: bool = False, replace: bool = True) -> None:
        self.replace = replace
        self.path = os.fsdecode(path)
        remote = isinstance(self.path, Url)
        self._sync = sync and not remote
        self._pid = os.getpid()
        self._target = self.path if remote else os.path.realpath(self.path)
        folder, name = os.path.split(self._target)
        if isinstance(self.path, Url):
            if not name:
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(self.path))
            self.path.store.fs  # noqa: B018 (a missing package is better found before all the writing)
            folder = tempfile.gettempdir()
        stem = os.fsencode(name)[:_NAME_BYTES].decode(errors="ignore")
        self.temp_path = os.path.join(folder, f".{stem}.{os.urandom(6).hex()}{TEMP_SUFFIX}")
        on_disk = self.temp_path if remote else self.path  # What a full disk's error should name.
        try:
            permissions = None if remote else _permissions_to_keep(self.path)
            descriptor = os.open(
                self.temp_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600 if remote else 0o666
            )
        except OSError as error:
            raise _naming(on_disk, error) from None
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
            if self._raw.failure is not None:
                raise self._raw.failure
            if not self.file.closed:
                self.file.flush()
            if self._sync:
                sync_path(self.temp_path)
            self.file.close()
            if isinstance(self._target, Url):
                if not self.replace:
                    _require_absent(self._target)
                changes.publish(self.temp_path, self._target, os.path.basename(self.temp_path))
                return
            (os.replace if self.replace else _rename_new)(self.temp_path, self._target)
            self._pending = False
            if self._sync:
                sync_path(os.path.dirname(self._target))
        except OSError as error:
            raise _naming(self.path, error) from None
        finally:
            self.discard()

    def discard(self) -> None:
        """Remove the temporary file and leave `path` as it was. Does nothing after a commit."""
        if not self._is_ours():
            return
        self._pending = False
        with contextlib.suppress(OSError):
            self._raw.close()  # Closing below the buffer drops what the buffer holds.
        with contextlib.suppress(OSError):
            os.unlink(self.temp_path)

    def _is_ours(self) -> bool:
        return self._pending and self._pid == os.getpid()

    def __enter__(self) -> AtomicFile:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.commit()
        else:
            self.discard()

    def __del__(self) -> None:
        self.discard()


def _require_absent(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        size_and_stamp(path)
        raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))


def _rename_new(source: str, target: str) -> None:
    """Rename a file, or raise `FileExistsError`. Of two processes, only one can make a hard link."""
    try:
        os.link(source, target)
    except OSError:  # The name is taken, or the file system has no hard links, as exFAT has none.
        _require_absent(target)
        os.replace(source, target)
    else:
        os.unlink(source)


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
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
