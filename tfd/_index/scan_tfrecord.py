"""Scans one TFRecord file for its rows and keys."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tfd import _core
from tfd._formats.tfrecord import read_chunks, seek_frame
from tfd._index.journal import Spool, load
from tfd._storage.damage import Damage
from tfd._storage.store import Location
from tfd._storage.window import FileStream, Window
from tfd._util.progress import Progress
from tfd._util.threads import ordered_map
from tfd.errors import CorruptDataError, InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._index.layout import Piece, Pieces

    Keep = Callable[[NDArray[Any]], Piece]

# A large file is cut among idle CPUs, in stretches of at least this size.
_STRETCH_BYTES = 16 << 20
_MAX_KEY_TEXT = (1 << 32) - 1


def scan(
    path: Location,
    window: Window,
    key: str | None,
    on_damage: Callable[[Damage], None] | None,
    progress: Progress,
    keep: Keep,
    cpus: int,
) -> Pieces:
    """Return the rows and keys of the file in `window`, on up to `cpus` threads."""
    size = window.stream.size or 0
    stretches = min(cpus, size // _STRETCH_BYTES)
    try:
        if stretches > 1 and (pieces := _scan_in_stretches(path, size, key, progress, keep, stretches)):
            return pieces
        return _scan(window, key, on_damage, progress, keep)
    except OverflowError:
        raise InputError(
            f"{window.path}: its values of {key!r} add up to more than 4 GiB, the limit for one file. "
            "Split the file, choose a shorter feature as the key, or read it with tfd.Dataset(key=None)."
        ) from None


def _scan(
    window: Window,
    key: str | None,
    on_damage: Callable[[Damage], None] | None,
    progress: Progress,
    keep: Keep,
) -> Pieces:
    name = None if key is None else key.encode()
    all_rows, all_keys = Spool(keep), Spool(keep)
    text, reported = 0, window.offset
    for chunk in read_chunks(window, on_damage):
        rows, keys = _core.index_frames(chunk.data, chunk.spans, chunk.offset, name, text)
        all_rows.add(rows)
        all_keys.add(keys)
        text += len(keys)
        progress.add(window.stream.consumed - reported)
        reported = window.stream.consumed
    return {"rows": all_rows.pieces(), "keys": all_keys.pieces()}


def _scan_in_stretches(
    path: Location, size: int, key: str | None, progress: Progress, keep: Keep, count: int
) -> Pieces | None:
    """Guess where records start, and scan between the guesses. Returns None on a wrong guess or damage.

    The first stretch starts on a record, and each must end exactly on the next one's start, so success
    proves every guess.
    """

    def guess(offset: int) -> int:
        with Window(FileStream(path.open(), offset, size), offset) as window:
            seek_frame(window)
            return window.offset

    def stretch(ends: tuple[int, int]) -> Pieces:
        with Window(FileStream(path.open(), *ends), ends[0]) as window:
            return _scan(window, key, None, progress, keep)

    cuts = [0, *(guess(size * i // count) for i in range(1, count)), size]
    joined: Pieces = {"rows": [], "keys": []}
    text = 0
    try:
        for pieces in ordered_map(stretch, itertools.pairwise(cuts), count):
            before, text = text, text + sum(map(len, pieces["keys"]))
            if text > _MAX_KEY_TEXT:
                raise OverflowError
            for piece in pieces["rows"]:
                if before:
                    rows = load(piece)
                    rows["key_end"] += before
                joined["rows"].append(keep(rows) if before else piece)
            joined["keys"] += pieces["keys"]
    except CorruptDataError:
        return None
    return joined
