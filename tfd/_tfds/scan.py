"""A prepared dataset's examples in order, with no index."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfd import _core
from tfd._read.scan.base import MAX_THREADS, Scan, checked_threads
from tfd._read.scan.planning import FileRange, Shard, divide, plan_by_count
from tfd._read.scan.ray_data import Task
from tfd._read.scan.reader import RangeReader, Unparsed
from tfd._storage.locate import PathLike
from tfd._tfds import arranging
from tfd._tfds.choosing import by_path, only_skips, require_known, selected
from tfd._tfds.dataset import chosen_schema
from tfd._tfds.decoding import BatchDecoder
from tfd._tfds.handover import Handover, no_rows
from tfd._tfds.leaf_decoding import may_be_filled
from tfd._tfds.prepared import Prepared, check_count, find_directory
from tfd._tfds.schema import Leaf, Schema, class_names, leaves
from tfd._tfds.splits import Instruction
from tfd._tfds.video import checked_fps
from tfd._util.checks import at_least
from tfd._util.machine import cpu_share
from tfd.errors import InputError, SchemaError


@dataclass(repr=False, eq=False)
class TFDSScan(Scan):
    """What `read_tfds` returns.

    `class_names` has, for the path of each ClassLabel whose names were saved, the names in order of label.
    """

    _decoder: BatchDecoder
    _arranger: arranging.Arranger
    _handover: Handover | None
    class_names: dict[str, list[str]]
    _nullable: tuple[Leaf, ...] = ()  # The optional features whose None is null in Arrow.

    @property
    def num_examples(self) -> int:
        """The examples or episodes selected, as the metadata has it."""
        return sum(shard.num_examples or 0 for shard in self._shards)

    def _start_pass(self) -> tuple[RangeReader, int, int]:
        threads = self._threads or min(cpu_share(), MAX_THREADS)
        reader = self._reader._replace(threads=min(1, threads - 1))
        if threads == 1 or all(leaf.feature.encoding == "none" for leaf in self._decoder.leaves):
            return reader, 0, 0  # What is left after parsing holds the GIL, so threads would gain nothing.
        return reader, threads, threads

    def _schema(self) -> Any:
        schema = self._decoder.schema
        if schema is None or any(leaf.feature.encoding == "stored" for leaf in self._decoder.leaves):
            # Only the data tells how these are stored.
            with contextlib.closing(self._read(self._shards, arrow=True)) as batches:
                if (first := next(batches, None)) is not None:
                    return first.schema
        if self._handover is not None and schema is not None:
            return self._arranger.render(no_rows(schema), True, "").schema
        return super()._schema()

    def _render(self, batch: Unparsed, arrow: bool) -> Any:
        columns = self._decoder.columns(batch.records, batch.describe, arrow and bool(self._nullable))
        where = batch.describe(0) if self._arranger.episodic and batch.pieces else ""
        return self._arranger.render(columns, arrow, where)

    def _read(self, shards: Sequence[Shard], arrow: bool) -> Generator[Any, None, None]:
        if self._handover is None:
            yield from super()._read(shards, arrow)
            return
        size = None if self._arranger.episodic else self._reader.batch_size
        for ranges in (ranges for shard in shards for ranges in shard.by_input()):
            for columns in self._handover.columns(ranges, self._decoder.schema or {}, size):
                for leaf in self._nullable if arrow else ():
                    _refuse_filled(leaf, columns)
                yield self._arranger.render(columns, arrow, "An episode")

    def _tasks(self, count: int) -> list[Task]:
        if self._handover is None or not self._shards:
            return super()._tasks(count)
        # tensorflow_datasets orders each shard by itself, and a ReadConfig may change how many rows it gives.
        runs = divide(self._shards, [shard.num_examples or 0 for shard in self._shards], count)
        return [self._task(shards, None, None) for shards in runs]

    def __repr__(self) -> str:
        return f"<TFDSScan: {self.num_examples} examples in {len(self._shards)} shards>"


def _refuse_filled(leaf: Leaf, columns: dict[str, Any]) -> None:
    if may_be_filled(leaf.feature, functools.reduce(operator.getitem, leaf.path, columns)):
        raise SchemaError(
            f"Feature {leaf.key!r} is optional, and tensorflow_datasets gave a value that may mean None. "
            "Leave out read_config and decoders to get nulls, or pass arrow_nulls=False to keep such values."
        )


def _shuffled(inputs: list[list[FileRange]], seed: int) -> list[list[FileRange]]:
    """Permute the inputs, and the files within each."""

    def order(size: int, salt: int) -> list[int]:
        key = _core.hash_key(f"{seed} {salt}".encode())
        return _core.permute(np.arange(size, dtype=np.int64), size, key).tolist() if size else []

    return [[inputs[i][j] for j in order(len(inputs[i]), i)] for i in order(len(inputs), -1)]


def read_tfds(
    input: PathLike | Sequence[PathLike],
    *,
    config: str | None = None,
    split: str | Instruction = "train",
    data_dir: PathLike | None = None,
    download: bool = False,
    batch_size: int = 1024,
    examples_per_shard: int = 10_000,
    num_shards: int | None = None,
    shuffle_files: bool = False,
    read_config: Any = None,
    decoders: Any = None,
    as_supervised: bool = False,
    videos: Mapping[str, str] | Sequence[str] | str | None = None,
    fps: float = 30.0,
    features: Any = None,
    seed: int | None = None,
    fs: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    num_parallel_calls: int | None = None,
    verify: bool = True,
    arrow_nulls: bool = True,
) -> TFDSScan:
    """Scan a prepared TFDS dataset in file order, without TensorFlow or an index.

    TFDS itself interleaves 16 files, so it gives the same examples in another order. A flat dataset yields
    batches of columns, nested as its schema is. An RLDS dataset yields one episode at a time, with `steps`
    as a dict of arrays over time. In Arrow, an episode is a batch of one row, and a video a list of its
    stored frames. Remote files are streamed, and only those that a shard needs are requested.

    Args:
        input: The directory of one version, as a path or URL; or `name[/config][:version]`, where the
            version may hold `*` and the highest that fits is taken; or a list of these, which must agree
            on the features read.
        config: For a name. By default the one in `.config/metadata.json`, or the only one there is.
        split: A name, slices such as "train[:10%]+test", or one of `tfds.even_splits`.
            It applies to each input.
        data_dir: Where names are looked up. By default $TFDS_DATA_DIR, or ~/tensorflow_datasets.
        download: Have tensorflow_datasets prepare a name that is not there yet.
        batch_size: A batch may span files, but not shards or inputs. Episodes are not batched.
        examples_per_shard: Each input is cut into units of work of this many examples.
        num_shards: Cut all inputs into this many even shards instead; fewer, if there are fewer examples.
        shuffle_files: Permute the inputs, and the files selected from each, before shards are cut. Every
            pass over one scan has the same order.
        read_config: A `tfds.ReadConfig`. tensorflow_datasets then reads each shard, in its own order.
        decoders: By path, or nested as the schema is. `SkipDecoding()`, ours or TFDS's, gives a feature
            as stored. With any other decoder, tensorflow_datasets reads each shard.
        as_supervised: Give the dataset's supervised keys as "input", "target" and any "sample_weight".
        videos: Images to lift out of the steps into `episode["videos"]`, as `VideoFrameSequence`s:
            {"front": "steps/observation/image"}, or paths, each named by its last part. They are decoded
            on use, unless tensorflow_datasets does the reading.
        fps: The videos' frame rate.
        features: The paths to read, such as ["image", "steps/action"]. By default, all.
        seed: For `shuffle_files`. By default the ReadConfig's `shuffle_seed`, or a random one.
        fs: An fsspec file system that the directories, or `data_dir`, are on.
        storage_options: What fsspec needs to open their URLs.
        num_parallel_calls: The threads that decode images and encoded tensors. By default all CPUs, up to 8.
        verify: Check each record's CRC.
        arrow_nulls: In Arrow output, an optional feature that is None is null. False gives the value that
            TFDS fills in, such as the dtype's minimum, as iterating does.

    Returns:
        A scan. Iterating it raises CorruptDataError if a file is damaged, or differs from its listed count.

    Raises:
        InputError: An argument is invalid, or the dataset or split is not there.
        SchemaError: A feature is unknown, or the inputs disagree on one.
    """
    batch_size, fps = at_least("batch_size", batch_size, 1), checked_fps(fps)
    size = at_least("examples_per_shard", examples_per_shard, 1)
    count = None if num_shards is None else at_least("num_shards", num_shards, 1)
    threads = checked_threads(num_parallel_calls)
    seed = getattr(read_config, "shuffle_seed", None) if seed is None else at_least("seed", seed, 0)
    given: Any = input if isinstance(input, (list, tuple)) else [input]
    if not given:
        raise InputError("input is an empty list. Give a directory or a dataset's name.")
    inputs = [Prepared(find_directory(one, config, data_dir, download, fs, storage_options)) for one in given]
    ranges = [
        [part for piece in one.select(split) for part in piece.ranges(number)]
        for number, one in enumerate(inputs)
    ]
    for parts in filter(None, ranges):  # Planning takes time in proportion to the listed counts.
        largest = max(parts, key=lambda part: part.listed)
        check_count(largest.path, largest.listed)
    if shuffle_files:
        ranges = _shuffled(ranges, int.from_bytes(os.urandom(8), "little") if seed is None else seed)
    shards = plan_by_count(ranges, size, count)

    first = inputs[0]
    supervised = arranging.supervised_keys(first) if as_supervised else None
    video_leaves = arranging.video_leaves(first.schema, videos)
    if features is None and supervised is not None and first.schema is not None:
        features = [key for _, key in by_path(supervised)]
    if features is not None and video_leaves and first.schema is not None:
        features = [leaf.key for leaf in (*leaves(selected(first.schema, features)), *video_leaves.values())]
    needs_tfds = read_config is not None or not only_skips(decoders)
    schemas = [chosen_schema(one, features, None) for one in inputs]
    for other, theirs in zip(inputs[1:], schemas[1:], strict=True):
        arranging.require_compatible(first, schemas[0], other, theirs)
        if supervised is not None and arranging.supervised_keys(other) != supervised:
            raise SchemaError(f"{first.directory} and {other.directory} differ in supervisedKeys.")
    schema, handover = schemas[0], None
    names = class_names(schema)
    nullable = tuple(
        leaf for leaf in leaves(schema or {}) if arrow_nulls and leaf.feature.optional and not leaf.outer
    )
    if needs_tfds:
        handover, schema = _handed_over(inputs, schema, shards, read_config, decoders)
    elif schema is not None:
        schema = arranging.with_frames_encoded(
            chosen_schema(first, features, decoders) or schema, video_leaves
        )
    arranger = arranging.Arranger(schema, supervised, video_leaves, fps)
    reader = RangeReader(1 if arranger.episodic else batch_size, verify=verify)
    return TFDSScan(shards, reader, threads, BatchDecoder(schema), arranger, handover, names, nullable)


def _handed_over(
    inputs: list[Prepared], chosen: Schema | None, shards: list[Shard], read_config: Any, decoders: Any
) -> tuple[Handover, Schema]:
    stored = inputs[0].schema
    if stored is None or chosen is None:
        raise SchemaError(f"{inputs[0].directory} has no features.json, which tensorflow_datasets needs.")
    require_known(stored, [name for name, decoder in by_path(decoders) if decoder is not None])
    handover = Handover([one.directory for one in inputs], stored, chosen, read_config, decoders)
    sample = next(([part] for shard in shards for part in shard.ranges if part.weight), None)
    return handover, chosen if sample is None else handover.schema(sample)
