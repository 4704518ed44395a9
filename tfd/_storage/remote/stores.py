"""The store for any fsspec file system."""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import os
import pickle
import posixpath
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tfd._storage.remote.credentials import is_lapse, token_outage
from tfd._storage.remote.links import Links, links_for
from tfd._storage.remote.objects import ObjectFile, quoted, version_of
from tfd._storage.remote.retry import repeat_failed_parts, retrying, status_of
from tfd._storage.remote.sessions import (
    CONNECTED,
    exclusive,
    has_connection,
    layers_of,
    protocols_of,
    session_of,
    standard_errors,
)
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
from tfd._storage.urls import is_chained, path_of, protocol_of, redacted_chain, scrub, server_of, split_query
from tfd._util.fork import leave_to_parent, reset_after_fork
from tfd._util.imports import import_late, missing_extra, require_extra
from tfd._util.lazy import cached_property
from tfd._util.loop import run_on_thread
from tfd._util.threads import Executor

_T = TypeVar("_T")

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface-hub"}
_PACKAGES |= {"http": "aiohttp", "https": "aiohttp", "az": "adlfs", "abfs": "adlfs", "sftp": "paramiko"}
# These have no real folders, and show an upload only once it is whole.
_OBJECT_STORES = {"s3", "gs", "gcs", "az", "abfs", "oss", "hf", "http", "https"}
# The argument of `put_file`, and its value, with which the service itself refuses to replace a file.
_ONLY_IF_ABSENT = {"s3": ("mode", "create"), "gs": ("mode", "create"), "abfs": ("overwrite", False)}
# What the file systems call a version, best first. On GCS the etag also changes with the metadata.
_VERSIONS = (
    "generation",
    "ETag",
    "etag",
    "blob_id",
    "xet_hash",
    "md5Hash",
    "LastModified",
    "last_modified",
    "mtime",
    "modify",
    "created",
)


class _InlineExecutor(ThreadPoolExecutor):
    """Runs each task on the calling thread. asyncio accepts only subclasses of `ThreadPoolExecutor`."""

    def submit(self, function: Callable[..., _T], /, *arguments: Any, **options: Any) -> Future[_T]:
        future: Future[_T] = Future()
        future.set_result(function(*arguments, **options))
        return future


def _is_inherited(fs: Any) -> bool:
    """Return whether the event loop of a file system is that of a parent process."""
    try:
        getattr(fs, "loop", None)
    except RuntimeError:  # fsspec's answer after a fork.
        return True
    return False


def _remade(fs: Any) -> Any:
    """Make a file system again from its arguments. fsspec's cache may answer with one of this process."""
    if has_connection(fs):  # A private key does not pickle.
        return type(fs)(*fs.storage_args, **fs.storage_options)
    return pickle.loads(pickle.dumps(fs))


def _walk(fs: Any, root: str, pattern: str) -> dict[str, Any]:
    """Match a glob below `root`, folder by folder. fsspec's own walk skips a folder whose listing fails."""
    matches = re.compile(import_late("fsspec.utils").glob_translate(pattern)).match
    parts = pattern.rstrip("/").split("/")
    waiting, seen, found = [root], {root}, {}
    while waiting:
        for info in fs.ls(f"{waiting.pop()}/", detail=True):
            name = info["name"].replace("/./", "/").rstrip("/")  # A page may link to a file as `./name`.
            rest = name[len(root) :].lstrip("/")
            if name in seen or is_hidden(last := posixpath.basename(name), parts):
                continue
            seen.add(name)
            is_folder, depth = info["type"] == "directory", rest.count("/") + 1
            if matches(rest) or (is_folder and matches(f"{rest}/")):
                found[name] = info
            on_the_way = depth < len(parts) and fnmatch.fnmatchcase(last, parts[depth - 1])
            if is_folder and (on_the_way or "**" in parts[:depth]):
                waiting.append(name)
    return found


def _holds(location: Location, source: str) -> bool:
    """Return whether a name is taken by our own file, as it is if the answer to an earlier try was lost."""
    with contextlib.suppress(PermissionError), open(source, "rb") as ours, location.open() as theirs:
        size, step = os.path.getsize(source), 16 << 20
        return theirs.size == size and all(
            theirs.read_at(at, step) == ours.read(step) for at in range(0, size, step)
        )
    return False


