"""Copies what is intact of a damaged file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfd import _core
from tfd._compression.stream import InflatedStream, stop_before_suspect
from tfd._formats.sniff import open_window
from tfd._formats.tar.listing import ArchiveListing
from tfd._formats.tar.walk import BLOCK, list_archive
from tfd._formats.tfrecord import HEADER, OVERHEAD, read_chunks
from tfd._inputs.resolve import resolve
from tfd._storage.atomic import is_stream, require_rename
from tfd._storage.damage import Damage
from tfd._storage.locate import PathLike, locate, locate_absolute
from tfd._storage.outputs import writing
from tfd._storage.store import Location
from tfd._storage.window import Window
from tfd._tools.comparison import Extents, indexed_extents
from tfd._tools.report import Problem, Report
from tfd._tools.verify import format_of, warn_empty, warn_of_zeros, warn_unterminated
from tfd._util.progress import Progress
from tfd.errors import InputError
from tfd.writer._guard import holds_data
from tfd.writer._sink import new_compressor, resolve_compression

_Data = bytes | memoryview


@dataclass
class _Findings:
    indexed: Extents | None
    damage: list[Damage] = field(default_factory=list)
    end: int = 0  # Of the last record or member that was found.


def repair(
    path: PathLike,
    output: PathLike,
    *,
    overwrite: bool = False,
    fs: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Copy every intact record or sample of one file to `output`, and report what was lost.

    The lost keys come from the file's own index, or from that of a local dataset in its folder that includes
    it. The input cannot be a pipe.

    Args:
        path: One TFRecord file or tar archive. It is never changed.
        output: The file to write, compressed if its suffix says so. It appears only when it is complete.
        overwrite: Replace `output` if it exists.
        fs: An fsspec file system to read through.
        storage_options: What fsspec needs to open the URLs.

    Returns:
        A report of the losses, whose `records` counts what was saved.

    Raises:
        InputError: `path` is several files, or `output` is the input, or exists without `overwrite`.
            Or no record was saved to replace those of `output`.
    """
    paths = resolve(path, mixed=True, fs=fs, storage_options=storage_options).paths
    if len(paths) > 1:
        raise InputError(
            f"{locate(path)} is {len(paths)} files. Repair one at a time; `tfd verify` says which."
        )
    source, target = paths[0], locate_absolute(output, fs, storage_options, credentials_from=paths[0])
    if source.is_same_file(target):
        raise InputError(f"{target} is the input, which repair never changes. Give another output.")
    exists = InputError(
        f"{target} exists. Give another output, or replace it with overwrite=True or --force."
    )
    if not overwrite and not is_stream(target) and target.is_file():
        raise exists
    compressor = new_compressor(resolve_compression(target.text, "auto", any_compression=True))
    require_rename(target)
    format, size = format_of(source), source.stat().size
    report, found = Report(files=1, bytes=size), _Findings(indexed_extents(source, format))
    try:
        with writing(target, replace=overwrite, sync=True) as file, Progress("repairing", size) as progress:
            for data in (_tar if format == "tar" else _tfrecord)(source, report, found, progress):
                file.write(compressor.compress(data) if compressor else data)
            if compressor:
                file.write(compressor.flush())
            if overwrite and not report.records and not is_stream(target) and holds_data(target):
                raise InputError(f"Nothing in {source} is intact, so {target} is not replaced.")
    except FileExistsError:  # Another process made it meanwhile.
        raise exists from None
    report.problems[:0] = _with_keys(source, found)
    report.problems.sort(key=lambda problem: problem.offset or 0)
    return report


def _with_keys(path: Location, found: _Findings) -> list[Problem]:
    """Return the problems, with what only an index knows: their keys, and records cut off whole."""
    if (old := found.indexed) is None:
        return list(map(Problem.of, found.damage))
    problems, beyond = [], old.starts >= found.end
    for region in found.damage:
        hit = old.within(region.offset, region.size)
        problems.append(Problem.of(region, old.keys(hit)))
        beyond &= ~hit
    if beyond.any():
        start, stop = int(old.starts[beyond].min()), int(old.stops[beyond].max())
        what = "the file ends before records that its index has"
        problems.append(Problem(str(path), start, stop - start, what, old.keys(beyond)))
    return problems


