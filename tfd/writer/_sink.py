"""The output file behind a writer: compression, publishing, and safety across threads and forks."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Protocol

from tfd.errors import InputError
from tfd.storage.atomic import AtomicFile, OwnedFile
from tfd.storage.extras import import_late, require_extra
from tfd.storage.remote import Url

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}
_SUFFIXES = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".tgz": "gzip",
    ".zlib": "zlib",
    ".zz": "zlib",
    # For tar only. As TFRecord they are refused, rather than written plain under a misleading name.
    ".bz2": "bzip2",
    ".xz": "xz",
    ".zst": "zstd",
}


class Buffer(Protocol):
    """Where a writer collects output. Both methods must be safe to call while other threads add to it."""

    def take(self) -> bytes | memoryview:
        """Return and clear the content, also after `close`."""

    def close(self) -> None:
        """Refuse further additions."""


class Sink:
    """Moves the content of `buffer` into the file at `path`.

    The sink closes the buffer as soon as it can take no more: at the end, after a failed write, and in a
    forked child. So a writer needs no check of its own; when the buffer refuses, it raises `refusal()`.

    With `opener`, the output is the stream that it returns, and `path` only names it in errors.
    `any_compression` adds bzip2, xz and zstd, which cannot `flush`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        buffer: Buffer,
        *,
        compression: str | None = "auto",
        compression_level: int = 6,
        atomic: bool = True,
        sync: bool = False,
        opener: Callable[[], BinaryIO] | None = None,
        any_compression: bool = False,
    ) -> None:
        self.path = os.fsdecode(path)
        self.compression = resolve_compression(self.path, compression, any_compression)
        if compression_level not in range(10):
            raise InputError(f"{self.path}: compression_level must be 0 to 9, not {compression_level!r}")
        self._compressor = _compressor(self.compression, compression_level) if self.compression else None
        self._buffer = buffer
        self._sync = sync
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._busy = False
        self._failure: OSError | None = None
        self.closed = False
        if isinstance(self.path, Url) and not atomic:
            raise InputError(f"{self.path}: a remote file cannot be written in place; leave out atomic=False")
        atomic = atomic and opener is None and not _is_stream(self.path)
        self._atomic = AtomicFile(self.path, sync=sync) if atomic else None
        self._file: BinaryIO = (
            self._atomic.file if self._atomic else opener() if opener else _open_in_place(self.path)
        )
        _sinks.add(self)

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
            if self._compressor:
                self._file.write(self._compressor.flush(zlib.Z_SYNC_FLUSH))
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
                if self._atomic:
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
        """Take turns with other threads. Any exception may have lost bytes, so it ends the file."""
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
                    self._failure = error if isinstance(error, OSError) else _interruption(error)
                    self._release()
                raise
            finally:
                self._busy = False

    def _write_buffer(self) -> None:
        data = self._buffer.take()
        self._file.write(self._compressor.compress(data) if self._compressor else data)

    def _flush_file(self) -> None:
        self._file.flush()
        if self._sync and stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            os.fsync(self._file.fileno())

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


_sinks: weakref.WeakSet[Sink] = weakref.WeakSet()


def _disown_inherited_sinks() -> None:
    for sink in list(_sinks):
        sink._disown()


os.register_at_fork(after_in_child=_disown_inherited_sinks)


def _abandon(file: Any) -> None:
    """Close `file`. If it is a command or an upload, call it off, so that it is not taken for complete."""
    getattr(file, "discard", file.close)()
    with contextlib.suppress(AttributeError):
        file.closed = True  # Or a file of fsspec's finishes its upload when it is collected.


def _interruption(error: BaseException) -> OSError:
    return OSError(errno.EIO, f"An earlier write was cut short by {type(error).__name__}")


def _compressor(name: str, level: int) -> Any:
    if name == "bzip2":
        return import_late("bz2").BZ2Compressor()
    if name == "xz":
        return import_late("lzma").LZMACompressor(preset=level)
    if name == "zstd":
        zstandard = require_extra("zstandard", "zstandard", "Writing zstd files")
        return zstandard.ZstdCompressor(write_checksum=True).compressobj()
    # zlib's own gzip header holds no time and no name, so equal records give equal files.
    return zlib.compressobj(level, wbits=_WINDOW_BITS[name])


def resolve_compression(path: str, compression: str | None, any_compression: bool = False) -> str | None:
    name = str(compression).lower() if compression else None  # TensorFlow spells them "", "GZIP" and "ZLIB".
    if name == "auto":
        name = _SUFFIXES.get(os.path.splitext(path)[1].lower())
    if name is not None and name not in (_SUFFIXES.values() if any_compression else _WINDOW_BITS):
        raise InputError(
            f"{path}: cannot write {name!r} compression; pass compression='gzip', 'zlib' or None"
        )
    return name


def _is_stream(path: str) -> bool:
    """Is `path` a pipe, a device or an open descriptor, which a rename would replace instead of feed?"""
    if path in ("/dev/stdout", "/dev/stderr") or path.startswith(("/dev/fd/", "/proc/self/fd/")):
        return True
    return os.path.exists(path) and not os.path.isfile(path)


def _open_in_place(path: str) -> BinaryIO:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    return io.BufferedWriter(OwnedFile(descriptor, "wb", path))
