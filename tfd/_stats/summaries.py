"""Summaries of a run of samples, of bounded size. `merge` adds the summary of the run that follows."""

from __future__ import annotations

import base64
import math
import operator
from collections import Counter
from typing import Any

import numpy as np

from tfd import _core
from tfd._stats.columns import Column

_MOST_DISTINCT = 1 << 15  # Up to so many different values are counted exactly.
_POINTS = 1 << 12  # More are reduced to this many, evenly apart in rank.
_QUANTILES = 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99
_BINS, _COMMON, _SHOWN_BYTES = 20, 10, 100


def _starts(ordered: Any) -> Any:
    """Return where each run of equal values starts."""
    return np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(ordered)])


def _grouped(values: Any, counts: Any) -> tuple[Any, Any]:
    """Return a place of each different value, in order of value, and the sum of its counts."""
    order = values.argsort()
    starts = _starts(values[order])
    return order[starts], np.add.reduceat(counts[order], starts)


def _mixed(words: Any) -> Any:
    """Scramble 64-bit words in place, as SplitMix64 does."""
    for factor in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
        words ^= words >> np.uint64(30)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words


def words_of(values: Any) -> Any:
    """Return 64 bits that stand for each value."""
    if values.dtype == object:
        return _core.hash_keys(values.tolist())
    return values.astype(np.float64 if values.dtype.kind == "f" else np.int64).view(np.uint64)


def add_hashes(hashes: Any, columns: list[Column], words: list[Any]) -> None:
    """Add one feature's name and values to the samples' hashes. In a sum, the features have no order."""
    name = np.uint64(_core.hash_key(ascii(columns[0].name).encode()))
    hashes[np.concatenate([column.rows for column in columns])] += name
    for (_, rows, lengths, values), own in zip(columns, words, strict=True):
        starts, filled = np.cumsum(lengths) - lengths, lengths > 0
        salts = _mixed(np.arange(lengths.max(), dtype=np.uint64) + name)
        salts ^= np.uint64(values.dtype.kind == "f") << np.uint64(40)
        if len(own) == len(salts) * len(rows):
            salted = (own.reshape(len(rows), len(salts)) + salts).reshape(-1)
        else:
            salted = own + salts[np.arange(len(own)) - np.repeat(starts, lengths)]
        hashes[rows[filled]] += np.add.reduceat(_mixed(salted), starts[filled])


