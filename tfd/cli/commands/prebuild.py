"""`tfd prebuild`: build the index ahead of its readers."""

from __future__ import annotations

import argparse
import sys
import time

from tfd import index
from tfd.cli import console, source, tfds
from tfd.cli.cluster import connected
from tfd.storage.inputs import resolve


def run(args: argparse.Namespace) -> None:
    if directories := tfds.prepared_in(args.paths):
        if args.index_file is not None and len(directories) > 1:
            raise console.UsageFailure("--index-file cannot serve several TFDS directories; leave it out")
        with connected(args) as cluster:
            for prepared in directories:
                tfds.prebuild(prepared, args, cluster.scan if cluster else None)
        return
    start = time.perf_counter()
    paths = source.data_paths(args.paths)
    files = resolve(paths)
    source.check_options(files, args)
    workers = args.workers or index.default_workers(args.paths[0])
    more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    console.line(f"Pre-building {source.FORMAT_NAMES[files.format]} index for: {paths[0]}{more}")
    with connected(args) as cluster:
        using = f"up to {cluster.limit} Ray tasks" if cluster else f"{workers} worker threads"
        console.line(f"Using {using} (override with --workers / -w).")
        sys.stdout.flush()
        scanner, options = cluster.scan if cluster else None, source.index_options(args)
        summary = index.prebuild(files, workers=workers, force=args.force, scanner=scanner, **options)
    elapsed = time.perf_counter() - start
    console.line(f"Done in {elapsed:.1f}s. files={len(summary.paths)}  records={summary.records}")
    console.line(f"Index: {summary.index_file}" + ("" if summary.built else " (already up to date)"))
    if args.key_feature is not None and summary.key is None and summary.records:
        console.warn(
            f"no record has the feature '{args.key_feature}', so this index serves reads by position only; "
            "'tfd list' shows the features"
        )

    needed = {
        "index_file": args.index_file,
        "on_corrupt": "skip" if summary.skipped_bytes else None,
    }
    settings = [f"{name}={value!r}" for name, value in needed.items() if value]
    if summary.format == "tfrecord" and summary.key not in (None, "key"):
        settings.append(f"the key feature {summary.key!r}")
    condition = f", given {' and '.join(settings)}" if settings else ""
    console.line(f"Subsequent training runs will reuse the cached .index files (content-checked){condition}.")
