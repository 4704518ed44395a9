"""Builds an index: takes what it can from older ones, scans the other shards, and writes the file."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._index import neighbours, retention
from tfd._index.config import IndexConfig
from tfd._index.container import ContainerWriter, replacement
from tfd._index.freshness import is_unchanged
from tfd._index.hashing import add_slots
from tfd._index.journal import Journal
from tfd._index.layout import DAMAGE, MAX_SHARDS, SHARD, Part
from tfd._index.scanning import Scanner, map_shards, scan_shard
from tfd._storage.store import Location, stat_many
from tfd._util.machine import cpu_count
from tfd._util.progress import Progress
from tfd.errors import Error, InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._formats.format import Piece

_COPY_ROWS = 1 << 18
_WORTH_KEEPING = 10.0  # Seconds of scanning, when a build stops at bad data.


def build_index(config: IndexConfig, path: str, reuse: bool = True, scanner: Scanner | None = None) -> None:
    """Write the index to `path`. `reuse` trusts other indexes. `scanner` replaces the local threads."""
    if len(config.paths) > MAX_SHARDS:
        raise InputError(f"One index holds up to {MAX_SHARDS:,} files. Open several, and use tfd.concat.")
    began = time.monotonic()
    search = neighbours.is_worth_searching(config)
    lineage, superseded = retention.plan(config, path) if search else (None, [])
    with Journal(config, path, shared=search) as journal:
        try:
            parts = neighbours.reused_parts(config) if reuse and search else {}
            with replacement(path) as out:
                parts |= _new_parts(config, [p for p in config.paths if p not in parts], journal, scanner)
                if reuse:
                    _mark_emptied(config, parts)
                folder, ordered = os.path.dirname(out.temp_path), [parts[shard] for shard in config.paths]
                _write(ContainerWriter(out.file), config, ordered, folder, lineage)
        except Error:
            if time.monotonic() - began < _WORTH_KEEPING:
                journal.remove(earlier=False)
            raise
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            journal.remove()
            advice = "Free some space, or name another path with index_file= or --index-file"
            raise OSError(error.errno, f"{error.strerror}, so no index was written. {advice}", path) from None
        journal.remove()
    retention.remove_superseded(superseded, config, path)


def _new_parts(
    config: IndexConfig, paths: list[Location], journal: Journal, scanner: Scanner | None
) -> dict[Location, Part]:
    """Take parts from the journals of interrupted builds, and scan the other shards."""
    infos = dict(zip(paths, stat_many(paths), strict=True))
    versions = {path.text: info[:2] for path, info in infos.items()}
    earlier = {text: part for text, part in journal.earlier_parts() if versions.get(text) == part.shard[:2]}
    parts = {
        path: part
        for path in paths
        if (part := earlier.get(path.text)) and is_unchanged(path, part.shard, True, infos[path])
    }

    def scan(path: Location, cpus: int) -> tuple[Location, Part]:
        return path, journal.finish(path.text, scan_shard(config, path, progress, journal.keep, cpus))

    if left := [path for path in paths if path not in parts]:
        with Progress("indexing", sum(infos[path].size for path in left)) as progress:
            if scanner is None:
                return parts | dict(map_shards(config, scan, left, ahead=64))
            for path, part in scanner(config, left, progress):
                parts[path] = journal.finish(path.text, part)
    return parts


def _mark_emptied(config: IndexConfig, parts: dict[Location, Part]) -> None:
    """Raise for a shard that has lost all its records or, when skipping, have the index remember that."""
    for loss in neighbours.emptied_shards(config):
        if config.on_corrupt == "raise":
            raise loss.error()
        parts[config.paths[0].with_path(loss.path)].pieces["damage"] = [np.array([loss[1:]], DAMAGE)]


def _numbered(parts: list[Part], section: str, content: Any) -> Iterator[NDArray[Any]]:
    """Yield a table's rows with their file numbers filled in, and add their checksum to `content`."""
    crc = 0
    for number, part in enumerate(parts):
        for piece in map(np.asarray, part.pieces.get(section, ())):
            for start in range(0, len(piece), _COPY_ROWS):
                rows = piece[start : start + _COPY_ROWS]
                rows = rows if rows.flags.writeable else rows.view(np.uint8).copy().view(rows.dtype)
                rows["file"] = number
                crc = _core.crc32c(rows["crc"].tobytes(), crc)
                yield rows
    content.update(crc.to_bytes(4, "little"))


def _rules_agree(part: Part) -> bool:
    def same(first: list[Piece], last: list[Piece]) -> bool:
        return list(map(len, first)) == list(map(len, last)) and all(
            a is b or np.array_equal(np.asarray(a).view(np.uint8), np.asarray(b).view(np.uint8))
            for a, b in zip(first, last, strict=True)
        )

    names = [name for name in part.pieces if name.startswith("first_dot/")]
    return all(same(part.pieces[name], part.pieces[name.replace("first", "last")]) for name in names)


def _write(
    out: ContainerWriter, config: IndexConfig, parts: list[Part], folder: str, lineage: bytes | None
) -> None:
    shards = np.array([part.shard for part in parts], SHARD)
    content = hashlib.blake2b(shards["size"].tobytes() + shards["fingerprint"].tobytes(), digest_size=8)
    out.add("paths", [config.names])
    out.add("shards", [shards])
    sections = sorted({section for part in parts for section in part.pieces})
    # Where the two key rules agree, as they mostly do, one table serves under both names.
    is_shared = "last_dot/rows" in sections and all(map(_rules_agree, parts))
    sections = [section for section in sections if not (is_shared and section.startswith("last_dot/"))]
    for section in sections:
        counts = [sum(map(len, part.pieces.get(section, ()))) for part in parts]
        out.add(section + ".starts", [np.cumsum([0, *counts], dtype="<i8")])
        if section.endswith("rows"):
            out.add(section, _numbered(parts, section, content))
        else:
            out.add(section, (np.asarray(piece) for part in parts for piece in part.pieces.get(section, ())))
    prefixes = [section.removesuffix("rows") for section in sections if section.endswith("rows")]
    threads = min(config.workers or cpu_count(), cpu_count(), 4)
    tables = {prefix: add_slots(out, prefix, len(parts), threads, folder) for prefix in prefixes}
    if is_shared:
        tables["last_dot/"] = tables["first_dot/"]
        out.sections |= {name.replace("first_dot/", "last_dot/"): span for name, span in out.sections.items()}
    meta = {"format": config.format.name, "key": config.key, "content": content.hexdigest()}
    out.add("meta", [json.dumps(meta | {"tables": tables}).encode()])
    if lineage:
        out.add(retention.SECTION, [lineage])
    out.finish()
