"""`tfd list`: the features of the first record."""

from __future__ import annotations

import argparse

from tfd.cli import _console as console
from tfd.cli import _source as source

_RULE = "-" * 40


def run(args: argparse.Namespace) -> None:
    files = source.files_to_read(args.paths, args)
    record = next(source.in_order(files, args), None)
    if record is None:
        console.line("No records found.")
        return
    if record.opaque is not None:
        console.line(f"The first record ({len(record.opaque)} bytes) is not an Example or a SequenceExample.")
        console.note("'tfd cat' prints such records whole.")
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
