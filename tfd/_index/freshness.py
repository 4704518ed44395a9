"""Whether a shard is still the one that was indexed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tfd import _core
from tfd._index.layout import Index
from tfd._storage.store import File, FileInfo, Location, executor_for, stat_many
from tfd._util.threads import ordered_map

_END_BYTES = 32 << 10

# With this few shards, reading their ends costs too little to rely on mtimes, which can be coarse or reset.
_ALWAYS_REREAD = 32


def _ends(size: int) -> list[tuple[int, int]]:
    """Return the offset and size of a file's head and tail, which in a small file are one."""
    return [(0, size)] if size <= _END_BYTES else [(0, _END_BYTES), (size - _END_BYTES, _END_BYTES)]


def _checksums(ends: Sequence[bytes]) -> int:
    return _core.crc32c(ends[0]) << 32 | _core.crc32c(ends[-1])


def fingerprint(file: File) -> int:
    """Return the CRCs of a file's head and tail, side by side."""
    return _checksums([file.read_at(offset, size) for offset, size in _ends(file.size or 0)])


def is_unchanged(
    path: Location, shard: Sequence[Any], reread: bool, info: FileInfo | None = None, file: File | None = None
) -> bool:
    """Compare a file with its `ShardRow`.

    The same size and version settle it, unless the store's versions are inexact and `reread` is set.
    Otherwise the file's head and tail do. They are read from `file`, if it is open.
    """
    info = info or path.stat()
    if info.size != shard[0]:
        return False
    if info.version == shard[1] and (info.version != 0 if path.store.exact_versions else not reread):
        return True
    found = fingerprint(file) if file else _checksums(path.store.read_ranges(path, _ends(info.size)))
    return bool(found == shard[2])


def unchanged_shards(
    index: Index, paths: dict[int, Location], strict: bool = False, seen: Mapping[str, int] | None = None
) -> dict[int, int]:
    """Return the present version of each of these shards that `index` still describes.

    A damaged shard may have been repaired in its middle, which only its version would show. With `strict`,
    where the damage would be an error, that counts as a change. It does too for a file that no longer has
    its version in `seen`.
    """
    rows, suspect = index.shards.tolist(), set(index.damaged_shards() if strict else ())
    locations, reread = list(paths.values()), len(paths) <= _ALWAYS_REREAD
    infos = dict(zip(paths, stat_many(locations), strict=True))
    if seen:
        suspect |= {n for n, info in infos.items() if seen.get(paths[n].text, info.version) != info.version}
    changed = {shard for shard in suspect & paths.keys() if infos[shard].version != rows[shard][1]}
    # Most shards are settled by size and version, and need neither a call nor a thread.
    unsure = [
        shard
        for shard, info in infos.items()
        if not info.version
        or info[:2] != rows[shard][:2]
        or (reread and not paths[shard].store.exact_versions)
    ]

    def check(shard: int) -> bool:
        return is_unchanged(paths[shard], rows[shard], reread, infos[shard])

    verdicts = ordered_map(check, unsure, executor_for(locations) if unsure else 0)
    changed.update(shard for shard, same in zip(unsure, verdicts, strict=True) if not same)
    return {shard: info.version for shard, info in infos.items() if shard not in changed}
