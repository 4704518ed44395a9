"""Reads the shards that the kernel cannot read by itself: compressed ones, and remote ones."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._compression.codecs import CODECS
from tfd._compression.ranges import Fetched, Mismatch, SeekableFile
from tfd._core import IoCounter
from tfd._formats import TAR
from tfd._index.config import IndexConfig
from tfd._index.freshness import is_unchanged
from tfd._index.layout import Index, item_type
from tfd._read.requests import Costs, Requests
from tfd._storage.damage import Damage
from tfd._storage.store import File, FileInfo, executor_for, most_requests
from tfd._util.lazy import cached_property
from tfd._util.loop import run_on_thread
from tfd._util.machine import cpu_share
from tfd._util.messages import warn
from tfd._util.threads import Executor, ordered_map
from tfd.errors import CorruptDataError, StaleIndexError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.requests import Extents

# Reads count as slow in a file of one span this large, or of spans this large on average.
_SLOW_FILE = 1 << 20
_SLOW_SPANS = 8 << 20

_INFLATING = Executor(cpu_share())  # For the stored bytes that coroutines have fetched.


def _items(index: Index, section: str, shard: int) -> Callable[[int, int], NDArray[Any]]:
    """Reads ranges of a shard's piece, so that only the blocks of the index that are used get checked."""
    first = int(index.array(section + ".starts", "<i8", shard, shard + 1)[0])
    return lambda start, stop: index.array(section, item_type(section), first + start, first + stop)


