"""`tfd verify`: check every checksum, and the index against the data."""

from __future__ import annotations

import argparse
import dataclasses
import json

import tfd
from tfd._tools.report import Report
from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli import _tfds as tfds
from tfd.cli._console import counted


def as_json(report: Report) -> str:
    facts = dataclasses.asdict(report)
    for problem, entry in zip(report.problems, facts["problems"], strict=True):
        entry["key"] = problem.key
    return json.dumps({"ok": report.ok, **facts}, indent=2)


def run(args: argparse.Namespace) -> None:
    paths, key = source.data_paths(args.paths), source.index_key(args)
    report = tfd.verify(paths, key=key, index_file=args.index_file, workers=args.workers)
    if report.ok:
        report.problems += tfds.shortfalls(args.paths, report.records)
    if args.json:
        print(as_json(report))
    else:
        for problem in report.problems:
            console.line(console.escape(str(problem)))
        verdict = "OK" if report.ok else counted(len(report.problems), "problem")
        index = "the index was compared" if report.index_files else "no index to compare"
        records, files = counted(report.records, "intact record"), counted(report.files, "file")
        console.line(f"{verdict}: {records} in {files}; {index}.")
    if not report.ok:
        if any(problem.size is not None for problem in report.problems):
            console.note("Restore a damaged file, or save what is intact with `tfd repair FILE -o OUT`.")
        raise console.Failure
