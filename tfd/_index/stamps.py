"""Whether a companion still describes its shards, whose middles can change without the index knowing.

A companion records each shard's stamp, and where it was written. A shard with another stamp was either copied
or written again. If the companion has moved too, and all stamps differ, it is a copy. Otherwise the shard's
records are compared with the index. Tar members have no checksums, so there the version must be the same.
"""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tfd._index.config import IndexConfig, cache_of, short_digest
from tfd._index.container import Container, ContainerWriter
from tfd._index.layout import Index
from tfd._index.scanning import map_shards, scan_shard
from tfd._storage.store import Location, stat_many
from tfd._util.progress import Progress

Stamp = tuple[int, int]  # A file's version and its ctime, which no program can set. That is 0 if unknown.

PARTS = "parts"  # A companion with this section can be reused shard by shard.
PART = np.dtype([("digest", "<u8"), ("version", "<i8"), ("start", "<i8")])  # `start` is the first sample.

_STAMP = np.dtype("<i8,<i8")

_log = logging.getLogger("tfd")


def current_stamps(paths: Sequence[Location]) -> list[Stamp]:
    """Ask for each shard's stamp. Some stores give another version in a listing."""
    return [(info.version, info.ctime) for info in stat_many([path.with_path(path.path) for path in paths])]


def opened_stamps(paths: Sequence[Location]) -> list[Stamp]:
    known = [(path.info.version, path.info.ctime) for path in paths if path.info]
    return known if len(known) == len(paths) else current_stamps(paths)


def _home(config: IndexConfig, file: os.stat_result) -> bytes:
    inode = file.st_ino if config.paths[0].store.is_mounted else 0  # Each machine has a copy of a remote one.
    return short_digest(os.fsencode(config.root), b"%d" % inode).encode()


def add_stamps(out: ContainerWriter, config: IndexConfig, file: os.stat_result, stamps: list[Stamp]) -> None:
    out.add("stamps", [np.array(stamps, _STAMP)])
    out.add("home", [_home(config, file)])


def has_moved(config: IndexConfig, file: Container) -> bool:
    return file.array("home", "u1").tobytes() not in (b"", _home(config, file.status))


def recorded_stamps(file: Container, ctimes: bool = True) -> list[Stamp]:
    """Return the stamps that a companion was built from. Some have only versions, and some neither."""
    if "stamps" not in file.sections:
        return [(version, 0) for version in file.array(PARTS, PART)["version"].tolist()]
    return [(version, ctime * ctimes) for version, ctime in file.array("stamps", _STAMP).tolist()]


def changed_shard(config: IndexConfig, index: Index, file: Container) -> int | None:
    """Return a shard that no longer holds what a companion was built from or, for tar, that may not."""
    if not (built := recorded_stamps(file)) or built == (opened := opened_stamps(config.paths)):
        return None
    # The stamps under which this machine last found the index to be right.
    name = short_digest(f"{index.content} {index.status.st_ino} {index.status.st_ctime_ns}".encode())
    note, noted = Path(f"{cache_of(config.paths[0].folder)}{name}.checked"), []
    with contextlib.suppress(OSError, ValueError):
        noted = np.frombuffer(note.read_bytes(), _STAMP).reshape(len(built)).tolist()
    if noted == opened:
        return None
    moved = has_moved(config, file)
    stamps = zip(current_stamps(config.paths), built, noted or recorded_stamps(file, not moved), strict=True)
    unsure = [n for n, (now, *known) in enumerate(stamps) if now not in known and (now[0], 0) != known[1]]
    if not config.format.has_checksums:
        return min(unsure, default=None)
    is_copy = moved and not noted and len(unsure) == len(built)
    if unsure and not is_copy and (shard := _first_rewritten(config, index, unsure)) is not None:
        return shard
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_bytes(np.array(opened, _STAMP).tobytes())
    return None


def _first_rewritten(config: IndexConfig, index: Index, shards: list[int]) -> int | None:
    """Scan some shards, and return one whose records are not those of the index."""

    def differs(shard: int, cpus: int) -> bool:
        _log.info(
            "checking %s, which was touched after its columns or steps were cached", config.paths[shard]
        )
        part = scan_shard(replace(config, on_corrupt="skip"), config.paths[shard], progress, cpus=cpus)
        return not np.array_equal(part.section("rows")["crc"], index.piece("rows", shard)["crc"])

    with Progress("checking touched shards", int(index.shards["size"][shards].sum())) as progress:
        verdicts = list(map_shards(config, differs, shards, ahead=64))
    return shards[verdicts.index(True)] if any(verdicts) else None
