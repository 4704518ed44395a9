"""One line of a results table: the figures, the target, and how they are written."""

import math
from dataclasses import dataclass

# Base unit -> the units it is shown in, smallest first.
_SCALES: dict[str, tuple[tuple[float, str], ...]] = {
    "s": ((1e-6, "µs"), (1e-3, "ms"), (1, "s")),
    "B": ((1, "B"), (1e3, "KB"), (1e6, "MB"), (1e9, "GB")),
    "/s": ((1, "/s"), (1e3, "k/s"), (1e6, "M/s")),
    "B/s": ((1, "B/s"), (1e3, "KB/s"), (1e6, "MB/s"), (1e9, "GB/s")),
    "": ((1, ""),),
}


@dataclass(frozen=True)
class Row:
    """`unit` is "s" or "B", where less is better, or "/s", "B/s" or "" (a count). Give at most one target."""

    label: str
    unit: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    min_ratio: float | None = None  # target: tfd is at least this many times better
    max_factor: float | None = None  # target: tfd's figure is at most this multiple of the other
    max_value: float | None = None  # target: tfd's figure is at most this
    detail: bool = False  # It is printed and saved, but left off the page.

    @property
    def gain(self) -> float | None:
        """How many times better tfd is."""
        if self.theirs is None:
            return None
        top, bottom = (self.theirs, self.ours) if self.unit in ("s", "B") else (self.ours, self.theirs)
        return top / bottom if bottom > 0 else None

    @property
    def ratio(self) -> float | None:
        """What the target is set on: `gain` or, under `max_factor`, tfd's figure over the other."""
        return self.ours / self.theirs if self.max_factor is not None and self.theirs else self.gain

    def verdict(self) -> tuple[str, bool] | None:
        """The target in words, and whether it is met."""
        ratio = self.ratio
        if self.min_ratio is not None:
            return f"≥ {self.min_ratio:g}×", ratio is not None and ratio >= self.min_ratio
        if self.max_factor is not None:
            return f"≤ {self.max_factor:g}×", ratio is not None and ratio <= self.max_factor
        if self.max_value is not None:
            return f"≤ {quantity(self.max_value, self.unit, 3)}", self.ours <= self.max_value
        return None

    def cells(self) -> tuple[str, ...]:
        """What a run prints: the label, both figures, the ratio, the target and the verdict."""
        verdict = self.verdict()
        return (
            self.label,
            quantity(self.ours, self.unit, 3),
            "" if self.theirs is None else f"{self.peer}: {quantity(self.theirs, self.unit, 3)}",
            "" if self.ratio is None else f"{rounded(self.ratio, 3)}×",
            verdict[0] if verdict else "",
            ("met" if verdict[1] else "missed") if verdict else "",
        )


def quantity(value: float, unit: str, digits: int = 2) -> str:
    scales, value = _SCALES[unit], float(f"{value:.{digits}g}")
    size, name = next((scale for scale in reversed(scales) if abs(value) >= scale[0]), scales[0])
    return f"{rounded(value / size, digits)} {name}".rstrip()


def rounded(value: float, digits: int = 2) -> str:
    """Write a number with this many significant digits."""
    value = float(f"{value:.{digits}g}")
    places = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(0, places)}f}"
