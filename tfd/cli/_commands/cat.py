"""`tfd cat`: records as JSON Lines."""

from __future__ import annotations

import argparse
import base64
import itertools
import json
import math
import re
import sys
from typing import Any

from tfd.cli import _source as source
from tfd.cli._records import Feature, Record, as_text

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode
# JSON allows these in a string, but terminals act on them and some readers split lines at them.
_UNSAFE = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def run(args: argparse.Namespace) -> None:
    files = source.files_to_read(args.paths, args)
    for record in itertools.islice(source.in_order(files, args), args.limit):
        line = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", _encode(_record(record)))
        sys.stdout.write(line + "\n")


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
