"""A URL that travels with its file system, and keeps its credentials out of sight."""

from __future__ import annotations

import os
import pickle
import re
import threading
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tfd._util.cancel import result_of
from tfd._util.imports import MissingExtra, import_late, require_extra

CONNECTIONS = 64  # The most requests that one batch has under way.

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*(::.*?)?://", re.DOTALL)
_USER = re.compile(r"(?<=://)[^/]*@")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}
_PACKAGES |= {"http": "aiohttp", "https": "aiohttp", "az": "adlfs", "abfs": "adlfs", "sftp": "paramiko"}
_SECRET_NAMES = re.compile(
    r"key|secret|token|pass|credential|auth|cookie|sas|connection_string", re.IGNORECASE
)

# A parent's clients are kept for ever in a forked child: freeing one there would close the parent's sockets.
_inherited: list[Any] = []
_making: dict[int, threading.RLock] = {}  # By process, since a fork may find one held.


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def is_http(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def split_query(text: str) -> tuple[str, str]:
    """A URL before its query, and from the "?" on. Outside HTTP that sign is part of a name or a pattern."""
    path, mark, query = text.partition("?") if is_http(text) else (text, "", "")
    return path, mark + query


def redacted(text: str) -> str:
    """A URL without its user, password and query, any of which can be a credential."""
    text = _USER.sub(lambda user: "" if ":" in user[0] or is_http(text) else user[0], text)
    return split_query(text)[0]


def _secrets(value: Any, secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, secret or bool(_SECRET_NAMES.search(str(name))))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _secrets(item, secret)
    elif secret and isinstance(value, str):
        yield from (value, value.rpartition(" ")[2])


async def _http_client(**options: Any) -> Any:
    """Each open stream holds a connection, so under aiohttp's limit of 100 one more would wait for ever."""
    aiohttp = require_extra("aiohttp", "aiohttp", "Reading URLs")
    connector = options.pop("connector", None) or aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(connector=connector, **options)


class Store:
    """A file system: the user's own, or the one that fsspec makes for a URL. Made anew in each process."""

    def __init__(self, url: str, fs: Any = None, options: Mapping[str, Any] | None = None) -> None:
        self._url, self._given, self.options = url, fs, dict(options or {})
        # The user's file system may itself be a parent's.
        self._fs, self._pid = fs, getattr(fs, "__dict__", {}).get("_pid", os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._url, self._given, self.options)

    @property
    def fs(self) -> Any:
        pid = os.getpid()
        if self._pid != pid or self._fs is None:
            with _making.setdefault(pid, threading.RLock()):
                if self._pid != pid:
                    _inherited.append(self._fs)
                    # An fsspec file system pickles as its arguments.
                    self._fs = self._given = pickle.loads(pickle.dumps(self._given))
                    self._pid = pid
                if self._fs is None:
                    self._fs = self._make()
        return self._fs

    def _make(self) -> Any:
        protocol = re.split(r"::|://", self._url)[0].lower()
        package = _PACKAGES.get(protocol, "")
        core = require_extra("fsspec.core", f"fsspec {package}".strip(), f"Reading {protocol}:// URLs")
        options = dict(self.options)
        if package == "s3fs" and "::" not in self._url:
            options["config_kwargs"] = {
                "max_pool_connections": CONNECTIONS,
                "retries": {"total_max_attempts": 1},  # They would multiply with ours.
                **options.get("config_kwargs", {}),
            }
        if package == "aiohttp" and "::" not in self._url:
            options.setdefault("get_client", _http_client)
        try:
            return core.url_to_fs(self._url, **options)[0]
        except ImportError as error:
            if not package:
                raise
            message = f"Reading {protocol}:// URLs needs {package}. Install it with: pip install {package}"
            raise MissingExtra(message, name=package) from error

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a coroutine function on the file system's event loop, and wait for its result."""
        future = import_late("asyncio").run_coroutine_threadsafe(function(*arguments), self.fs.loop)
        try:
            return result_of(future)
        finally:
            future.cancel()

    @property
    def is_default(self) -> bool:
        """Whether the URL alone leads to this file system."""
        return self._given is None and not self.options

    def secrets(self) -> list[str]:
        return list(_secrets([self.options, getattr(self._given, "storage_options", None)]))


class Url(str):
    """A remote file's path. Its text is safe to show and to store; `full` is what the server is given."""

    full: str
    store: Store
    listed: tuple[int, int] | None = None  # Its size and stamp, if it came from a listing.

    @classmethod
    def of(cls, text: str, storage_options: Mapping[str, Any] | None = None, fs: Any = None) -> Url:
        if isinstance(text, Url) and not storage_options and fs is None:
            return text
        text = getattr(text, "full", text)
        if fs is not None and not is_url(text):
            text = fs.unstrip_protocol(text)
        return _url(text, Store(text, fs, storage_options))

    def sibling(self, full: str) -> Url:
        """Another URL on the same file system."""
        return _url(full, self.store)

    def beside(self, name: str) -> Url:
        """Another file in the same folder. A query, which may be a token for the whole folder, is kept."""
        path, query = split_query(self.full)
        return self.sibling(f"{path.rpartition('/')[0]}/{name}{query}")

    def __reduce__(self) -> tuple[Any, ...]:
        return _url, (self.full, self.store)

    @property
    def inner(self) -> str:
        """The path as the file system knows it."""
        return str(
            self.store.fs._strip_protocol(self.full.rpartition("::")[2] if _chained(self.full) else self.full)
        )

    def scrub(self, text: str) -> str:
        """Take this URL's credentials out of another library's message."""
        text = re.sub(r"\w+://[^\s'\"]+", lambda found: redacted(found[0]), text)
        secrets = self.store.secrets()
        if self != self.full:
            parts = urllib.parse.urlsplit(self.full)
            secrets += [
                parts.query,
                parts.password or "",
                *(v for _, v in urllib.parse.parse_qsl(parts.query)),
            ]
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return text


def _chained(text: str) -> bool:
    """As in `simplecache::s3://bucket/key`."""
    return re.match(r"\w+::", text) is not None


def _url(full: str, store: Store) -> Url:
    url = Url(redacted(full))
    url.full, url.store = full, store
    return url
