"""Checks every checksum of a dataset, and its index against it. Nothing beside the data is written."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tfd import _core
from tfd._formats import FORMATS, TFRECORD, Format
from tfd._formats.format import RecordRanges
from tfd._formats.sniff import open_window, sniff
from tfd._formats.tar.endings import Endings
from tfd._formats.tar.notes import OPEN_ENDED
from tfd._index import neighbours, published
from tfd._index.config import IndexConfig
from tfd._index.derived import Flaw, Unusable
from tfd._index.layout import Index, Part
from tfd._index.opening import IndexFile
from tfd._index.scanning import default_workers, map_shards, scan_shard
from tfd._inputs.names import format_by_name
from tfd._inputs.numbering import gaps, sets_of
from tfd._inputs.resolve import Files, Inputs, as_list, resolve
from tfd._storage.damage import Damage
from tfd._storage.locate import PathLike, locate
from tfd._storage.store import Location, stat_many
from tfd._tools.report import Problem, Report
from tfd._util.checks import at_least
from tfd._util.progress import Progress
from tfd.errors import Error, InputError

_SEARCH_BYTES = 16 << 20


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

    The data of a plain tar's members has no checksum, so a change there is not found.

    Args:
        inputs: A file, folder, pattern, URL, or a list of them.
        key: The key of the index to compare with, as for `Dataset`.
        index_file: Where that index is, as for `Dataset`. None is ever built.
        workers: The threads that read.
        fs: An fsspec file system to read through.
        storage_options: What fsspec needs to open the URLs.

    Returns:
        A report that lists all damage, and is false if there is any.

    Raises:
        InputError: The inputs match no data, or `index_file` is not theirs. Damage does not raise.
    """
    items = as_list(inputs)
    paths = resolve(items, mixed=True, fs=fs, storage_options=storage_options).paths
    threads = default_workers(paths[0]) if workers is None else at_least("workers", workers, 1)
    formats: dict[Format, list[Location]] = {}
    for path in paths:
        formats.setdefault(format_of(path), []).append(path)
    report = Report(files=len(paths))
    configs = [
        IndexConfig.of(Files(own, format), key, index_file, on_corrupt="skip", workers=threads)
        for format, own in formats.items()
    ]
    if index_file is not None and len(configs) > 1:
        served = next(filter(_has_index, configs), configs[0])  # An index is of one format.
        configs = [c if c is served else replace(c, index_file=None, published=None) for c in configs]
    for config in configs:
        with Progress("verifying", _total_size(list(config.paths))) as progress:
            _verify(config, report, progress)
    # A shard that was asked for by name is not expected to come with the rest of its set.
    if len(paths) > 1 or not any(paths[0].name in locate(item).text for item in items):
        for path, count in gaps(sets_of(paths)):
            more = f", the first of {count} in a row" if count > 1 else ""
            message = f"the shard is missing{more}. Copy the set again"
            report.problems.append(Problem(str(path), None, None, message))
    return report


def format_of(path: Location) -> Format:
    """Detect a file's format from its start or, if that is damaged, from its name or later content."""
    if path.is_pipe():
        raise InputError(
            f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first."
        )
    named = format_by_name(path.name)
    try:
        return sniff(path).format or named or _search_for_format(path)
    except (Error, OSError):
        return named or TFRECORD


def _search_for_format(path: Location) -> Format:
    with open_window(path, None) as window:
        window.need(_SEARCH_BYTES, ahead=0)
        data = window.data[:_SEARCH_BYTES]
    first: Format = TFRECORD
    for format in FORMATS:  # Each is searched for only before the header of another.
        if (offset := format.find_header(data)) >= 0:
            first, data = format, data[:offset]
    return first


def _total_size(paths: list[Location]) -> int | None:
    try:
        return sum(info.size for info in stat_many(paths))
    except OSError:
        return None  # The scan reports it.


def _existing_index(config: IndexConfig, problems: list[Problem]) -> Index | None:
    """Return the first valid index of these files, fresh or not. Add damaged ones to `problems`."""
    file = IndexFile(replace(config, check_fresh=False))
    for url in file.unfetched.values():
        published.fetch(url, again=True)
    for path in file.paths:
        try:
            found = file.inspect(path, verify=True)
        except OSError as error:
            found = Unusable(Flaw.ABSENT, str(error.strerror))
        if isinstance(found, Index):
            return found
        if found.flaw is Flaw.DAMAGED:
            problems.append(Problem(path, None, None, "the index is damaged. `tfd prebuild` rebuilds it"))
        elif path == config.index_file:
            why = found.problem or "there is no such file"
            why = why if found.flaw is Flaw.ABSENT else "it is for other files or another key"
            raise InputError(f"Cannot compare the data with {path}: {why}.")
    return None


