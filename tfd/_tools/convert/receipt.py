"""A note on an output of what it was made from, so that a later run need not read both files again.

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
_NOTE = ".{}.converted.1.json"
_NOTE_BYTES = 1 << 16


class Receipt(NamedTuple):
    source: str  # What the archive's state and the key rule were; empty if that proves nothing.
    records: int
    losses: tuple[str, ...]
    only_copy: bool  # The archive was deleted.


# All that still holds of an only copy's receipt once the file has changed.
STALE = Receipt("", 0, (), True)


def _note(output: Location) -> Location:
    output = output.resolved()
    return output.sibling(_NOTE.format(output.name))


def write(output: Location, receipt: Receipt) -> None:
    """Store a receipt. A failure is raised only for an only copy, which must not be left unmarked."""
    try:
        text = json.dumps([output.stat()[:2], *receipt]).encode()
        remote = not output.store.is_mounted
        if not remote and sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.setxattr(output.path, _ATTRIBUTE, text)
                return
        if remote or receipt.only_copy:
            with AtomicFile(_note(output), sync=True) as note:
                note.file.write(text)
        else:
            _note(output).remove()  # That of an earlier file of this name.
    except OSError:
        if receipt.only_copy:
            raise


def _stored(output: Location) -> bytes:
    """Return the receipt's bytes, or none. A server's failure is raised, since it could hide an only copy."""
    if output.store.is_mounted and sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.getxattr(output.path, _ATTRIBUTE)
    note = _note(output)
    if not note.store.is_mounted or note.is_file():
        with contextlib.suppress(FileNotFoundError), note.open() as file:
            return file.read_at(0, _NOTE_BYTES)
    return b""


def read(output: Location) -> Receipt | None:
    """Return an output's receipt. If the file has changed since, return `STALE` for an only copy."""
    text = _stored(output)
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        state, source, records, losses, only_copy = json.loads(text)
        size, version = output.stat()[:2]
        if state == [size, version] and (version or not output.store.exact_versions):
            return Receipt(str(source), int(records), tuple(map(str, losses)), bool(only_copy))
        if only_copy:
            return STALE
    return None
