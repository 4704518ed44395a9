"""Gives each further copy of a sample its own random numbers. They are a stored format: never change them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._order.shuffles import derive
from tfd._read.views.combining import Concatenated, grouped
from tfd._read.views.node import EpochSeed, Node, walk
from tfd._read.views.selection import Selection

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.views.node import Positions


class Copies(Selection):
    """All of the parent's samples. Those that `is_copy` marks, by default all, draw other numbers."""

    def __init__(self, parent: Node, is_copy: NDArray[np.bool_] | None, salt: int) -> None:
        super().__init__(parent, parent.length, parent.identity())
        self.is_copy, self.salt = is_copy, salt

    def many(self, positions: Positions) -> Positions:
        return positions

    def inverse(self, positions: Positions) -> Positions:
        return positions

    def sample(self, position: int, epoch_seed: EpochSeed) -> Any:
        return self.parent.sample(position, self.seed_for(np.array([position], np.int64), epoch_seed))

    def seed_for(self, positions: Positions, epoch_seed: EpochSeed) -> EpochSeed:
        draws = np.zeros_like(positions) if epoch_seed.draws is None else epoch_seed.draws
        own = 1 + _core.permute(positions, 1 << 62, self.salt, draws)
        return epoch_seed._replace(
            draws=own if self.is_copy is None else np.where(self.is_copy[positions], own, draws)
        )


def separate_repeats(view: Node, positions: Positions) -> Node:
    """Return the view, made by selecting these positions, with other numbers for each repeat."""
    if not view.random_layers():
        return view
    is_copy = np.ones(len(positions), bool)
    is_copy[np.unique(positions, return_index=True)[1]] = False
    return Copies(view, is_copy, derive("copies", view.identity())) if is_copy.any() else view


def separate(nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes, with other numbers for the samples that an earlier one would draw alike."""
    streams = [
        {each.random_stream() for each in walk(n)} - {None} if n.random_layers() else () for n in nodes
    ]
    shared = {stream for stream, count in Counter(s for own in streams for s in own).items() if count > 1}
    key = derive("copies", *(node.identity() for node in nodes)) if shared else 0
    used: dict[Hashable, NDArray[np.bool_]] = {}
    whole: set[Hashable] = set()
    result = list(nodes)
    for number, node in enumerate(nodes):
        if shared.isdisjoint(streams[number]):
            continue
        is_copy, uses = np.zeros(node.length, bool), list(_uses(node, slice(None), None, shared))
        for layer, rows, positions in uses:
            if (stream := layer.random_stream()) in whole:
                is_copy[rows] = True
            elif stream in used:
                is_copy[rows] |= used[stream][slice(None) if positions is None else positions]
        for layer, _, positions in uses:
            if positions is None:
                whole.add(layer.random_stream())
            else:
                used.setdefault(layer.random_stream(), np.zeros(layer.length, bool))[positions] = True
        if is_copy.any():
            result[number] = Copies(node, None if is_copy.all() else is_copy, derive(key, number))
    return result


def _uses(
    node: Node, rows: Any, positions: Positions | None, streams: set[Hashable]
) -> Iterator[tuple[Node, Any, Positions | None]]:
    """Yield the random nodes under some `rows` of a view, and their positions there. None is all of them."""
    if node.random_stream() in streams:
        yield node, rows, positions
    if not node.random_layers():
        return
    if isinstance(node, (Selection, Concatenated)):
        positions = np.arange(node.length) if positions is None else positions
        rows = np.arange(len(positions)) if isinstance(rows, slice) else rows
    if isinstance(node, Concatenated):
        assert positions is not None
        children, inner = node.route(positions)
        for child, chosen in grouped(children, np.arange(len(inner)))[0]:
            yield from _uses(node.children[child], rows[chosen], inner[chosen], streams)
    elif isinstance(node, Selection):
        assert positions is not None
        yield from _uses(node.parent, rows, node.many(positions), streams)
    elif hasattr(node, "parent"):
        yield from _uses(node.parent, rows, positions, streams)
