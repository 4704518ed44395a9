"""Says which sample a decoder or a user's function has failed on."""

from __future__ import annotations

import contextlib

from tfd._read.views.node import Node
from tfd._util.messages import add_note, escape
from tfd.errors import Error


def describe(node: Node, position: int) -> str:
    """Name a sample by its key, or else by its place in its file: a position differs from view to view."""
    origins = node.origins(position)
    name = " joined with ".join(f"{place} of {path}" for path, place in origins) or f"sample {position}"
    with contextlib.suppress(Error):
        paths = " joined with ".join(path for path, _ in origins)
        name = " of ".join(filter(None, [f"the sample with key {node.key(position)!r}", paths]))
    return escape(name)


def explain(error: Exception, node: Node, position: int) -> str:
    """Name a sample and what has failed on it. Our own errors may name it already."""
    name, text = describe(node, position), escape(str(error))
    has_place = not is_blamed(error) and any(escape(path) in text for path, _ in node.origins(position))
    return f"a sample: {text}" if name in text or has_place else f"{name}: {type(error).__name__}: {text}"


def blame(error: Exception, node: Node, position: int, prefix: str = "") -> None:
    """Note the sample on an exception, whose type and arguments stay. `on_error="skip"` then covers it."""
    if not is_blamed(error):
        vars(error)["_blamed"] = True
        add_note(error, f"This was raised for {prefix}{describe(node, position)}.")


def is_blamed(error: BaseException) -> bool:
    return "_blamed" in vars(error)
