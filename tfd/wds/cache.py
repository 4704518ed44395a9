"""Stages that open shards for `tar_file_expander`, directly or through a folder of downloads."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tfd._formats import TAR
from tfd._formats.sniff import HEAD_BYTES, compression_of, identify, window_over
from tfd._formats.tar.walk import Walk, list_archive
from tfd._storage.local import LocalFile, local
from tfd._storage.store import File
from tfd._storage.streams import open_writer
from tfd._storage.urls import masked
from tfd.errors import CorruptDataError, InputError
from tfd.wds._base import Handler
from tfd.wds._downloads import DownloadCache, is_inside, name_digest
from tfd.wds.filters import _apply_each
from tfd.wds.gopen import _as_url, _local_path, _locate_source, gopen
from tfd.wds.handlers import reraise_exception

default_cache_dir = os.environ.get("WDS_CACHE", "./_cache")

_SCHEMES = ("http", "https", "ftp", "ftps", "file", "gs", "s3", "ais", "hdfs")


class _Opened(dict[str, Any]):
    """A shard whose stream tfd opened, and so closes once it is expanded. A caller's stream is left open."""

    options: dict[str, Any] | None = None  # The arguments of `gopen`, if that opened it.


def islocal(url: str) -> bool:
    """Return whether `url` is a path or a `file:` URL."""
    return _local_path(url) is not None


def pipe_cleaner(spec: str) -> str:
    """Return the first URL in a `pipe:` command, or else the command. Anything else is returned as it is."""
    if not spec.startswith("pipe:"):
        return spec
    found = re.search(r"""\b[a-z][a-z0-9+]*://[^\s'"]+""", spec)
    return found[0] if found else spec.removeprefix("pipe:")


def url_to_cache_name(url: str, ndir: int = 0) -> str:
    """Return a URL's file name with `ndir` folders before it, or the quoted URL if its scheme is unusual."""
    parts = urllib.parse.urlsplit(url)
    if parts.scheme and parts.scheme not in _SCHEMES:
        name = urllib.parse.quote(masked(url), safe="")[-128:]
        # URLs may differ only in what was masked or cut off.
        return name if urllib.parse.unquote(name) == url else f"{name_digest(url)}-{name}"
    return "/".join(parts.path.lstrip("/").split("/")[-1 - ndir :])


def check_tar_format(fname: str) -> bool:
    """Return whether a file starts as a tar archive does, compressed or not."""
    with contextlib.suppress(CorruptDataError, InputError), window_over(LocalFile(fname), TAR) as window:
        return next(iter(Walk(window, None, headers_only=True)), None) is not None
    return False


def magic_filetype(fname: str) -> str:
    """Say whether a file is a tar archive or gzip data, as the `file` command words it."""
    with open(fname, "rb") as file:
        head = file.read(HEAD_BYTES)
    if identify(head).format is TAR:
        return f"{fname}: POSIX tar archive"
    return f"{fname}: gzip compressed data" if compression_of(head) == "gzip" else f"{fname}: data"


def download(
    url: str, dest: str | os.PathLike[str], chunk_size: int = 1 << 20, verbose: bool = False
) -> None:
    """Copy `url` to the file `dest`, which appears only when it is complete."""
    with gopen(url) as source, open_writer(local(dest)) as target:
        shutil.copyfileobj(source, target, chunk_size)


class StreamingOpen:
    """The stage from URLs, or `{"url": url}`, to `{"url", "stream"}`. A local file also has `local_path`."""

    def __init__(self, verbose: bool = False, handler: Handler = reraise_exception) -> None:
        self.handler = handler

    def __call__(self, urls: Iterable[Any]) -> Iterator[dict[str, Any]]:
        texts = (_as_url(url["url"] if isinstance(url, Mapping) else url) for url in urls)
        return _apply_each(texts, lambda url: _Opened(self._open(url)), self.handler)

    def _open(self, url: str) -> dict[str, Any]:
        if url == "-" or (path := _local_path(url)) is None:
            return {"url": url, "stream": gopen(url)}
        return {"url": url, "stream": open(path, "rb"), "local_path": path}


