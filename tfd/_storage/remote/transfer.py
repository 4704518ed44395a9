"""Whole files to and from a remote file system."""

from __future__ import annotations

from collections.abc import Callable
from typing import BinaryIO

from tfd._storage.files import open_file
from tfd._storage.remote.retry import retrying
from tfd._storage.remote.urls import Url, is_http

_BLOCK_BYTES = 4 << 20


def download(url: Url, out: BinaryIO, on_progress: Callable[[int], None] = lambda size: None) -> None:
    buffer, offset = memoryview(bytearray(_BLOCK_BYTES)), 0
    with open_file(url) as file:
        while got := file.read_into(buffer, offset):
            out.write(buffer[:got])
            offset += got
            on_progress(got)


def upload(path: str, url: Url) -> None:
    """An object store shows the file only once all of it has arrived."""
    fs, inner = url.store.fs, url.inner
    retrying(url, lambda: fs.put_file(path, inner, **({"method": "put"} if is_http(url) else {})))
    fs.invalidate_cache(inner)
