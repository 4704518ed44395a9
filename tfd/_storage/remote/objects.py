"""A file on any fsspec file system."""

from __future__ import annotations

import errno
import functools
import hashlib
from collections.abc import Mapping
from typing import Any

from tfd._storage.file_base import File
from tfd._storage.remote.retry import changed, retrying
from tfd._storage.remote.urls import Url
from tfd.errors import InputError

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


def stamp_of(version: object) -> int:
    """Never 0, unless there is no version."""
    return (
        0
        if version is None
        else int.from_bytes(hashlib.blake2b(str(version).encode(), digest_size=7).digest(), "big") | 1
    )


def facts_of(info: Mapping[str, Any]) -> tuple[int, int]:
    """A file's size and stamp, from fsspec's `info` or a listing."""
    return int(info["size"] or 0), stamp_of(next((info[name] for name in _VERSIONS if info.get(name)), None))


class ObjectFile(File):
    """Opening asks the server nothing. `read_at` is one ranged request; `read_into` reads ahead."""

    path: Url

    def __init__(self, url: Url) -> None:
        self.path = url
        self._start, self._block = 0, memoryview(b"")

    def _ask_once(self, fs: Any) -> tuple[int, int]:
        inner = self.path.inner
        fs.invalidate_cache(inner)
        info = fs.info(inner)
        if info["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "Is a folder", str(self.path))
        return facts_of(info)

    def _ask(self) -> tuple[int, int]:
        return retrying(self.path, functools.partial(self._ask_once, self.path.store.fs))

    @functools.cached_property
    def _facts(self) -> tuple[int, int]:
        return self._ask()

    @property
    def size(self) -> int:  # type: ignore[override]
        return self._facts[0]

    @property
    def stamp(self) -> int:  # type: ignore[override]
        return self._facts[1]

    def _fetch(self, fs: Any, offset: int, size: int) -> bytes:
        try:
            data = bytes(fs.cat_file(self.path.inner, start=offset, end=offset + size))
        except Exception as error:
            past_end = getattr(error, "errno", None) == errno.EINVAL or "range" in str(error).lower()
            if past_end and offset >= self._ask_once(fs)[0]:
                return b""
            raise
        if len(data) <= size:
            return data
        if len(data) != self._ask_once(fs)[0]:
            raise InputError(f"{self.path}: the server sent {len(data)} bytes when asked for {size}.")
        return data[offset : offset + size]  # It ignored the range.

    def read_at(self, offset: int, size: int) -> bytes:
        """fsspec gives nothing of a request that fails. So the rest then comes in pieces, which are kept."""
        fs = self.path.store.fs
        pieces: list[bytes] = []
        done, step, before = 0, size, None

        def request() -> None:
            nonlocal done, step, before
            while done < size:  # Never an empty range, which a server would take for the whole file.
                if step < size and before is None:
                    before = self._ask_once(fs)
                wanted = min(step, size - done)
                try:
                    pieces.append(self._fetch(fs, offset + done, wanted))
                except Exception:
                    step = max(step // 4, _SMALLEST_PIECE)
                    raise
                done += len(pieces[-1])
                if len(pieces[-1]) < wanted:
                    return

        retrying(self.path, request, lambda: done)
        if before is not None and self._ask() != before:
            raise changed(self.path)
        return b"".join(pieces)

    def _confirm(self) -> None:
        """See that the file is still the same, or a stream could be made of two versions of it."""
        if self._ask() != self._facts:
            raise changed(self.path)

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
                raise changed(self.path)
            if offset:
                self._confirm()
            self._start, self._block = start, block
        part = block[offset - start : offset - start + len(buffer)]
        buffer[: len(part)] = part
        return len(part)

    def close(self) -> None:
        self._start, self._block = 0, memoryview(b"")
