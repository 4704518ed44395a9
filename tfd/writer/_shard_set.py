"""The files of a sharded dataset: their names, the open shard, and the index."""

from __future__ import annotations

import contextlib
import errno
import os
import re

from tfd._core import FrameBuffer
from tfd._index import published
from tfd._index.config import IndexConfig
from tfd._index.opening import publish_index
from tfd._inputs.resolve import resolve
from tfd._storage.atomic import require_rename
from tfd._storage.store import Location
from tfd.errors import InputError
from tfd.writer._sink import Sink, resolve_compression
from tfd.writer._staging import Staging

_SUFFIXES = {None: ".tfrecord", "gzip": ".tfrecord.gz", "zlib": ".tfrecord.zlib"}
_ANY_SHARD = r"-\d{5,}-of-\d{5,}\.tfrecord(?:\.gz|\.zlib)?"
_ANY_INDEX = r"-00000-of-(\d{5,})(?:\.tfrecord)?(?:_unified_tot(\d+))?(?:\.[0-9a-f]{12})?\.index"


class ShardSet:
    """Has one shard open at a time, as `frames` and `sink`. The caller takes care of threads.

    A shard's name holds the count, so each full shard waits in a hidden folder until the end.
    """

    def __init__(
        self, prefix: Location, compression: str | None, level: int, sync: bool, index: bool, key: str | None
    ) -> None:
        self.location, self._store, self._stem = prefix, prefix.store, prefix.name
        if not self._stem or prefix.folder.endswith("://"):
            raise InputError(f"{prefix!r} is a folder. Add the start of the shards' names, such as 'train'.")
        if len(os.fsencode(self._stem)) > 200:  # Better said now than after all the writing.
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), prefix.text)
        self._folder = prefix.sibling("").resolved()
        self._compression = resolve_compression(prefix.text, compression)
        self._level, self._sync, self._index, self._key = level, sync, index, key
        self._pid = os.getpid()
        self._ended = False
        self.paths: list[Location] = []
        self._store.connect()  # A missing package is better found before all the writing.
        self._staging = Staging(prefix, self._listed_shards, sync)
        try:
            require_rename(self._folder.child(self._stem + _SUFFIXES[None]))
            self._open_shard()
        except BaseException:
            self._staging.discard()
            raise

    @property
    def closed(self) -> bool:
        return self._ended or self._pid != os.getpid()

    def _open_shard(self) -> None:
        frames, staged = FrameBuffer(), self._staging.add()
        self.sink = Sink(
            staged,
            frames,
            compression=self._compression,
            compression_level=self._level,
            atomic=not staged.store.is_mounted,
            sync=self._sync,
            staged=True,
        )
        self.sink.path = self.location.text
        self.frames = frames

    def next_shard(self) -> None:
        self.sink.close()
        self._open_shard()

    def close(self) -> None:
        if self.closed:
            return
        try:
            self.sink.close()
        except BaseException:
            self.abort()
            raise
        self._ended = True
        targets = self._targets()
        self._staging.publish(targets, self._older_shards)
        self.paths = targets
        self._remove_old_indexes()
        if self._index:
            publish_index(IndexConfig.of(resolve(self.paths), self._key), force=True)

    def abort(self) -> None:
        if not self.closed:
            self._ended = True
            self.sink.abort()
            self._staging.discard()

    def set_aside(self, may_publish: bool) -> str:
        self._ended = True
        self.sink.close()
        return f"Nothing was replaced. {self._staging.whereabouts(self._targets()[0])}"

    def _targets(self) -> list[Location]:
        count, suffix = len(self._staging.files), _SUFFIXES[self._compression]
        return [self._folder.child(f"{self._stem}-{n:05d}-of-{count:05d}{suffix}") for n in range(count)]

    def _named(self, pattern: str) -> list[tuple[Location, re.Match[str]]]:
        """Match the names in the folder that start with the prefix."""
        if not self._store.can_list:
            return []
        try:
            found = self._store.list(self._folder)
        except FileNotFoundError:
            return []
        matches = re.compile(re.escape(self._stem) + pattern).fullmatch
        files = sorted(found.files + found.irregular)
        return [(file, match) for file in files if (match := matches(file.name))]

    def _listed_shards(self) -> list[Location]:
        return [file for file, _ in self._named(_ANY_SHARD)]

    def _older_shards(self) -> list[Location]:
        """Return the shards to replace. Of those on a web server, only a first one of our name is known."""
        if self._store.can_list:
            return self._listed_shards()
        with (first := self._targets()[0]).optional():
            return [first] if first.is_file() else []
        return []

    def _remove_old_indexes(self) -> None:
        """Remove our indexes of exactly an older set. One that covers other files as well stays."""
        for index, match in self._named(_ANY_INDEX):
            with contextlib.suppress(OSError):
                if int(match[1]) == int(match[2] or 1) and published.version(index) not in (
                    None,
                    published.FOREIGN,
                ):
                    index.remove()
