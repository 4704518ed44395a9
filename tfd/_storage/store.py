"""The storage interface: a `Store` holds files, and a `Location` names one of them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from tfd import _core
from tfd._core import IoCounter
from tfd._storage.urls import path_of, redacted, scrub, split_query
from tfd._util.loop import run_on_thread
from tfd._util.resources import Closing
from tfd._util.threads import Executor, ordered_map

WILDCARD = re.compile(r"[*?[]")

IO_EXECUTOR = Executor(96)  # For calls that block on storage, whichever reader they are for.

_MOST_REQUESTS = 256

TEMP_SUFFIX = ".tfd-tmp"


def most_requests() -> int:
    """Return how many HTTP requests a process keeps in flight. Each takes a descriptor."""
    return min(_MOST_REQUESTS, _core.descriptor_limit())


def temp_name(name: str, suffix: str = TEMP_SUFFIX) -> str:
    """Make a new hidden name from a file's name, within the 255 bytes that file systems allow."""
    return f".{os.fsencode(name)[:200].decode(errors='ignore')}.{os.urandom(6).hex()}{suffix}"


class FileInfo(NamedTuple):
    """What a store says about a file without reading it."""

    size: int
    version: int  # The mtime in nanoseconds, or a hash of the ETag. 0 if there is neither.
    inode: int = 0
    ctime: int = 0


@dataclass
class Listing:
    """What a folder holds, or a glob matches."""

    files: list[Location] = field(default_factory=list)
    irregular: list[Location] = field(default_factory=list)  # Broken links, and pipes that a glob matches.
    folders: list[Location] = field(default_factory=list)  # Those that were not entered.
    unreadable: list[str] = field(default_factory=list)  # Folders, each with the reason.
    has_links: bool = False


def is_hidden(name: str, spelled: Container[str] = ()) -> bool:
    """Return whether listings skip this name, as they do unless a glob has `spelled` it out.

    Spark and Hadoop keep unfinished output in `_temporary`, and Beam in `beam-temp-*`.
    """
    hidden = name.startswith((".", "beam-temp-")) or name in ("_temporary", "lost+found")
    return hidden and name not in spelled


