"""Names and handles the place of an output, which may be local or remote."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from tfd.errors import InputError
from tfd.storage.files import size_and_stamp
from tfd.storage.inputs import PathLike, as_path
from tfd.storage.remote import changes
from tfd.storage.remote.urls import Url, is_url, split_query

_FLATTENED_URL = re.compile(r"(s3a?|gs|gcs|az|abfs|hf|https?|sftp|memory):/(?!/)")


def output_path(
    location: PathLike, fs: Any = None, storage_options: Mapping[str, Any] | None = None, like: str = ""
) -> str:
    """A Url, or a local path as it was given.

    If `like`, an input, is remote, then `fs` and `storage_options` were meant for it, and a URL of another
    service gets neither.
    """
    text = os.fsdecode(location)
    if isinstance(text, Url):
        return text
    if text.startswith("file://"):
        return text.removeprefix("file://")
    if (found := _FLATTENED_URL.match(text)) and not os.path.isdir(found[0]):
        raise InputError(
            f"The output starts with {found[0]}, a URL that has lost a slash, as happens in pathlib.Path. "
            f"Give it as a string that starts with {found[0]}/"
        )
    if is_url(text) and isinstance(like, Url):
        return as_path(text, like=like)
    return as_path(text, fs, storage_options) if fs is not None or is_url(text) else text


def inside(folder: str, name: str) -> str:
    if not isinstance(folder, Url):
        return os.path.join(folder, name)
    path, query = split_query(folder.full)
    return folder.sibling(f"{path.removesuffix('/')}/{name}{query}")


def beside(path: str, name: str) -> str:
    return path.beside(name) if isinstance(path, Url) else os.path.join(os.path.dirname(path), name)


def is_file(path: str) -> bool:
    if not isinstance(path, Url):
        return os.path.isfile(path)
    try:
        size_and_stamp(path)
    except (FileNotFoundError, IsADirectoryError):
        return False
    return True


def remove(path: str) -> None:
    if isinstance(path, Url):
        changes.remove(path)
    else:
        os.remove(path)
