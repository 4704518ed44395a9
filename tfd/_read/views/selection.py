"""Views that pick and reorder another view's samples."""

from __future__ import annotations

import bisect
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._read.views.identity import digest
from tfd._read.views.key_index import KeyIndex
from tfd._read.views.view import Context, Description, Found, Part, Search, View
from tfd._util.lazy import cached_property

if TYPE_CHECKING:
    from tfd._read.views.view import Positions


class Choice(View):
    """Each of its samples is one of its children's, as it is."""

    def route(self, positions: Positions, epoch: int = 0) -> tuple[Positions, Positions]:
        """Return each position's child, and its position there."""
        raise NotImplementedError

    def one(self, position: int) -> tuple[View, int]:
        """Do `parts` for one position, quickly."""
        raise NotImplementedError

    def sample(self, position: int, context: Context) -> Any:
        child, inner = self.one(position)
        return child.sample(inner, context)

    def replacing(self, other: View) -> Choice:
        """Give this new view the description of another that has the same samples, and return it."""
        self.description = other.description
        return self


class Selection(Choice):
    """Subclasses say which of the parent's positions each of theirs is."""

    def __init__(self, parent: View, length: int, description: Description) -> None:
        super().__init__(length, description, [parent])
        self.parent = parent

    def many(self, positions: Positions) -> Positions:
        raise NotImplementedError

    def inverse(self, positions: Positions) -> Found:
        """Return where the parent's positions are in this view."""
        raise NotImplementedError

    def route(self, positions: Positions, epoch: int = 0) -> tuple[Positions, Positions]:
        return np.zeros_like(positions), self.many(positions)

    def parts(self, positions: Positions, context: Context) -> list[Part]:
        return [Part(self.parent, self.many(positions), context)]

    def read(self, positions: Positions, context: Context) -> Any:
        return self.parent.read(self.many(positions), context)

    @cached_property
    def key_index(self) -> KeyIndex:
        return KeyIndex(self)

    def find(self, search: Search) -> Found:
        inner, is_repeated = search.within(self.parent)
        positions, repeats = self.inverse(inner)
        positions[inner < 0] = -1
        if is_repeated and len(outside := np.flatnonzero((positions < 0) & (inner >= 0))):
            # The parent gives only one of a key's positions, and this view may have another.
            positions[outside] = self.key_index.find(self, self.parent.keys(inner[outside])).positions
        return Found(positions, is_repeated or repeats)


class Sliced(Selection):
    def __init__(self, parent: View, chosen: range) -> None:
        identity = parent.description.identity
        if chosen != range(parent.length):
            identity = digest("slice", identity, chosen.start, chosen.step, len(chosen))
        super().__init__(parent, len(chosen), parent.description._replace(identity=identity))
        self.chosen = chosen

    def one(self, position: int) -> tuple[View, int]:
        return self.parent, self.chosen[position]

    def many(self, positions: Positions) -> Positions:
        start, step = self.chosen.start, self.chosen.step
        return (positions if step == 1 else positions * step) + start

    def inverse(self, positions: Positions) -> Found:
        steps, rest = np.divmod(positions - self.chosen.start, self.chosen.step)
        return Found(np.where((rest == 0) & (steps >= 0) & (steps < self.length), steps, -1), False)


class Runs(Selection):
    """Runs of the parent's positions, one after another: its files in another order, for example."""

    def __init__(self, parent: View, firsts: Positions, lengths: Positions) -> None:
        self.firsts, self.lengths = firsts[lengths > 0], lengths[lengths > 0]
        self.starts = np.cumsum(self.lengths) - self.lengths
        checks = _core.crc32c(self.firsts), _core.crc32c(self.lengths)
        identity = digest("runs", parent.description.identity, *checks)
        super().__init__(parent, int(lengths.sum()), parent.description._replace(identity=identity))

    def one(self, position: int) -> tuple[View, int]:
        run = bisect.bisect_right(self.starts.data, position) - 1
        return self.parent, self.firsts.item(run) + position - self.starts.item(run)

    def many(self, positions: Positions) -> Positions:
        runs = np.searchsorted(self.starts, positions, "right") - 1
        return self.firsts[runs] + positions - self.starts[runs]

    def inverse(self, positions: Positions) -> Found:
        if not self.length:
            return Found(np.full_like(positions, -1), False)
        order = np.argsort(self.firsts, kind="stable")
        runs = order[np.searchsorted(self.firsts[order], positions, "right") - 1]
        within = positions - self.firsts[runs]
        return Found(
            np.where((within >= 0) & (within < self.lengths[runs]), self.starts[runs] + within, -1), False
        )


class Picked(Selection):
    def __init__(self, parent: View, picked: Positions) -> None:
        identity = digest("select", parent.description.identity, len(picked), _core.crc32c(picked))
        super().__init__(parent, len(picked), parent.description._replace(identity=identity))
        self.picked = picked

    def one(self, position: int) -> tuple[View, int]:
        return self.parent, self.picked.item(position)

    def many(self, positions: Positions) -> Positions:
        return self.picked[positions]

    @cached_property
    def _order(self) -> Positions:
        return np.argsort(self.picked, kind="stable")

    def inverse(self, positions: Positions) -> Found:
        if not self.length:
            return Found(np.full_like(positions, -1), False)
        starts, stops = (
            np.searchsorted(self.picked, positions, side, self._order) for side in ("left", "right")
        )
        return Found(np.where(stops > starts, self._order[stops - 1], -1), bool((stops - starts > 1).any()))
