"""The one reader of a TFRecord stream in order, which can resynchronize after damage."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from tfd import _core
from tfd._storage.damage import Damage
from tfd._storage.window import Window

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

HEADER = 12
OVERHEAD = 16
MAX_RECORD = (1 << 32) - 1
BAD_HEADER = "the record's length fails its checksum"
BAD_PAYLOAD = "the record's data fails its checksum"

# How far to search for the end of a record whose header is damaged.
_SEARCH_BYTES = 16 << 20


class Chunk(NamedTuple):
    """Consecutive valid records. `spans` has a row for each: its payload's start in `data`, and its size."""

    data: memoryview
    spans: NDArray[np.int64]
    offset: int  # Of `data` in its file.


def frame_ahead(window: Window, threads: int, verify: bool, size: int = 0) -> Window:
    """Prefetch on threads that also split and check the records, for `read_chunks` with this `verify`."""
    first = int.from_bytes(window.data[:8], "little")
    return window.prefetch(threads, size, functools.partial(_core.read_frames, verify=verify), first)


def _split_ahead(window: Window, verify: bool) -> Iterator[Chunk]:
    """Yield the records that threads have found, where the records before lead exactly to their start."""
    while window.findings:
        block, (start, spans, size) = window.findings.popleft()
        if (gap := block + start - window.offset) < 0:
            continue
        before, stop, _, _ = _core.split_frames(window.data[:gap], verify)
        if stop != gap:
            continue
        for rows, length in ((before, gap), (spans, size)):
            if length:
                yield Chunk(window.data[:length], rows, window.offset)
                window.advance(length)


def read_chunks(
    window: Window, on_damage: Callable[[Damage], None] | None = None, verify: bool = True
) -> Iterator[Chunk]:
    """Yield the records of a stream. Damage is raised, or reported to `on_damage` and skipped."""
    failure_reported = False
    while window.need(1):
        yield from _split_ahead(window, verify)
        spans, stop, state, length = _core.split_frames(window.data, verify)
        if stop:
            yield Chunk(window.data[:stop], spans, window.offset)
            window.advance(stop)
        if state == "cut" and (not window.data or _read_rest(window, length)):
            continue
        start, what = window.offset, _describe(window, state, length)
        unread = 0
        if state == "cut" and window.failure and length <= MAX_RECORD:
            failure_reported, unread, what = True, window.failure.size, window.failure.what
        if on_damage is None:
            raise Damage(window.path, start, 0, what).error()
        _pass_damage(window, state, length)
        on_damage(Damage(window.path, start, window.offset - start + unread, what))
    if window.failure and not failure_reported:
        if on_damage is None:
            raise window.failure.error()
        on_damage(window.failure)


def _read_rest(window: Window, length: int) -> bool:
    """Read the rest of a header, or of a record. A length that cannot be right allocates nothing."""
    if len(window.data) < HEADER:
        return window.need(HEADER)
    return length <= MAX_RECORD and not _ends_early(window, length) and window.need(length + OVERHEAD)


def _ends_early(window: Window, length: int) -> bool:
    return window.stream.size is not None and window.offset + length + OVERHEAD > window.stream.size


def _describe(window: Window, state: str, length: int) -> str:
    if state != "cut":
        return BAD_HEADER if state == "bad header" else BAD_PAYLOAD
    if len(window.data) < HEADER:
        return "the file is truncated inside a record's header"
    if length > MAX_RECORD and not _ends_early(window, length):
        return f"the record has {length} bytes, above the limit of 4 GiB"
    return f"the file is truncated inside a record of {length} bytes"


def _pass_damage(window: Window, state: str, length: int) -> None:
    """Move on to the next record, avoiding any that are only nested in the damaged one's payload."""
    if state == "cut":
        end = window.offset + length + OVERHEAD
        while window.offset < end and window.need(1):
            window.advance(min(len(window.data), end - window.offset))
    elif state == "bad payload":
        # If bytes went missing, the next record starts inside this one, but reaches beyond its end.
        end = window.offset + length + OVERHEAD
        window.advance(HEADER)
        while _seek_frame(window, end) and window.offset < end:
            if window.offset + int.from_bytes(window.data[:8], "little") + OVERHEAD > end:
                break
            window.advance(HEADER)
    else:
        complete = not window.need(_SEARCH_BYTES)
        end = _core.find_frame_end(window.data, complete)
        window.advance(end if end > 0 else 1)
        if end < 0:
            _seek_frame(window)


def _seek_frame(window: Window, limit: int | None = None) -> bool:
    """Move to the next valid header; failing that to the offset `limit`, or the end. True if one is found."""
    while True:
        more = window.need(2 * HEADER)
        found = _core.find_frame(window.data)
        step = found if found >= 0 else len(window.data) - (HEADER if more else 0)
        if limit is not None and window.offset + step > limit:
            window.advance(max(0, limit - window.offset))
            return False
        window.advance(step)
        if found >= 0 or not more:
            return found >= 0
