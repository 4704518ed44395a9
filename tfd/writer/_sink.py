"""The output file behind a writer: compression, publishing, and safety across threads and forks."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Protocol

from tfd._compression.codecs import CODECS, UNREAD_SUFFIXES, codec_of, compression_name, suffix_of
from tfd._inputs import numbering
from tfd._storage.atomic import AtomicFile, is_stream, open_in_place, require_rename, sync_descriptor
from tfd._storage.outputs import locked
from tfd._storage.store import Location, temp_name
from tfd._util.fork import reset_after_fork
from tfd.errors import InputError
from tfd.writer._guard import Guard, holds_data, with_sentence

# The compressions that TensorFlow reads. Only they can be flushed in the middle of a member.
_DEFLATE = ("gzip", "zlib")
_COMPRESS_BYTES = 1 << 20  # In one call, which Ctrl-C cannot interrupt.


class OutputBuffer(Protocol):
    """Where a writer collects output. Both methods must be safe to call while other threads add to it."""

    def take(self) -> bytes | memoryview:
        """Return and clear the content, also after `close`."""

    def close(self) -> None:
        """Refuse further additions."""


class Sink:
    """Moves the content of `buffer` into the file at `location`.

    The sink closes the buffer as soon as it can take no more: at the end, after a failed write, and in a
    forked child. So a writer needs no check of its own; when the buffer refuses, it raises `refusal()`.

    With `opener`, the output is the stream that it returns, and `location` only names it in errors.
    A `staged` file has a hidden name of its own, so it needs no `Guard`.
    """

    def __init__(
        self,
        location: Location,
        buffer: OutputBuffer,
        *,
        compression: str | None = "auto",
        compression_level: int = 6,
        atomic: bool = True,
        sync: bool = False,
        staged: bool = False,
        opener: Callable[[], BinaryIO] | None = None,
    ) -> None:
        self.location, self.path = location, location.text
        self.compression = resolve_compression(self.path, compression, any_compression=True)
        if compression_level not in range(10):
            raise InputError(f"{self.path}: compression_level must be 0 to 9, not {compression_level!r}")
        self._level = compression_level
        self._compressor = new_compressor(self.compression, self._level)
        self._buffer = buffer
        self._sync = sync
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._busy = False
        self._failure: OSError | None = None
        self.closed = False
        if not (atomic or location.store.is_mounted):
            raise InputError(f"{self.path}: a remote file cannot be written in place; leave out atomic=False")
        atomic = atomic and opener is None and not is_stream(location)
        if atomic:
            require_rename(location)
        self._atomic = AtomicFile(location, sync=sync) if atomic else None
        self._guard = _guard_of(location, self._atomic) if self._atomic and not staged else None
        self._file: BinaryIO = (
            self._atomic.file if self._atomic else opener() if opener else open_in_place(self.path)
        )
        reset_after_fork(self, Sink._disown)

    def drain(self) -> None:
        """Write out what the buffer holds."""
        with self._writing():
            if not self.closed:  # Otherwise another thread's close has taken the buffer's content along.
                self._write_buffer()

    def flush(self) -> None:
        """Hand everything to the operating system, in a form that can be read without what follows."""
        with self._writing():
            if self.closed:
                raise self.refusal()
            self._write_buffer()
            if self.compression in _DEFLATE:
                self._file.write(self._compressor.flush(zlib.Z_SYNC_FLUSH))
            elif self._compressor:
                self._file.write(self._compressor.flush())
                self._compressor = new_compressor(self.compression, self._level)
            self._flush_file()

    def close(self) -> None:
        """Finish and publish the file. After a failed write, raise that failure instead."""
        with self._lock:
            if self.closed:
                return
            if self._failure is not None:
                self.closed = True
            with self._writing():
                self.closed = True
                self._buffer.close()
                self._write_buffer()
                if self._compressor:
                    self._file.write(self._compressor.flush())
                if self._atomic and self._guard:
                    _publish(self._atomic, self._guard)
                elif self._atomic:
                    self._atomic.commit()
                else:
                    self._flush_file()
                    self._file.close()

    def abort(self) -> None:
        """Close without publishing. A file written in place keeps the records it was given."""
        with self._lock:
            if self._atomic or (hasattr(self._file, "discard") and not self.closed):
                self.closed = True
                self._release()
            else:
                with contextlib.suppress(OSError):
                    self.close()

    def set_aside(self, may_publish: bool) -> str:
        """End without replacing anything, and return a sentence that says where the data is."""
        if self._atomic is None or self._guard is None:
            self.abort()
            return (
                "Its command was cancelled." if hasattr(self._file, "discard") else "It was written in place."
            )
        target = self._atomic.target
        if may_publish and self._guard.was_free and not numbering.sets_of([self.location]):
            self.close()
            return "The file is published, and may be incomplete."
        self._atomic.target = target.sibling(temp_name(target.name, ".unclosed"))
        self._guard = Guard(self.location, list)
        self.close()
        return f"Nothing was replaced. What was written is kept in {self._atomic.target}."

    def refusal(self) -> Exception:
        """Return the exception that says why nothing more can be written."""
        if self._pid != os.getpid():
            return ValueError(
                f"{self.path}: this writer belongs to the parent process; open one writer per process"
            )
        if self._failure is not None:
            return OSError(self._failure.errno, self._failure.strerror, str(self.path))
        return ValueError(f"{self.path}: the writer is closed")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Hold the lock for a write. Any exception may have lost bytes, so it ends the file."""
        with self._lock:
            if self._busy:
                raise RuntimeError(f"{self.path}: a signal handler used the writer in the middle of a write")
            if self._failure is not None:
                raise self.refusal()
            was_closed = self.closed
            try:
                self._busy = True
                yield
            except BaseException as error:
                if not was_closed:
                    self._failure = _write_failure(error)
                    self._release()
                raise
            finally:
                self._busy = False

    def _write_buffer(self) -> None:
        data = self._buffer.take()
        if not self._compressor:
            self._file.write(data)
            return
        for at in range(0, len(data), _COMPRESS_BYTES):
            self._file.write(self._compressor.compress(data[at : at + _COMPRESS_BYTES]))

    def _flush_file(self) -> None:
        self._file.flush()
        if self._sync and stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            sync_descriptor(self._file.fileno())

    def _release(self) -> None:
        self._buffer.close()
        if self._atomic:
            self._atomic.discard()
        else:
            with contextlib.suppress(OSError):
                _abandon(self._file)

    def _disown(self) -> None:
        """Leave the file to the parent. One of its threads may have held the lock at the fork."""
        self._lock = threading.RLock()
        self._busy = False
        self.closed = True
        self._buffer.close()


