"""What every writer writes through: compression, failures, and safety across threads and forks."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from tfd._compression.codecs import CODECS, UNREAD_SUFFIXES, codec_of, compression_name, suffix_of
from tfd._core import FrameBuffer
from tfd._storage.atomic import is_stream, open_in_place, sync_descriptor
from tfd._storage.store import Location
from tfd._storage.streams import StreamStore
from tfd._util.fork import reset_after_fork
from tfd._util.resources import Publishing
from tfd.errors import InputError
from tfd.writer._guard import GuardedFile
from tfd.writer._shard_set import ShardSet

# Enough to make the system call's cost vanish, and little enough to stay in the processor's cache.
DRAIN_BYTES = 256 * 1024

# The compressions that TensorFlow reads. Only they can be flushed in the middle of a member.
_DEFLATE = ("gzip", "zlib")
_COMPRESS_BYTES = 1 << 20  # In one call, which Ctrl-C cannot interrupt.


class InPlace:
    """A file or stream that gets the bytes as they come. A command or an upload can still be cancelled."""

    def __init__(self, file: BinaryIO, sync: bool = False) -> None:
        self.file, self._sync = file, sync
        self.can_cancel = hasattr(file, "discard")

    def commit(self) -> None:
        _flush(self.file, self._sync)
        self.file.close()

    def discard(self) -> None:
        file: Any = self.file
        with contextlib.suppress(OSError):
            getattr(file, "discard", file.close)()
        with contextlib.suppress(AttributeError):
            file.closed = True  # Or a file of fsspec's finishes its upload when it is collected.


def open_output(location: Location, atomic: bool = True, sync: bool = False) -> GuardedFile | InPlace:
    """Open a writer's one file or stream."""
    if isinstance(location.store, StreamStore):
        return InPlace(location.store.open_output(location))
    if atomic and not is_stream(location):
        return GuardedFile(location, sync)
    if not location.store.is_mounted:
        raise InputError(f"{location}: a remote file cannot be written in place; leave out atomic=False")
    return InPlace(open_in_place(location.path), sync)


