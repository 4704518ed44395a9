"""The one loop that finds, fetches or builds a file derived from the data: the index, or a companion."""

from __future__ import annotations

import contextlib
import enum
import errno
import logging
import os
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from tfd import _core
from tfd._index import published
from tfd._index.config import IndexConfig, cached_copy
from tfd._index.container import Container, ForeignFile
from tfd._index.lock import try_lock
from tfd._storage.store import Location, temp_name
from tfd._util.machine import is_local_disk
from tfd.errors import InputError, StaleIndexError

_File = TypeVar("_File", bound=Container)

_NO_WRITING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTSUP)

_log = logging.getLogger("tfd")


class Flaw(enum.IntEnum):
    """Why a file cannot be used. An error reports the highest."""

    ABSENT = enum.auto()
    OTHER_FILES = enum.auto()
    OTHER_KEY = enum.auto()
    DAMAGED = enum.auto()
    STALE = enum.auto()


class Unusable(NamedTuple):
    flaw: Flaw
    problem: str = ""
    replaceable: bool = True


class DerivedFile(Generic[_File]):
    """Where a file may be. A subclass says how to load, check and write it."""

    advice = "Set TFD_CACHE_DIR to a writable folder"  # For when none of the paths can be written.

    def __init__(
        self, config: IndexConfig, paths: list[str], read_only: list[str], urls: list[Location]
    ) -> None:
        """`paths` are tried in order, and include the cached copies of `urls`. `read_only` are not built."""
        self.config, self.paths, self.read_only = config, paths, read_only
        self.unfetched = {cached_copy(url): url for url in urls}
        self.fetched = self.built = False

    def load(self, path: str) -> _File | Unusable:
        """Open a file, if it is the one that is wanted."""
        raise NotImplementedError

    def staleness(self, file: _File) -> str | None:
        """Return why the file no longer describes the data, or None if it does."""
        raise NotImplementedError

    def write(self, path: str, force: bool) -> None:
        raise NotImplementedError

    def without_building(self, found: dict[str, Unusable], verify: bool) -> _File:
        """Under `build="never"`, with no usable file at these paths: get one another way, or raise."""
        raise NotImplementedError

    def find(self, verify: bool = False, force: bool = False) -> _File | dict[str, Unusable]:
        """Return a fresh file that is here or published, or else what is at each path."""
        while True:
            found: dict[str, Unusable] = {}
            for path in self.paths:
                if not isinstance(file := self.inspect(path, verify, force), Unusable):
                    return file
                found[path] = file
            if force or not self.unfetched:
                return found
            copy = next(iter(self.unfetched))
            published.fetch(
                self.unfetched.pop(copy), damaged=partial(self._is_damaged, copy, found.get(copy))
            )
            self.fetched = True

    def open(self, verify: bool = False, force: bool = False) -> _File:
        """Return a fresh file. `verify` checks every block now, not on first use. `force` always builds."""
        verify = verify and not force
        while isinstance(found := self.find(verify, force), dict):
            if self.config.build == "never" and not force:
                return self.without_building(found, verify)
            paths = [path for path in found if found[path].replaceable and path not in self.read_only]
            if built := self._build_at_first(paths, verify, force):
                return built
        return found

    def inspect(self, path: str, verify: bool = False, force: bool = False) -> _File | Unusable:
        """Judge what is at a path. With `force`, any file that is ours counts as stale."""
        try:
            if isinstance(file := self.load(path), Unusable):
                return file
            if verify and not file.is_valid():
                raise _core.IndexFault("a block fails its checksum")
            problem = "it is to be built again" if force else self.staleness(file)
            return Unusable(Flaw.STALE, problem) if problem else file
        except _core.IndexFault:
            return Unusable(Flaw.DAMAGED, f"{path} is damaged")
        except ForeignFile as error:
            if path == self.config.index_file:
                raise InputError(
                    f"Cannot use {path} as the index: {error}. Give another index_file."
                ) from None
            return Unusable(Flaw.ABSENT, replaceable=False)
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            unreadable = isinstance(error, PermissionError)
            if error.filename != path or (unreadable and path == self.config.index_file):
                raise
            return Unusable(Flaw.ABSENT, replaceable=not unreadable)

    def may_replace(self, path: str, verify: bool = False, force: bool = True) -> bool:
        return isinstance(found := self.inspect(path, verify, force), Unusable) and found.replaceable

    def _is_damaged(self, path: str, found: Unusable | None) -> bool:
        """Return whether a file that was damaged still is. Another process may have replaced it."""
        return (
            found is not None
            and found.flaw is Flaw.DAMAGED
            and self.inspect(path, verify=True, force=True) == found
        )

    def _build_at_first(self, paths: list[str], verify: bool, force: bool) -> _File | None:
        """Build at the first path that can be written. None means that another process got there first."""
        config, refusal = self.config, OSError(errno.EEXIST, os.strerror(errno.EEXIST))
        for path in paths:
            folder = os.path.join(os.path.dirname(path), "")
            try:
                if folder != config.paths[0].folder:
                    os.makedirs(folder, exist_ok=True)
                if not is_local_disk(folder):
                    _require_rewrite_and_rename(folder)
                with try_lock(path) as held:
                    return self._build(path, verify, force) if held else None
            except OSError as error:
                is_of_data = error.filename in config.texts
                if is_of_data and config.trusted and error.errno == errno.ENOENT:
                    raise StaleIndexError(
                        f"{error.filename} was removed after this dataset was opened. Open the dataset again."
                    ) from None
                if is_of_data or error.errno not in _NO_WRITING:
                    raise
                refusal = error
        message = f"Cannot write the index ({refusal.strerror}). {self.advice}"
        raise OSError(refusal.errno, message, self.paths[0])

    def _build(self, path: str, verify: bool, force: bool) -> _File | None:
        if not self.may_replace(path, verify, force):
            return None  # Another process has written it since it was inspected.
        _log.info("building %s", path)
        try:
            self.write(path, force)
            file = self.load(path)
        except FileNotFoundError as error:
            if error.filename != path:
                raise
            return None  # Another process has superseded it, or took its temporary file for a dead builder's.
        self.built = True
        return None if isinstance(file, Unusable) else file


def _require_rewrite_and_rename(folder: str) -> None:
    """Try both on a small file, before a lock or a scan depends on them. Mountpoint for S3 has neither."""
    first, second = (folder + temp_name("probe") for _ in range(2))
    try:
        with open(first, "xb", buffering=0) as file:
            for _ in range(2):
                os.pwrite(file.fileno(), b"\0", 0)
        os.replace(first, second)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOSYS, errno.EXDEV, errno.ESPIPE):
            raise OSError(errno.ENOTSUP, "the mount cannot rewrite or rename files", folder) from None
        raise
    finally:
        for path in (first, second):
            with contextlib.suppress(OSError):
                os.unlink(path)
