"""`tfd info`: what the index knows about a dataset, and its schema."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from typing import Any

from tfd import index
from tfd.cli import console, schema, source
from tfd.storage.inputs import resolve
from tfd.storage.sniff import sniff


def run(args: argparse.Namespace) -> None:
    files = resolve(source.data_paths(args.paths))
    source.check_options(files, args)
    facts = _facts(index.summarize(files.paths, key_rule=source.key_rule(args), **source.index_options(args)))
    facts["schema"] = schema.infer(files, args)
    if args.json:
        print(json.dumps(facts, indent=2))
        return
    for label, value in _rows(facts):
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
            {"path": path, "records": records, "compression": sniff(path).compression}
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


def _size(count: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count} bytes"
