"""Looks at a few stored records to tell which features a view has, without a scan."""

from __future__ import annotations

import contextlib
import json
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._read.columns.reading import Query
from tfd._read.views.files import FileNode
from tfd._read.views.node import Node, walk
from tfd._util.messages import escape
from tfd.errors import Error, SchemaError

if TYPE_CHECKING:
    from tfd._read.views.node import Positions

_PROBES = 8
_NAMES_SHOWN = 50


def evenly(length: int, count: int = _PROBES) -> Positions:
    """Return up to `count` positions, evenly apart."""
    return np.arange(0, length, -(-length // count) or 1, dtype=np.int64)


def _files(node: Node) -> list[FileNode]:
    return [each for each in walk(node, joined=True) if isinstance(each, FileNode)]


def seen_features(node: Node) -> set[str]:
    """Return the features of a few records of each dataset underneath, whether or not they are read."""
    return {name for leaf in _files(node) for at in evenly(leaf.length).tolist() for name in leaf.fields(at)}


def seen_items(node: Node, query: Query) -> set[str]:
    """Return the keys that a few records have in a JSON feature, as deep along the query's item as exists."""
    found: set[str] = set()
    for leaf in _files(node):
        with contextlib.suppress(Error, ValueError):
            for row in leaf.column(Query(query.name, default=b"{}", cached=False), evenly(leaf.length)):
                value: Any = json.loads(b"".join(row))
                for step in query.item:
                    if isinstance(value, dict) and isinstance(value.get(step), dict):
                        value = value[step]
                found.update(value if isinstance(value, dict) else ())
    return found


def listed(names: set[str]) -> str:
    return escape(", ".join(sorted(names)[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)) or "none"


def checked_column(node: Node, query: Query) -> Any:
    """Return a whole column. A default that would stand for every sample hides a wrong name."""
    column = node.column(query, None)
    if query.default is not None and node.length and not node.has(query):
        items = seen_items(node, query) if query.item else None
        found = (
            f"items include: {listed(items)}" if items else f"features include: {listed(seen_features(node))}"
        )
        raise SchemaError(f"No sample has {query.label}, so all would get the default. The {found}.")
    return column
