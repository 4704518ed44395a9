"""`tfd keys`: every distinct key."""

from __future__ import annotations

import argparse
import sys

from tfd.cli import _console as console
from tfd.cli import _source as source


def run(args: argparse.Namespace) -> None:
    end = "\0" if args.null else "\n"
    with source.keyed_reader(args.paths, args) as records:
        keys = map(console.escape, records) if sys.stdout.isatty() else records
        sys.stdout.writelines(key + end for key in keys)
