"""A note on an output of what it was made from, so that a later run need not read both files again.

It is an extended attribute, so it goes wherever the file goes. Where there are none, files are compared.
A remote output has it in a hidden file beside it.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import NamedTuple

from tfd.storage.atomic import AtomicFile
from tfd.storage.files import open_file, size_and_stamp
from tfd.storage.remote import Url

_ATTRIBUTE = "user.tfd.converted.1"  # The number is the format's version.
_NOTE = ".{}.converted.1.json"
_NOTE_BYTES = 1 << 16


class Receipt(NamedTuple):
    source: str  # What the archive's state and the key rule were; empty if that proves nothing.
    records: int
    losses: tuple[str, ...]
    only_copy: bool  # The archive was deleted.


def _note(output: Url) -> Url:
    return output.beside(_NOTE.format(output.rpartition("/")[2]))


def write(output: str, receipt: Receipt) -> None:
    with contextlib.suppress(OSError):
        text = json.dumps([size_and_stamp(output), *receipt]).encode()
        if isinstance(output, Url):
            with AtomicFile(_note(output)) as note:
                note.file.write(text)
        elif sys.platform == "linux":
            os.setxattr(output, _ATTRIBUTE, text)


def _stored(output: str) -> bytes:
    """Empty if there is none. A server's failure is raised, or it would lift the guard on an only copy."""
    if isinstance(output, Url):
        with contextlib.suppress(FileNotFoundError), open_file(_note(output)) as note:
            return note.read_at(0, _NOTE_BYTES)
    elif sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.getxattr(output, _ATTRIBUTE)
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
            return Receipt("", 0, (), True)
    return None
