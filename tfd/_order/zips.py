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

from tfd._util.frames import package_of

_Owner = TypeVar("_Owner")
_Ref = weakref.ref[Iterator[Any]]
_PLAIN = (
    "enumerate",
    "islice",
    "map",
    "tuple",
    "_SingleProcessDataLoaderIter",
    "_MultiProcessingDataLoaderIter",
)


def _zip_around(ref: _Ref) -> tuple[tuple[object, ...], int]:
    """Return the members of the zip that alone keeps an iterator alive, and which of them does.

    That searches the heap once for each wrapper.
    """
    chain: list[Any] = [ref()]
    while type(chain[-1]) is not zip:
        # Its holder, the list, this call, and a DataLoader that keeps its workers.
        is_shared = sys.getrefcount(chain[-1]) != 3 + getattr(chain[-1], "_persistent_workers", 0)
        holders = [] if is_shared else [each for each in gc.get_referrers(chain[-1]) if each is not chain]
        if not holders:
            return (), 0
        holders.sort(key=is_plain)
        chain.append(holders.pop())
    return chain[-2], chain[-2].index(chain[-3])


def is_plain(wrapper: object) -> bool:
    """Return whether this is, or is part of, a wrapper that passes on each item and ends with the last."""
    frame = wrapper.gi_frame if type(wrapper) is GeneratorType else wrapper
    if type(frame) is FrameType:
        return package_of(frame) in ("tqdm", "rich", "accelerate", "lightning", "lightning_fabric")
    if type(wrapper) is dict:  # The attributes of a DataLoader's iterator.
        return "_sampler_iter" in wrapper
    return type(wrapper).__name__ in _PLAIN


def _unwrapped(member: object) -> Iterator[int]:
    """Yield the identities of what plain wrappers hold."""
    yield id(member)
    for inner in gc.get_referents(member) if is_plain(member) else ():
        yield from _unwrapped(inner)


class Loops(threading.local, Generic[_Owner]):
    """The iterators that this thread's loaders have handed out, each with its owner."""

    def __init__(self) -> None:
        self._owners = weakref.WeakKeyDictionary[Iterator[Any], _Owner]()
        # The answer of `_beside`, which is slow.
        self._zipped = weakref.WeakKeyDictionary[Iterator[Any], list[tuple[_Ref, bool]]]()

    def add(self, iterator: Iterator[Any], owner: _Owner) -> None:
        self._owners[iterator] = owner

    def _beside(self, ref: _Ref) -> list[tuple[_Ref, bool]]:
        """Return the iterators that end this one's zip, each with whether an item of this is then dropped."""
        members, own = _zip_around(ref)
        places = {inner: place for place, member in enumerate(members) for inner in _unwrapped(member)}
        refs = {id(each()): each for each in self._owners.keyrefs()}
        return [(refs[n], own < place and id(ref()) in places) for n, place in places.items() if n in refs]

    def last_step(self, owner: _Owner, is_ending: Callable[[_Owner], bool]) -> tuple[bool, bool]:
        """Return whether the owner's loop is in a zip's last step, and whether that drops its next item."""
        refs: list[Any] = self._owners.keyrefs()
        ending = [ref for ref in refs if ref() and is_ending(self._owners[ref()])]
        for ref in refs if ending else ():
            if ref() and self._owners[ref()] is owner:
                if ref() not in self._zipped:
                    self._zipped[ref()] = self._beside(ref)
                for other, drops in self._zipped[ref()]:
                    if other in ending:
                        return True, drops
        return False, False
