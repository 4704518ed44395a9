"""A file on any fsspec file system."""

from __future__ import annotations

import errno
import functools
import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tfd._storage.remote.retry import changed, retrying
from tfd._storage.store import File, FileInfo, Location
from tfd.errors import InputError

if TYPE_CHECKING:
    from tfd._storage.remote.stores import FsspecStore

_FIRST_BLOCK = 64 << 10
_LARGEST_BLOCK = 16 << 20
_SMALLEST_PIECE = 64 << 10

# What the file systems call a version, best first.
_VERSIONS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "md5Hash",
    "LastModified",
    "last_modified",
    "mtime",
    "created",
)


def version_of(version: object) -> int:
    """Hash an ETag or the like to a number, which is 0 only for None."""
    return (
        0
        if version is None
        else int.from_bytes(hashlib.blake2b(str(version).encode(), digest_size=7).digest(), "big") | 1
    )


def info_of(info: Mapping[str, Any]) -> FileInfo:
    """Convert fsspec's `info`, or an entry of its listings."""
    return FileInfo(
        int(info["size"] or 0), version_of(next((info[name] for name in _VERSIONS if info.get(name)), None))
    )


class ObjectFile(File):
    """Opening asks the server nothing. `read_at` is one ranged request; `read_into` reads ahead."""

    def __init__(self, store: FsspecStore, location: Location) -> None:
        self.path, self._store, self._location = location.text, store, location
        self._start, self._block = 0, memoryview(b"")

    def _stat_once(self, fs: Any) -> FileInfo:
        inner = self._store.inner(self._location)
        fs.invalidate_cache(inner)
        info = fs.info(inner)
        if info["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "Is a folder", str(self.path))
        return info_of(info)

    def _stat(self) -> FileInfo:
        return retrying(self._location, functools.partial(self._stat_once, self._store.fs))

    @functools.cached_property
    def _info(self) -> FileInfo:
        return self._stat()

    @property
    def size(self) -> int:  # type: ignore[override]
        return self._info.size

    @property
    def version(self) -> int:  # type: ignore[override]
        return self._info.version

    def _fetch(self, fs: Any, offset: int, size: int) -> bytes:
        try:
            data = bytes(fs.cat_file(self._store.inner(self._location), start=offset, end=offset + size))
        except Exception as error:
            past_end = getattr(error, "errno", None) == errno.EINVAL or "range" in str(error).lower()
            if past_end and offset >= self._stat_once(fs).size:
                return b""
            raise
        if len(data) <= size:
            return data
        if len(data) != self._stat_once(fs).size:
            raise InputError(f"{self.path}: the server sent {len(data)} bytes when asked for {size}.")
        return data[offset : offset + size]  # It ignored the range.

    def read_at(self, offset: int, size: int) -> bytes:
        """fsspec gives nothing of a request that fails. So the rest then comes in pieces, which are kept."""
        fs = self._store.fs
        pieces: list[bytes] = []
        done, step, before = 0, size, None

        def request() -> None:
            nonlocal done, step, before
            while done < size:  # Never an empty range, which a server would take for the whole file.
                if step < size and before is None:
                    before = self._stat_once(fs)
                wanted = min(step, size - done)
                try:
                    pieces.append(self._fetch(fs, offset + done, wanted))
                except Exception:
                    step = max(step // 4, _SMALLEST_PIECE)
                    raise
                done += len(pieces[-1])
                if len(pieces[-1]) < wanted:
                    return

        retrying(self._location, request, lambda: done)
        if before is not None and self._stat() != before:
            raise changed(self._location)
        return b"".join(pieces)

    def _confirm(self) -> None:
        """See that the file is still the same, or a stream could be made of two versions of it."""
        if self._stat() != self._info:
            raise changed(self._location)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        start, block = self._start, self._block
        if not start <= offset < start + len(block):
            onward = 0 <= offset - start - len(block) <= len(block)
            ahead = min(_LARGEST_BLOCK, 8 * len(block)) if onward else 0
            size = min(max(len(buffer), ahead, _FIRST_BLOCK), 4 * _LARGEST_BLOCK, self.size - offset)
            if size <= 0:
                return 0
            start, block = offset, memoryview(self.read_at(offset, size))
            if len(block) < size:
                raise changed(self._location)
            if offset:
                self._confirm()
            self._start, self._block = start, block
        part = block[offset - start : offset - start + len(buffer)]
        buffer[: len(part)] = part
        return len(part)

    def close(self) -> None:
        self._start, self._block = 0, memoryview(b"")
