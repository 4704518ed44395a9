"""Opens a URL: a file, a command, or something remote."""

from __future__ import annotations

import functools
import io
import os
import re
import shlex
import shutil
import sys
import urllib.parse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, cast

from tfd._storage.atomic import AtomicFile
from tfd._storage.commands import Command, CommandFile, CommandWriter
from tfd._storage.local import LocalFile
from tfd._storage.locate import locate
from tfd._storage.store import File, Location
from tfd._storage.urls import masked, redacted_chain
from tfd._storage.window import FileStream
from tfd._util.checks import check_choice
from tfd.errors import InputError
from tfd.wds._secure import refuse_if_secure

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

# Openers of the caller's own, by scheme. Each is called as `opener(url, mode, bufsize)`.
gopen_schemes: dict[str, Callable[..., Any]] = {}

_CURL_SCHEMES = ("sftp", "ftps", "scp")
_CURL = ("curl", "--fail", "--silent", "--show-error", "--globoff", "--connect-timeout", "30")
_CURL_STALL = ("--speed-limit", "1", "--speed-time", "120")
_CURL_TRANSIENT = (7, 18, 28, 52, 55, 56)  # No connection, a short transfer, a timeout, a lost connection.
_BROKEN_PIPE = 141


class Shard(NamedTuple):
    file: File
    local_path: str | None
    reopen: Callable[[], File] | None  # None for a stream that can be read only once.


class StreamFile(File):
    """Anything with a `read` method."""

    size = None

    def __init__(self, path: str, stream: Any, owned: bool = True) -> None:
        self.path = path
        self._stream, self._owned = stream, owned

    def read_into(self, buffer: memoryview, offset: int) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if self._owned:
            self._stream.close()


