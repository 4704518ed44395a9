"""What every dataset and view can do."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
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


class DrawnPositions(np.ndarray[Any, np.dtype[np.int64]]):
    """Positions that carry their seed and epoch, even to a worker process that outlives the epoch."""

    draw: Draw | None = None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return with_draw, (self.view(np.ndarray), self.draw)

    def __array_finalize__(self, source: Any) -> None:
        self.draw = getattr(source, "draw", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from positions is plain NumPy."""
        plain = array.view(np.ndarray)
        return plain[()] if plain.ndim == 0 else plain

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


def with_draw(positions: Positions, draw: Draw | None) -> Positions:
    drawn = positions.view(DrawnPositions)
    drawn.draw = draw
    return drawn


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


class Node:
    """Positions given to a node are contiguous int64, in range and not negative; Dataset sees to that."""

    length: int
    children: Sequence[Node] = ()

    def sample(self, position: int, draw: Draw) -> Any:
        return next(iter(self.samples(np.array([position], np.int64), draw)))

    def samples(self, positions: Positions, draw: Draw) -> Iterable[Any]:
        """Reads now. A user's function may be left to run as the samples are taken."""
        raise NotImplementedError

    def batch(self, positions: Positions, draw: Draw) -> Any:
        return collate(list(self.samples(positions, draw)))

    def raw(self, position: int) -> bytes:
        raise NotImplementedError

    def will_need(self, positions: Positions) -> None:
        """A hint that these samples will soon be read."""

    def key(self, position: int) -> str:
        return self.keys(np.array([position], np.int64))[0]

    def keys(self, positions: Positions) -> list[str]:
        raise NotImplementedError

    def find(self, keys: list[Any]) -> Positions:
        """Each key's position, or -1."""
        raise NotImplementedError

    def repeats_keys(self) -> bool:
        """Whether a key may be at more positions than the one that `find` gives."""
        return any(source.counts["keyed"] > source.counts["distinct"] for source in self.sources())

    def sources(self) -> list[Source]:
        """The indexed files underneath."""
        return [source for child in self.children for source in child.sources()]

    def paths(self, position: int) -> list[str]:
        """The files that a sample is read from, for messages."""
        return []

    def identity(self) -> str:
        """The same for the same records at the same positions, wherever the files are. Saved state has it."""
        raise NotImplementedError

    def is_mapped(self) -> bool:
        """Whether some of the samples have been through a user's function."""
        return any(child.is_mapped() for child in self.children)

    def random_layers(self) -> int:
        return max((child.random_layers() for child in self.children), default=0)

    def paddings(self) -> dict[str, Any]:
        """The value that each padded column is padded with."""
        return {name: value for child in self.children for name, value in child.paddings().items()}


class Wrapper(Node):
    """A node with its parent's positions and keys."""

    def __init__(self, parent: Node) -> None:
        self.parent = parent
        self.children = [parent]
        self.length = parent.length

    def will_need(self, positions: Positions) -> None:
        self.parent.will_need(positions)

    def raw(self, position: int) -> bytes:
        return self.parent.raw(position)

    def keys(self, positions: Positions) -> list[str]:
        return self.parent.keys(positions)

    def find(self, keys: list[Any]) -> Positions:
        return self.parent.find(keys)

    def paths(self, position: int) -> list[str]:
        return self.parent.paths(position)

    def repeats_keys(self) -> bool:
        return self.parent.repeats_keys()

    def identity(self) -> str:
        return self.parent.identity()
