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
    """Hash the parts into a 64-bit key.

    Hashing seed and epoch together, unlike adding them, keeps seed 1 from replaying seed 0 an epoch later.
    """
    return int.from_bytes(
        hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest(), "little"
    )


class Order(NamedTuple):
    """A permutation of `range(length)` for each epoch.

    With `block_size`, blocks of consecutive positions are shuffled, and then each `window` of blocks is.
    """

    length: int
    shuffle: bool
    seed: int
    block_size: int | None
    window: int

    @property
    def window_length(self) -> int:
        """The number of positions in a full window."""
        return min(self.length, (self.block_size or self.length) * self.window)

    def at(self, epoch: int, indices: Positions) -> Positions:
        """Return the dataset positions at these indices of an epoch's order."""
        if not self.shuffle:
            return indices
        if self.block_size is None:
            return _core.permute(indices, self.length, derive("shuffle", self.seed, epoch))
        windows, within = np.divmod(indices, self.window_length)
        key, (whole, rest) = derive("window", self.seed, epoch), divmod(self.length, self.window_length)
        for chosen, size in ((windows < whole, self.window_length), (windows == whole, rest)):
            if chosen.any():
                within[chosen] = _core.permute(within[chosen], size, key, windows[chosen])
        return self._shuffle_blocks(epoch, windows * self.window_length + within)

    @property
    def period(self) -> int:
        """The shortest stretch of the order that is read in long runs."""
        return self.window_length if self.shuffle else 1

    def cut(self, epoch: int, start: int, stop: int) -> int:
        """Move `stop` back to the end of a window, if there is one after `start`."""
        end = stop - stop % self.period
        return end if end > start else stop

    def _shuffle_blocks(self, epoch: int, indices: Positions) -> Positions:
        """Map indices to dataset positions by the shuffle of blocks alone, without that within windows."""
        size = min(self.block_size or 1, self.length)
        blocks, within = np.divmod(indices, size)
        whole = self.length // size
        chosen = blocks < whole
        blocks[chosen] = _core.permute(blocks[chosen], whole, derive("blocks", self.seed, epoch))
        # The shift moves the blocks' edges, and the short last block, from epoch to epoch.
        positions: Positions = (
            blocks * size + within + derive("shift", self.seed, epoch) % self.length
        ) % self.length
        return positions
