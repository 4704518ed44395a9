"""webdataset's URL language: turns a URL into a location."""

from __future__ import annotations

import io
import os
import re
import shlex
import shutil
import sys
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, cast

from tfd._storage.commands import (
    Command,
    CommandStore,
    curl_download,
    curl_upload,
    shell,
)
from tfd._storage.local import local
from tfd._storage.locate import locate, locate_absolute, locate_output
from tfd._storage.store import Location
from tfd._storage.streams import FileReader, StreamStore, borrowed, open_writer
from tfd._storage.urls import masked, redacted_chain
from tfd._util.checks import check_choice
from tfd.errors import InputError
from tfd.wds.utils import _refuse_if_secure

# Openers of the caller's own, by scheme. Each is called as `opener(url, mode, bufsize)`.
gopen_schemes: dict[str, Callable[..., Any]] = {}

_CURL_SCHEMES = ("sftp", "ftps", "scp")


def _as_url(name: str | os.PathLike[str]) -> str:
    """Spell a `Path`, or a file that exists, so that it cannot be taken for a command."""
    text = os.fspath(name)
    if isinstance(name, str):
        return f"./{text}" if text.startswith("pipe:") and not _scheme(text) else text
    return f"./{text}" if text.startswith("pipe:") or text == "-" else text


def _sample_url(url: str) -> str:
    """Return a shard's `__url__`: no credentials, but any `?` or `@` that is part of an object's name."""
    is_custom = _scheme(url) in ("pipe", "htgs", *gopen_schemes)
    return masked(str(url)) if is_custom else redacted_chain(str(url))


def _scheme(url: str) -> str:
    """Return a URL's scheme, or nothing for a path, which may have a colon in it."""
    found = re.match(r"([a-zA-Z][a-zA-Z0-9+.-]*):(//|:\w+:)?", url)
    if found is None or not (found[2] or found[1] in ("pipe", "file", *gopen_schemes)):
        return ""
    if found[2] != "//" and os.path.lexists(url):
        return ""
    return found[1].lower() if found[1].lower() != "pipe" else found[1]


def rewrite_url(url: str) -> str:
    """Apply the first rule of GOPEN_REWRITE that matches."""
    for rule in filter(None, os.environ.get("GOPEN_REWRITE", "").split(";")):
        _refuse_if_secure("GOPEN_REWRITE")
        pattern, equals, start = rule.partition("=")
        if not equals:
            raise InputError(f"GOPEN_REWRITE has the rule {masked(rule)!r}. Write it as PREFIX=REPLACEMENT.")
        if found := re.match(pattern, url):
            rest, is_command = url[found.end() :], _scheme(url) == "pipe"
            if start.startswith("pipe:") and not is_command:
                return start + shlex.quote(rest)
            if (start + rest).startswith("pipe:") and not is_command:
                raise InputError(
                    f"GOPEN_REWRITE would turn {masked(url)} into a command. Change {masked(rule)!r}."
                )
            return start + rest
    return url


def _local_path(url: str) -> str | None:
    if (scheme := _scheme(url)) == "file":
        path = re.sub(r"(?i)^file:(//(localhost(?=/))?)?", "", url)
        return path if os.path.exists(path) else urllib.parse.unquote(re.split("[?#]", path)[0])
    return None if scheme else url


def _ais(url: str, writing: bool) -> Command:
    return Command(["ais", "put", "-", url] if writing else ["ais", "get", url, "-"], repeatable=True)


def _command(url: str, writing: bool, storage_options: dict[str, Any] | None) -> Command | None:
    """Return the program that serves a URL, or None if fsspec does. No URL here looks like an option."""
    scheme = _scheme(url)
    if scheme == "pipe":
        _refuse_if_secure("pipe: URLs")
        return shell(url.removeprefix("pipe:"))
    if scheme == "ais" or scheme in os.environ.get("USE_AIS_FOR", "").split(":"):
        return _ais(url, writing)
    if storage_options:
        return None
    if scheme == "gs" and shutil.which("gsutil"):
        return Command(
            ["gsutil", "cp", "-", url] if writing else ["gsutil", "cat", url],
            repeatable=True,
            argv_from=lambda offset: ["gsutil", "cat", "-r", f"{offset}-", url],
            stat_argv=["gsutil", "stat", url],
        )
    if writing and scheme in _CURL_SCHEMES:
        return curl_upload(url)
    return curl_download(url, resumes=scheme != "scp") if scheme in _CURL_SCHEMES else None


def _locate(url: str, storage_options: dict[str, Any] | None, writing: bool) -> Location:
    if opener := gopen_schemes.get(_scheme(url)):
        return Location(StreamStore(lambda mode: opener(url, mode, io.DEFAULT_BUFFER_SIZE)), masked(url))
    if (path := _local_path(url)) is not None:
        return locate_output(local(path)) if writing else local(path)
    return _locate_remote(url, storage_options, writing)


def _locate_remote(url: str, storage_options: dict[str, Any] | None, writing: bool) -> Location:
    if command := _command(url, writing, storage_options):
        return Location(CommandStore(command), masked(url))
    return locate(re.sub("^htgs://", "https://storage.googleapis.com/", url), options=storage_options)


def _locate_source(url: str, fs: Any, storage_options: dict[str, Any] | None) -> Location:
    """Locate a shard to read. With `fs`, `url` is a path on that file system."""
    if fs is not None:
        return locate_absolute(url, fs)
    if url == "-":
        return borrowed("standard input", sys.stdin.buffer)
    return _locate(rewrite_url(url), storage_options, writing=False)


