"""Walks the parts of an audio or video container by their declared lengths, to tell whether it is cut."""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

from tfd._util.cancel import check_cancelled

_HEAD, _TAIL = 32, 64 << 10
_SEGMENT = b"\x18S\x80g"
_END_TAG = re.compile(  # ID3v1, with its year; the footers of APE, Lyrics3 and ID3v2.
    rb"(?s)(?:TAG.{90}[\0 \d]{4}.{31}|APETAGEX.{4}(.{4}).{7}(.).{8}|(\d{6})LYRICS200|3DI(\x04.{6}))\Z"
)


def read_at(file: Any, at: int, size: int) -> bytes:
    """Return a range of a file whose reads may be short."""
    data = b""
    file.seek(at)
    while len(data) < size and (more := file.read(size - len(data))):
        data += more
    return data


def parts(file: Any, measure: Callable[[bytes], int], at: int = 0) -> Iterator[tuple[bytes, int, int]]:
    """Yield each part's first bytes, start and end, until `measure` finds no length in those bytes."""
    size = file.seek(0, io.SEEK_END)
    while at < size and (length := measure((head := read_at(file, at, _HEAD)).ljust(_HEAD, b"\1"))):
        if size - at == 128 and head[:3] == b"TAG":  # Taggers append ID3v1 to any kind of file.
            return
        check_cancelled()
        yield head, at, (at := at + length)


def box(head: bytes) -> int:
    """Measure a box of an MP4. Phones append data that is no box."""
    length, kind, long = struct.unpack_from(">I4sQ", head)
    length = long if length == 1 else length
    return int(length) if length >= 8 and kind.isalpha() else 0


def _element(head: bytes) -> int:
    """Measure an element of Matroska. One of unknown size, as in a live recording, is entered."""
    at = 9 - head[0].bit_length()
    width = 9 - head[at].bit_length()
    size = int.from_bytes(head[at : at + width], "big") & (unknown := (1 << 7 * width) - 1)
    return 0 if at > 4 or width > 8 else at + width + (size if size != unknown else 0)


def _chunk(head: bytes) -> int:
    """Measure a chunk of an AVI file. A list that was written to a pipe has no size, and is entered."""
    kind, size = struct.unpack_from("<4sI", head)
    if kind in (b"RIFF", b"LIST") and size in (0, 0xFFFFFFFF):
        return 12
    return int(8 + size + size % 2) if kind.isalnum() else 0


def _caf_chunk(head: bytes) -> int:
    """Measure a chunk of a CAF file. The last one may have no size."""
    kind, size = struct.unpack_from(">4sq", head)
    return int(12 + size) if size >= 0 and kind.isalpha() else 0


def _pack(head: bytes) -> int:
    """Measure a packet of an MPEG program stream."""
    if head[:4] == b"\0\0\1\xba":
        return 14 + head[13] % 8 if head[4] >> 6 else 12
    return 6 + int.from_bytes(head[4:6], "big") if head[:3] == b"\0\0\1" and head[3] > 0xBA else 0


def _triplet(head: bytes) -> int:
    """Measure a key, length and value of MXF."""
    width = max(0, head[16] - 128)
    size = int.from_bytes(head[17 : 17 + width], "big") if width else head[16]
    return 17 + width + size if head[:4] == b"\x06\x0e+4" else 0


def ends_within_page(data: bytes) -> bool:
    """Return whether the last Ogg page is cut. Decoders drop it, and may not say so."""
    page = data[data.rfind(b"OggS\0") :]  # 27 bytes, of which the last counts the lengths that follow.
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


def _lacks_index(tail: bytes) -> bool:
    """A NUT file ends with its index, the index's size and a checksum."""
    size = int.from_bytes(tail[-12:-4], "big")
    return not (tail[-size:].startswith(b"NX\xddg/#\xe6N") or len(tail) == _TAIL < size < 1 << 28)


def tag_size(data: bytes) -> int:
    """Return the size of the ID3v2 tag at the start, if any."""
    return 10 + sum(byte << 7 * n for n, byte in enumerate(data[9:5:-1])) if data[:3] == b"ID3" else 0


def without_end_tags(data: bytes) -> bytes:
    """Drop the tags after bare frames. Decoders take some for damage, or for the rest of a cut frame."""
    end = len(data)
    while tag := _END_TAG.search(data, max(0, end - 128), end):
        ape, flags, lyrics, id3 = tag.groups()
        if ape:  # The top flag says that it also has a header.
            size = int.from_bytes(ape, "little") + 32 * (flags[0] >> 7)
        else:
            size = len(tag[0]) + (tag_size(b"ID3" + id3) if id3 else int(lyrics or 0))
        if not 0 < size < end:
            break
        end -= size
    return data[:end]


# By FFmpeg's name: how to measure a part, and where the first one is.
_LAYOUTS: dict[str, tuple[Callable[[bytes], int], int]] = {
    "mov": (box, 0),
    "matroska": (_element, 0),
    "avi": (_chunk, 0),
    "caf": (_caf_chunk, 8),
    "mpeg": (_pack, 0),
    "mxf": (_triplet, 0),
    "asf": (lambda head: int.from_bytes(head[16:24], "little") if head[1:4] == b"&\xb2u" else 0, 0),
    "flv": (lambda head: 15 + int.from_bytes(head[1:4], "big") if head[0] in (8, 9, 18) else 0, 13),
    "ivf": (lambda head: 12 + int.from_bytes(head[:4], "little"), 32),
}
# Whether a file's last 64 KiB are those of a cut one. A transport stream's packets are marked by a G.
_TAILS: dict[str, Callable[[bytes], bool]] = {
    "mpegts": lambda tail: all(
        tail[-at::-n][:8].strip(b"G") for at, n in ((188, 188), (188, 192), (204, 204))
    ),
    "ogg": ends_within_page,
    "nut": _lacks_index,
    "apng": lambda tail: b"IEND" not in tail,
    "gif": lambda tail: b"\0;" not in tail[-32:] and tail[-1] != 0,  # Some writers leave out the last byte.
}


def is_cut(file: Any, kind: str) -> bool:
    """Return whether a file ends within one of its parts."""
    size, head, end = file.seek(0, io.SEEK_END), b"", 0
    if kind in _TAILS:
        return _TAILS[kind](read_at(file, max(0, size - _TAIL), _TAIL))
    for head, start, end in parts(file, *_LAYOUTS[kind]) if kind in _LAYOUTS else ():
        if head[:4] == _SEGMENT and end - start > 12:  # It has a size, and what follows it is not played.
            break
    return end > size or head[4:8] == b"moof"
