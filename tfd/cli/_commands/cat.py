"""`tfd cat`: records as JSON Lines."""

from __future__ import annotations

import argparse
import base64
import itertools
import json
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli._records import Feature, Record, as_text

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode
# JSON allows these in a string, but terminals act on them and some readers split lines at them.
_UNSAFE = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def run(args: argparse.Namespace) -> None:
    files = source.files_to_read(args.paths, args)
    records = source.in_order(files, args) if args.at is None else source.at_positions(files, args, args.at)
    records = itertools.islice(records, args.limit)
    for record in records if args.features is None else _with_only(args.features, records):
        line = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", _encode(_record(record)))
        sys.stdout.write(line + "\n")


def _with_only(names: list[str], records: Iterator[Record]) -> Iterator[Record]:
    """Keep these features and feature lists. At the end, warn of those that no record had."""
    seen: set[str] = set()
    count = 0
    for record in records:
        features = {name: record.features[name] for name in names if name in record.features}
        lists = {name: record.feature_lists[name] for name in names if name in record.feature_lists}
        seen.update(features, lists)
        count += 1
        yield Record(features, lists)
    if count and (missing := [repr(name) for name in dict.fromkeys(names) if name not in seen]):
        console.warn(f"no record printed has {', '.join(missing)}; 'tfd list' shows the features")


def _record(record: Record) -> dict[str, Any]:
    if record.opaque is not None:
        return {"__raw__": _bytes(record.opaque)}
    result: dict[str, Any] = {name: _feature(feature) for name, feature in record.features.items()}
    if record.feature_lists:
        member = "__feature_lists__"
        while member in result:
            member += "_"
        result[member] = {name: list(map(_feature, steps)) for name, steps in record.feature_lists.items()}
    return result


def _feature(feature: Feature) -> Any:
    kind, values = feature
    if kind == "bytes":
        return [_bytes(value) for value in values]
    if kind == "float":
        return [value if math.isfinite(value) else {"float": json.dumps(value)} for value in values]
    return None if kind is None else values


def _bytes(value: bytes) -> str | dict[str, str]:
    text = as_text(value)
    return {"base64": base64.b64encode(value).decode("ascii")} if text is None else text
