"""The one in-order scan. Its subclasses only say how to render a batch, and on how many threads."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tfd._read.scan.planning import Shard, divide
from tfd._read.scan.ray_data import Task, to_dataset
from tfd._read.scan.reader import RangeReader, Unparsed
from tfd._util.checks import at_least
from tfd._util.imports import require_extra
from tfd._util.threads import ordered_map
from tfd.errors import Error

MAX_THREADS = 8
# Batches go to the threads in groups of this size, so that handing them over costs little.
_GROUP_BYTES = 2 << 20
_GROUP_BATCHES = 64


def pyarrow() -> Any:
    return require_extra("pyarrow", "pyarrow", "Arrow output")


def checked_threads(num_parallel_calls: int | None) -> int | None:
    """Check the argument. None means "choose for me", which tf.data spells as -1."""
    return None if num_parallel_calls in (None, -1) else at_least("num_parallel_calls", num_parallel_calls, 1)


def _groups(batches: Iterator[Unparsed]) -> Iterator[list[Unparsed]]:
    """Gather batches into groups. Those before an error are yielded before it is raised."""
    group: list[Unparsed] = []
    size = 0
    try:
        for batch in batches:
            group.append(batch)
            size += batch.records.size
            if size >= _GROUP_BYTES or len(group) >= _GROUP_BATCHES:
                yield group
                group, size = [], 0
    except Exception:
        yield group
        raise
    yield group


@dataclass(repr=False, eq=False)
class Scan:
    """A lazy, repeatable and picklable pass over a dataset. Iterating gives its batches in order."""

    _shards: list[Shard]
    _reader: RangeReader
    _threads: int | None

    def list_shards(self) -> list[Shard]:
        """Return the units of work, in order. They pickle, and a batch never spans two."""
        return list(self._shards)

    def read_shard(self, shard: Shard) -> Iterator[Any]:
        """Iterate over the batches of one of `list_shards()`."""
        return self._read([shard], arrow=False)

    def __iter__(self) -> Iterator[Any]:
        return self._read(self._shards, arrow=False)

    def to_arrow(self) -> Any:
        """Return a `pyarrow.RecordBatchReader` whose batches all have one schema."""
        return pyarrow().RecordBatchReader.from_batches(self._schema(), self._read(self._shards, arrow=True))

    def to_ray(self, **options: Any) -> Any:
        """Return a lazy `ray.data.Dataset` with the schema of `to_arrow()`.

        `options`, such as `override_num_blocks` and `concurrency`, go to `ray.data.read_datasource`.
        Each task parses on one thread unless the scan has `num_parallel_calls`. For TFDS, `count()` comes
        from the metadata, `steps` is a struct of lists, and a video is a list of its stored frames. With
        `read_config` or TFDS's decoders, which must pickle, the nodes need tensorflow_datasets and
        TensorFlow, and `count()` reads the data.
        """
        return to_dataset(self._schema, self._tasks, options)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def _start_pass(self) -> tuple[RangeReader, int, int]:
        """Return a pass's reader, how many threads render (0: the caller), and how many groups run ahead."""
        raise NotImplementedError

    def _render(self, batch: Unparsed, arrow: bool) -> Any:
        """Turn records into what the scan yields."""
        raise NotImplementedError

    def _render_group(self, group: list[Unparsed], arrow: bool) -> Iterator[Any]:
        """Render batches on a thread. A function in place of one leaves the rest to the caller."""
        return (self._render(batch, arrow) for batch in group)

    def _schema(self) -> Any:
        return self._render(Unparsed.of([]), arrow=True).schema

    def _read(self, shards: Sequence[Shard], arrow: bool) -> Generator[Any, None, None]:
        def work(group: list[Unparsed]) -> tuple[list[Any], Error | None]:
            results = []
            try:
                for result in self._render_group(group, arrow):
                    results.append(result)
            except Error as error:
                return results, error
            return results, None

        reader, threads, ahead = self._start_pass()
        with contextlib.closing(reader.batches(*shards)) as batches:
            if not threads:
                yield from (self._render(batch, arrow) for batch in batches)
                return
            with contextlib.closing(ordered_map(work, _groups(batches), threads, ahead)) as done:
                for results, error in done:
                    results.reverse()
                    while results:  # Popped, so that each is freed as soon as the caller drops it.
                        yield results.pop()() if callable(results[-1]) else results.pop()
                    if error is not None:
                        raise error

    def _tasks(self, count: int) -> list[Task]:
        """Divide the scan into at most `count` tasks, in order. A shard may be cut between its files."""
        ranges = [part for shard in self._shards for part in shard.ranges]
        shards = [Shard(tuple(run)) for run in divide(ranges, [part.weight for part in ranges], count)]
        return [self._task([shard], shard.size, shard.num_examples) for shard in shards]

    def _task(self, shards: list[Shard], size: int | None, rows: int | None) -> Task:
        # It carries only its own shards, and has one CPU.
        scan = copy.copy(self)
        scan._shards, scan._threads = shards, self._threads or 1
        paths = dict.fromkeys(path for shard in shards for path in shard.paths)
        return Task(functools.partial(scan._read, shards, True), list(paths), size, rows)
