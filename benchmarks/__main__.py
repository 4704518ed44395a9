"""The command that runs suites and saves their results."""

import argparse
import sys
import time
import traceback
from pathlib import Path

from benchmarks import ROOT
from benchmarks.harness import machine, results
from benchmarks.harness.processes import in_fresh_process
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Unavailable, load_suite, run_measure, suite_names

_SMOKE_SCALE = 0.001


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    for name in set(args.suites) - set(suite_names()):
        parser.error(f"no suite {name!r}; there are: {', '.join(suite_names())}")
    suites = {name: load_suite(name) for name in args.suites or suite_names()}
    known = [measure for suite in suites.values() for measure in suite.measures]
    for name in set(args.only or ()) - set(known):
        parser.error(f"no measure {name!r}; there are: {', '.join(known)}")
    if not args.scale > 0:
        parser.error("--scale must be above 0")
    if args.save and (args.scale != 1 or args.smoke):
        parser.error("--save publishes full-size results: leave out --scale and --smoke")

    context = Context(args.data.resolve(), args.scale * (_SMOKE_SCALE if args.smoke else 1), args.smoke)
    failed = False
    for suite_name, suite in suites.items():
        if not (suite.by_default or args.suites or args.only or args.list or args.smoke):
            continue
        for name, measure in suite.measures.items():
            if args.only and name not in args.only:
                continue
            if args.list:
                print(f"{suite_name} {name}: {(measure.__doc__ or '').splitlines()[0]}")
                continue
            start = time.perf_counter()
            try:
                if args.smoke:  # the peers are imported only once
                    rows = run_measure(measure, context)
                else:  # no measure inherits another's mappings, heap or threads
                    rows = in_fresh_process(run_measure, measure, context)
            except Unavailable as reason:
                print(f"{suite_name} {name}: skipped: {reason}", flush=True)
                continue
            except Exception:
                traceback.print_exc()
                print(f"{suite_name} {name}: failed", flush=True)
                failed = True
                continue
            print(f"{suite_name} {name} ({time.perf_counter() - start:.1f} s)")
            print(*map(_line, rows), sep="\n", flush=True)
            if args.save:
                result = results.Result(rows, machine.describe(), machine.versions(suite.packages))
                results.save(results.FOLDER / f"{suite_name}.json", {name: result}, list(suite.measures))
    return int(failed)


def _line(row: Row) -> str:
    label, ours, peer, ratio, target, result = (cell.replace("`", "") for cell in row.cells())
    return f"  {label:<58} {ours:>9}  {peer:<32} {ratio:>7}  {target} {result}".rstrip()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure tfd against its peers. Exits with 1 if a measure fails, not on a missed target.",
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(suite_names())} (default: all but scale)")
    add("--only", nargs="+", metavar="MEASURE", help="run just these measures")
    add("--list", action="store_true", help="name the measures and run nothing")
    add("--scale", type=float, default=1.0, metavar="F", help="multiply record and call counts by F")
    add("--smoke", action="store_true", help="only see that measures work: tiny data, all in one process")
    add("--data", type=Path, default=ROOT / "build" / "bench-data", metavar="DIR", help="dataset cache")
    add("--save", action="store_true", help="replace these measures' rows in benchmarks/results/")
    return parser


if __name__ == "__main__":
    sys.exit(main())
