"""`tfd extract`, `tfd get` and `tfd keys`: the commands that use the keys in an index."""

from __future__ import annotations

import argparse
import hashlib
import os
import re
import sys
from collections.abc import Iterable

from tfd._inputs.resolve import resolve
from tfd._read.table import Table
from tfd._storage.atomic import AtomicFile
from tfd._storage.local import local
from tfd._storage.locate import locate
from tfd._storage.outputs import back_up
from tfd._storage.store import Location
from tfd._storage.urls import is_http, is_url
from tfd._util.images import image_format
from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli._records import Feature, Record, as_text
from tfd.errors import InputError

_UNSAFE_IN_NAME = re.compile(r"[/\\\x00-\x1f\x7f-\x9f\udc80-\udcff]|^\.(?=\.?/)")
_LONGEST_STEM = 245  # bytes; file systems allow 255 with the extension


def run_extract(args: argparse.Namespace) -> None:
    with source.keyed_reader(args.paths, args) as reader:
        record = source.look_up(reader, args.key)
    if record is None:
        raise console.Failure(f"Record with key '{args.key}' not found.")
    if record.opaque is not None:
        console.line(f"The record ({len(record.opaque)} bytes) is not an Example or a SequenceExample.")

    display = _Display(args.key, args.output_dir)
    for name, feature in record.features.items():
        display.feature(name, feature)
    for name, steps in record.feature_lists.items():
        if not steps:
            display.feature(name, (None, ()))
        for step, feature in enumerate(steps):
            display.feature(name, feature, step)


def run_get(args: argparse.Namespace) -> None:
    *others, spec = args.specs
    path, address = _split_path(spec, args)
    # A shell turns `s-{0..3}:KEY:FEATURE` into four words that all end alike.
    paths = [other.removesuffix(f":{address}") for other in others] + [path]
    with source.keyed_reader(source.locate_inputs(args, paths), args) as reader:
        key, name, record = _split_key(reader, address)

    filled = [(step, feature) for step, feature in _steps(record, name) if feature[1]]
    if not filled:
        raise console.Failure(f"Feature '{name}' has no values for key '{key}'.")
    step, (kind, values) = filled[0]
    if args.raw:
        console.raw(values[0] if kind == "bytes" else f"{values[0]}\n".encode())
    else:
        _Display(key, args.output_dir).feature(name, (kind, values[:1]), step)
    if (count := sum(len(feature[1]) for _, feature in filled)) > 1:
        console.warn(f"this is the first of {count} values; 'tfd extract' shows them all")


def _splits(text: str) -> list[tuple[str, str]]:
    """Return each way to cut `text` at a colon, the last colon first."""
    return [(text[:i], text[i + 1 :]) for i in reversed(range(len(text))) if text[i] == ":"]


def _split_path(spec: str, args: argparse.Namespace) -> tuple[str, str]:
    """Cut `spec` into PATH and KEY:FEATURE. The path is the longest start that names some data."""
    splits = [(path, rest) for path, rest in _splits(spec)[1:] if path]
    if is_url(spec):
        # The colons of the scheme, the password and the port are the URL's own. A query has none.
        server = re.match(r".*?://(?:[^/]*(?=/)|[^:]*)", spec, re.DOTALL)
        query = spec.find("?") if is_http(spec) else -1
        splits = [split for split in splits if server and len(split[0]) >= max(server.end(), query)]
        splits = splits[-1:] if query >= 0 else splits
    if not splits:
        raise console.UsageFailure("Invalid format for 'get' command. Expected format: path:key:feature_name")
    for path, rest in splits[:-1]:
        if os.path.exists(path) or _matches_data(locate(path, options=args.storage_options)):
            return path, rest
    return splits[-1]


def _matches_data(pattern: Location) -> bool:
    try:
        resolve(pattern, strict=False, quiet=True)
    except (InputError, OSError):
        return False
    return True


