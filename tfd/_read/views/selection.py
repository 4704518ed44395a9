"""Views that pick and reorder another node's samples."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.parser import Parser
from tfd._read.columns.reading import Query
from tfd._read.table import Table
from tfd._read.views.node import EpochSeed, Node, View, digest, may_repeat_keys
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.requests import Extents
    from tfd._read.views.node import Positions


class Selection(View):
    """Subclasses say which of the parent's positions each of theirs is."""

    def __init__(self, parent: Node, length: int, identity: str) -> None:
        self.parent = parent  # First, so that pickling a long chain of views recurses less deeply.
        super().__init__([parent], length, identity)

    def one(self, position: int) -> int:
        return int(self.many(np.array([position], np.int64))[0])

    def many(self, positions: Positions) -> Positions:
        raise NotImplementedError

    def inverse(self, positions: Positions) -> Positions:
        """Return where the parent's positions are in this view, or -1."""
        raise NotImplementedError

    def seed_for(self, positions: Positions, epoch_seed: EpochSeed) -> EpochSeed:
        """Return the seed under which the parent is read."""
        return epoch_seed

    def sample(self, position: int, epoch_seed: EpochSeed) -> Any:
        return self.parent.sample(self.one(position), epoch_seed)

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        return self.parent.samples(self.many(positions), self.seed_for(positions, epoch_seed))

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        return self.parent.batch(self.many(positions), self.seed_for(positions, epoch_seed))

    def raw(self, position: int) -> bytes:
        return self.parent.raw(self.one(position))

    def column(self, query: Query, positions: Positions | None) -> Any:
        return self.parent.column(
            query, self.many(np.arange(self.length) if positions is None else positions)
        )

    def shared_parser(self) -> Parser | None:
        return self.parent.shared_parser()

    def key(self, position: int) -> str:
        return self.parent.key(self.one(position))

    def origins(self, position: int) -> list[tuple[str, str]]:
        return self.parent.origins(self.one(position))

    def locate(self, find_in: Callable[[Node], Positions]) -> Positions:
        found = find_in(self.parent)
        positions = np.where(found < 0, -1, self.inverse(found))
        outside = np.flatnonzero((positions < 0) & (found >= 0)).tolist()
        if outside and may_repeat_keys(self.parent):
            # The parent gives one of a key's positions only, and another may be in this view.
            names = [self.parent.key(int(found[i])) for i in outside]
            last = dict.fromkeys(names, -1)
            for position in range(self.length):
                with contextlib.suppress(SchemaError):
                    if (name := self.key(position)) in last:
                        last[name] = position
            positions[outside] = [last[name] for name in names]
        return positions

    def keys(self, positions: Positions) -> list[str]:
        return self.parent.keys(self.many(positions))

    def extents(
        self, positions: Positions, steps: Positions, epoch_seed: EpochSeed
    ) -> Iterator[tuple[Table, Extents]]:
        return self.parent.extents(self.many(positions), steps, self.seed_for(positions, epoch_seed))


class Sliced(Selection):
    def __init__(self, parent: Node, chosen: range) -> None:
        identity = parent.identity()
        if chosen != range(parent.length):
            identity = digest("slice", identity, chosen.start, chosen.step, len(chosen))
        super().__init__(parent, len(chosen), identity)
        self.chosen = chosen

    def one(self, position: int) -> int:
        return self.chosen[position]

    def many(self, positions: Positions) -> Positions:
        start, step = self.chosen.start, self.chosen.step
        return (positions if step == 1 else positions * step) + start

    def inverse(self, positions: Positions) -> Positions:
        steps, rest = np.divmod(positions - self.chosen.start, self.chosen.step)
        return np.where((rest == 0) & (steps >= 0) & (steps < self.length), steps, -1)


class Runs(Selection):
    """Runs of the parent's positions, one after another: its files in another order, for example."""

    def __init__(self, parent: Node, firsts: Positions, lengths: Positions) -> None:
        self.firsts, self.lengths = firsts[lengths > 0], lengths[lengths > 0]
        self.starts = np.cumsum(self.lengths) - self.lengths
        identity = digest("runs", parent.identity(), _core.crc32c(self.firsts), _core.crc32c(self.lengths))
        super().__init__(parent, int(lengths.sum()), identity)

    def one(self, position: int) -> int:
        run = bisect.bisect_right(self.starts.data, position) - 1
        return self.firsts.item(run) + position - self.starts.item(run)

    def many(self, positions: Positions) -> Positions:
        runs = np.searchsorted(self.starts, positions, "right") - 1
        return self.firsts[runs] + positions - self.starts[runs]

    def inverse(self, positions: Positions) -> Positions:
        if not self.length:
            return np.full_like(positions, -1)
        order = np.argsort(self.firsts, kind="stable")
        runs = order[np.searchsorted(self.firsts[order], positions, "right") - 1]
        within = positions - self.firsts[runs]
        return np.where((within >= 0) & (within < self.lengths[runs]), self.starts[runs] + within, -1)


class Picked(Selection):
    def __init__(self, parent: Node, picked: Positions) -> None:
        identity = digest("select", parent.identity(), len(picked), _core.crc32c(picked))
        super().__init__(parent, len(picked), identity)
        self.picked = picked
        self._order: Positions | None = None
        self._repeats: bool | None = None

    def one(self, position: int) -> int:
        return self.picked.item(position)

    def many(self, positions: Positions) -> Positions:
        return self.picked[positions]

    def repeats_keys(self) -> bool:
        if self._repeats is None:
            self._repeats = len(np.unique(self.picked)) < self.length
        return self._repeats

    def inverse(self, positions: Positions) -> Positions:
        if not self.length:
            return np.full_like(positions, -1)
        if self._order is None:
            self._order = np.argsort(self.picked, kind="stable")
        last = self._order[np.searchsorted(self.picked, positions, "right", self._order) - 1]
        return np.where(self.picked[last] == positions, last, -1)
