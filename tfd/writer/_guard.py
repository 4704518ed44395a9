"""Decides whether a writer's finished files may replace older ones. Every writer asks here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from tfd._formats.sniff import open_window
from tfd._storage.store import Location, stat_many
from tfd.errors import InputError

_COMPARED_BYTES = 1 << 20

_Versions = dict[Location, tuple[int, ...]]


class Guard:
    """Notes what a destination holds when its writer opens. `watch` lists files that a rival would write."""

    def __init__(self, place: Location, watch: Callable[[], Sequence[Location]]) -> None:
        self._place, self._watch = place, watch
        self._seen = self._look()

    def _look(self) -> _Versions | None:
        """Return the files that exist, or None if the server does not tell."""
        with self._place.optional():
            versions: _Versions = {}
            for file in self._watch():
                with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                    versions[file] = stat_many([file])[0][:3]
            return versions
        return None

    @property
    def was_free(self) -> bool:
        return self._seen == {}

    def check(self, new: Sequence[Location], old: Sequence[Location] | None = None) -> bool:
        """Raise unless `new` may replace `old`, by default the watched files. False means there are none."""
        now = self._look()
        old = list(now or ()) if old is None else old
        is_changed = self._seen is not None and bool(now) and now != self._seen
        if (is_changed or (old and not any(map(holds_data, new)))) and any(map(holds_data, old)):
            if not is_changed:
                raise InputError(
                    f"{self._place}: the writer got no records, so the older data is not replaced. "
                    "To replace it with nothing, delete it first."
                )
            if len(old) != len(new) or not all(map(_are_equal, old, new)):
                raise rival(self._place)
        return now != {}


def rival(place: Location) -> InputError:
    return InputError(
        f"{place}: another writer published here while this one was open, and its data is not replaced. "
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


def with_sentence(error: InputError | OSError, sentence: str) -> Exception:
    """Return an error like this one, whose message goes on to say where the unpublished data is."""
    if not isinstance(error, OSError):
        return InputError(f"{error} {sentence}")
    message = f"{str(error.strerror or error).rstrip('.')}. {sentence}"
    return OSError(error.errno, message, error.filename) if error.errno else type(error)(message)