class _Reader(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self.name = file.path
        self._stream = FileStream(file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        got = self._stream.read_into(memoryview(buffer).cast("B"))
        if self._stream.failure is not None:
            raise OSError(f"{self.name}: {self._stream.failure.what}")
        return got

    def close(self) -> None:
        self._stream.close()
        super().close()


class _Upload(io.RawIOBase):
    """Closing publishes it. An exception inside `with` discards it."""

    def __init__(self, target: AtomicFile) -> None:
        self.name, self._target = target.path, target

    def writable(self) -> bool:
        return True

    def write(self, data: ReadableBuffer, /) -> int:
        return self._target.file.write(data)

    def close(self) -> None:
        super().close()
        self._target.commit()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self._target.discard()
        self.close()


def sample_url(url: str) -> str:
    """A shard's `__url__`: without credentials, but with a `?` or `@` that is part of an object's name."""
    is_custom = _scheme(url) in ("pipe", "htgs", *gopen_schemes)
    return masked(str(url)) if is_custom else redacted_chain(str(url))


def _scheme(url: str) -> str:
    """Empty for a path, which may have a colon in it."""
    found = re.match(r"([a-zA-Z][a-zA-Z0-9+.-]*):(//|:\w+:)?", url)
    if found is None or not (found[2] or found[1] in ("pipe", "file", *gopen_schemes)):
        return ""
    return found[1].lower() if found[1].lower() != "pipe" else found[1]


def _rewritten(url: str) -> str:
    for rule in filter(None, os.environ.get("GOPEN_REWRITE", "").split(";")):
        refuse_if_secure("GOPEN_REWRITE")
        pattern, equals, start = rule.partition("=")
        if not equals:
            raise InputError(f"GOPEN_REWRITE has the rule {masked(rule)!r}. Write it as PREFIX=REPLACEMENT.")
        if found := re.match(pattern, url):
            rest = url[found.end() :]
            if start.startswith("pipe:") and not url.startswith("pipe:"):
                return start + shlex.quote(rest)
            if (start + rest).startswith("pipe:") and not url.startswith("pipe:"):
                raise InputError(
                    f"GOPEN_REWRITE would turn {masked(url)} into a command. Change {masked(rule)!r}."
                )
            return start + rest
    return url


def local_path_of(url: str) -> str | None:
    if (scheme := _scheme(url)) == "file":
        path = re.sub(r"(?i)^file:(//(localhost(?=/))?)?", "", url)
        return path if os.path.exists(path) else urllib.parse.unquote(re.split("[?#]", path)[0])
    return None if scheme else url


def is_local(url: str | Location) -> bool:
    return not isinstance(url, Location) and local_path_of(_rewritten(url)) is not None


def _shell(line: str) -> Command:
    # With pipefail, a failure early in a pipeline is not hidden by the success of its last program.
    bash = shutil.which("bash")
    shell = [bash, "--posix", "-o", "pipefail"] if bash else ["/bin/sh"]
    return Command([*shell, "-c", line], successes=(0, _BROKEN_PIPE))


def _curl(url: str, scheme: str) -> Command:
    argv = [*_CURL, *_CURL_STALL, "--url", url]

    def argv_from(offset: int) -> list[str]:
        return [*argv, "--continue-at", str(offset)]

    ranges = scheme != "scp"
    return Command(argv, repeatable=True, transient=_CURL_TRANSIENT, argv_from=argv_from if ranges else None)


def _command(url: str, writing: bool, storage_options: dict[str, Any] | None) -> Command | None:
    """The program that serves a URL, or None if fsspec does. No URL here can be taken for an option."""
    scheme = _scheme(url)
    if scheme == "pipe":
        refuse_if_secure("pipe: URLs")
        return _shell(url.removeprefix("pipe:"))
    if scheme == "ais" or scheme in os.environ.get("USE_AIS_FOR", "").split(":"):
        return Command(["ais", "put", "-", url] if writing else ["ais", "get", url, "-"], repeatable=True)
    if storage_options:
        return None
    if scheme == "gs" and shutil.which("gsutil"):
        return Command(
            ["gsutil", "cp", "-", url] if writing else ["gsutil", "cat", url],
            repeatable=True,
            argv_from=lambda offset: ["gsutil", "cat", "-r", f"{offset}-", url],
        )
    if writing and scheme in ("http", "https", *_CURL_SCHEMES):
        return Command([*_CURL, "--upload-file", "-", "--url", url])
    return _curl(url, scheme) if scheme in _CURL_SCHEMES else None


def fsspec_target(url: str, storage_options: dict[str, Any] | None) -> str | None:
    """The URL that `gopen` would write through fsspec. None if something else would write it."""
    url = _rewritten(url)
    other = _scheme(url) in gopen_schemes or local_path_of(url) is not None
    return None if other or _command(url, True, storage_options) else url


def _open(url: str, storage_options: dict[str, Any] | None) -> File:
    if opener := gopen_schemes.get(_scheme(url)):
        return StreamFile(masked(url), opener(url, "rb", io.DEFAULT_BUFFER_SIZE))
    if (path := local_path_of(url)) is not None:
        return LocalFile(path)
    if command := _command(url, False, storage_options):
        return CommandFile(masked(url), command)
    return locate(re.sub("^htgs://", "https://storage.googleapis.com/", url), options=storage_options).open()


def open_shard(url: str | Location, storage_options: dict[str, Any] | None = None) -> Shard:
    if url == "-":
        return Shard(StreamFile("standard input", sys.stdin.buffer, owned=False), None, None)
    if isinstance(url, Location):  # It has its file system already.
        return Shard(url.open(), None, url.open)
    reopen = functools.partial(_open, _rewritten(url), storage_options)
    file = reopen()
    if isinstance(file, LocalFile):
        return Shard(file, file.path, None if file.size is None else reopen)
    return Shard(file, None, reopen)


def gopen(
    url: str | os.PathLike[str],
    mode: str = "rb",
    bufsize: int = 8192,
    *,
    storage_options: dict[str, Any] | None = None,
) -> BinaryIO:
    """Open a path or URL for reading ("rb") or writing ("wb"). "-" is standard input or output.

    A command that fails raises OSError: from the read that meets its end, or from a write or `close`.
    """
    check_choice("mode", mode, "rb", "wb")
    url = os.fspath(url)
    if url == "-":
        return sys.stdin.buffer if mode == "rb" else sys.stdout.buffer
    url = _rewritten(url)
    if opener := gopen_schemes.get(_scheme(url)):
        return cast(BinaryIO, opener(url, mode, bufsize))
    if (path := local_path_of(url)) is not None:
        refuse_if_secure("opening local files with gopen")
        return cast(BinaryIO, open(path, mode))
    if mode == "rb":
        return io.BufferedReader(_Reader(_open(url, storage_options)), max(bufsize, io.DEFAULT_BUFFER_SIZE))
    if command := _command(url, True, storage_options):
        return cast(BinaryIO, CommandWriter(masked(url), command))
    return cast(BinaryIO, _Upload(AtomicFile(locate(url, options=storage_options))))
