"""`tfd show`: the first samples, read in order and without an index, as one HTML page."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import tfd
from tfd._features.columns import by_name
from tfd._features.parser import OTHER_RECORDS
from tfd._formats.sniff import compression_of
from tfd._inputs.names import format_by_name
from tfd._inputs.resolve import Files
from tfd._page import Field, PageContents, Sample, render
from tfd._storage.atomic import is_stream
from tfd._storage.local import local
from tfd._storage.outputs import writing
from tfd._storage.store import Location
from tfd._tfds.prepared import Prepared, prepared_in
from tfd._tfds.schema import describe, leaves, steps_name
from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli._records import TAR_KEY, Feature, Record

PIPES = "-", "/dev/stdout"
_DEFAULT_FILE = "tfd-show.html"
_SNIFF_BYTES = 1 << 16


def run(args: argparse.Namespace) -> None:
    path = args.output or local(_DEFAULT_FILE if sys.stdout.isatty() else "-")
    write_page(path, lambda: render(_contents(args), args.limit, console.warn))


def write_page(path: Location, make: Callable[[], bytes]) -> None:
    """Make a page and write it, unless that would replace data."""
    piped, target = path.text in PIPES, path.resolved()
    existed = not piped and not is_stream(path) and target.is_file()
    if existed and _holds_data(target):
        raise console.UsageFailure(f"{path} holds data. Give -o another name, such as page.html.")
    page = make()
    if piped:
        console.raw(page)
        return
    with writing(path, replace=existed) as file:
        file.write(page)
    console.note(f"Wrote {path}")


def _holds_data(path: Location) -> bool:
    """Return whether a file is anything but text, so that even damaged data is not replaced."""
    if not path.stat().size:
        return False
    with path.open() as file:
        head = file.read_at(0, _SNIFF_BYTES)
    return bool(format_by_name(path.name) or b"\0" in head or compression_of(head))


def tfds_directory(args: argparse.Namespace) -> Prepared | None:
    """Return the prepared TFDS directory, if that is the one path. Nothing else takes --split."""
    paths = args.paths
    if len(paths) == 1 and paths[0] is not source.STDIN and (directories := prepared_in(paths)):
        return directories[0]
    if args.split is not None:
        raise console.UsageFailure("--split is for one prepared TFDS directory")
    return None


def _contents(args: argparse.Namespace) -> PageContents:
    if prepared := tfds_directory(args):
        if args.key_feature is not None or args.on_corrupt != "raise":
            raise console.UsageFailure(
                "--key and --on-corrupt do not apply to a TFDS directory; name one split's files with a glob"
            )
        return _of_tfds(prepared, args.split)
    return _of_files(source.files_to_read(args.paths, args), args)


def _of_files(files: Files, args: argparse.Namespace) -> PageContents:
    count = len(files.paths)
    title = files.paths[0].name + (f" and {count - 1:,} more" if count > 1 else "")
    facts = [files.format.title, console.counted(count, "file")]
    key = source.key_name(files, args)

    def sample(number: int, record: Record) -> Sample:
        if record.opaque is not None and not number:
            console.note(f"The first record is not an Example. {OTHER_RECORDS}")
        return Sample(record.key(key), [each for each in _fields(record) if not each.name == key == TAR_KEY])

    return PageContents(title, facts, itertools.starmap(sample, enumerate(source.in_order(files, args))))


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


def _of_tfds(prepared: Prepared, split: str | None) -> PageContents:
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
        for name, column in by_name(columns).items():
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
