"""Finds the files behind a remote folder or glob."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tfd._inputs.folders import Listing
from tfd._inputs.names import is_hidden
from tfd._storage.remote.objects import facts_of
from tfd._storage.remote.retry import retrying
from tfd._storage.remote.urls import Url, is_http, split_query


def is_pattern(url: Url) -> bool:
    return (
        re.search(r"[*[]" if is_http(url) else r"[*?[]", url.rpartition("://")[2].partition("/")[2])
        is not None
    )


def kind_of(url: Url, unlikely: bool = False) -> str | None:
    """ "file", "directory", or None if there is neither. A web server is taken at its URL's word.

    A bucket that cannot be listed denies what it lacks. For an `unlikely` name, a denial is read that way.
    """
    if is_http(url):
        return "directory" if url.endswith("/") else None if is_pattern(url) else "file"
    fs, inner = url.store.fs, url.inner
    fs.invalidate_cache(inner)
    try:
        return str(retrying(url, lambda: fs.info(inner))["type"])
    except FileNotFoundError:
        return None
    except PermissionError:
        if unlikely:
            return None
        raise


def _entries(url: Url, fixed: str, found: Mapping[str, Mapping[str, Any]]) -> tuple[list[Url], list[Url]]:
    """Return the files and the folders. `fixed` is the start that the names share with the URL's path."""
    spelled = split_query(url.full)[0]
    tail = len(split_query(url.inner)[0].rstrip("/")) - len(fixed)
    start = spelled.rstrip("/")[: len(spelled.rstrip("/")) - tail]
    files, folders, asked_for = [], [], url.inner[len(fixed) :].split("/")
    for name, info in found.items():
        rest = name[len(fixed) :]
        if not name.startswith(fixed) or any(is_hidden(part, asked_for) for part in rest.split("/")):
            continue
        if info["type"] == "directory":
            folders.append(url.sibling(start + rest))
        elif not name.endswith("/"):
            files.append(url.sibling(start + rest))
            files[-1].listed = None if is_http(url) or info.get("size") is None else facts_of(info)
    return files, folders


def list_folder(url: Url, recursive: bool) -> list[Url]:
    fs, inner = url.store.fs, url.inner

    def request() -> Any:
        fs.invalidate_cache()
        if recursive:
            return fs.find(inner, detail=True)
        return {info["name"]: info for info in fs.ls(inner, detail=True)}

    return _entries(url, inner.rstrip("/"), retrying(url, request))[0]


def list_matches(url: Url) -> Listing:
    fs, inner = url.store.fs, url.inner

    def request() -> Any:
        fs.invalidate_cache()
        return fs.glob(inner, detail=True)

    files, folders = _entries(url, re.split(r"[*?[]", inner)[0].rpartition("/")[0], retrying(url, request))
    return Listing([*files], [*folders])
