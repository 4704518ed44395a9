"""Reads a batch from many views at once, since a read of each would cost more than its few samples do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._read.columns.reading import Query
from tfd._read.views.selection import Choice, Sliced
from tfd._read.views.view import Context, Together, View
from tfd._util.lazy import cached_property

if TYPE_CHECKING:
    from tfd._read.views.view import Positions


def grouped(labels: Positions) -> Iterator[tuple[int, Positions]]:
    """Yield each label with the rows that have it."""
    ordered = labels[order := labels.argsort(kind="stable")]
    stops = [*((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist(), len(order)]
    return ((ordered.item(a), order[a:b]) for a, b in zip([0, *stops], stops, strict=False) if b)


class Gatherer(Together):
    """Follows the samples of some views through all that only chooses samples, down to its `ends`."""

    def __init__(self, views: Sequence[View]) -> None:
        ends: dict[View, int] = {}
        choices: dict[Choice, int] = {}
        links = []  # For each view: an end's number or ~ a choice's, and the slice that it takes of that.
        self._choices: list[tuple[Choice, int]] = []  # Each with the number of its first child's link.
        for view in (waiting := list(views)):
            start, step = 0, 1
            while isinstance(view, Sliced):
                own, view = view.chosen, view.children[0]
                start, step = own.start + start * own.step, step * own.step if len(own) > 1 else 0
            if not isinstance(view, Choice) or view.description.random_layers:
                links.append((ends.setdefault(view, len(ends)), start, step))
                continue
            if view not in choices:
                choices[view] = len(choices)
                self._choices.append((view, len(waiting)))
                waiting += view.children
            links.append((~choices[view], start, step))
        self.ends = list(ends)
        self._is_direct = links == [(number, 0, 1) for number in range(len(views))]
        self._targets, self._starts, self._steps = np.array(links, np.int64).T.copy()

    def locate(self, sources: Positions, positions: Positions) -> tuple[Positions, Positions]:
        """Return the end that each sample is from, and its position there."""
        if self._is_direct:
            return sources, positions
        ends, positions = self._targets[sources], positions * self._steps[sources] + self._starts[sources]
        while self._choices and len(waiting := np.flatnonzero(ends < 0)):
            links = np.empty_like(ends)
            for number, chosen in grouped(~ends[waiting]):
                (choice, first), rows = self._choices[number], waiting[chosen]
                children, positions[rows] = choice.route(positions[rows])
                links[rows] = first + children
            links = links[waiting]
            ends[waiting] = self._targets[links]
            positions[waiting] = positions[waiting] * self._steps[links] + self._starts[links]
        return ends, positions

    @cached_property
    def together(self) -> Together | None:
        kind = type(self.ends[0])
        return kind.together(self.ends) if all(type(end) is kind for end in self.ends) else None

    def read(self, sources: Positions, positions: Positions, context: Context) -> Any:
        return self.together and self.together.read(*self.locate(sources, positions), context)

    def column(self, query: Query, sources: Positions, positions: Positions, context: Context) -> Any:
        return self.together and self.together.column(query, *self.locate(sources, positions), context)
