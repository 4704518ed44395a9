"""Works out why the bytes at an indexed place are not the indexed ones: damage, or a changed file."""

from __future__ import annotations

import struct
from collections.abc import Callable

from tfd import _core
from tfd.errors import Error, StaleIndexError
from tfd.storage.damage import Damage
from tfd.storage.frames import BAD_HEADER, BAD_PAYLOAD, HEADER, OVERHEAD


def stale(path: str, offset: int, what: str, command: str) -> StaleIndexError:
    return StaleIndexError(
        f"{path}, offset {offset}: {what} since it was indexed. Rebuild the index with: {command}"
    )


def diagnose_record(
    path: str, row: tuple[int, int, int], frame: bytes, unchanged: Callable[[], bool], command: str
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
    return Damage(path, offset, len(frame), BAD_PAYLOAD if sound_header else BAD_HEADER).error()
