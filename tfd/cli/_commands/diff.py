"""`tfd diff`: what two datasets have in common, and what differs."""

from __future__ import annotations

import argparse
import contextlib
import json

import tfd
from tfd._storage.store import Location
from tfd._tfds.prepared import prepared_in
from tfd.cli import _console as console
from tfd.cli import _source as source


def _open(path: Location, split: str | None, args: argparse.Namespace) -> tfd.Dataset:
    if directories := prepared_in([path]):
        if len(directories) > 1 or args.key_feature is not None:
            raise console.UsageFailure(f"Name one TFDS version in {path}; for --key, a glob of its files.")
        if split is None and len(splits := list(directories[0].splits)) > 1:
            raise console.UsageFailure(f"{path} has the splits {', '.join(splits)}. Choose with --split.")
        return tfd.TFDSDataset(directories[0].directory, split or "all")
    if split is not None:
        raise console.UsageFailure(f"--split is for prepared TFDS directories, and {path} is not one")
    files = source.files_to_read([path], argparse.Namespace(key_feature=None, key_rule=None))
    key = "auto" if files.format.own_key else source.index_key(args)
    return tfd.Dataset(files.paths, key=key, key_rule=args.key_rule, on_duplicate="last")


def run(args: argparse.Namespace) -> None:
    splits = args.split or [None]
    with _open(args.paths[0], splits[0], args) as a, _open(args.paths[1], splits[-1], args) as b:
        found = tfd.diff(a, b, args.by, features=args.features, examples=args.limit)
    counts = {kind: getattr(found, kind) for kind in found.examples}
    lines = []
    for kind, count in counts.items():
        lines.append(f"{kind}: {count:,}")
        for example in found.examples[kind] if kind != "same" or args.by == "content" else ():
            name = f"record {example['position']}" if example["key"] is None else example["key"]
            lines.append(f"  {name}" + (f": {', '.join(example['features'])}" if kind == "changed" else ""))
    if found.features:
        lines += ["features that differ:", *(f"  {name}: {n:,}" for name, n in found.features.items())]
    facts = {**counts, "features": found.features, "examples": found.examples}
    with contextlib.suppress(BrokenPipeError):  # The status holds, whoever reads.
        print(json.dumps(facts, indent=2) if args.json else "\n".join(map(console.escape, lines)))
    if found:
        raise console.Failure
