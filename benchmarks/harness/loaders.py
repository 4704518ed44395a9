"""The peers' training input: endless shuffled batches, with the same columns as tfd's.

A peer with settings to choose from gives one iterator for each, under its name in the tables.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import page_cache, peers, tf_data
from benchmarks.harness.datasets import Features, Shards, key

WORKERS = 2
SHUFFLE_BUFFER = 10_000

Stream = Iterator[Mapping[str, Any]]


def tf_data_streams(data: Shards, batch_size: int) -> dict[str, Stream]:
    def shuffled(records: Any) -> Any:
        # Repeating first, the buffer fills only once.
        return records.repeat().shuffle(min(SHUFFLE_BUFFER, data.count), seed=0)

    return {
        name: iter(tf_data.batches(data, batch_size, settings, shuffled))
        for name, settings in tf_data.CANDIDATES.items()
    }


def data_loader_streams(data: Shards, batch_size: int) -> dict[str, Stream]:
    """A worker makes a whole batch, which is faster than collating samples."""
    loader = peers.load("torch.utils.data").DataLoader(
        _TfdUtilsBatches(data),
        batch_size=None,
        sampler=_shuffled_positions(data.count, batch_size),
        collate_fn=dict,
        num_workers=WORKERS,
        multiprocessing_context="fork",
    )
    return {"`DataLoader` over tfd-utils": iter(loader)}


def grain_streams(data: Shards, batch_size: int) -> dict[str, Stream]:
    """Positions are batched first, so that a batch is one read. `MapDataset.source` reads them one by one."""
    grain = peers.load("grain")
    peers.load("absl.flags").FLAGS.mark_as_parsed()  # Grain's worker processes read flags
    path = peers.array_record_copy(data)
    page_cache.warm([path])
    source = grain.sources.ArrayRecordDataSource(str(path))
    positions = grain.MapDataset.range(data.count).shuffle(seed=0).repeat().batch(batch_size, batch_fn=list)

    def batches(parse: Any, threads: int) -> Any:
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        read = partial(_read_and_parse, source, partial(parse, data.features))
        return positions.map(read).to_iter_dataset(options)

    streams = {
        "Grain, 1 thread": _closing(batches(_parse_with_protobuf, 0)),
        f"Grain, {WORKERS} threads": _closing(batches(_parse_with_tensorflow, WORKERS)),
    }
    if data.name != "image":  # processes are slow to start, and lose by pickling every image
        processes = grain.MultiprocessingOptions(num_workers=WORKERS, per_worker_buffer_size=2)
        in_workers = batches(_parse_with_protobuf, 0).mp_prefetch(processes)
        streams[f"Grain, {WORKERS} processes"] = _closing(in_workers)
    return streams


def _closing(batches: Any) -> Stream:
    """Stops Grain's workers when the stream is dropped."""
    with closing(iter(batches)) as iterator:
        yield from iterator


class _TfdUtilsBatches:
    def __init__(self, data: Shards) -> None:
        # `use_pread` is the mode of tfd-utils that is meant for forked workers.
        self._reader = peers.open_tfd_utils(data, use_pread=True)
        self._keys = [key(position) for position in range(data.count)]
        self._features = data.features

    def __getitem__(self, positions: Sequence[int]) -> dict[str, Any]:
        get_record, keys = self._reader.get_record, self._keys
        return _columns(self._features, [get_record(keys[position]) for position in positions])


def _read_and_parse(source: Any, parse: Callable[[Sequence[bytes]], Any], positions: Sequence[int]) -> Any:
    return parse(source.__getitems__(positions))


def _shuffled_positions(count: int, batch_size: int) -> Iterator[list[int]]:
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(count)
        for start in range(0, count - batch_size + 1, batch_size):
            yield order[start : start + batch_size].tolist()


def _parse_with_protobuf(features: Features, records: Sequence[bytes]) -> dict[str, Any]:
    from tfd.pb2 import Example

    return _columns(features, map(Example.FromString, records))


def _parse_with_tensorflow(features: Features, records: Sequence[bytes]) -> Any:
    tf = peers.load("tensorflow")
    spec = {name: tf.io.FixedLenFeature(shape, kind) for name, (shape, kind) in features.items()}
    return tf.io.parse_example(tf.constant(records), spec)


def _columns(features: Features, examples: Iterable[Any]) -> dict[str, Any]:
    rows = [example.features.feature for example in examples]
    columns: dict[str, Any] = {}
    for name, (_, kind) in features.items():
        if kind == "string":
            columns[name] = [row[name].bytes_list.value[0] for row in rows]
        elif kind == "int64":
            columns[name] = np.array([row[name].int64_list.value[0] for row in rows], np.int64)
        else:
            columns[name] = np.array([row[name].float_list.value[:] for row in rows], np.float32)
    return columns
