"""Small datasets whose samples name their own position. Worker processes import this."""

import tfd
from tests.support import example, write_records
from tests.support.tar import member, store

COUNT = 43
SPEC = {"id": tfd.FixedLenFeature([], "int64"), "pair": tfd.FixedLenFeature([2], "float32")}


def tfrecords(folder, features=SPEC):
    records = [example(key=f"k{i}", id=i, pair=[i + 0.5, -1.0]) for i in range(COUNT)]
    shards = [records[:30], records[30:]]
    paths = [write_records(folder / f"s-{n}.tfrecord", shard) for n, shard in enumerate(shards)]
    return tfd.Dataset(paths, features)


def tars(folder):
    members = b"".join(member(f"k{i}.txt", b"text %d" % i) for i in range(COUNT))
    return tfd.Dataset(store(folder / "s.tar", members + bytes(1024)))


def add_noise(sample, rng):
    return {**sample, "noise": int(rng.integers(1 << 62))}


def noisy(folder):
    """Each sample is read from both formats, and has a random number."""
    return tfd.join(tfrecords(folder), tars(folder)).random_map(add_noise)


def rows(batches):
    """Each batch of `noisy` as a list of (id, text, noise), whether it holds tensors or arrays."""
    return [list(zip(b["id"].tolist(), b["txt"], b["noise"].tolist(), strict=True)) for b in batches]


def epochs_of(dataset, count, batch_size=4, **options):
    """The rows of the first epochs, as a Loader gives them in this process."""
    loader = tfd.Loader(dataset, batch_size, threads=0, **options)
    return [rows(loader) for _ in range(count)]
