"""Finds the shards of a folder or glob that hold the same records as another."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

from tfd._inputs.names import uncompressed
from tfd._storage.store import Location

_N_OF_M = re.compile(r"\d[-_]of[-_]\d")
_COPY_MARK = re.compile(r" (?:\(\d+\)|copy(?: \d+)?|- Copy)(?=\.[^/]*\Z|\Z)")  # Of browsers and desktops.
_COMPARED_BYTES = 64 << 10


def doubles(shards: list[Location]) -> Iterator[tuple[Location, Location]]:
    """Yield the pairs that are one shard in two compressions, or a shard and a copy named after it."""
    present = {shard.text: shard for shard in shards}
    unpacked: dict[str, Location] = {}
    for text, shard in present.items():
        if (
            " " not in text
            and text.endswith((".tfrecord", ".tar"))
            and text.rpartition(".")[0] not in present
        ):
            continue  # As most do, and opening a large folder must stay quick.
        if (plain := uncompressed(text)) != text:
            # `tfd convert` makes `part-0.tfrecord` of `part-0.gz`.
            plain = plain.removesuffix(".tfrecord")
            twin = present.get(plain) or present.get(f"{plain}.tfrecord") or unpacked.setdefault(plain, shard)
            if twin is not shard:
                yield twin, shard
                continue
        # `a.tfrecord.1` is wget's second download, or else a writer's second shard.
        original = present.get(text.rpartition(".")[0])
        if " " in text and (unmarked := _COPY_MARK.sub("", text)) != text:
            original = present.get(unmarked)
        if original and _start_alike(original, shard):
            yield original, shard


def _start_alike(first: Location, second: Location) -> bool:
    """Return whether one file may be a copy of the other, whole or in part."""
    with first.open() as one, second.open() as other:
        short, long = sorted((file.read_at(0, _COMPARED_BYTES) for file in (one, other)), key=len)
    return bool(short) and long.startswith(short)


def repeats(paths: list[str]) -> set[str]:
    """Return those of the local `paths` that are another's file again, reached through a symbolic link."""
    by_inode: dict[int, list[str]] = {}
    for path in paths:
        with contextlib.suppress(OSError):  # Reading it reports a broken link.
            by_inode.setdefault(os.stat(path).st_ino, []).append(path)
    repeated = set()
    for group in (group for group in by_inode.values() if len(group) > 1):
        real = {path: os.path.realpath(path) for path in group}  # Some mounts give all files one inode.
        kept: dict[str, set[str]] = {}
        # Of `v2/a.tar` and `latest/a.tar`, keep the one that stays valid when the link is changed.
        for path in sorted(group, key=lambda path: (os.path.islink(path), path != real[path])):
            name, names = os.path.basename(path), kept.setdefault(real[path], set())
            # A cache that stores files by hash, as Hugging Face's does, links equal shards to one file.
            is_other_shard = name not in names and all(map(_N_OF_M.search, (name, next(iter(names), name))))
            if names and not is_other_shard:
                repeated.add(path)
            else:
                names.add(name)
    return repeated
