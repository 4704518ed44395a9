"""Chooses a node's samples by their keys alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tfd import _core
from tfd._read.views.files import FileNode
from tfd._read.views.flattening import picked
from tfd._read.views.node import Node, in_chunks, walk

if TYPE_CHECKING:
    from numpy.typing import NDArray


def key_hashes(node: Node) -> NDArray[np.uint64]:
    hashes = np.empty(node.length, np.uint64)
    for positions in in_chunks(node.length):
        hashes[positions] = _core.hash_keys(node.keys(positions))
    return hashes


def unique(node: Node) -> Node:
    """Return the node without the samples whose key finds another one."""
    nodes = list(walk(node))
    if not any(len(each.children) > 1 or each.repeats_keys() for each in nodes):
        return node
    for each in nodes:
        if isinstance(each, FileNode):
            each.repeats_reported = True  # The caller knows.
    hashes = key_hashes(node)
    ordered = np.sort(hashes)
    doubtful = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
    kept = np.ones(node.length, bool)
    kept[doubtful] = node.find(node.keys(doubtful)) == doubtful
    return node if kept.all() else picked(node, np.flatnonzero(kept))
