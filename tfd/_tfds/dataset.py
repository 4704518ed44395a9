"""A prepared directory's examples by position."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._index.request import Build, Request
from tfd._inputs.resolve import Files
from tfd._read.scan.reader import miscount, missing_shard
from tfd._read.table import Access, IoMode
from tfd._read.tables import RecordTable
from tfd._read.views.combining import Concatenated
from tfd._read.views.files import FileNode
from tfd._read.views.node import EpochSeed, Node
from tfd._read.views.selection import Sliced
from tfd._storage.locate import PathLike, locate_absolute
from tfd._tfds.choosing import as_image_file, selected, undecoded
from tfd._tfds.decoding import BatchDecoder, split_rows
from tfd._tfds.prepared import Prepared
from tfd._tfds.schema import Schema, class_names, rewritten
from tfd._tfds.splits import Slice, Split
from tfd._tfds.step_index import StepIndex
from tfd._tfds.steps import StepNode, Windows
from tfd.dataset import Dataset
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.views.node import Positions


class ExampleNode(FileNode):
    table: RecordTable

    def __init__(self, table: RecordTable, decoder: BatchDecoder) -> None:
        super().__init__(table, "auto", None, True)
        self.decoder = decoder

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        return self.decoder.columns(*self.table.batch(positions))

    sample = Node.sample

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        return split_rows(self.batch(positions, epoch_seed), len(positions))

    def holds_list(self, name: str) -> bool:
        return any(leaf.key == name and leaf.outer for leaf in self.decoder.leaves)

    def undecoded(self, names: set[str]) -> Node:
        if self.decoder.schema is None:
            return self
        schema = rewritten(
            self.decoder.schema, lambda path, f: as_image_file(f) if "/".join(path) in names else f
        )
        return ExampleNode(self.table, BatchDecoder(schema))


def open_split(split: Split, access: Access, **options: Any) -> RecordTable:
    """Open a split's index, and check that its files hold what the metadata says."""
    try:
        table = RecordTable(Request.of(Files(split.paths, "tfrecord"), **options), access)
    except FileNotFoundError as error:
        if error.filename not in map(str, split.paths):
            raise
        raise missing_shard(error.filename) from None
    counts = dict(zip(table.request.paths, np.diff(table.starts()), strict=True))
    for path, listed in zip(split.paths, split.lengths, strict=True):
        if counts[path] != listed:
            raise miscount(path, int(counts[path]), listed)
    return table


def _joined(nodes: list[Node]) -> Node:
    return nodes[0] if len(nodes) == 1 else Concatenated(nodes)


class TFDSDataset(Dataset):
    """The examples of a prepared TFDS directory, in file order, decoded and nested as its schema is.

    Args:
        directory: The folder of one version, with its dataset_info.json; a path or a URL.
        split: A name, or slices such as "train[:10%]+test". Each split has an index of its own.
        features: The paths to read, such as ["image", "steps/action"]. By default, all.
        decoders: `SkipDecoding()` for the features to give as stored, by path or nested as the schema is.

    The other arguments are those of `Dataset`. `index_file` suits a selection from one split only.

    Raises:
        InputError: The directory is not a prepared dataset, or lacks the split or one of its files.
        SchemaError: A feature is unknown, or features.json cannot be read.
        CorruptDataError: A file is damaged, or does not hold as many examples as the metadata lists.
    """

    def __init__(
        self,
        directory: PathLike,
        split: str = "train",
        features: Any = None,
        decoders: Any = None,
        *,
        index_file: PathLike | None = None,
        io: IoMode = "auto",
        verify: bool = True,
        build: Build = "auto",
        check_fresh: bool = True,
        max_workers: int | None = None,
        fs: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        prepared = Prepared(locate_absolute(directory, fs, storage_options))
        self._stored_schema = prepared.schema
        self._schema = chosen_schema(prepared, features, decoders)
        slices = prepared.select(split)
        splits = {part.split.name: part.split for part in slices}
        if index_file is not None and len(splits) > 1:
            raise SchemaError(
                f"{prepared.directory}, split {split!r}: one index_file cannot serve several splits. "
                "Use concat."
            )
        options = {
            "index_file": index_file,
            "build": build,
            "check_fresh": check_fresh,
            "workers": max_workers,
        }
        tables = {name: open_split(split, Access(io, verify), **options) for name, split in splits.items()}
        pieces = [(tables[piece.split.name], piece) for piece in slices]
        self._parts = [(table, rows) for table, piece in pieces for rows in _row_ranges(table, piece)]
        decoder = BatchDecoder(self._schema)
        self._node = _joined([Sliced(ExampleNode(table, decoder), rows) for table, rows in self._parts])

    @property
    def class_names(self) -> dict[str, list[str]]:
        """For the path of each ClassLabel whose names were saved, the names in order of label."""
        return class_names(self._schema)

    def steps(self, offsets: Mapping[str, int | Iterable[int]] | None = None) -> Dataset:
        """Return a Dataset with a sample for each RLDS step, which reads and decodes only what it needs.

        `offsets` maps a path within the steps to the steps to take, counted from the sample's own: a list
        gives a time axis, and a number none. By default it is every feature at 0. At an episode's ends the
        edge is repeated, and `sample["__valid__"][path]` is false there. `sample["__episode__"]` is the
        episode's position in this dataset, and `sample["__step__"]` the step's in its episode.

        The first call scans the split once for where each step's values are, and keeps that by the index.
        Raises SchemaError if the dataset has no steps, or `offsets` names no feature of them.
        """
        if self._stored_schema is None or self._schema is None:
            raise SchemaError("Steps cannot be told apart without features.json. Restore that file.")
        windows = Windows(self._schema, offsets)
        indexes = {table: StepIndex(table, self._stored_schema, windows.name) for table in dict(self._parts)}
        nodes: list[Node] = []
        first = 0
        for table, rows in self._parts:
            nodes.append(StepNode(indexes[table], windows, rows, first))
            first += len(rows)
        return self._of(_joined(nodes))


def chosen_schema(prepared: Prepared, features: Any, decoders: Any) -> Schema | None:
    if prepared.schema is not None:
        return selected(undecoded(prepared.schema, decoders), features)
    if features is not None:
        raise SchemaError(
            f"{prepared.directory} has no features.json to choose from. Read it with tfd.Dataset."
        )
    return None


def _row_ranges(table: RecordTable, piece: Slice) -> list[range]:
    """Return a slice's rows. The index sorts files by name, which need not be the order of their numbers."""
    if tuple(piece.split.paths) == table.request.paths or piece.start == piece.stop:
        return [range(piece.start, piece.stop)]
    firsts = dict(zip(table.request.paths, table.starts().tolist(), strict=False))
    starts = [(firsts[part.path] + part.first, part.weight) for part in piece.ranges()]
    return [range(start, start + count) for start, count in starts if count]
