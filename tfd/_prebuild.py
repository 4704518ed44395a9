"""Builds the indexes of a dataset, or of prepared TFDS directories, ahead of their readers."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfd._features.schemaless import feature_names
from tfd._index import retention
from tfd._index.config import IndexConfig
from tfd._index.opening import publish_index
from tfd._inputs.resolve import Files, Inputs, as_list, resolve
from tfd._read.columns.building import find_column, open_column
from tfd._read.columns.pieces import publish_pieces
from tfd._read.columns.reading import Query
from tfd._read.scan.reader import missing_shard
from tfd._read.table import Access, Table
from tfd._read.tables import open_table
from tfd._storage.damage import OnCorrupt
from tfd._storage.locate import PathLike, locate_all, locate_output
from tfd._tfds.choosing import is_under
from tfd._tfds.decoding import BatchDecoder
from tfd._tfds.examples import Examples
from tfd._tfds.opening import open_split
from tfd._tfds.prepared import Prepared, prepared_in
from tfd._tfds.schema import shape_of, steps_name
from tfd._tfds.splits import Split
from tfd._tfds.step_index import step_leaves
from tfd._util.checks import at_least
from tfd._util.imports import import_late
from tfd._util.messages import warn
from tfd.errors import InputError, SchemaError


class OptionError(InputError):
    """An option does not go with another, or with the inputs. The command reports it as wrong usage."""


@dataclass(frozen=True)
class Prebuilt:
    """One index that is ready."""

    index_file: str
    paths: tuple[str, ...]
    records: int
    key: str | None  # The key feature, "__key__" for tar, or None if no record has it.
    built: bool  # False if the index was up to date.
    skipped_bytes: int  # The damage that `on_corrupt="skip"` passed over.
    pruned: tuple[str, ...]  # The files that `prune` removed.
    split: str | None = None  # For TFDS.
    steps: int | None = None  # For RLDS.


def prebuild(
    inputs: Inputs | Files,
    *,
    key: str | None = "auto",
    index_file: PathLike | None = None,
    workers: int | None = None,
    force: bool = False,
    prune: bool = False,
    on_corrupt: OnCorrupt = "raise",
    columns: Sequence[str] = (),
    lengths: Sequence[str] = (),
    ray: bool | str = False,
    fs: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Prebuilt]:
    """Build the index ahead of training, as `tfd prebuild` does. One that is up to date is left alone.

    Args:
        inputs: A file, folder, pattern, URL, or a list of them; or prepared TFDS directories.
        key: The feature that holds the keys. "auto" is "key", for the records that have it.
        index_file: Where the index goes. By default it lies beside the data.
        workers: The threads to scan with or, with `ray`, the tasks in flight.
        force: Rebuild the index and the columns even if they are up to date.
        prune: Then remove superseded indexes, and the indexes and cached columns of data that is gone.
        on_corrupt: "skip" leaves damaged records out of the index, with a warning.
        columns: Features to cache for `Dataset.column`. "json:a.b" is the item `["a", "b"]` of "json".
            For RLDS, "action" and "steps/action" both name a feature of the steps. "flac=duration" is
            a `header`.
        lengths: Features to cache for `Dataset.lengths` and `pack`. "tokens=uint16" and "json:ids"
            stand for its `dtype` and `item`, and "tokens=tensor" for a `TensorFeature`.
        ray: Scan each file as a Ray task: on the cluster at this address or, for True, as `ray.init()` does.
        fs: An fsspec file system that the inputs are on.
        storage_options: What fsspec needs to open the inputs' URLs or, if they are local, `index_file`.

    Returns:
        One entry for the dataset, or one for each split of each TFDS directory.

    Raises:
        InputError: An option is invalid, or the inputs are not shards of one format.
        CorruptDataError: A file is damaged.
        SchemaError: No record has one of the `columns` or `lengths`. The rest is built all the same.
        OSError: An input is missing, or the index cannot be written.
    """
    if workers is not None:
        at_least("workers", workers, 1)
    if prune and index_file is not None:
        raise OptionError("Pruning keeps the index that lies beside the data; leave out index_file=")
    paths = inputs.paths if isinstance(inputs, Files) else locate_all(as_list(inputs), fs, storage_options)
    if index_file is not None:
        remote = next((path for path in paths if not path.store.is_mounted), None)
        index_file = locate_output(index_file, fs, storage_options, remote)
    directories = [] if isinstance(inputs, Files) else prepared_in(paths)
    for prepared in directories:
        prepared.check()
    if directories and (key != "auto" or on_corrupt != "raise"):
        raise OptionError(
            "key= and on_corrupt= do not apply to a TFDS directory; name one split's files with a glob"
        )
    if index_file is not None and (splits := sum(len(each.splits) for each in directories)) > 1:
        raise OptionError(f"One index file cannot serve {splits} TFDS splits; leave out index_file=")

    named = feature_names(columns), feature_names(lengths)
    options: dict[str, Any] = {"index_file": index_file, "workers": workers, "on_corrupt": on_corrupt}
    absent: dict[Prepared | None, list[set[str]]] = {}  # For each dataset, what each of its splits lacks.

    def build(files: Files, prepared: Prepared | None = None, split: Split | None = None) -> Prebuilt:
        config, steps, lacks = IndexConfig.of(files, key, **options), None, set()
        index, where, built = publish_index(config, force, scanner)
        skipped, found_key = index.count_skipped(config.texts), index.key_name(config)
        records = index.tables[files.format.table_prefix()]["rows"]
        if key not in (None, "auto") and found_key is None and records:
            warn(
                f"no record has the feature '{key}', so this index serves reads by position only; "
                "'tfd list' shows the features"
            )
        if prepared and split:
            table, schema = open_split(split, Access(), **options), prepared.schema
            examples = Examples(table, list(range(len(split.paths))), BatchDecoder(schema), schema, schema)
            if step_leaves(schema or {}, steps_name(schema)):
                (step_index := examples.step_index()).publish()
                steps = int(step_index.starts[-1])
            lacks = _cache(table, _queries(table, *named, examples), force, examples)
        elif any(named):
            lacks = _cache(plain := open_table(config, Access()), _queries(plain, *named), force)
        if records:
            absent.setdefault(prepared, []).append(lacks)
        # Pruning comes last, so that new columns can reuse what is still right in the old ones.
        pruned = tuple(retention.prune(config, index.path)) if prune else ()
        name = split.name if split else None
        return Prebuilt(where, config.texts, records, found_key, built, skipped.bytes, pruned, name, steps)

    with contextlib.ExitStack() as stack:
        scanner = None
        if ray:
            cluster = import_late("tfd._ray").Cluster(None if ray is True else ray, workers)
            scanner = stack.enter_context(cluster).scan
        if directories:
            ready = [
                build(_files_of(split), each, split) for each in directories for split in each.splits.values()
            ]
        else:
            ready = [build(inputs if isinstance(inputs, Files) else resolve(paths))]
    for dataset, lacking in absent.items():
        if labels := " or ".join(sorted(set.intersection(*lacking))):
            where, command = (f" of {dataset.directory}", "info") if dataset else ("", "list")
            raise SchemaError(f"No record{where} has {labels}. 'tfd {command}' shows the features.")
    return ready


def _queries(
    table: Table, columns: list[str], lengths: list[str], examples: Examples | None = None
) -> list[Query]:
    """List the cached columns that serve readers of these features."""
    own = (table.fields(0) or []) if len(table) and (columns or lengths) else []
    queries = [Query.of(text, own) for text in columns]
    for query in (_lengths(text, own) for text in lengths):
        is_array = f".{query.name}".endswith("npy" if table.config.format.fields_are_files else ".npy")
        queries += [query, query._replace(dtype="npy")] if is_array and query.counts_stored else [query]
    if examples is None:
        return queries
    stored, prefix = [], f"{steps_name(examples.decoder.schema)}/"
    for query in queries:
        leaf = examples.leaves.get(prefix + query.name)
        if leaf is None or query.name in examples.leaves:
            stored += examples.stored_as(query)
        if leaf is not None and (query.measure == "values" or shape_of(leaf)[1:2] == (None,)):
            stored += examples.stored_as(Query(leaf.key))
    return stored


def _lengths(text: str, features: list[str]) -> Query:
    """Read the name of a column, which may end in =DTYPE."""
    text, _, dtype = (text, "", "") if text in features else text.partition("=")
    try:
        kind = dtype if dtype in ("", "json", "npy", "tensor") else np.dtype(dtype).str
    except TypeError:
        raise OptionError(f"{dtype!r} is not a dtype, such as uint16, json or tensor") from None
    return Query.of(text, features)._replace(measure="lengths", dtype=kind or None)


def _cache(table: Table, queries: list[Query], force: bool, examples: Examples | None = None) -> set[str]:
    """Build columns in one pass, and publish them with the JSON fields that were kept for further items.

    Returns the labels of those that no record has, unless a TFDS schema lists them.
    """
    scanner = examples.scanner if examples else lambda queries: None
    absent, listed = set(), examples.leaves if examples else ()
    for query in queries:
        column = open_column(table, query, queries, scanner, force and query is queries[0])
        is_listed = not query.item and any(is_under(query.name, key) for key in listed)
        if len(column.absent) == len(table) and not is_listed:
            absent.add(query.label)
    for query in dict.fromkeys([*queries, *(Query(query.name) for query in queries if query.item)]):
        find_column(table, query, publish=True)
        if query.measure == "lengths" and examples is None:
            publish_pieces(table, query)
    return absent


def _files_of(split: Split) -> Files:
    for path in split.paths:
        if path.store.is_mounted and path.kind() is None:
            raise missing_shard(path)
    return resolve(split.paths)
