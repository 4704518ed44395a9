"""Turns the paths and URLs that users pass into locations."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Union

from tfd._storage.local import local
from tfd._storage.remote.stores import FsspecStore
from tfd._storage.remote.web import HttpStore
from tfd._storage.store import Location, Store
from tfd._storage.urls import is_http, is_url, protocol_of, server_of
from tfd.errors import InputError

PathLike = Union[str, "os.PathLike[str]", Location]
Options = Mapping[str, Any] | None  # What fsspec needs to open a URL.

_FLATTENED_URL = re.compile(r"(s3a?|gs|gcs|az|abfs|hf|https?|sftp|memory):/(?!/)")


def locate_all(items: Iterable[PathLike], fs: Any = None, options: Options = None) -> list[Location]:
    """Locate paths and URLs, which need not exist. The URLs of one server share a store."""
    if fs is not None and "file" in (fs.protocol if isinstance(fs.protocol, tuple) else [fs.protocol]):
        fs = None
    stores: dict[str, Store] = {}

    def one(text: str) -> Location:
        if fs is None and (text.startswith("file://") or not is_url(text)):
            return local(text.removeprefix("file://"))
        url = text if is_url(text) else fs.unstrip_protocol(text)
        server = url if "::" in url else server_of(url)
        if server not in stores:
            stores[server] = (HttpStore if is_http(url) else FsspecStore)(url, fs, options)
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
