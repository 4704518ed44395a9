"""The table of compressions."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfd.storage.compression import bzip2, deflate, xz, zstd
from tfd.storage.compression.decoder import Decoder
from tfd.storage.files import File

MAGIC_BYTES = 10


class Codec(NamedTuple):
    name: str
    magic: re.Pattern[bytes]
    # A decoder for a member, given its first bytes and whether to prefer one that sets marks and is exact.
    start: Callable[[memoryview, bool], Decoder]
    # A decoder for a place inside a member, given its window, its bit within the first byte, and the same.
    resume: Callable[[bytes, int, bool], Decoder] | None = None
    # The places to resume at, for a format that lists them.
    block_ends: Callable[[File, int, int], Iterator[tuple[int, int, bytes]]] | None = None
    # A live decoder's share of the cache of them, by the memory that it usually takes.
    weight: int = 1


# Deflate with any window size and no dictionary, and a check value that makes a multiple of 31.
_ZLIB_HEADERS = [
    re.escape(word.to_bytes(2, "big")) for word in range(0, 0x8000, 31) if word & 0x0F20 == 0x0800
]

CODECS = {
    codec.name: codec
    for codec in (
        Codec("gzip", re.compile(rb"\x1f\x8b\x08"), functools.partial(deflate.start, "gzip"), deflate.resume),
        Codec(
            "zlib",
            re.compile(b"|".join(_ZLIB_HEADERS)),
            functools.partial(deflate.start, "zlib"),
            deflate.resume,
        ),
        Codec("bzip2", re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"), bzip2.start, bzip2.resume, weight=4),
        Codec("xz", re.compile(rb"\xfd7zXZ\x00"), xz.start, xz.resume, xz.block_ends, weight=8),
        Codec("zstd", re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), zstd.start, weight=4),
    )
}