class File(Closing):
    """An open file. One whose `size` is None can only be read in order."""

    path: str  # For messages, so without credentials.
    size: int | None
    version: int = 0
    version_read: int | None = None  # The version that the latest read gave, if its response told.
    head = b""  # Its first bytes, if they came with its size.
    counter: IoCounter | None = None

    def count(self, requests: int, size: int) -> None:
        """Count requests, repeated ones too, and the bytes received."""
        if self.counter is not None:
            self.counter.add(requests, size)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill some of `buffer`, and return how much: 0 only at the end.

        Unless the file is local, this is for one thread at a time. To read in order, use a `Window`.
        """
        raise NotImplementedError

    def read_range(self, buffer: memoryview, offset: int) -> int:
        """Fill `buffer` unless the file ends first, with no reading ahead. Returns how much was filled."""
        filled = 0
        while filled < len(buffer) and (got := self.read_into(buffer[filled:], offset + filled)):
            filled += got
        self.count(1, filled)
        return filled

    async def fetch_range(self, buffer: memoryview, offset: int) -> int:
        """`read_range`, for a coroutine."""
        return await run_on_thread(self.read_range, buffer, offset)

    async def fetch_size(self) -> None:
        """Ask for `size` and `version`, for a coroutine."""
        await run_on_thread(getattr, self, "size")

    def blocks(self) -> tuple[int, int] | None:
        """Return the size and number of the blocks to prefetch, if reads wait for a server."""
        return None

    async def fetch_block(self, buffer: memoryview, offset: int) -> int:
        """Fill a block from the version that was opened. 0 leaves the rest to `read_into`."""
        return await run_on_thread(self.read_into, buffer, offset)

    def read_at(self, offset: int, size: int) -> bytes:
        """Return `size` bytes, or as many as there are."""
        buffer = np.empty(max(0, size), np.uint8).data
        return bytes(buffer[: self.read_range(buffer, offset)])


class Store(Protocol):
    """A back end. It pickles, works after a fork, and raises the standard kinds of `OSError`.

    Code that needs to know what a store can do reads these fields, and never asks which store it is.
    """

    is_mounted: bool  # Its paths are the operating system's, so files can be mapped, locked and synced.
    can_list: bool  # Otherwise it cannot move files either, and `kind` goes by the name.
    is_default: bool  # Another library can open its paths, without our options or the user's file system.
    exact_versions: bool  # Equal versions prove equal content. An mtime is too coarse, and can be reset.
    was_let_in: bool = False  # A request has worked, here or in the process that the store came from.
    request_bytes: int  # A read of this size costs about as much as the smallest one.

    def connect(self) -> None:
        """Raise now if a package is missing or an option is wrong. Other calls do it when they need to."""
        return

    def prepare_for_exit(self) -> None:
        """Keep requests working in an exit handler, where Python's thread pools take no more tasks."""
        return

    def note_success(self) -> None:
        """Learn that a request has worked, so that a later loss of the credentials is worth waiting out."""
        return

    def scrub(self, text: str, url: str) -> str:
        """Take credentials out of another library's message about a file."""
        return scrub(text)

    def open(self, location: Location) -> File: ...

    async def open_async(self, location: Location) -> File:
        """`open`, for a coroutine."""
        return self.open(location)

    def read_ranges(self, location: Location, ranges: Sequence[tuple[int, int]]) -> Sequence[bytes]:
        """Read a few small ranges, each an offset and a size, of a file that is not open."""
        with self.open(location) as file:
            return [file.read_at(offset, size) for offset, size in ranges]

    def stat(self, location: Location) -> FileInfo: ...

    def kind(self, location: Location) -> str | None:
        """Return "file", "directory", "other" for a pipe or a device, or None if nothing is there."""

    def list(self, folder: Location, recursive: bool = False) -> Listing: ...

    def glob(self, pattern: Location) -> Listing: ...

    def put(self, source: str, location: Location, replace: bool = True) -> None:
        """Publish a finished local file whole. Unless `replace`, a name that is taken is FileExistsError."""

    def move(self, source: Location, target: Location) -> None: ...

    def remove(self, location: Location) -> None: ...

    def make_folder(self, location: Location) -> None:
        """Make a folder and those above it, where `put` does not."""
        return

    def remove_folder(self, location: Location) -> None:
        """Remove an empty folder, where folders are real."""

    def executor_for(self, locations: Sequence[Location]) -> Executor | int:
        """Return where to make a request for each of these files. 0 is the calling thread, one by one."""


