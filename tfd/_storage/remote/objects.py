"""A file on any fsspec file system."""

from __future__ import annotations

import errno
import functools
import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tfd._storage.remote.retry import changed, retrying, status_of
from tfd._storage.store import File, FileInfo, Location
from tfd._util.lazy import cached_property
from tfd.errors import InputError

if TYPE_CHECKING:
    from tfd._storage.remote.stores import FsspecStore

_BLOCK_BYTES = 16 << 20  # Large, since each block takes a second request, for the version.
_SMALLEST_PIECE = 64 << 10

# What the file systems call a version, best first. On GCS the etag also changes with the metadata.
_VERSIONS = (
    "generation",
    "ETag",
    "etag",
    "blob_id",
    "xet_hash",
    "md5Hash",
    "LastModified",
    "last_modified",
    "mtime",
    "modify",
    "created",
)


def version_of(version: object) -> int:
    """Hash an ETag or the like to a number, which is 0 only for None."""
    if version is None:
        return 0
    return int.from_bytes(hashlib.blake2b(str(version).encode(), digest_size=7).digest(), "big") | 1


def quoted(etag: str | None) -> str | None:
    """Spell an ETag one way. A server may quote it in its responses, and not in its listings."""
    return etag and '"{}"'.format(etag.removeprefix("W/").strip('"'))


def info_of(info: Mapping[str, Any]) -> FileInfo:
    """Convert fsspec's `info`, or an entry of its listings."""
    name = next((name for name in _VERSIONS if info.get(name)), "")
    version = quoted(str(info[name])) if name.lower() == "etag" else info.get(name)
    return FileInfo(int(info["size"] or 0), version_of(version))


class ObjectFile(File):
    """A file that fsspec reads. Opening makes no request, and `read_range` one."""

    def __init__(self, store: FsspecStore, location: Location) -> None:
        self.path, self._store, self._location = location.text, store, location

    def _stat_once(self) -> FileInfo:
        entry = self._store.attempt(self._location, functools.partial(self._store.describe, self._location))
        if entry["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "Is a folder", self.path)
        if entry["size"] is None:
            raise InputError(f"The server of {self.path} does not give its size. Download the file.")
        return self._store.file_info(entry)

    def _stat(self) -> FileInfo:
        return retrying(self._location, self._stat_once)

    @cached_property
    def _info(self) -> FileInfo:
        return self._stat()

    @property
    def size(self) -> int:  # type: ignore[override]
        return self._info.size

    @property
    def version(self) -> int:  # type: ignore[override]
        return self._info.version

    def _fetch(self, offset: int, size: int) -> bytes:
        """Request one range, once."""

        def request(fs: Any, path: str) -> bytes:
            return bytes(fs.cat_file(path, start=offset, end=offset + size, **self._store.read_options))

        self.count(1, 0)
        try:
            data = self._store.attempt(self._location, request)
        except Exception as error:
            past_end = getattr(error, "errno", None) == errno.EINVAL or status_of(error) == 416
            if past_end and offset >= self._stat_once().size:
                return b""
            raise
        self.count(0, len(data))
        if len(data) <= size:
            return data
        if len(data) != self._stat_once().size:
            raise InputError(f"{self.path}: the server sent {len(data)} bytes when asked for {size}.")
        return data[offset : offset + size]  # It ignored the range.

    def read_range(self, buffer: memoryview, offset: int) -> int:
        """Read a range. fsspec drops all of a failed request, so after one the rest comes in pieces."""
        size = len(buffer)
        done, step, before = 0, size, None

        def request() -> None:
            nonlocal done, step, before
            while done < size:  # Never an empty range, which a server would take for the whole file.
                if step < size and before is None:
                    before = self._stat_once()
                wanted = min(step, size - done)
                try:
                    piece = self._fetch(offset + done, wanted)
                except Exception:
                    step = max(step // 4, _SMALLEST_PIECE)
                    raise
                buffer[done : done + len(piece)] = piece
                done += len(piece)
                if len(piece) < wanted:
                    return

        retrying(self._location, request, lambda: done)
        if before is not None and self._stat() != before:
            raise changed(self._location)
        self.version_read = self._store.version_of_copy(self._location)
        return done

    def blocks(self) -> tuple[int, int]:
        return _BLOCK_BYTES, 2

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Read a range, and check that the file is unchanged, so that a stream never mixes two versions."""
        size = max(0, min(len(buffer), self.size - offset))
        is_first = offset == 0 and size < _BLOCK_BYTES  # The checks of the later blocks cover it.
        if self.read_range(buffer[:size], offset) < size or not (is_first or self._stat() == self._info):
            raise changed(self._location)
        return size

    def close(self) -> None:
        pass