def _locate_destination(target: Any, fs: Any, storage_options: dict[str, Any] | None) -> Location:
    """Locate a shard to write: a path, a URL or a binary stream."""
    if isinstance(target, Location):
        return target
    if target == "-":
        return borrowed("<stdout>", sys.stdout.buffer)
    if isinstance(target, str) and target.startswith("file:") and (path := _local_path(target)):
        return local(path)
    if isinstance(target, str) and re.match(r"pipe:|[A-Za-z][A-Za-z0-9+.-]+:/", target) and fs is None:
        return _locate(rewrite_url(target), storage_options, writing=True)
    if isinstance(target, (str, os.PathLike)):
        return locate_output(target, fs, storage_options)
    if isinstance(target, io.TextIOBase) or not hasattr(target, "write"):
        raise InputError(f"TarWriter needs a path, a URL or a binary stream, not {target!r:.80}")
    return borrowed(str(getattr(target, "name", "<stream>")), target)


def gopen(
    url: str | os.PathLike[str],
    mode: str = "rb",
    bufsize: int = 8192,
    *,
    storage_options: dict[str, Any] | None = None,
    **kw: Any,
) -> BinaryIO:
    """Open a path or URL as a binary stream.

    Only `pipe:` uses a shell. Closing a stream early ends its command and the command's children. An HTTP
    write is a PUT on close. After a dropped connection, `ais://` and `scp://` start again and skip what was
    read, while other remote URLs resume.

    Args:
        url: A path, a URL, `pipe:COMMAND`, or "-" for standard input or output.
        mode: "rb" or "wb".
        bufsize: The size of the read buffer.
        storage_options: What fsspec needs to open the URL.
        **kw: Passed to an opener in `gopen_schemes`.

    Raises:
        OSError: If a command fails: from the read that meets its end, or from a write or `close`.
    """
    check_choice("mode", mode, "rb", "wb")
    url = _as_url(url)
    if url == "-":
        return sys.stdin.buffer if mode == "rb" else sys.stdout.buffer
    url = rewrite_url(url)
    if opener := gopen_schemes.get(_scheme(url)):
        return cast(BinaryIO, opener(url, mode, bufsize, **kw))
    if _local_path(url) is not None:
        return gopen_file(url, mode)
    return _open(_locate(url, storage_options, writing=mode == "wb"), mode, bufsize)


def reader(url: str | os.PathLike[str], **kw: Any) -> BinaryIO:
    """Open a path or URL for reading."""
    return gopen(url, "rb", **kw)


def gopen_file(url: str, mode: str = "rb", bufsize: int = 8192) -> BinaryIO:
    """Open a local path or a `file:` URL."""
    _refuse_if_secure("opening local files with gopen")
    return cast(BinaryIO, open(_local_path(url) or url, mode))


def gopen_pipe(url: str, mode: str = "rb", bufsize: int = 8192) -> BinaryIO:
    """Open the output, or for "wb" the input, of `pipe:COMMAND`."""
    if _scheme(url) != "pipe":
        raise InputError(f"{masked(url)} does not start with pipe:. Open it with gopen.")
    return _open(_locate_remote(url, None, mode == "wb"), mode, bufsize)


def gopen_curl(url: str, mode: str = "rb", bufsize: int = 8192) -> BinaryIO:
    """Open a remote URL as `gopen` does by default, so that an opener in `gopen_schemes` can call this."""
    return _open(_locate_remote(_remote(url), None, mode == "wb"), mode, bufsize)


gopen_gsutil = gopen_hf = gopen_htgs = gopen_curl


def gopen_ais(url: str, mode: str = "rb", bufsize: int = 8192) -> BinaryIO:
    """Open a URL of any scheme with the `ais` program."""
    return _open(Location(CommandStore(_ais(_remote(url), mode == "wb")), masked(url)), mode, bufsize)


def _remote(url: str) -> str:
    if _scheme(url) in ("", "file", "pipe"):
        raise InputError(f"{masked(url)} is not a remote URL. Open it with gopen.")
    return url


def Pipe(
    args: str | Sequence[str],
    *,
    mode: str | None = None,
    shell: bool = False,
    bufsize: int = 8192,
    timeout: float = 7200.0,
    ignore_errors: bool = False,
    ignore_status: Sequence[int] = (),
) -> BinaryIO:
    """Open the output, or for "wb" the input, of a program and its arguments, or with `shell` of a command.

    The last three arguments are ignored: a failure is always an OSError, and closing early never is.
    """
    words = [args] if isinstance(args, str) else list(map(os.fspath, args))
    command = words[0] if shell else shlex.join(words)
    return gopen_pipe(f"pipe:{command}", (mode or "r").removesuffix("b") + "b", bufsize)


def gopen_error(url: str, *args: Any, **kw: Any) -> BinaryIO:
    """Refuse a URL. In `gopen_schemes`, this forbids a scheme."""
    raise InputError(f"{masked(url)} has a scheme that gopen_schemes forbids.")


def _open(location: Location, mode: str, bufsize: int) -> BinaryIO:
    check_choice("mode", mode, "rb", "wb")
    if mode == "wb":
        return open_writer(location)
    return io.BufferedReader(FileReader(location.open()), max(bufsize, io.DEFAULT_BUFFER_SIZE))