def _guard_of(location: Location, file: AtomicFile) -> Guard:
    target = file.target
    return Guard(location, lambda: [target])


def _publish(file: AtomicFile, guard: Guard) -> None:
    """Publish a writer's file if the guard allows it. If that fails, its records are kept."""
    new = [file.finish()]
    try:
        try:
            with locked(file.target):
                file.replace = guard.check(new)
                file.publish()
        except FileExistsError:  # Another writer has just published, perhaps the same bytes.
            guard.check(new)
            file.replace = True
            file.publish()
    except (InputError, OSError) as error:
        if not holds_data(new[0]):
            raise
        raise with_sentence(error, file.keep()) from None
    finally:
        file.discard()


def _abandon(file: Any) -> None:
    """Close `file`. If it is a command or an upload, cancel it, so that it is not taken for complete."""
    getattr(file, "discard", file.close)()
    with contextlib.suppress(AttributeError):
        file.closed = True  # Or a file of fsspec's finishes its upload when it is collected.


def _write_failure(error: BaseException) -> OSError:
    """Return the error that later writes raise, once `error` has interrupted one."""
    cut = OSError(errno.EIO, f"An earlier write was cut short by {type(error).__name__}")
    return error if isinstance(error, OSError) else cut


def new_compressor(compression: str | None, level: int = 6) -> Any:
    """Return an object with `compress` and `flush`, or None for no compression."""
    make = CODECS[compression].compressor if compression else None
    return make(level) if make else None


def resolve_compression(path: str, compression: str | None, any_compression: bool = False) -> str | None:
    """Return the name of the codec to write `path` with. Without `any_compression`, only gzip or zlib."""
    name = compression_name(compression)
    if name == "auto":
        codec = codec_of(path)
        name = codec.name if codec else UNREAD_SUFFIXES.get(suffix_of(path))
    allowed = [each.name for each in CODECS.values() if each.compressor] if any_compression else _DEFLATE
    if name is not None and name not in allowed:
        raise InputError(f"{path}: cannot write {name} compression; use {', '.join(allowed)} or none")
    return name
