"""`tfd list` and `tfd cat`: the commands that print records in order."""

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

from tfd._features.parser import OTHER_RECORDS
from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli._records import Feature, Record, as_text

_RULE = "-" * 40

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode
# JSON allows these in a string, but terminals act on them and some readers split lines at them.
_UNSAFE = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def run_list(args: argparse.Namespace) -> None:
    files = source.files_to_read(args.paths, args)
    record = next(source.in_order(files, args), None)
    if record is None:
        console.line("No records found.")
        return
    if record.opaque is not None:
        console.line(f"The first record ({len(record.opaque)} bytes) is not an Example or a SequenceExample.")
        console.note(f"'tfd cat' prints such records whole. {OTHER_RECORDS}")
        return

    rows = [(name, kind or "Unknown") for name, (kind, _) in record.features.items()]
    for name, steps in record.feature_lists.items():
        kinds = "/".join(sorted({kind for kind, _ in steps if kind})) or "Unknown"
        rows.append((name, f"{kinds} (sequence of {len(steps)})"))

    key = record.key(source.key_name(files, args))
    if key is None and args.key_feature is not None:
        console.warn(f"the first record has no value for the key feature '{args.key_feature}'")
    console.line("Features in the first record" + (":" if key is None else f" (key: {key}):"))
    console.line(_RULE)
    _row("Feature Name", "Type")
    console.line(_RULE)
    for row in rows:
        _row(*row)
    console.line(_RULE)


def _row(name: str, kind: str) -> None:
    print(f"{console.shown(name):<20} {kind:<10}")


def run_cat(args: argparse.Namespace) -> None:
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
