"""`tfd convert`: tar archives and compressed TFRecord files to plain TFRecord files."""

from __future__ import annotations

import argparse
import contextlib
import sys

from tfd._formats.sniff import sniff
from tfd._inputs.names import format_by_name
from tfd._storage.store import Location
from tfd._tools.convert.batch import find_sources, plan, run_and_report
from tfd.cli import _console as console
from tfd.cli import _source as source


def run(args: argparse.Namespace) -> None:
    words = source.data_paths(args.paths)
    # On a second run, a shell's `data/*` takes in what the first one wrote.
    paths = find_sources([word for word in words if not _is_plain_tfrecord(word)] or words)
    jobs = plan(paths, args.output_dir, args.delete, source.key_rule(args))
    kind = "" if any(format_by_name(path.name) == "tfrecord" for path in paths) else "tar "
    _say(f"Found {len(jobs)} {kind}file(s) to convert.")
    with source.ray_cluster(args) as cluster:
        workers, converter = (cluster.limit, cluster.convert) if cluster else (args.workers, None)
        if run_and_report(jobs, workers, _say, _complain, console.warn, converter):
            raise console.Failure


def _is_plain_tfrecord(word: Location) -> bool:
    if format_by_name(word.name) != "tfrecord" or not word.is_local_file():
        return False
    kind = sniff(word)
    return kind.format != "tar" and kind.compression is None


def _say(line: str) -> None:
    with console.clear_of_bars(), contextlib.suppress(BrokenPipeError):  # The work matters more than its log.
        console.line(line)
        sys.stdout.flush()


def _complain(line: str) -> None:
    console.note(console.with_flags(line))
