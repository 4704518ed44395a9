"""Whether a shard is still the one that was indexed."""

from __future__ import annotations

from collections.abc import Sequence

from tfd import _core
from tfd._index.layout import Index
from tfd._storage.file_base import File
from tfd._storage.files import open_file, size_and_stamp, sizes_and_stamps, waiting_threads
from tfd._storage.remote import Url
from tfd._util.threads import ordered_map

_END_BYTES = 32 << 10

# With this few shards, looking costs too little to rely on modification times, which can be coarse or reset.
_ALWAYS_LOOK = 32


def fingerprint(file: File) -> int:
    """The CRCs of a file's head and tail, side by side."""
    size = file.size or 0
    head = file.read_at(0, min(size, _END_BYTES))
    tail = head if size <= _END_BYTES else file.read_at(size - _END_BYTES, _END_BYTES)
    return _core.crc32c(head) << 32 | _core.crc32c(tail)


def is_unchanged(path: str, shard: Sequence[int], look: bool, facts: tuple[int, int] | None = None) -> bool:
    """Compare a file, whose size and stamp may be known as `facts`, with its row of `shards`.

    Unless `look`, the same size and stamp settle it. They always do for a remote file that has a version.
    """
    size, stamp = facts or size_and_stamp(path)
    if size != shard[0]:
        return False
    if stamp == shard[1] and (stamp != 0 if isinstance(path, Url) else not look):
        return True
    with open_file(path) as file:
        return fingerprint(file) == shard[2]


def unchanged_shards(index: Index, paths: dict[int, str], strict: bool = False) -> dict[int, int]:
    """Which of these shards of `index`, given with their present paths, it still describes; and their stamps.

    A damaged shard may have been mended in its middle, which only its stamp would show. With `strict`,
    where the damage would be an error, that counts as a change.
    """
    rows, damaged = index.shards.tolist(), set(index.damaged_shards() if strict else ())
    facts = dict(zip(paths, sizes_and_stamps(list(paths.values())), strict=True))

    def unchanged(shard: int) -> bool:
        if shard in damaged and facts[shard][1] != rows[shard][1]:
            return False
        return is_unchanged(paths[shard], rows[shard], len(paths) <= _ALWAYS_LOOK, facts[shard])

    verdicts = ordered_map(unchanged, paths, waiting_threads(list(paths.values())))
    return {shard: facts[shard][1] for shard, verdict in zip(paths, list(verdicts), strict=True) if verdict}
