"""The one table of compressions: their names, suffixes, magic numbers, decoders and compressors."""

from __future__ import annotations

import functools
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tfd._compression import bzip2, deflate, hadoop, xz, zstd
from tfd._compression.decoder import MemberDecoder
from tfd._storage.store import File
from tfd._util.imports import import_late
from tfd.errors import InputError

MAGIC_BYTES = 10


class Codec(NamedTuple):
    name: str
    suffixes: tuple[str, ...]  # The usual one first.
    tar_suffixes: tuple[str, ...]  # Short for ".tar" and a suffix.
    magic: re.Pattern[bytes] | None  # None for Hadoop's block formats, which have none.
    # start(first bytes, exact) makes a member's decoder. `exact` prefers, to the fastest one, a decoder that
    # sets marks and delivers all output before an error.
    start: Callable[[memoryview, bool], MemberDecoder]
    # resume(window, bit within the first byte, exact) makes a decoder for a seek point inside a member.
    resume: Callable[[bytes, int, bool], MemberDecoder] | None = None
    # The seek points of a member, for a format that lists its blocks.
    block_ends: Callable[[File, int, int], Iterator[tuple[int, int, bytes]]] | None = None
    # What an idle decoder counts for in the decoder cache, by its usual memory use.
    weight: int = 1
    # Given a level, an object with `compress` and `flush` that writes one stream. None if tfd only reads.
    compressor: Callable[[int], Any] | None = None


# Deflate with any window size and no dictionary, and a check value that makes a multiple of 31.
_ZLIB_HEADERS = [
    re.escape(word.to_bytes(2, "big")) for word in range(0, 0x8000, 31) if word & 0x0F20 == 0x0800
]


CODECS = {
    codec.name: codec
    for codec in (
        Codec(
            "gzip",
            (".gz", ".gzip"),
            (".tgz",),
            re.compile(rb"\x1f\x8b\x08"),
            functools.partial(deflate.start, "gzip"),
            deflate.resume,
            # zlib's own gzip header holds no time and no name, so equal records give equal files.
            compressor=lambda level: zlib.compressobj(level, wbits=16 + zlib.MAX_WBITS),
        ),
        Codec(
            "zlib",
            (".zlib", ".zz", ".deflate"),
            (),
            re.compile(b"|".join(_ZLIB_HEADERS)),
            functools.partial(deflate.start, "zlib"),
            deflate.resume,
            compressor=zlib.compressobj,
        ),
        Codec(
            "bzip2",
            (".bz2", ".bzip2"),
            (".tbz2", ".tbz"),
            re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
            bzip2.start,
            bzip2.resume,
            weight=4,
            compressor=lambda level: import_late("bz2").BZ2Compressor(),
        ),
        Codec(
            "xz",
            (".xz",),
            (".txz",),
            re.compile(rb"\xfd7zXZ\x00"),
            xz.start,
            xz.resume,
            xz.block_ends,
            weight=8,
            compressor=lambda level: import_late("lzma").LZMACompressor(preset=level),
        ),
        Codec(
            "zstd",
            (".zst", ".zstd"),
            (".tzst",),
            re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
            zstd.start,
            weight=4,
            compressor=lambda level: zstd.Compressor(),
        ),
        Codec("snappy", (".snappy",), (), None, functools.partial(hadoop.start, "snappy")),
        Codec("lz4", (".lz4",), (), None, functools.partial(hadoop.start, "lz4")),
    )
}

# Every suffix, lower case and with its dot: those that follow a name such as "a.tar", and the short forms.
SUFFIXES = {suffix: codec for codec in CODECS.values() for suffix in codec.suffixes}
TAR_SUFFIXES = {suffix: codec for codec in CODECS.values() for suffix in codec.tar_suffixes}
# The suffixes of compressions that tfd neither reads nor writes, and what to call them.
UNREAD_SUFFIXES = {
    ".br": "brotli",
    ".lz": "lzip",
    ".lzma": "LZMA",
    ".lzo": "LZO",
    ".lzo_deflate": "LZO",
    ".sz": "framed snappy",
}


def suffix_of(path: str) -> str:
    """Return the last suffix of a file's name, in lower case."""
    return os.path.splitext(path)[1].lower()


def codec_of(path: str) -> Codec | None:
    """Return the compression that a file's name ends in, as "a.tfrecord.gz" and "a.TGZ" do."""
    suffix = suffix_of(path)
    return SUFFIXES.get(suffix) or TAR_SUFFIXES.get(suffix)


def compression_name(spelling: object) -> str | None:
    """Return a key of CODECS, "auto" or None for a user's `compression` argument.

    Case does not matter, a suffix such as "gz" names its codec, and "" means None, as in TensorFlow.
    """
    if not spelling:
        return None
    name = str(spelling).lower()
    if name == "auto" or name in CODECS:
        return name
    if codec := SUFFIXES.get(f".{name}"):
        return codec.name
    choices = ", ".join(map(repr, ("auto", None, *CODECS)))
    raise InputError(f"compression must be one of {choices}, not {spelling!r}")
