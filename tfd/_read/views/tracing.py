"""Follows a sample down to its record: to give its bytes or its key, or to name it in an error."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfd._read.views.selection import Choice
from tfd._read.views.view import Context, View
from tfd._util.messages import add_note, escape
from tfd.errors import Error, SchemaError

_RAISED = "This was raised for "


class Leaf(View):
    """A view with no children."""

    def key(self, position: int) -> str:
        return str(self.keys(np.array([position], np.int64))[0])

    def raw(self, position: int) -> bytes:
        raise NotImplementedError

    def origin(self, position: int) -> tuple[str, str] | None:
        """Return the file that a sample is read from, and the place in it."""
        return None


def raw_of(view: View, position: int) -> bytes:
    while not view.no_record:
        if isinstance(view, Leaf):
            return view.raw(position)
        view, position = view.one(position) if isinstance(view, Choice) else (view.children[0], position)
    raise SchemaError(view.no_record)


def key_of(view: View, position: int) -> str:
    while isinstance(view, Choice) and not view.no_keys:
        view, position = view.one(position)
    return view.key(position) if isinstance(view, Leaf) else Leaf.key(view, position)  # type: ignore[arg-type]


def _records(view: View, position: int, context: Context) -> Iterator[tuple[Leaf, int]]:
    """Yield the first record of each part of a sample."""
    if isinstance(view, Leaf):
        yield view, position
    for part in view.parts(np.array([position], np.int64), context):
        for inner in part.positions[:1].tolist():
            yield from _records(part.view, inner, part.context._replace(draws=None))


def files_of(view: View, position: int, context: Context) -> list[str]:
    origins = (leaf.origin(at) for leaf, at in _records(view, position, context._replace(draws=None)))
    return [origin[0] for origin in origins if origin]


def describe(view: View, position: int, context: Context) -> str:
    """Name a sample by its key, or else by its place in its file: a position differs from view to view."""
    records = list(_records(view, position, context._replace(draws=None)))
    origins = [origin for leaf, at in records if (origin := leaf.origin(at))]
    name = " joined with ".join(f"{place} of {path}" for path, place in origins) or f"sample {position}"
    with contextlib.suppress(Error):
        leaf, at = records[0]
        paths = " joined with ".join(path for path, _ in origins)
        name = " of ".join(filter(None, [f"the sample with key {leaf.key(at)!r}", paths]))
    return escape(name)


def attach_sample(error: Exception, view: View, position: int, context: Context, prefix: str = "") -> None:
    """Note the sample on an exception, whose type and arguments stay. `on_error="skip"` then covers it."""
    if context.failures is not None:
        context.failures.append(error)
    notes: Any = getattr(error, "__notes__", ())
    if not any(note.startswith(_RAISED) for note in notes):
        add_note(error, f"{_RAISED}{prefix}{describe(view, position, context)}.")
