"""Turns the paths and URLs that users pass into locations."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Union

from tfd._storage.local import local
from tfd._storage.remote.services import ArchiveStore, AzureStore, HubStore
from tfd._storage.remote.sessions import protocols_of
from tfd._storage.remote.stores import FsspecStore
from tfd._storage.remote.web import HttpStore
from tfd._storage.store import Location, Store
from tfd._storage.urls import file_url_path, is_http, is_url, protocol_of, server_of, split_archive
from tfd.errors import InputError

PathLike = Union[str, "os.PathLike[str]", Location]
Options = Mapping[str, Any] | None  # What fsspec needs to open a URL.

_FLATTENED_URL = re.compile(r"(s3a?|gs|gcs|az|abfs|hf|https?|sftp|memory):/(?!/)")


def _store_for(url: str, fs: Any, options: Options) -> Store:
    """Make a URL's store. Those for Azure and the Hub need their usual library, so not any `fs` will do."""
    packages = {base.__module__.partition(".")[0] for base in type(fs).__mro__}
    if is_http(url):
        return HttpStore(url, fs, options)
    if "adlfs" in packages or (fs is None and protocol_of(url) in ("az", "abfs", "abfss")):
        return AzureStore(url, fs, options)
    if "huggingface_hub" in packages or (fs is None and protocol_of(url) == "hf"):
        return HubStore(url, fs, options)
    return FsspecStore(url, fs, options)


def locate_all(items: Iterable[PathLike], fs: Any = None, options: Options = None) -> list[Location]:
    """Locate paths and URLs, which need not exist. The URLs of one server share a store."""
    if fs is not None and "file" in protocols_of(fs):
        fs = None
    stores: dict[str, Store] = {}
    archives: dict[tuple[str, str], ArchiveStore] = {}

    def member(protocol: str, archive: str, name: str) -> Location:
        if (protocol, archive) not in archives:
            # In a chain, fsspec takes the options of each file system under its protocol's name.
            own = options if "::" in archive else (options or {}).get(protocol_of(archive))
            archives[protocol, archive] = ArchiveStore(protocol, locate_absolute(archive, None, own), options)
        return Location(store := archives[protocol, archive], store.root + name)

    def one(text: str) -> Location:
        if fs is None and not is_url(text):
            return local(text)
        if fs is None and text.startswith("file://"):
            return local(file_url_path(text))
        if fs is None and (parts := split_archive(text)):
            return member(*parts)
        url = text if is_url(text) else fs.unstrip_protocol(text)
        server = url if "::" in url else server_of(url)
        if server not in stores:
            stores[server] = _store_for(url, fs, options)
        return Location(stores[server], url)

    return [item if isinstance(item, Location) else one(str(os.fsdecode(item))) for item in items]


def locate(
    path: PathLike, fs: Any = None, options: Options = None, credentials_from: Location | None = None
) -> Location:
    """Locate one path or URL. A local path stays as it was given.

    `credentials_from` is an input. If it is remote, `fs` and `options` were meant for it, and so go only to a
    URL of the same service or web server.
    """
    other = credentials_from
    if isinstance(path, str) and is_url(path) and other is not None and not other.store.is_mounted:
        scope = server_of if is_http(other.text) else protocol_of
        return other.with_path(path) if scope(path) == scope(other.text) else locate(path)
    return locate_all([path], fs, options)[0]


def locate_absolute(
    path: PathLike, fs: Any = None, options: Options = None, credentials_from: Location | None = None
) -> Location:
    """`locate`, with `~` expanded and a local path made absolute."""
    found = locate(path, fs, options, credentials_from)
    return local(os.path.abspath(os.path.expanduser(found.path))) if found.store.is_mounted else found


def locate_output(
    path: PathLike, fs: Any = None, options: Options = None, credentials_from: Location | None = None
) -> Location:
    """`locate`, but refuse a URL that pathlib has mangled, which would be written to the local disk."""
    text = path.path if isinstance(path, Location) else os.fsdecode(path)
    if (found := _FLATTENED_URL.match(text)) and not os.path.isdir(found[0]):
        raise InputError(
            f"The output starts with {found[0]}, a URL that has lost a slash, as happens in pathlib.Path. "
            f"Give it as a string that starts with {found[0]}/"
        )
    return locate(path, fs, options, credentials_from)
