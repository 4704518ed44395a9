"""What the subcommands learn from a prepared TFDS directory's metadata."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Sequence
from typing import Any

from tfd._inputs.resolve import resolve
from tfd._storage.store import Location
from tfd._tfds.prepared import INFO_FILE, Prepared, prepared_in
from tfd._tfds.schema import Leaf, describe, leaves, steps_name
from tfd._tools.report import Problem
from tfd.cli import _console as console
from tfd.errors import Error, InputError


def check_options(args: argparse.Namespace) -> None:
    if args.key_feature is not None or args.on_corrupt != "raise":
        raise console.UsageFailure(
            "--key and --on-corrupt do not apply to a TFDS directory; name one split's files with a glob"
        )


def shortfalls(words: Sequence[Location], records: int) -> list[Problem]:
    """Return the problems of prepared directories that hold fewer `records` than their metadata lists."""
    try:
        directories = prepared_in(words)
    except Error as error:
        console.warn(f"the counts of records are not checked: {error}")
        return []
    splits = [split for prepared in directories for split in prepared.splits.values()]
    listed = sum(split.examples for split in splits)
    if records >= listed:
        return []
    facts = f"{INFO_FILE} lists {listed:,} records in all, and there are {records:,}. Copy the dataset again"
    shards = (path for split in splits for path, n in zip(split.paths, split.lengths, strict=True) if n)
    gone = [path for path in shards if not path.is_file() or not path.stat().size]
    problems = [Problem(str(path), None, None, f"the shard is missing or empty: {facts}") for path in gone]
    return problems or [Problem(str(words[0]), None, None, f"a shard has been cut: {facts}")]


def _feature(leaf: Leaf) -> dict[str, Any]:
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
            resolve(prepared.directory, "tfrecord", check_content=False, mixed=True, quiet=True).paths
        )
    unlisted = [path for split in prepared.splits.values() for path in split.paths if path not in present]
    # A web server may not list its folders, and a template may put the shards in a subfolder.
    with contextlib.suppress(OSError):
        if unlisted and not unlisted[0].is_file():
            more = f", and so are {len(unlisted) - 1:,} more" if len(unlisted) > 1 else ""
            console.warn(
                f"{unlisted[0]} is missing{more}. The counts are from {INFO_FILE}; copy the shards too"
            )


def facts(prepared: Prepared) -> dict[str, Any]:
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
        "schema": None if schema is None else {leaf.key: _feature(leaf) for leaf in leaves(schema)},
    }