class Location:
    """A store and a path in it. It prints, compares and sorts as `text`, which holds no credentials.

    It is no `str` and no path, so that it cannot reach a user, or a call that is only right for local files,
    by accident.
    """

    __slots__ = ("info", "just_listed", "path", "store", "text")

    def __init__(self, store: Store, path: str) -> None:
        self.store = store
        self.path = path
        self.text = path if store.is_mounted else redacted(path)
        self.info: FileInfo | None = None  # From the latest listing or `stat_many`.
        self.just_listed = False

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return repr(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self.text == other.text

    def __lt__(self, other: Location) -> bool:
        return self.text < other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Location, (self.store, self.path)

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def folder(self) -> str:
        """The text before the name, with its final slash."""
        return self.text[: self.text.rfind("/") + 1]

    @property
    def local_path(self) -> str | None:
        """The path that the operating system can open, if there is one."""
        return self.path if self.store.is_mounted else None

    @property
    def is_pattern(self) -> bool:
        """Whether the path has a wildcard. The brackets of an IPv6 address are none."""
        path = self.text if self.store.is_mounted else path_of(self.text)
        return "*" in path or "?" in path or "[" in path  # Far quicker than WILDCARD, for long lists.

    def absolute(self) -> Location:
        """Return the same file under a path that does not depend on the working directory."""
        path = self.local_path
        if path is None or (path[:1] == "/" and "/." not in path and "//" not in path and path[-1] != "/"):
            return self  # As most are, and `abspath` is slow.
        # Dropping ".." by its text would name another file if a symbolic link comes before it.
        if "../" in path:
            return self.with_path(os.path.join(os.path.realpath(os.path.dirname(path)), self.name))
        return self.with_path(os.path.abspath(path))

    def resolved(self) -> Location:
        """Return the file that symbolic links lead to."""
        return self.with_path(os.path.realpath(self.path)) if self.store.is_mounted else self

    def with_path(self, path: str) -> Location:
        """Return another location in the same store."""
        return Location(self.store, path)

    def sibling(self, name: str) -> Location:
        """Return a file in the same folder. A query is kept, since it may be a token for the whole folder."""
        path, query = split_query(self.path)
        return self.with_path(path[: path.rfind("/") + 1] + name + query)

    def child(self, name: str) -> Location:
        """Return a file in this folder."""
        path, query = split_query(self.path)
        return self.with_path(os.path.join(path, name) + query)

    def open(self, counter: IoCounter | None = None) -> File:
        file = self.store.open(self)
        file.counter = counter
        return file

    def stat(self) -> FileInfo:
        return self.store.stat(self)

    def kind(self) -> str | None:
        return self.store.kind(self)

    def is_file(self) -> bool:
        """Ask the store whether this is a file. Unlike `kind`, it never goes by the name alone."""
        if self.store.is_mounted:
            return self.kind() == "file"
        try:
            self.stat()
        except (FileNotFoundError, IsADirectoryError):
            return False
        return True

    def is_local_file(self) -> bool:
        """Return whether this is a regular file that can be read without a request."""
        return self.store.is_mounted and self.is_file()

    @contextlib.contextmanager
    def optional(self) -> Iterator[None]:
        """Leave a `with` block quietly if this file, which the reader can do without, seems to be absent.

        S3 answers 403 for a missing key when the caller may not list the bucket, and some servers answer 400.
        A server that fails or cannot be reached is still an error.
        """
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            is_refusal = isinstance(error, PermissionError) or type(error) is OSError
            if self.store.is_mounted or not is_refusal:
                raise

    def is_same_file(self, other: Location) -> bool:
        """Return whether both name one file, perhaps through a link."""
        with contextlib.suppress(OSError):
            if self.store.is_mounted and other.store.is_mounted and os.path.samefile(self.path, other.path):
                return True
        return self == other

    def is_pipe(self) -> bool:
        """Return whether this is a pipe or a device, whose content a read uses up."""
        return self.store.is_mounted and self.kind() == "other"

    def remove(self) -> None:
        self.store.remove(self)


def executor_for(locations: Sequence[Location]) -> Executor | int:
    """Return where to make a request for each of these files: on threads, if requests wait."""
    return locations[0].store.executor_for(locations) if len(locations) > 1 else 0


def stat_many(locations: Sequence[Location]) -> list[FileInfo]:
    """Stat many files, and leave each result in its location's `info`. A fresh listing spares the request."""

    async def fetch(location: Location) -> FileInfo:
        with await location.store.open_async(location) as file:
            await file.fetch_size()
            return FileInfo(file.size or 0, file.version)

    unknown = [location for location in locations if location.info is None or not location.just_listed]
    executor = executor_for(unknown)
    ask: Any = fetch if executor and not any(each.store.is_mounted for each in unknown) else Location.stat
    for location, info in zip(unknown, ordered_map(ask, unknown, executor, 4 * _MOST_REQUESTS), strict=True):
        location.info = info
    for location in locations:
        location.just_listed = False
    return [cast(FileInfo, location.info) for location in locations]
