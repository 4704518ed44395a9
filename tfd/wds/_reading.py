"""Reads samples from the shards that URLs name."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

from tfd._formats.sniff import window_over
from tfd._formats.tar.stream import Event, SampleStream
from tfd._formats.tar.walk import list_archive
from tfd._inputs.selection import refuse_parts
from tfd._storage.cache import DownloadCache, is_inside, name_digest
from tfd._storage.local import local
from tfd._storage.readahead import read_ahead
from tfd._storage.store import File, Location
from tfd._storage.streams import borrowed
from tfd._storage.urls import masked
from tfd._util.cancel import check_cancelled
from tfd.errors import CorruptDataError, InputError
from tfd.wds._opening import locate_source, sample_url
from tfd.wds.handlers import Handler, reraise_exception


def tarfile_samples(
    src: Iterable[Any],
    handler: Handler = reraise_exception,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int = -1,
    url_to_name: Callable[[str], str] | None = None,
    storage_options: dict[str, Any] | None = None,
    fs: Any = None,
) -> Generator[dict[str, Any], None, None]:
    """Yield the samples of each shard in `src`.

    Args:
        src: Shards, each a URL, `{"url": url}`, or `{"url": name, "stream": file}`.
        handler: Gets each failure. If it goes on, reading resumes at the next whole sample or shard.
        select_files: Says whether to keep a member, by its name after `rename_files`.
        rename_files: Gives a member's new name.
        cache_dir: A folder that keeps the shards that are not local.
        cache_size: The most bytes to keep there; -1 is no limit.
        url_to_name: Gives a shard's name in `cache_dir`.
        storage_options: What fsspec needs to open the URLs.
        fs: An fsspec file system, on which every URL is then a path.
    """

    def choose(name: str) -> str | None:
        name = name if rename_files is None else rename_files(name)
        return name if select_files is None or select_files(name) else None

    def events(url: str, stream: Any) -> Generator[Event, None, None]:
        source = None
        try:
            blank = {"__key__": "", "__url__": sample_url(url)}
            if stream is None:
                source = locate_source(url, fs, storage_options)
            else:
                source = borrowed(blank["__url__"], stream)
            single_use = stream is not None or url == "-" or source.is_pipe()
            open_shard, path = source.open, source.local_path
            if cache is not None and not single_use and path is None:
                name = _cache_name(cache, url if fs is None else source.path, url_to_name)
                open_shard = functools.partial(cache.open, name, source, _is_complete_archive)
                path = str(cache.folder / name)
            file = open_shard()
            if file.path == path:  # A download that the cache did not keep has no path.
                blank["__local_path__"] = path
            with read_ahead(window_over(file, "tar"), threads=1) as window:
                chooser = choose if select_files or rename_files else None
                reopen = None if single_use else open_shard
                for event in SampleStream(window, blank, chooser, reopen, warned).events():
                    yield event if isinstance(event, list) else _explained(event, source)
        except Exception as error:
            yield _explained(error, source)

    warned: set[str] = set()
    cache = DownloadCache(cache_dir, cache_size) if cache_dir and cache_size != 0 else None
    for item in [src] if isinstance(src, str | os.PathLike) else src:
        check_cancelled()
        source = item if isinstance(item, Mapping) else {"url": item}
        with contextlib.closing(events(os.fspath(source["url"]), source.get("stream"))) as shard_events:
            for event in shard_events:
                if isinstance(event, list):
                    yield from event
                elif not handler(event):
                    return


def _explained(error: Exception, source: Location | None) -> Exception:
    """Return `error`, or one that says how to join the parts if the shard is a part of a split archive."""
    if isinstance(error, CorruptDataError | InputError) and source is not None and source.is_local_file():
        try:
            with contextlib.suppress(OSError):
                refuse_parts([source])
        except InputError as refusal:
            return refusal
    return error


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
    with contextlib.suppress(CorruptDataError), window_over(file, "tar") as window:
        return not list_archive(window).unterminated and window.offset > 0
    return False
