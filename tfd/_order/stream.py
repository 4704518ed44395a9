"""The stream order, in which each rank reads its own share of the data in long runs.

Like the other orders it is a stored format. So are its defaults, for runs that resume by step count.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from tfd import _core
from tfd._order.order import Order, ReadPosition, State
from tfd._order.shuffles import derive
from tfd._util.checks import at_least
from tfd._util.messages import warn

if TYPE_CHECKING:
    from tfd._order.order import Positions

_PARTS = 4  # A run is shuffled in this many parts, so that a small buffer can read it one part at a time.
_LANE_MULTIPLE = 240  # It has many divisors, and so suits many world sizes.
_MOST_LANES_PER_RANK = 1440  # That a large batch asks for.
_MIXING_LANES = 3840  # About two for each of 2,000 sorted classes. With one, a model's loss rises by 2%.
# With fewer lanes, a run is a burst of one class. That does no harm with this many lanes for each of its
# samples: the first number in any dataset, and the second in one of `_LONG_DATA * run_length ** 2` or more.
_LANES_PER_RUN_SAMPLE, _LONG_DATA = (480, 160), 40_000
_LONG_RUN_BYTES = 1 << 20
_FAST_RUN = 6  # Long data gets at least this. With less, requests limit the speed of images of 100 KB.
# A round fits in half of the default buffer, which tracks up to 2 million samples in a few bytes each.
_ROUND_BYTES, _TRACKING_BYTES, _LEAST_SAMPLE_BYTES = 460 << 20, 32, 240
_EVEN_VERSION = 4


class SampleSizes(NamedTuple):
    """What the defaults need to know of a dataset. These values stand for one that has only a length."""

    sample_bytes: int = 4096
    shortest_run: int = 1
    sources: int = 1


class Shape(NamedTuple):
    """`is_even` spreads a stripe's runs evenly over the rounds, and not at random. See stream.pyx."""

    lanes: int
    run_length: int
    is_even: bool


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def choose_shape(
    length: int,
    sizes: SampleSizes,
    batch_size: int,
    world_size: int,
    lanes: int | None,
    run_length: int | None,
) -> Shape:
    """Fill in the defaults, which spend the buffer on lanes first and on the length of runs second.

    A model trained on sorted data favours the classes that a round has too much of. So either each class
    needs a few lanes, or runs must be short and evenly spread. The result depends on the global batch and
    not on the ranks, unless those do not divide 240 or have very large batches.
    """
    long = max(sizes.shortest_run, -(-_LONG_RUN_BYTES // sizes.sample_bytes))
    long = long if long < _PARTS else _round_up(long, _PARTS)
    if lanes:  # What a seed gives with these must not change.
        return Shape(lanes, run_length or long, False)
    unit = math.lcm(world_size, _LANE_MULTIPLE)
    # About a lane for each sample of a global batch. A large one implies many ranks, each with a buffer.
    for_batch = min(batch_size * world_size * 9 // 10, _MOST_LANES_PER_RANK * world_size)
    fewest = max(unit, _round_up(for_batch, unit))
    memory = max(_ROUND_BYTES, fewest * _LONG_RUN_BYTES)
    samples = memory // max(_LEAST_SAMPLE_BYTES, sizes.sample_bytes + _TRACKING_BYTES)
    pairs = -(-sizes.sources // 2)  # A run of a mix takes a request for each source. Allow twice the usual.
    in_any, in_long = (samples // each for each in _LANES_PER_RUN_SAMPLE)
    harmless = math.isqrt(max(1, in_any, min(length // _LONG_DATA, max(in_long, _FAST_RUN**2))))
    run, enough = run_length or min(long, max(sizes.shortest_run, harmless * pairs)), _MIXING_LANES // pairs
    wanted = min(enough, samples // run)
    multiple = _LANE_MULTIPLE * (4 if wanted > 8 * _LANE_MULTIPLE else 1)  # Then 64 ranks can resume it too.
    lanes = max(fewest, wanted - wanted % multiple)
    if wanted == enough and not run_length:
        run = max(run, min(long, samples // lanes))
    return Shape(_round_up(lanes, unit), run, True)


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

    version, later_versions, is_strided = 2, (_EVEN_VERSION,), True

    def __init__(self, length: int, seed: int, shape: Shape, begun: tuple[int, Shape] | None = None) -> None:
        super().__init__(length, seed)
        self._shape, self.period = shape, shape.lanes * shape.run_length
        self._begun = begun  # An epoch that was begun in another shape, and that shape.

    def shape(self, epoch: int) -> Shape:
        return self._begun[1] if self._begun and self._begun[0] == epoch else self._shape

    def at(self, epoch: int, indices: Positions) -> Positions:
        lanes, run, is_even = self.shape(epoch)
        key = derive("stream", self.seed, epoch)
        return _core.stream_order(indices, self.length, lanes, run, -(-run // _PARTS), key, is_even)

    def cut(self, epoch: int, start: int, stop: int) -> int:
        """Move `stop` back to the end of a round, or else of a part, if there is one after `start`."""
        lanes, run, _ = self.shape(epoch)
        in_round = stop % (lanes * run)
        ends = (stop - in_round, stop - in_round % (lanes * -(-run // _PARTS)))
        return next((end for end in ends if end > start), stop)

    def buffer_advice(self) -> tuple[int, str]:
        return self._shape.lanes * -(-self._shape.run_length // _PARTS), "Lower lanes or run_length"

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"shuffle": "stream"}

    def layout(self, epoch: int) -> dict[str, Any]:
        lanes, run, is_even = self.shape(epoch)
        return {"lanes": lanes, "run_length": run} | ({"version": _EVEN_VERSION} if is_even else {})

    def resumed(self, state: State, progress: ReadPosition, world_size: int) -> tuple[Order, int]:
        """Adopt a state's shape: for good if the ranks can share its lanes, else for its epoch."""
        lanes, run = (at_least(f"the state's {name}", state[name], 1) for name in ("lanes", "run_length"))
        shape = Shape(lanes, run, state["version"] == _EVEN_VERSION)
        if lanes % world_size == 0 or lanes == self._shape.lanes:
            return StreamOrder(self.length, self.seed, shape), progress.position
        if 0 < progress.position < self.length:
            warn(
                f"{uneven_lanes(lanes, world_size)} The next epoch will have {self._shape.lanes} lanes, and "
                "be fast again."
            )
        begun = (progress.epoch, shape) if progress.position else None
        return StreamOrder(self.length, self.seed, self._shape, begun), progress.position