class FileCache(StreamingOpen):
    """Opens shards as `StreamingOpen` does, but through the cache of `WebDataset(cache_dir=...)`.

    A shard that is damaged or larger than the limit is read but not kept. Downloads in progress do not count
    towards the limit. A file that the cache did not write is read if it has a shard's name, but is never
    replaced or removed. Each process compares a cached shard with its source once.

    Args:
        url_to_name: Gives a shard's name in the cache. By default that depends on the whole URL.
        validator: Given a path to a download, says whether to accept it. If not, that is an InputError.
        cache_size: The most bytes to keep; -1 is no limit. It is enforced after every download, so
            `cache_cleanup_interval` is ignored.
    """

    def __init__(
        self,
        cache_dir: str | os.PathLike[str] | None = None,
        *,
        url_to_name: Callable[[str], str] | None = None,
        verbose: bool = False,
        validator: Callable[[str], bool] | None = check_tar_format,
        handler: Handler = reraise_exception,
        cache_size: int = -1,
        cache_cleanup_interval: int = 30,
    ) -> None:
        super().__init__(verbose, handler)
        self.cache_dir = cache_dir or default_cache_dir
        self.url_to_name, self.validator = url_to_name, validator
        self._cache = DownloadCache(self.cache_dir, cache_size)

    def get_file(self, url: str) -> str:
        """Return the path of a shard, downloading it first if need be."""
        shard = self._open(url)
        shard["stream"].close()
        if "local_path" not in shard:
            raise InputError(f"{masked(url)} was not kept: it is damaged, or larger than cache_size.")
        return str(shard["local_path"])

    def _open(self, url: str) -> dict[str, Any]:
        def is_worth_keeping(file: Any) -> bool:
            if self.validator is not None and not self.validator(f"/dev/fd/{file.fileno()}"):
                raise InputError(f"The validator refused the download of {masked(url)}. Check the URL.")
            return self.validator is not check_tar_format or _is_complete_archive(file)

        if islocal(url):
            return super()._open(url)
        name = _cache_name(self._cache, url, self.url_to_name)
        with self._cache.open(name, _locate_source(url, None, None), is_worth_keeping) as file:
            # By descriptor, since another process may have evicted the file already.
            shard = {"url": url, "stream": open(file.path, "rb", opener=lambda *_: os.dup(file.fileno()))}  # noqa: SIM115
            kept = file.path == str(self._cache.folder / name)
            return {**shard, "local_path": file.path} if kept else shard


class LRUCleanup:
    """Deletes the oldest downloads of `FileCache` or `cache_dir=`, until `cache_size` bytes are left.

    Other files in the folder are neither counted nor deleted.

    Args:
        keyfn: Gives a path's age. The least goes first.
        interval: `cleanup` does nothing for this many seconds after it has run.
    """

    def __init__(
        self,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int = 10**12,
        keyfn: Callable[[str], Any] = os.path.getctime,
        verbose: bool = False,
        interval: float | None = 30,
    ) -> None:
        self.cache_dir, self.cache_size, self.keyfn, self.interval = cache_dir, cache_size, keyfn, interval
        self._not_before = 0.0

    def set_cache_dir(self, cache_dir: str | os.PathLike[str]) -> None:
        self.cache_dir = cache_dir

    def cleanup(self) -> None:
        if not self.cache_dir or self.cache_size < 0 or time.monotonic() < self._not_before:
            return
        self._not_before = time.monotonic() + (self.interval or 0)
        DownloadCache(self.cache_dir, -1).evict(self.cache_size, age=self.keyfn)


def _cache_name(cache: DownloadCache, url: str, url_to_name: Callable[[str], str] | None) -> str:
    """Return the name of a shard's file in the cache."""
    last_part = re.sub(r"[^A-Za-z0-9_.-]+", "_", masked(url).rpartition("/")[2])
    name = url_to_name(url) if url_to_name else f"{name_digest(url)}-{last_part[-80:]}"
    if not is_inside(name):
        raise InputError(f"url_to_name gave {name!r} for {masked(url)}. Give a name inside cache_dir.")
    if local(path := cache.folder / name).kind() not in (None, "file"):
        raise InputError(f"{path} is not a regular file, so {masked(url)} cannot be cached. Move it away.")
    return name


def _is_complete_archive(file: File) -> bool:
    with contextlib.suppress(CorruptDataError), window_over(file, TAR) as window:
        return not list_archive(window).unterminated and window.offset > 0
    return False
