"""Seek points in an index: noting them during a build, and reading compressed shards through them."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd.errors import StaleIndexError
from tfd.index.diagnosis import stale
from tfd.index.freshness import is_unchanged
from tfd.index.layout import Index, item_type
from tfd.index.request import Request
from tfd.storage.compression.codecs import CODECS
from tfd.storage.compression.ranges import Mismatch, SeekableFile, forget
from tfd.storage.damage import Damage, warn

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
        if is_unchanged(path, self._index.shards[shard].item(), look=True):
            raise Damage(path, offset, size, what).error()
        raise stale(path, offset, "the file has changed", self._request.command("--force"))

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
            self._hint(path, codec.name, int(file.spans().max()))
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
