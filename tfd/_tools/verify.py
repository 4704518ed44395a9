"""Checks every checksum of a dataset, and its index against it. Nothing beside the data is written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tfd import _core
from tfd._formats.sniff import Format, open_window, sniff
from tfd._formats.tar.listing import SPARSE
from tfd._formats.tar.walk import BLOCK, read_members
from tfd._index import naming, published
from tfd._index.container import ForeignFile
from tfd._index.layout import Index, Part, table_prefix
from tfd._index.request import Request
from tfd._index.scanning import default_workers, scan_shard
from tfd._inputs.names import format_by_name
from tfd._inputs.numbering import gaps, sets_of
from tfd._inputs.resolve import Files, Inputs, as_list, resolve
from tfd._storage.damage import Damage
from tfd._storage.locate import PathLike, locate
from tfd._storage.store import Location, stat_many
from tfd._tools.comparison import Extents, section
from tfd._tools.report import Problem, Report
from tfd._util.checks import at_least
from tfd._util.machine import cpu_count
from tfd._util.messages import warn
from tfd._util.progress import Progress
from tfd._util.threads import ordered_map
from tfd.errors import Error, InputError

_SIGN_BYTES = 16 << 20


def verify(
    inputs: Inputs,
    *,
    key: str | None = "auto",
    index_file: PathLike | None = None,
    workers: int | None = None,
    fs: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Check every record's CRCs, every tar header and compressed trailer, and any index against the data.

    Damage does not raise: the report lists each damaged place, and is false if there is any. The data of a
    plain tar's members has no checksum, so a change there is not found.

    Args:
        key, index_file: Which index to compare with, as for `Dataset`. None is ever built.
        workers: The threads that read.
    """
    items = as_list(inputs)
    paths = resolve(items, mixed=True, fs=fs, storage_options=storage_options).paths
    threads = default_workers(paths[0]) if workers is None else at_least("workers", workers, 1)
    formats: dict[Format, list[Location]] = {}
    for path in paths:
        formats.setdefault(format_of(path), []).append(path)
    report = Report(files=len(paths))
    requests = [
        Request.of(Files(own, format), key, index_file, on_corrupt="skip", workers=threads)
        for format, own in formats.items()
    ]
    if index_file is not None and len(requests) > 1:
        served = next(filter(_has_index, requests), requests[0])  # An index is of one format.
        requests = [r if r is served else replace(r, index_file=None, published=None) for r in requests]
    for request in requests:
        with Progress("verifying", _total_size(list(request.paths))) as progress:
            _verify(request, report, progress)
    if len(paths) > 1 or not _is_named(paths[0], items):
        report.problems += missing_shards(paths)
    return report


def _is_named(path: Location, items: list[PathLike]) -> bool:
    """Whether the file was asked for, rather than found in a folder or by a pattern."""
    return any(path.name in locate(item).text for item in items)


def format_of(path: Location) -> Format:
    """By content; where its start is damaged, by name; and where that tells nothing, by what follows."""
    if path.is_pipe():
        raise InputError(
            f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first."
        )
    named = format_by_name(path.name)
    try:
        return sniff(path).format or named or _first_sign(path)
    except (Error, OSError):
        return named or "tfrecord"


def _first_sign(path: Location) -> Format:
    with open_window(path, None) as window:
        window.need(_SIGN_BYTES, ahead=0)
        data = window.data[:_SIGN_BYTES]
    frame = _core.find_frame(data)
    blocks = range(0, len(data) if frame < 0 else frame, BLOCK)
    return "tar" if any(_core.tar_block_kind(data[at:]) == "entry" for at in blocks) else "tfrecord"


def _total_size(paths: list[Location]) -> int | None:
    try:
        return sum(info.size for info in stat_many(paths))
    except OSError:
        return None  # The scan reports it.


def existing_index(request: Request, problems: list[Problem]) -> Index | None:
    """The first sound index of these files, fresh or not. Damaged ones before it are added to `problems`."""
    for url in naming.published_places(request):
        published.fetch(url, again=True)
    for path in [path for places in naming.places(request) for path in places]:
        try:
            index = Index(path)
            if not index.is_for(request):
                raise ForeignFile("it is for other files or another key")
            if index.file.is_valid():
                return index
        except (ForeignFile, OSError) as error:
            if path == request.index_file:
                raise InputError(
                    f"Cannot compare the data with {path}: {getattr(error, 'strerror', error)}."
                ) from None
            continue
        except _core.IndexFault:
            pass
        problems.append(Problem(path, None, None, "the index is damaged. `tfd prebuild` rebuilds it"))
    return None


def _has_index(request: Request) -> bool:
    try:
        return existing_index(request, []) is not None
    except InputError:
        return False


