"""`tfd prebuild`: build the index ahead of its readers."""

from __future__ import annotations

import argparse
import sys
import time

from tfd import _index as index
from tfd._index.scanning import Scanner
from tfd._inputs.resolve import resolve
from tfd._read.scan.reader import missing_shard
from tfd._read.table import Access
from tfd._tfds.dataset import open_split
from tfd._tfds.prepared import Prepared
from tfd._tfds.schema import leaves, steps_name
from tfd._tfds.step_index import StepIndex, is_addressable
from tfd.cli import _console as console
from tfd.cli import _source as source
from tfd.cli import _tfds as tfds


def _report(summary: index.Summary) -> None:
    console.line(f"Index: {summary.index_file}" + ("" if summary.built else " (already up to date)"))
    for path in summary.pruned:
        console.line(f"Removed: {path}")


def run(args: argparse.Namespace) -> None:
    if args.prune and args.index_file is not None:
        raise console.UsageFailure(
            "--prune keeps the index that lies beside the data; leave out --index-file"
        )
    if directories := tfds.prepared_in(args.paths):
        if args.index_file is not None and len(directories) > 1:
            raise console.UsageFailure("--index-file cannot serve several TFDS directories; leave it out")
        with source.ray_cluster(args) as cluster:
            for prepared in directories:
                _prebuild_tfds(prepared, args, cluster.scan if cluster else None)
        return
    start = time.perf_counter()
    paths = source.data_paths(args.paths)
    files = resolve(paths)
    source.check_options(files, args)
    workers = args.workers or index.default_workers(args.paths[0])
    more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    console.line(f"Pre-building {source.FORMAT_NAMES[files.format]} index for: {paths[0]}{more}")
    with source.ray_cluster(args) as cluster:
        using = f"up to {cluster.limit} Ray tasks" if cluster else f"{workers} worker threads"
        console.line(f"Using {using} (override with --workers / -w).")
        sys.stdout.flush()
        scanner, options = cluster.scan if cluster else None, source.index_options(args)
        summary = index.prebuild(
            files, workers=workers, force=args.force, prune=args.prune, scanner=scanner, **options
        )
    elapsed = time.perf_counter() - start
    console.line(f"Done in {elapsed:.1f}s. files={len(summary.paths)}  records={summary.records}")
    _report(summary)
    if args.key_feature is not None and summary.key is None and summary.records:
        console.warn(
            f"no record has the feature '{args.key_feature}', so this index serves reads by position only; "
            "'tfd list' shows the features"
        )

    needed = {"index_file": args.index_file, "on_corrupt": "skip" if summary.skipped_bytes else None}
    settings = [f"{name}={value!r}" for name, value in needed.items() if value]
    if summary.format == "tfrecord" and summary.key not in (None, "key"):
        settings.append(f"the key feature {summary.key!r}")
    condition = f", given {' and '.join(settings)}" if settings else ""
    console.line(f"Subsequent training runs will reuse the cached .index files (content-checked){condition}.")


def _prebuild_tfds(prepared: Prepared, args: argparse.Namespace, scanner: Scanner | None) -> None:
    start = time.perf_counter()
    prepared.check()
    splits = list(prepared.splits.values())
    if args.index_file is not None and len(splits) > 1:
        raise console.UsageFailure(
            f"--index-file cannot serve the {len(splits)} splits of {prepared.directory}; leave it out"
        )
    tfds.check_options(args)
    workers = args.workers or index.default_workers(prepared.directory)
    console.line(f"Pre-building TFDS indexes for: {prepared.directory}")
    name, schema = steps_name(prepared.schema), prepared.schema or {}
    stepped = any(leaf.path[:1] == (name,) and is_addressable(leaf) for leaf in leaves(schema))
    options = {"workers": workers, "force": args.force, "prune": args.prune, "scanner": scanner}
    for split in splits:
        for path in split.paths:
            if path.store.is_mounted and path.kind() is None:
                raise missing_shard(path)
        summary = index.prebuild(split.paths, index_file=args.index_file, **options)
        records = open_split(split, Access(), index_file=args.index_file, workers=workers)
        counts = f"files={len(split.paths)}  records={split.examples}"
        if name is not None and stepped:
            counts += f"  steps={StepIndex(records, schema, name).starts[-1]}"
        console.line(f"{split.name}: {counts}")
        _report(summary)
    console.line(f"Done in {time.perf_counter() - start:.1f}s.")
