"""`tfd info`: what the index or a TFDS directory's metadata says about a dataset, and its schema."""

from __future__ import annotations

import argparse
import contextlib
import json
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

import tfd
from tfd._features.parser import OTHER_RECORDS
from tfd._formats import TFRECORD, Format
from tfd._formats.sniff import sniff
from tfd._index.config import IndexConfig
from tfd._inputs.resolve import Files, resolve
from tfd._read.table import Access, Table
from tfd._read.tables import TarTable, open_table
from tfd._storage.damage import IncompleteError
from tfd._storage.store import Location
from tfd._tfds.prepared import INFO_FILE, Prepared, prepared_in
from tfd._tfds.schema import Leaf, describe, leaves, steps_name
from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli._records import from_payload
from tfd.errors import InputError

_TAR_SAMPLES = 100


def run(args: argparse.Namespace) -> None:
    if len(args.paths) == 1 and (directories := prepared_in(args.paths)):
        directories[0].check()
        facts, rows = _tfds_facts(directories[0]), _tfds_rows
    else:
        files = resolve(source.data_paths(args.paths), strict=False)
        source.check_options(files, args)
        with contextlib.closing(_open(files, args)) as table:
            facts, rows = _facts(table), partial(_rows, files.format)
            if args.key_feature not in (None, "auto") and facts["key"] is None and len(table):
                raise table.missing_key_error(0, "Name one of them with --key.")
            facts |= _contents(table, files, args)
    if args.json:
        print(json.dumps(facts, indent=2))
        return
    for label, value in rows(facts):
        console.line(f"{label and label + ':':<13}{value}")


def _open(files: Files, args: argparse.Namespace) -> Table:
    access = Access(key_rule=source.key_rule(args))
    try:
        return open_table(IndexConfig.of(files, **source.index_options(args)), access)
    except IncompleteError:  # Count what is left, with a warning. The index goes on refusing other readers.
        args.on_corrupt = "skip"
        return open_table(IndexConfig.of(files, **source.index_options(args)), access)


def _facts(table: Table) -> dict[str, Any]:
    counts, index = np.diff(table.starts()).tolist(), table.index
    by_rule = {prefix[:-1]: each["rows"] for prefix, each in index.tables.items()}
    return {
        "format": index.format,
        "records": len(table),
        **({"records_by_key_rule": by_rule} if len(set(by_rule.values())) > 1 else {}),
        "data_bytes": int(index.shards["size"].sum()),
        "skipped_bytes": table.skipped.bytes,
        "key": index.key_name(table.config),
        "distinct_keys": table.counts["distinct"],
        "index_file": index.path,
        "index_bytes": index.size,
        "files": [
            {"path": path.text, "records": records, "compression": sniff(path).compression}
            for path, records in zip(table.config.paths, counts, strict=True)
        ],
    }


