"""Whether a shard is still the one that was indexed."""

from __future__ import annotations

from collections.abc import Sequence

from tfd import _core
from tfd.index.layout import Index
from tfd.storage.files import File, open_file, size_and_stamp

_END_BYTES = 32 << 10

# With this few shards, looking costs too little to rely on modification times, which can be coarse or reset.
_ALWAYS_LOOK = 32


def fingerprint(file: File) -> int:
    """The CRCs of a file's head and tail, side by side."""
    size = file.size or 0
    head = file.read_at(0, min(size, _END_BYTES))
    tail = head if size <= _END_BYTES else file.read_at(size - _END_BYTES, _END_BYTES)
    return _core.crc32c(head) << 32 | _core.crc32c(tail)


def is_unchanged(path: str, shard: Sequence[int], look: bool, same_stamp: bool = False) -> bool:
    """Compare a file with its row of `shards`. Unless `look`, the same size and stamp settle it."""
    size, stamp = size_and_stamp(path)
    if size != shard[0] or (same_stamp and stamp != shard[1]):
        return False
    if stamp == shard[1] and not look:
        return True
    with open_file(path) as file:
        return fingerprint(file) == shard[2]


def unchanged_shards(index: Index, paths: dict[int, str], strict: bool = False) -> list[int]:
    """Which of these shards of `index`, given with their present paths, it still describes.

    A damaged shard may have been mended in its middle, which only its stamp would show. With `strict`,
    where the damage would be an error, that counts as a change.
    """
    rows, damaged = index.shards.tolist(), set(index.damaged_shards() if strict else ())
    look = len(paths) <= _ALWAYS_LOOK
    return [shard for shard, path in paths.items() if is_unchanged(path, rows[shard], look, shard in damaged)]
