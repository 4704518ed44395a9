"""The files of a sharded dataset: hidden while they are written, then put in the place of an older set."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil

from tfd._core import FrameBuffer, IndexFault
from tfd.errors import InputError
from tfd.index import prebuild
from tfd.index.container import ForeignFile
from tfd.index.layout import Index
from tfd.storage.atomic import TEMP_SUFFIX, sync_path
from tfd.writer._sink import Sink, resolve_compression

_SUFFIXES = {None: ".tfrecord", "gzip": ".tfrecord.gz", "zlib": ".tfrecord.zlib"}
_ANY_SHARD = r"-\d{5,}-of-\d{5,}\.tfrecord(?:\.gz|\.zlib)?"
_ANY_INDEX = r"-00000-of-(\d{5,})(?:\.tfrecord)?(?:_unified_tot(\d+))?(?:\.[0-9a-f]{12})?\.index"


class ShardSet:
    """Has one shard open at a time, as `frames` and `sink`. The caller takes care of threads."""

    def __init__(
        self, prefix: str, compression: str | None, level: int, sync: bool, index: bool, key: str | None
    ) -> None:
        self.path = prefix
        folder, self._stem = os.path.split(prefix)
        if not self._stem:
            raise InputError(f"{prefix!r} is a folder. Add the start of the shards' names, such as 'train'.")
        self._folder = os.path.realpath(folder)
        self._compression = resolve_compression(prefix, compression)
        self._level, self._sync, self._index, self._key = level, sync, index, key
        self._pid = os.getpid()
        self._ended = False
        self._count = 0
        self.paths: list[str] = []
        os.makedirs(self._folder, exist_ok=True)
        name = os.fsencode(self._stem)[:200].decode(errors="ignore")
        if len(os.fsencode(self._stem)) > 200:  # Better said now than after all the writing.
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), prefix)
        self._staging = os.path.join(self._folder, f".{name}.{os.urandom(6).hex()}{TEMP_SUFFIX}")
        os.mkdir(self._staging)
        try:
            self._open_shard()
        except BaseException:
            shutil.rmtree(self._staging, ignore_errors=True)
            raise

    @property
    def closed(self) -> bool:
        return self._ended or self._pid != os.getpid()

    def _staged(self, name: object) -> str:
        return os.path.join(self._staging, f"{name}{TEMP_SUFFIX}")

    def _open_shard(self) -> None:
        frames = FrameBuffer()
        self.sink = Sink(
            self._staged(self._count),
            frames,
            compression=self._compression,
            compression_level=self._level,
            atomic=False,
            sync=self._sync,
        )
        self.sink.path = self.path
        self.frames = frames
        self._count += 1

    def next_shard(self) -> None:
        self.sink.close()
        self._open_shard()

    def close(self) -> None:
        if self.closed:
            return
        try:
            self.sink.close()
            self._publish()
        finally:
            self.abort()
        self._remove_old_indexes()
        if self._sync:
            sync_path(self._folder)
        if self._index:
            prebuild(self.paths, key=self._key, force=True)

    def abort(self) -> None:
        if not self.closed:
            self._ended = True
            self.sink.abort()
            shutil.rmtree(self._staging, ignore_errors=True)

    def _named(self, pattern: str) -> list[re.Match[str]]:
        matches = map(re.compile(re.escape(self._stem) + pattern).fullmatch, sorted(os.listdir(self._folder)))
        return [match for match in matches if match]

    def _publish(self) -> None:
        """The old shards all leave before a new one comes, so that not even a kill leaves a mix."""
        start, suffix = os.path.join(self._folder, self._stem), _SUFFIXES[self._compression]
        paths = [f"{start}-{n:05d}-of-{self._count:05d}{suffix}" for n in range(self._count)]
        old = [os.path.join(self._folder, match[0]) for match in self._named(_ANY_SHARD)]
        moves = [(path, self._staged(os.path.basename(path))) for path in old if not os.path.isdir(path)]
        moves += [(self._staged(n), path) for n, path in enumerate(paths)]
        started = []
        try:
            for source, target in moves:
                started.append((source, target))
                os.rename(source, target)
        except BaseException:
            self._ended = True  # If undoing fails too, the hidden folder has old shards and must stay.
            for source, target in reversed(started):
                if not os.path.lexists(source) and os.path.lexists(target):
                    os.rename(target, source)
            self._ended = False
            raise
        self.paths = paths

    def _remove_old_indexes(self) -> None:
        """Remove our indexes of exactly an older set. One that covers other files as well stays."""
        for match in self._named(_ANY_INDEX):
            if int(match[1]) == int(match[2] or 1):
                path = os.path.join(self._folder, match[0])
                with contextlib.suppress(OSError, ForeignFile, IndexFault):
                    Index(path)
                    os.unlink(path)
