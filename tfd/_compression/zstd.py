"""Zstandard, through the `zstandard` package."""

from __future__ import annotations

from tfd._compression.decoder import MemberDecoder
from tfd._util.imports import require_extra

_MAX_WINDOW = 1 << 31  # What `zstd --long=31` writes.
_RLE_BLOCK = 1
_FRAME_BYTES = 128 << 10  # One block, the least that a read decodes.


class _Zstd(MemberDecoder):
    """The library cannot limit its output, so it is fed one block, of at most 128 KiB, at a time."""

    def __init__(self) -> None:
        library = require_extra("zstandard", "zstandard", "Reading zstd files")
        self._inner = library.ZstdDecompressor(max_window_size=_MAX_WINDOW).decompressobj()
        self._errors = library.ZstdError
        self._output = memoryview(b"")
        self._head = b""  # The header being collected: first the frame's, then each block's.
        self._head_size = 5
        self._body = 0  # Bytes to feed before the next header.
        self._last = False

    def _take(self, data: memoryview) -> int:
        if self._body:
            size = min(self._body, len(data))
            self._body -= size
            return size
        if self._last:
            return min(1, len(data))  # The frame's checksum.
        size = min(self._head_size - len(self._head), len(data))
        self._head += data[:size]
        if len(self._head) == self._head_size:
            self._parse_head(self._head)
        return size

    def _parse_head(self, head: bytes) -> None:
        if len(head) == 3:
            word = int.from_bytes(head, "little")
            self._body, self._last = 1 if word >> 1 & 3 == _RLE_BLOCK else word >> 3, bool(word & 1)
        elif len(head) == 8:
            self._body, self._last = int.from_bytes(head[4:], "little"), True
        elif head[0] != 0x28:  # A skippable frame, whose size is yet to come.
            self._head_size = 8
            return
        else:
            # The rest of the frame's header: its window size, dictionary ID and content size.
            single = head[4] >> 5 & 1
            self._body = 1 - single + (0, 1, 2, 4)[head[4] & 3] + (single, 2, 4, 8)[head[4] >> 6]
        self._head, self._head_size = b"", 3

    def decode(self, data: memoryview, out: memoryview, pause: int) -> tuple[int, int]:
        used = 0
        if not self._output and data:
            used = self._take(data)
            try:
                self._output = memoryview(self._inner.decompress(data[:used]))
            except self._errors as error:
                self.error = str(error).rpartition(": ")[2]
                if self.error == "not enough memory":  # For the window. The library gives no error code.
                    raise MemoryError from None
                return used, 0
        made = min(len(out), len(self._output))
        out[:made], self._output = self._output[:made], self._output[made:]
        self.ended = self._inner.eof and not self._output
        return used, made


def start(head: memoryview, exact: bool) -> MemberDecoder:
    return _Zstd()


class Compressor:
    """Writes many small frames, since a random read can only start at one."""

    def __init__(self) -> None:
        library = require_extra("zstandard", "zstandard", "Writing zstd files")
        # Given its size, `zstandard.decompress` would return the first frame as if it were the whole file.
        self._compress = library.ZstdCompressor(write_checksum=True, write_content_size=False).compress
        self._held = bytearray()

    def compress(self, data: bytes | memoryview) -> bytes:
        self._held += data
        frames = []
        while len(self._held) > _FRAME_BYTES:
            frames.append(self._compress(self._held[:_FRAME_BYTES]))
            del self._held[:_FRAME_BYTES]
        return b"".join(frames)

    def flush(self) -> bytes:
        """Return the last frame."""
        return bytes(self._compress(self._held))