class FsspecStore(Store):
    """The user's file system, or the one that fsspec makes for `url`. Each process has its own."""

    is_mounted = False
    can_list = True
    request_bytes = 512 << 10
    read_options: Mapping[str, Any] = {}  # For `cat_file`.

    def __init__(self, url: str, fs: Any = None, options: Mapping[str, Any] | None = None) -> None:
        self._url, self._given, self._options = url, fs, dict(options or {})
        self.is_default = fs is None and not options
        self._lock = threading.RLock()
        # The user's file system may have been made in a parent process, and a connection does not tell.
        self._fs = None if fs is None or has_connection(fs) or _is_inherited(fs) else fs
        self._must_reconnect = False
        self._links: Links | None = None
        reset_after_fork(self, FsspecStore._leave_connections)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._url, self._given, self._options), {"was_let_in": self.was_let_in}

    def _leave_connections(self) -> None:
        leave_to_parent((self._fs, self._links))
        self._fs, self._links, self._lock = None, None, threading.RLock()

    @property
    def fs(self) -> Any:
        with self._lock:
            if self._fs is None:
                self._fs = self._connected()
            return self._fs

    def _connected(self) -> Any:
        try:
            with standard_errors():
                return self._make_fs(dict(self._options)) if self._given is None else _remade(self._given)
        except PermissionError as error:
            detail = self.scrub(str(error), self._url)
        problem = f"Access denied ({detail}). Check the credentials, for example in storage_options"
        raise PermissionError(errno.EACCES, problem, redacted_chain(self._url))

    def _make_fs(self, options: dict[str, Any]) -> Any:
        protocol = protocol_of(self._url)
        package = _PACKAGES.get(protocol, "")
        packages, purpose = f"fsspec {package}", f"Reading {protocol}:// URLs"
        core = require_extra("fsspec.core", packages, purpose)
        if package == "s3fs" and "::" not in self._url:
            options["config_kwargs"] = {
                "max_pool_connections": IO_EXECUTOR.limit,
                "retries": {"total_max_attempts": 1},  # They would multiply with ours.
                **options.get("config_kwargs", {}),
            }
        try:
            return core.url_to_fs(server_of(self._url) if protocol in CONNECTED else self._url, **options)[0]
        except ImportError as error:
            if not package:
                raise
            raise missing_extra(package, package, purpose) from error

    @cached_property
    def can_rename(self) -> bool:
        """Whether folders are real and a move is atomic. Otherwise a move copies, if it works at all."""
        return _OBJECT_STORES.isdisjoint(protocols_of(self.fs))

    @cached_property
    def exact_versions(self) -> bool:
        return not any(map(has_connection, layers_of(self.fs)))  # SFTP and FTP give only a time, in seconds.

    @cached_property
    def can_overlap(self) -> bool:
        """Whether calls may run at the same time. If not, `attempt` makes every thread wait its turn."""
        return session_of(self.fs) is None

    def inner(self, location: Location) -> str:
        """Return the path as the file system knows it."""
        path = location.path
        if protocol_of(path) in CONNECTED:  # fsspec would take a "?" for the start of a query.
            return "/" + path_of(path).strip("/")
        # The root of a mapper is the one public way to ask a file system for this.
        return str(self.fs.get_mapper(path.rpartition("::")[2] if is_chained(path) else path).root)

    def scrub(self, text: str, url: str) -> str:
        return scrub(text, url, [self._options, getattr(self._given, "storage_options", None)])

    def _reconnect(self) -> None:
        """Make the file system again, which looks for credentials afresh."""
        for layer in layers_of(self.fs):
            layer.clear_instance_cache()
        self._fs, self._links, self._must_reconnect = self._connected(), None, False

    @contextlib.contextmanager
    def logged_in(self) -> Iterator[Any]:
        """Give the file system, and turn a loss of its credentials into an error that is retried."""
        fs = self.fs
        try:
            yield fs
        except Exception as error:
            if type(error) is OSError and error.errno is None and "gs" in protocols_of(layers_of(fs)[-1]):
                raise PermissionError(str(error)) from None  # How gcsfs reports a 403.
            if not (outage := token_outage(error)) and not (self.was_let_in and is_lapse(error)):
                raise
            with self._lock, contextlib.suppress(Exception):  # If this fails, the old one may yet recover.
                if not outage and self._fs is fs:
                    self._reconnect()
            raise ConnectionError(f"the credentials could not be renewed: {outage or error}") from None

    def note_success(self) -> None:
        if not self.was_let_in:  # gcsfs goes on without credentials if it finds none.
            self.was_let_in = getattr(getattr(self._fs, "credentials", None), "method", None) != "anon"

    def attempt(self, location: Location, request: Callable[[Any, str], _T]) -> _T:
        """Call `request(fs, path)` once. Every use of the file system for I/O goes through here."""
        if self.can_overlap:
            with self.logged_in() as fs:
                return request(fs, self.inner(location))
        with self._lock:
            if self._must_reconnect:
                self._reconnect()
        fs, path = self.fs, self.inner(location)
        with exclusive(session := session_of(fs)), self.logged_in():
            try:
                with standard_errors(session):
                    return request(fs, path)
            except (FileNotFoundError, IsADirectoryError, PermissionError, ValueError):
                raise
            except BaseException:  # The connection is lost, or was left in the middle of an answer.
                self._must_reconnect = has_connection(session)
                raise

    def _forget_listings(self, fs: Any) -> None:
        fs.invalidate_cache()  # Given a path, some file systems keep the listing of its folder.

    def call(self, location: Location, request: Callable[[Any, str], _T]) -> _T:
        """Call `request(fs, path)` with retries, and without fsspec's cache of listings."""

        def uncached(fs: Any, path: str) -> _T:
            self._forget_listings(fs)
            return request(fs, path)

        self.connect()
        return retrying(location, lambda: self.attempt(location, uncached))

    def describe(self, location: Location, fs: Any, path: str) -> Mapping[str, Any]:
        """Return fsspec's `info`, as it is now."""
        self._forget_listings(fs)
        entry: Mapping[str, Any] = fs.info(path)
        return entry

    def file_info(self, entry: Mapping[str, Any]) -> FileInfo:
        """Convert fsspec's `info`, or an entry of its listings."""
        name = next((name for name in _VERSIONS if entry.get(name)), "")
        version = quoted(str(entry[name])) if name.lower() == "etag" else entry.get(name)
        return FileInfo(int(entry["size"] or 0), version_of(version))

    def connect(self) -> None:
        self.fs  # noqa: B018

    def prepare_for_exit(self) -> None:
        # The event loop resolves host names on a thread pool.
        import_late("fsspec.asyn").get_loop().set_default_executor(_InlineExecutor())

    def open(self, location: Location, links: Links | None = None) -> File:
        """Without `links` this may connect the file system, which must not happen on the event loop."""
        links = links or self._links
        if links is None:
            links = links_for(self.fs)
            if links.usable:
                require_extra("aiohttp", "aiohttp", "Reading remote files")
                import_late("tfd._storage.remote.http")
            self._links = links
        if not links.usable:
            return ObjectFile(self, location)
        from tfd._storage.remote.http import HttpFile

        return HttpFile(self, location, links)

    async def open_async(self, location: Location) -> File:
        if links := self._links:
            return self.open(location, links)
        return await run_on_thread(self.open, location, executor=Links.executor)

    def stat(self, location: Location) -> FileInfo:
        with self.open(location) as file:
            return FileInfo(file.size or 0, file.version)

    def version_of_copy(self, location: Location) -> int | None:
        """Return the time of the local copy that fsspec reads in place of a file, if it keeps one."""

        def request(fs: Any, path: str) -> int:
            with fs.open(path) as copy:
                return os.fstat(copy.fileno()).st_mtime_ns

        return self.call(location, request) if protocols_of(self.fs) & {"simplecache", "filecache"} else None

    def kind(self, location: Location) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            entry = self.call(location, lambda fs, path: fs.info(path))
            return "directory" if entry["type"] == "directory" else "file"
        return None

    @property
    def _lists_by_prefix(self) -> bool:
        """Whether one listing has all the folders below, as in object storage."""
        return self.can_list and not self.can_rename

    def list(self, folder: Location, recursive: bool = False) -> Listing:
        def request(fs: Any, path: str) -> Any:
            if recursive and not self._lists_by_prefix:
                found = _walk(fs, path.rstrip("/"), "**")
                return {name: info for name, info in found.items() if info["type"] != "directory"}
            if recursive:
                return fs.find(path, detail=True)
            return {info["name"]: info for info in fs.ls(path, detail=True)}

        return self._listing(folder, self.inner(folder).rstrip("/"), self.call(folder, request))

    def glob(self, pattern: Location) -> Listing:
        fixed = WILDCARD.split(self.inner(pattern))[0].rpartition("/")[0]

        def request(fs: Any, path: str) -> Any:
            if self._lists_by_prefix or split_query(path)[1]:
                return fs.glob(path, detail=True)
            return _walk(fs, fixed, path[len(fixed) :].lstrip("/"))

        with contextlib.suppress(FileNotFoundError):
            return self._listing(pattern, fixed, self.call(pattern, request))
        return Listing()

    def _listing(self, asked: Location, fixed: str, found: Mapping[str, Mapping[str, Any]]) -> Listing:
        """Spell fsspec's names as `asked` is spelled. `fixed` is the start that they share with its path."""
        inner, spelled = self.inner(asked), split_query(asked.path)[0].rstrip("/")
        start = spelled[: len(spelled) - len(split_query(inner)[0].rstrip("/")) + len(fixed)]
        listing, asked_for = Listing(), inner[len(fixed) :].split("/")
        # Other file systems may give a file another version in a listing than in its `info`.
        has_versions = self.can_list and protocols_of(layers_of(self.fs)[-1]) & (_OBJECT_STORES | CONNECTED)
        if not self.can_list:  # A page may link to a file as `./name`.
            found = {name.replace("/./", "/"): info for name, info in found.items()}
        for name, info in found.items():
            rest = name[len(fixed) :]
            if not name.startswith(fixed) or any(is_hidden(part, asked_for) for part in rest.split("/")):
                continue
            location = asked.with_path(start + rest if inner else f"{start}/{rest.lstrip('/')}")
            if info["type"] == "directory":
                listing.folders.append(location)
            elif not name.endswith("/"):
                listing.files.append(location)
                if has_versions and info.get("size") is not None:
                    location.info, location.just_listed = self.file_info(info), True
        return listing

    def put(self, source: str, location: Location, replace: bool = True) -> None:
        if replace and not self.can_rename:
            return self._upload(source, location)
        if not replace and self._is_taken(location):  # This spares the upload.
            published = False
        elif self.can_rename:
            published = self._put_by_rename(source, location, replace) or _holds(location, source)
        else:
            published = self._upload_if_absent(source, location) or _holds(location, source)
        if not published:
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST), location.text)

    def _is_taken(self, location: Location) -> bool:
        try:
            return location.is_file()
        except PermissionError:  # Without the right to list, S3 says this of a name that is free.
            if self._condition():
                return False
            raise

    def _condition(self) -> dict[str, Any]:
        """Return the arguments that make an upload conditional, if the service has any."""
        return dict(_ONLY_IF_ABSENT[name] for name in protocols_of(self.fs) & _ONLY_IF_ABSENT.keys())

    def _upload_if_absent(self, source: str, location: Location) -> bool:
        """Upload a file, and return False if its name is taken by then."""

        def request(fs: Any, path: str) -> bool | None:
            try:
                self._put_file(fs, source, path, **condition)
            except OSError as error:
                if isinstance(error, FileExistsError) or status_of(error) == 412:
                    return False
                if status_of(error) == 409:
                    raise ConnectionError("another write to this name is under way") from None
                if status_of(error) == 501:  # Some S3 servers take no conditions.
                    return None
                raise
            return True

        condition = self._condition()
        if condition and (created := self.call(location, request)) is not None:
            return created
        if condition and location.is_file():
            return False
        self._upload(source, location)
        return True

    def _put_by_rename(self, source: str, location: Location, replace: bool) -> bool:
        """Upload a file under a hidden name and rename it. Returns False if it may not take the name."""
        hidden = location.sibling(temp_name(location.name))

        def rename(fs: Any, path: str) -> bool:
            if replace or "sftp" not in protocols_of(fs):
                if not replace and fs.exists(path):
                    return False
                fs.mv(self.inner(hidden), path)
                return True
            try:
                fs.ftp.rename(self.inner(hidden), path)  # Unlike `mv`, SFTP's own rename never replaces.
            except OSError:
                if fs.exists(path):
                    return False
                raise
            return True

        self.call(location, lambda fs, path: fs.makedirs(posixpath.dirname(path), exist_ok=True))
        renamed = False
        try:
            self._upload(source, hidden)
            return (renamed := self.call(location, rename))
        finally:
            if not renamed:
                with contextlib.suppress(OSError):
                    self.remove(hidden)

    def _upload(self, source: str, location: Location) -> None:
        self.call(location, lambda fs, path: self._put_file(fs, source, path))

    def _put_file(self, fs: Any, source: str, path: str, **options: Any) -> None:
        if type(fs).__module__ == "s3fs.core":
            repeat_failed_parts(fs)
        fs.put_file(source, path, **options)

    def move(self, source: Location, target: Location) -> None:
        if self.can_rename:
            self.call(target, lambda fs, path: fs.mv(self.inner(source), path))
        else:  # `mv` would take a name with brackets for a glob.
            self._copy(source, target)
            self.remove(source)

    def _copy(self, source: Location, target: Location) -> None:
        """Copy a file on the server, and return only when the copy is whole."""
        self.call(target, lambda fs, path: fs.cp_file(self.inner(source), path))

    def remove(self, location: Location) -> None:
        def request(fs: Any, path: str) -> None:
            if "ftp" not in protocols_of(fs) or fs.exists(path):  # FTP has one code for missing and denied.
                fs.rm_file(path)

        with contextlib.suppress(FileNotFoundError):  # An earlier try may have removed it.
            self.call(location, request)

    def remove_folder(self, location: Location) -> None:
        if self.can_rename:
            self.call(location, lambda fs, path: fs.rmdir(path))

    def executor_for(self, locations: Sequence[Location]) -> Executor | int:
        return IO_EXECUTOR if self.can_overlap else 0
