"""A suite is a named set of measures; a measure is a function that yields rows."""

import importlib
import pkgutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import suites
from benchmarks.harness.rows import Row


class Unavailable(Exception):
    """This machine cannot take the measure. The run says so and goes on."""


class Mismatch(Exception):
    """The sides of a comparison returned different data, so their times mean nothing."""


def check_same(what: str, first: object, *others: object) -> None:
    for other in others:
        if other != first:
            raise Mismatch(f"{what}: {first!r:.100} is not {other!r:.100}")


def as_lists(batch: Mapping[str, Any]) -> dict[str, list[Any]]:
    """A batch in a form that `check_same` can compare, whichever library made it."""
    return {name: np.asarray(column, object).tolist() for name, column in batch.items()}


@dataclass(frozen=True)
class Context:
    """What a measure is told about the run."""

    data: Path
    scale: float = 1.0
    smoke: bool = False

    def rounds(self, count: int) -> int:
        return 1 if self.smoke else count

    def scaled(self, count: int, at_least: int = 64) -> int:
        return max(at_least, round(count * self.scale))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the same disk as the datasets."""
        self.data.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=self.data) as folder:
            yield Path(folder)


Measure = Callable[[Context], Iterable[Row]]


class Suite:
    def __init__(self, packages: Iterable[str], by_default: bool = True) -> None:
        """`packages` are the distributions whose versions are published with the results.

        Without `by_default`, the suite takes measurements only when it is asked for by name.
        """
        self.by_default = by_default
        self.packages = tuple(packages)
        self.measures: dict[str, Measure] = {}

    def measure(self, function: Measure) -> Measure:
        """Decorator: add a measure. `--only` knows it by the function's name, with dashes."""
        self.measures[function.__name__.replace("_", "-")] = function
        return function


def suite_names() -> list[str]:
    return sorted(m.name for m in pkgutil.iter_modules(suites.__path__) if not m.name.startswith("_"))


def load_suite(name: str) -> Suite:
    suite: Suite = importlib.import_module(f"{suites.__name__}.{name}").suite
    return suite


def run_measure(measure: Measure, context: Context) -> list[Row]:
    return list(measure(context))
