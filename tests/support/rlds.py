"""A small RLDS dataset."""

import struct
import zlib

import numpy as np

from tests.support.tfds_metadata import group, node, prepare, sequence, tensor

LENGTHS = [[0, 5, 1, 0], [3, 4, 0]]
IMAGE = node("image_feature.Image", "image", dtype="uint8", shape={"dimensions": ["2", "2", "3"]})
STEP = group(
    action=tensor("float32", 2),
    code=tensor("int64"),
    seen=group(image=IMAGE, state=tensor("float64", 2, encoding="zlib"), text=tensor("string")),
    words=sequence(tensor("string")),
    grid=sequence(sequence(tensor("int32"))),
    depth=tensor("uint8", -1, -1, encoding="bytes"),
)
FEATURES = group(steps=sequence(STEP, "dataset_feature.Dataset"), id=tensor("int64"))


def picture(n):
    """A 2×2 PNG, made here since tests hold fingerprints of its bytes, and encoders change."""
    header = struct.pack(">IIBBBBB", 2, 2, 8, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(bytes([0, n, 1, 2, n, 1, 2]) * 2, 0), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def episode(number, length):
    ns = range(10 * number, 10 * number + length)
    stored = {
        "action": [value for n in ns for value in (n + 0.5, -1.0)],
        "code": [(-7) ** (n % 20) for n in ns],
        "seen/image": [picture(n) for n in ns],
        "seen/state": [zlib.compress(np.array([n / 3, 1], "<f8").tobytes()) for n in ns],
        "seen/text": [b"text %d" % n for n in ns],
        "words/ragged_flat_values": [b"w%d" % n for n in ns for _ in range(n % 3)],
        "words/ragged_row_lengths_0": [n % 3 for n in ns],
        "grid/ragged_flat_values": [n for n in ns for row in range(n % 4) for _ in range(row)],
        "grid/ragged_row_lengths_0": [n % 4 for n in ns],
        "grid/ragged_row_lengths_1": [row for n in ns for row in range(n % 4)],
        "depth/value": [bytes([n]) * 2 * (n % 2 + 1) for n in ns],
        "depth/shape": [size for n in ns for size in (n % 2 + 1, 2)],
    }
    return {"id": [number]} | {f"steps/{key}": values for key, values in stored.items() if values}


def robot_at(folder, first=0):
    numbers = iter(range(first, 99))
    shards = [[episode(next(numbers), length) for length in shard] for shard in LENGTHS]
    return prepare(folder, FEATURES, {"train": shards, "test": [[episode(9, 2)]]})
