"""Makes slices, selections and concatenations, without letting them pile up on one another.

However many are applied in turn, the result is at most a concatenation of slices of selections from a
concatenation of other views. It keeps the description of the nested view that it replaces.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfd._read.views.combining import Concatenated
from tfd._read.views.selection import Choice, Picked, Sliced
from tfd._read.views.view import PLAIN, View

if TYPE_CHECKING:
    from tfd._read.views.view import Positions


def sliced(parent: View, chosen: range) -> Choice:
    """Return the parent's samples at a range of positions."""
    nested = Sliced(parent, chosen)
    if isinstance(parent, Sliced):
        return Sliced(parent.parent, _moved(chosen, parent.chosen.start, parent.chosen.step)).replacing(
            nested
        )
    if isinstance(parent, Concatenated) and parent.has_selections:
        return Concatenated(_parts(parent, chosen)).replacing(nested)
    return nested


def picked(parent: View, positions: Positions) -> View:
    """Return the parent's samples at some positions."""
    nested = Picked(parent, positions)
    if not len(positions):
        return sliced(parent, range(0)).replacing(nested)
    while isinstance(parent, (Sliced, Picked)):
        positions = parent.many(positions)
        parent = parent.parent
    if isinstance(parent, Concatenated) and parent.has_selections:
        spans: dict[View, range] = {}
        positions = _resolved(parent, positions, spans)
        parent = Concatenated(list(spans)).replacing(nested)
    return nested if parent is nested.parent else Picked(parent, positions).replacing(nested)


def concatenated(views: Sequence[View]) -> View:
    """Return the views one after another."""
    parts = [part for view in views for part in (view.children if isinstance(view, Concatenated) else [view])]
    return Concatenated([part for part in parts if part.length] or parts[:1]).replacing(Concatenated(views))


def _moved(chosen: range, start: int, step: int = 1) -> range:
    """`start + step * i` for each `i` in a range."""
    first = start + step * chosen.start if chosen else 0
    step = step * chosen.step if len(chosen) > 1 else 1  # Or repeated strides would overflow int64.
    return range(first, first + step * len(chosen), step)


def _parts(whole: Concatenated, chosen: range) -> list[View]:
    """Return a slice of a concatenation, as slices of its children."""
    direction, starts = 1 if chosen.step > 0 else -1, whole.starts.data
    rest = chosen[::direction]
    parts: list[View] = []
    while rest:
        number = bisect.bisect_right(starts, rest[0]) - 1
        child, count = whole.children[number], bisect.bisect_left(rest, starts[number + 1])
        own, rest = _moved(rest[:count][::direction], -starts[number]), rest[count:]
        parts.append(child if own == range(child.length) else sliced(child, own))
    return parts[::direction] or [sliced(whole.children[0], range(0))]


def _resolved(view: View, positions: Positions, spans: dict[View, range]) -> Positions:
    """Locate the samples in the views underneath, put end to end. Adds those views to `spans`."""
    if isinstance(view, (Sliced, Picked)):
        return _resolved(view.parent, view.many(positions), spans)
    if isinstance(view, Concatenated):
        resolved = np.empty_like(positions)
        for child, share, _, rows in view.parts(positions, PLAIN):
            resolved[rows] = _resolved(child, share, spans)
        return resolved
    end = next(reversed(spans.values()), range(0)).stop
    return positions + spans.setdefault(view, range(end, end + view.length)).start
