"""Builds an index: takes what it can from older ones, scans the other shards, and writes the file."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd.errors import InputError
from tfd.index import naming, scan_tar, scan_tfrecord
from tfd.index.compressed import Spill
from tfd.index.container import ContainerWriter, ForeignFile
from tfd.index.freshness import fingerprint, unchanged_shards
from tfd.index.hashing import add_slots
from tfd.index.layout import DAMAGE, MAX_SHARDS, SHARD, Index, Part
from tfd.index.request import Request
from tfd.storage.atomic import AtomicFile
from tfd.storage.compression.points import SeekPoints
from tfd.storage.compression.stream import InflatedStream, distrust
from tfd.storage.damage import Damage
from tfd.storage.files import open_file, size_and_stamp
from tfd.storage.mounts import cpu_count, is_local_disk
from tfd.storage.progress import Progress
from tfd.storage.streams import Stream, open_window
from tfd.storage.threads import ordered_map

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd.index.layout import Pieces

_log = logging.getLogger("tfd")

_COPY_ROWS = 1 << 18


def default_workers(path: str | None = None) -> int:
    """A thread for each CPU on a local disk, where more slow the build. Elsewhere most threads wait."""
    while path and not os.path.exists(path):
        path = os.path.dirname(path) or "."  # A pattern is wherever its folder is.
    return cpu_count() if path and is_local_disk(path) else max(32, 2 * cpu_count())


def build_index(request: Request, path: str, reuse: bool = True) -> None:
    if len(request.paths) > MAX_SHARDS:
        raise InputError(f"One index holds up to {MAX_SHARDS:,} files. Open several, and use tfd.concat.")
    _log.info("building %s", path)
    with AtomicFile(path) as out, Spill(os.path.dirname(out.temp_path)) as spill:
        parts = _reused_parts(request) if reuse else {}
        parts.update(_scanned_parts(request, [shard for shard in request.paths if shard not in parts], spill))
        spill.add_to(parts)
        _write(ContainerWriter(out.file), request, [parts[shard] for shard in request.paths])


def _reused_parts(request: Request) -> dict[str, Part]:
    parts: dict[str, Part] = {}
    missing = set(request.paths)
    for path, folder in naming.relatives(request):
        with contextlib.suppress(OSError, ForeignFile, _core.IndexFault):
            old = Index(path)
            if old.format != request.format or old.key != request.key:
                continue
            names = os.fsdecode(old.names).split("\0")[:-1]
            # An index lies beside its first file, whose name tells how far up its root is.
            root = folder.rsplit("/", names[0].count("/") + 1)[0] + "/" if folder else request.root
            shared = {shard: root + name for shard, name in enumerate(names) if root + name in missing}
            for shard in old.damaged_shards() if request.on_corrupt == "raise" else ():
                shared.pop(shard, None)
            for shard in unchanged_shards(old, shared):
                part = old.part(shard)
                part.shard = (part.shard[0], size_and_stamp(shared[shard])[1], *part.shard[2:])
                parts[shared[shard]] = part
                missing.remove(shared[shard])
        if not missing:
            break
    return parts


def _scanned_parts(request: Request, paths: list[str], spill: Spill) -> dict[str, Part]:
    if not paths:
        return {}
    workers = request.workers or default_workers(paths[0])
    cpus = min(workers, cpu_count()) // len(paths)
    # Each scan holds a descriptor.
    threads = min(workers, len(paths), _core.descriptor_limit())
    with Progress("indexing", sum(size_and_stamp(path)[0] for path in paths)) as progress:
        parts = ordered_map(
            lambda path: scan_shard(request, path, progress, spill, cpus),
            paths,
            threads if threads > 1 else 0,
            cancel=progress.cancel,
        )
        return dict(zip(paths, list(parts), strict=True))


def scan_shard(request: Request, path: str, progress: Progress, spill: Spill, cpus: int = 1) -> Part:
    _log.debug("scanning %s", path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{path} is not a regular file, so it cannot be indexed. Save it to a file first.")
    # Taken before the scan, so that a change made during it shows as a change afterwards.
    with open_file(path) as file:
        shard = (file.size, file.stamp, fingerprint(file), file.size, b"")
    damage: list[Damage] = []
    on_damage = damage.append if request.on_corrupt == "skip" else None

    def scan(doubted: InflatedStream | None = None) -> tuple[Pieces, Stream]:
        with open_window(path, request.format, seek_points=SeekPoints(spill.keeper(path))) as window:
            if doubted is not None:
                distrust(window, doubted)
            if request.format == "tar":
                pieces = scan_tar.scan(window, on_damage, progress)
            else:
                pieces = scan_tfrecord.scan(window, request.key, on_damage, progress, cpus)
            if isinstance(window.stream, InflatedStream):
                points = window.stream.seek_points()
                pieces.update(points=[points.points()], checks=[points.checks()])
            return pieces, window.stream

    pieces, stream = scan()
    if isinstance(stream, InflatedStream):
        inflated = stream.inflated
        # Nothing else vouches for a tar member's data, so what a failed check covers is left out.
        if request.format == "tar" and stream.doubtful is not None:
            damage.clear()
            pieces, inflated = scan(stream)[0], stream.doubtful
        shard = (*shard[:3], inflated, str(stream.compression).encode())
    pieces["damage"] = [np.array([(d.offset, d.size, d.what.encode()) for d in damage], DAMAGE)]
    return Part(shard, pieces)


def _numbered(parts: list[Part], section: str, content: Any) -> Iterator[NDArray[Any]]:
    """A table's rows with their file numbers filled in. Their checksum goes into the hash `content`."""
    crc = 0
    for number, part in enumerate(parts):
        for piece in part.pieces.get(section, ()):
            for start in range(0, len(piece), _COPY_ROWS):
                rows = piece[start : start + _COPY_ROWS]
                rows = rows if rows.flags.writeable else rows.view(np.uint8).copy().view(rows.dtype)
                rows["file"] = number
                crc = _core.crc32c(rows["crc"].tobytes(), crc)
                yield rows
    content.update(crc.to_bytes(4, "little"))


