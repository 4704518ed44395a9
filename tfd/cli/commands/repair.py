"""`tfd repair`: copy what is intact of a damaged file."""

from __future__ import annotations

import argparse

import tfd
from tfd.cli import console
from tfd.cli.commands.verify import as_json
from tfd.cli.console import counted


def run(args: argparse.Namespace) -> None:
    report = tfd.repair(args.path, args.output, overwrite=args.force)
    if args.json:
        print(as_json(report))
        return
    for problem in report.problems:
        console.line(console.escape(str(problem)))
    sizes = [problem.size for problem in report.problems if problem.size is not None]
    lost = (
        f"lost {counted(sum(sizes), 'byte')} in {counted(len(sizes), 'place')}"
        if sizes
        else "nothing was lost"
    )
    if others := len(report.problems) - len(sizes):
        lost += f", and left out {counted(others, 'more member')}"
    console.line(f"Saved {counted(report.records, 'record')}; {lost}.")
