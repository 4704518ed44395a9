"""From JPEG files to batches of augmented images, against other image loaders."""

import io
import math
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import tfd
from benchmarks.harness import image_peers, page_cache, peers, photographs
from benchmarks.harness.image_peers import BATCH_SIZE, OP, SIDE, Batches
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, check_same
from benchmarks.harness.timing import alternate, steady_rate
from tfd._util.machine import cpu_count

_OURS = ["numpy", "simplejpeg", "cykooz.resizer", "pillow"]
suite = Suite([*_OURS, "nvidia-dali-cuda120", "turboloader", "tensorflow-cpu", "torch", "webdataset"])

_LABEL = "random 224×224 crops of 500×375 JPEGs"


@suite.measure
def crops_native(context: Context) -> Iterator[Row]:
    """Random crops on all CPUs, against DALI's CPU pipeline, turboloader and tf.data."""
    data = photographs.snapshots(context, shards=8)
    sides = {"tf.data": image_peers.tf_data(data)}
    if image_peers.is_installed("nvidia.dali"):
        for threads in (cpu_count(), 2 * cpu_count()):
            sides[f"DALI, {threads} threads"] = image_peers.dali(data, threads)
    if image_peers.is_installed("turboloader"):
        whole = photographs.snapshots(context, shards=1)
        page_cache.warm(whole.paths)
        sides["turboloader"] = image_peers.turboloader(whole)
    ours, rates = _rates(context, sides)
    best_of_each: dict[str, str] = {}
    for name in sorted(rates, key=rates.__getitem__, reverse=True):
        best_of_each.setdefault(name.partition(",")[0], name)
    for rank, name in enumerate(best_of_each.values()):
        has_target = rank == 0 and len(best_of_each) == 3
        yield Row(_LABEL, "/s", ours, name, rates[name], min_ratio=1.3 if has_target else None)


@suite.measure
def crops_pillow(context: Context) -> Iterator[Row]:
    """The same against webdataset with Pillow, under DataLoader."""
    data = photographs.snapshots(context, shards=8)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    counts = [1] if context.smoke else [cpu_count(), 2 * cpu_count()]
    ours, rates = _rates(
        context, {f"webdataset, {n} workers": image_peers.webdataset(data, n) for n in counts}
    )
    best = max(rates, key=rates.__getitem__)
    yield Row(_LABEL, "/s", ours, best, rates[best], min_ratio=2.5)


@suite.measure
def ten_crops(context: Context) -> Iterator[Row]:
    """Two crops of 224 and eight of 96 pixels of each JPEG, as in DINO, against Pillow on the same boxes."""
    pillow, data = peers.load("PIL.Image"), photographs.snapshots(context, shards=8)
    ds = tfd.Dataset(data.files, ["jpg"], index_file=data.tfd_index())
    large = tfd.image.RandomResizedCrop(224, flip=True, scale=(0.4, 1), box="box")
    small = tfd.image.RandomResizedCrop(96, flip=True, scale=(0.05, 0.4), box="box")
    ops, positions = [large] * 2 + [small] * 8, range(min(len(ds), 64))
    view = ds.decode_images({"jpg": ops})
    boxes = np.array(view.get_batch(positions)["box"], int).swapaxes(0, 1).tolist()

    def ours() -> Any:
        return view.get_batch(positions)["jpg"]

    def theirs() -> Any:
        columns = [np.empty((len(positions), *op.size, 3), np.uint8) for op in ops]
        for row, file in enumerate(ds.get_batch(positions)["jpg"]):
            image = pillow.open(io.BytesIO(file))
            for out, (*_, top, left, height, width, flip) in zip(columns, boxes[row], strict=True):
                crop = image.crop((left, top, left + width, top + height)).resize(
                    out.shape[1:3], pillow.BILINEAR
                )
                out[row] = crop.transpose(pillow.FLIP_LEFT_RIGHT) if flip else crop
        return columns

    distance = max(np.abs(a.astype(int) - b).max() for a, b in zip(ours(), theirs(), strict=True))
    check_same("whether the pixels are within 2 levels", True, bool(distance <= 2))

    def turn(side: Any) -> float:
        start = time.process_time()
        side()
        return len(positions) / (time.process_time() - start)

    rates = alternate({"tfd": partial(turn, ours), "Pillow": partial(turn, theirs)}, context.rounds(5))
    yield Row(
        "ten crops of a 500×375 JPEG, images per CPU second",
        "/s",
        rates["tfd"],
        "Pillow",
        rates["Pillow"],
        min_ratio=2,
    )


@suite.measure
def small_png(context: Context) -> Iterator[Row]:
    """CPU time to decode a batch of 32×32 PNG files, as in CIFAR, against tf.data."""
    tf, path, size = peers.load("tensorflow"), str(photographs.thumbnails(context)), 256
    ds = tfd.Dataset(path, {"png": tfd.FixedLenFeature([], "string")}, key=None)
    ours = tfd.Loader(ds.decode_images({"png": tfd.image.Resize((32, 32))}), size, shuffle=False, epochs=None)

    def decode(record: Any) -> Any:
        sample = tf.io.parse_single_example(record, {"png": tf.io.FixedLenFeature([], tf.string)})
        return {"png": tf.io.decode_png(sample["png"], 3)}

    records = tf.data.TFRecordDataset(path, buffer_size=1 << 20).repeat()
    sides = {
        "tfd": iter(ours),
        "tf.data": iter(records.map(decode).batch(size)),
        "tf.data, parallel": iter(records.map(decode, tf.data.AUTOTUNE).batch(size)),
    }
    check_same("the first batch", *(np.asarray(next(side)["png"]).tobytes() for side in sides.values()))

    def turn(batches: Iterator[Any], count: int = 2 if context.smoke else 32) -> float:
        start = time.process_time()
        for _ in range(count):
            next(batches)
        time.sleep(0.05)  # What it makes ahead must not count as the next side's time.
        return (time.process_time() - start) / count

    times = alternate({name: partial(turn, batches) for name, batches in sides.items()}, context.rounds(3))
    label = f"32×32 PNG, CPU time of {size}"
    yield Row(label, "s", times.pop("tfd"), "tf.data", min(times.values()), max_factor=0.7)


def _rates(context: Context, others: dict[str, Batches]) -> tuple[float, dict[str, float]]:
    """Images a second, for tfd and for each peer."""
    data = photographs.snapshots(context, shards=8)
    page_cache.warm(data.paths)
    ds = tfd.Dataset(data.files, ["jpg", "cls"], index_file=data.tfd_index()).decode_images({"jpg": OP})
    sides = {**others, "tfd": ((b["jpg"], b["cls"]) for b in tfd.Loader(ds, BATCH_SIZE, epochs=None))}
    for name, batches in sides.items():
        images = next(batches)[0]
        shape = np.shape(images.as_array() if hasattr(images, "as_array") else images)
        check_same(f"{name}: a batch's shape", (BATCH_SIZE, SIDE, SIDE, 3), tuple(shape))

    def turn(batches: Batches) -> float:
        return steady_rate(lambda: len(next(batches)[1]), *((0, 0) if context.smoke else (1.5, 3)))

    turns = {name: partial(turn, batches) for name, batches in sides.items()}
    rates = alternate(turns, context.rounds(3), warm_up=False, budget=math.inf)
    return rates.pop("tfd"), rates
