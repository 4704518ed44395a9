"""Shards that wait in a hidden folder while they are written, and are then swapped with an older set."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tfd._storage.atomic import AtomicFile, sync_path
from tfd._storage.local import local
from tfd._storage.outputs import locked
from tfd._storage.store import TEMP_SUFFIX, Location, temp_name
from tfd._util.threads import ordered_map
from tfd.errors import InputError
from tfd.writer._guard import Guard, holds_data, rival, with_sentence

_T = TypeVar("_T")
_Moves = list[tuple[Location, Location]]


class Staging:
    """The hidden folder of the set that `place` names. `watch` is for the `Guard`.

    A web server can neither list nor move files, so its shards wait on the local disk.
    """

    def __init__(self, place: Location, watch: Callable[[], Sequence[Location]], sync: bool = False) -> None:
        self._place, self._store, self._sync = place, place.store, sync
        self._parent = place.sibling("").resolved()
        self._guard = Guard(place, watch)
        name = temp_name(place.name)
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
        self.files: list[Location] = []

    def add(self) -> Location:
        """Return where to write the next shard."""
        self.files.append(self._folder.child(f"{len(self.files):05d}{TEMP_SUFFIX}"))
        return self.files[-1]

    def whereabouts(self, first_target: Location) -> str:
        return (
            f"Every unpublished shard is kept in {self._folder}, "
            f"where {self.files[0].name} is {first_target.name}, and so on."
        )

    def discard(self) -> None:
        self._clean_up(self.files)

    def publish(self, targets: list[Location], older: Callable[[], list[Location]]) -> None:
        """Give the shards these names, in place of the `older` ones. If that fails, no record is deleted."""
        try:
            with self._alone():
                self._guard.check(self.files, old := older())
                parked = self._replace(old, list(zip(self.files, targets, strict=True)))
            if self._sync and self._parent.local_path:
                sync_path(self._parent.local_path)  # Before the old shards go.
        except (InputError, OSError) as error:
            with contextlib.suppress(OSError):
                if isinstance(error, InputError) and not any(map(holds_data, self.files)):
                    self.discard()
                    raise
            raise with_sentence(error, self.whereabouts(targets[0])) from None
        self._clean_up(parked)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Keep other writers from publishing meanwhile, or two sets could mix. A bucket has no locks."""
        with locked(self._parent), contextlib.ExitStack() as stack:
            if self._claim is not None:
                try:
                    AtomicFile(self._claim, replace=False).commit()
                except FileExistsError:
                    raise rival(self._place) from None
                stack.callback(self._release, self._claim)
            yield

    @staticmethod
    def _release(claim: Location) -> None:
        with contextlib.suppress(OSError):
            claim.remove()

    def _replace(self, old: list[Location], coming: _Moves) -> list[Location]:
        """Put the new shards in place, and return the files that are then of no more use."""
        if self._store.can_list:
            parked = [self._folder.child(f"old-{n}-{file.name}{TEMP_SUFFIX}") for n, file in enumerate(old)]
            self._swap(list(zip(old, parked, strict=True)), coming)
            return parked
        if left := set(old) - {target for _, target in coming}:
            raise InputError(
                f"{min(left)} is from an earlier, longer run, and tfd cannot remove files from this server. "
                "Delete that run, or choose another name."
            )
        for source, target in coming:
            self._store.put(source.path, target)
        return self.files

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