class CompressedShards:
    """The compressed shards of an index. Nothing that it holds refers back to it."""

    def __init__(self, index: Index, config: IndexConfig) -> None:
        self._index, self._config = index, config
        self._files: dict[int, SeekableFile] = {}
        self._hinted = False
        self.is_compressed: list[bool] = (index.shards["compression"] != b"").tolist()

    def file(self, shard: int) -> SeekableFile:
        return self._files.get(shard) or self._open(shard)

    def read(
        self, shard: int, offset: int, size: int, counter: IoCounter | None, fetched: Fetched | None = None
    ) -> bytes | memoryview:
        """Return a range of a shard's content. Short if that ends first."""
        try:
            return self.file(shard).read(offset, size, counter, fetched)
        except Mismatch as mismatch:
            what = str(mismatch)
        path = self._config.paths[shard]
        if is_unchanged(path, self._index.shards[shard].item(), reread=True):
            raise Damage(path.text, offset, size, what).error()
        raise self._config.changed(shard, offset)

    def mean_spans(self) -> NDArray[np.int64]:
        """Return the mean distance between each shard's seek points, or 0 if it is plain."""
        if not any(self.is_compressed):
            return np.zeros(len(self.is_compressed), np.int64)
        points = np.maximum(1, np.diff(self._index.starts("points")))
        return np.where(self.is_compressed, self._index.shards["inflated"].astype(np.int64) // points, 0)

    def _open(self, shard: int) -> SeekableFile:
        index, path = self._index, self._config.paths[shard]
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
        if self._config.format is TAR:
            advice = f"Convert it with `tfd convert {shlex.quote(path)}`, or recompress it with gzip"
        warn(
            f"{path} has too few {name} blocks to seek in, so a read out of order inflates up to "
            f"{span / 1e6:.0f} MB. {advice}."
        )


def _no_windows(start: int, stop: int) -> NDArray[Any]:
    return np.empty(0, np.uint8)


_SMALLEST_LIMIT = 2 << 20
_WASTE = 0.15  # The gaps that one batch reads add at most this share to its bytes.


class ExternalShards:
    """The shards that the kernel cannot read by itself. `expected` is as for `_core.Shards`."""

    def __init__(self, index: Index, config: IndexConfig, expected: NDArray[np.uint64] | None) -> None:
        self._config, self._paths, self._rows = config, config.paths, index.shards
        self._expected = expected
        self._compressed = CompressedShards(index, config)
        self._checked: dict[int, int | None] = {}  # The version with which each file has passed.

    def is_direct(self, file: int) -> bool:
        """Return whether the kernel reads a file by itself."""
        return self._paths[file].store.is_mounted and not self._compressed.is_compressed[file]

    def kernel_paths(self) -> list[bytes | None]:
        """Return the path of each file that the kernel reads, and None for the others."""
        pairs = zip(self._paths, self._compressed.is_compressed, strict=True)
        return [
            os.fsencode(path.path) if path.store.is_mounted and not packed else None for path, packed in pairs
        ]

    def _is_checked(self, file: int, stored: File, recheck: bool) -> bool:
        """Return whether a read needs no `_check_version`."""
        if self._expected is None or self._paths[file].store.is_mounted:
            return True
        if recheck and stored.version_read is None:
            self._checked.pop(file, None)
        opened = int(self._expected[file, 3]) or self._rows[file].item()[1]
        return stored.version_read in (opened or -1, self._checked.get(file, -1))

    def _check_version(self, file: int, stored: File, recheck: bool) -> None:
        """Refuse a file that has been replaced since it was opened."""
        assert self._expected is not None
        path, row, opened = self._paths[file], self._rows[file].item(), int(self._expected[file, 3])
        with path.open(stored.counter) as now:
            info = FileInfo(now.size or 0, now.version)
            if not (info.version == opened if opened else is_unchanged(path, row, True, info, now)):
                raise self._config.changed(file, 0)
        if not (recheck and stored.version_read is None):
            self._checked[file] = stored.version_read

    def read(self, file: int, offset: int, size: int, counter: IoCounter | None = None) -> bytes | memoryview:
        """Return a range of any shard's content. It is short if that ends first."""
        if self._compressed.is_compressed[file]:
            return self._compressed.read(file, offset, size, counter)
        buffer = np.empty(size, np.uint8).data
        return buffer[: self.read_into(file, offset, buffer, counter)]

    def read_into(
        self, file: int, offset: int, buffer: memoryview, counter: IoCounter | None, recheck: bool = False
    ) -> int:
        """Fill a buffer with a shard's content, unless that ends first. Returns how much was filled.

        With `recheck`, a tar shard's version is requested after a response that does not give it.
        """
        if self._compressed.is_compressed[file]:
            data = self._compressed.read(file, offset, len(buffer), counter)
            buffer[: len(data)] = data
            return len(data)
        with self._paths[file].open(counter) as stored:
            filled = stored.read_range(buffer, offset)
        if not self._is_checked(file, stored, recheck):
            self._check_version(file, stored, recheck)
        return filled

    async def fetch_into(
        self, file: int, offset: int, buffer: memoryview, counter: IoCounter | None, recheck: bool = False
    ) -> int:
        """`read_into` of a remote shard, for a coroutine."""
        with await self._paths[file].store.open_async(self._paths[file]) as stored:
            stored.counter = counter
            if self._compressed.is_compressed[file]:
                return await self._fetch_compressed(file, stored, offset, buffer)
            filled = await stored.fetch_range(buffer, offset)
        if not self._is_checked(file, stored, recheck):
            await run_on_thread(self._check_version, file, stored, recheck)
        return filled

    async def _fetch_compressed(self, file: int, stored: File, offset: int, buffer: memoryview) -> int:
        """Fetch the stored bytes first, so that no thread waits for the server."""
        if not (span := self._compressed.file(file).stored_range(offset, len(buffer))):
            return await run_on_thread(self.read_into, file, offset, buffer, stored.counter)
        packed = np.empty(len(span), np.uint8).data
        fetched = Fetched(span.start, packed[: await stored.fetch_range(packed, span.start)])

        def inflate() -> int:
            data = self._compressed.read(file, offset, len(buffer), stored.counter, fetched)
            buffer[: len(data)] = data
            return len(data)

        return await run_on_thread(inflate, executor=_INFLATING)

    @cached_property
    def costs(self) -> Costs:
        """A request costs as much as the store's `request_bytes`, and inflating from the last seek point."""
        request_bytes = np.array([path.store.request_bytes for path in self._paths], np.int64)
        spans = self._compressed.mean_spans()
        limits = np.maximum(_SMALLEST_LIMIT, 4 * np.maximum(request_bytes, spans))
        return Costs(request_bytes + spans, np.maximum(request_bytes // 4, spans), limits)

    def read_many(self, extents: Extents, counter: IoCounter | None) -> _core.Prefetched:
        """Read the extents of one batch. The kernel reads again, one by one, those that fail here."""
        narrow = np.minimum(self.costs.gaps, int(_WASTE * extents["size"].mean()))
        gaps = np.where(self._rows["compression"] == b"", narrow, self.costs.gaps)
        requests = Requests(extents, self.costs._replace(gaps=gaps))
        numbers, most = range(len(requests)), most_requests()

        def read(number: int) -> None:
            with contextlib.suppress(CorruptDataError):  # The damage may be in a gap.
                requests.read(number, self.read_into, counter)

        async def fetch(first: int) -> None:
            """Make many requests in one call, since waking this thread for each adds a sixth to its cost."""
            import asyncio

            some = numbers[first : first + most]
            tasks = [asyncio.create_task(requests.fetch(n, self.fetch_into, counter)) for n in some]
            try:
                for task in tasks:
                    await task
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

        files = requests.prefetched.requests["file"].tolist()
        executor = executor_for([self._paths[file] for file in files])
        # A thread's read of a compressed shard may go on where the last batch's ended.
        on_threads = any(self._paths[n].store.is_mounted or self._compressed.is_compressed[n] for n in files)
        if on_threads or not executor:
            list(ordered_map(read, numbers, executor, 4 * most))
        else:
            list(ordered_map(fetch, numbers[::most], executor, 4))
        return requests.prefetched
