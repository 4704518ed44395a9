"""`tfd stats`: each feature's counts and distribution, as text, JSON or a page."""

from __future__ import annotations

import argparse
import functools
import json
from collections.abc import Iterator
from typing import Any

import tfd
from tfd._stats import figures, of_tfds
from tfd._util.messages import escape
from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli._commands.show import PIPES, tfds_directory, write_page
from tfd.cli._report import card, report


def run(args: argparse.Namespace) -> None:
    if args.json and args.output and args.output.text in PIPES:
        raise console.UsageFailure("--json takes standard output. Give -o a file's name.")

    @functools.cache
    def found() -> dict[str, Any]:
        with _open(args) as ds, source.ray_cluster(args) as cluster:
            return figures(ds, args.sample, args.seed, cluster)

    if args.output:
        write_page(args.output, lambda: _page(args.paths[0].name + ", …" * (len(args.paths) > 1), found()))
    if args.json:
        console.raw(json.dumps(found(), allow_nan=False).encode() + b"\n")
    elif not args.output:
        for text in _lines(found()):
            console.line(escape(text))


def _open(args: argparse.Namespace) -> tfd.Dataset:
    if prepared := tfds_directory(args):
        if args.key_feature is not None or args.index_file or args.on_corrupt != "raise":
            raise console.UsageFailure(
                "--key, --index-file and --on-corrupt do not apply to a TFDS directory"
            )
        return of_tfds(prepared, args.split)
    paths, options = source.files_to_read(args.paths, args).paths, source.index_options(args)
    return tfd.Dataset(paths, key_rule=args.key_rule, on_duplicate="last", **options)


def _listed(entry: dict[str, Any], *names: str) -> str:
    known = [(name, entry[name]) for name in names if entry[name] is not None]
    return ", ".join(f"{name} {n:,}" if isinstance(n, int) else f"{name} {n:.6g}" for name, n in known)


def _facts(found: dict[str, Any]) -> Iterator[str]:
    drawn = (
        found["sampled_from"] and f", drawn from {found['sampled_from']:,}. All figures are of this sample."
    )
    yield console.counted(found["records"], "record") + (drawn or "")
    repeats = {name: found[f"duplicate_{name}"] for name in ("keys", "records", "contents")}
    yield f"duplicate {_listed(repeats, *repeats)} (the same but for the key)"
    for name in found["sorted_by"]:
        yield f"sorted by {name}, {found['features'][name]['sorted']}"


def _counts(entry: dict[str, Any]) -> str:
    flaws = [each for each in ("missing", "nan", "inf") if entry[each]]
    return f"{entry['type']}, {_listed(entry, 'present', *flaws, 'distinct')}"


def _rows(entry: dict[str, Any]) -> dict[str, str]:
    shown = {"values": _listed(entry, "min", "max", "mean", "std")}
    if quantiles := {f"{float(share):.0%}": n for share, n in (entry["quantiles"] or {}).items()}:
        shown["quantiles"] = _listed(quantiles, *quantiles)
    for part in "lengths", "bytes":
        if sizes := entry.get(part):
            is_even = sizes["min"] == sizes["max"]
            shown[part] = f"{sizes['min']:,}" if is_even else _listed(sizes, "min", "max", "mean")
    common = [each for each in entry["common"][:5] if each["count"] > 1]
    shown["common"] = ", ".join(f"{each['value']!r:.40} ({each['count']:,})" for each in common)
    return {
        label: "approximately " * (label in entry["approximate"]) + text
        for label, text in shown.items()
        if text
    }


def _lines(found: dict[str, Any]) -> Iterator[str]:
    yield from _facts(found)
    for name, entry in found["features"].items():
        yield from ("", f"{name}: {_counts(entry)}")
        yield from (f"  {label:<10} {text}" for label, text in _rows(entry).items())


def _page(title: str, found: dict[str, Any]) -> bytes:
    cards = (card(name, e, {"type": _counts(e), **_rows(e)}) for name, e in found["features"].items())
    return report(title, list(_facts(found)), cards)
