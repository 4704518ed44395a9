"""The seeded datasets. They are written without tfd, so a fault in its writer cannot hide one in a reader."""

import functools
import gzip
import shutil
import struct
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.cache import cached
from benchmarks.harness.indexes import warm_index
from benchmarks.harness.suite import Context
from tfd import Dataset, FixedLenFeature, TFRecordRandomAccess

_VERSION = 1  # raise it when a generator changes: cached data is found by name
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3  # field numbers in tf.train.Feature
_CLASSES = 1000
IMAGE_BYTES = 110_000

Features = Mapping[str, tuple[tuple[int, ...], str]]  # name -> shape and type
_COMMON: Features = {"key": ((), "string"), "label": ((), "int64")}
_FEATURES: dict[str, Features] = {
    "small": {**_COMMON, "vec": ((16,), "float32"), "data": ((), "string")},
    "image": {**_COMMON, "image": ((), "string")},
    "documents": _COMMON,
    "raw": {},
}


def key(position: int) -> str:
    """The key of the record at `position`, in every dataset."""
    return f"sample-{position:09d}"


def shard_positions(count: int, shards: int, shard: int) -> range:
    return range(count * shard // shards, count * (shard + 1) // shards)


@dataclass(frozen=True)
class Shards:
    """A TFRecord dataset. Indexes and peers' copies go in `folder`, beside the shards' own folder."""

    name: str
    folder: Path
    count: int
    shard_count: int
    generate: Callable[[range], Iterator[bytes]]
    features: Features
    compression: str = ""

    @property
    def paths(self) -> list[Path]:
        total, suffix = self.shard_count, ".tfrecord.gz" if self.compression else ".tfrecord"
        return [self.folder / "shards" / f"part-{i:05d}-of-{total:05d}{suffix}" for i in range(total)]

    @property
    def files(self) -> list[str]:
        return [str(path) for path in self.paths]

    def positions(self, shard: int) -> range:
        return shard_positions(self.count, self.shard_count, shard)

    def records(self) -> Iterator[bytes]:
        """The serialized records in order, generated anew."""
        for shard in range(self.shard_count):
            yield from self.generate(self.positions(shard))

    def tfd_index(self) -> Path:
        return warm_index(
            self.folder, ".index", lambda path: TFRecordRandomAccess(self.files, index_file=path)
        )

    def tfd_spec(self) -> dict[str, Any]:
        return {name: FixedLenFeature(shape, kind) for name, (shape, kind) in self.features.items()}

    def tfd_dataset(self) -> Dataset:
        return Dataset(self.files, self.tfd_spec(), index_file=self.tfd_index())


def small(context: Context, count: int = 1_000_000, shards: int = 8) -> Shards:
    """Records of about 200 bytes: `key`, `label`, 16 floats in `vec` and 64 bytes in `data`."""
    return _dataset(context, "small", context.scaled(count), shards, _small_records)


def small_gzip(context: Context, count: int = 1_000_000, shards: int = 8) -> Shards:
    """The shards of `small`, each gzipped at level 6."""
    plain = small(context, count, shards)
    place = plain.folder.with_name(plain.folder.name.replace("small", "small-gzip"))
    data = replace(plain, name="small-gzip", folder=place, compression="gzip")

    def compress(source: Path, target: Path) -> None:
        with open(source, "rb") as file, gzip.GzipFile(target, "wb", 6, mtime=0) as packed:
            shutil.copyfileobj(file, packed, 1 << 20)

    def write(folder: Path) -> None:
        folder.mkdir()
        with ThreadPoolExecutor() as pool:
            list(pool.map(compress, plain.paths, [folder / path.name for path in data.paths]))

    cached(data.folder / "shards", write)
    return data


def image(context: Context, count: int = 10_000, shards: int = 8) -> Shards:
    """Records of `key`, `label` and 110 KB of random bytes in `image`."""
    return _dataset(context, "image", context.scaled(count), shards, _image_records)


def raw(context: Context, count: int = 10_000, shards: int = 8) -> Shards:
    """Records that are not Examples: each is the `image` of that dataset's record, alone."""
    return _dataset(context, "raw", context.scaled(count), shards, _raw_records)


def documents(context: Context, count: int = 250_000, shards: int = 8) -> Shards:
    """Records of `key`, `label` and `tokens`, of which there are log-normally many (μ = 6, σ = 1.1)."""
    return _dataset(context, "documents", context.scaled(count), shards, _document_records)


def _dataset(
    context: Context, name: str, count: int, shards: int, generate: Callable[[range], Iterator[bytes]]
) -> Shards:
    place = context.data / f"{name}-{count}x{shards}-v{_VERSION}"
    data = Shards(name, place, count, shards, generate, _FEATURES[name])

    def write(folder: Path) -> None:
        folder.mkdir()
        for shard, path in enumerate(data.paths):
            write_tfrecord(folder / path.name, generate(data.positions(shard)))

    cached(data.folder / "shards", write)
    return data


def _small_records(positions: range) -> Iterator[bytes]:
    rng = np.random.default_rng([1, positions.start])
    count = len(positions)
    vectors, blobs = rng.random((count, 16), np.float32).astype("<f4").tobytes(), rng.bytes(64 * count)
    vector_head, blob_head = _feature_head("vec", _FLOAT_LIST, 64), _feature_head("data", _BYTES_LIST, 64)
    for at, start in zip(range(0, 64 * count, 64), _keys_and_labels(positions, rng), strict=True):
        body = b"".join((start, vector_head, vectors[at : at + 64], blob_head, blobs[at : at + 64]))
        yield _field_head(1, len(body)) + body


def _image_records(positions: range) -> Iterator[bytes]:
    rng = np.random.default_rng([2, positions.start])
    image_head = _feature_head("image", _BYTES_LIST, IMAGE_BYTES)
    for start in _keys_and_labels(positions, rng):
        body = start + image_head + rng.bytes(IMAGE_BYTES)
        yield _field_head(1, len(body)) + body


def _raw_records(positions: range) -> Iterator[bytes]:
    return (record[-IMAGE_BYTES:] for record in _image_records(positions))


def _document_records(positions: range) -> Iterator[bytes]:
    rng = np.random.default_rng([3, positions.start])
    words = [_varint(token) for token in rng.integers(1, 50_000, 1 << 19).tolist()]
    text, ends = b"".join(words), np.cumsum([0, *map(len, words)]).tolist()
    sizes = rng.lognormal(6, 1.1, len(positions)).clip(1, len(words) // 2).astype(int).tolist()
    firsts = rng.integers(len(words) // 2, size=len(positions)).tolist()
    for first, size, start in zip(firsts, sizes, _keys_and_labels(positions, rng), strict=True):
        tokens = text[ends[first] : ends[first + size]]
        body = start + _feature_head("tokens", _INT64_LIST, len(tokens)) + tokens
        yield _field_head(1, len(body)) + body


def _keys_and_labels(positions: range, rng: np.random.Generator) -> Iterator[bytes]:
    key_head = _feature_head("key", _BYTES_LIST, len(key(0)))
    encoded = [_feature_head("label", _INT64_LIST, len(v)) + v for v in map(_varint, range(_CLASSES))]
    for position, label in zip(positions, rng.integers(_CLASSES, size=len(positions)).tolist(), strict=True):
        yield key_head + key(position).encode() + encoded[label]


def encode_example(values: Mapping[str, list[bytes] | np.ndarray]) -> bytes:
    """An Example of lists of bytes, arrays of floats, and arrays of integers that are not negative."""
    entries = []
    for name, value in values.items():
        if isinstance(value, list):
            kind, body = _BYTES_LIST, b"".join(_field(1, item) for item in value)
        elif value.dtype.kind == "f":
            kind, body = _FLOAT_LIST, _field(1, value.astype("<f4").tobytes())
        else:
            kind, body = _INT64_LIST, _field(1, b"".join(map(_varint, value.ravel().tolist())))
        entries.append(_field(1, _field(1, name.encode()) + _field(2, _field(kind, body))))
    return _field(1, b"".join(entries))


def _field(number: int, body: bytes) -> bytes:
    return _field_head(number, len(body)) + body


def _feature_head(name: str, kind: int, size: int) -> bytes:
    """An entry of Example's feature map, up to where its `size` bytes of values begin."""
    head = _field_head(1, size)
    for number in (kind, 2):
        head = _field_head(number, len(head) + size) + head
    head = _field_head(1, len(name)) + name.encode() + head
    return _field_head(1, len(head) + size) + head


@functools.cache
def _field_head(number: int, size: int) -> bytes:
    return _varint(number << 3 | 2) + _varint(size)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def write_tfrecord(path: Path, records: Iterator[bytes]) -> None:
    from crc32c import crc32c

    def checksum(data: bytes) -> bytes:
        crc = crc32c(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    @functools.cache
    def header(size: int) -> bytes:
        length = struct.pack("<Q", size)
        return length + checksum(length)

    with open(path, "wb", buffering=1 << 20) as file:
        file.writelines(header(len(record)) + record + checksum(record) for record in records)
