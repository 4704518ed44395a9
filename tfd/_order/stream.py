"""The stream order, in which each rank reads its own share of the data in long runs.

Like the other orders it is a stored format, and so are its default settings: never change them.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from tfd import _core
from tfd._order.shuffles import derive

if TYPE_CHECKING:
    from tfd._order.shuffles import Positions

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


class StreamOrder(NamedTuple):
    """A permutation of `range(length)` for each epoch, whose index `t` is item `t // lanes` of a lane.

    The data is cut into as many stripes as there are lanes. In each round, every lane takes one run from
    a stripe, and no two lanes take from the same stripe. So a batch draws evenly on all of the data.
    """

    length: int
    seed: int
    lanes: int
    run_length: int
    resumed: tuple[int, int, int] | None = None  # An epoch that was begun with other lanes and run length.

    @property
    def part_length(self) -> int:
        """The most samples in one part of a run."""
        return -(-self.run_length // _PARTS)

    @property
    def period(self) -> int:
        """The shortest stretch of the order that is read in whole runs: a round."""
        return self.lanes * self.run_length

    def shape(self, epoch: int) -> tuple[int, int]:
        """Return the lanes and the run length of an epoch."""
        if self.resumed is not None and self.resumed[0] == epoch:
            return self.resumed[1:]
        return self.lanes, self.run_length

    def at(self, epoch: int, indices: Positions) -> Positions:
        """Return the dataset positions at these indices of an epoch's order."""
        lanes, run = self.shape(epoch)
        key = derive("stream", self.seed, epoch)
        return _core.stream_order(indices, self.length, lanes, run, -(-run // _PARTS), key)

    def cut(self, epoch: int, start: int, stop: int) -> int:
        """Move `stop` back to the end of a round, or else of a part, if there is one after `start`."""
        lanes, run = self.shape(epoch)
        in_round = stop % (lanes * run)
        ends = (stop - in_round, stop - in_round % (lanes * -(-run // _PARTS)))
        return next((end for end in ends if end > start), stop)
