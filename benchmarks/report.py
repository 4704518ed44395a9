"""Redo the tables of the benchmarks page, and the chart, from the results: `python -m benchmarks.report`."""

import argparse
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from benchmarks import ROOT, chart
from benchmarks.harness import results
from benchmarks.harness.rows import Row, quantity, rounded

PAGE = ROOT / "docs" / "reference" / "benchmarks.md"
CHART = ROOT / "docs" / "reference" / "benchmarks.svg"

# What the page compares tfd with: the peers, and then the limits. Rows against tfd itself are only saved.
_AGAINST = re.compile(
    r"ArrayRecord|DALI|DataLoader|DuckDB|Grain|LMDB|Lhotse|LitData|Pillow|TFDS|TensorFlow|bagz|itar|ray\.|"
    r"tf\.|tfd-utils|turboloader|webdataset|"
    r"^bare|`cat`|`cp`|frames|needed|plain copy|soundfile|the data|the target"
)

# Rows that few users decide on.
_FINER = re.compile(
    r'first batch|p99|io="pread"|requests a GB|20 ms away|prebuild`, private|map_steps|threads of|'
    r"own grouping|undecoded prose|Features?`?s? of 1 KB|unsorted|`TFDSDataset`|numbers|6 ranks|MP3"
)


def is_shown(row: Row) -> bool:
    is_finer = row.detail or _FINER.search(row.label)
    return not is_finer and bool(_AGAINST.search(row.peer) if row.peer else row.max_value)


def render(measures: Mapping[str, results.Result]) -> str:
    """A suite's table. A figure that stands against several peers is given once."""
    lines, previous = [_table_line(["Measure", "tfd", "Against", "Ratio"]), "|---|--:|---|--:|"], None
    for row in (row for result in measures.values() for row in result.rows if is_shown(row)):
        ours = row.label, quantity(row.ours, row.unit)
        theirs = "" if row.theirs is None else f"{row.peer}: {quantity(row.theirs, row.unit)}"
        gain = "" if row.gain is None else f"{rounded(row.gain)}×"
        lines.append(_table_line([*(("", "") if ours == previous else ours), theirs, gain]))
        previous = ours
    return "\n".join(lines)


def _setup(suites: Mapping[str, Mapping[str, results.Result]]) -> str:
    """The machines and the versions of all results. Where the machines differ, each names its measures."""
    machines: dict[str, list[str]] = {}
    versions: dict[str, None] = {}
    for name, result in (item for measures in suites.values() for item in measures.items()):
        machines.setdefault(result.machine, []).append(f"`{name}`")
        versions |= dict.fromkeys(f"{package} {version}" for package, version in result.versions.items())
    usual = max(machines, key=lambda machine: len(machines[machine]))
    others = [f"{', '.join(names)}: on {machine}." for machine, names in machines.items() if machine != usual]
    return " ".join([f"Measured on {usual}.", *others, f"{', '.join(versions)}."])


def rewrite(page: Path = PAGE, folder: Path = results.FOLDER) -> None:
    """Replace what stands between each suite's pair of markers, and nothing else."""
    text = page.read_text(encoding="utf-8")
    suites = {path.stem: results.load(path) for path in sorted(folder.glob("*.json"))}
    if not suites:
        raise SystemExit(f"{folder} has no results: run `python -m benchmarks --save` first")
    shown = (name for name in suites if any(is_shown(r) for each in suites[name].values() for r in each.rows))
    parts = {name: render(suites[name]) for name in shown} | {"setup": _setup(suites)}
    for name, part in parts.items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        found = re.search(f"{re.escape(begin)}(.*?){re.escape(end)}", text, re.DOTALL)
        if not found:
            raise SystemExit(f"{page} has no place for {name}: add the lines {begin} and {end}")
        text = f"{text[: found.start(1)]}\n\n{part}\n\n{text[found.end(1) :]}"
    page.write_text(text, encoding="utf-8")


def _table_line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__).parse_args()
    rewrite()
    CHART.write_text(chart.draw(list(chart.headlines())), encoding="utf-8")
