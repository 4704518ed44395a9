"""From shards' URLs to samples."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

from tfd._formats.sniff import window_over
from tfd._formats.tar.stream import Event, SampleStream
from tfd._storage.locate import locate_absolute
from tfd._storage.readahead import read_ahead
from tfd._util.cancel import check_cancelled
from tfd.wds._caching import ShardCache
from tfd.wds._opening import Shard, StreamFile, open_shard, sample_url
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
    """The samples of each shard in `src`: a URL, `{"url": url}`, or `{"url": name, "stream": file}`.

    `rename_files` sees each member's name first, then `select_files`. `handler` is given each failure: if it
    goes on, reading resumes at the next whole sample, or at the next shard if this one cannot be read.
    With `fs`, an fsspec file system, every URL is a path on it.
    """

    def choose(name: str) -> str | None:
        name = name if rename_files is None else rename_files(name)
        return name if select_files is None or select_files(name) else None

    def opened(url: str, stream: Any) -> Shard:
        if stream is not None:
            return Shard(StreamFile(sample_url(url), stream, owned=False), None, None)
        located = None if fs is None else locate_absolute(url, fs)
        target = url if located is None else located.local_path or located
        return open_shard(target, storage_options) if cache is None else cache.open(target, storage_options)

    def events(url: str, stream: Any) -> Generator[Event, None, None]:
        try:
            shard = opened(url, stream)
            blank = {"__key__": "", "__url__": sample_url(url)}
            if shard.local_path is not None:
                blank["__local_path__"] = shard.local_path
            with read_ahead(window_over(shard.file, "tar"), threads=1) as window:
                chooser = choose if select_files or rename_files else None
                yield from SampleStream(window, blank, chooser, shard.reopen, warned).events()
        except Exception as error:
            yield error

    warned: set[str] = set()
    cache = ShardCache(cache_dir, cache_size, url_to_name) if cache_dir and cache_size != 0 else None
    for item in [src] if isinstance(src, str | os.PathLike) else src:
        check_cancelled()
        source = item if isinstance(item, Mapping) else {"url": item}
        with contextlib.closing(events(os.fspath(source["url"]), source.get("stream"))) as shard_events:
            for event in shard_events:
                if isinstance(event, list):
                    yield from event
                elif not handler(event):
                    return
