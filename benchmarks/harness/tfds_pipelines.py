"""The TensorFlow Datasets pipelines that tfd is compared with. All are endless, and their batches tensors."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.harness import peers

# Name in the tables -> the fields of its ReadConfig.
FLAT_SETTINGS: dict[str, dict[str, Any]] = {
    "TFDS, interleaved": {},
    "TFDS, 1 file at a time": {"interleave_cycle_length": 1, "num_parallel_calls_for_interleave_files": None},
}


def load_tfds() -> Any:
    warnings.filterwarnings("ignore", "The `deterministic` argument has no effect")
    peers.load("tensorflow_datasets.core.utils.gcs_utils")._is_gcs_disabled = True
    return peers.load("tensorflow_datasets")


def as_dataset(directory: Path, decoders: Any = None, ordered: bool = False, **settings: Any) -> Any:
    """Without autocache, which would serve every pass after the first from decoded tensors in memory."""
    tfds, options = load_tfds(), peers.load("tensorflow").data.Options()
    options.deterministic = ordered
    config = tfds.ReadConfig(
        options=options, try_autocache=False, skip_prefetch=True, assert_cardinality=False, **settings
    )
    return tfds.builder_from_directory(directory).as_dataset("train", decoders=decoders, read_config=config)


def flat_batches(directory: Path, size: int, ordered: bool = False, **settings: Any) -> Iterator[Any]:
    """`batch`, since `as_dataset(batch_size=...)` pads, which these features do not need."""
    return iter(as_dataset(directory, None, ordered, **settings).repeat().batch(size).prefetch(2))


def parsed_batches(directory: Path, size: int, features: Mapping[str, Any], files: int) -> Iterator[Any]:
    """Plain tf.data over the same shards, which parses a batch at once. `as_dataset` parses each example."""
    tf = peers.load("tensorflow")
    spec = {name: tf.io.FixedLenFeature(shape, kind) for name, (shape, kind) in features.items()}
    names = tf.data.Dataset.from_tensor_slices(sorted(map(str, directory.glob("*.tfrecord-*")))).repeat()
    serialized = names.interleave(
        lambda name: tf.data.TFRecordDataset(name, buffer_size=1 << 20).batch(size),
        files,
        num_parallel_calls=tf.data.AUTOTUNE if files > 1 else None,
    )
    return iter(serialized.map(lambda batch: tf.io.parse_example(batch, spec), tf.data.AUTOTUNE).prefetch(2))


def step_batches(directory: Path, size: int, buffer: int, decode_first: bool) -> Iterator[Any]:
    """Shuffled steps. The buffer holds pixels, as by default, or else JPEGs that are decoded after it."""
    tf, tfds = peers.load("tensorflow"), load_tfds()

    def wanted(step: Any) -> Any:  # PartialDecoding cannot choose within a Dataset feature
        return {name: step[name] for name in ("observation", "action")}

    def decode(step: Any) -> Any:
        step["observation"]["image"] = tf.io.decode_jpeg(step["observation"]["image"], channels=3)
        return step

    episodes = as_dataset(
        directory,
        None if decode_first else {"steps": tfds.decode.SkipDecoding()},
        interleave_cycle_length=2,
        interleave_block_length=1,
        override_buffer_size=1 << 20,
    ).repeat()
    if decode_first:
        steps = episodes.flat_map(lambda episode: episode["steps"]).map(wanted).shuffle(buffer, seed=0)
    else:
        steps = episodes.flat_map(
            lambda episode: tf.data.Dataset.from_tensor_slices(wanted(episode["steps"]))
        )
        steps = steps.shuffle(buffer, seed=0).map(decode, tf.data.AUTOTUNE)
    return iter(steps.batch(size).prefetch(2))  # AUTOTUNE would grow the queue during the other sides' turns
