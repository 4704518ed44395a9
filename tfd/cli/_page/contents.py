"""The samples that go on the page, read in order and without an index."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import tfd
from tfd._inputs.resolve import Files
from tfd._tfds.prepared import Prepared
from tfd._tfds.schema import describe, leaves, steps_name
from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli._records import TAR_KEY, Feature, Record


class Field(NamedTuple):
    name: str
    type: str
    value: Any  # as `cells.cell` takes it
    class_names: Sequence[str] = ()


class Sample(NamedTuple):
    key: str | None
    fields: list[Field]


class PageContents(NamedTuple):
    title: str
    facts: list[str]
    samples: Iterator[Sample]


def of_files(files: Files, args: argparse.Namespace) -> PageContents:
    count = len(files.paths)
    title = files.paths[0].name + (f" and {count - 1:,} more" if count > 1 else "")
    facts = [source.FORMAT_NAMES[files.format], console.counted(count, "file")]
    key = source.key_name(files, args)
    samples = (
        Sample(record.key(key), [field for field in _fields(record) if not field.name == key == TAR_KEY])
        for record in source.in_order(files, args)
    )
    return PageContents(title, facts, samples)


def _values(feature: Feature) -> Any:
    kind, values = feature
    return values if kind in (None, "bytes") else np.array(values, "float32" if kind == "float" else "int64")


def _fields(record: Record) -> Iterator[Field]:
    if record.opaque is not None:
        yield Field("(record)", "bytes, not an Example", record.opaque)
    for name, feature in sorted(record.features.items()):
        yield Field(name, feature[0] or "no type", _values(feature))
    for name, steps in sorted(record.feature_lists.items()):
        kinds = "/".join(sorted({kind for kind, _ in steps if kind})) or "no type"
        yield Field(name, f"sequence of {kinds}", [_values(step) for step in steps])


def of_tfds(prepared: Prepared, split: str | None) -> PageContents:
    if split is None:
        split = "train" if "train" in prepared.splits else next(iter(prepared.splits), "train")
    known = {} if prepared.schema is None else {leaf.key: leaf for leaf in leaves(prepared.schema)}
    # Only the few frames that are shown get decoded, and none needs Pillow.
    images = {key: tfd.SkipDecoding() for key, leaf in known.items() if leaf.feature.encoding == "image"}
    scan = tfd.read_tfds(
        prepared.directory, split=split, batch_size=1, decoders=images or None, num_parallel_calls=1
    )
    episodic = steps_name(prepared.schema) is not None

    def sample(columns: Mapping[str, Any]) -> Sample:
        fields = []
        for name, column in _flat(columns):
            leaf = known.get(name)
            kind, names = ("as stored", None) if leaf is None else (describe(leaf), leaf.feature.names)
            fields.append(Field(name, kind, column if episodic else column[0], names or ()))
        return Sample(None, fields)

    title = "/".join(filter(None, [prepared.name, prepared.config]))
    counted = console.counted(scan.num_examples, "episode" if episodic else "example")
    facts = ["TFDS (RLDS)" if episodic else "TFDS", f"split {split}", counted]
    return PageContents(
        f"{title}:{prepared.version}" if prepared.version else title, facts, map(sample, scan)
    )


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in tree.items():
        yield from _flat(child, f"{prefix}{name}/") if isinstance(child, dict) else [(prefix + name, child)]
