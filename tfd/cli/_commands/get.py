"""`tfd get`: the first value of one feature."""

from __future__ import annotations

import argparse
import os
import re

from tfd._inputs.resolve import resolve
from tfd._storage.locate import locate
from tfd._storage.store import Location
from tfd._storage.urls import is_http, is_url
from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli._display import Display
from tfd.cli._records import Feature, Record
from tfd.errors import InputError


def run(args: argparse.Namespace) -> None:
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
        Display(key, args.output_dir).feature(name, (kind, values[:1]), step)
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
