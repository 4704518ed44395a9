"""Opens the shards that slices of splits need, and names the result for saved states."""

from __future__ import annotations

import contextlib
import functools
import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tfd._formats import TFRECORD
from tfd._index.config import IndexConfig
from tfd._index.freshness import unchanged_shards
from tfd._inputs.resolve import Files
from tfd._read.scan.reader import miscount, missing_shard
from tfd._read.table import Access
from tfd._read.tables import RecordTable
from tfd._read.views.identity import digest
from tfd._storage.store import Location
from tfd._tfds.splits import Slice, Split
from tfd.errors import Error, InputError


def open_split(split: Split, access: Access, **options: Any) -> RecordTable:
    """Open a split's index, and check that its files hold what the metadata says."""
    try:
        folder = split.paths[0].folder if split.paths else None
        config = IndexConfig.of(Files(split.paths, TFRECORD), directory=folder, **options)
        table = RecordTable(config, access)
    except FileNotFoundError as error:
        if error.filename not in map(str, split.paths):
            raise
        raise missing_shard(error.filename) from None
    counts = dict(zip(table.config.paths, np.diff(table.starts()), strict=True))
    for path, listed in zip(split.paths, split.lengths, strict=True):
        if counts[path] != listed:
            raise miscount(path, int(counts[path]), listed)
    return table


def _open_shards(split: Split, needed: set[Location], access: Access, options: dict[str, Any]) -> RecordTable:
    """Open an index that covers some shards: the whole split's if it is there, and else one of their own."""
    if len(needed) == len(split.paths):
        return open_split(split, access, **options)
    with contextlib.suppress(Error):
        table = open_split(split, access, **options | {"build": "never"})
        table.config = replace(table.config, build=options["build"])
        return table
    if options["build"] == "never":
        # The other shards may be missing. Nothing will be built from them, so only ours must be unchanged.
        with contextlib.suppress(Error, FileNotFoundError):
            table = open_split(split, access, **options | {"check_fresh": False})
            ours = {file: path for file, path in enumerate(table.config.paths) if path in needed}
            if len(unchanged_shards(table.index, ours, True)) == len(ours):
                return table
    if options["index_file"] is None:
        pairs = [pair for pair in zip(split.paths, split.lengths, strict=True) if pair[0] in needed]
        split = split._replace(paths=[path for path, _ in pairs], lengths=[count for _, count in pairs])
    return open_split(split, access, **options)


class Part(NamedTuple):
    """Consecutive rows of a table. `files` are those of its files that any of the slices touches."""

    table: RecordTable
    files: list[int]
    rows: range


class Slices(NamedTuple):
    """What a TFDSDataset reads, and how. `options` are those of an `IndexConfig`."""

    slices: list[Slice]
    access: Access
    options: dict[str, Any]

    def _needed(self, whole: bool) -> dict[str, tuple[Split, set[Location]]]:
        needed: dict[str, tuple[Split, set[Location]]] = {}
        for piece in self.slices:
            paths = piece.split.paths if whole else [part.path for part in piece.ranges()]
            needed.setdefault(piece.split.name, (piece.split, set()))[1].update(paths)
        return needed

    def open(self, whole: bool = False) -> list[Part]:
        """Return the slices' rows in order. With `whole`, they are rows of whole splits."""
        opened = {}
        for name, (split, paths) in self._needed(whole).items():
            if paths or not split.paths:
                table = _open_shards(split, paths, self.access, self.options)
                opened[name] = table, [file for file, path in enumerate(table.config.paths) if path in paths]
        pieces = [(opened[piece.split.name], piece) for piece in self.slices if piece.split.name in opened]
        return [Part(table, files, rows) for (table, files), piece in pieces for rows in _rows(table, piece)]

    def identities(self, parts: list[Part]) -> tuple[str, str]:
        """Return the identities of the examples and of their steps, the same whichever index was found."""
        needed = self._needed(False).values()
        if all(len(paths) == len(split.paths) for split, paths in needed):
            return _whole_identity(parts, False), _whole_identity(parts, True)
        files = {part.table: part.files for part in parts}
        shards = [table.shard_facts(file) for table in files for file in files[table]]
        ranges = [(piece.split.name, piece.start, piece.stop) for piece in self.slices]
        return (
            digest("shards", shards, ranges, former=functools.partial(self._former, False)),
            digest("steps of shards", shards, ranges, former=functools.partial(self._former, True)),
        )

    def _former(self, steps: bool) -> str:
        """Slices were once named after their whole splits."""
        try:
            return _whole_identity(self.open(whole=True), steps)
        except Error as error:
            raise InputError(
                "The state is for other data, or from a version of tfd that needed the whole split to tell, "
                f"and that cannot be opened: {error}"
            ) from None


def _whole_identity(parts: list[Part], steps: bool) -> str:
    """Saved states have these digests: never change them."""

    def name(table: RecordTable, rows: range) -> str:
        if steps:
            return digest("steps", table.content, rows.start, rows.stop)
        whole = digest(table.content, len(table))
        return whole if rows == range(len(table)) else digest("slice", whole, rows.start, 1, len(rows))

    names = [name(part.table, part.rows) for part in parts]
    return names[0] if len(names) == 1 else digest("concat", *names)


def _rows(table: RecordTable, piece: Slice) -> list[range]:
    """Return a slice's rows. The index sorts files by name, which need not be the order of their numbers."""
    paths = table.config.paths
    if tuple(piece.split.paths) == paths or (
        piece.start == piece.stop and len(paths) == len(piece.split.paths)
    ):
        return [range(piece.start, piece.stop)]
    firsts = dict(zip(paths, table.starts().tolist(), strict=False))
    starts = [(firsts[part.path] + part.first, part.weight) for part in piece.ranges()]
    runs = [range(start, start + count) for start, count in starts if count]
    is_joined = all(run.stop == after.start for run, after in itertools.pairwise(runs))
    if runs and is_joined and len(paths) < len(piece.split.paths):
        return [range(runs[0].start, runs[-1].stop)]
    return runs
