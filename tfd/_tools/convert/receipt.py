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
from tfd._storage.files import open_file, size_and_stamp
from tfd._storage.outputs import beside
from tfd._storage.remote import Url

_ATTRIBUTE = "user.tfd.converted.1"  # The number is the format's version.
_NOTE = ".{}.converted.1.json"
_NOTE_BYTES = 1 << 16


class Receipt(NamedTuple):
    source: str  # What the archive's state and the key rule were; empty if that proves nothing.
    records: int
    losses: tuple[str, ...]
    only_copy: bool  # The archive was deleted.


# All that still holds of an only copy's receipt once the file has changed.
LAPSED = Receipt("", 0, (), True)


def _note(output: str) -> str:
    output = output if isinstance(output, Url) else os.path.realpath(output)
    return beside(output, _NOTE.format(output.rpartition("/")[2]))


def write(output: str, receipt: Receipt) -> None:
    """Store a receipt. A failure is raised only for an only copy, which must not be left unmarked."""
    try:
        text = json.dumps([size_and_stamp(output), *receipt]).encode()
        remote = isinstance(output, Url)
        if not remote and sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.setxattr(output, _ATTRIBUTE, text)
                return
        if remote or receipt.only_copy:
            with AtomicFile(_note(output), sync=True) as note:
                note.file.write(text)
        else:
            os.unlink(_note(output))  # That of an earlier file of this name.
    except OSError:
        if receipt.only_copy:
            raise


def _stored(output: str) -> bytes:
    """Empty if there is none. A server's failure is raised, or it would lift the guard on an only copy."""
    if not isinstance(output, Url) and sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.getxattr(output, _ATTRIBUTE)
    note = _note(output)
    if isinstance(note, Url) or os.path.isfile(note):
        with contextlib.suppress(FileNotFoundError), open_file(note) as file:
            return file.read_at(0, _NOTE_BYTES)
    return b""


def read(output: str) -> Receipt | None:
    """The receipt. Once the file has been touched, all that still holds is that it is an only copy."""
    text = _stored(output)
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        state, source, records, losses, only_copy = json.loads(text)
        size, stamp = size_and_stamp(output)
        if state == [size, stamp] and (stamp or not isinstance(output, Url)):
            return Receipt(str(source), int(records), tuple(map(str, losses)), bool(only_copy))
        if only_copy:
            return LAPSED
    return None
