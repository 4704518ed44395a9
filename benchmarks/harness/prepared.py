"""The seeded TFDS directories. They are written without tfd, and without the wait for TensorFlow."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import archives, page_cache, photographs, robot_mix
from benchmarks.harness.cache import cached
from benchmarks.harness.datasets import encode_example, shard_positions, write_tfrecord
from benchmarks.harness.suite import Context

_VERSION = 1  # raise it when a generator changes: cached data is found by name
_SHARDS, _CLASSES, _DISTINCT_FRAMES, _TEXT_BYTES = 8, 1000, 512, 256

Node = dict[str, Any]
Values = dict[str, list[bytes] | np.ndarray]


@dataclass(frozen=True)
class Directory:
    name: str
    path: Path
    count: int

    def warm(self) -> None:
        page_cache.warm(self.path.glob("*.tfrecord-*"))


def sentences(context: Context, count: int = 200_000) -> Directory:
    """An example is 256 bytes of made-up prose in `text`, and a `label`."""
    schema = _dict(text=_node("text_feature.Text", text={}), label=_label())
    return _directory(context, "sentences", context.scaled(count), schema, _sentences)


def numbers(context: Context, count: int = 200_000) -> Directory:
    """An example is an `id`, 16 floats in `vec`, and a `label`."""
    schema = _dict(id=_tensor("int64"), vec=_tensor("float32", 16), label=_label())
    return _directory(context, "numbers", context.scaled(count), schema, _numbers)


def robot(context: Context, count: int = 320) -> Directory:
    """RLDS episodes of 30 to 70 steps, with one camera."""
    shape = _shape(photographs.SIDE, photographs.SIDE, 3)
    camera = _node("image_feature.Image", image={"shape": shape, "dtype": "uint8", "encodingFormat": "jpeg"})
    step = _dict(
        observation=_dict(image=camera, state=_tensor("float32", 7)),
        action=_tensor("float32", 7),
        reward=_tensor("float32"),
        is_first=_tensor("bool"),
        is_last=_tensor("bool"),
        language_instruction=_node("text_feature.Text", text={}),
    )
    schema = _dict(steps=_node("dataset_feature.Dataset", sequence={"feature": step, "length": "-1"}))
    count = context.scaled(count, _SHARDS)
    frames = functools.cache(lambda: list(photographs.samples(range(min(_DISTINCT_FRAMES, 2 * count)))))
    return _directory(context, "robot", count, schema, lambda positions: _episodes(positions, frames()))


def motions(context: Context, count: int = 100_000) -> Directory:
    """RLDS episodes of 200 steps, with only an `action`."""
    step = _dict(action=_tensor("float32", 7))
    schema = _dict(steps=_node("dataset_feature.Dataset", sequence={"feature": step, "length": "-1"}))
    return _directory(context, "motions", context.scaled(count, _SHARDS), schema, _motions)


def _motions(positions: range) -> Iterator[Values]:
    rng = np.random.default_rng([10, positions.start])
    return ({"steps/action": rng.random((200, 7), np.float32)} for _ in positions)


def robots(context: Context, count: int = 96) -> Path:
    """A data_dir with the datasets of examples/robots.py. A tenth of the steps are idle."""
    count, sides = context.scaled(count, _SHARDS), (photographs.SIDE, photographs.SIDE, 3)
    frames = functools.cache(lambda: list(photographs.samples(range(min(_DISTINCT_FRAMES, 4 * count)))))
    image = _node(
        "image_feature.Image", image={"shape": _shape(*sides), "dtype": "uint8", "encodingFormat": "jpeg"}
    )

    def frame(rng: np.random.Generator) -> bytes:
        """A photograph, with a random comment that makes the file unique."""
        file: bytes = frames()[rng.integers(len(frames()))]["jpg"]
        return file[:2] + b"\xff\xfe\x00\x0a" + rng.bytes(8) + file[2:]

    def episodes(cameras: list[str], actions: int, states: int, positions: range) -> Iterator[Values]:
        rng = np.random.default_rng([10, actions, states, positions.start])
        for position in positions:
            length = int(rng.integers(30, 71))
            action, moves = rng.normal(0, 1, (2, length, 16)).astype(np.float32)
            is_idle = rng.random(length) < 0.1
            moves[np.roll(is_idle, 1)] = 0
            state = moves[:, :states].cumsum(axis=0)
            action[is_idle, :6] = state[is_idle, :6] if actions > 7 else 0
            text = b"" if position % 7 == 3 else b"put block %d in the bowl" % position
            yield {
                **{f"steps/observation/{camera}": [frame(rng) for _ in range(length)] for camera in cameras},
                "steps/observation/state": state,
                "steps/action": action[:, :actions],
                "steps/language_instruction": [text] * length,
            }

    root = context.data / f"tfds-robots-{count}-v{_VERSION}"
    for name, (_, cameras, actions, states) in robot_mix.ROBOTS.items():
        step = _dict(
            observation=_dict(**dict.fromkeys(cameras, image), state=_tensor("float32", states)),
            action=_tensor("float32", actions),
            language_instruction=_node("text_feature.Text", text={}),
        )
        schema = _dict(steps=_node("dataset_feature.Dataset", sequence={"feature": step, "length": "-1"}))
        _directory(
            context, name, count, schema, functools.partial(episodes, cameras, actions, states), root / name
        )
    return root


def _sentences(positions: range) -> Iterator[Values]:
    labels = np.random.default_rng([7, positions.start]).integers(_CLASSES, size=(len(positions), 1))
    pages = (sample["txt"] for sample in archives.text_samples(positions))
    texts = (page[at : at + _TEXT_BYTES] for page in pages for at in range(0, len(page), _TEXT_BYTES))
    for label, text in zip(labels, texts, strict=False):
        yield {"text": [text], "label": label}


def _numbers(positions: range) -> Iterator[Values]:
    rng, count = np.random.default_rng([8, positions.start]), len(positions)
    labels, vectors = rng.integers(_CLASSES, size=(count, 1)), rng.random((count, 16), np.float32)
    for position, label, vector in zip(positions, labels, vectors, strict=True):
        yield {"id": np.array([position]), "vec": vector, "label": label}


def _episodes(positions: range, frames: list[archives.Sample]) -> Iterator[Values]:
    rng = np.random.default_rng([9, positions.start])
    for position in positions:
        length = int(rng.integers(30, 71))
        steps = np.arange(length)
        yield {
            "steps/observation/image": [frames[i]["jpg"] for i in rng.integers(len(frames), size=length)],
            "steps/observation/state": rng.random((length, 7), np.float32),
            "steps/action": rng.random((length, 7), np.float32),
            "steps/reward": (steps == length - 1).astype(np.float32),
            "steps/is_first": steps == 0,
            "steps/is_last": steps == length - 1,
            "steps/language_instruction": [b"put block %d in the bowl" % position] * length,
        }


def _directory(
    context: Context,
    name: str,
    count: int,
    schema: Node,
    generate: Callable[[range], Iterator[Values]],
    home: Path | None = None,
) -> Directory:
    def write(folder: Path) -> None:
        folder.mkdir()
        shards = [shard_positions(count, _SHARDS, i) for i in range(_SHARDS)]
        payloads = 0
        for number, positions in enumerate(shards):
            records = list(map(encode_example, generate(positions)))
            write_tfrecord(folder / f"{name}-train.tfrecord-{number:05d}-of-{_SHARDS:05d}", iter(records))
            payloads += sum(map(len, records))
        split = {"name": "train", "numBytes": str(payloads), "shardLengths": [str(len(s)) for s in shards]}
        info = {"name": name, "version": "1.0.0", "fileFormat": "tfrecord", "splits": [split]}
        (folder / "dataset_info.json").write_text(json.dumps(info))
        (folder / "features.json").write_text(json.dumps(schema))

    home = home or context.data / f"tfds-{name}-{count}-v{_VERSION}"
    return Directory(name, cached(home / "1.0.0", write), count)


def _node(kind: str, **body: Any) -> Node:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{kind}", **body}


def _dict(**features: Node) -> Node:
    return _node("features_dict.FeaturesDict", featuresDict={"features": features})


def _label() -> Node:
    return _node("class_label_feature.ClassLabel", classLabel={"numClasses": str(_CLASSES)})


def _tensor(dtype: str, *shape: int) -> Node:
    return _node(
        "tensor_feature.Tensor", tensor={"shape": _shape(*shape), "dtype": dtype, "encoding": "none"}
    )


def _shape(*sizes: int) -> Node:
    return {"dimensions": [str(size) for size in sizes]}
