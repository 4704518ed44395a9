"""Keeps a dataset's text from driving a terminal."""

from __future__ import annotations

import re
import sys
import warnings

from tfd._util.frames import package_of
from tfd.errors import DataWarning

# Controls, line separators, the marks that reorder text, and the surrogates that stand for non-UTF-8 bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape(text: str, keep: str = "") -> str:
    """Spell unprintable characters as Python does, except those in `keep`."""
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def warn(message: str) -> None:
    """Give a DataWarning that points at the caller's code, not at ours."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and package_of(frame) == "tfd":
        level, frame = level + 1, frame.f_back
    warnings.warn(message, DataWarning, stacklevel=level)


def report_unclosed(kind: str, place: str, outcome: str) -> None:
    """Say where an unclosed writer's data is. A warning could be filtered out, and the data never found."""
    message = f"tfd: unclosed {kind} for {place}. {outcome} Use a `with` block or call close()."
    print(escape(message), file=sys.stderr, flush=True)


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)
