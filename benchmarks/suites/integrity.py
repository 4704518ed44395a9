"""Checking a whole dataset, against only reading it."""

import subprocess
import sys
from collections.abc import Iterator

import tfd
from benchmarks import ROOT
from benchmarks.harness import datasets, page_cache
from benchmarks.harness.processes import compile_tfd
from benchmarks.harness.rows import Row
from benchmarks.harness.suite import Context, Suite, check_same
from benchmarks.harness.timing import alternate, stopwatch

suite = Suite(["numpy"])


@suite.measure
def verify(context: Context) -> Iterator[Row]:
    """Every CRC of the image set, and its index against it."""
    compile_tfd()
    data = datasets.image(context)
    index = str(data.tfd_index())
    page_cache.warm(data.paths)

    def in_process() -> float:
        with stopwatch() as watch:
            report = tfd.verify(data.files, index_file=index)
        check_same("verified", (True, data.count, [index]), (report.ok, report.records, report.index_files))
        return watch.seconds

    def command(*words: str) -> float:
        with stopwatch() as watch:
            subprocess.run([*words, *data.files], cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
        return watch.seconds

    sides = {
        "library": in_process,
        "cat": lambda: command("cat"),
        "start": lambda: command(sys.executable, "-c", "import numpy"),
        "command": lambda: command(sys.executable, "-m", "tfd", "verify", "--index-file", index),
    }
    times = alternate(sides, context.rounds(7))
    yield Row("`tfd.verify`, image", "s", times["library"], "`cat`", times["cat"], max_factor=1.5)
    label = "`tfd verify`, image, with Python's start"
    yield Row(label, "s", times["command"], "`cat`", times["cat"], max_factor=1.5)
    yield Row("Python's start and `import numpy` alone", "s", times["start"])
