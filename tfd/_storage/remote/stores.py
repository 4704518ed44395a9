"""The store for any fsspec file system."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tfd._storage.remote.http import HttpFile
from tfd._storage.remote.links import Links, links_for
from tfd._storage.remote.objects import ObjectFile, info_of
from tfd._storage.remote.retry import repeat_failed_parts, retrying
from tfd._storage.store import (
    IO_EXECUTOR,
    WILDCARD,
    File,
    FileInfo,
    Listing,
    Location,
    Store,
    is_hidden,
    temp_name,
)
from tfd._storage.urls import is_chained, protocol_of, scrub, split_query
from tfd._util.fork import leave_to_parent, reset_after_fork
from tfd._util.imports import MissingExtra, require_extra
from tfd._util.threads import Executor

_T = TypeVar("_T")

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}
_PACKAGES |= {"http": "aiohttp", "https": "aiohttp", "az": "adlfs", "abfs": "adlfs", "sftp": "paramiko"}
# These have no real folders, and show an upload only once it is whole.
_OBJECT_STORES = {"s3", "gs", "gcs", "az", "abfs", "oss", "hf", "http", "https"}


class _InlineExecutor(ThreadPoolExecutor):
    """Runs each task on the calling thread. asyncio accepts only subclasses of `ThreadPoolExecutor`."""

    def submit(self, function: Callable[..., _T], /, *arguments: Any, **options: Any) -> Future[_T]:
        future: Future[_T] = Future()
        future.set_result(function(*arguments, **options))
        return future


class FsspecStore(Store):
    """The user's file system, or the one that fsspec makes for `url`. Each process has its own."""

    is_mounted = False
    can_list = True
    exact_versions = True
    request_bytes = 512 << 10

    def __init__(self, url: str, fs: Any = None, options: Mapping[str, Any] | None = None) -> None:
        self._url, self._given, self._options = url, fs, dict(options or {})
        self.is_default = fs is None and not options
        self._lock = threading.RLock()
        # The user's file system may have been made in a parent process.
        self._fs = fs if vars(fs or self).get("_pid", os.getpid()) == os.getpid() else None
        self._links: Links | None = None
        reset_after_fork(self, FsspecStore._leave_connections)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._url, self._given, self._options)

    def _leave_connections(self) -> None:
        leave_to_parent((self._fs, self._links))
        self._fs, self._links, self._lock = None, None, threading.RLock()

    @property
    def fs(self) -> Any:
        with self._lock:
            if self._fs is None:
                # An fsspec file system pickles as its arguments, so the copy has connections of its own.
                self._fs = self._make_fs() if self._given is None else pickle.loads(pickle.dumps(self._given))
            return self._fs

    def fs_options(self) -> dict[str, Any]:
        """Return the arguments to make the file system with."""
        return dict(self._options)

    def _make_fs(self) -> Any:
        protocol = protocol_of(self._url)
        package = _PACKAGES.get(protocol, "")
        core = require_extra("fsspec.core", f"fsspec {package}".strip(), f"Reading {protocol}:// URLs")
        options = self.fs_options()
        if package == "s3fs" and "::" not in self._url:
            options["config_kwargs"] = {
                "max_pool_connections": IO_EXECUTOR.limit,
                "retries": {"total_max_attempts": 1},  # They would multiply with ours.
                **options.get("config_kwargs", {}),
            }
        try:
            return core.url_to_fs(self._url, **options)[0]
        except ImportError as error:
            if not package:
                raise
            message = f"Reading {protocol}:// URLs needs {package}. Install it with: pip install {package}"
            raise MissingExtra(message, name=package) from error

    @functools.cached_property
    def can_rename(self) -> bool:  # type: ignore[override]
        protocol = self.fs.protocol
        return _OBJECT_STORES.isdisjoint([protocol] if isinstance(protocol, str) else protocol)

    def inner(self, location: Location) -> str:
        """Return the path as the file system knows it."""
        path = location.path
        return str(self.fs._strip_protocol(path.rpartition("::")[2] if is_chained(path) else path))

    def scrub(self, text: str, location: Location) -> str:
        return scrub(text, location.path, [self._options, getattr(self._given, "storage_options", None)])

    def call(self, location: Location, request: Callable[[Any, str], _T]) -> _T:
        """Call `request(fs, path)` with retries, and without fsspec's cache of listings."""
        fs, path = self.fs, self.inner(location)
        fs.invalidate_cache(path)
        try:
            return retrying(location, lambda: request(fs, path))
        finally:
            fs.invalidate_cache(path)

    def connect(self) -> None:
        self.fs  # noqa: B018

    def prepare_for_exit(self) -> None:
        if self.fs.async_impl:  # Its event loop resolves host names on a thread pool.
            self.fs.loop.set_default_executor(_InlineExecutor())

    def open(self, location: Location) -> File:
        links = self._links = self._links or links_for(self.fs)
        return HttpFile(self, location, links) if links.usable else ObjectFile(self, location)

    def stat(self, location: Location) -> FileInfo:
        with self.open(location) as file:
            return FileInfo(file.size or 0, file.version)

    def kind(self, location: Location) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return (
                "directory"
                if self.call(location, lambda fs, at: fs.info(at))["type"] == "directory"
                else "file"
            )
        return None

    def list(self, folder: Location, recursive: bool = False) -> Listing:
        def request(fs: Any, path: str) -> Any:
            fs.invalidate_cache()
            if recursive:
                return fs.find(path, detail=True)
            return {info["name"]: info for info in fs.ls(path, detail=True)}

        return self._listing(folder, self.inner(folder).rstrip("/"), self.call(folder, request))

    def glob(self, pattern: Location) -> Listing:
        def request(fs: Any, path: str) -> Any:
            fs.invalidate_cache()
            return fs.glob(path, detail=True)

        fixed = WILDCARD.split(self.inner(pattern))[0].rpartition("/")[0]
        return self._listing(pattern, fixed, self.call(pattern, request))

    def _listing(self, asked: Location, fixed: str, found: Mapping[str, Mapping[str, Any]]) -> Listing:
        """Spell fsspec's names as `asked` is spelled. `fixed` is the start that they share with its path."""
        inner, spelled = self.inner(asked), split_query(asked.path)[0].rstrip("/")
        start = spelled[: len(spelled) - len(split_query(inner)[0].rstrip("/")) + len(fixed)]
        listing, asked_for = Listing(), inner[len(fixed) :].split("/")
        for name, info in found.items():
            rest = name[len(fixed) :]
            if not name.startswith(fixed) or any(is_hidden(part, asked_for) for part in rest.split("/")):
                continue
            location = asked.with_path(start + rest)
            if info["type"] == "directory":
                listing.folders.append(location)
            elif not name.endswith("/"):
                listing.files.append(location)
                if self.can_list and info.get("size") is not None:
                    location.info, location.just_listed = info_of(info), True
        return listing

    def put(self, source: str, location: Location, replace: bool = True) -> None:
        if not replace and location.is_file():
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST), location.text)
        if not self.can_rename:
            return self._upload(source, location)
        hidden = location.sibling(temp_name(location.name))
        self.call(location, lambda fs, path: fs.makedirs(fs._parent(path), exist_ok=True))
        try:
            self._upload(source, hidden)
            self.move(hidden, location)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(hidden)
            raise

    def _upload(self, source: str, location: Location) -> None:
        if type(self.fs).__module__ == "s3fs.core":
            self.call(location, lambda fs, path: repeat_failed_parts(fs))
        self.call(location, lambda fs, path: fs.put_file(source, path))

    def move(self, source: Location, target: Location) -> None:
        if self.can_rename:
            self.call(target, lambda fs, path: fs.mv(self.inner(source), path))
        else:  # `mv` would take a name with brackets for a glob.
            self.call(target, lambda fs, path: fs.cp_file(self.inner(source), path))
            self.remove(source)

    def remove(self, location: Location) -> None:
        with contextlib.suppress(FileNotFoundError):  # An earlier try may have removed it.
            self.call(location, lambda fs, path: fs.rm_file(path))

    def make_folder(self, location: Location) -> None:
        """Do nothing: `put` makes the folders that it needs."""

    def remove_folder(self, location: Location) -> None:
        if self.can_rename:
            self.call(location, lambda fs, path: fs.rmdir(path))

    def executor_for(self, locations: Sequence[Location]) -> Executor | int:
        return IO_EXECUTOR
