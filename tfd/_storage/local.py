"""The store for the operating system's own files."""

from __future__ import annotations

import errno
import fnmatch
import os
import re
import stat
from collections.abc import Sequence

from tfd._storage.store import IO_EXECUTOR, WILDCARD, File, FileInfo, Listing, Location, Store, is_hidden
from tfd._util.fork import require_process
from tfd._util.machine import is_local_disk
from tfd._util.threads import Executor

_FEW_FILES = 64  # On a network mount, threads pay for more than this many.


class LocalFile(File):
    def __init__(self, path: str) -> None:
        self.path = path
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        status = os.fstat(self._file.fileno())
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self.version = status.st_mtime_ns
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


class LocalStore(Store):
    is_mounted = can_list = is_default = True
    exact_versions = False
    request_bytes = 64 << 10

    def __reduce__(self) -> str:
        return "LOCAL"

    def open(self, location: Location) -> File:
        return LocalFile(location.path)

    def read_ranges(self, location: Location, ranges: Sequence[tuple[int, int]]) -> Sequence[bytes]:
        descriptor = os.open(location.path, os.O_RDONLY)  # A LocalFile costs more than the reads do.
        try:
            return [os.pread(descriptor, size, offset) for offset, size in ranges]
        except OSError as error:
            raise OSError(error.errno, error.strerror, location.path) from None
        finally:
            os.close(descriptor)

    def stat(self, location: Location) -> FileInfo:
        status = os.stat(location.path)
        return FileInfo(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)

    def kind(self, location: Location) -> str | None:
        try:
            mode = os.stat(location.path).st_mode
        except (OSError, ValueError):
            return None
        return "file" if stat.S_ISREG(mode) else "directory" if stat.S_ISDIR(mode) else "other"

    def list(self, folder: Location, recursive: bool = False) -> Listing:
        return _list_folder(Listing(), folder.path, recursive)

    def glob(self, pattern: Location) -> Listing:
        """List what a glob matches. Unlike `glob.glob`, it reports the folders that it cannot read."""
        found, parts = Listing(), pattern.path.split("/")
        _match(found, "", [*parts, "*"] if parts[-1] == "**" else parts, ())
        return found

    def put(self, source: str, location: Location, replace: bool = True) -> None:
        """Rename `source`, which must be on the same file system."""
        if not replace:
            try:
                os.link(source, location.path)  # Of two processes, only one can make the link.
            except OSError:  # The name is taken, or the file system has no hard links, as exFAT has none.
                if os.path.exists(location.path):
                    raise OSError(errno.EEXIST, os.strerror(errno.EEXIST), location.path) from None
            else:
                return os.unlink(source)
        os.replace(source, location.path)

    def move(self, source: Location, target: Location) -> None:
        os.rename(source.path, target.path)

    def remove(self, location: Location) -> None:
        os.remove(location.path)

    def make_folder(self, location: Location) -> None:
        os.makedirs(location.path, exist_ok=True)

    def remove_folder(self, location: Location) -> None:
        os.rmdir(location.path)

    def executor_for(self, locations: Sequence[Location]) -> Executor | int:
        waits = len(locations) > _FEW_FILES and not is_local_disk(os.path.dirname(locations[0].path))
        return IO_EXECUTOR if waits else 0


LOCAL = LocalStore()


def local(path: str | os.PathLike[str]) -> Location:
    return Location(LOCAL, os.fspath(path))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()


def _add_file(found: Listing, entry: os.DirEntry[str]) -> None:
    found.has_links |= (is_link := entry.is_symlink())
    is_file = os.path.isfile(entry.path) if is_link else entry.is_file()
    (found.files if is_file else found.irregular).append(Location(LOCAL, entry.path))


def _list_folder(found: Listing, folder: str, recursive: bool) -> Listing:
    """Add the files of a folder. Links to folders are not followed."""
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not is_hidden(entry.name)]
    for entry in entries:
        if entry.is_file(follow_symlinks=False):
            found.files.append(Location(LOCAL, entry.path))
        elif not _is_folder(entry):
            if entry.is_symlink():
                _add_file(found, entry)
        elif recursive and not entry.is_symlink():
            _list_folder(found, entry.path, recursive)
        else:
            found.folders.append(local(entry.path))
    return found


def _match(found: Listing, folder: str, parts: Sequence[str], above: tuple[str, ...]) -> None:
    """Add what `parts` match in `folder`, which is empty or ends in a slash.

    `**` stands for any number of folders, and follows links but not loops.
    `above` holds the real paths of the folders that a `**` has passed through.
    """
    part, rest = parts[0], parts[1:]
    try:
        if WILDCARD.search(part):
            with os.scandir(folder or "./") as scan:
                entries = list(scan)
        elif rest:
            return _match(found, f"{folder}{part}/", rest, above)
        else:
            os.lstat(folder + part)
            (found.folders if os.path.isdir(folder + part) else found.files).append(local(folder + part))
            found.has_links = True  # It may be one.
            return None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        found.unreadable.append(f"{folder or './'} ({error.strerror})")
        return None
    if part == "**":
        if (real := os.path.realpath(folder)) in above:
            return None
        _match(found, folder, rest, above)
        rest, above = parts, (*above, real)
    matches = re.compile(fnmatch.translate(part)).match
    for entry in entries:
        # A pattern that starts as a hidden name does, such as `.*` or `_temp*`, asks for it.
        if not matches(entry.name) or (is_hidden(entry.name) and part[0] != entry.name[0]):
            continue
        if not _is_folder(entry):
            if not rest:
                _add_file(found, entry)
        elif rest:
            found.has_links |= entry.is_symlink()
            _match(found, f"{folder}{entry.name}/", rest, above)
        else:
            found.folders.append(local(folder + entry.name))
    return None
