"""Finds keys in a view that has no index on disk, or where that cannot tell which repeat is meant."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfd import _core
from tfd._read.views.view import Found, View, in_chunks
from tfd._util.sharing import Shared


def key_text(key: Any) -> str:
    """Spell a key as views give it."""
    return key.decode("utf-8", "surrogateescape") if isinstance(key, bytes) else str(key)


class KeyIndex:
    """The hashes of a view's keys, sorted. It takes 16 bytes a sample, which workers share."""

    def __init__(self, view: View) -> None:
        hashes, keyed = np.empty(view.length, np.uint64), np.ones(view.length, bool)
        for positions in in_chunks(view.length):
            if None in (keys := view.keys(positions, strict=False)):
                keyed[positions] = [key is not None for key in keys]
                keys = ["" if key is None else key for key in keys]
            hashes[positions] = _core.hash_keys(keys)
        order = np.argsort(hashes, kind="stable")
        order = order[keyed[order]]
        self.positions, self.hashes = Shared(order), Shared(hashes := hashes[order])
        self.repeats = bool((hashes[1:] == hashes[:-1]).any())

    def find(self, view: View, keys: list[Any]) -> Found:
        hashes, texts = self.hashes.array, list(map(key_text, keys))
        found, waiting, wanted = np.full(len(keys), -1), np.arange(len(keys)), _core.hash_keys(texts)
        places = np.searchsorted(hashes, wanted, "right")
        while len(hashes) and len(waiting):  # More than once only if two keys have one hash.
            places[waiting] -= 1
            waiting = waiting[(places[waiting] >= 0) & (hashes[places[waiting]] == wanted[waiting])]
            rows = self.positions.array[places[waiting]]
            same = np.array([key == texts[i] for key, i in zip(view.keys(rows), waiting, strict=True)], bool)
            found[waiting[same]] = rows[same]
            waiting = waiting[~same]
        return Found(found, self.repeats)