class Sink:
    """Moves the content of `buffer` to an output, which is opened once the options have been checked.

    The sink closes the buffer as soon as it can take no more: at the end, after a failed write, and in a
    forked child. So a writer needs no check of its own; when the buffer refuses, it raises `refusal()`.
    `trailer` returns the bytes that end a file, given the size of what comes before them.
    """

    def __init__(
        self,
        location: Location,
        open_output: Callable[[], GuardedFile | ShardSet | InPlace],
        compression: str | None,
        level: int = 6,
        trailer: Callable[[int], bytes] | None = None,
    ) -> None:
        self.location, self.path = location, location.text
        self._compression = resolve_compression(self.path, compression, any_compression=True)
        if level not in range(10):
            raise InputError(f"{self.path}: compression_level must be 0 to 9, not {level!r}")
        self._level, self._compressor = level, new_compressor(self._compression, level)
        self._trailer, self._size = trailer, 0
        self.buffer, self._output = FrameBuffer(), open_output()
        self._pid = os.getpid()
        self._failure: OSError | None = None
        self.lock = threading.RLock()  # A forked child gets a new one.
        self.closed = self._busy = False
        reset_after_fork(self, Sink._disown)

    def extend(self, data: bytes | memoryview) -> None:
        """Append whole records that are in their final form."""
        try:
            held = self.buffer.extend(data)
        except ValueError:
            raise self.refusal() from None
        if held >= DRAIN_BYTES:
            self.drain()

    def write(self, data: memoryview) -> None:
        """Do `extend` for many records, without copying them."""
        with self._writing(require_open=True):
            self._write_buffer()
            self._write(data)

    def drain(self) -> None:
        """Write out what the buffer holds."""
        with self._writing():
            if not self.closed:  # Otherwise another thread's close has taken the buffer's content along.
                self._write_buffer()

    def flush(self, sync: bool) -> None:
        """Hand everything to the operating system, in a form that can be read without what follows."""
        if self._compression not in _DEFLATE:
            return self.restart(lambda: _flush(self._output.file, sync))
        with self._writing(require_open=True):
            self._write_buffer()
            self._output.file.write(self._compressor.flush(zlib.Z_SYNC_FLUSH))
            _flush(self._output.file, sync)

    def restart(self, between: Callable[[], None]) -> None:
        """Write out everything and end the compressed stream. Call `between`, and start a new stream."""
        with self._writing(require_open=True):
            self._write_buffer(end=True)
            between()
            self._compressor = new_compressor(self._compression, self._level)

    def close(self) -> None:
        """Finish and publish the output. After a failed write, raise that failure instead."""
        with self.lock:
            if not self.closed:
                with self._closing():
                    self._output.commit()

    def abort(self) -> None:
        """Close without publishing. A file written in place keeps the records it was given."""
        with self.lock:
            if isinstance(self._output, InPlace) and not self._output.can_cancel:
                with contextlib.suppress(OSError):
                    self.close()
            elif not self.closed:
                self.closed = True
                self._discard()

    def set_aside(self, may_publish: bool) -> str:
        if isinstance(self._output, InPlace):
            self.abort()
            return "Its command was cancelled." if self._output.can_cancel else "It was written in place."
        with self._closing():
            return self._output.set_aside(may_publish)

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
    def _writing(self, require_open: bool = False) -> Iterator[None]:
        """Hold the lock for a write. Any exception may have lost bytes, so it ends the output."""
        with self.lock:
            if self._busy:
                raise RuntimeError(f"{self.path}: a signal handler used the writer in the middle of a write")
            if self._failure is not None or (require_open and self.closed):
                raise self.refusal()
            was_closed = self.closed
            try:
                self._busy = True
                yield
            except BaseException as error:
                if not was_closed:
                    cut = OSError(errno.EIO, f"An earlier write was cut short by {type(error).__name__}")
                    self._failure = error if isinstance(error, OSError) else cut
                    self._discard()
                raise
            finally:
                self._busy = False

    @contextlib.contextmanager
    def _closing(self) -> Iterator[None]:
        """Write the last bytes. The block says what becomes of the output."""
        if self._failure is not None:
            self.closed = True
        with self._writing():
            self.closed = True
            self.buffer.close()
            self._write_buffer(end=True)
            yield

    def _write_buffer(self, end: bool = False) -> None:
        self._write(self.buffer.take(), end)

    def _write(self, data: memoryview, end: bool = False) -> None:
        file = self._output.file
        self._size += len(data)
        if end and self._trailer:
            data = memoryview(bytes(data) + self._trailer(self._size))
        if not self._compressor:
            file.write(data)
            return
        for at in range(0, len(data), _COMPRESS_BYTES):
            file.write(self._compressor.compress(data[at : at + _COMPRESS_BYTES]))
        if end:
            file.write(self._compressor.flush())

    def _discard(self) -> None:
        self.buffer.close()
        self._output.discard()

    def _disown(self) -> None:
        """Leave the output to the parent. One of its threads may have held the lock at the fork."""
        self.lock, self._busy, self.closed = threading.RLock(), False, True
        self.buffer.close()


class SinkWriter(Publishing):
    _sink: Sink

    @property
    def closed(self) -> bool:
        return self._sink.closed

    def close(self) -> None:
        """Finish the output and publish it.

        Raises:
            InputError: No record would replace older ones, or another writer has published there.
            OSError: A write failed. Or publishing did: the data is then kept, and the message says where.
        """
        self._sink.close()

    def abort(self) -> None:
        """Close without publishing, as an exception inside `with` does. A stream keeps what it was given."""
        self._sink.abort()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"{self._sink.path}: a writer cannot be pickled; open one writer per process")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._sink.path!r}{', closed' if self.closed else ''}>"


def _flush(file: BinaryIO, sync: bool) -> None:
    file.flush()
    if sync and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        sync_descriptor(file.fileno())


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
