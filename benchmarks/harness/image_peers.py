"""The peers' endless, shuffled batches of randomly cropped and flipped images, as (images, labels)."""

import importlib.util
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import peers
from benchmarks.harness.archives import Archives
from benchmarks.harness.cache import cached
from benchmarks.harness.datasets import encode_example, write_tfrecord
from benchmarks.harness.photographs import HEIGHT, WIDTH
from tfd._read.views.decoding import random_numbers
from tfd.image import RandomResizedCrop

BATCH_SIZE, SIDE, SHUFFLE_BUFFER = 64, 224, 256
OP = RandomResizedCrop(SIDE, flip=True)

Batches = Iterator[tuple[Any, Any]]


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False


def _crops() -> list[tuple[int, ...]]:
    """(top, left, height, width, flip) as tfd draws them, made off the clock for peers that cannot."""
    crops = (OP._crop(HEIGHT, WIDTH, random_numbers(0, at, OP._random_count)) for at in range(5_000))
    return [tuple(map(int, (*crop[:4], crop.flip))) for crop in crops]


def dali(data: Archives, threads: int) -> Batches:
    module = peers.load("nvidia.dali")
    fn = module.fn

    @module.pipeline_def(batch_size=BATCH_SIZE, num_threads=threads, device_id=None, seed=0)
    def graph() -> Any:
        files, labels = fn.readers.webdataset(
            paths=data.files, ext=["jpg", "cls"], random_shuffle=True, initial_fill=SHUFFLE_BUFFER
        )
        parts = fn.decoders.image_random_crop(
            files, device="cpu", random_area=OP.scale, random_aspect_ratio=OP.ratio, num_attempts=10
        )
        images = fn.resize(parts, size=OP.size, interp_type=module.types.INTERP_LINEAR, antialias=True)
        return fn.flip(images, horizontal=fn.random.coin_flip()), labels

    pipeline = graph()
    pipeline.build()
    while True:
        yield pipeline.run()


def turboloader(data: Archives) -> Batches:
    """It reads one tar, sizes its own pool of threads, and gives only float32."""
    (path,) = data.files
    options = {"shuffle": True, "train_aug": True, "antialias": True, "output_format": "numpy"}
    loader = peers.load("turboloader").DataLoader(path, BATCH_SIZE, image_size=SIDE, **options)
    for epoch in itertools.count():
        loader.set_epoch(epoch)
        yield from ((images, about["indices"]) for images, about in loader)


def tf_data(data: Archives) -> Batches:
    tf = peers.load("tensorflow")
    spec = {"jpg": tf.io.FixedLenFeature([], tf.string), "cls": tf.io.FixedLenFeature([], tf.string)}

    def write(path: Path) -> None:
        examples = ({name: [value] for name, value in sample.items()} for sample in data.samples())
        write_tfrecord(path, map(encode_example, examples))

    def decode(record: Any, crop: Any) -> Any:
        sample = tf.io.parse_single_example(record, spec)
        part = tf.io.decode_and_crop_jpeg(sample["jpg"], crop[:4], 3, dct_method="INTEGER_ACCURATE")
        image = tf.cast(tf.image.resize(part, OP.size, antialias=True), tf.uint8)
        return tf.cond(crop[4] > 0, lambda: tf.reverse(image, [1]), lambda: image), sample["cls"]

    records = tf.data.TFRecordDataset(str(cached(data.folder / "copy.tfrecord", write)), buffer_size=1 << 20)
    crops = tf.data.Dataset.from_tensor_slices(np.array(_crops(), np.int32))
    pairs = tf.data.Dataset.zip(records.repeat().shuffle(SHUFFLE_BUFFER), crops.repeat())
    return iter(pairs.map(decode, tf.data.AUTOTUNE, deterministic=False).batch(BATCH_SIZE).prefetch(2))


def webdataset(data: Archives, workers: int) -> Batches:
    pillow, crops = peers.load("PIL.Image"), itertools.cycle(_crops())

    def decode(sample: dict[str, Any]) -> tuple[Any, int]:
        top, left, height, width, flip = next(crops)
        image = pillow.open(io.BytesIO(sample["jpg"]))
        image = image.crop((left, top, left + width, top + height)).resize(OP.size, pillow.BILINEAR)
        return np.asarray(image.transpose(pillow.FLIP_LEFT_RIGHT) if flip else image), int(sample["cls"])

    samples = peers.load("webdataset").WebDataset(data.files, resampled=True, shardshuffle=False)
    batches = samples.shuffle(SHUFFLE_BUFFER).map(decode).batched(BATCH_SIZE)
    options = {"batch_size": None, "num_workers": workers, "multiprocessing_context": "fork"}
    return iter(peers.load("torch.utils.data").DataLoader(batches, **options))
