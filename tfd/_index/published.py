"""An index that lies beside remote data. Each machine maps a copy of it from its cache."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable

from tfd._formats.sniff import INDEX_MAGIC
from tfd._index.container import replacement
from tfd._index.lock import try_lock
from tfd._index.request import cached_copy
from tfd._storage.local import local
from tfd._storage.outputs import download
from tfd._storage.store import Location
from tfd._util.progress import Progress

_log = logging.getLogger("tfd")

FOREIGN = b"not an index"
NOTE_SUFFIX = ".fetched"  # Of the file, beside a copy, that holds the version last fetched.


def version(path: Location) -> bytes | None:
    """Tells one index from another by its size and last checksums. None if there is no such file."""
    if path.store.is_mounted and path.kind() in ("other", "directory"):
        return FOREIGN
    try:
        with path.open() as file:
            size = file.size or 0
            tail = file.read_at(max(0, size - 24), 24)
            ours = tail.endswith(INDEX_MAGIC) or INDEX_MAGIC.startswith(file.read_at(0, len(INDEX_MAGIC)))
    except (FileNotFoundError, PermissionError):  # A bucket that cannot be listed denies what it lacks.
        return None
    return f"{size} {tail.hex()}".encode() if ours else FOREIGN


def _last_fetched(copy: str) -> bytes | None:
    if os.path.exists(copy) and os.path.isfile(copy + NOTE_SUFFIX):
        with contextlib.suppress(FileNotFoundError), open(copy + NOTE_SUFFIX, "rb") as note:
            return note.read()
    return None


def fetch(url: Location, again: bool = False, damaged: Callable[[], bool] = bool) -> bytes | None:
    """Bring the cache's copy up to date, and return the published version.

    A version that was fetched before is not fetched `again`: it was stale, and the copy has been rebuilt.
    A copy that is `damaged` is replaced whatever its version.
    """
    found, copy = version(url), cached_copy(url)
    if found in (None, FOREIGN):
        return found
    os.makedirs(os.path.dirname(copy), exist_ok=True)

    def wanted() -> bool:
        return found not in (version(local(copy)), None if again else _last_fetched(copy)) or damaged()

    while wanted():
        with try_lock(copy) as mine:
            if mine and wanted():
                _log.info("fetching %s", url)
                with replacement(copy) as out, Progress("fetching the index", None) as progress:
                    download(url, out.file, progress.add)
                with replacement(copy + NOTE_SUFFIX) as note:
                    note.file.write(found or b"")
                break
    return found
