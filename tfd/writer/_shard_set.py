"""Shards that wait in a hidden folder while they are written, and are then swapped with an older set."""

from __future__ import annotations

import concurrent.futures
import contextlib
import errno
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import BinaryIO, TypeVar

from tfd._compression.codecs import CODECS
from tfd._index import published
from tfd._storage.atomic import AtomicFile, require_rename, sync_path
from tfd._storage.local import local
from tfd._storage.outputs import locked
from tfd._storage.store import TEMP_SUFFIX, Location, temp_name
from tfd._util.threads import TaskGroup, ordered_map
from tfd.errors import InputError
from tfd.writer._guard import Guard, conflict, extend_message, holds_data

_ANY_SHARD = r"-\d{{5,}}-of-\d{{5,}}{}(?:\.gz|\.zlib)?"
_ANY_INDEX = r"-00000-of-(\d{5,})(?:\.tfrecord)?(?:_unified_tot(\d+))?(?:\.[0-9a-f]{12})?\.index"
_ANY_TAR_INDEX = r"-00000-of-\d{5,}(?:\.tar)?(?:_unified)?(?:\.[0-9a-f]{12})?\.tar_index"
_PATIENCE_SECONDS = 0.5

_T = TypeVar("_T")
_Moves = list[tuple[Location, Location]]


