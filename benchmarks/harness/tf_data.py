"""The tf.data pipeline that tfd is compared with, and the search for its best settings."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.harness import peers
from benchmarks.harness.datasets import Shards
from benchmarks.harness.timing import alternate

_TRIAL_SECONDS = 0.3


@dataclass(frozen=True)
class Settings:
    files_at_once: int
    buffer_size: int  # bytes for each file


# Name in the tables -> settings. Which wins depends on the data and on the cores. `num_parallel_reads` is
# not among them: it hands every record from one thread to another, and is far behind on both datasets.
CANDIDATES = {
    "tf.data, 1 file at a time": Settings(1, 1 << 20),
    "tf.data, 2 files at once": Settings(2, 1 << 20),
    "tf.data, 8 files at once": Settings(8, 1 << 18),
}


def batches(
    data: Shards, batch_size: int, settings: Settings, before_batch: Callable[[Any], Any] | None = None
) -> Any:
    """A dataset of parsed batches of every feature, in whatever order is fastest.

    Several files are batched each on its own, and their batches interleaved. `before_batch` adds stages,
    such as a shuffle buffer, to the records of all files together; records are then interleaved one by one.
    """
    tf = peers.load("tensorflow")
    autotune = tf.data.AUTOTUNE
    spec = {name: tf.io.FixedLenFeature(shape, kind) for name, (shape, kind) in data.features.items()}
    names = tf.data.Dataset.from_tensor_slices(data.files)

    def read(files: Any) -> Any:
        return tf.data.TFRecordDataset(files, data.compression.upper(), settings.buffer_size)

    if before_batch is not None:
        serialized = before_batch(names.interleave(read, settings.files_at_once)).batch(batch_size)
    elif settings.files_at_once == 1:
        serialized = read(data.files).batch(batch_size)
    else:
        serialized = names.interleave(
            lambda name: read(name).batch(batch_size), settings.files_at_once, num_parallel_calls=autotune
        )
    options = tf.data.Options()
    options.deterministic = False
    parsed = serialized.map(lambda batch: tf.io.parse_example(batch, spec), autotune)
    return parsed.prefetch(autotune).with_options(options)


def fastest(
    make: Callable[[Settings], Any], candidates: Mapping[str, Settings] = CANDIDATES
) -> tuple[str, Any]:
    """The name and the pipeline of the candidate that wins a few short trials."""
    pipelines = {name: make(settings) for name, settings in candidates.items()}
    rates = alternate({name: partial(_trial, p) for name, p in pipelines.items()}, rounds=3, warm_up=False)
    name = max(rates, key=rates.__getitem__)
    return name, pipelines[name]


def _trial(pipeline: Any) -> float:
    iterator = iter(pipeline)
    next(iterator)  # starting up counts for little in a whole pass, so it must not decide a short trial
    start, count = time.perf_counter(), 0
    for batch in iterator:
        count += len(batch["label"])
        if time.perf_counter() - start > _TRIAL_SECONDS:
            break
    return count / (time.perf_counter() - start)
