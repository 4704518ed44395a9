"""The files of one `ShardWriter`, which never mix with those of an earlier run."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator

from tfd._storage.store import Location
from tfd._storage.streams import StreamStore
from tfd._util.messages import warn
from tfd.errors import InputError
from tfd.writer._shard_set import Staging
from tfd.writer._sink import Sink


class ShardRun:
    """Writes each shard under its name or, if the first name is taken, keeps all hidden until `close`.

    The earlier run is the shards that follow the first without a gap. With a `start`, other writers may
    share the pattern, so it is only those that this run writes again. `in_place` is for a caller's opener.
    """

    def __init__(self, locate: Callable[[int], Location], start: int | None, in_place: bool) -> None:
        self._locate, self._is_alone, self._first = locate, start is None, start or 0
        self.location = first = locate(self._first)
        self._targets: list[Location] = []
        self._pid, self._ended = os.getpid(), False
        self.sink: Sink | None = None  # That of the open shard.
        self.staging = Staging(first, lambda: [first]) if not in_place and _exists(first) else None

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
        return target, self.staging.add() if self.staging else target

    def _following(self) -> Iterator[Location]:
        numbers = itertools.count(self._first + len(self._targets))
        return itertools.takewhile(_exists, map(self._locate, numbers))

    def _older(self) -> list[Location]:
        return [*filter(_exists, self._targets), *(self._following() if self._is_alone else ())]

    def close(self) -> None:
        """Publish the shards that are hidden. The last one must be finished."""
        self._ended = True
        if self.staging:
            self.staging.publish(self._targets, self._older)
            if not self._is_alone and (left := next(self._following(), None)):
                warn(
                    f"{left} follows this run's last shard. Unless another writer shares the pattern, it is "
                    "left from an earlier run: delete it and the shards after it."
                )

    def abort(self) -> None:
        self._ended = True
        if self.sink:
            self.sink.abort()
        if self.staging:
            self.staging.discard()

    def set_aside(self, may_publish: bool) -> str:
        self._ended = True
        if self.staging:
            if self.sink:
                self.sink.close()
            return self.staging.keep(self.location)
        if self.sink is None or self.sink.closed:
            return "Its finished shards are in place."
        return f"Its last shard, {self._targets[-1].name}, is not published. {self.sink.set_aside(False)}"


def _exists(shard: Location) -> bool:
    """Return whether a shard's file exists; False if that is unknown, as for a command."""
    if not isinstance(shard.store, StreamStore):
        with shard.optional():
            return shard.is_file()
    return False
