"""Other programs as files: reading what one prints, and writing to one."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import logging
import os
import select
import signal
import subprocess
import tempfile
import weakref
import zlib
from collections.abc import Callable, Container, Sequence
from typing import IO, TYPE_CHECKING, NamedTuple

from tfd._storage.store import File
from tfd._storage.urls import scrub
from tfd._util.cancel import POLL_SECONDS, check_cancelled, sleep
from tfd._util.fork import require_process

if TYPE_CHECKING:
    from types import TracebackType

    from _typeshed import ReadableBuffer

_RETRIES = 4  # In a row, with no new byte between them.
_FIRST_PAUSE = 0.1
_OVERLAP = 16 << 10
_PIPE_BYTES = 1 << 20
_GRACE_SECONDS = 1.0

_log = logging.getLogger("tfd")


class Command(NamedTuple):
    """A program's arguments, and what may be done when it fails."""

    argv: Sequence[str]
    successes: Container[int] = (0,)
    repeatable: bool = False  # Whether it is run again when it fails part way.
    transient: Container[int] = ()  # The statuses that are worth another try even before the first byte.
    argv_from: Callable[[int], Sequence[str]] | None = None  # The same, starting at a byte.


def _end(process: subprocess.Popen[bytes], files: list[IO[bytes]], owner: int) -> None:
    """Stop a program and all that it started. A forked child leaves its parent's programs alone."""
    if os.getpid() == owner and process.returncode is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    for file in files:
        file.close()


class _Child:
    """A running program with one pipe. `close` ends it, and so does losing the last reference."""

    def __init__(self, path: str, argv: Sequence[str], writing: bool = False) -> None:
        self._path, self._program, self._pid = path, os.path.basename(argv[0]), os.getpid()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = process = subprocess.Popen(
                argv,
                bufsize=0,
                stdin=subprocess.PIPE if writing else None,
                stdout=None if writing else subprocess.PIPE,
                stderr=self._errors,
                start_new_session=True,
            )
        except BaseException as error:
            self._errors.close()
            if isinstance(error, FileNotFoundError):
                message = f"{path} needs the program {argv[0]}. Install it, or put its folder on PATH."
                raise FileNotFoundError(errno.ENOENT, message) from None
            raise
        pipe = process.stdin if writing else process.stdout
        assert isinstance(pipe, io.FileIO)
        self.pipe: io.FileIO = pipe
        self.close = weakref.finalize(self, _end, process, [pipe, self._errors], os.getpid())
        self._poll = select.poll()
        self._poll.register(pipe, select.POLLIN)
        if resize := getattr(fcntl, "F_SETPIPE_SZ", None):
            with contextlib.suppress(OSError):  # A large pipe lets the program run ahead of its reader.
                fcntl.fcntl(pipe, resize, _PIPE_BYTES)

    def read_into(self, buffer: memoryview) -> int:
        require_process(self._pid, f"Reading {self._path}")  # The bytes would be lost to the parent.
        while not self._poll.poll(1000 * POLL_SECONDS):
            check_cancelled()
        return self.pipe.readinto(buffer) or 0

    def wait(self) -> int:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self._process.wait(POLL_SECONDS)
            check_cancelled()

    def failure(self) -> OSError:
        status = self.wait()
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 16_000))
        said = self._errors.read().decode(errors="replace").strip()
        said = scrub(said)[-1000:]
        how = f"was killed by signal {-status}" if status < 0 else f"failed with exit status {status}"
        return OSError(f"{self._path}: {self._program} {how}" + (f": {said}" if said else ""))


class CommandFile(File):
    """What a command prints. It ends only if the command succeeds; otherwise reading raises OSError.

    A command that is run again repeats some bytes that were read already, and those have to be the same. So
    a tool that ignores the offset, or a file that was replaced meanwhile, is an error.
    """

    size = None

    def __init__(self, path: str, command: Command) -> None:
        self.path = path
        self._command = command
        self._position = self._failures = 0
        self._tail, self._crc = b"", 0  # Of what has been read: its end, or else the checksum of it all.
        self._to_repeat = self._repeated_crc = 0
        self._child = _Child(path, command.argv)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        while buffer:
            got = self._child.read_into(buffer[: self._to_repeat] if self._to_repeat else buffer)
            if got and self._to_repeat:
                self._compare(buffer[:got])
            elif got:
                self._note(buffer[:got])
                return got
            elif self._child.wait() not in self._command.successes:
                self._run_again()
            elif self._to_repeat:
                raise self._changed()
            else:
                break
        return 0

    def _note(self, data: memoryview) -> None:
        self._position += len(data)
        self._failures = 0
        if self._command.argv_from is not None:
            self._tail = (self._tail + bytes(data[-_OVERLAP:]))[-_OVERLAP:]
        elif self._command.repeatable:
            self._crc = zlib.crc32(data, self._crc)

    def _compare(self, data: memoryview) -> None:
        self._to_repeat -= len(data)
        self._repeated_crc = zlib.crc32(data, self._repeated_crc)
        if not self._to_repeat and self._repeated_crc != self._crc:
            raise self._changed()

    def _changed(self) -> OSError:
        return OSError(
            f"{self.path}: the transfer broke at byte {self._position}, and went on with different bytes. "
            "The file has changed, or its server cannot resume. Read it again from the start."
        )

    def _run_again(self) -> None:
        command, failure = self._command, self._child.failure()
        hopeful = self._position > 0 or self._child.wait() in command.transient
        if not (command.repeatable and hopeful) or self._failures == _RETRIES:
            raise failure
        _log.info("%s; trying again from byte %d", failure, self._position)
        self._child.close()
        sleep(_FIRST_PAUSE * 2**self._failures)
        self._failures += 1
        argv, self._to_repeat, self._repeated_crc = command.argv, self._position, 0
        if command.argv_from is not None:
            self._to_repeat, self._crc = len(self._tail), zlib.crc32(self._tail)
            if start := self._position - len(self._tail):
                argv = command.argv_from(start)
        self._child = _Child(self.path, argv)

    def close(self) -> None:
        self._child.close()


class CommandWriter(io.BufferedIOBase):
    """A command's input. Closing waits for the command, and raises OSError if it failed.

    `discard`, or an exception in a `with` block, ends the command before it can take its input for complete.
    """

    _child: _Child | None = None

    def __init__(self, path: str, command: Command) -> None:
        self.name = path
        self._child = _Child(path, command.argv, writing=True)
        self._owner = os.getpid()

    def writable(self) -> bool:
        return True

    def write(self, data: ReadableBuffer, /) -> int:
        if self._child is None:
            raise ValueError("write to closed file")
        left = view = memoryview(data).cast("B")
        try:
            while left:
                left = left[self._child.pipe.write(left) :]
        except BrokenPipeError:
            if self._child.wait():
                raise self._child.failure() from None
            raise BrokenPipeError(errno.EPIPE, "The command did not read all its input", self.name) from None
        return len(view)

    def close(self) -> None:
        try:
            if self._child is not None and self._owner == os.getpid():
                self._child.pipe.close()
                if self._child.wait():
                    raise self._child.failure()
        finally:
            self.discard()

    def discard(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.close()
        super().close()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        else:
            self.discard()
