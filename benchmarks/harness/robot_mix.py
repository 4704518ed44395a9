"""The pipeline of examples/robots.py written with tf.data and TFDS."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import peers
from benchmarks.harness.tfds_pipelines import as_dataset, load_tfds

# For each dataset: its weight, its cameras (the primary first), and the widths of its action and state.
ROBOTS = {
    "bridge_dataset": (3, ["image_0"], 7, 7),
    "libero_spatial_no_noops": (2, ["image", "wrist_image"], 7, 8),
    "aloha_mobile": (1, ["cam_high", "cam_left_wrist"], 16, 14),
}
_WIDTH, _CHUNK, _PRIMARY, _WRIST = 14, 8, 224, 128


def trajectories(data_dir: Path, name: str) -> Any:
    """Each episode's samples, in file order, with encoded images."""
    tf, (_, cameras, _, _) = peers.load("tensorflow"), ROBOTS[name]

    def standardize(episode: Any) -> Any:
        steps = episode["steps"]
        action, state = steps["action"], steps["observation"]["state"]
        if name == "bridge_dataset":
            action = tf.concat([tf.pad(state[1:, :6] - state[:-1, :6], [[0, 1], [0, 0]]), action[:, 6:]], 1)
        elif name == "aloha_mobile":
            action = action[:, :14] - state
        else:
            action = tf.concat([action[:, :6], 1 - tf.clip_by_value(action[:, 6:], 0, 1)], 1)
        text = steps["language_instruction"]
        kept = tf.where((tf.reduce_max(tf.abs(action[:, :6]), 1) > 1e-3) & (text != ""))[:, 0]
        frames = tuple(steps["observation"][camera] for camera in cameras)
        return tf.nest.map_structure(lambda values: tf.gather(values, kept), (action, text, frames))

    def cut(action: Any, text: Any, frames: Any) -> Any:
        action = tf.clip_by_value(2 * (action - low) / (high - low + 1e-8) - 1, -1, 1)
        action, length = tf.pad(action, [[0, 0], [0, _WIDTH - len(low)]]), tf.shape(action)[0]
        now = tf.range(length)
        history, chunk = tf.maximum(now[:, None] + [-1, 0], 0), now[:, None] + tf.range(_CHUNK)
        later = tf.cast(tf.random.uniform([length]) * tf.cast(length - 1 - now, tf.float32), tf.int32)
        return {
            "primary": tf.gather(frames[0], history),
            "wrist": tf.gather(frames[1], history) if len(frames) > 1 else tf.fill([length, 2], ""),
            "goal": tf.gather(frames[0], tf.minimum(now + 1 + later, length - 1)),
            "instruction": text,
            "action": tf.gather(action, tf.minimum(chunk, length - 1)),
            "action_mask": (chunk < length)[:, :, None] & (tf.range(_WIDTH) < len(low)),
        }

    skip = {"steps": load_tfds().decode.SkipDecoding()}
    settings = {"interleave_cycle_length": 1, "override_buffer_size": 1 << 20}
    episodes = as_dataset(data_dir / name / "1.0.0", skip, ordered=True, **settings).map(standardize)
    actions = np.concatenate([action.numpy() for action, _, _ in episodes])
    low, high = np.quantile(actions, [0.01, 0.99], axis=0).astype(np.float32)
    return episodes.map(cut)


def batches(data_dir: Path, size: int, buffer: int, antialias: bool) -> Iterator[Any]:
    """The endless mix. It shuffles encoded frames, and decodes only each crop's part, with the fast DCT."""
    tf = peers.load("tensorflow")

    def resized(frames: list[Any], side: int) -> Any:
        return tf.cast(tf.image.resize(tf.stack(frames), (side, side), antialias=antialias), tf.uint8)

    def decode(step: Any) -> Any:
        files = [step["primary"][0], step["primary"][1], step["goal"]]
        shape = tf.io.extract_jpeg_shape(files[0])[:2]
        area, ratio = tf.random.uniform([], 0.8, 1), tf.random.uniform([], 0.9, 1.1)
        shares = tf.minimum(tf.sqrt(tf.stack([area / ratio, area * ratio])), 1)
        sides = tf.cast(shares * tf.cast(shape, tf.float32), tf.int32)
        corner = tf.cast(tf.random.uniform([2]) * tf.cast(shape - sides + 1, tf.float32), tf.int32)
        box, fast = tf.concat([corner, sides], 0), {"channels": 3, "dct_method": "INTEGER_FAST"}
        crops = resized([tf.io.decode_and_crop_jpeg(file, box, **fast) for file in files], _PRIMARY)
        wrist = tf.cond(
            step["wrist"][0] == "",
            lambda: tf.zeros((2, _WRIST, _WRIST, 3), tf.uint8),
            lambda: resized([tf.io.decode_jpeg(step["wrist"][at], **fast) for at in (0, 1)], _WRIST),
        )
        return step | {"primary": crops[:2], "goal": crops[2], "wrist": wrist}

    robots = [trajectories(data_dir, name).repeat().unbatch() for name in ROBOTS]
    mixed = tf.data.Dataset.sample_from_datasets(robots, [float(robot[0]) for robot in ROBOTS.values()])
    options = tf.data.Options()
    options.threading.max_intra_op_parallelism = 1
    # Threads and queues would add no samples for each CPU second.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.autotune.enabled = False
    return iter(mixed.shuffle(buffer, seed=0).map(decode).batch(size).with_options(options))
