"""Redo the tables in docs/benchmarks.md, and the chart, from the results: `python -m benchmarks.report`."""

import argparse
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from benchmarks import ROOT, chart
from benchmarks.harness import results
from benchmarks.harness.rows import COLUMNS

PAGE = ROOT / "docs" / "benchmarks.md"
CHART = ROOT / "docs" / "benchmarks.svg"


def render(measures: Mapping[str, results.Result]) -> str:
    """A suite's table, and under it the hardware and versions."""
    lines = [_table_line(COLUMNS), "|---|--:|---|--:|---|---|"]
    setups: dict[str, list[str]] = {}
    for name, result in measures.items():
        lines += [_table_line(row.cells()) for row in result.rows]
        versions = ", ".join(f"{package} {version}" for package, version in result.versions.items())
        setups.setdefault(f"{result.machine}. {versions}.", []).append(f"`{name}`")
    for setup, names in setups.items():
        subject = "Measured" if len(setups) == 1 else f"{', '.join(names)}: measured"
        lines += ["", f"{subject} on {setup}"]
    return "\n".join(lines)


def rewrite(page: Path = PAGE, folder: Path = results.FOLDER) -> None:
    """Replace what stands between each suite's pair of markers, and nothing else."""
    text = page.read_text(encoding="utf-8")
    saved = sorted(folder.glob("*.json"))
    if not saved:
        raise SystemExit(f"{folder} has no results: run `python -m benchmarks --save` first")
    for path in saved:
        begin, end = f"<!-- begin {path.stem} -->", f"<!-- end {path.stem} -->"
        found = re.search(f"{re.escape(begin)}(.*?){re.escape(end)}", text, re.DOTALL)
        if not found:
            raise SystemExit(f"{page} has no place for {path.name}: add the lines {begin} and {end}")
        text = f"{text[: found.start(1)]}\n\n{render(results.load(path))}\n\n{text[found.end(1) :]}"
    page.write_text(text, encoding="utf-8")


def _table_line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__).parse_args()
    rewrite()
    CHART.write_text(chart.draw(list(chart.headlines())), encoding="utf-8")
