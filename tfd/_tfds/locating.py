"""Finds the prepared directory of a dataset that is given as a folder or as `name[/config][:version]`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from tfd._storage.locate import PathLike, locate_absolute
from tfd._storage.store import Location
from tfd._storage.urls import is_url
from tfd._tfds.handover import prepare
from tfd._tfds.prepared import INFO_FILE, inside, read_json, read_text
from tfd.errors import InputError

_NAME = re.compile(r"([A-Za-z]\w*)(?:/([\w+.-]+))?(?::((?:\d+|\*)(?:\.(?:\d+|\*)){2}))?")
_VERSION = re.compile(r"\d+\.\d+\.\d+")


class NotPrepared(InputError):
    """No directory under `data_dir` answers to the name."""


def _is_name(given: PathLike, fs: Any, data_dir: PathLike | None) -> bool:
    """Return whether an input is to be looked up under `data_dir`, and is not itself a directory."""
    if not isinstance(given, str) or is_url(given) or not _NAME.fullmatch(given):
        return False
    if fs is not None:
        return data_dir is not None
    return not os.path.isfile(os.path.join(given, INFO_FILE))


def _entries(folder: Location) -> list[str]:
    try:
        folders = folder.store.list(folder).folders
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted({each.text.rstrip("/").rpartition("/")[2] for each in folders})


def _versions(folder: Location) -> list[str]:
    """List the versions in a folder, highest first."""
    names = filter(_VERSION.fullmatch, _entries(folder))
    return sorted(names, key=lambda name: tuple(map(int, name.split("."))), reverse=True)


def _configs(folder: Location) -> list[str]:
    names = [name for name in _entries(folder) if not name.startswith(".") and not _VERSION.fullmatch(name)]
    return [name for name in names if _versions(inside(folder, name))]


def _default_config(folder: Location) -> str | None:
    metadata, default = inside(folder, ".config/metadata.json"), None
    with metadata.optional():
        default = (read_json(metadata) or {}).get("default_config_name")
    if isinstance(default, str) and default:
        return default
    configs = [] if _versions(folder) else _configs(folder)
    if len(configs) > 1:
        raise NotPrepared(f"{folder} has no default config. Choose one with config=: {', '.join(configs)}.")
    return next(iter(configs), None)


def _with_config(text: str, config: str | None) -> str:
    """Put the config into a dataset's name."""
    name, colon, version = text.partition(":")
    name, _, own = name.partition("/")
    if own and config not in (None, own):
        raise InputError(f"{text!r} names one config, and config={config!r} another. Give only one.")
    return text if own or config is None else f"{name}/{config}{colon}{version}"


def _find(text: str, root: Location) -> Location:
    """Return the directory of the highest version that fits the name."""
    name, _, pattern = text.partition(":")
    name, _, config = name.partition("/")
    top = inside(root, name)
    config = config or _default_config(top) or ""
    folder = inside(top, config) if config else top
    exact = _VERSION.fullmatch(pattern)  # It needs no listing, which a web server may not give.
    fits = re.compile((pattern or "*.*.*").replace(".", r"\.").replace("*", r"\d+")).fullmatch
    for version in [pattern] if exact else filter(fits, _versions(folder)):
        if read_text(inside(folder, f"{version}/{INFO_FILE}")) is not None:
            return inside(folder, version)
    present = _versions(folder)
    what, present = ("versions", present) if present else ("configs", _configs(top))
    others = f" Its {what} there are: {', '.join(present)}." if present else ""
    raise NotPrepared(
        f"{text!r} is not a folder with a {INFO_FILE}, nor a dataset prepared under {root}.{others} "
        "Check the name and data_dir, or pass download=True."
    )


def find_directory(
    given: PathLike,
    config: str | None,
    data_dir: PathLike | None,
    download: bool,
    fs: Any,
    storage_options: Mapping[str, Any] | None,
) -> Location:
    """Resolve one input of `read_tfds`."""
    if not isinstance(given, (str, bytes, os.PathLike, Location)):
        raise InputError(f"input is a directory, a dataset's name, or a list of them, not {given!r}")
    if not _is_name(given, fs, data_dir):
        directory = locate_absolute(given, fs, storage_options)
        if config is not None or data_dir is not None or download:
            raise InputError(
                f"config, data_dir and download go with a dataset's name, and {directory} is a directory. "
                "Leave them out."
            )
        return directory
    name = _with_config(str(given), config)
    default = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    root = locate_absolute(default if data_dir is None else data_dir, fs, storage_options)
    try:
        return _find(name, root)
    except NotPrepared:
        if not download:
            raise
    return locate_absolute(prepare(name, root), fs, storage_options)
