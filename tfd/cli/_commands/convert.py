"""`tfd convert`: tar to TFRecord, and TFRecord to another compression or number of shards."""

from __future__ import annotations

import argparse
import contextlib
import sys

from tfd._formats import TFRECORD
from tfd._inputs.names import format_by_name
from tfd._storage.store import Location
from tfd._tools.convert.batch import (
    convert,
    find_sources,
    is_finished,
    plan,
    run_and_report,
    with_plain_files,
)
from tfd.cli import _console as console
from tfd.cli import _source as source


def run(args: argparse.Namespace) -> None:
    words = source.data_paths(args.paths)
    compression = None if args.compression == "none" else args.compression
    if args.seed is not None and not args.shuffle:
        raise console.UsageFailure("--seed is for --shuffle")
    if args.shards or args.shuffle:
        _reshard(words, compression, args)
        return
    if args.name is not None:
        raise console.UsageFailure("--name is for --shards and --shuffle")
    # On a second run, a shell's `data/*` takes in what the first one wrote.
    shards = {word for word in words if format_by_name(word.name) is TFRECORD and word.is_local_file()}
    left = [
        word for word in words if word not in shards or not is_finished(word, args.output_dir, compression)
    ]
    found = find_sources(left or words, args.output_dir, compression)
    paths = with_plain_files(shards, found, args.output_dir)
    jobs = plan(paths, args.output_dir, args.delete, source.key_rule(args), compression)
    kind = "" if any(format_by_name(path.name) is TFRECORD for path in paths) else "tar "
    _say(f"Found {len(jobs)} {kind}file(s) to convert.")
    with source.ray_cluster(args) as cluster:
        workers, converter = (cluster.limit, cluster.convert) if cluster else (args.workers, None)
        if run_and_report(jobs, workers, _say, _complain, console.warn, converter):
            raise console.Failure


def _reshard(words: list[Location], compression: str | None, args: argparse.Namespace) -> None:
    if args.output_dir is None:
        raise console.UsageFailure("--shards and --shuffle need -o DIR, a directory without the inputs")
    if args.ray is not None or args.workers:
        console.warn("ignoring --ray and --workers: one process writes a set of shards")
    results = convert(
        words,
        args.output_dir,
        args.delete,
        key_rule=source.key_rule(args),
        compression=compression,
        shards=args.shards,
        shuffle=args.shuffle,
        seed=args.seed or 0,
        name="data" if args.name is None else args.name,
    )
    records = console.counted(sum(result.records for result in results), "record")
    verb = "Already converted:" if results[0].skipped else "Wrote"
    _say(f"{verb} {records} from {console.counted(len(results), 'file')} to {results[0].output}")
    for result in results:
        if result.deleted:
            _say(f"  Deleted {result.source}")


def _say(line: str) -> None:
    with console.clear_of_bars(), contextlib.suppress(BrokenPipeError):  # The work matters more than its log.
        console.line(line)
        sys.stdout.flush()


def _complain(line: str) -> None:
    console.note(console.with_flags(line))
