"""`tfd info`: what the index knows about a dataset, and its schema."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from typing import Any

from tfd import _index as index
from tfd._formats.sniff import sniff
from tfd._inputs.resolve import resolve
from tfd.cli import _console as console
from tfd.cli import _schema as schema
from tfd.cli import _source as source
from tfd.cli import _tfds as tfds


def run(args: argparse.Namespace) -> None:
    if len(args.paths) == 1 and (directories := tfds.prepared_in(args.paths)):
        directories[0].check()
        facts, rows = tfds.facts(directories[0]), _tfds_rows
    else:
        files = resolve(source.data_paths(args.paths))
        source.check_options(files, args)
        summary = index.summarize(files.paths, key_rule=source.key_rule(args), **source.index_options(args))
        if args.key_feature not in (None, "auto") and summary.key is None and summary.records:
            raise source.missing_key(files, args)
        facts, rows = _facts(summary) | {"schema": schema.infer(files, args)}, _rows
    if args.json:
        print(json.dumps(facts, indent=2))
        return
    for label, value in rows(facts):
        console.line(f"{label and label + ':':<13}{value}")


def _facts(summary: index.Summary) -> dict[str, Any]:
    return {
        "format": summary.format,
        "records": summary.records,
        "data_bytes": summary.data_bytes,
        "skipped_bytes": summary.skipped_bytes,
        "key": summary.key,
        "distinct_keys": summary.distinct_keys,
        "index_file": str(summary.index_file),
        "index_bytes": summary.index_bytes,
        "files": [
            {"path": path.text, "records": records, "compression": sniff(path).compression}
            for path, records in zip(summary.paths, summary.records_per_file, strict=True)
        ],
    }


def _rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    files = facts["files"]
    counts = [file["records"] for file in files]
    yield "Format", source.FORMAT_NAMES[facts["format"]]
    yield "Compression", ", ".join(sorted({file["compression"] or "none" for file in files}))
    yield "Files", f"{len(files):,}"
    yield "Size", _size(facts["data_bytes"])
    spread = f" ({min(counts):,} to {max(counts):,} in a file)" if len(set(counts)) > 1 else ""
    yield "Records", f"{facts['records']:,}{spread}"
    if facts["skipped_bytes"]:
        yield "Skipped", f"{_size(facts['skipped_bytes'])} of damaged data"
    if facts["format"] == "tar":
        yield "Keys", f"{facts['distinct_keys']:,} distinct, from the members' names"
    elif facts["key"] is None:
        yield "Keys", "none (name their feature with --key)"
    else:
        yield "Keys", f"{facts['distinct_keys']:,} distinct, in feature '{facts['key']}'"
    yield "Index", f"{facts['index_file']} ({_size(facts['index_bytes'])})"
    yield from schema.rows(facts["schema"] or {})


def _tfds_rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Format", "TFDS (RLDS)" if facts["steps"] else "TFDS"
    yield "Dataset", "/".join(filter(None, [facts["name"], facts["config"]])) + f":{facts['version']}"
    splits = {}
    for name, split in facts["splits"].items():
        examples = console.counted(split["records"], "episode" if facts["steps"] else "example")
        size = f", {_size(split['data_bytes'])}" if split["data_bytes"] else ""
        splits[name] = f"{examples} in {console.counted(len(split['files']), 'file')}{size}"
    features = {key: feature["description"] for key, feature in (facts["schema"] or {}).items()}
    for label, table in ("Splits", splits), ("Schema", features):
        width = max(map(len, table), default=0)
        for number, (name, text) in enumerate(table.items()):
            yield "" if number else label, f"{name:<{width}}  {text}"


def _size(count: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count} bytes"
