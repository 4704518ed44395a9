"""Hadoop's block format around raw snappy or LZ4, through the `cramjam` package.

A block is the size of its content, then chunks: each its stored size and its data. Sizes are 4 bytes,
big-endian. There is no magic number and no checksum.
"""

from __future__ import annotations

import contextlib
import re

from tfd._compression.decoder import MemberDecoder
from tfd._storage.window import Window
from tfd._util.imports import require_extra

# Hadoop's chunks are 256 KiB unless configured otherwise.
_MAX_CHUNK = 256 << 20
_MAX_TRIAL = 1 << 20
_MAX_RATIO = 255  # LZ4's; snappy's is lower.
_EMPTY_BLOCKS = re.compile(rb"(?:\0{4}){0,4096}")


def _fits(stored: int, content: int) -> bool:
    """Return whether a chunk of this stored size can hold no more than `content` bytes."""
    return 0 < stored <= min(_MAX_CHUNK, content + content // 6 + 32)


def may_start(head: bytes) -> bool:
    """Return whether a file that starts with `head` can be in this format."""
    empty = _EMPTY_BLOCKS.match(head)
    head = head[empty.end() if empty else 0 :]
    content, size = (int.from_bytes(head[at : at + 4], "big", signed=True) for at in (0, 4))
    return len(head) < 8 or _fits(size, content)


def codec_by_trial(stored: Window) -> str | None:
    """Return "snappy" or "lz4" if the first block is one chunk that it decodes to the size stated."""
    content, size = (int.from_bytes(stored.data[at : at + 4], "big") for at in (0, 4))
    plausible = _fits(size, content) and size <= _MAX_TRIAL and content <= _MAX_RATIO * size
    if plausible and stored.need(8 + size, ahead=0):
        for name in ("snappy", "lz4"):
            with contextlib.suppress(ValueError):
                if len(_decompress(name, stored.data[8 : 8 + size], content)) == content:
                    return name
    return None


def _decompress(name: str, chunk: bytes | bytearray | memoryview, limit: int) -> memoryview:
    """Decompress one chunk to at most `limit` bytes. Raises ValueError if it is not valid."""
    library = require_extra("cramjam", "cramjam", "Reading Hadoop's snappy and lz4 files")
    out = bytearray(min(limit, _MAX_RATIO * len(chunk), _MAX_CHUNK))
    try:
        if name == "snappy":
            size = library.snappy.decompress_raw_into(chunk, out)
        else:
            size = library.lz4.decompress_block_into(chunk, out, output_len=len(out))
    except library.DecompressionError as error:
        raise ValueError(str(error)) from None
    return memoryview(out)[:size]


class _Block(MemberDecoder):
    """Collects each size and each chunk whole, since the library does not stream."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._left: int | None = None  # Content still to come, once the block's size is known.
        self._stored = 0  # The size of the chunk being collected, or 0 while a size is.
        self._input = bytearray()
        self._output = memoryview(b"")

    def decode(self, data: memoryview, out: memoryview, pause: int) -> tuple[int, int]:
        used = 0
        while not self._output and self._left != 0 and used < len(data):
            wanted = self._stored or 4
            piece = data[used : used + wanted - len(self._input)]
            self._input += piece
            used += len(piece)
            if len(self._input) == wanted:
                try:
                    self._take(self._input)
                except ValueError as error:
                    self.error = str(error)
                    return used, 0
                self._input = bytearray()
        made = min(len(out), len(self._output))
        out[:made], self._output = self._output[:made], self._output[made:]
        self.ended = self._left == 0 and not self._output
        if self.ended and (empty := _EMPTY_BLOCKS.match(data[used:])):
            used += empty.end()
        return used, made

    def _take(self, field: bytearray) -> None:
        if self._left is None:
            self._left = int.from_bytes(field, "big")
        elif self._stored:
            self._output, self._stored = _decompress(self._name, field, self._left), 0
            self._left -= len(self._output)
        else:
            self._stored = int.from_bytes(field, "big")
            if not _fits(self._stored, self._left):
                raise ValueError("a chunk's size does not fit its block")


def start(name: str, head: memoryview, exact: bool) -> MemberDecoder:
    return _Block(name)
