"""Scans shards, and makes each one's `Part` of an index."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tfd import _core
from tfd._compression.points import SeekPoints
from tfd._compression.stream import InflatedStream, stop_before_suspect
from tfd._formats.format import ScanJob, Spool
from tfd._formats.sniff import open_window
from tfd._index.config import IndexConfig
from tfd._index.freshness import fingerprint
from tfd._index.layout import DAMAGE, Part, ShardRow
from tfd._storage.damage import Damage
from tfd._storage.store import Location
from tfd._storage.window import Stream
from tfd._util.machine import cpu_count, is_local_disk
from tfd._util.progress import Progress
from tfd._util.threads import ordered_map
from tfd.errors import InputError

if TYPE_CHECKING:
    from tfd._formats.format import Keep, Pieces

# Scans these files somewhere else, and gives each path with its Part, in any order.
Scanner = Callable[[IndexConfig, list[Location], Progress], Iterable[tuple[Location, Part]]]

_Shard = TypeVar("_Shard")
_Result = TypeVar("_Result")

_log = logging.getLogger("tfd")


def default_workers(location: Location) -> int:
    """Return how many files to scan at once: one for each CPU on a local disk, and more where reads wait."""
    path = location.local_path
    while path and not os.path.exists(path):
        path = os.path.dirname(path) or "."  # A pattern is wherever its folder is.
    return cpu_count() if path and is_local_disk(path) else max(32, 2 * cpu_count())


def map_shards(
    config: IndexConfig, scan: Callable[[_Shard, int], _Result], shards: Sequence[_Shard], ahead: int
) -> Iterator[_Result]:
    """Call `scan` on threads, with each shard and its CPUs. At most `ahead` results a thread wait."""
    workers = config.workers or default_workers(config.paths[0])
    cpus = min(workers, cpu_count()) // len(shards)
    threads = min(workers, len(shards), _core.descriptor_limit())  # Each scan holds a descriptor.
    return ordered_map(
        lambda shard: scan(shard, cpus), shards, threads if threads > 1 else 0, ahead * threads
    )


def scan_shard(
    config: IndexConfig,
    path: Location,
    progress: Progress,
    keep: Keep = np.asarray,
    cpus: int = 1,
) -> Part:
    """Scan one shard. `keep` stores its arrays as they come: by default in memory, so the Part pickles."""
    _log.debug("scanning %s", path)
    if path.is_pipe():
        raise InputError(f"{path} is not a regular file, so it cannot be indexed. Save it to a file first.")
    with path.open() as file:
        if file.size is None:
            raise InputError(f"The server of {path} does not give its size, so it can only be read in order.")
        # Taken before the scan, so that a change made during it shows as a change afterwards.
        shard = ShardRow(file.size, file.version, fingerprint(file), file.size)
    damage: list[Damage] = []
    job = ScanJob(config.key, damage.append if config.on_corrupt == "skip" else None, progress, keep, cpus)

    def scan(failed: InflatedStream | None = None) -> tuple[Pieces, Stream]:
        windows = Spool(keep)
        points = SeekPoints(lambda window: windows.add(np.frombuffer(window, np.uint8)))
        with open_window(path, config.format, seek_points=points) as window:
            if failed is not None:
                stop_before_suspect(window, failed)
            pieces = config.format.scan(window, job)
            if isinstance(window.stream, InflatedStream):
                points = window.stream.seek_points()
                pieces.update(points=[points.points()], checks=[points.checks()], windows=windows.pieces())
            return pieces, window.stream

    pieces, stream = scan()
    if isinstance(stream, InflatedStream):
        inflated = stream.inflated
        # Where the data has no checksums of its own, all that a failed check covers is left out.
        if not config.format.has_checksums and stream.suspect_from is not None:
            damage.clear()
            pieces, inflated = scan(stream)[0], stream.suspect_from
        shard = shard._replace(inflated=inflated, compression=str(stream.compression).encode())
    pieces["damage"] = [np.array([(d.offset, d.size, d.what.encode()) for d in damage], DAMAGE)]
    return Part(shard, pieces)
