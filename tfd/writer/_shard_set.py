"""The files of a sharded dataset: hidden while they are written, then swapped with an older set."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from tfd._core import FrameBuffer
from tfd._index import prebuild, published
from tfd._storage.atomic import require_rename, sync_path
from tfd._storage.local import local
from tfd._storage.outputs import locked
from tfd._storage.store import TEMP_SUFFIX, Location, temp_name
from tfd._util.threads import ordered_map
from tfd.errors import InputError
from tfd.writer._sink import Sink, resolve_compression

_T = TypeVar("_T")

_SUFFIXES = {None: ".tfrecord", "gzip": ".tfrecord.gz", "zlib": ".tfrecord.zlib"}
_ANY_SHARD = r"-\d{5,}-of-\d{5,}\.tfrecord(?:\.gz|\.zlib)?"
_ANY_INDEX = r"-00000-of-(\d{5,})(?:\.tfrecord)?(?:_unified_tot(\d+))?(?:\.[0-9a-f]{12})?\.index"


class ShardSet:
    """Has one shard open at a time, as `frames` and `sink`. The caller takes care of threads.

    A shard's name holds the count, so each full shard waits in a hidden folder until the end. A web server
    can neither list nor move files, so its shards wait on the local disk.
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
        hidden = self._folder.child(temp_name(self._stem))
        self._staging = hidden if self._store.can_list else local(tempfile.mkdtemp(TEMP_SUFFIX))
        self._staging.store.make_folder(self._staging)
        self._disposable: list[Location] = []  # The new shards, and once they are published, the old ones.
        try:
            require_rename(self._folder.child(self._stem + _SUFFIXES[None]))
            self._open_shard()
        except BaseException:
            self._clean_up()
            raise

    @property
    def closed(self) -> bool:
        return self._ended or self._pid != os.getpid()

    def _staged(self, name: str) -> Location:
        return self._staging.child(f"{name}{TEMP_SUFFIX}")

    def _open_shard(self) -> None:
        frames, staged = FrameBuffer(), self._staged(f"{len(self._disposable):05d}")
        self._disposable.append(staged)
        self.sink = Sink(
            staged,
            frames,
            compression=self._compression,
            compression_level=self._level,
            atomic=not staged.store.is_mounted,
            sync=self._sync,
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
            try:
                with locked(self._folder):  # Or two sets could mix.
                    self._publish()
            except OSError as error:
                message = f"{str(error.strerror or error).rstrip('.')}. {self.set_aside()}"
                raise (
                    OSError(error.errno, message, error.filename) if error.errno else OSError(message)
                ) from None
        finally:
            self.abort()
        self._remove_old_indexes()
        if self._sync and self._folder.local_path:
            sync_path(self._folder.local_path)
        if self._index:
            prebuild(self.paths, key=self._key, force=True)

    def abort(self) -> None:
        if not self.closed:
            self._ended = True
            self.sink.abort()
            self._clean_up()

    def _clean_up(self) -> None:
        with contextlib.suppress(OSError):
            self._each(_remove_if_there, self._disposable)
            self._staging.store.remove_folder(self._staging)

    def would_replace(self) -> bool:
        """Return whether closing might replace a shard."""
        try:
            return bool(self._named(_ANY_SHARD)) if self._store.can_list else self._target(0).is_file()
        except OSError:
            return True

    def set_aside(self) -> str:
        """End without deleting a shard, and return a sentence that says where they are."""
        self.sink.close()
        self._ended = True
        return (
            f"Every unpublished shard is kept in {self._staging}, "
            f"where {self._disposable[0].name} is {self._target(0).name}, and so on."
        )

    def _target(self, shard: int) -> Location:
        count, suffix = len(self._disposable), _SUFFIXES[self._compression]
        return self._folder.child(f"{self._stem}-{shard:05d}-of-{count:05d}{suffix}")

    def _named(self, pattern: str) -> list[re.Match[str]]:
        """Match the names in the folder that start with the prefix."""
        if not self._store.can_list:
            return []
        try:
            found = self._store.list(self._folder)
        except FileNotFoundError:
            return []
        names = sorted(file.name for file in found.files + found.irregular)
        return list(filter(None, map(re.compile(re.escape(self._stem) + pattern).fullmatch, names)))

    def _each(self, step: Callable[[_T], None], items: Sequence[_T]) -> None:
        """Apply a step to each item. No step is still running when this returns or raises."""
        exiting = not threading.main_thread().is_alive()  # Then no thread can be started.
        threads = 0 if exiting else self._store.executor_for([self._folder])
        list(ordered_map(step, items, threads, interruptible=False))

    def _publish(self) -> None:
        coming = [(staged, self._target(shard)) for shard, staged in enumerate(self._disposable)]
        if self._store.can_list:
            old = [
                (self._folder.child(match[0]), self._staged(match[0])) for match in self._named(_ANY_SHARD)
            ]
            self._swap(old, coming)
            self._disposable = [parked for _, parked in old]
        else:
            for source, target in coming:
                self._store.put(source.path, target)
        self.paths = [target for _, target in coming]

    def _swap(
        self, leaving: list[tuple[Location, Location]], coming: list[tuple[Location, Location]]
    ) -> None:
        """Move all the old shards out before a new one comes, so that not even a kill leaves a mix."""
        all_left = False
        try:
            self._each(lambda pair: self._store.move(*pair), leaving)
            all_left = True
            self._each(lambda pair: self._store.move(*pair), coming)
        except BaseException:
            with contextlib.suppress(OSError):  # What cannot be moved back stays where it is.
                self._each(self._move_back, coming if all_left else [])
                self._each(self._move_back, leaving)
            raise

    def _move_back(self, move: tuple[Location, Location]) -> None:
        """Undo a move, which may not have begun, or may have made its copy and not removed the source."""
        source, target = move
        if source.is_file():
            _remove_if_there(target)
        else:
            with contextlib.suppress(FileNotFoundError):  # The source is a broken link that never moved.
                self._store.move(target, source)

    def _remove_old_indexes(self) -> None:
        """Remove our indexes of exactly an older set. One that covers other files as well stays."""
        for match in self._named(_ANY_INDEX):
            with contextlib.suppress(OSError):
                index = self._folder.child(match[0])
                if int(match[1]) == int(match[2] or 1) and published.version(index) not in (
                    None,
                    published.FOREIGN,
                ):
                    index.remove()


def _remove_if_there(file: Location) -> None:
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        file.remove()