class Staging:
    """The hidden folder of the set that `location` names. `watch` is for the `Guard`.

    A web server can neither list nor move files, so its shards wait on the local disk.
    """

    def __init__(
        self, location: Location, watch: Callable[[], Sequence[Location]], sync: bool = False
    ) -> None:
        self._location, self._store, self._sync = location, location.store, sync
        self._parent = location.sibling("").resolved()
        self._store.make_folder(self._parent)
        require_rename(self._parent.child(location.name + TEMP_SUFFIX))
        self._guard = Guard(location, watch)
        name = temp_name(location.name)
        self._claim: Location | None = None
        if self._store.can_list and not self._store.is_mounted:
            self._claim = self._parent.child(f"{name.rsplit('.', 2)[0]}.publishing{TEMP_SUFFIX}")
            with self._claim.optional():
                if self._claim.is_file():  # A killed writer left it.
                    self._claim.remove()
        self._folder = (
            self._parent.child(name) if self._store.can_list else local(tempfile.mkdtemp(TEMP_SUFFIX))
        )
        self._folder.store.make_folder(self._folder)
        self._files: list[Location] = []
        self._is_kept = False

    def add(self) -> Location:
        """Return where to write the next shard."""
        self._files.append(self._folder.child(f"{len(self._files):05d}{TEMP_SUFFIX}"))
        return self._files[-1]

    def keep(self, first_target: Location) -> str:
        """Make `discard` leave the shards alone, and return a sentence that says where they are."""
        self._is_kept = True
        return (
            f"Every unpublished shard is kept in {self._folder}, "
            f"where {self._files[0].name} is {first_target.name}, and so on."
        )

    def discard(self) -> None:
        if self._is_kept:
            return
        if self._folder.store.is_mounted or not isinstance(sys.exc_info()[1], KeyboardInterrupt):
            return self._clean_up(self._files)
        # After Ctrl-C, go on only while the server answers. Readers never see what is left.
        group = TaskGroup(self._store.executor_for([self._parent]) or 1)
        with contextlib.closing(group), contextlib.suppress(concurrent.futures.TimeoutError):
            for removal in [group.submit(_remove_if_there, file) for file in self._files]:
                removal.exception(_PATIENCE_SECONDS)
            self._clean_up([])

    def publish(self, targets: list[Location], older: Callable[[], list[Location]]) -> None:
        """Give the shards these names, in place of the `older` ones. If that fails, no record is deleted."""
        kept = self.keep(targets[0])
        try:
            with self._exclusive():
                self._guard.check(self._files, old := older())
                moved_out = self._replace(old, list(zip(self._files, targets, strict=True)))
            if self._sync and self._parent.local_path:
                sync_path(self._parent.local_path)  # Before the old shards go.
        except (InputError, OSError) as error:
            with contextlib.suppress(OSError):
                if isinstance(error, InputError) and not any(map(holds_data, self._files)):
                    self._clean_up(self._files)
                    raise
            raise extend_message(error, kept) from None
        self._clean_up(moved_out)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Keep other writers from publishing meanwhile, or two sets could mix. A bucket has no locks."""
        with locked(self._parent), contextlib.ExitStack() as stack:
            if self._claim is not None:
                try:
                    AtomicFile(self._claim, replace=False).commit()
                except FileExistsError:
                    raise conflict(self._location) from None
                stack.callback(self._release, self._claim)
            yield

    @staticmethod
    def _release(claim: Location) -> None:
        with contextlib.suppress(OSError):
            claim.remove()

    def _replace(self, old: list[Location], coming: _Moves) -> list[Location]:
        """Put the new shards in place, and return the files that are then of no more use."""
        if self._store.can_list:
            moved_out = [
                self._folder.child(f"old-{n}-{file.name}{TEMP_SUFFIX}") for n, file in enumerate(old)
            ]
            self._swap(list(zip(old, moved_out, strict=True)), coming)
            return moved_out
        if left := set(old) - {target for _, target in coming}:
            raise InputError(
                f"{min(left)} is from an earlier, longer run, and tfd cannot remove files from this server. "
                "Delete that run, or choose another name."
            )
        for source, target in coming:
            self._store.put(source.path, target)
        return self._files

    def _swap(self, leaving: _Moves, coming: _Moves) -> None:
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

    def _clean_up(self, files: list[Location]) -> None:
        with contextlib.suppress(OSError):
            self._each(_remove_if_there, files)
            self._folder.store.remove_folder(self._folder)

    def _each(self, step: Callable[[_T], None], items: Sequence[_T]) -> None:
        """Apply a step to each item. No step is still running when this returns or raises."""
        exiting = not threading.main_thread().is_alive()  # Then no thread can be started.
        threads = 0 if exiting else self._store.executor_for([self._parent])
        list(ordered_map(step, items, threads, interruptible=False))


def _remove_if_there(file: Location) -> None:
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        file.remove()


class ShardSet(Staging):
    """The shards `<prefix>-00000-of-00012<extension>`, which replace every older shard of that prefix.

    A `Sink` writes one after another to `file`. Or workers write to the locations from `add`, in any order.
    `beside` has the names and contents of further files, which are replaced together with the shards.
    """

    def __init__(
        self,
        prefix: Location,
        extension: str,
        compression: str | None,
        sync: bool,
        beside: Mapping[str, bytes] = {},
    ) -> None:
        if not prefix.name or prefix.folder.endswith("://"):
            raise InputError(f"{prefix!r} is a folder. Add the start of the shards' names, such as 'train'.")
        if len(os.fsencode(prefix.name)) > 200:  # Better said now than after all the writing.
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), prefix.text)
        self._extension, self._suffix = extension, extension + suffix_for(compression)
        self._open: AtomicFile | None = None
        self.beside = dict(beside)
        self.paths: list[Location] = []  # Once they are published.
        prefix.store.connect()  # A missing package is better found before all the writing.
        super().__init__(prefix, self._listed_shards, sync)

    @property
    def file(self) -> BinaryIO:
        self._open = self._open or AtomicFile(self.add(), sync=self._sync)
        return self._open.file

    def end_shard(self) -> None:
        if self._open:
            self._open.commit()
            self._open = None

    def commit(self) -> None:
        self.end_shard()
        targets = self._targets()
        for content in self.beside.values():
            self.file.write(content)
            self.end_shard()
        self.publish([*targets, *map(self._parent.child, self.beside)], self._older_shards)
        self.paths = targets
        for index, match in self._named(_ANY_TAR_INDEX if self._extension == ".tar" else _ANY_INDEX):
            with contextlib.suppress(OSError):
                # One that is known to cover other files as well stays.
                is_of_one_set = not match.groups() or int(match[1]) == int(match[2] or 1)
                if is_of_one_set and published.version(index) not in (None, published.FOREIGN):
                    index.remove()

    def discard(self) -> None:
        if self._open:
            self._open.discard()
        super().discard()

    def set_aside(self, may_publish: bool) -> str:
        kept = self.keep(self._targets()[0])
        self.end_shard()
        return f"Nothing was replaced. {kept}"

    def _targets(self) -> list[Location]:
        name, count = self._location.name, len(self._files)
        return [self._parent.child(shard_name(name, n, count) + self._suffix) for n in range(count)]

    def _named(self, pattern: str) -> list[tuple[Location, re.Match[str]]]:
        """Match the names in the folder that start with the prefix."""
        matches = re.compile(re.escape(self._location.name) + pattern).fullmatch
        return [(file, match) for file in files_in(self._parent) if (match := matches(file.name))]

    def _listed_shards(self) -> list[Location]:
        return [file for file in files_in(self._parent) if self._replaces(file.name)]

    def _replaces(self, name: str) -> bool:
        pattern = re.escape(self._location.name) + _ANY_SHARD.format(re.escape(self._extension))
        return name in self.beside or bool(re.fullmatch(pattern, name))

    def refuse_to_replace(self, inputs: Sequence[Location]) -> None:
        """A bucket has many spellings, so there a file of the same folder name, name and size is an input."""

        def identity(file: Location) -> object:
            with contextlib.suppress(FileNotFoundError), file.optional():
                if file.store.is_mounted:
                    return os.stat(file.path)[1:3]  # Its inode and device.
                return os.path.basename(os.path.normpath(file.folder)), file.name, file.stat().size
            return object()

        inputs = [file for file in inputs if file.store.is_mounted or self._replaces(file.name)]
        older = (
            self._listed_shards() if self._store.can_list else [self._parent.child(f.name) for f in inputs]
        )
        taken = set(map(identity, older))
        for file in inputs if taken else ():
            if identity(file) in taken:
                raise InputError(
                    f"{self._location} would replace its own input {file}. Choose another prefix."
                )

    def _older_shards(self) -> list[Location]:
        """Return the shards to replace. Of those on a web server, only a first one of our name is known."""
        if self._store.can_list:
            return self._listed_shards()
        with (first := self._targets()[0]).optional():
            return [first] if first.is_file() else []
        return []


def shard_name(prefix: str, number: int, count: int) -> str:
    return f"{prefix}-{number:05d}-of-{count:05d}"


def suffix_for(compression: str | None) -> str:
    return CODECS[compression].suffixes[0] if compression else ""


def files_in(folder: Location) -> list[Location]:
    """Return a folder's files and broken links, or none if it is missing or cannot be listed."""
    with contextlib.suppress(FileNotFoundError):
        if folder.store.can_list:
            found = folder.store.list(folder)
            return sorted(found.files + found.irregular)
    return []
