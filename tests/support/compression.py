"""Compressors, and records to compress."""

import bz2
import gzip
import lzma
import random
import zlib

import zstandard

from tests.support import frame

COMPRESS = {
    "gzip": lambda data: gzip.compress(data, 1),
    "zlib": lambda data: zlib.compress(data, 1),
    "bzip2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: zstandard.ZstdCompressor(write_checksum=True).compress(data),
}


def texts(count, size=2000, seed=0):
    rng = random.Random(seed)
    return [rng.randbytes(rng.randrange(size)).hex().encode() for _ in range(count)]


def framed(records):
    return b"".join(map(frame, records))