def _verify(request: Request, report: Report, progress: Progress) -> None:
    index = existing_index(request, report.problems)
    report.index_files += [] if index is None else [index.path]
    count, prefix = len(request.paths), table_prefix(request.format, None)
    threads = min(request.workers or 1, count, _core.descriptor_limit())
    cpus = min(request.workers or 1, cpu_count()) // count

    def check(shard: int) -> tuple[int, int, list[Problem]]:
        path = request.paths[shard]
        try:
            part = scan_shard(request, path, progress, cpus=cpus)
            problems = list(problems_of(path, part, None if index is None else index.part(shard), prefix))
        except (Error, OSError) as error:
            message = getattr(error, "strerror", None) or str(error).removeprefix(path.text).lstrip(" ,:")
            return 0, 0, [Problem(str(path), getattr(error, "offset", None), None, message)]
        return len(section(part, prefix + "rows")), part.shard[0], problems

    for records, size, problems in ordered_map(check, range(count), threads, 4 * threads):
        report.records += records
        report.bytes += size
        report.problems += problems


def problems_of(path: Location, found: Part, indexed: Part | None, prefix: str) -> Iterator[Problem]:
    damage = [
        Damage(path.text, at, size, what.decode(errors="replace"))
        for at, size, what in section(found, "damage").tolist()
    ]
    if prefix:
        damage += _tar_damage(path, found, prefix, damage)
    if indexed is None:
        yield from map(Problem.of, damage)
        return
    old, new = Extents.of(indexed, prefix), Extents.of(found, prefix)
    gone, added = old.missing_from(new), new.missing_from(old)
    for place in damage:
        hit = old.within(place.offset, place.size)
        if place.offset + place.size >= found.shard[3]:
            hit |= old.stops > place.offset  # It runs to the file's end, which may have been further on.
        yield Problem.of(place, old.keys(hit))
        gone &= ~np.isin(old.rows, old.rows[hit])
    if damage and prefix:
        # Samples next to damage are left out of a scan, so only those that something replaced count.
        gone &= np.isin(old.starts, new.starts)
    advice = "If the file is as it should be, run `tfd prebuild --force`"
    if gone.any() or added.any():
        offset = int(np.concatenate([old.starts[gone], new.starts[added]]).min())
        lost, gained = len(np.unique(old.rows[gone])), len(np.unique(new.rows[added]))
        counts = f"{lost} indexed records are changed or gone, and {gained} are new"
        yield Problem(
            str(path),
            offset,
            None,
            f"the file differs from its index: {counts}. {advice}",
            old.keys(gone) or new.keys(added),
        )
    elif not damage and not _same_bytes(found, indexed, prefix):
        yield Problem(str(path), None, None, f"the file has changed since it was indexed. {advice}")


def _same_bytes(found: Part, indexed: Part, prefix: str) -> bool:
    same_ends = (found.shard[0], found.shard[2]) == (indexed.shard[0], indexed.shard[2])
    return same_ends and all(
        np.array_equal(section(found, name), section(indexed, name)) for name in ("checks", prefix + "keys")
    )


def warn_unterminated(path: Location) -> None:
    warn(f"{path} lacks tar's end-of-archive blocks, so it may be truncated between members.")


def warn_empty(path: Location) -> None:
    warn(f"{path} is empty, which not even a tar archive without members is. Download or write it again.")


def warn_of_zeros(path: Location, offset: int, count: int) -> None:
    warn(
        f"{path} has zeros in place of members at offset {offset} ({count} such in all). Archives were "
        "joined or padded there, or members were overwritten: compare the count of samples with the source."
    )


def _tar_damage(path: Location, found: Part, prefix: str, known: list[Damage]) -> list[Damage]:
    """What a scan of the headers does not show."""
    notes = section(found, "notes")
    if not found.shard[3] and not known:
        warn_empty(path)
    elif (notes["topic"] == b"unterminated").any():
        warn_unterminated(path)
    for note in notes[notes["topic"] == b"zeros"]:
        warn_of_zeros(path, int(note["name"]), int(note["count"]))
    damage: list[Damage] = []
    if (section(found, prefix + "members")["kind"] == SPARSE).any():
        with open_window(path, "tar") as window:
            for _ in read_members(window, damage.append):
                pass
    offsets = {place.offset for place in known}
    return [place for place in damage if place.offset not in offsets]


def missing_shards(paths: list[Location]) -> Iterator[Problem]:
    """Yield one problem for each run of missing numbers."""
    for path, count in gaps(sets_of(paths)):
        more = f", the first of {count} in a row" if count > 1 else ""
        yield Problem(str(path), None, None, f"the shard is missing{more}. Copy the set again")
