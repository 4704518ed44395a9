"""Tells which features a view has, from its schema or its records, and sums a view up."""

from __future__ import annotations

import contextlib
import json
from typing import Any

import numpy as np

from tfd._read.columns.reading import Query
from tfd._read.views.files import Records
from tfd._read.views.view import View, evenly, walk
from tfd._util.messages import counted, escape
from tfd.errors import Error, SchemaError

_PROBES = 8
_NAMES_SHOWN = 50
_VIEWS = {  # For each class, the call that makes it.
    "Sliced": "slice", "Picked": "select", "Concatenated": "concat", "Mixed": "mix", "Resampled": "mix",
    "Joined": "join", "Mapped": "map", "Parsed": "map", "Decoded": "decode", "Packed": "pack",
    "Steps": "steps",
}  # fmt: skip


def _files(view: View) -> list[Records]:
    return [each for each in walk(view) if isinstance(each, Records)]


def stores(view: View, name: str, along: tuple[Query, ...] = ()) -> bool:
    """Return whether the samples may have this feature."""
    known = view.description
    if name in known.schema or known.is_mapped:
        return True
    query = Query(name, "lengths", along=along)
    return any(leaf.description.is_uneven and leaf.has(query) for leaf in _files(view))


def seen_features(view: View) -> set[str]:
    """Return the features of a few records of each dataset underneath, whether or not they are read."""
    records = ((leaf, at) for leaf in _files(view) for at in evenly(leaf.length, _PROBES).tolist())
    return {name for leaf, at in records for name in leaf.table.fields(at) or ()}


def _seen_items(view: View, query: Query) -> set[str]:
    """Return the keys that a few records have in a JSON feature, as deep along the query's item as exists."""
    found: set[str] = set()
    for leaf in _files(view):
        with contextlib.suppress(Error, ValueError):
            for row in leaf.column(
                Query(query.name, default=b"{}", cached=False), evenly(leaf.length, _PROBES)
            ):
                value: Any = json.loads(b"".join(row))
                for step in query.item:
                    if isinstance(value, dict) and isinstance(value.get(step), dict):
                        value = value[step]
                found.update(value if isinstance(value, dict) else ())
    return found


def listed(names: set[str]) -> str:
    return escape(", ".join(sorted(names)[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)) or "none"


def summary(view: View) -> list[str]:
    """Describe a view's size, files, features and views. It reads at most one record, and only locally."""
    known, facts = view.description, [counted(view.length, "sample")]
    names = set(map(str, known.schema))
    if files := list(dict.fromkeys(path for table in known.tables for path in table.config.texts)):
        facts.append(f"{counted(len(files), 'file')}: {escape(files[0])}{', ...' * (len(files) > 1)}")
        if known.is_uneven and "://" not in files[0] and len(known.tables[0]):
            with contextlib.suppress(Error, OSError):
                names.update(known.tables[0].fields(0) or ())
    if names:
        label = "stored features" if known.is_mapped else "features"
        facts.append(f"{label}{' include' * known.is_uneven}: {listed(names)}")
    calls, level = list[str](), [view]
    while level:
        calls += [_VIEWS[kind] for each in level if (kind := type(each).__name__) in _VIEWS]
        level = list(dict.fromkeys(child for each in level for child in each.children))
    return facts + [f"views: {', '.join(dict.fromkeys(reversed(calls)))}"] * bool(calls)


def checked_column(view: View, query: Query) -> Any:
    """Return a whole column. A default that would stand for every sample hides a wrong name."""
    column = view.column(query, None)
    if query.default is None or not view.length:
        return column
    if isinstance(column, np.ndarray) and ((column != column[0]) & (column == column)).any():
        return column
    files = _files(view)
    is_added = query.name in view.description.schema and all(
        query.name not in f.description.schema for f in files
    )
    if is_added or not files or any(leaf.has(query) for leaf in files):
        return column
    items = _seen_items(view, query) if query.item else None
    found = f"items include: {listed(items)}" if items else f"features include: {listed(seen_features(view))}"
    raise SchemaError(f"No sample has {query.label}, so all would get the default. The {found}.")
