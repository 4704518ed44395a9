"""Positions that carry their seed and epoch through PyTorch's own DataLoader, even to a persistent worker."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tfd._order.order import Positions, ReadPosition


class SeededPositions(np.ndarray[Any, np.dtype[np.int64]]):
    """`draws` has a number for each position, if the order has weights. Any part keeps its own."""

    seed_and_epoch: tuple[int, int] | None = None
    draws: Positions | None = None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return seeded, (self.view(np.ndarray), self.seed_and_epoch, self.draws)

    def __array_finalize__(self, origin: Any) -> None:
        self.seed_and_epoch = getattr(origin, "seed_and_epoch", None)
        if (draws := getattr(origin, "draws", None)) is not None:
            self.draws = draws if draws.shape == self.shape else np.resize(draws, self.shape)

    def __getitem__(self, item: Any) -> Any:
        part = super().__getitem__(item)
        if self.draws is not None and isinstance(part, SeededPositions):
            part.draws = self.draws[item]
        return part

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from positions is plain NumPy."""
        plain = array.view(np.ndarray)
        return plain[()] if plain.ndim == 0 else plain

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


def seeded(
    positions: Positions, seed_and_epoch: tuple[int, int] | None, draws: Positions | None
) -> Positions:
    result = positions.view(SeededPositions)
    result.seed_and_epoch, result.draws = seed_and_epoch, draws
    return result


class DeferredBatch(list[int]):
    """Positions that a `tfd.torch.DataLoader` reads by itself, so a dataset hands them back unread."""

    def __init__(self, positions: Positions, progress: ReadPosition) -> None:
        super().__init__(positions.tolist())
        self.progress = progress