def _has_index(config: IndexConfig) -> bool:
    with contextlib.suppress(InputError):
        return _existing_index(config, []) is not None
    return False


def indexed_ranges(source: Location, format: Format) -> RecordRanges | None:
    """Return a file's rows from its own index, or else from the newest one of a dataset that includes it."""
    config = IndexConfig.of(Files([source], format))
    with contextlib.suppress(_core.IndexFault):
        if index := _existing_index(config, []):
            return format.ranges(index.part(0).section)
    for index, covered in neighbours.open_each(config, neighbours.relatives(config)):
        with contextlib.suppress(_core.IndexFault):
            if source.text in covered:
                return format.ranges(index.part(covered.index(source.text)).section)
    return None


def _verify(config: IndexConfig, report: Report, progress: Progress) -> None:
    index = _existing_index(config, report.problems)
    report.index_files += [] if index is None else [index.path]
    format, endings = config.format, Endings()

    def check(shard: int, cpus: int) -> tuple[Part | None, list[Problem]]:
        path = config.paths[shard]
        try:
            part = scan_shard(config, path, progress, cpus=cpus)
            return part, list(_problems_of(path, part, None if index is None else index.part(shard), format))
        except (Error, OSError) as error:
            message = getattr(error, "strerror", None) or str(error).removeprefix(path.text).lstrip(" ,:")
            return None, [Problem(str(path), getattr(error, "offset", None), None, message)]

    results = map_shards(config, check, range(len(config.paths)), ahead=4)
    for path, (part, problems) in zip(config.texts, results, strict=True):
        report.problems += problems
        if part is not None:
            report.records += len(part.section(format.table_prefix() + "rows"))
            report.bytes += part.shard.size
            if not problems:
                is_open_ended = np.isin(part.section("notes")["topic"], OPEN_ENDED).any()
                cuts = endings.add(path, part.shard.inflated, not is_open_ended)
                report.problems += [Problem(cut.path, cut.offset, None, cut.what) for cut in cuts]


def _problems_of(path: Location, found: Part, indexed: Part | None, format: Format) -> Iterator[Problem]:
    damage = [
        Damage(path.text, at, size, what.decode(errors="replace"))
        for at, size, what in found.section("damage").tolist()
    ]
    known = {region.offset for region in damage}
    more = format.check(path, lambda: open_window(path, format), found.section)
    damage += [region for region in more if region.offset not in known]
    if indexed is None:
        yield from map(Problem.of, damage)
        return
    if not found.shard.size and not indexed.shard.size:  # The index may know that it was not always empty.
        losses = indexed.section("damage")["what"]
        yield from (Problem(path.text, 0, None, what.decode()) for what in losses)
    old, new = format.ranges(indexed.section), format.ranges(found.section)
    gone, added = old.missing_from(new), new.missing_from(old)
    for region in damage:
        hit = old.within(region.offset, region.size)
        if region.offset + region.size >= found.shard.inflated:
            hit |= old.stops > region.offset  # It runs to the file's end, which may have been further on.
        yield Problem.of(region, old.keys(hit))
        gone &= ~np.isin(old.rows, old.rows[hit])
    if damage and not format.has_checksums:
        # Samples next to damage are left out of a scan, so only those that something replaced count.
        gone &= np.isin(old.starts, new.starts)
    advice = "If the file is as it should be, run `tfd prebuild --force`"
    if gone.any() or added.any():
        offset = int(np.concatenate([old.starts[gone], new.starts[added]]).min())
        lost, gained = len(np.unique(old.rows[gone])), len(np.unique(new.rows[added]))
        counts = f"{lost} indexed records are changed or gone, and {gained} are new"
        message = f"the file differs from its index: {counts}. {advice}"
        yield Problem(str(path), offset, None, message, old.keys(gone) or new.keys(added))
    elif not damage and not _same_bytes(found, indexed, format.table_prefix()):
        yield Problem(str(path), None, None, f"the file has changed since it was indexed. {advice}")


def _same_bytes(found: Part, indexed: Part, prefix: str) -> bool:
    same_ends = (found.shard.size, found.shard.fingerprint) == (indexed.shard.size, indexed.shard.fingerprint)
    return same_ends and all(
        np.array_equal(found.section(name), indexed.section(name)) for name in ("checks", prefix + "keys")
    )
