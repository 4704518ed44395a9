"""An epoch's order, as a pure function. What it gives for a seed is a stored format: never change it."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfd import _core

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Positions = NDArray[np.int64]


def derive(*parts: int | str) -> int:
    """A 64-bit key. Hashing the parts together keeps seed 1 from replaying seed 0 an epoch later."""
    return int.from_bytes(
        hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest(), "little"
    )


class Order(NamedTuple):
    """With `block_size`, blocks of consecutive positions are shuffled, then each `window` of blocks is."""

    length: int
    shuffle: bool
    seed: int
    block_size: int | None
    window: int

    @property
    def span(self) -> int:
        """The positions in a window."""
        return min(self.length, (self.block_size or self.length) * self.window)

    def at(self, epoch: int, turns: Positions) -> Positions:
        """The positions that come at these turns of an epoch."""
        if not self.shuffle:
            return turns
        if self.block_size is None:
            return _core.permute(turns, self.length, derive("shuffle", self.seed, epoch))
        windows, within = np.divmod(turns, self.span)
        key, (whole, rest) = derive("window", self.seed, epoch), divmod(self.length, self.span)
        for chosen, size in ((windows < whole, self.span), (windows == whole, rest)):
            if chosen.any():
                within[chosen] = _core.permute(within[chosen], size, key, windows[chosen])
        return self.in_blocks(epoch, windows * self.span + within)

    def in_blocks(self, epoch: int, turns: Positions) -> Positions:
        """The order with its blocks shuffled, but not its windows."""
        size = min(self.block_size or 1, self.length)
        blocks, within = np.divmod(turns, size)
        whole = self.length // size
        chosen = blocks < whole
        blocks[chosen] = _core.permute(blocks[chosen], whole, derive("blocks", self.seed, epoch))
        # The shift moves the blocks' edges, and the short last block, from epoch to epoch.
        positions: Positions = (
            blocks * size + within + derive("shift", self.seed, epoch) % self.length
        ) % self.length
        return positions
