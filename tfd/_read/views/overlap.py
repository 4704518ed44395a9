"""Refuses a slice or a selection of a mix whose samples are also in the rest of that mix."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tfd._read.views.combining import Union, grouped
from tfd._read.views.mixing import Mixed, Resampled
from tfd._read.views.node import Node, Wrapper
from tfd._read.views.selection import Selection
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.views.node import Positions

_MOST_CHECKED = 1 << 22


def refuse_overlap(node: Node, chosen: range | Positions) -> None:
    """Raise if holding these positions out would not hold their samples out."""
    if not node.repeats_samples() or not len(chosen):
        return
    if node.length > max(_MOST_CHECKED, 0 if isinstance(chosen, range) else 64 * len(chosen)):
        overlaps = len(chosen) < node.length
    else:
        inside = np.zeros(node.length, bool)
        inside[np.arange(chosen.start, chosen.stop, chosen.step) if isinstance(chosen, range) else chosen] = (
            True
        )
        overlaps = _overlaps(node, np.arange(node.length), inside)
    if overlaps:
        raise InputError(
            "This part of a mix shares samples with the rest, since the mix repeats them or draws new ones "
            "in each epoch. Slice, filter or split the datasets before you mix them, and set the size with "
            "length=. If the overlap does no harm, pass allow_overlap=True to mix."
        )


def _overlaps(node: Node, positions: Positions, inside: NDArray[np.bool_]) -> bool:
    if not node.repeats_samples() or inside.all() or not inside.any():
        return False
    if isinstance(node, (Selection, Wrapper)):
        return _overlaps(
            node.parent, node.many(positions) if isinstance(node, Selection) else positions, inside
        )
    if not isinstance(node, Union):
        return True
    if isinstance(node, Resampled):
        children = node.sources(positions)
        return node.guards_overlap and bool(np.isin(children[inside], children[~inside]).any())
    children, inner = node.route(positions)
    for child, rows in grouped(children, np.arange(len(inner)))[0]:
        own, held = inner[rows], inside[rows]
        if isinstance(node, Mixed) and node.guards_overlap and np.isin(own[held], own[~held]).any():
            return True
        if _overlaps(node.children[child], own, held):
            return True
    return False
