"""`tfd keys`: every distinct key, or those that are repeated."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable

import numpy as np

from tfd._read.table import Table, recovering
from tfd.cli import _console as console
from tfd.cli import _source as source


def run(args: argparse.Namespace) -> None:
    end = "\0" if args.null else "\n"
    options = {"on_duplicate": "last"} if args.duplicates else {}
    with source.keyed_reader(args.paths, args, **options) as records:
        keys: Iterable[str] = _repeated(records._table) if args.duplicates else records
        if sys.stdout.isatty():
            keys = map(console.escape, keys)
        sys.stdout.writelines(key + end for key in keys)


@recovering
def _repeated(table: Table) -> Iterable[str]:
    """Return each key that several records have, once, in the order of their second records."""
    bits = np.unpackbits(table.index.file.array(table.prefix + "repeats", "u1"), bitorder="little")
    rows, step = np.flatnonzero(bits), 1 << 16
    batches = (table.keys(rows[start : start + step]) for start in range(0, len(rows), step))
    return dict.fromkeys(key for batch in batches for key in batch if key is not None)
