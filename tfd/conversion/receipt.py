"""A note on an output of what it was made from, so that a later run need not read both files again.

It is an extended attribute, so it goes wherever the file goes. Where there are none, files are compared.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import NamedTuple

_ATTRIBUTE = "user.tfd.converted.1"  # The number is the format's version.


class Receipt(NamedTuple):
    source: str  # What the archive's state and the key rule were; empty if that proves nothing.
    records: int
    losses: tuple[str, ...]
    only_copy: bool  # The archive was deleted.


def _state(output: str) -> list[int]:
    status = os.stat(output)
    return [status.st_size, status.st_mtime_ns]


def write(output: str, receipt: Receipt) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.setxattr(output, _ATTRIBUTE, json.dumps([_state(output), *receipt]).encode())


def read(output: str) -> Receipt | None:
    """The receipt. Once the file has been touched, all that still holds is that it is an only copy."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError, TypeError):
            state, source, records, losses, only_copy = json.loads(os.getxattr(output, _ATTRIBUTE))
            if state == _state(output):
                return Receipt(str(source), int(records), tuple(map(str, losses)), bool(only_copy))
            if only_copy:
                return Receipt("", 0, (), True)
    return None
