"""The stream order, in which each rank reads its own share of the data in long runs.

Like the other orders it is a stored format, and so are its default settings: never change them.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from tfd import _core
from tfd._order.order import Order, ReadPosition, State
from tfd._order.shuffles import derive
from tfd._util.checks import at_least
from tfd._util.messages import warn

if TYPE_CHECKING:
    from tfd._order.order import Positions

RUN_BYTES = 1 << 20

_PARTS = 4  # A run is shuffled in this many parts, so that a small buffer can read it one part at a time.
_LANE_MULTIPLE = 240  # It has many divisors, and so suits many world sizes.
_MOST_LANES_PER_RANK = 1440
_RUN_OF_UNKNOWN_BYTES = 256


def default_lanes(batch_size: int, world_size: int) -> int:
    """Return about a lane for each sample of a global batch, in a number that the ranks can share evenly."""
    unit = math.lcm(world_size, _LANE_MULTIPLE)
    wanted = world_size * min(batch_size * 9 // 10, _MOST_LANES_PER_RANK)
    return unit * max(1, -(-wanted // unit))


def default_run_length(sample_bytes: int | None) -> int:
    """Return how many samples make a run of about RUN_BYTES."""
    if sample_bytes is None:
        return _RUN_OF_UNKNOWN_BYTES
    length = -(-RUN_BYTES // sample_bytes)
    return length if length < _PARTS else -(-length // _PARTS) * _PARTS


def uneven_lanes(lanes: int, world_size: int) -> str:
    return (
        f"{world_size} ranks cannot share {lanes} lanes evenly, so each reads scattered samples, which "
        "is slow unless the data is in memory."
    )


class StreamOrder(Order):
    """A permutation of `range(length)` for each epoch, whose index `t` is item `t // lanes` of a lane.

    The data is cut into as many stripes as there are lanes. In each round, every lane takes one run from
    a stripe, and no two lanes take from the same stripe. So a batch draws evenly on all of the data.
    """

    version, is_strided = 2, True

    def __init__(
        self, length: int, seed: int, lanes: int, run_length: int, begun: tuple[int, int, int] | None = None
    ) -> None:
        super().__init__(length, seed)
        self.lanes, self.run_length, self.period = lanes, run_length, lanes * run_length
        self._begun = begun  # An epoch that was begun with other lanes and another run length, and those.

    def shape(self, epoch: int) -> tuple[int, int]:
        """Return the lanes and the run length of an epoch."""
        return self._begun[1:] if self._begun and self._begun[0] == epoch else (self.lanes, self.run_length)

    def at(self, epoch: int, indices: Positions) -> Positions:
        lanes, run = self.shape(epoch)
        key = derive("stream", self.seed, epoch)
        return _core.stream_order(indices, self.length, lanes, run, -(-run // _PARTS), key)

    def cut(self, epoch: int, start: int, stop: int) -> int:
        """Move `stop` back to the end of a round, or else of a part, if there is one after `start`."""
        lanes, run = self.shape(epoch)
        in_round = stop % (lanes * run)
        ends = (stop - in_round, stop - in_round % (lanes * -(-run // _PARTS)))
        return next((end for end in ends if end > start), stop)

    def buffer_advice(self) -> tuple[int, str]:
        return self.lanes * -(-self.run_length // _PARTS), "Lower lanes"

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"shuffle": "stream"}

    def layout(self, epoch: int) -> dict[str, Any]:
        return dict(zip(("lanes", "run_length"), self.shape(epoch), strict=True))

    def resumed(self, state: State, progress: ReadPosition, world_size: int) -> tuple[Order, int]:
        """Adopt a state's lanes and run length: for good if the ranks can share them, else for its epoch."""
        lanes, run = (at_least(f"the state's {name}", state[name], 1) for name in ("lanes", "run_length"))
        if lanes % world_size == 0 or lanes == self.lanes:
            return StreamOrder(self.length, self.seed, lanes, run), progress.position
        if 0 < progress.position < self.length:
            warn(
                f"{uneven_lanes(lanes, world_size)} The next epoch will have {self.lanes} lanes, and be fast "
                "again."
            )
        begun = (progress.epoch, lanes, run) if progress.position else None
        return StreamOrder(self.length, self.seed, self.lanes, self.run_length, begun), progress.position
