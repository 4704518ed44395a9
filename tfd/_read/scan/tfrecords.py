"""Batches of parsed TFRecord records, in order."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfd import _core
from tfd._compression.codecs import compression_name
from tfd._features.nested import Nested, to_columns
from tfd._features.parser import Parser
from tfd._features.schemaless import infer
from tfd._features.specs import FixedLenFeature, Spec
from tfd._formats import TFRECORD
from tfd._index.config import IndexConfig
from tfd._index.neighbours import emptied_shards
from tfd._inputs.resolve import Inputs, resolve
from tfd._read.scan.base import MAX_THREADS, Scan, checked_threads, pyarrow
from tfd._read.scan.planning import FileRange, Shard, plan_by_size
from tfd._read.scan.reader import Piece, RangeReader, Unparsed
from tfd._read.table import Access
from tfd._read.tables import RecordTable
from tfd._storage.damage import OnCorrupt, Shortfall, Skipped
from tfd._util.checks import at_least, check_choice
from tfd._util.lazy import cached_property
from tfd._util.machine import cpu_share
from tfd.errors import Error, SchemaError

# The values of records this large are copied on the threads. Smaller ones are made where they are used.
_LARGE_RECORD = 4096
_INFERENCE_FILES = 8
_INFERENCE_BYTES = 64 << 20


@dataclass(repr=False, eq=False)
class TFRecordScan(Scan):
    """What `read_tfrecords` returns. `skipped` counts the damage passed over in the latest pass."""

    _parser: Parser
    _prefetch: int
    _path_column: str | None
    _copy: bool
    _on_corrupt: OnCorrupt
    skipped: Skipped = field(default_factory=Skipped)
    _arrow_nulls: bool = False
    _emptied: Sequence[Shortfall] = ()

    def _parser_for(self, arrow: bool) -> Parser:
        return self._arrow_parser if arrow else self._parser

    @cached_property
    def _arrow_parser(self) -> Parser:
        """Arrow batches have one schema, so the first batch decides which names are feature lists."""
        parser = self._parser
        if self._arrow_nulls:
            parser = Parser(parser.specs, listed=frozenset(), nulls=True)
        if all(isinstance(spec, FixedLenFeature) for spec in parser.specs.values()):
            return parser
        reader = self._reader._replace(verify=True, on_damage=lambda _: None)
        with contextlib.suppress(Error, OSError):  # The scan itself will report it.
            for part in (part for shard in self._shards for part in shard.ranges):
                if part.path.is_pipe():
                    break  # A pipe can be read only once.
                with contextlib.closing(reader.batches(Shard((part,)))) as batches:
                    for batch in batches:
                        return parser.resolve_lists(batch.records, parser.kernel.parse([batch.records])[0])[0]
        return parser

    def _start_pass(self) -> tuple[RangeReader, int, int]:
        self.skipped = Skipped()
        for loss in self._emptied:
            self.skipped.count(loss)
        on_damage = self.skipped.count if self._on_corrupt == "skip" else None
        # The caller's thread has work too: it makes the batches' Python objects.
        readers = parsers = self._threads or max(1, min(cpu_share() - 1, MAX_THREADS))
        if parsers == 1 and not self._prefetch:
            readers = parsers = 0
        elif parsers == 1 and self._threads is None and self._prefetch == 1:
            # With two CPUs, a third thread costs more in hand-overs than it saves. Views need no copying,
            # which frees the caller's CPU for reading.
            readers, parsers = 1 if self._copy else cpu_share(), 0
        return (
            self._reader._replace(threads=readers, on_damage=on_damage),
            parsers,
            parsers + 1 + self._prefetch,
        )

    def _render(self, batch: Unparsed, arrow: bool) -> Any:
        return self._finish(batch, self._parser_for(arrow).kernel.parse([batch.records])[0], arrow)

    def _render_group(self, group: list[Unparsed], arrow: bool) -> Iterator[Any]:
        results = self._parser_for(arrow).kernel.parse([batch.records for batch in group])
        for batch, parsed in zip(group, results, strict=True):
            if (arrow or batch.records.size > _LARGE_RECORD * parsed.count) and parsed.failure is None:
                yield self._finish(batch, parsed, arrow)
            else:
                yield functools.partial(self._finish, batch, parsed, arrow)

    def _finish(self, batch: Unparsed, parsed: _core.Parsed, arrow: bool) -> Any:
        bytes_as = "binary" if arrow else "bytes" if self._copy else "views"
        parser, parsed = (
            (self._arrow_parser, parsed) if arrow else self._parser.resolve_lists(batch.records, parsed)
        )
        features = parser.finish(parsed, batch.describe, bytes_as)[0]
        if arrow:
            return self._record_batch(features, batch.pieces)
        columns = to_columns(features)
        if self._path_column is not None:
            paths = columns[self._path_column] = np.empty(parsed.count, object)
            start = 0
            for piece in batch.pieces:
                paths[start : start + len(piece.spans)].fill(piece.path)
                start += len(piece.spans)
        return columns

    def _record_batch(self, features: dict[str, Nested], pieces: list[Piece]) -> Any:
        pa = pyarrow()
        arrays = {name: nested.arrow(pa) for name, nested in features.items()}
        if self._path_column is not None:
            texts = [piece.path.encode(errors="backslashreplace") for piece in pieces]
            counts = [len(piece.spans) for piece in pieces]
            offsets = np.cumsum(np.repeat([0, *map(len, texts)], [1, *counts]))
            data = b"".join([text * count for text, count in zip(texts, counts, strict=True)])
            arrays[self._path_column] = Nested((offsets, data), []).arrow(pa).view(pa.string())
        return pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays))

    def __repr__(self) -> str:
        return f"<TFRecordScan: {len(self._shards)} shards, features {list(self._parser.specs)}>"


def read_tfrecords(
    inputs: Inputs,
    *,
    features: Mapping[str, Any],
    fs: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    recursive: bool = False,
    target_shard_bytes: int = 128 * 1024 * 1024,
    num_shards: int | None = None,
    batch_size: int = 1024,
    compression: str | None = "auto",
    num_parallel_calls: int | None = None,
    prefetch: int | None = 1,
    file_path_column: str | None = "file_path",
    split_files: bool = False,
    copy: bool = True,
    verify: bool = True,
    on_corrupt: OnCorrupt = "raise",
    arrow_nulls: bool = False,
) -> TFRecordScan:
    """Scan TFRecord files in order, as batches of columns. Threads never change the order.

    Args:
        features: A dict from names to specs such as `FixedLenFeature`.
        fs: An fsspec file system that the inputs are on.
        storage_options: What fsspec needs to open the inputs' URLs.
        recursive: Whether a folder includes the folders below it.
        target_shard_bytes: Whole files are packed into shards of about this stored size.
        num_shards: If positive, the most shards to make, in place of that.
        batch_size: A batch may span files, but not shards.
        compression: "auto" goes by each file's content. None, "gzip" or "zlib" insist on that.
        num_parallel_calls: The threads that read and parse. By default all CPUs but one, up to 8.
        prefetch: How much more to prepare than keeps the threads busy, in batches or 2 MB groups of them.
        file_path_column: A column of each record's file. None omits it, and a feature of that name wins.
        split_files: Use the index, building it if need be, to split large plain files among shards.
        copy: False gives bytes values as read-only memoryviews.
        verify: Check each record's CRC.
        on_corrupt: "skip" passes over damage with a warning, and counts it in `.skipped`.
        arrow_nulls: In Arrow output, a feature that a record lacks is null, whatever its spec or default.

    Returns:
        A scan. Iterating it gives dicts of columns, and raises CorruptDataError at a damaged record, or
        SchemaError at one that does not match `features`.

    Raises:
        InputError: An argument is invalid, or the inputs are not TFRecord files.
    """
    compression = compression_name(compression)
    check_choice("on_corrupt", on_corrupt, "raise", "skip")
    parser = Parser(features, listed=frozenset())
    if not parser.specs:
        raise SchemaError("features is empty. tfd.infer_features(inputs) makes a spec from the data.")
    batch_size = at_least("batch_size", batch_size, 1)
    threads = checked_threads(num_parallel_calls)
    ahead = 1 if prefetch == -1 else at_least("prefetch", prefetch or 0, 0)
    target = at_least("target_shard_bytes", target_shard_bytes, 1)
    count = None if num_shards is None or num_shards <= 0 else operator.index(num_shards)
    files = resolve(
        inputs, TFRECORD, recursive=recursive, one_split=True, fs=fs, storage_options=storage_options
    )

    def index() -> RecordTable:
        return RecordTable(IndexConfig.of(files, on_corrupt=on_corrupt), Access())

    shards = plan_by_size(files.paths, target, count, index if split_files else None)
    emptied = emptied_shards(IndexConfig.of(files))
    if emptied and on_corrupt == "raise":
        raise emptied[0].error()
    reader = RangeReader(batch_size, compression, verify=verify)
    path_column = None if file_path_column in parser.specs else file_path_column
    return TFRecordScan(
        shards,
        reader,
        threads,
        parser,
        ahead,
        path_column,
        copy,
        on_corrupt,
        _arrow_nulls=arrow_nulls,
        _emptied=emptied,
    )


def infer_features(
    inputs: Inputs,
    *,
    records: int = 1024,
    feature_lists: bool = False,
    fs: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    on_corrupt: OnCorrupt = "raise",
    arrow_nulls: bool = False,
) -> dict[str, Spec]:
    """Return a spec for `features=`, from about `records` records at the starts of a few files.

    A feature with the same number of values in all of them is a FixedLenFeature, and any other a
    VarLenFeature. With `feature_lists`, the spec is for a SequenceExample's `sequence_features=`.
    With `arrow_nulls`, it is for a scan with that option: records that lack a feature do not count.
    The other arguments, and the errors, are those of `read_tfrecords`.
    """
    check_choice("on_corrupt", on_corrupt, "raise", "skip")
    paths = resolve(inputs, TFRECORD, fs=fs, storage_options=storage_options).paths
    left, files = at_least("records", records, 1), min(len(paths), _INFERENCE_FILES)
    step = len(paths) // files
    reader = RangeReader(1, on_damage=Skipped().count if on_corrupt == "skip" else None)
    pieces: list[Piece] = []
    # Files from all over the list come first; the rest are there in case those are empty.
    for number, path in enumerate(dict.fromkeys([*paths[: step * files : step], *paths])):
        if number >= files and pieces:
            break
        wanted, size = -(-left // max(1, files - number)), 0
        with contextlib.closing(reader.batches(Shard((FileRange(path, 0),)))) as batches:
            while wanted and size < _INFERENCE_BYTES // files and (batch := next(batches, None)):
                pieces += batch.pieces
                wanted, left, size = wanted - 1, left - 1, size + batch.records.size
    sample = Unparsed.of(pieces)
    return infer(sample.records, feature_lists, sample.describe, arrow_nulls)
