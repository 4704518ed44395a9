"""Says which sample a decoder or a user's function has failed on."""

from __future__ import annotations

import contextlib

from tfd._read.views.node import Node
from tfd._util.messages import add_note, escape
from tfd.errors import Error


def describe(node: Node, position: int) -> str:
    """Name a sample by its key, if it has one, and by its files."""
    name = f"sample {position}"
    with contextlib.suppress(Error):
        name = f"the sample with key {node.key(position)!r}"
    return escape(" of ".join(filter(None, [name, " joined with ".join(node.paths(position))])))


def blame(error: Exception, node: Node, position: int, prefix: str = "") -> None:
    """Note the sample on an exception, whose type and arguments stay. `on_error="skip"` then covers it."""
    if not is_blamed(error):
        vars(error)["_blamed"] = True
        add_note(error, f"This was raised for {prefix}{describe(node, position)}.")


def is_blamed(error: BaseException) -> bool:
    return "_blamed" in vars(error)
