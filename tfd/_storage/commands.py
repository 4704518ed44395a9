"""The store for commands: a file is what a program prints, or what it is fed."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import os
import select
import shutil
import signal
import subprocess
import tempfile
import weakref
import zlib
from collections.abc import Callable, Container, Sequence
from typing import IO, TYPE_CHECKING, BinaryIO, NamedTuple, cast

from tfd._storage.remote.objects import version_of
from tfd._storage.remote.retry import retrying
from tfd._storage.store import File, FileInfo, Location
from tfd._storage.streams import FileReader, StreamStore
from tfd._storage.urls import scrub
from tfd._util.cancel import POLL_SECONDS, check_cancelled
from tfd._util.fork import require_process
from tfd._util.resources import Publishing

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_CURL = ("curl", "--fail", "--silent", "--show-error", "--globoff", "--connect-timeout", "30")
_CURL_STALL = ("--speed-limit", "1", "--speed-time", "120")
_CURL_TRANSIENT = (7, 18, 28, 52, 55, 56)  # No connection, a short transfer, a timeout, a lost connection.
_BROKEN_PIPE = 141
_OVERLAP = 16 << 10  # A resumed transfer starts this much earlier, to check that the bytes are the same.
_PIPE_BYTES = 1 << 20
_GRACE_SECONDS = 1.0


class Command(NamedTuple):
    """A program's arguments, and what may be done when it fails."""

    argv: Sequence[str]
    successes: Container[int] = (0,)
    repeatable: bool = False  # Whether it is run again when it fails part way.
    transient: Container[int] = ()  # The statuses that are worth another try even before the first byte.
    argv_from: Callable[[int], Sequence[str]] | None = None  # The same, starting at a byte.
    stat_argv: Sequence[str] | None = None  # Prints something that changes when the file does.


def shell(line: str) -> Command:
    """Run a line of shell. With pipefail, its last program's success hides no earlier one's failure."""
    bash = shutil.which("bash")
    argv = [bash, "--posix", "-o", "pipefail"] if bash else ["/bin/sh"]
    return Command([*argv, "-c", line], successes=(0, _BROKEN_PIPE))


def curl_download(url: str, resumes: bool) -> Command:
    argv = [*_CURL, *_CURL_STALL, "--url", url]
    argv_from = (lambda offset: [*argv, "--continue-at", str(offset)]) if resumes else None
    return Command(argv, repeatable=True, transient=_CURL_TRANSIENT, argv_from=argv_from)


def curl_upload(url: str) -> Command:
    return Command([*_CURL, "--upload-file", "-", "--url", url])


class CommandStore(StreamStore):
    """Runs `command` each time its one file is opened."""

    def __init__(self, command: Command) -> None:
        self._command = command

    def open(self, location: Location) -> File:
        return _CommandFile(location, self._command)

    def stat(self, location: Location) -> FileInfo:  # type: ignore[override]
        if (argv := self._command.stat_argv) is None:
            super().stat(location)
        with FileReader(_CommandFile(location, Command(argv))) as output:
            return FileInfo(0, version_of(output.readall()))

    def open_output(self, location: Location) -> BinaryIO:
        return cast(BinaryIO, _CommandWriter(location.text, self._command))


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
        stderr = scrub(self._errors.read().decode(errors="replace").strip())[-1000:]
        how = f"was killed by signal {-status}" if status < 0 else f"failed with exit status {status}"
        return OSError(f"{self._path}: {self._program} {how}" + (f": {stderr}" if stderr else ""))


class _CommandFile(File):
    """What a command prints. It ends only if the command succeeds; otherwise reading raises OSError.

    A command that is run again repeats some bytes that were read already, and those have to be the same. So
    a tool that ignores the offset, or a file that was replaced meanwhile, is an error.
    """

    size = None

    def __init__(self, location: Location, command: Command) -> None:
        self.path, self._location, self._command = location.text, location, command
        self._position = 0
        self._tail, self._crc = b"", 0  # Of what has been read: its end, or else the checksum of it all.
        self._interrupted = False
        self._child = _Child(self.path, command.argv)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        result = retrying(self._location, lambda: self._try_read(buffer)) if buffer else 0
        if isinstance(result, OSError):
            raise result
        self._position += result
        if self._command.argv_from is not None:
            self._tail = (self._tail + bytes(buffer[:result][-_OVERLAP:]))[-_OVERLAP:]
        elif self._command.repeatable:
            self._crc = zlib.crc32(buffer[:result], self._crc)
        return result

    def _try_read(self, buffer: memoryview) -> int | OSError:
        """Read some bytes. A failure is raised if running the command again may help, and else returned."""
        command = self._command
        if self._interrupted and not self._resume(buffer):
            return OSError(
                f"{self.path}: the transfer broke at byte {self._position}, and went on with different "
                "bytes. The file has changed, or its server cannot resume. Read it again from the start."
            )
        self._interrupted = False
        if (got := self._child.read_into(buffer)) or self._child.wait() in command.successes:
            return got
        if command.repeatable and (self._position or self._child.wait() in command.transient):
            self._interrupted = True
            raise self._child.failure()
        return self._child.failure()

    def _resume(self, scratch: memoryview) -> bool:
        """Run the command again, read the bytes that it repeats, and return whether they are the same."""
        argv, left, expected, crc = self._command.argv, self._position, self._crc, 0
        if self._command.argv_from is not None:
            left, expected = len(self._tail), zlib.crc32(self._tail)
            if start := self._position - left:
                argv = self._command.argv_from(start)
        self._child.close()
        self._child = _Child(self.path, argv)
        while left and (got := self._child.read_into(scratch[:left])):
            left, crc = left - got, zlib.crc32(scratch[:got], crc)
        if left and self._child.wait() not in self._command.successes:
            raise self._child.failure()
        return not left and crc == expected

    def close(self) -> None:
        self._child.close()


class _CommandWriter(Publishing, io.BufferedIOBase):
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
        io.IOBase.close(self)

    abort = discard
