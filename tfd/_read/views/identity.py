"""Digests of views, by which a saved state knows its data. They are a stored format: never change them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable


class Renamed(str):
    """An identity that older saved states know by another name, which is costly to work out."""

    # In order, how each identity that leads to this one was made: from parts, or by a function of its own.
    history: dict[str, tuple[object, ...] | Callable[[], str]]

    def former(self) -> str:
        names: dict[object, str] = {}
        for name, made in self.history.items():
            names[name] = made() if callable(made) else digest(*(names.get(str(p), p) for p in made))
        return names[self]


def digest(*parts: object, former: Callable[[], str] | None = None) -> str:
    name = hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()
    history = {key: made for p in parts if isinstance(p, Renamed) for key, made in p.history.items()}
    if not history and former is None:
        return name
    renamed = Renamed(name)
    renamed.history = history | {name: former or tuple(str(p) if type(p) is Renamed else p for p in parts)}
    return renamed
