"""Saved results: one JSON file for each suite, holding each measure's rows and where they were taken."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks import ROOT
from benchmarks.harness.rows import Row

FOLDER = ROOT / "benchmarks" / "results"
_VERSION = 1


@dataclass(frozen=True)
class Result:
    rows: list[Row]
    machine: str
    versions: dict[str, str]


def load(path: Path) -> dict[str, Result]:
    if not path.exists():
        return {}
    saved = json.loads(path.read_text(encoding="utf-8"))
    if saved["version"] != _VERSION:
        raise ValueError(f"{path} has results of format {saved['version']}: delete it and run the suite")
    return {
        name: Result([Row(**row) for row in entry["rows"]], entry["machine"], entry["versions"])
        for name, entry in saved["measures"].items()
    }


def save(path: Path, new: Mapping[str, Result], order: Sequence[str]) -> None:
    """Replace the measures in `new`, keep the others in `order`, and drop the rest."""
    merged = {**load(path), **new}
    measures = {name: asdict(merged[name]) for name in order if name in merged}
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"version": _VERSION, "measures": measures}, indent=1, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")