def _tfrecord(path: Location, report: Report, found: _Findings, progress: Progress) -> Iterator[_Data]:
    with open_window(path, "tfrecord") as window:
        done = 0
        for chunk in read_chunks(window, found.damage.append):
            found.end = chunk.offset + len(chunk.data)
            report.records += len(chunk.spans)
            progress.add(window.stream.consumed - done)
            done = window.stream.consumed
            yield chunk.data
    if found.damage and found.damage[-1].offset >= found.end:
        report.truncated = _ends_inside_record(path, found.damage[-1].offset)


def _stream_is_cut(window: Window) -> bool:
    """Return whether a stream has ended early, and not because its compressed data failed a check."""
    stream = window.stream
    return window.failure is not None and not (
        isinstance(stream, InflatedStream) and stream.suspect_from is not None
    )


def _ends_inside_record(path: Location, offset: int) -> bool:
    """Return whether the file is cut inside or after the damaged record at `offset`."""
    with open_window(path, "tfrecord") as window:
        whole = window.skip(offset) and window.need(HEADER)
        if whole and _core.find_frame(window.data[:HEADER]) == 0:
            whole = window.skip(int.from_bytes(window.data[:8], "little") + OVERHEAD)
        return _stream_is_cut(window) if window.failure else not whole


def _listing(path: Location, damage: list[Damage], report: Report) -> ArchiveListing:
    with open_window(path, "tar") as window:
        listing = list_archive(window, damage.append)
    stream = window.stream
    cut = listing.losses.cut_member or listing.size % BLOCK != 0
    report.truncated = bool(damage) and (_stream_is_cut(window) if window.failure else cut)
    if not isinstance(stream, InflatedStream) or stream.suspect_from is None:
        return listing
    # A member's data has no checksum of its own, so what a failed check covers is left out.
    damage.clear()
    with open_window(path, "tar") as window:
        stop_before_suspect(window, stream)
        return list_archive(window, damage.append)


def _find_silent_losses(path: Location, listing: ArchiveListing, found: _Findings) -> None:
    """Mark as damage any zeros, or an early end, where the index has members. No header shows these."""
    old, unexplained = found.indexed, []
    for start, stop in listing.holes():
        if old is not None and old.within(start, stop - start).any():
            found.damage.append(
                Damage(path.text, start, stop - start, "members have been overwritten with zeros")
            )
            listing.mark_damaged(start, stop)
        else:
            unexplained.append(start)
    if unexplained and old is None:
        warn_of_zeros(path, unexplained[0], len(unexplained))
    end_is_known_lost = listing.losses.cut_member or any(at >= found.end for at in listing.losses.offsets)
    if old is not None and (old.starts >= found.end).any() and not end_is_known_lost:
        listing.mark_damaged(found.end, found.end)


def _tar(path: Location, report: Report, found: _Findings, progress: Progress) -> Iterator[_Data]:
    """Yield the entries as they are, links and folders too, except those of incomplete samples."""
    listing = _listing(path, found.damage, report)
    found.end = int((listing.offsets + listing.extents).max(initial=0))
    if not listing.size and not found.damage:
        warn_empty(path)
    elif listing.unterminated and not found.damage:
        warn_unterminated(path)  # The copy will have them, so this is the last sign.
    _find_silent_losses(path, listing, found)
    left_out, report.records = listing.entries_to_drop("first_dot")
    for member in np.flatnonzero(left_out).tolist():
        name = listing.name(member)
        keys = (_core.split_name(name, True) or ())[:1]
        message = f"{name!r} is left out, since it or its sample is not whole"
        report.problems.append(Problem(str(path), int(listing.offsets[member]), None, message, keys))
    with open_window(path, "tar") as window:
        done, written, ends_archive = 0, 0, False
        entries = zip(
            listing.offsets.tolist(),
            listing.extents.tolist(),
            left_out.tolist(),
            listing.members["starts_archive"].tolist(),
            strict=True,
        )
        for offset, size, skipped, starts_archive in entries:
            ends_archive = ends_archive or (starts_archive and written > 0)
            if skipped:
                continue
            if ends_archive:
                yield bytes(2 * BLOCK)
                written += 2 * BLOCK
            window.skip(offset - window.offset)
            yield from _copied(window, size)
            written, ends_archive = written + size, False
            progress.add(window.stream.consumed - done)
            done = window.stream.consumed
    yield bytes(2 * BLOCK + -(written + 2 * BLOCK) % (20 * BLOCK))


def _copied(window: Window, size: int) -> Iterator[_Data]:
    while size:
        if not window.need(1):
            raise Damage(
                window.path, window.offset, size, "the file changed while it was being copied"
            ).error()
        data = window.data[:size]
        window.advance(len(data))
        size -= len(data)
        yield data
