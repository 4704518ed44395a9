"""Decides whether a writer's finished files may replace older ones. Every writer asks here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from tfd._formats.sniff import open_window
from tfd._inputs import numbering
from tfd._storage.atomic import AtomicFile, require_rename
from tfd._storage.outputs import locked
from tfd._storage.store import Location, stat_many, temp_name
from tfd.errors import InputError

_COMPARED_BYTES = 1 << 20


class Guard:
    """Notes what a destination holds when its writer opens. `watch` lists what another would write there."""

    def __init__(self, location: Location, watch: Callable[[], Sequence[Location]]) -> None:
        self.location, self._watch = location, watch
        self.before = self._versions()

    def _versions(self) -> dict[Location, tuple[int, int, int]] | None:
        """Return the files that exist, or None if the server does not tell."""
        with self.location.optional():
            versions = {}
            for file in self._watch():
                with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                    versions[file] = stat_many([file])[0][:3]
            return versions
        return None

    def check(self, new: Sequence[Location], old: Sequence[Location] | None = None) -> bool:
        """Raise unless `new` may replace `old`, by default the watched files. False means there are none."""
        now = self._versions()
        old = list(now or ()) if old is None else old
        is_changed = self.before is not None and bool(now) and now != self.before
        if (is_changed or (old and not any(map(holds_data, new)))) and any(map(holds_data, old)):
            if not is_changed:
                raise InputError(
                    f"{self.location}: the writer got no records, so the older data is not replaced. "
                    "To replace it with nothing, delete it first."
                )
            if len(old) != len(new) or not all(map(_are_equal, old, new)):
                raise conflict(self.location)
        return now != {}


class GuardedFile(AtomicFile):
    """A writer's one file. If it cannot be published, its records are kept."""

    def __init__(self, location: Location, sync: bool) -> None:
        require_rename(location)
        super().__init__(location, sync=sync)
        self._guard = Guard(location, [self.target].copy)

    def commit(self) -> None:
        new = [self.finish()]
        try:
            try:
                with locked(self.target):
                    self.replace = self._guard.check(new)
                    self.publish()
            except FileExistsError:  # Another writer has just published, perhaps the same bytes.
                self._guard.check(new)
                self.replace = True
                self.publish()
        except (InputError, OSError) as error:
            if not holds_data(new[0]):
                raise
            raise extend_message(error, self.keep()) from None
        finally:
            self.discard()

    def set_aside(self, may_publish: bool) -> str:
        if may_publish and self._guard.before == {} and not numbering.sets_of([self._guard.location]):
            self.commit()
            return "The file is published, and may be incomplete."
        self.target = self.target.sibling(temp_name(self.target.name, ".unclosed"))
        self._guard = Guard(self.target, list)
        self.commit()
        return f"Nothing was replaced. What was written is kept in {self.target}."


def conflict(location: Location) -> InputError:
    return InputError(
        f"{location}: another writer published here while this one was open, and its data is not replaced. "
        "Give each writer its own name or prefix."
    )


def holds_data(file: Location) -> bool:
    """Return False for a file without records: an empty one or an empty archive, compressed or not."""
    try:
        with open_window(file, None) as window:
            return window.failure is not None or any(window.data)
    except FileNotFoundError:
        return False
    except (InputError, ImportError):  # It is some other kind of file, or cannot be inflated.
        return True


def _are_equal(first: Location, second: Location) -> bool:
    with first.open() as one, second.open() as other:
        return one.size == other.size and all(
            one.read_at(at, _COMPARED_BYTES) == other.read_at(at, _COMPARED_BYTES)
            for at in range(0, one.size or 0, _COMPARED_BYTES)
        )


def extend_message(error: InputError | OSError, sentence: str) -> Exception:
    """Return an error like this one, whose message goes on to say where the unpublished data is."""
    if not isinstance(error, OSError):
        return InputError(f"{error} {sentence}")
    message = f"{str(error.strerror or error).rstrip('.')}. {sentence}"
    return OSError(error.errno, message, error.filename) if error.errno else type(error)(message)
