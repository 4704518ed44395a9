"""A window whose bytes are read, or inflated, ahead of the parser on other threads."""

from __future__ import annotations

import itertools
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from tfd.storage.damage import Damage
from tfd.storage.threads import ordered_map
from tfd.storage.window import CHUNK_BYTES, FileStream, Stream, Window

BLOCK_BYTES = 2 << 20

# Left free before each block, so that the record cut by the last block's end is completed in place.
_ROOM = 512 << 10


class _Block(NamedTuple):
    buffer: memoryview
    size: int
    failure: Damage | None


def _read_block(stream: Stream) -> _Block:
    buffer = np.empty(_ROOM + BLOCK_BYTES, np.uint8).data
    size = 0
    while size < BLOCK_BYTES and (got := stream.read_into(buffer[_ROOM + size :])):
        size += got
    return _Block(buffer, size, stream.failure)


def _inflated_blocks(stream: Stream, ahead: int) -> Generator[_Block, None, None]:
    """The thread is at work when this returns."""
    ended = False

    def read(wanted: bool) -> _Block:
        nonlocal ended
        if ended or not wanted:
            return _Block(memoryview(b""), 0, None)
        block = _read_block(stream)
        ended = block.size < BLOCK_BYTES
        return block

    blocks = ordered_map(read, itertools.chain([False], itertools.repeat(True)), 1, ahead)
    next(blocks)
    return blocks


def _blocks(stream: Stream, threads: int, inflated_bytes: int) -> Generator[_Block, None, None]:
    if isinstance(stream, FileStream) and not stream.file.is_remote and (end := stream.size) is not None:
        starts = range(stream.consumed, end + 1, BLOCK_BYTES)
        parts = (FileStream(stream.file, start, min(end, start + BLOCK_BYTES)) for start in starts)
        return ordered_map(_read_block, parts, threads, ahead=threads + 1)
    return _inflated_blocks(stream, max(2, inflated_bytes // BLOCK_BYTES))


class _AheadWindow(Window):
    def __init__(self, window: Window, threads: int, inflated_bytes: int) -> None:
        super().__init__(window.stream, window.offset)
        self.data = window.data
        self._blocks = _blocks(window.stream, threads, inflated_bytes)

    def need(self, size: int, ahead: int = CHUNK_BYTES) -> bool:
        have, blocks = len(self.data), []
        while have < size and not self.ended:
            block = next(self._blocks)
            blocks.append(block)
            have += block.size
            if block.size < BLOCK_BYTES:
                self.ended, self.failure = True, block.failure
        if len(blocks) == 1 and len(self.data) <= _ROOM:
            buffer, start = blocks[0].buffer, _ROOM - len(self.data)
            buffer[start:_ROOM] = self.data
            self.data = buffer[start : start + have]
        elif blocks:
            parts = [self.data, *(block.buffer[_ROOM : _ROOM + block.size] for block in blocks)]
            self.data = np.concatenate([np.frombuffer(part, np.uint8) for part in parts]).data
        return have >= size

    def skip(self, size: int) -> bool:
        while size and self.need(1):
            step = min(size, len(self.data))
            self.advance(step)
            size -= step
        return size == 0

    def close(self) -> None:
        self._blocks.close()
        super().close()


def read_ahead(window: Window, threads: int, inflated_bytes: int = 0) -> Window:
    """Take over a window. A plain file is read on `threads` threads, and a compressed one inflated on one.

    Inflating starts at once, and stays ahead by two blocks, or by `inflated_bytes` if that is more.
    A pipe is left as it is, because a thread waiting on it could not be stopped.
    """
    stream = window.stream
    stored = getattr(getattr(stream, "file", None), "size", None)
    if threads <= 0 or window.ended or stored is None or stored <= BLOCK_BYTES // 4:
        return window
    return _AheadWindow(window, threads, inflated_bytes)
