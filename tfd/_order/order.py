"""What every order does. An order is a pure function, and what a seed gives is a stored format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Positions = NDArray[np.int64]

Shuffle = bool | Literal["stream"]
State = Mapping[str, Any]


class ReadPosition(NamedTuple):
    """How far all ranks together have read. The field names are keys of the saved state: never change them.

    `position` indices of `epoch` are consumed, in a run of `Schedule.epochs` epochs begun at `first_epoch`.
    """

    epoch: int = 0
    position: int = 0
    first_epoch: int = 0


class Share(NamedTuple):
    """One rank's samples in some steps."""

    positions: Positions
    mask: NDArray[np.bool_]  # False for padding.
    steps: Positions  # The index at which each sample's step starts.
    draws: Positions | None = None


class Order:
    """Maps each epoch's `length` indices to positions in the dataset. This base keeps the dataset's order."""

    version = 1  # Of its saved state.
    later_versions: tuple[int, ...] = ()  # Those that `layout` may give in its place.
    period = 1  # The shortest stretch of indices that is read in long runs.
    has_runs = True  # Whether that is less than an epoch.
    is_strided = (
        False  # Index `t` goes to rank `t % world_size`, and otherwise each rank takes a slice of a step.
    )
    has_draws = False  # Samples are drawn with replacement, so each draw needs its own random numbers.
    has_shares = False  # Steps differ in size, and `share` says what a rank gets.
    density = 1.0  # The mean number of samples at an index.
    budget: Any = None  # If an index is a batch: its Budget.

    def __init__(self, length: int, seed: int) -> None:
        self.length, self.seed = length, seed

    @property
    def base(self) -> Order:
        """The order that this one regroups, or else itself."""
        return self

    def drawn(self, epoch: int) -> Positions:
        """Return an epoch's positions, in a sequence that depends on no batch size or number of ranks."""
        return np.arange(self.length)

    def at(self, epoch: int, indices: Positions) -> Positions:
        """Return the dataset positions at these indices of an epoch."""
        return indices

    def later(self, epoch: int, indices: Positions, distance: int) -> Positions:
        """Return positions that could stand for those at these indices, from `distance` further on."""
        return self.at(epoch, (indices + distance) % self.length)

    def share(self, epoch: int, steps: Positions, rank: int) -> Share:
        """Return one rank's batches for the steps that start at these indices, end to end."""
        raise NotImplementedError

    def spares(self, epoch: int, position: int, rank: int) -> Iterator[Positions]:
        """If it regroups another order, yield positions that would fit in one rank's batch."""
        raise NotImplementedError

    def restarted(self) -> Order:
        """Return the order in which to begin an epoch, even one that was resumed."""
        return self

    def cut(self, epoch: int, start: int, stop: int) -> int:
        """Move `stop` back to where runs end, if they do after `start`."""
        end = stop - stop % self.period
        return end if end > start else stop

    def buffer_advice(self) -> tuple[int, str]:
        """Return how many indices a buffer must hold to keep reads long, and what to do if it cannot."""
        return self.period, 'Pass shuffle="stream", which mixes as well and reads long runs'

    def identity(self) -> dict[str, Any]:
        """Return the settings that a saved state must share."""
        return {
            "length": self.length,
            "shuffle": False,
            "seed": self.seed,
            "block_size": None,
            "window": None,
        }

    def layout(self, epoch: int) -> dict[str, Any]:
        """Return the further fields of a saved state, which `resumed` reads."""
        return {}

    def resumed(self, state: State, progress: ReadPosition, world_size: int) -> tuple[Order, int]:
        """Return the order in which a saved state goes on, and its position there."""
        return self, progress.position