def _rows(format: Format, facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    files = facts["files"]
    counts = [file["records"] for file in files]
    yield "Format", format.title
    yield "Compression", ", ".join(sorted({file["compression"] or "none" for file in files}))
    yield "Files", f"{len(files):,}"
    yield "Size", _size(facts["data_bytes"])
    spread = f" ({min(counts):,} to {max(counts):,} in a file)" if len(set(counts)) > 1 else ""
    yield "Records", f"{facts['records']:,}{spread}"
    if by_rule := facts.get("records_by_key_rule"):
        yield "Key rules", f"{by_rule['last_dot']:,} records by last_dot, as this command reads by default"
        yield "", f"{by_rule['first_dot']:,} by first_dot, as tfd.Dataset and tfd.wds do"
    if facts["skipped_bytes"]:
        yield "Skipped", f"{_size(facts['skipped_bytes'])} of damaged data"
    if format.own_key:
        yield "Keys", f"{facts['distinct_keys']:,} distinct, from the members' names"
    elif facts["key"] is None:
        yield "Keys", "none" if facts["other_records"] else "none (name their feature with --key)"
    else:
        yield "Keys", f"{facts['distinct_keys']:,} distinct, in feature '{facts['key']}'"
    yield "Index", f"{facts['index_file']} ({_size(facts['index_bytes'])})"
    if facts["other_records"]:
        yield "Features", "none: the first record is not an Example or a SequenceExample"
        yield "", OTHER_RECORDS
    schema = facts["schema"] or {}
    if schema.get("fields"):
        yield "Fields", ", ".join(schema["fields"])
    for label, part in ("Features", "features"), ("Lists", "feature_lists"):
        yield from _table(label, {name: _type(feature) for name, feature in schema.get(part, {}).items()})
    if any(schema.values()):
        yield "", "(from the first records; `tfd stats` reads them all)"


def _type(feature: Mapping[str, Any]) -> str:
    shape = "[variable]" if feature["shape"] is None else feature["shape"] or ""
    return f"{feature['dtype']}{shape}"


def _table(label: str, texts: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield rows of aligned names and texts. Only the first has the label."""
    width = max((len(console.shown(name)) for name in texts), default=0)
    for number, (name, text) in enumerate(texts.items()):
        yield "" if number else label, f"{console.shown(name):<{width}}  {text}"


def _tfds_rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Format", "TFDS (RLDS)" if facts["steps"] else "TFDS"
    yield "Dataset", "/".join(filter(None, [facts["name"], facts["config"]])) + f":{facts['version']}"
    splits = {}
    for name, split in facts["splits"].items():
        examples = console.counted(split["records"], "episode" if facts["steps"] else "example")
        size = f", {_size(split['data_bytes'])}" if split["data_bytes"] else ""
        splits[name] = f"{examples} in {console.counted(len(split['files']), 'file')}{size}"
    features = {key: feature["description"] for key, feature in (facts["schema"] or {}).items()}
    yield from _table("Splits", splits)
    yield from _table("Schema", features)


def _size(count: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count} bytes"


def _contents(table: Table, files: Files, args: argparse.Namespace) -> dict[str, Any]:
    """Return the schema that the first records suggest, if any, and whether they are not Examples at all."""
    schema: dict[str, Any] | None = None
    if isinstance(table, TarTable):  # From the index alone, so that no member is read or inflated.
        first_samples = range(min(_TAR_SAMPLES, len(table)))
        schema = {"fields": sorted({name for at in first_samples for name in table.reader.places(at)})}
        return {"schema": schema, "other_records": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tfd.DataWarning)  # Opening the index has told of the damage.
        first = next(iter(tfd.read_records(files.paths, on_corrupt=args.on_corrupt)), None)
        if first is None or from_payload(first).opaque is not None:
            return {"schema": None, "other_records": first is not None}
        specs = partial(tfd.infer_features, files.paths, on_corrupt=args.on_corrupt)
        try:
            schema = {"features": _described(specs()), "feature_lists": _described(specs(feature_lists=True))}
        except tfd.SchemaError as error:
            console.warn(f"the first records have no common schema: {error}")
    return {"schema": schema, "other_records": False}


def _described(specs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: {
            "dtype": spec.dtype,
            "shape": None if isinstance(spec, tfd.VarLenFeature) else list(spec.shape),
        }
        for name, spec in sorted(specs.items())
    }


def _tfds_feature(leaf: Leaf) -> dict[str, Any]:
    feature, known = leaf.feature, leaf.feature.encoding != "stored"
    return {
        "class": feature.kind,
        "dtype": feature.dtype if known else None,
        "shape": feature.shape if known else None,
        "within": [{"class": outer.kind, "length": outer.length} for outer in leaf.outer],
        "num_classes": feature.num_classes,
        "class_names": feature.names,
        "description": describe(leaf),
    }


def _warn_of_missing(prepared: Prepared) -> None:
    present: set[Location] = set()
    with contextlib.suppress(InputError, OSError):
        present.update(
            resolve(prepared.directory, TFRECORD, check_content=False, mixed=True, quiet=True).paths
        )
    unlisted = [path for split in prepared.splits.values() for path in split.paths if path not in present]
    # A web server may not list its folders, and a template may put the shards in a subfolder.
    with contextlib.suppress(OSError):
        if unlisted and not unlisted[0].is_file():
            more = f", and so are {len(unlisted) - 1:,} more" if len(unlisted) > 1 else ""
            console.warn(
                f"{unlisted[0]} is missing{more}. The counts are from {INFO_FILE}; copy the shards too"
            )


def _tfds_facts(prepared: Prepared) -> dict[str, Any]:
    """Return what the metadata says, with a warning if the shards that it describes are missing."""
    _warn_of_missing(prepared)
    splits, schema = prepared.splits.values(), prepared.schema
    return {
        "format": "tfds",
        "name": prepared.name,
        "config": prepared.config,
        "version": prepared.version,
        "records": sum(split.examples for split in splits),
        "splits": {
            split.name: {
                "records": split.examples,
                "data_bytes": split.size,
                "files": [
                    {"path": str(path), "records": records}
                    for path, records in zip(split.paths, split.lengths, strict=True)
                ],
            }
            for split in splits
        },
        "steps": steps_name(schema),
        "schema": None if schema is None else {leaf.key: _tfds_feature(leaf) for leaf in leaves(schema)},
    }
