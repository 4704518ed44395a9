"""`tfd repair`: copy what is intact of a damaged file."""

from __future__ import annotations

import argparse
import sys

import tfd
from tfd._tools.report import Report
from tfd.cli import _console as console
from tfd.cli._commands.verify import as_json
from tfd.cli._console import counted

_STDOUT = "/dev/stdout"


def run(args: argparse.Namespace) -> None:
    piped = args.output.text in ("-", _STDOUT)
    if piped and sys.stdout.isatty():
        raise console.UsageFailure(
            "The records are not for a terminal. Give -o a file's name, or use a pipe."
        )
    report = tfd.repair(args.paths[0], _STDOUT if piped else args.output, overwrite=args.force)
    if args.json:
        print(as_json(report), file=sys.stderr if piped else sys.stdout)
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
