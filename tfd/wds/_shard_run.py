"""The files of one `ShardWriter`, which never mix with those of an earlier run."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator

from tfd._storage.atomic import AtomicFile
from tfd._storage.store import Location
from tfd._storage.streams import StreamStore
from tfd.errors import InputError
from tfd.writer._shard_set import Staging
from tfd.writer._sink import Sink

_ATTRIBUTE = "user.tfd.start"
_SIDECAR = ".{}.tfd-start"
_YES, _NO = b"1", b"0"


class ShardRun:
    """Writes each shard under its name or, if the first name is taken, keeps all hidden until `close`.

    The earlier run is the shards that follow the first without a gap. With a `start`, other writers may
    share the pattern, so it is only those that this run writes again, and the next shard must be one that
    another writer marked as its first. `in_place` is for a caller's opener.
    """

    def __init__(self, locate: Callable[[int], Location], start: int | None, in_place: bool) -> None:
        self._locate, self._is_alone, self._first = locate, start is None, start or 0
        self.location = first = locate(self._first)
        self._targets: list[Location] = []
        self._written: list[Location] = []
        self._pid, self._ended = os.getpid(), False
        self.sink: Sink | None = None  # That of the open shard.
        self.staging = Staging(first, lambda: [first]) if not in_place and _exists(first) else None
        self._claim = contextlib.ExitStack()  # The writer before this one may close first.
        if start and self.staging:
            self._claim.callback(_mark, first, _YES if _is_start(first) else _NO)
            _mark(first, of_any_version=True)

    @property
    def closed(self) -> bool:
        return self._ended or self._pid != os.getpid()

    def check_open(self) -> None:
        if self.closed:
            why = "is closed" if self._ended else "belongs to the parent process; open one per process"
            raise ValueError(f"{self.location}: the writer {why}")

    def add(self) -> tuple[Location, Location]:
        """Return the next shard's name, and where to write it."""
        target = self._locate(self._first + len(self._targets))
        if self.staging is None and _exists(target):
            raise InputError(
                f"{target} is from another run, and is not replaced. Delete that run, or choose another "
                "pattern or start_shard."
            )
        self._targets.append(target)
        self._written.append(self.staging.add() if self.staging else target)
        return target, self._written[-1]

    def mark_start(self) -> None:
        """Mark the first shard, once it is finished."""
        if self._first and len(self._written) == 1:
            (_set_attribute if self.staging else _mark)(self._written[0], _YES)

    def _following(self) -> Iterator[Location]:
        numbers = itertools.count(self._first + len(self._targets))
        return itertools.takewhile(_exists, map(self._locate, numbers))

    def _older(self) -> list[Location]:
        if not self._is_alone and (left := next(self._following(), None)) and not _is_start(left):
            raise InputError(
                f"{left} follows this run's last shard, and no writer began there, so two runs would be "
                "mixed. Delete it and the shards after it or, if this is the only writer, omit start_shard."
            )
        return [*filter(_exists, self._targets), *(self._following() if self._is_alone else ())]

    def close(self) -> None:
        """Publish the shards that are hidden. The last one must be finished."""
        self._ended = True
        if self.staging:
            with self._claim:
                self.staging.publish(self._targets, self._older)
                self._claim.pop_all()
            if self._first:
                _mark(self.location)

    def abort(self) -> None:
        self._ended = True
        if self.sink:
            self.sink.abort()
        if self.staging:
            self.staging.discard()
            self._claim.close()

    def set_aside(self, may_publish: bool) -> str:
        self._ended = True
        if self.staging:
            if self.sink:
                self.sink.close()
            self._claim.close()
            return self.staging.keep(self.location)
        if self.sink is None or self.sink.closed:
            return "Its finished shards are in place."
        return f"Its last shard, {self._targets[-1].name}, is not published. {self.sink.set_aside(False)}"


def _state(shard: Location) -> bytes:
    return repr(shard.with_path(shard.path).stat()[:2]).encode()


def _set_attribute(shard: Location, value: bytes) -> bool:
    with contextlib.suppress(OSError):
        if shard.store.is_mounted and sys.platform == "linux":
            os.setxattr(shard.path, _ATTRIBUTE, value)
            return True
    return False


def _mark(shard: Location, value: bytes = _YES, of_any_version: bool = False) -> None:
    """Note if a writer began here: in an attribute, or else in a hidden file with the shard's version."""
    with contextlib.suppress(OSError):
        if _exists(shard) and not _set_attribute(shard, value):
            with AtomicFile(shard.sibling(_SIDECAR.format(shard.name))) as note:
                note.file.write(value if of_any_version else value + _state(shard))


def _is_start(shard: Location) -> bool:
    with contextlib.suppress(OSError):
        if shard.store.is_mounted and sys.platform == "linux":
            return os.getxattr(shard.path, _ATTRIBUTE) == _YES
    with contextlib.suppress(OSError), shard.sibling(_SIDECAR.format(shard.name)).open() as note:
        return note.read_at(0, 1024) in (_YES, _YES + _state(shard))
    return False


def _exists(shard: Location) -> bool:
    """Return whether a shard's file exists; False if that is unknown, as for a command."""
    if not isinstance(shard.store, StreamStore):
        with shard.optional():
            return shard.is_file()
    return False
