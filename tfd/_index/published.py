"""An index or a companion published beside remote data. Each machine maps a copy of it from its cache."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from tfd._formats.sniff import INDEX_MAGIC
from tfd._index.config import cached_copy
from tfd._index.lock import try_lock
from tfd._storage.atomic import AtomicFile
from tfd._storage.local import local
from tfd._storage.outputs import download, read_note
from tfd._storage.store import Location
from tfd._util.progress import Progress

_log = logging.getLogger("tfd")

FOREIGN = b"not an index"
NOTE_SUFFIX = ".fetched"  # Of the file, beside a copy, that holds the version last fetched.


def version(path: Location) -> bytes | None:
    """Identify an index by its size and last checksums. Returns None if there is no such file."""
    if path.store.is_mounted and path.kind() in ("other", "directory"):
        return FOREIGN
    # A local index that may not be read is as good as none, too.
    with contextlib.suppress(PermissionError), path.optional(), path.open() as file:
        size = file.size or 0
        tail = file.read_at(max(0, size - 24), 24)
        ours = tail.endswith(INDEX_MAGIC) or INDEX_MAGIC.startswith(file.read_at(0, len(INDEX_MAGIC)))
        return f"{size} {tail.hex()}".encode() if ours else FOREIGN
    return None


def fetch(url: Location, again: bool = False, damaged: Callable[[], bool] | None = None) -> bytes | None:
    """Bring the cache's copy up to date, and return the published version.

    A version that was fetched before is not fetched `again`: it was stale, and the copy has been rebuilt.
    A copy that is `damaged` is replaced whatever its version.
    """
    found, copy = version(url), Path(cached_copy(url))
    if found in (None, FOREIGN):
        return found
    note = Path(f"{copy}{NOTE_SUFFIX}")
    copy.parent.mkdir(parents=True, exist_ok=True)

    def is_needed() -> bool:
        fetched = not again and copy.exists() and read_note(note) == found
        return not (fetched or version(local(copy)) == found) or (damaged is not None and damaged())

    while is_needed():
        with try_lock(str(copy)) as held:  # The lock of those who build at this path, too.
            if held and is_needed():
                _log.info("fetching %s", url)
                note.unlink(missing_ok=True)  # It may be another user's, or a link.
                if copy.is_symlink():  # Its target is another folder's file.
                    copy.unlink()
                with Progress("fetching the index", None) as progress, AtomicFile(copy) as out:
                    download(url, out.file, progress.add)
                note.write_bytes(found)
                break
    return found


def update(url: Location) -> bool:
    """Fetch a file if it is new, and return whether that changed the cache's copy."""
    before = version(local(cached_copy(url)))
    try:
        fetch(url)
    except OSError:  # The caller has a usable copy, so a cache that cannot be written to is no obstacle.
        return False
    return version(local(cached_copy(url))) != before


def upload(path: str, url: Location) -> bool:
    """Publish a file, and return True, unless it is there already or another file has its name."""
    if version(url) in (version(local(path)), FOREIGN):
        return False
    try:
        url.store.put(path, url)
    except OSError as error:
        advice = "This machine will use its cached copy. For others, pass --index-file"
        raise OSError(
            error.errno, f"Cannot publish the index: {error.strerror}. {advice}", str(url)
        ) from None
    return True
