"""From URLs to samples: in one stage, or in three that open shards, list their members and group those."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import random
import re
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping
from typing import Any

from tfd._core import split_name
from tfd._formats import TAR
from tfd._formats.sniff import window_over
from tfd._formats.tar.endings import Endings
from tfd._formats.tar.stream import META, Event, MemberStream, SampleStream, Seen
from tfd._storage.local import local
from tfd._storage.store import Location
from tfd._storage.streams import borrowed
from tfd._storage.urls import split_query
from tfd._util.cancel import check_cancelled
from tfd.errors import CorruptDataError, InputError
from tfd.wds._base import CorruptShardError, Handler, Urls
from tfd.wds._downloads import DownloadCache
from tfd.wds.cache import _cache_name, _is_complete_archive, _Opened
from tfd.wds.filters import FilterFunction, _apply_each
from tfd.wds.gopen import _as_url, _locate_source, _sample_url, _scheme, gopen
from tfd.wds.handlers import reraise_exception
from tfd.wds.shardlists import SimpleShardList

meta_prefix = meta_suffix = "__"  # Around the name of a member that describes the archive.

_NUMBER = re.compile(r"\d{1,9}(?=(?:[-_]of[-_]\d+)?[^/\d]*\.t(?:ar|[bgx]z2?|zst)(?:\.\w+)?\Z)")


class _EndOfShard(dict[str, Any]):
    """Equal to `{}`. To a grouping function that does not expect it, it is a member without a name."""

    def __missing__(self, key: str) -> Any:
        return {"fname": "", "data": b"", "__url__": ""}[key]


_END_OF_SHARD = _EndOfShard()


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

    def events(url: str, stream: Any) -> Generator[Event, None, None]:
        template = {"__key__": "", "__url__": _sample_url(url)}
        if stream is None:
            source = _locate_source(url, fs, storage_options)
        else:
            source = borrowed(template["__url__"], stream)
        single_use = stream is not None or url == "-" or source.is_pipe()
        open_shard, path = source.open, source.local_path
        if cache is not None and not single_use and path is None:
            name = _cache_name(cache, url if fs is None else source.path, url_to_name)
            open_shard = functools.partial(cache.open, name, source, _is_complete_archive)
            path = str(cache.folder / name)
        file = open_shard()
        if file.path == path:  # A download that the cache did not keep has no path.
            template["__local_path__"] = path
        with window_over(file, TAR).prefetch(threads=1) as window:
            reopen = None if single_use else open_shard
            ask = bool if single_use else functools.partial(_has_whole_sibling, url, fs, storage_options)
            yield from SampleStream(window, template, chooser, reopen, seen, ask).events()

    seen = Seen()
    chooser = _chooser(select_files, rename_files)
    cache = DownloadCache(cache_dir, cache_size) if cache_dir and cache_size != 0 else None
    for item in [src] if isinstance(src, str | os.PathLike) else src:
        check_cancelled()
        source = item if isinstance(item, Mapping) else {"url": item}
        if not (yield from _handled(events(_as_url(source["url"]), source.get("stream")), handler)):
            return


def tarfile_to_samples(
    handler: Handler = reraise_exception,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
    **options: Any,
) -> FilterFunction:
    """Read the samples of each shard. The arguments are those of `tarfile_samples`, such as `cache_dir`."""
    return FilterFunction(tarfile_samples, handler, select_files, rename_files, **options)


def shardlist(urls: Urls, *, shuffle: bool = False) -> Iterator[dict[str, str]]:
    """Yield `{"url": url}` for each shard."""
    return iter(SimpleShardList(urls, random.getrandbits(64) if shuffle else None))


def url_opener(
    data: Iterable[Mapping[str, Any]], handler: Handler = reraise_exception, **kw: Any
) -> Iterator[dict[str, Any]]:
    """Add to each `{"url": url}` its open `stream`. `kw` goes to `gopen`."""

    def open_shard(shard: Mapping[str, Any]) -> _Opened:
        opened = _Opened(shard, stream=gopen(shard["url"], **kw))
        opened.options = kw
        return opened

    return _apply_each(data, open_shard, handler)


def tar_file_expander(
    data: Iterable[Mapping[str, Any]],
    handler: Handler = reraise_exception,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
    eof_value: Any = _END_OF_SHARD,
) -> Iterator[dict[str, Any]]:
    """Yield `{"fname", "data", "__url__"}` for each member of each `{"url", "stream"}`.

    `eof_value` follows each shard, unless it is None. The other arguments are as for `tarfile_samples`. Next
    to damage, all adjacent members with one key are left out, so that no sample is grouped from a part.
    """
    endings, chooser = Endings(), _chooser(select_files, rename_files)
    for shard in data:
        check_cancelled()
        template = {"__url__": _sample_url(os.fspath(shard["url"]))}
        if shard.get("local_path") is not None:
            template["__local_path__"] = shard["local_path"]
        ask: Callable[[], bool] = bool
        if (kw := getattr(shard, "options", None)) is not None:
            ask = functools.partial(_has_whole_sibling, shard["url"], None, kw.get("storage_options"))
        events = _member_events(shard["stream"], template["__url__"], template, chooser, META, endings, ask)
        is_ours = isinstance(shard, _Opened) and shard["url"] != "-"
        with contextlib.closing(shard["stream"]) if is_ours else contextlib.nullcontext():
            if not (yield from _handled(events, handler)):
                return
        if eof_value is not None:
            yield eof_value


def tar_file_iterator(
    fileobj: Any,
    skip_meta: str | None = META.pattern,
    handler: Handler = reraise_exception,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield `{"fname", "data"}` for each member of a stream whose name `skip_meta` does not match."""
    name = _sample_url(str(getattr(fileobj, "name", "<stream>")))
    skip = None if skip_meta is None else re.compile(skip_meta)
    events = _member_events(fileobj, name, {}, _chooser(select_files, rename_files), skip, Endings())
    yield from _handled(events, handler)


