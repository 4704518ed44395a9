"""Gives each further copy of a sample its own random numbers. They are a stored format: never change them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._order.shuffles import derive
from tfd._read.views.combining import Concatenated, Union
from tfd._read.views.view import PLAIN, Context, Part, View, walk

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.views.view import Positions


class Copies(View):
    """All of the parent's samples. Those that `is_copy` marks, by default all, draw other numbers."""

    def __init__(self, parent: View, is_copy: NDArray[np.bool_] | None, salt: int) -> None:
        super().__init__(parent.length, parent.description, [parent])
        self.is_copy, self.salt = is_copy, salt

    def parts(self, positions: Positions, context: Context) -> list[Part]:
        draws = np.zeros_like(positions) if context.draws is None else context.draws
        own = 1 + _core.permute(positions, 1 << 62, self.salt, draws)
        own = own if self.is_copy is None else np.where(self.is_copy[positions], own, draws)
        return [Part(self.children[0], positions, context._replace(draws=own))]

    def read(self, positions: Positions, context: Context) -> Any:
        return self.children[0].read(positions, self.parts(positions, context)[0].context)


def separate_repeats(view: View, positions: Positions) -> View:
    """Return the view, made by selecting these positions, with other numbers for each repeat."""
    if not view.description.random_layers:
        return view
    is_copy = np.ones(len(positions), bool)
    is_copy[np.unique(positions, return_index=True)[1]] = False
    return Copies(view, is_copy, derive("copies", view.description.identity)) if is_copy.any() else view


def separate(views: Sequence[View]) -> list[View]:
    """Return the views, with other numbers for the samples that an earlier one would draw alike."""
    streams = [{each.random_stream for each in walk(v)} if v.description.random_layers else () for v in views]
    shared = {s for s, count in Counter(s for own in streams for s in own).items() if s and count > 1}
    salt = derive("copies", *(view.description.identity for view in views)) if shared else 0
    used: dict[Hashable, Any] = {}  # For each stream: True, or which of its positions.
    result = list(views)
    for number, view in enumerate(views):
        if shared.isdisjoint(streams[number]):
            continue
        is_copy, uses = np.zeros(view.length, bool), list(_uses(view, slice(None), slice(None), shared))
        for layer, rows, positions in uses:
            earlier = used.get(layer.random_stream, False)
            is_copy[rows] |= earlier if isinstance(earlier, bool) else earlier[positions]
        for layer, _, positions in uses:
            if isinstance(positions, slice):
                used[layer.random_stream] = True
            elif used.get(layer.random_stream) is not True:
                used.setdefault(layer.random_stream, np.zeros(layer.length, bool))[positions] = True
        if is_copy.any():
            result[number] = Copies(view, None if is_copy.all() else is_copy, derive(salt, number))
    return result


def _uses(view: View, rows: Any, positions: Any, streams: set[Hashable]) -> Iterator[tuple[View, Any, Any]]:
    """Yield the random views under some `rows`, and their positions there. A slice stands for all."""
    if view.random_stream in streams:
        yield view, rows, positions
    if not view.description.random_layers or (isinstance(view, Union) and not isinstance(view, Concatenated)):
        return  # A mix gives its children seeds of their own.
    if type(view).parts is View.parts or isinstance(view, Copies):
        yield from (use for child in view.children for use in _uses(child, rows, positions, streams))
        return
    positions = np.arange(view.length) if isinstance(positions, slice) else positions
    rows = np.arange(len(positions)) if isinstance(rows, slice) else rows
    for part in view.parts(positions, PLAIN):
        yield from _uses(part.view, rows[part.rows], part.positions, streams)
