"""Writing to stdout and stderr, so that a dataset's text can never drive a terminal."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator

from tfd._util.messages import counted as counted
from tfd._util.messages import escape as escape
from tfd.errors import DataWarning

# How the library's advice names an argument, and the flag that does the same.
_FLAGS = (
    (r"feature with key=\.", lambda found: "feature with --key."),
    (
        r'\b(on_corrupt|key_rule|by)=["\'](\w+)["\']',
        lambda found: f"--{found[1].replace('_', '-')} {found[2]}",
    ),
    (r"\b\w+= or (--[a-z-]+)", lambda found: found[1]),
    (r"(?<= )(index_file|key_rule)=(?![\w\"'])", lambda found: f"--{found[1].replace('_', '-')}"),
    (r"^key= and on_corrupt=", lambda found: "--key and --on-corrupt"),
    (r"(?<= )storage_options\b=?", lambda found: "--storage-options"),
    (r"(?<= )(?:\w+\.)?rebuild_index\(\)", lambda found: "`tfd prebuild --force`"),
)


class Failure(Exception):
    """Ends the command with `status`. Each argument is a line for stderr."""

    status = 1


class UsageFailure(Failure):
    """Wrong usage that the argument parser cannot see."""

    status = 2


def with_flags(message: str) -> str:
    """Rewrite the Python arguments in a message of the library as flags."""
    for pattern, flag in _FLAGS:
        message = re.sub(pattern, flag, message)
    return message


def clear_of_bars() -> contextlib.AbstractContextManager[object]:
    """Return a context that hides progress bars while lines are printed."""
    if "tqdm" not in sys.modules or not sys.stderr.isatty():
        return contextlib.nullcontext()
    from tqdm import tqdm

    return tqdm.external_write_mode()


def shown(text: str, keep: str = "") -> str:
    """Return `text` as stdout should get it: escaped for a terminal, unchanged for a pipe or a file."""
    return escape(text, keep) if sys.stdout.isatty() else text


def line(text: str) -> None:
    """Print one line of data."""
    print(shown(text))


def raw(data: bytes) -> None:
    """Write bytes to stdout as they are, unless it is a terminal."""
    if sys.stdout.isatty():
        print(escape(data.decode("utf-8", "backslashreplace"), keep="\n\t").removesuffix("\n"))
        return
    sys.stdout.flush()
    rest = memoryview(data)
    while rest:  # Under `python -u` the stream is unbuffered, and one write may take only a part.
        rest = rest[sys.stdout.buffer.write(rest) :]


def note(text: str) -> None:
    """Print one line on stderr."""
    with clear_of_bars():
        print(escape(text), file=sys.stderr)


def warn(message: object, *_: object, **__: object) -> None:
    """Print a warning. Also replaces `warnings.showwarning`, whose other arguments it ignores."""
    note(f"tfd: warning: {with_flags(str(message))}")


def error(problem: Exception) -> None:
    """Print an error of the library or of the system."""
    message = str(problem)
    if isinstance(problem, OSError) and problem.strerror:
        name = problem.filename2 or problem.filename
        message = f"{name}: {problem.strerror}" if name else problem.strerror
    note(f"tfd: error: {with_flags(message)}")


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each warning, raised or logged, as one line without a source location."""
    logger, handler = logging.getLogger("tfd"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", DataWarning)
            warnings.showwarning = warn
            yield
    finally:
        logger.removeHandler(handler)


def set_encoding() -> None:
    """Give pipes and files the dataset's own bytes whatever the locale, and a terminal what it can show."""
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    if sys.stdout.isatty():
        sys.stdout.reconfigure(errors="backslashreplace")
    else:
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def drain() -> None:
    """Flush stdout, or drop what it will not take, so that Python has nothing to complain of at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), sys.stdout.fileno())
