"""The mark on an output: what it was made from, so that a later run can skip it, and if it is an only copy.

It is an extended attribute, so it goes wherever the file goes. Where there are none, files are compared.
A remote output has it in a hidden file beside it, and so has an only copy that cannot take the attribute.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import NamedTuple

from tfd._storage.atomic import AtomicFile
from tfd._storage.store import Location

_ATTRIBUTE = "user.tfd.converted.1"  # The number is the format's version.
_SIDECAR = ".{}.converted.1.json"
_MAX_BYTES = 1 << 16


class Mark(NamedTuple):
    origin: str  # What the archive's state and the key rule were; empty if that proves nothing.
    records: int
    losses: tuple[str, ...]
    only_copy: bool  # The archive was deleted.


# All that still holds of an only copy's mark once the file has changed.
STALE = Mark("", 0, (), True)


def _sidecar(output: Location) -> Location:
    output = output.resolved()
    return output.sibling(_SIDECAR.format(output.name))


def write_mark(output: Location, mark: Mark) -> None:
    """Store a mark. A failure is raised only for an only copy, which must not be left unmarked."""
    try:
        text = json.dumps([output.stat()[:2], *mark]).encode()
        remote = not output.store.is_mounted
        if not remote and sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.setxattr(output.path, _ATTRIBUTE, text)
                return
        if remote or mark.only_copy:
            with AtomicFile(_sidecar(output), sync=True) as sidecar:
                sidecar.file.write(text)
        else:
            _sidecar(output).remove()  # That of an earlier file of this name.
    except OSError:
        if mark.only_copy:
            raise


def _stored(output: Location) -> bytes:
    """Return the mark's bytes, or none. A server's failure is raised, since it could hide an only copy."""
    if output.store.is_mounted and sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.getxattr(output.path, _ATTRIBUTE)
    sidecar = _sidecar(output)
    if not sidecar.store.is_mounted or sidecar.is_file():
        with contextlib.suppress(FileNotFoundError), sidecar.open() as file:
            return file.read_at(0, _MAX_BYTES)
    return b""


def read_mark(output: Location) -> Mark | None:
    """Return an output's mark. If the file has changed since, return `STALE` for an only copy."""
    text = _stored(output)
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        state, origin, records, losses, only_copy = json.loads(text)
        size, version = output.stat()[:2]
        if state == [size, version] and (version or not output.store.exact_versions):
            return Mark(str(origin), int(records), tuple(map(str, losses)), bool(only_copy))
        if only_copy:
            return STALE
    return None
