"""Works out why the bytes at an indexed place are not the indexed ones: damage, or a changed file."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable

from tfd import _core
from tfd._formats.tar import walk as tar
from tfd._formats.tfrecord import BAD_HEADER, BAD_PAYLOAD, HEADER, MAX_RECORD, OVERHEAD
from tfd._storage.damage import Damage
from tfd.errors import Error, StaleIndexError


def stale(path: str, offset: int, what: str, command: str) -> StaleIndexError:
    return StaleIndexError(
        f"{path}, offset {offset}: {what} since it was indexed. Rebuild the index with: {command}"
    )


def diagnose_record(
    path: str,
    record: str,
    row: tuple[int, int, int],
    frame: bytes,
    unchanged: Callable[[], bool],
    command: str,
) -> Error:
    """`frame` is what now lies where the index has a record with this (offset, length, CRC)."""
    offset, length, crc = row
    if len(frame) < length + OVERHEAD:
        return stale(path, offset, "the file has been truncated or replaced", command)
    _, stop, state, claimed = _core.split_frames(frame)
    sound_header = stop > 0 or state != "bad header"
    payload_kept = _core.masked_crc32c(memoryview(frame)[HEADER:-4]) == crc
    footer_kept = struct.unpack("<I", frame[-4:])[0] == crc
    if payload_kept or footer_kept:
        damaged = True
    elif stop or (sound_header and claimed != length):
        damaged = False  # Another record lies there.
    else:
        damaged = unchanged()
    if not damaged:
        return stale(path, offset, "the file has changed", command)
    what = BAD_PAYLOAD if sound_header else BAD_HEADER
    return Damage(path, offset, len(frame), f"{what}, in {record}").error()


def diagnose_member(
    path: str,
    sample: str,
    places: Iterable[tuple[int, int, int, int, int]],
    read: Callable[[int, int], bytes],
    unchanged: Callable[[], bool],
    command: str,
) -> Error:
    """`places` are those of a sample's members, of which one would not read."""
    offset = 0
    for offset, header_size, crc, stored, size in places:
        entry = read(offset, header_size + stored)
        if len(entry) < header_size + stored:
            return stale(path, offset, "the file has been truncated or replaced", command)
        if _core.crc32c(entry[:header_size]) != crc:
            # A stray change leaves the header's own checksum wrong, but its text in place.
            state = _core.TarScanner().scan(entry[:header_size], 0)[3]
            if state == "cut" or (entry[257:262] != b"ustar" and not unchanged()):
                break
            return Damage(path, offset, len(entry), f"{tar.BAD_HEADER}, in {sample}").error()
        if size != stored:
            try:
                _core.expand_sparse(entry, MAX_RECORD)
            except ValueError as error:
                return Damage(path, offset, len(entry), f"{error}, in {sample}").error()
    return stale(path, offset, "the file has changed", command)
