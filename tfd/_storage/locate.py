"""Turns the paths and URLs that users pass into locations."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, Union

from tfd._storage.remote.urls import Url, is_http, is_url

PathLike = Union[str, "os.PathLike[str]"]


def _located(items: Iterable[PathLike], fs: Any, options: Mapping[str, Any] | None) -> list[str]:
    """Each input as text, or as a Url. The URLs of one server share a file system."""
    if fs is not None and "file" in (fs.protocol if isinstance(fs.protocol, tuple) else [fs.protocol]):
        fs = None
    servers: dict[str, Url] = {}
    texts: list[str] = []
    for item in items:
        text = item if isinstance(item, str) else os.fsdecode(item)
        if text.startswith("file://") and fs is None:
            text = str(text).removeprefix("file://")
        elif not isinstance(text, Url) and (fs is not None or is_url(text)):
            url = Url.of(text, options, fs)
            server = url.full if "::" in url else "/".join(url.full.split("/")[:3])
            text = servers.setdefault(server, url).sibling(url.full)
        texts.append(text)
    return texts


def as_path(
    location: PathLike, fs: Any = None, storage_options: Mapping[str, Any] | None = None, like: str = ""
) -> str:
    """One absolute path or Url, which need not exist. A URL takes the file system of `like`, if that fits."""
    if isinstance(like, Url) and type(location) is str:
        # Credentials go only to the service, or the web server, that they were given for.
        parts = 3 if is_http(like) else 1
        if location.split("/")[:parts] == like.split("/")[:parts]:
            return like.sibling(location)
    (text,) = _located([location], fs, storage_options)
    return text if isinstance(text, Url) else os.path.abspath(os.path.expanduser(text))


def absolute(path: str) -> str:
    if isinstance(path, Url):
        return path
    if path.startswith("/") and "/." not in path and "//" not in path and not path.endswith("/"):
        return path  # As most are, and `abspath` is slow.
    # Dropping ".." by its text would name another file if a symbolic link comes before it.
    if "../" in path:
        folder, name = os.path.split(path)
        return os.path.join(os.path.realpath(folder), name)
    return os.path.abspath(path)
