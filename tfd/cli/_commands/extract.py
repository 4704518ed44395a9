"""`tfd extract`: every feature of one record."""

from __future__ import annotations

import argparse

from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli._display import Display


def run(args: argparse.Namespace) -> None:
    with source.keyed_reader(args.paths, args) as reader:
        record = source.look_up(reader, args.key)
    if record is None:
        raise console.Failure(f"Record with key '{args.key}' not found.")
    if record.opaque is not None:
        console.line(f"The record ({len(record.opaque)} bytes) is not an Example or a SequenceExample.")

    display = Display(args.key, args.output_dir)
    for name, feature in record.features.items():
        display.feature(name, feature)
    for name, steps in record.feature_lists.items():
        if not steps:
            display.feature(name, (None, ()))
        for step, feature in enumerate(steps):
            display.feature(name, feature, step)