def _rules_agree(part: Part) -> bool:
    pairs = (
        (piece, other)
        for name, pieces in part.pieces.items()
        if name.startswith("first_dot/")
        for piece, other in zip(pieces, part.pieces[name.replace("first", "last")], strict=True)
    )
    return all(a is b or np.array_equal(a.view(np.uint8), b.view(np.uint8)) for a, b in pairs)


def _write(out: ContainerWriter, request: Request, parts: list[Part]) -> None:
    shards = np.array([part.shard for part in parts], SHARD)
    content = hashlib.blake2b(shards["size"].tobytes() + shards["fingerprint"].tobytes(), digest_size=8)
    out.add("paths", [request.names])
    out.add("shards", [shards])
    sections = sorted({section for part in parts for section in part.pieces})
    # Where the two key rules agree, as they mostly do, one table serves under both names.
    twins = request.format == "tar" and all(map(_rules_agree, parts))
    sections = [section for section in sections if not (twins and section.startswith("last_dot/"))]
    for section in sections:
        counts = [sum(map(len, part.pieces.get(section, ()))) for part in parts]
        out.add(section + ".starts", [np.cumsum([0, *counts], dtype="<i8")])
        if section.endswith("rows"):
            out.add(section, _numbered(parts, section, content))
        else:
            out.add(section, (piece for part in parts for piece in part.pieces.get(section, ())))
    prefixes = [section.removesuffix("rows") for section in sections if section.endswith("rows")]
    threads = min(request.workers or cpu_count(), cpu_count(), 8)
    tables = {prefix: add_slots(out, prefix, len(parts), threads) for prefix in prefixes}
    if twins:
        tables["last_dot/"] = tables["first_dot/"]
        shared = {name: place for name, place in out.sections.items() if name.startswith("first_dot/")}
        out.sections.update({name.replace("first", "last"): place for name, place in shared.items()})
    meta = {"format": request.format, "key": request.key, "content": content.hexdigest(), "tables": tables}
    out.add("meta", [json.dumps(meta).encode()])
    out.finish()