def base_plus_ext(path: str) -> tuple[str, str] | tuple[None, None]:
    """Split a member's name at the first dot of its last part. (None, None) if it has no key or no dot."""
    key, dot, field = path.partition(".")
    if "/" not in field:
        return (key, field) if key and dot else (None, None)
    folder, _, name = path.rpartition("/")
    stem, dot, field = name.partition(".")
    if not dot or (not stem and "." in folder.rpartition("/")[2]):
        return None, None
    return f"{folder}/{stem}", field


def valid_sample(sample: Any) -> bool:
    """Return whether `sample` is a dict that is neither empty nor marked `__bad__`."""
    return isinstance(sample, dict) and len(sample) > 0 and not sample.get("__bad__")


def group_by_keys(
    data: Iterable[Mapping[str, Any]],
    keys: Callable[[str], tuple[Any, Any]] = base_plus_ext,
    lcase: bool = True,
    suffixes: Container[str] | None = None,
    handler: Handler = reraise_exception,
) -> Iterator[dict[str, Any]]:
    """Join adjacent members with one key into samples. An empty dict, as at a shard's end, ends a sample.

    Args:
        keys: Splits a name into (key, field). A key of None leaves the member out.
        lcase: Whether fields are put in lower case.
        suffixes: The fields to keep. By default all.
    """
    sample: dict[str, Any] = {}
    for member in data:
        try:
            key, field = keys(member["fname"]) if member else (None, "")
            if member and key is None:
                continue
            if keys is base_plus_ext and key and key[-1] == "/" and not split_name(member["fname"], True):
                continue  # Such as macOS's `d/._x.jpg`, which would split the sample `d/x`.
            field = field.lower() if lcase else field
            if sample and key == sample["__key__"] and field in sample:
                raise InputError(
                    f"{sample['__url__']}: the sample {key!r} has the field {field!r} twice (duplicate file "
                    f"name {member['fname']!r}). Rename one of the two, or leave it out with select_files."
                )
        except Exception as error:
            if handler(error):
                continue
            return
        if key != sample.get("__key__"):
            if valid_sample(sample):
                yield sample
            sample = {"__key__": key, "__url__": member.get("__url__")} if member else {}
            if "__local_path__" in member:
                sample["__local_path__"] = member["__local_path__"]
        if member and (suffixes is None or field in suffixes):
            sample[field] = member["data"]
    if valid_sample(sample):
        yield sample


_Chooser = Callable[[str], str | None] | None


def _chooser(select: Callable[[str], bool] | None, rename: Callable[[str], str] | None) -> _Chooser:
    def choose(name: str) -> str | None:
        name = name if rename is None else rename(name)
        return name if select is None or select(name) else None

    return choose if select or rename else None


def _local_file(stream: Any) -> Location | None:
    """Locate the file of a stream that `open` has just made. By its path it can be read ahead, and twice."""
    if type(stream) is io.BufferedReader and type(stream.raw) is io.FileIO and isinstance(stream.name, str):
        with contextlib.suppress(OSError):
            same = os.path.samestat(os.fstat(stream.fileno()), os.stat(stream.name))
            if same and os.path.isfile(stream.name) and stream.tell() == 0:
                return local(stream.name)
    return None


def _member_events(
    stream: Any,
    name: str,
    template: dict[str, Any],
    choose: _Chooser,
    skip: re.Pattern[str] | None,
    endings: Endings,
    ask: Callable[[], bool] = bool,
) -> Generator[Event, None, None]:
    source = _local_file(stream)
    with window_over((source or borrowed(name, stream)).open(), TAR).prefetch(threads=1) as window:
        reopen = source.open if source else None
        yield from MemberStream(window, template, choose, reopen, skip, endings, ask).events()


def _has_whole_sibling(url: str, fs: Any, storage_options: dict[str, Any] | None) -> bool:
    """Look for end-of-archive blocks in two shards whose URLs differ from `url` only in their number.

    Another worker or rank may be the one that reads them. A command is run only as it was given.
    """
    path, query = split_query(os.fspath(url))
    if _scheme(path) == "pipe" or not (found := _NUMBER.search(path)):
        return False
    own = int(found[0])
    numbers = (f"{n:0{width}}" for width in (len(found[0]), 1) for n in (0, 1, own + 1, abs(own - 1)))

    def endings() -> Iterator[bool]:
        for number in dict.fromkeys(number for number in numbers if number != found[0]):
            with contextlib.suppress(Exception):  # Most likely there is no such shard.
                name = path[: found.start()] + number + path[found.end() :] + query
                if not (sibling := _locate_source(name, fs, storage_options)).is_pipe():
                    yield _is_complete_archive(sibling.open())

    return any(itertools.islice(endings(), 2))


def _handled(events: Generator[Event, None, None], handler: Handler) -> Generator[dict[str, Any], None, bool]:
    """Yield one shard's items, and pass its errors to `handler`. Return False if that says to stop."""
    with contextlib.closing(events):
        while True:
            try:
                event = next(events)
            except StopIteration:
                return True
            except Exception as error:
                event = error
            if isinstance(event, list):
                yield from event
            elif not handler(_as_tar_error(event)):
                return False


def _as_tar_error(error: Exception) -> Exception:
    """Make an error about damage a `tarfile.ReadError` too."""
    if type(error) is CorruptDataError:
        both = CorruptShardError(str(error), error.path, error.offset)
        both.__cause__ = error.__cause__
        return both
    return error
