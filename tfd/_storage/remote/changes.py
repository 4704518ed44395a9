"""Publishes, moves and removes remote files."""

from __future__ import annotations

import contextlib

from tfd._storage.remote.retry import HttpStatus, retrying
from tfd._storage.remote.transfer import upload
from tfd._storage.remote.urls import Url, is_http

# These have no real folders, and show an upload only once it is whole.
_OBJECT_STORES = {"s3", "gs", "gcs", "az", "abfs", "oss", "hf", "http", "https"}


def _is_object_store(url: Url) -> bool:
    protocol = url.store.fs.protocol
    return not _OBJECT_STORES.isdisjoint([protocol] if isinstance(protocol, str) else protocol)


def publish(path: str, url: Url, hidden_name: str) -> None:
    """Upload a local file so that `url` never shows a part of it, by way of `hidden_name` if need be."""
    if _is_object_store(url):
        upload(path, url)
        return
    fs, hidden = url.store.fs, url.beside(hidden_name)
    retrying(url, lambda: fs.makedirs(fs._parent(url.inner), exist_ok=True))
    try:
        upload(path, hidden)
        move(hidden, url)
    except BaseException:
        with contextlib.suppress(OSError):
            remove(hidden)
        raise


def move(source: Url, target: Url) -> None:
    """Within one file system. An object store copies on the server, then deletes."""
    fs = source.store.fs
    if _is_object_store(source):  # `mv` would take a name with brackets for a glob.
        retrying(target, lambda: fs.cp_file(source.inner, target.inner))
        remove(source)
    else:
        retrying(target, lambda: fs.mv(source.inner, target.inner))
    fs.invalidate_cache(target.inner)


async def _http_delete(url: Url) -> None:
    fs = url.store.fs
    async with (await fs.set_session()).delete(fs.encode_url(url.full), **fs.kwargs) as response:
        if response.status >= 300:
            raise HttpStatus(response.status)


def remove(url: Url) -> None:
    """A file that is already gone is no error, since an earlier try may have removed it."""
    fs = url.store.fs
    with contextlib.suppress(FileNotFoundError):
        retrying(url, lambda: url.store.run(_http_delete, url) if is_http(url) else fs.rm_file(url.inner))
    fs.invalidate_cache(url.inner)


def remove_empty_folder(url: Url) -> None:
    if not _is_object_store(url):
        retrying(url, lambda: url.store.fs.rmdir(url.inner))
