"""`tfd convert`: tar archives and compressed TFRecord files to plain TFRecord files."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Sequence

from tfd._formats.sniff import sniff
from tfd._inputs.names import format_by_name
from tfd._storage.store import Location
from tfd._tools.convert.batch import find_sources, plan
from tfd._tools.convert.records import is_compressed_tfrecord
from tfd._tools.convert.report import run_and_report
from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli._source import connected


def run(args: argparse.Namespace) -> None:
    paths = find_sources(_without_outputs(source.data_paths(args.paths)))
    jobs = plan(paths, args.output_dir, args.delete, source.key_rule(args))
    kind = "" if any(format_by_name(path.name) == "tfrecord" for path in paths) else "tar "
    _say(f"Found {len(jobs)} {kind}file(s) to convert.")
    with connected(args) as cluster:
        workers, converter = (cluster.limit, cluster.convert) if cluster else (args.workers, None)
        if run_and_report(jobs, workers, _say, _complain, _warn, converter):
            raise console.Failure


def _without_outputs(words: Sequence[Location]) -> Sequence[Location]:
    """On a second run, a shell's `data/*` takes in what the first one wrote."""
    kept = [
        word
        for word in words
        if not (
            format_by_name(word.name) == "tfrecord"
            and word.store.is_mounted
            and word.is_file()
            and sniff(word).format != "tar"
            and not is_compressed_tfrecord(word)
        )
    ]
    return kept or words


def _say(line: str) -> None:
    with console.clear_of_bars(), contextlib.suppress(BrokenPipeError):  # The work matters more than its log.
        console.line(line)
        sys.stdout.flush()


def _complain(line: str) -> None:
    with console.clear_of_bars():
        console.note(console.with_flags(line))


def _warn(message: str) -> None:
    with console.clear_of_bars():
        console.warn(message)
