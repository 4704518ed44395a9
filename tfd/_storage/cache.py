"""The one download cache: local copies of remote files, in a folder that many processes may share."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfd._storage.atomic import AtomicFile
from tfd._storage.local import LocalFile, local
from tfd._storage.outputs import download, locked, remove_leftovers, temp_files
from tfd._storage.store import File, Location

# The folder of a DownloadCache's notes. Each holds a name, a NUL, and the identity of the downloaded file.
# Only that very file may be evicted. The note is also the download's lock, and its mtime is the last use.
_NOTES = ".tfd-shards-v1"

_log = logging.getLogger("tfd")


def name_digest(text: str) -> str:
    """Hash a name or URL, for use in a file name."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def is_inside(name: str) -> bool:
    """Return whether a path stays within the folder that it is relative to."""
    return bool(name) and not os.path.isabs(name) and ".." not in name.split("/")


def read_note(note: Path) -> bytes:
    """Return what `fill` recorded about a copy, or nothing."""
    with contextlib.suppress(OSError):
        if note.is_file():
            return note.read_bytes()
    return b""


def fill(
    copy: Path,
    note: Path,
    source: Location,
    describe: Callable[[str], bytes | None],
    on_progress: Callable[[int], None] | None = None,
) -> LocalFile:
    """Download `source` to `copy`, and return it open, so that eviction cannot take it from the caller.

    `describe(path)` is given the finished download. It returns the content of `note`, or None to leave the
    cache as it was; the file returned is then a temporary one, named as `source`.
    """
    with AtomicFile(copy) as out:
        download(source, out.file, on_progress)
        out.file.close()  # A network file system may set the mtime only now.
        description = describe(out.temp_path)
        file = LocalFile(out.temp_path)
        if description is None:
            out.discard()
            file.path = source.text
        else:
            out.commit()
            note.write_bytes(description)
            file.path = str(copy)
    return file


def _identity(name: str, status: os.stat_result) -> bytes:
    return b"%b\0%d %d %d" % (os.fsencode(name), status.st_ino, status.st_size, status.st_mtime_ns)


class DownloadCache:
    """Keeps at most `limit` bytes, if that is positive, by evicting the least recently used files."""

    def __init__(self, folder: str | os.PathLike[str], limit: int) -> None:
        self.folder = Path(folder).expanduser()
        self._limit = limit if limit > 0 else math.inf

    def open(self, name: str, source: Location, is_valid: Callable[[File], bool]) -> LocalFile:
        """Open the file `name`, downloading it first if it is missing.

        A download is not kept if it is above the limit, fails `is_valid`, or finds its name taken.
        """
        copy, note = self.folder / name, self.folder / _NOTES / name_digest(name)

        def describe(path: str) -> bytes | None:
            status = os.stat(path)
            with LocalFile(path) as file:
                file.path = source.text  # For errors.
                keep = status.st_size <= self._limit and is_valid(file) and not os.path.lexists(copy)
            return _identity(name, status) if keep else None

        def on_wait() -> None:
            _log.info("waiting for another reader to download %s; it holds %s", source, note)

        if (file := _open_copy(copy, note)) is None:
            copy.parent.mkdir(parents=True, exist_ok=True)
            note.parent.mkdir(exist_ok=True)
            note.touch()
            with locked(local(note), math.inf, on_wait) as held:
                if (file := _open_copy(copy, note)) is None:
                    if held:
                        remove_leftovers(temp_files(str(copy)))
                    file = fill(copy, note, source, describe)
            if self._limit < math.inf:
                self.evict(self._limit, keep=copy)
        return file

    def _owned(self, note: Path) -> tuple[Path, int] | None:
        """Return the path and size of a note's file, if that is still the one that was downloaded."""
        content = read_note(note)
        with contextlib.suppress(OSError):
            if is_inside(name := os.fsdecode(content.partition(b"\0")[0])):
                path = self.folder / name
                if content == _identity(name, status := path.lstat()):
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


def _open_copy(copy: Path, note: Path) -> LocalFile | None:
    try:
        file = LocalFile(str(copy))
    except FileNotFoundError:
        return None
    with contextlib.suppress(OSError):  # A full cache may be read-only.
        os.utime(note)
    return file
