"""Where a build puts what it has scanned, so that memory stays bounded and a later build can go on from it.

A journal is a hidden TFRecord file beside the index. A record is a piece of a section, or a shard's entry,
which lists that shard's pieces and is written after them. Each builder appends to a journal of its own.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._formats.tfrecord import read_chunks
from tfd._index.config import IndexConfig
from tfd._index.container import VERSION
from tfd._index.layout import Part, ShardRow, item_type
from tfd._storage.local import LocalFile
from tfd._storage.store import TEMP_SUFFIX, File
from tfd._storage.window import FileStream, Window
from tfd._util.resources import Closing
from tfd.errors import Error

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._formats.format import Piece

_PIECE, _ENTRY = b"P", b"E"
_FOREIGN_ENTRIES = 8  # After this many entries for other files, a journal is another dataset's.
_KEPT_BYTES = 128 << 20  # This much stays in memory as well, which spares a small build reading it back.


@dataclass(slots=True)
class Spilled:
    """A piece that lies in a journal."""

    file: File  # Held open, so that another builder's removing it does no harm.
    offset: int
    size: int
    dtype: np.dtype[Any]
    in_memory: NDArray[Any] | None = None

    def __len__(self) -> int:
        return self.size // self.dtype.itemsize

    def __array__(self, dtype: None = None, copy: None = None) -> NDArray[Any]:
        if self.in_memory is not None:
            return self.in_memory
        array = np.empty(self.size, np.uint8)
        if self.file.read_range(array.data, self.offset) < self.size:
            raise Error(f"{self.file.path} was cut while the index was being built. Build it again.")
        return array.view(self.dtype)


class Journal(Closing):
    """One builder's journal. Closing keeps the file for the next build; `remove` does not.

    A journal that is not `shared` neither looks for earlier ones nor outlives its process.
    """

    def __init__(self, config: IndexConfig, index_path: str, shared: bool = True) -> None:
        folder, name = os.path.split(index_path)
        self._shared = shared
        self._start = os.path.join(folder, f".{os.fsencode(name)[:200].decode(errors='ignore')}.journal-")
        self._path = f"{self._start}{os.urandom(4).hex()}{TEMP_SUFFIX}"
        self._index_path, self._root = index_path, config.root
        self._options = [VERSION, config.format.name, config.key, config.on_corrupt]
        self._lock = threading.Lock()
        self._fd: int | None = None
        self._end = self._entries = 0
        self._files: dict[str, File] = {}
        # Under any index's name, since adding a shard changes that.
        found = glob.glob(f"{glob.escape(folder)}/.*.journal-*{TEMP_SUFFIX}") if shared else []
        self._earlier = list(filter(os.path.isfile, found))
        self._replaced = [path for path in self._earlier if path.startswith(self._start)]
        self._paths = set(config.texts)

    def _append(self, kind: bytes, data: NDArray[np.uint8] | bytes) -> int:
        """Append a record, and return where `data` starts."""
        length = struct.pack("<Q", len(data) + 1)
        head = length + struct.pack("<I", _core.masked_crc32c(length)) + kind
        tail = struct.pack("<I", _core.masked_crc32c(data, _core.crc32c(kind)))
        with self._lock:
            try:
                if self._fd is None:
                    self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                    self._files[self._path] = LocalFile(self._path)
                    if not self._shared:
                        os.unlink(self._path)
                start = at = self._end
                for view in (memoryview(head), np.frombuffer(data, np.uint8).data, memoryview(tail)):
                    while view:
                        written = os.pwrite(self._fd, view[: 1 << 30], at)
                        view, at = view[written:], at + written
            except OSError as error:
                raise OSError(error.errno, error.strerror, self._index_path) from None
            self._end = at
        return start + len(head)

    def keep(self, array: NDArray[Any]) -> Piece:
        if not len(array):
            return array
        offset = self._append(_PIECE, array.view(np.uint8))
        in_memory = array if self._end <= _KEPT_BYTES else None
        return Spilled(self._files[self._path], offset, array.nbytes, array.dtype, in_memory)

    def finish(self, path: str, part: Part) -> Part:
        """Record that a shard is scanned."""
        # Sections may share a piece, as the two key rules' do.
        distinct = {id(piece): piece for pieces in part.pieces.values() for piece in pieces}
        kept = {
            at: piece if isinstance(piece, Spilled) else self.keep(np.asarray(piece))
            for at, piece in distinct.items()
        }
        pieces = {name: [kept[id(piece)] for piece in own if len(piece)] for name, own in part.pieces.items()}
        entry = {
            "options": self._options,
            "name": path[len(self._root) :],
            "shard": [*part.shard[:-1], part.shard.compression.decode()],
            "pieces": {
                name: [(p.offset, p.size) for p in own if isinstance(p, Spilled)]
                for name, own in pieces.items()
            },
        }
        self._append(_ENTRY, json.dumps(entry).encode())
        self._entries += 1
        return Part(part.shard, pieces)

    def earlier_parts(self) -> Iterator[tuple[str, Part]]:
        """Yield what interrupted builds had scanned, as far as their journals are valid."""
        for path in self._earlier:
            ours = []
            with contextlib.suppress(OSError, Error, ValueError, KeyError):
                file = self._files[path] = LocalFile(path)
                for entry in _entries(file):
                    shard = self._root + entry["name"]
                    ours.append(entry["options"] == self._options and shard in self._paths)
                    if len(ours) == _FOREIGN_ENTRIES and not any(ours):
                        break
                    if ours[-1]:
                        yield shard, _part_of(entry, file)
            if ours and all(ours):
                self._replaced.append(path)
            if not any(ours) and path in self._files:
                self._files.pop(path).close()

    def close(self) -> None:
        with self._lock:
            if self._fd is not None:
                os.close(self._fd)
                self._fd = None
        for file in self._files.values():
            file.close()
        if not self._entries:
            self.remove(earlier=False)

    def remove(self, earlier: bool = True) -> None:
        for path in [self._path, *self._replaced] if earlier else [self._path]:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _entries(file: File) -> Iterator[dict[str, Any]]:
    for data, spans, _ in read_chunks(Window(FileStream(file))):
        for start, size in spans.tolist():
            if data[start : start + 1] == _ENTRY:
                yield json.loads(bytes(data[start + 1 : start + size]))


def _part_of(entry: dict[str, Any], journal: File) -> Part:
    pieces: dict[str, list[Piece]] = {
        name: [Spilled(journal, offset, size, item_type(name)) for offset, size in spans]
        for name, spans in entry["pieces"].items()
    }
    return Part(ShardRow._make([*entry["shard"][:-1], entry["shard"][-1].encode()]), pieces)
