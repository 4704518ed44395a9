"""The full and block shuffles. What they give for a seed is a stored format: never change it."""

from __future__ import annotations

import functools
import hashlib
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._order.order import Order

if TYPE_CHECKING:
    from tfd._order.order import Positions


def derive(*parts: int | str) -> int:
    """Hash the parts into a 64-bit key.

    Hashing seed and epoch together, unlike adding them, keeps seed 1 from replaying seed 0 an epoch later.
    """
    return int.from_bytes(
        hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest(), "little"
    )


_derive_cached = functools.lru_cache(16)(derive)  # Every step of an epoch asks for the same key.


class FullShuffle(Order):
    has_runs = False

    def __init__(self, length: int, seed: int) -> None:
        super().__init__(length, seed)
        self.period = length

    def at(self, epoch: int, indices: Positions) -> Positions:
        return _core.permute(indices, self.length, _derive_cached("shuffle", self.seed, epoch))

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"shuffle": True}


class BlockShuffle(Order):
    """Shuffles blocks of consecutive positions, and then the samples of each `window` of blocks."""

    def __init__(self, length: int, seed: int, block_size: int, window: int) -> None:
        super().__init__(length, seed)
        self.block_size, self.window, self.period = block_size, window, min(length, block_size * window)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"shuffle": True, "block_size": self.block_size, "window": self.window}

    def at(self, epoch: int, indices: Positions) -> Positions:
        windows, within = np.divmod(indices, self.period)
        key, (whole, rest) = derive("window", self.seed, epoch), divmod(self.length, self.period)
        for chosen, size in ((windows < whole, self.period), (windows == whole, rest)):
            if chosen.any():
                within[chosen] = _core.permute(within[chosen], size, key, windows[chosen])
        return self._shuffle_blocks(epoch, windows * self.period + within)

    def _shuffle_blocks(self, epoch: int, indices: Positions) -> Positions:
        """Map indices to dataset positions by the shuffle of blocks alone, without that within windows."""
        size = min(self.block_size, self.length)
        blocks, within = np.divmod(indices, size)
        whole = self.length // size
        chosen = blocks < whole
        blocks[chosen] = _core.permute(blocks[chosen], whole, derive("blocks", self.seed, epoch))
        # The shift moves the blocks' edges, and the short last block, from epoch to epoch.
        positions: Positions = (
            blocks * size + within + derive("shift", self.seed, epoch) % self.length
        ) % self.length
        return positions
