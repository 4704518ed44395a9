"""A file on any fsspec file system."""

from __future__ import annotations

import errno
import functools
import hashlib
from typing import TYPE_CHECKING, Any

from tfd._storage.remote.retry import changed, retrying, status_of
from tfd._storage.store import File, FileInfo, Location
from tfd.errors import InputError

if TYPE_CHECKING:
    from tfd._storage.remote.stores import FsspecStore

_BLOCK_BYTES = 16 << 20  # Large, since each block takes a second request, for the version.
_SMALLEST_PIECE = 64 << 10


def version_of(version: object) -> int:
    """Hash an ETag or the like to a number, which is 0 only for None."""
    if version is None:
        return 0
    return int.from_bytes(hashlib.blake2b(str(version).encode(), digest_size=7).digest(), "big") | 1


def quoted(etag: str | None) -> str | None:
    """Spell an ETag one way. A server may quote it in its responses, and not in its listings."""
    return etag and '"{}"'.format(etag.removeprefix("W/").strip('"'))


class ObjectFile(File):
    """A file that fsspec reads. Opening makes no request, and `read_range` one."""

    def __init__(self, store: FsspecStore, location: Location) -> None:
        self.path, self._store, self._location = location.text, store, location
        self._info: FileInfo | None = None

    def _stat_once(self) -> FileInfo:
        entry = self._store.attempt(self._location, functools.partial(self._store.describe, self._location))
        if entry["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "Is a folder", self.path)
        if entry["size"] is None:
            raise InputError(f"The server of {self.path} does not give its size. Download the file.")
        return self._store.file_info(entry)

    def _stat(self) -> FileInfo:
        return retrying(self._location, self._stat_once)

    def _probe(self) -> FileInfo:
        self._info = self._info or self._stat()
        return self._info

    @property
    def size(self) -> int | None:  # type: ignore[override]
        return self._probe().size

    @property
    def version(self) -> int:  # type: ignore[override]
        return self._probe().version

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

    def blocks(self) -> tuple[int, int] | None:
        return _BLOCK_BYTES, 2

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Read a range, and check that the file is unchanged, so that a stream never mixes two versions."""
        size = max(0, min(len(buffer), self._probe().size - offset))
        is_first = offset == 0 and size < _BLOCK_BYTES  # The checks of the later blocks cover it.
        if self.read_range(buffer[:size], offset) < size or not (is_first or self._stat() == self._info):
            raise changed(self._location)
        return size

    def close(self) -> None:
        pass
