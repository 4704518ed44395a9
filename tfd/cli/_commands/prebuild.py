"""`tfd prebuild`: build the index ahead of its readers."""

from __future__ import annotations

import argparse
import sys
import time

from tfd._index.scanning import default_workers
from tfd._inputs.resolve import Files, Inputs, resolve
from tfd._prebuild import OptionError, Prebuilt, prebuild
from tfd._tfds.prepared import prepared_in
from tfd.cli import _console as console
from tfd.cli import _source as source


def run(args: argparse.Namespace) -> None:
    (_directories if prepared_in(args.paths) else _dataset)(args)


def _build(inputs: Inputs | Files, args: argparse.Namespace) -> list[Prebuilt]:
    sys.stdout.flush()
    ray = args.ray is not None and (args.ray or True)
    options = source.index_options(args)
    options.update(columns=args.column or (), lengths=args.lengths or ())
    try:
        return prebuild(inputs, workers=args.workers, force=args.force, prune=args.prune, ray=ray, **options)
    except OptionError as error:
        raise console.UsageFailure(console.with_flags(str(error))) from None


def _report(result: Prebuilt, args: argparse.Namespace) -> None:
    console.line(f"Index: {result.index_file}" + ("" if result.built else " (already up to date)"))
    for title, names in (("Columns", args.column), ("Lengths", args.lengths)):
        if names:
            console.line(f"{title}: {', '.join(names)}")
    for path in result.pruned:
        console.line(f"Removed: {path}")


def _dataset(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    paths = source.data_paths(args.paths)
    files = resolve(paths)
    source.check_options(files, args)
    more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    console.line(f"Pre-building {files.format.title} index for: {paths[0]}{more}")
    with source.ray_cluster(args) as cluster:  # `prebuild` then uses this connection.
        args.workers = cluster.limit if cluster else args.workers or default_workers(args.paths[0])
        using = f"up to {args.workers} Ray tasks" if cluster else f"{args.workers} worker threads"
        console.line(f"Using {using} (override with --workers / -w).")
        (result,) = _build(files, args)
    elapsed = time.perf_counter() - start
    console.line(f"Done in {elapsed:.1f}s. files={len(result.paths)}  records={result.records}")
    _report(result, args)

    needed = {"index_file": args.index_file, "on_corrupt": "skip" if result.skipped_bytes else None}
    settings = [f"{name}={value!r}" for name, value in needed.items() if value]
    if result.key not in (None, "key", files.format.own_key):
        settings.append(f"the key feature {result.key!r}")
    condition = f", given {' and '.join(settings)}" if settings else ""
    console.line(f"Subsequent training runs will reuse the cached .index files (content-checked){condition}.")


def _directories(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    console.line(f"Pre-building TFDS indexes for: {', '.join(map(str, args.paths))}")
    for result in _build(args.paths, args):
        steps = "" if result.steps is None else f"  steps={result.steps}"
        console.line(f"{result.split}: files={len(result.paths)}  records={result.records}{steps}")
        _report(result, args)
    console.line(f"Done in {time.perf_counter() - start:.1f}s.")
