"""Copies what is intact of a damaged file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfd._formats.format import Salvage
from tfd._formats.sniff import open_window
from tfd._inputs.resolve import resolve
from tfd._storage.atomic import is_stream, require_rename
from tfd._storage.locate import PathLike, locate, locate_absolute
from tfd._storage.outputs import writing
from tfd._storage.store import Location
from tfd._tools.report import Problem, Report
from tfd._tools.verify import format_of, indexed_ranges
from tfd._util.progress import Progress
from tfd.errors import InputError
from tfd.writer._guard import holds_data
from tfd.writer._sink import new_compressor, resolve_compression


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
    found = Salvage(indexed_ranges(source, format))
    try:
        with writing(target, replace=overwrite, sync=True) as file, Progress("repairing", size) as progress:
            for data in format.copy_intact(lambda: open_window(source, format), found, progress):
                file.write(compressor.compress(data) if compressor else data)
            if compressor:
                file.write(compressor.flush())
            if overwrite and not found.records and not is_stream(target) and holds_data(target):
                raise InputError(f"Nothing in {source} is intact, so {target} is not replaced.")
    except FileExistsError:  # Another process made it meanwhile.
        raise exists from None
    problems = _with_keys(source, found)
    problems += [Problem(str(source), offset, None, reason, keys) for offset, reason, keys in found.left_out]
    problems.sort(key=lambda problem: problem.offset or 0)
    return Report(1, found.records, size, problems, truncated=found.truncated)


def _with_keys(path: Location, found: Salvage) -> list[Problem]:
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
