"""Time this checkout against another: `python -m benchmarks.compare OTHER_CHECKOUT`."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import ROOT, compared
from benchmarks.harness import archives, datasets, page_cache
from benchmarks.harness.rows import quantity
from benchmarks.harness.suite import Context
from benchmarks.harness.timing import alternate

_PROCESSES, _ROUNDS, _SECONDS = 3, 9, 0.7  # for each checkout; for each process and case


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("other", type=Path, metavar="OTHER_CHECKOUT", help="a folder with a `tfd` package that is built")
    add("--only", nargs="+", choices=compared.CASES, default=list(compared.CASES), metavar="CASE")
    add("--smoke", action="store_true", help="only see that the cases work")
    add("--data", type=Path, default=ROOT / "build" / "bench-data", metavar="DIR", help="dataset cache")
    args = parser.parse_args()
    if not any(args.other.glob("tfd/_core.*.so")):
        parser.error(f"{args.other} has no built tfd: run `python setup.py build_ext --inplace` there")

    context = Context(args.data.resolve(), 0.001 if args.smoke else 1, args.smoke)
    sets = {
        "small": datasets.small(context, shards=16),
        "many": datasets.small(context, 100_000, 20 if args.smoke else 1000),
        "image": datasets.image(context, 4_000),
        "tar": archives.photos(context),
    }
    page_cache.warm(path for data in sets.values() for path in data.paths)
    files = {name: data.files for name, data in sets.items()}
    checkouts = {"this": ROOT, "other": args.other.resolve()}

    print(f"{'':<16}{'this':>10}{'other':>10}   this / other: above 1 is slower")
    with context.scratch() as scratch, contextlib.ExitStack() as stack:
        # Several processes for each, since one can be faster than another by its memory layout alone.
        workers = [
            {name: stack.enter_context(_worker(at, scratch / name, files)) for name, at in checkouts.items()}
            for _ in range(context.rounds(_PROCESSES))
        ]
        for case in args.only:
            turns = [
                {name: partial(_time, worker, case) for name, worker in pair.items()} for pair in workers
            ]
            runs = [alternate(sides, context.rounds(_ROUNDS), budget=_SECONDS) for sides in turns]
            runs.sort(key=lambda run: run["this"] / run["other"])
            ratios, middle = [run["this"] / run["other"] for run in runs], len(runs) // 2
            times = "".join(f"{quantity(seconds, 's'):>10}" for seconds in runs[middle].values())
            print(
                f"{case:<16}{times}   {ratios[middle]:.2f}  ({ratios[0]:.2f} to {ratios[-1]:.2f})", flush=True
            )


@contextlib.contextmanager
def _worker(checkout: Path, folder: Path, files: dict[str, list[str]]) -> Iterator[subprocess.Popen[str]]:
    """Run `compared.py` on the tfd of `checkout`, with its indexes in `folder`."""
    folder.mkdir(exist_ok=True)
    (folder / "files.json").write_text(json.dumps(files))
    # Each checkout gets its bytecode cached, as an installed package has it, but outside its own folder.
    env = {**os.environ, "PYTHONPATH": str(checkout), "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    command, pipe = [sys.executable, compared.__file__], subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, env=env, stdin=pipe, stdout=pipe, text=True) as worker:
        if Path(imported := _answer(worker)).parent != checkout / "tfd":
            raise SystemExit(f"Python imported {imported} instead of the tfd in {checkout}")
        yield worker


def _time(worker: subprocess.Popen[str], case: str) -> float:
    print(case, file=worker.stdin, flush=True)
    return float(_answer(worker))


def _answer(worker: subprocess.Popen[str]) -> str:
    assert worker.stdout
    if not (line := worker.stdout.readline()):
        raise SystemExit("a checkout failed with the error above")
    return line.strip()


if __name__ == "__main__":
    main()