def _split_key(reader: source.Reader, address: str) -> tuple[str, str, Record]:
    """Cut KEY:FEATURE where the key exists and its record has the feature."""
    splits = _splits(address)
    found = [(key, name, record) for key, name in splits if (record := source.look_up(reader, key))]
    for key, name, record in found:
        if name in record.features or name in record.feature_lists:
            return key, name, record
    if found:
        key, name, record = found[0]
        hint = f"That record has: {', '.join([*record.features, *record.feature_lists])}"
    else:
        key, name = splits[0]
        hint = f"Record with key '{key}' not found."
    raise console.Failure(f"Feature '{name}' not found for key '{key}'.", hint)


def _steps(record: Record, name: str) -> list[tuple[int | None, Feature]]:
    if name in record.features:
        return [(None, record.features[name])]
    return list(enumerate(record.feature_lists[name]))


def run_keys(args: argparse.Namespace) -> None:
    end = "\0" if args.null else "\n"
    options = {"on_duplicate": "last"} if args.duplicates else {}
    with source.keyed_reader(args.paths, args, **options) as records:
        keys: Iterable[str] = _repeated(records._table) if args.duplicates else records
        if sys.stdout.isatty():
            keys = map(console.escape, keys)
        sys.stdout.writelines(key + end for key in keys)


def _repeated(table: Table) -> Iterable[str]:
    """Return each key that several records have, once, in the order of their second records."""
    rows, step = table.repeats(), 1 << 16
    batches = (table.keys(rows[start : start + step]) for start in range(0, len(rows), step))
    return dict.fromkeys(key for batch in batches for key in batch if key is not None)


def _safe_stem(stem: str) -> str:
    """Make `stem` one path component. Percent escapes keep the keys `a/b` and `a_b` apart."""
    stem = _UNSAFE_IN_NAME.sub(
        lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode("utf-8", "surrogateescape")), stem
    )
    encoded = stem.encode()
    if len(encoded) <= _LONGEST_STEM:
        return stem
    digest = hashlib.sha256(encoded).hexdigest()[:12]
    return f"{encoded[: _LONGEST_STEM - len(digest) - 1].decode(errors='ignore')}-{digest}"


class _Display:
    """Shows the features of one record: images as files, and the rest as lines."""

    def __init__(self, key: str, output_dir: Location | None) -> None:
        self._key = key
        self._output_dir = output_dir or local("")
        self._stems: set[str] = set()

    def feature(self, name: str, feature: Feature, step: int | None = None) -> None:
        """Show one feature, or one step of a feature list."""
        kind, values = feature
        label = name if step is None else f"{name}[{step}]"
        if kind != "bytes" or not values:
            console.line(f"Feature '{label}' ({kind or 'empty'}): {list(values)}")
            return
        for i, value in enumerate(values):
            extension = image_format(value)
            if extension in ("jpeg", "png", "gif"):
                path = self._save(f"{name}_{i}" if step is None else f"{name}_{step}_{i}", extension, value)
                console.line(f"Saved image content from feature '{label}' to {path}")
            elif (text := as_text(value)) is not None:
                print(console.shown(f"Feature '{label}[{i}]' (text):"), console.shown(text, keep="\n\t"))
            else:
                console.line(f"Feature '{label}[{i}]' (binary): {len(value)} bytes")

    def _save(self, name: str, extension: str, data: bytes) -> Location:
        stem = _safe_stem(f"{self._key}_{name}")
        while stem in self._stems:  # feature `a_0` and step 0 of feature list `a`
            stem += "_"
        self._stems.add(stem)
        if self._output_dir.path:
            self._output_dir.store.make_folder(self._output_dir)
        path = self._output_dir.child(f"{stem}.{extension}")
        existed = path.is_file()
        if existed and _holds(path, data):
            return path
        with AtomicFile(path, replace=existed) as output:
            output.file.write(data)
            if existed:  # The name comes from the data, so the user has not asked to lose this file.
                console.warn(f"{path} held other data, which is now in {back_up(path)}")
        return path


def _holds(path: Location, data: bytes) -> bool:
    with path.open() as file:
        return file.size == len(data) and file.read_at(0, len(data)) == data
