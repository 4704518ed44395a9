"""What every dataset and view can do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd.example.collate import collate

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd.index.source import Source

    Positions = NDArray[np.int64]


class Draw(NamedTuple):
    """What a read's randomness depends on, beside the position."""

    seed: int = 0
    epoch: int = 0


class Node:
    """Positions given to a node are contiguous int64, in range and not negative; Dataset sees to that."""

    length: int

    def sample(self, position: int, draw: Draw) -> Any:
        return next(iter(self.samples(np.array([position], np.int64), draw)))

    def samples(self, positions: Positions, draw: Draw) -> Iterable[Any]:
        """Reads now. A user's function may be left to run as the samples are taken."""
        raise NotImplementedError

    def batch(self, positions: Positions, draw: Draw) -> Any:
        return collate(list(self.samples(positions, draw)))

    def raw(self, position: int) -> bytes:
        raise NotImplementedError

    def key(self, position: int) -> str:
        raise NotImplementedError

    def find(self, keys: list[Any]) -> Positions:
        """Each key's position, or -1."""
        raise NotImplementedError

    def repeats_keys(self) -> bool:
        """Whether a key may be at more positions than the one that `find` gives."""
        return any(source.counts["keyed"] > source.counts["distinct"] for source in self.sources())

    def sources(self) -> list[Source]:
        """The indexed files underneath."""
        raise NotImplementedError


class Wrapper(Node):
    """A node with its parent's positions and keys."""

    def __init__(self, parent: Node) -> None:
        self.parent = parent
        self.length = parent.length

    def raw(self, position: int) -> bytes:
        return self.parent.raw(position)

    def key(self, position: int) -> str:
        return self.parent.key(position)

    def find(self, keys: list[Any]) -> Positions:
        return self.parent.find(keys)

    def repeats_keys(self) -> bool:
        return self.parent.repeats_keys()

    def sources(self) -> list[Source]:
        return self.parent.sources()
