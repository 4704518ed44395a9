"""The files of a sharded dataset: hidden while they are written, then put in the place of an older set."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil

from tfd._core import FrameBuffer, IndexFault
from tfd._index import prebuild
from tfd._index.container import ForeignFile
from tfd._index.layout import Index
from tfd._storage.atomic import TEMP_SUFFIX, sync_path
from tfd._storage.outputs import locked
from tfd._storage.remote import Url
from tfd.errors import InputError
from tfd.writer._sink import Sink, resolve_compression

_SUFFIXES = {None: ".tfrecord", "gzip": ".tfrecord.gz", "zlib": ".tfrecord.zlib"}
ANY_SHARD = r"-\d{5,}-of-\d{5,}\.tfrecord(?:\.gz|\.zlib)?"
_ANY_INDEX = r"-00000-of-(\d{5,})(?:\.tfrecord)?(?:_unified_tot(\d+))?(?:\.[0-9a-f]{12})?\.index"


class ShardSet:
    """Has one shard open at a time, as `frames` and `sink`. The caller takes care of threads."""

    def __init__(
        self, prefix: str, compression: str | None, level: int, sync: bool, index: bool, key: str | None
    ) -> None:
        self.path = prefix
        folder, self._stem = os.path.split(prefix)
        remote = isinstance(prefix, Url)
        if not self._stem or (remote and folder.endswith(":")):
            raise InputError(f"{prefix!r} is a folder. Add the start of the shards' names, such as 'train'.")
        self._folder = folder if remote else os.path.realpath(folder)
        self._compression = resolve_compression(prefix, compression)
        self._level, self._sync, self._index, self._key = level, sync and not remote, index, key
        self._pid = os.getpid()
        self._ended = False
        self._count = 0
        self.paths: list[str] = []
        if len(os.fsencode(self._stem)) > 200:  # Better said now than after all the writing.
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), prefix)
        self._staging = self._make_staging()
        try:
            self._open_shard()
        except BaseException:
            shutil.rmtree(self._staging, ignore_errors=True)
            raise

    @property
    def closed(self) -> bool:
        return self._ended or self._pid != os.getpid()

    def _make_staging(self) -> str:
        os.makedirs(self._folder, exist_ok=True)
        name = os.fsencode(self._stem).decode(errors="ignore")
        staging = os.path.join(self._folder, f".{name}.{os.urandom(6).hex()}{TEMP_SUFFIX}")
        os.mkdir(staging)
        return staging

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

    def _finish_shard(self) -> None:
        self.sink.close()

    def next_shard(self) -> None:
        self._finish_shard()
        self._open_shard()

    def close(self) -> None:
        if self.closed:
            return
        try:
            self._finish_shard()
            with locked(self.path if isinstance(self.path, Url) else self._folder):  # Or two sets could mix.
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

    def has_older_set(self) -> bool:
        return bool(self._named(ANY_SHARD))

    def _names(self) -> list[str]:
        return os.listdir(self._folder)

    def _new_names(self) -> list[str]:
        suffix = _SUFFIXES[self._compression]
        return [f"{self._stem}-{n:05d}-of-{self._count:05d}{suffix}" for n in range(self._count)]

    def _named(self, pattern: str) -> list[re.Match[str]]:
        matches = map(re.compile(re.escape(self._stem) + pattern).fullmatch, sorted(self._names()))
        return [match for match in matches if match]

    def _publish(self) -> None:
        """The old shards all leave before a new one comes, so that not even a kill leaves a mix."""
        paths = [os.path.join(self._folder, name) for name in self._new_names()]
        old = [os.path.join(self._folder, match[0]) for match in self._named(ANY_SHARD)]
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
                with contextlib.suppress(OSError, ForeignFile, IndexFault):
                    self._remove_index(match[0])

    def _remove_index(self, name: str) -> None:
        Index(path := os.path.join(self._folder, name))  # Raises for a file that is not ours.
        os.unlink(path)
