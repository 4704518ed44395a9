"""A folder of downloaded shards, which many processes may share."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tfd._formats.sniff import window_over
from tfd._formats.tar.walk import list_archive
from tfd._storage.atomic import AtomicFile
from tfd._storage.local import LocalFile
from tfd._storage.store import TEMP_SUFFIX, Location
from tfd._storage.urls import masked
from tfd._storage.window import CHUNK_BYTES, FileStream
from tfd._util.cancel import POLL_SECONDS, check_cancelled, sleep
from tfd.errors import CorruptDataError, InputError
from tfd.wds._opening import Shard, is_local, open_shard

# Has a note for each shard: its name, a NUL, and the identity of the file that was downloaded. Only that very
# file may be removed. The note is also the lock for the download, and its mtime is the time of the last use.
_NOTES = ".tfd-shards-v1"

_log = logging.getLogger("tfd")


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def _default_name(url: str) -> str:
    last = re.sub(r"[^A-Za-z0-9_.-]+", "_", masked(str(url)).rpartition("/")[2])
    return f"{_digest(url)}-{last[-80:]}"


def _is_inside(name: str) -> bool:
    return bool(name) and not os.path.isabs(name) and ".." not in name.split("/")


def _note_for(name: str, status: os.stat_result) -> bytes:
    return b"%b\0%d %d %d" % (os.fsencode(name), status.st_ino, status.st_size, status.st_mtime_ns)


@contextlib.contextmanager
def _locked(path: Path, url: str | Location) -> Iterator[bool]:
    """Gives false where the file system has no locks. That costs only a repeated download."""
    with open(path, "ab") as file:
        held = announced = False
        while not held:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = True
            except BlockingIOError:
                if not announced:
                    _log.info(
                        "waiting for another reader to download %s; it holds %s", masked(str(url)), path
                    )
                    announced = True
                sleep(POLL_SECONDS)
            except OSError:
                break
        try:
            yield held
        finally:
            if held:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if a forked child shares it.


def _is_whole_archive(path: str, url: str | Location) -> bool:
    file = LocalFile(path)
    file.path = masked(str(url))
    try:
        with window_over(file, "tar") as window:
            return not list_archive(window).unterminated and window.offset > 0
    except CorruptDataError:
        return False


class ShardCache:
    """Keeps at most `size` bytes, if that is positive, by removing the shards used longest ago."""

    def __init__(
        self, folder: str | os.PathLike[str], size: int, url_to_name: Callable[[str], str] | None
    ) -> None:
        self._folder = Path(folder).expanduser()
        self._size = size
        self._name = url_to_name or _default_name

    def open(self, url: str | Location, storage_options: dict[str, Any] | None) -> Shard:
        if url == "-" or is_local(url):
            return open_shard(url, storage_options)
        name = self._name(url.path if isinstance(url, Location) else url)
        if not _is_inside(name):
            raise InputError(
                f"url_to_name gave {name!r} for {masked(str(url))}. Give a name inside cache_dir."
            )
        path, note = self._folder / name, self._folder / _NOTES / _digest(name)
        if path.exists() and not path.is_file():
            raise InputError(
                f"{path} is not a regular file, so {masked(str(url))} cannot be cached. Move it away."
            )
        if (file := self._use(path, note)) is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            note.parent.mkdir(exist_ok=True)
            with _locked(note, url) as alone:
                if (file := self._use(path, note)) is None:
                    if alone:
                        self._remove_leftovers(path)
                    file = self._download(url, storage_options, name, note)
            self._trim(keep=path)
        local_path = file.path if file.path == str(path) else None
        return Shard(file, local_path, lambda: self.open(url, storage_options).file)

    @staticmethod
    def _use(path: Path, note: Path) -> LocalFile | None:
        try:
            file = LocalFile(str(path))
        except FileNotFoundError:
            return None
        with contextlib.suppress(OSError):  # A full cache may be read-only.
            os.utime(note)
        return file

    @staticmethod
    def _remove_leftovers(path: Path) -> None:
        """Remove the partial downloads of processes that were killed."""
        for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 12}{TEMP_SUFFIX}"):
            leftover.unlink(missing_ok=True)

    def _download(
        self, url: str | Location, storage_options: dict[str, Any] | None, name: str, note: Path
    ) -> LocalFile:
        """Download a shard, and keep it unless it is damaged, too large, or its name is now taken."""
        path = self._folder / name
        with AtomicFile(path) as download, FileStream(open_shard(url, storage_options).file) as stream:
            buffer = memoryview(bytearray(CHUNK_BYTES))
            while got := stream.read_into(buffer):
                check_cancelled()
                download.file.write(buffer[:got])
            if stream.failure is not None:
                raise OSError(f"{stream.path}: {stream.failure.what}")
            download.file.close()  # A network file system may set the mtime only now.
            keep = not 0 < self._size < stream.consumed and _is_whole_archive(download.temp_path, url)
            file = LocalFile(download.temp_path)  # Once open, it is safe from other processes' trimming.
            if keep and not os.path.lexists(path):
                note.write_bytes(_note_for(name, os.stat(download.temp_path)))
                file.path = str(path)
            else:
                download.discard()
                file.path = masked(str(url))
        return file

    def _downloaded(self, note: Path) -> tuple[Path, int] | None:
        """The path and size of a note's shard, if the file there is still the one that was downloaded."""
        with contextlib.suppress(OSError):
            content = note.read_bytes()
            if _is_inside(name := os.fsdecode(content.partition(b"\0")[0])):
                path = self._folder / name
                if content == _note_for(name, status := path.lstat()):
                    return path, status.st_size
        return None

    def _trim(self, keep: Path) -> None:
        if self._size <= 0:
            return
        notes = (self._folder / _NOTES).iterdir()
        shards = [
            (note.stat().st_mtime_ns, *shard, note) for note in notes if (shard := self._downloaded(note))
        ]
        excess = sum(size for _, _, size, _ in shards) - self._size
        for _, path, size, note in sorted(shards):
            if excess > 0 and path != keep:
                excess -= size
                if self._downloaded(note):  # Listing a large cache takes time, so check again.
                    with contextlib.suppress(PermissionError):  # The note may be another user's.
                        note.write_bytes(b"")
                    path.unlink(missing_ok=True)
