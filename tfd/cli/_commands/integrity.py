"""`tfd verify` and `tfd repair`: find damage, and copy what is intact."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence

import tfd
from tfd._storage.store import Location
from tfd._tfds.prepared import INFO_FILE, prepared_in
from tfd._tools.report import Problem, Report
from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli._console import counted
from tfd.errors import Error

_STDOUT = "/dev/stdout"


def _as_json(report: Report) -> str:
    facts = dataclasses.asdict(report)
    for problem, entry in zip(report.problems, facts["problems"], strict=True):
        entry["key"] = problem.key
    return json.dumps({"ok": report.ok, **facts}, indent=2)


def run_verify(args: argparse.Namespace) -> None:
    paths, key = source.data_paths(args.paths), source.index_key(args)
    report = tfd.verify(paths, key=key, index_file=args.index_file, workers=args.workers)
    if report.ok:
        report.problems += _shortfalls(args.paths, report.records)
    if args.json:
        print(_as_json(report))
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


def run_repair(args: argparse.Namespace) -> None:
    piped = args.output.text in ("-", _STDOUT)
    if piped and sys.stdout.isatty():
        raise console.UsageFailure(
            "The records are not for a terminal. Give -o a file's name, or use a pipe."
        )
    report = tfd.repair(args.paths[0], _STDOUT if piped else args.output, overwrite=args.force)
    if args.json:
        print(_as_json(report), file=sys.stderr if piped else sys.stdout)
        return
    say = console.note if piped else console.line
    for problem in report.problems:
        say(console.escape(str(problem)))
    say(f"Saved {counted(report.records, 'record')}; {_losses(report)}.")


def _losses(report: Report) -> str:
    sizes = [problem.size for problem in report.problems if problem.size is not None]
    if not sizes:
        return "nothing was lost"
    lost = f"lost {counted(sum(sizes), 'byte')} in {counted(len(sizes), 'place')}"
    if others := len(report.problems) - len(sizes):
        lost += f", and left out {counted(others, 'more member')}"
    if report.truncated:
        lost += ". What followed the cut is lost too"
    return lost


def _shortfalls(words: Sequence[Location], records: int) -> list[Problem]:
    """Return the problems of prepared directories that hold fewer `records` than their metadata lists."""
    try:
        directories = prepared_in(words)
    except Error as error:
        console.warn(f"the counts of records are not checked: {error}")
        return []
    splits = [split for prepared in directories for split in prepared.splits.values()]
    listed = sum(split.examples for split in splits)
    if records >= listed:
        return []
    facts = f"{INFO_FILE} lists {listed:,} records in all, and there are {records:,}. Copy the dataset again"
    shards = (path for split in splits for path, n in zip(split.paths, split.lengths, strict=True) if n)
    gone = [path for path in shards if not path.is_file() or not path.stat().size]
    problems = [Problem(str(path), None, None, f"the shard is missing or empty: {facts}") for path in gone]
    return problems or [Problem(str(words[0]), None, None, f"a shard has been cut: {facts}")]