class Numbers:
    """Moments of some finite numbers, given in order, and their distribution as `points` with `counts`."""

    def __init__(self, ordered: Any) -> None:
        self.count, self.low, self.high = len(ordered), ordered[0].item(), ordered[-1].item()
        starts = _starts(ordered)
        self.is_exact = len(starts) <= _MOST_DISTINCT
        if not self.is_exact:
            starts = np.arange(_POINTS) * self.count // _POINTS
        self.counts = np.diff(starts, append=self.count)
        self.points = ordered[starts + self.counts // 2]
        # The mean counts from here, since a float cannot tell large integers apart.
        self.origin = self.low if ordered.dtype.kind == "i" and ordered.itemsize == 8 else 0
        ordered = (ordered - self.origin).view(np.uint64) if self.origin else ordered
        scale = float(max(abs(self.low), abs(self.high))) or 1.0  # So that squares do not overflow.
        scale = 2.0 ** (math.frexp(scale)[1] - 1)
        scaled = np.divide(ordered, scale, dtype=np.float64)
        mean = float(scaled.mean())
        scaled -= mean
        self.mean, self.std = mean * scale, math.sqrt(np.einsum("i,i", scaled, scaled) / self.count) * scale

    def merge(self, other: Numbers) -> Numbers:
        self.count += other.count
        share, gap = other.count / self.count, other.origin - self.origin + other.mean - self.mean
        own, theirs = math.sqrt(1 - share), math.sqrt(share)
        self.std = math.hypot(self.std * own, other.std * theirs, gap * own * theirs)
        self.mean += gap * share
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        points = np.concatenate([self.points, other.points])
        places, self.counts = _grouped(points, np.concatenate([self.counts, other.counts]))
        self.points, self.is_exact = points[places], self.is_exact and other.is_exact
        if len(places) > _MOST_DISTINCT:
            starts = np.arange(_POINTS) * self.count // _POINTS
            counts = np.diff(starts, append=self.count)
            self.points, self.counts, self.is_exact = self._at(starts + counts // 2 + 1), counts, False
        return self

    def _at(self, ranks: Any) -> Any:
        return self.points[np.searchsorted(np.cumsum(self.counts), ranks)]

    def figures(self) -> dict[str, Any]:
        at = self._at(np.ceil(np.array(_QUANTILES) * self.count)).tolist()
        moments = {"min": self.low, "max": self.high, "mean": self.origin + self.mean, "std": self.std}
        finite = {name: value if math.isfinite(value) else None for name, value in moments.items()}
        return finite | {"quantiles": dict(zip(map(str, _QUANTILES), at, strict=True))}

    def histogram(self, of: str) -> dict[str, Any]:
        """A bin holds its lower edge. The last one holds its upper edge too."""
        if self.points.dtype.kind == "f":
            shares = np.linspace(0, 1, _BINS + 1 if self.low < self.high else 2)
            edges = np.maximum.accumulate(self.low * (1 - shares) + self.high * shares).tolist()
        else:
            width = (self.high - self.low) // _BINS + 1
            edges = list(range(self.low, self.high + width + 1, width))
        bins = np.searchsorted(np.array(edges[1:-1]), self.points, "right")
        counts = np.bincount(bins, self.counts, len(edges) - 1).astype(np.int64)
        return {"of": of, "edges": edges, "counts": counts.tolist()}


class Tally:
    """Counts values by their words. Of too many the rarest are dropped, so that counts may be too low."""

    def __init__(self, words: Any, counts: Any, values: Any, is_exact: bool = True) -> None:
        places, counts = _grouped(words, counts)
        if len(places) > _MOST_DISTINCT:
            kept = counts > np.sort(counts)[-_MOST_DISTINCT - 1]
            places, counts, is_exact = places[kept], counts[kept], False
        self.words, self.counts, self.values, self.is_exact = words[places], counts, values[places], is_exact

    def merge(self, other: Tally) -> Tally:
        words, counts = np.concatenate([self.words, other.words]), np.concatenate([self.counts, other.counts])
        values = np.concatenate([self.values, other.values], dtype=object)
        return Tally(words, counts, values, self.is_exact and other.is_exact)

    def common(self) -> list[dict[str, Any]]:
        top = np.argsort(-self.counts, kind="stable")[:_COMMON]
        pairs = zip(self.values[top].tolist(), self.counts[top].tolist(), strict=True)
        return [{"value": _shown(value), "count": n} for value, n in pairs if n > 1 or self.is_exact]


def _text(value: bytes) -> str | None:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return None


def _shown(value: Any) -> Any:
    """Bytes that are not UTF-8 are given as `tfd cat` gives them."""
    if not isinstance(value, bytes):
        return value
    head, is_cut = value[:_SHOWN_BYTES], len(value) > _SHOWN_BYTES
    for end in range(len(head), len(head) - (4 if is_cut else 1), -1):  # The cut may be within a character.
        if (text := _text(head[:end])) is not None:
            return text + "…" * is_cut
    return {"base64": base64.b64encode(head).decode()}


class Feature:
    """What is known of one name. `parts` has what applies of "values", "lengths", "bytes" and "common"."""

    def __init__(self, columns: list[Column], words: list[Any]) -> None:
        self.parts: dict[str, Any] = {}
        self.types: set[str] = set()
        lengths = columns[0].lengths
        if len(columns) > 1:
            lengths = _grouped(*(np.concatenate([c[at] for c in columns]) for at in (1, 2)))[1]
        self._add("lengths", Numbers(np.sort(lengths)))
        self.counts = Counter(present=len(lengths), nan=0, inf=0)
        for column, own in zip(columns, words, strict=True):
            if len(own) and column.values.dtype == object:
                self._add_bytes(column.values, own)
            elif len(own):
                self._add_numbers(column.values)
        self.orders: set[Any] = set()  # The comparisons that hold between each value and the next.
        if len(columns) == 1 and (lengths == 1).all():
            items = columns[0].values.tolist()
            self.orders = {op for op in (operator.le, operator.ge) if all(map(op, items, items[1:]))}
            self.first, self.last = items[0], items[-1]

    def _add(self, name: str, part: Any) -> None:
        self.parts[name] = self.parts[name].merge(part) if name in self.parts else part

    def _add_bytes(self, values: Any, words: Any) -> None:
        items = values.tolist()
        sizes = Numbers(np.sort(np.fromiter(map(len, items), np.int64, len(items))))
        is_text = _text(items[0]) is not None and _text(b"\n".join(items)) is not None
        self.types.add("text" if is_text else "bytes")
        tally = Tally(words, np.ones(len(words), np.int64), values)
        if sizes.high > _SHOWN_BYTES:
            tally.values[:] = [value[: _SHOWN_BYTES + 1] for value in tally.values]
        self._add("bytes", sizes)
        self._add("common", tally)

    def _add_numbers(self, values: Any) -> None:
        self.types.add(values.dtype.name)
        ordered = np.sort(values.view(np.uint8) if values.dtype == bool else values)
        if is_float := values.dtype.kind == "f":  # NaN sorts last.
            edges = np.array([-np.inf, np.inf], ordered.dtype)
            (start, end), stop = ordered.searchsorted(edges, "right"), ordered.searchsorted(edges[1])
            self.counts.update(nan=int(len(ordered) - end), inf=int(start + end - stop))
            if not len(ordered := ordered[start:stop]):
                return
        numbers = Numbers(ordered)
        is_counted = numbers.is_exact or not is_float  # So many floats seldom repeat.
        starts = _starts(ordered if is_counted else ordered[:0])
        points, counts = ordered[starts] + 0, np.diff(starts, append=len(ordered))  # -0.0 + 0 is 0.0.
        self._add("common", Tally(words_of(points), counts, points, is_counted))
        self._add("values", numbers)

    def merge(self, other: Feature) -> None:
        self.counts.update(other.counts)
        self.types |= other.types
        for name, part in other.parts.items():
            self._add(name, part)
        self.orders &= other.orders
        if self.orders:
            is_alike = isinstance(self.last, bytes) == isinstance(other.first, bytes)
            self.orders = {op for op in self.orders if is_alike and op(self.last, other.first)}
            self.last = other.last

    def figures(self, records: int) -> dict[str, Any]:
        parts, types = self.parts, sorted(self.types - {"text"} if "bytes" in self.types else self.types)
        entry: dict[str, Any] = {"type": " and ".join(types) or "empty", **self.counts}
        entry["missing"] = records - entry["present"]
        entry |= dict.fromkeys(["min", "max", "mean", "std", "quantiles", "distinct"]) | {"common": []}
        entry |= parts["values"].figures() if "values" in parts else {}
        entry |= {name: parts[name].figures() for name in ("lengths", "bytes") if name in parts}
        if tally := parts.get("common"):
            entry |= {"common": tally.common(), "distinct": len(tally.words) if tally.is_exact else None}
        is_sorted = len(self.orders) == 1 and not entry["missing"]
        entry["sorted"] = ("ascending" if operator.le in self.orders else "descending") if is_sorted else None
        drawn = next(name for name in ("values", "bytes", "lengths") if name in parts)
        entry["histogram"] = parts[drawn].histogram("values" if drawn == "values" else "lengths")
        names = {"values": "quantiles", "common": "common"}
        rough = [names.get(name, f"{name}.quantiles") for name, part in parts.items() if not part.is_exact]
        return entry | {"approximate": sorted(rough + ["histogram"] * (not parts[drawn].is_exact))}
