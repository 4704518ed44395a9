"""Finds a fresh index for a request, or has one built."""

from __future__ import annotations

import contextlib
import enum
import errno
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from tfd import _core
from tfd._index import naming, published, retention
from tfd._index.build import build_index, reused_parts
from tfd._index.container import ForeignFile
from tfd._index.freshness import unchanged_shards
from tfd._index.layout import Index
from tfd._index.lock import try_lock
from tfd._index.request import Request, cached_copy
from tfd._index.scanning import Scanner
from tfd._storage.local import local
from tfd._storage.store import Location, temp_name
from tfd._util.machine import is_local_disk
from tfd.errors import InputError, StaleIndexError

_T = TypeVar("_T")

_NO_WRITING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTSUP)


class _Flaw(enum.IntEnum):
    """Why an index cannot be used. An error tells of the highest."""

    ABSENT = enum.auto()
    OTHER_FILES = enum.auto()
    OTHER_KEY = enum.auto()
    DAMAGED = enum.auto()
    STALE = enum.auto()


class _Found(NamedTuple):
    """What is at one of an index's paths: a usable index, or why not and whether ours may replace it."""

    usable: Index | None
    flaw: _Flaw = _Flaw.ABSENT
    problem: str = ""
    free: bool = True


def _mismatch(request: Request, index: Index) -> _Found:
    free = index.path == request.index_file
    if index.names != request.names or index.format != request.format.name:
        return _Found(None, _Flaw.OTHER_FILES, f"{index.path} is for another list of files", free)
    built = "without a key feature" if index.key is None else f"for the key feature {index.key!r}"
    return _Found(None, _Flaw.OTHER_KEY, f"{index.path} was built {built}, not for {request.key!r}", free)


def _whole(request: Request, index: Index) -> Index:
    """Return the index, or raise for a loss that it knows of and that is not to be skipped."""
    if request.on_corrupt == "raise" and (damage := index.damage(request.texts)):
        raise damage[0].error()
    return index


def _inspect(request: Request, path: str, verify: bool) -> _Found:
    try:
        index = Index(path)
        if not index.is_for(request):
            return _mismatch(request, index)
        if verify and not index.file.is_valid():
            return _Found(None, _Flaw.DAMAGED, f"{path} is damaged")
        if request.check_fresh and index.content != request.trusted:
            paths = dict(enumerate(request.paths))
            unchanged = unchanged_shards(index, paths, request.on_corrupt == "raise", request.seen)
            if changed := paths.keys() - unchanged.keys():
                return _Found(None, _Flaw.STALE, f"{paths[min(changed)]} has changed since {path} was built")
        if request.check_fresh and request.on_corrupt == "skip" and index.partial_shards():
            return _Found(None, _Flaw.STALE, f'{path} was built without on_corrupt="skip"')
        return _Found(_whole(request, index))
    except _core.IndexFault:
        return _Found(None, _Flaw.DAMAGED, f"{path} is damaged")
    except ForeignFile as error:
        if path == request.index_file:
            raise InputError(f"Cannot use {path} as the index: {error}. Give another index_file.") from None
        return _Found(None, free=False)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        unreadable = isinstance(error, PermissionError)
        if error.filename != path or (unreadable and path == request.index_file):
            raise
        return _Found(None, free=not unreadable)


def open_index(
    request: Request,
    *,
    force: bool = False,
    verify: bool = False,
    cache: bool = True,
    scanner: Scanner | None = None,
) -> tuple[Index, bool]:
    """Return the index, and whether it had to be built.

    `force` rescans every shard. `verify` checks every block now, not on first use. Without `cache`,
    only the paths beside the data will do.
    """
    beside, cached = naming.local_paths(request)
    paths = beside + cached if cache else beside
    unfetched = [] if force else naming.published_urls(request)
    fetched = False

    def build(path: str) -> Index | None:
        # Another process may have written this path since it was inspected.
        if not _may_replace(request, path) or (not force and _inspect(request, path, verify).usable):
            return None
        try:
            build_index(request, path, not force, scanner)
            index = Index(path)
        except FileNotFoundError as error:
            if error.filename != path:
                raise
            return None  # Another process has superseded it, or took its temporary file for a dead builder's.
        return _whole(request, index) if index.is_for(request) else None

    while True:
        found: dict[str, _Found] = {}
        for path in [] if force else paths:
            found[path] = _inspect(request, path, verify)
            if (index := found[path].usable) is not None:
                # A newer version may know of a change in a shard's middle, which no freshness check sees.
                recheck = request.check_fresh and index.content != request.trusted
                unfetched = [url for url in unfetched if recheck and cached_copy(url) == path]
                if not unfetched or not _superseded(unfetched.pop()):
                    if fetched:
                        retention.remove_older_copies(request, path)
                    return index, False
                return open_index(request, verify=verify, cache=cache, scanner=scanner)
        if unfetched:
            url = unfetched.pop(0)
            copy = cached_copy(url)
            published.fetch(url, damaged=partial(_is_damaged, request, copy, found[copy].flaw))
            fetched = True
            continue
        if request.build == "never" and not force:
            way = _without_building(request, found, verify)
            return (way, False) if isinstance(way, Index) else open_index(way, verify=verify)
        read_only = (beside or cached)[2:]  # See `naming.names`.
        free = [path for path in paths if path not in read_only and _may_replace(request, path)]
        advice = "Name a writable place with index_file= or --index-file"
        advice += ", or set TFD_CACHE_DIR" if cache and beside and cached else ""
        if built := build_locked(request, free, build, paths[0], advice):
            return built, True


