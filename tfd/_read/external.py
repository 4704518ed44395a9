"""Reads the shards that the kernel cannot read by itself: compressed ones, and remote ones."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._compression.codecs import CODECS
from tfd._compression.ranges import Mismatch, SeekableFile, forget
from tfd._index.freshness import is_unchanged
from tfd._index.layout import Index, item_type
from tfd._index.request import Request
from tfd._read.diagnosis import stale
from tfd._storage.damage import Damage
from tfd._storage.store import executor_for
from tfd._util.messages import warn
from tfd._util.threads import ordered_map
from tfd.errors import StaleIndexError

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Reads count as slow in a file of one span this large, or of spans this large on average.
_SLOW_FILE = 1 << 20
_SLOW_SPANS = 8 << 20


def _items(index: Index, section: str, shard: int) -> Callable[[int, int], NDArray[Any]]:
    """Reads ranges of a shard's piece, so that only the blocks of the index that are used get checked."""
    first = int(index.file.array(section + ".starts", "<i8", shard, shard + 1)[0])
    return lambda start, stop: index.file.array(section, item_type(section), first + start, first + stop)


class CompressedShards:
    """The compressed shards of an index. Nothing that it holds refers back to it."""

    def __init__(self, index: Index, request: Request) -> None:
        self._index, self._request = index, request
        self._files: dict[int, SeekableFile] = {}
        self._hinted = False
        self.is_compressed: list[bool] = (index.shards["compression"] != b"").tolist()

    def read(self, shard: int, offset: int, size: int) -> bytes | memoryview:
        """A range of a shard's content. Short if that ends first."""
        try:
            return (self._files.get(shard) or self._open(shard)).read(offset, size)
        except Mismatch as mismatch:
            what = str(mismatch)
        path = self._request.paths[shard]
        if is_unchanged(path, self._index.shards[shard].item(), reread=True):
            raise Damage(path.text, offset, size, what).error()
        raise stale(path.text, offset, "the file has changed", self._request.command("--force"))

    def _open(self, shard: int) -> SeekableFile:
        index, path = self._index, self._request.paths[shard]
        size, _, _, inflated, name = index.shards[shard].item()
        if (codec := CODECS.get(name.decode("latin-1"))) is None:
            raise StaleIndexError(f"{index.path} names a compression that needs a newer release of tfd.")
        points = index.piece("points", shard)
        if inflated and not (len(points) and points["inflated"][0] == 0):
            raise _core.IndexFault("a compressed file has no seek points")
        windows = _items(index, "windows", shard) if points["window_size"].any() else _no_windows
        file = SeekableFile(path, codec, size, inflated, points, windows, _items(index, "checks", shard))
        file = self._files.setdefault(shard, file)
        spans = len(file.spans())
        slow = inflated > (_SLOW_FILE if spans == 1 else _SLOW_SPANS * spans)
        if slow and codec.name != "bzip2" and not self._hinted:
            self._hinted = True
            self._hint(path.text, codec.name, int(file.spans().max()))
        return file

    def _hint(self, path: str, name: str, span: int) -> None:
        advice = "Convert it to a plain file, or recompress it with gzip"
        if self._request.format == "tar":
            advice = f"Convert it with `tfd convert {shlex.quote(path)}`, or recompress it with gzip"
        warn(
            f"{path} has too few {name} blocks to seek in, so a read out of order inflates up to "
            f"{span / 1e6:.0f} MB. {advice}."
        )

    def __del__(self) -> None:
        if self._files:
            self._forget({file.token for file in self._files.values()})

    _forget = staticmethod(forget)  # Module globals may be gone when the interpreter exits.


def _no_windows(start: int, stop: int) -> NDArray[Any]:
    return np.empty(0, np.uint8)


Range = tuple[int, int, int]  # File, offset, size.
Data = bytes | memoryview

_LARGEST_REQUEST = 8 << 20
_WASTE = 0.15  # Neighbours share a request if the bytes between them add at most this share.


class ExternalShards:
    """The shards that the kernel cannot read by itself. `expected` is as for `_core.Shards`."""

    def __init__(self, index: Index, request: Request, expected: NDArray[np.uint64] | None) -> None:
        self._request, self._paths, self._rows, self._expected = (
            request,
            request.paths,
            index.shards,
            expected,
        )
        self._compressed = CompressedShards(index, request)
        self._checked: dict[int, int | None] = {}  # The version with which each file has passed.

    def kernel_paths(self) -> list[bytes | None]:
        """Return the path of each file that the kernel reads, and None for the others."""
        pairs = zip(self._paths, self._compressed.is_compressed, strict=True)
        return [
            os.fsencode(path.path) if path.store.is_mounted and not packed else None for path, packed in pairs
        ]

    def _check_version(self, file: int, version: int | None, opened: int) -> None:
        """Refuse a file that has been replaced since it had the version `opened`, if that is known."""
        row = self._rows[file].item()
        if version in (opened or row[1] or -1, self._checked.get(file, -1)):
            return
        path = self._paths[file]
        info = path.stat()
        if not (info.version == opened if opened else is_unchanged(path, row, True, info)):
            raise stale(path.text, 0, "the file has changed", self._request.command("--force"))
        self._checked[file] = version

    def read(self, file: int, offset: int, size: int) -> Data:
        """A range of any shard's content. Short if that ends first."""
        if self._compressed.is_compressed[file]:
            return self._compressed.read(file, offset, size)
        with self._paths[file].open() as stored:
            data = stored.read_at(offset, size)
        if self._expected is not None and not self._paths[file].store.is_mounted:
            self._check_version(file, stored.version_read, int(self._expected[file, 3]))
        return data

    def read_many(self, ranges: list[Range]) -> list[Data]:
        groups = self._grouped(sorted(set(ranges)))
        executor = executor_for([self._paths[group[0][0]] for group in groups])
        found: dict[Range, Data] = {}
        for group in ordered_map(self._read_group, groups, executor):
            found.update(group)
        return [found[wanted] for wanted in ranges]

    def _grouped(self, ranges: list[Range]) -> list[list[Range]]:
        """Ranges that are best read together: by one request, or by one decoder that runs on."""
        groups: list[list[Range]] = []
        start = end = needed = 0
        for file, offset, size in ranges:
            span = max(end, offset + size) - start
            if self._compressed.is_compressed[file]:
                near = offset - end <= _LARGEST_REQUEST // 32
            else:
                near = span <= min((needed + size) * (1 + _WASTE), _LARGEST_REQUEST)
            if not (groups and groups[-1][0][0] == file and near):
                groups.append([])
                start, end, needed = offset, offset, 0
            groups[-1].append((file, offset, size))
            end, needed = max(end, offset + size), needed + size
        return groups

    def _read_group(self, group: list[Range]) -> dict[Range, Data]:
        file, start, _ = group[0]
        if self._compressed.is_compressed[file]:
            return {wanted: self.read(*wanted) for wanted in group}
        data = memoryview(self.read(file, start, max(offset + size for _, offset, size in group) - start))
        return {
            (file, offset, size): data[offset - start : offset - start + size] for _, offset, size in group
        }
