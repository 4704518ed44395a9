"""The cache behind `cache_dir=`: local copies of remote shards, in a folder that many processes may share."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfd._storage.atomic import AtomicFile
from tfd._storage.local import LocalFile, local
from tfd._storage.outputs import download, locked, read_note, remove_leftovers, temp_files
from tfd._storage.store import File, Location
from tfd._storage.urls import server_of
from tfd._util.messages import warn
from tfd.errors import InputError

# The folder of a DownloadCache's notes. Each holds a name, a NUL, and the identity of the downloaded file.
# Only that very file may be evicted. Another NUL and the source's version may follow.
# The note is also the download's lock, and its mtime is the last use.
_NOTES = ".tfd-shards-v1"

_log = logging.getLogger("tfd")
_compared: set[tuple[str, bytes]] = set()  # The sources and copies that this process need not compare again.
_unreachable: set[str] = set()  # Servers that are not waited for again.


def name_digest(text: str) -> str:
    """Hash a name or URL, for use in a file name."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def is_inside(name: str) -> bool:
    """Return whether a path stays within the folder that it is relative to."""
    return bool(name) and not os.path.isabs(name) and ".." not in name.split("/")


def _identity(name: str, status: os.stat_result) -> bytes:
    return b"%b\0%d %d %d" % (os.fsencode(name), status.st_ino, status.st_size, status.st_mtime_ns)


def _size_and_version(source: Location) -> tuple[int, int]:
    """Ask the source. What it cannot tell, as a `pipe:` command cannot, is 0."""
    try:
        return source.stat()[:2]
    except OSError as error:
        if error.errno != errno.ESPIPE:
            raise
    return 0, 0


def _is_current(name: str, copy: LocalFile, note: Path, source: Location) -> bool:
    """Compare a copy with its source, once in a process. If the source cannot be asked, the copy is used."""
    identity, server = _identity(name, os.fstat(copy.fileno())), server_of(source.text)
    if (source.text, identity) in _compared or server in _unreachable:
        return True
    try:
        size, version = _size_and_version(source)
    except OSError as error:
        if isinstance(error, ConnectionError):
            _unreachable.add(server)
        warn(f"Using the cached copy of {source}, which may be out of date: {error}")
        size = version = 0
    noted = read_note(note)
    old_version = b"".join(noted.split(b"\0")[2:])
    if size not in (0, copy.size) or (version and old_version not in (b"", b"%d" % version)):
        return False
    if version and noted == identity:
        with contextlib.suppress(OSError):  # A full cache may be read-only.
            note.write_bytes(b"%b\0%d" % (identity, version))
    _compared.add((source.text, identity))
    return True


class DownloadCache:
    """Keeps at most `limit` bytes, if that is positive, by evicting the least recently used files."""

    def __init__(self, folder: str | os.PathLike[str], limit: int) -> None:
        self.folder = Path(folder).expanduser()
        self._limit = limit if limit > 0 else math.inf

    def open(self, name: str, source: Location, is_valid: Callable[[File], bool]) -> LocalFile:
        """Open the file `name`, downloading it first if it is missing or its source has changed.

        A download is not kept if it is above the limit, fails `is_valid`, or finds its name taken.
        """
        copy, note = self.folder / name, self.folder / _NOTES / name_digest(name)

        def open_current() -> LocalFile | None:
            try:
                file = LocalFile(str(copy))
            except FileNotFoundError:
                return None
            with contextlib.suppress(OSError):  # A full cache may be read-only.
                os.utime(note)
            if _is_current(name, file, note, source):
                return file
            file.close()
            return None

        def fetch(version: int) -> LocalFile:
            with AtomicFile(copy) as out:
                download(source, out.file)
                status = os.stat(out.finish().path)  # A network file system may set the mtime only now.
                with LocalFile(out.temp_path) as file:
                    file.path = source.text  # For errors.
                    keep = status.st_size <= self._limit and is_valid(file) and not os.path.lexists(copy)
                file = LocalFile(out.temp_path)  # Once it is open, eviction cannot take it from the caller.
                file.path = str(copy) if keep else source.text
                if not keep:
                    out.discard()
            if keep:
                _compared.add((source.text, identity := _identity(name, status)))
                note.write_bytes(b"%b\0%d" % (identity, version) if version else identity)
            return file

        def on_wait() -> None:
            _log.info("waiting for another reader to download %s; it holds %s", source, note)

        if (file := open_current()) is None:
            copy.parent.mkdir(parents=True, exist_ok=True)
            note.parent.mkdir(exist_ok=True)
            note.touch()
            with locked(local(note), math.inf, on_wait) as held:
                if (file := open_current()) is None:
                    if held:
                        remove_leftovers(temp_files(str(copy)))
                    version = _size_and_version(source)[1]  # First, so that a later change is noticed.
                    if self._owned(note):
                        note.write_bytes(b"")
                        copy.unlink(missing_ok=True)
                    elif copy.exists():
                        raise InputError(
                            f"{copy} differs from {source}, and tfd did not download it. Move it away."
                        )
                    file = fetch(version)
            if self._limit < math.inf:
                self.evict(self._limit, keep=copy)
        return file

    def _owned(self, note: Path) -> tuple[Path, int] | None:
        """Return the path and size of a note's file, if that is still the one that was downloaded."""
        content = read_note(note)
        with contextlib.suppress(OSError):
            if is_inside(name := os.fsdecode(content.partition(b"\0")[0])):
                path = self.folder / name
                if content.split(b"\0")[:2] == _identity(name, status := path.lstat()).split(b"\0"):
                    return path, status.st_size
        return None

    def evict(self, limit: float, keep: Path | None = None, age: Callable[[str], Any] | None = None) -> None:
        """Delete downloads, least `age(path)` or least recently used first, until `limit` bytes are left."""
        files = []
        for note in (self.folder / _NOTES).glob("*"):
            with contextlib.suppress(FileNotFoundError):  # Another process may be evicting too.
                if file := self._owned(note):
                    files.append((age(str(file[0])) if age else note.stat().st_mtime_ns, *file, note))
        excess = sum(size for _, _, size, _ in files) - limit
        for _, path, size, note in sorted(files):
            if excess > 0 and path != keep:
                excess -= size
                if self._owned(note):  # Listing a large cache takes time, so check again.
                    with contextlib.suppress(PermissionError):  # The note may be another user's.
                        note.write_bytes(b"")
                    path.unlink(missing_ok=True)