def build_locked(
    request: Request, paths: list[str], build: Callable[[str], _T | None], name: str, advice: str
) -> _T | None:
    """Call `build` with the first of `paths` that can be written, while holding its lock.

    None means that another process had the lock, so the caller must search again. `name` and `advice` are for
    the error if no path can be written.
    """
    refusal: OSError = FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    for path in paths:
        folder = os.path.join(os.path.dirname(path), "")
        try:
            if folder != request.paths[0].folder:
                os.makedirs(folder, exist_ok=True)
            if not is_local_disk(folder):
                _require_rewrite_and_rename(folder)
            with try_lock(path) as mine:
                return build(path) if mine else None
        except OSError as error:
            is_of_data = error.filename in request.texts
            if is_of_data and request.trusted and error.errno == errno.ENOENT:
                raise StaleIndexError(
                    f"{error.filename} was removed after this dataset was opened. Open the dataset again."
                ) from None
            if is_of_data or error.errno not in _NO_WRITING:
                raise
            refusal = error
    raise OSError(refusal.errno, f"Cannot write the index ({refusal.strerror}). {advice}", name)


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


def _without_building(request: Request, found: dict[str, _Found], verify: bool) -> Index | Request:
    """Find an index under another name, or a request that others can serve without a scan. Or raise."""
    # An index for another key has a name of its own if the usual one was taken.
    for index, covered in naming.open_each(request, naming.relatives(request)):
        if index.path not in found and tuple(covered) == request.texts:
            found[index.path] = _inspect(request, index.path, verify)
            if usable := found[index.path].usable:
                return usable
    earlier = retention.as_superseded(request) if request.is_sorted else request
    if earlier is not None and len(reused_parts(earlier)) == len(earlier.paths):
        return replace(earlier, build="auto")
    problem = max(found.values(), key=lambda each: each.flaw).problem
    raise StaleIndexError(
        f'No usable index, and build="never": {problem or f"there is none at {next(iter(found))}"}. '
        f"Build it with: {request.command()}"
    )


def publish_index(request: Request, force: bool, scanner: Scanner | None) -> tuple[Index, bool, str]:
    """See that a whole, fresh index lies beside the data or at `index_file`. Also returns where that is."""
    urls = naming.published_urls(request)
    if not urls:
        index, built = open_index(request, force=force, verify=True, cache=False, scanner=scanner)
        return index, built, index.path
    # An index that is published under a name without the prefix is kept up to date there.
    older = [url for url in urls[2:] if published.fetch(url, again=True) not in (None, published.FOREIGN)]
    for url in older + urls[:2]:
        version = published.fetch(url, again=True)
        if version is None or (version != published.FOREIGN and _may_replace(request, cached_copy(url))):
            index, built = open_index(request, force=force, verify=True, scanner=scanner)
            if published.version(local(index.path)) == version:
                return index, built, url.text
            try:
                url.store.put(index.path, url)
            except OSError as error:
                advice = "This machine will use its cached copy. For others, pass --index-file"
                raise OSError(
                    error.errno, f"Cannot publish the index: {error.strerror}. {advice}", str(url)
                ) from None
            return index, True, url.text
    raise InputError(f"Cannot use {urls[-1]} as the index: it is another file. Give another index_file.")


def _superseded(url: Location) -> bool:
    """Fetch the published index if it is new, and tell whether that changed the cache's copy."""
    before = published.version(local(cached_copy(url)))
    try:
        published.fetch(url)
    except OSError:  # The copy in hand is fresh, so a cache that cannot be written to is no obstacle.
        return False
    return published.version(local(cached_copy(url))) != before


def _inspect_alone(request: Request, path: str, verify: bool = False) -> _Found:
    """Judge the index file, whatever the state of its data."""
    return _inspect(replace(request, check_fresh=False, on_corrupt="skip"), path, verify)


def _is_damaged(request: Request, path: str, flaw: _Flaw) -> bool:
    """Tell whether an index that had `flaw` is damaged still. Another process may have replaced it."""
    return flaw is _Flaw.DAMAGED and _inspect_alone(request, path, verify=True).flaw is _Flaw.DAMAGED


def _may_replace(request: Request, path: str) -> bool:
    return _inspect_alone(request, path).free
