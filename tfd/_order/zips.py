"""Finds the loops that a `zip` will leave as soon as one of them ends.

A state that is saved in the last step of a zip must show that, and only the zip tells. The same steps also
come from a loop that calls `next` on the longer loader, and goes on with it in the next epoch.
"""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, GeneratorType
from typing import Any, Generic, TypeVar

_Owner = TypeVar("_Owner")


def _passes_on(holder: object) -> bool:
    """Return whether this gives an item for each of an iterator's, and ends with it."""
    frame = holder.gi_frame if type(holder) is GeneratorType else holder
    if type(frame) is FrameType:
        return frame.f_globals.get("__name__", "").partition(".")[0] in ("tqdm", "rich", "accelerate")
    if type(holder) is dict:  # The attributes of a DataLoader's iterator.
        return "_sampler_iter" in holder
    return type(holder).__name__ in ("enumerate", "_SingleProcessDataLoaderIter")


def _place_in_zip(iterator: object) -> tuple[tuple[object, ...], int] | None:
    for holder in gc.get_referrers(iterator):
        if type(holder) is tuple and zip in map(type, gc.get_referrers(holder)):
            return holder, holder.index(iterator)
        if _passes_on(holder) and (place := _place_in_zip(holder)):
            return place
    return None


class Loops(threading.local, Generic[_Owner]):
    """The iterators that this thread's loaders have handed out, each with its owner."""

    def __init__(self) -> None:
        self._owners = weakref.WeakKeyDictionary[Iterator[Any], _Owner]()

    def add(self, iterator: Iterator[Any], owner: _Owner) -> None:
        self._owners[iterator] = owner

    def _places(self, matches: Callable[[_Owner], bool]) -> list[tuple[tuple[object, ...], int]]:
        """This searches the heap."""
        iterators = [iterator for iterator, owner in self._owners.items() if matches(owner)]
        return [place for iterator in iterators if (place := _place_in_zip(iterator))]

    def ending_beside(self, owner: _Owner, is_ending: Callable[[_Owner], bool]) -> int:
        """Return -1 if a zip will end just before the owner's next item, 1 if just after, or else 0."""
        if owner not in self._owners.values() or not (ends := self._places(is_ending)):
            return 0
        for members, own in self._places(lambda each: each is owner):
            others = [index for each, index in ends if each is members]
            if others and sys.getrefcount(members[own]) == 2:  # Else a variable keeps the loop open.
                return -1 if min(others) < own else 1
        return 0
