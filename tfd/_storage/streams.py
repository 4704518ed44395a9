"""The store for streams that a caller supplies, and any location as a Python file object."""

from __future__ import annotations

import errno
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn, cast

import numpy as np

from tfd._storage.atomic import AtomicFile
from tfd._storage.store import File, Location, Store
from tfd._storage.window import FileStream, Window
from tfd._util.messages import report_unclosed
from tfd._util.resources import Publishing

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer


class StreamStore(Store):
    """One file with no size, read or written in order. `opener(mode)` opens it, for "rb" or "wb"."""

    is_mounted = can_list = is_default = exact_versions = False
    request_bytes = 64 << 10

    def __init__(self, opener: Callable[[str], Any]) -> None:
        self._opener = opener

    def open(self, location: Location) -> File:
        return _StreamFile(location.text, self._opener("rb"))

    def open_output(self, location: Location) -> BinaryIO:
        """Open the stream for writing. Nothing is held back until it is complete."""
        return cast(BinaryIO, self._opener("wb"))

    def _unsupported(self, *arguments: Any, **options: Any) -> NoReturn:
        raise OSError(errno.ESPIPE, "A stream can only be read or written in order")

    stat = kind = list = glob = put = move = remove = _unsupported
    make_folder = remove_folder = executor_for = _unsupported


def borrowed(name: str, stream: Any) -> Location:
    """Return a location for the caller's open stream, which tfd leaves open."""
    return Location(StreamStore(lambda mode: _Borrowed(stream)), name)


def open_writer(location: Location) -> BinaryIO:
    """Open a location for writing. A file is published by closing, unless its `with` block fails."""
    if isinstance(location.store, StreamStore):
        return location.store.open_output(location)
    return cast(BinaryIO, _Upload(AtomicFile(location)))


class _StreamFile(File):
    size = None

    def __init__(self, path: str, stream: Any) -> None:
        self.path, self._stream = path, stream

    def read_into(self, buffer: memoryview, offset: int) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._stream.close()


class _Borrowed:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def read(self, size: int) -> Any:
        return self._stream.read(size)

    def write(self, data: bytes) -> None:
        done = self._stream.write(data)
        while isinstance(self._stream, io.RawIOBase) and (done or 0) < len(data):
            data = data[done or 0 :]
            done = self._stream.write(data)

    def flush(self) -> None:
        if hasattr(self._stream, "flush"):
            self._stream.flush()

    def close(self) -> None:
        pass


class FileReader(io.RawIOBase):
    """Reads a file in order. One that is truncated meanwhile raises OSError."""

    def __init__(self, file: File) -> None:
        self.name = file.path
        self._window = Window(FileStream(file))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        window, out = self._window, np.frombuffer(memoryview(buffer), np.uint8)
        if not window.need(1, len(out) - 1) and window.failure is not None:
            raise OSError(f"{self.name}: {window.failure.what}")
        got = min(len(out), len(window.data))
        out[:got] = window.data[:got]  # NumPy copies without the GIL.
        window.advance(got)
        return got

    def close(self) -> None:
        if "_window" in vars(self):  # Python also closes an object whose constructor has failed.
            self._window.close()
        super().close()


class _Upload(Publishing, io.RawIOBase):
    def __init__(self, target: AtomicFile) -> None:
        self.name, self._target = target.path, target

    def writable(self) -> bool:
        return True

    def write(self, data: ReadableBuffer, /) -> int:
        return self._target.file.write(data)

    def close(self) -> None:
        io.IOBase.close(self)
        self._target.commit()

    def abort(self) -> None:
        self._target.discard()
        self.close()

    def __del__(self) -> None:
        """Keep the data. The inherited method would close the file, and so replace an older one."""
        if not self._target.file.closed:
            self._target.finish()
            report_unclosed("file", self.name, self._target.keep())
