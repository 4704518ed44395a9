"""xz, each of whose streams ends with a list of its blocks."""

from __future__ import annotations

from collections.abc import Iterator

from tfd._compression.decoder import LibraryDecoder, MemberDecoder
from tfd._storage.store import File

_HEADER = _FOOTER = 12


class _Xz(LibraryDecoder):
    def __init__(self, header: bytes = b"") -> None:
        import lzma  # Some builds of Python lack it.

        super().__init__(lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError)
        self._header = header

    def take(self, data: memoryview) -> tuple[int, bytes | memoryview]:
        size, feed = super().take(data)
        header, self._header = self._header, b""
        return size, header + feed if header else feed


def start(head: memoryview, exact: bool) -> MemberDecoder:
    return _Xz()


def resume(window: bytes, bit: int, exact: bool) -> MemberDecoder:
    """Make a decoder for a block. `window` is the header of the block's stream."""
    return _Xz(window)


def _numbers(data: bytes) -> Iterator[int]:
    """Yield the variable-length integers in `data`."""
    number = shift = 0
    for byte in data:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield number
            number = shift = 0


def block_ends(file: File, start: int, stop: int) -> Iterator[tuple[int, int, bytes]]:
    """Yield (end in the file, end in the content, stream header) for each block of a stream.

    The stream must have been decoded, which checks its list of blocks. A single block yields nothing.
    """
    size = 4 * (int.from_bytes(file.read_at(stop - 8, 4), "little") + 1)
    if size > stop - start - _HEADER - _FOOTER:
        return
    numbers = _numbers(file.read_at(stop - _FOOTER - size, size)[1:])
    count = next(numbers, 0)
    if count < 2:
        return
    header, stored, inflated = file.read_at(start, _HEADER), start + _HEADER, 0
    for _, unpadded, content in zip(range(count), numbers, numbers, strict=False):
        stored += unpadded + -unpadded % 4
        inflated += content
        yield stored, inflated, header
