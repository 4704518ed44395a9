"""Checks the options that a Sampler and the loaders share, and makes their schedule."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from tfd._order.buckets import BucketOrder
from tfd._order.budget import Budget, BudgetOrder
from tfd._order.order import Order, ReadPosition, Shuffle
from tfd._order.pools import PooledBuckets, Sources, Values, is_per_source, refuse_stale
from tfd._order.schedule import Schedule
from tfd._order.shuffles import BlockShuffle, FullShuffle
from tfd._order.stream import SampleSizes, StreamOrder, choose_shape, uneven_lanes
from tfd._order.weights import WeightedOrder
from tfd._util.checks import at_least, check_choice
from tfd._util.messages import warn
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

DEFAULT_WINDOW = 64


@dataclass
class Sampling:
    """The arguments of `Sampler`, apart from the dataset and the ranks."""

    batch_size: Any  # A number or a Budget.
    shuffle: Shuffle
    seed: int
    remainder: Any
    block_size: int | None
    window: int
    lanes: int | None
    run_length: int | None
    epochs: int | None
    weights: ArrayLike | None
    buckets: Any

    def __post_init__(self) -> None:
        self._is_default = self.remainder is None
        self.has_budget = isinstance(self.batch_size, Budget)
        self.remainder = self.remainder or ("drop" if self.shuffle else "spread")
        check_choice("remainder", self.remainder, "drop", "pad", "keep", "spread")
        if not hasattr(self.seed, "__index__"):
            raise InputError(f"seed must be a whole number, the same on every rank, not {self.seed!r}")
        self.seed = operator.index(self.seed)
        if not self.has_budget:
            self.batch_size = at_least("batch_size", self.batch_size, 1)
        elif self.remainder != "pad":
            self.remainder = "spread"  # Every sample is read, and no rank has a step more than another.
        for name in ("block_size", "window", "lanes", "run_length", "epochs"):
            if (value := getattr(self, name)) is not None or name == "window":
                setattr(self, name, at_least(name, value, 1))
        if self.weights is not None and not self.shuffle:
            raise InputError(
                "weights draws samples at random, so it cannot keep their order. Pass shuffle=True or "
                '"stream".'
            )
        if self.buckets is not None and self.has_budget:
            raise InputError("A Budget groups the samples by their sizes. Pass it or buckets, not both.")
        if isinstance(self.shuffle, str):
            check_choice("shuffle", self.shuffle, True, False, "stream")
            if self.block_size:
                raise InputError(
                    'block_size does not apply to shuffle="stream". Its runs have run_length samples.'
                )
        elif self.lanes or self.run_length:
            raise InputError(
                'lanes and run_length apply only to shuffle="stream". Pass that, or leave them out.'
            )

    def _order(
        self,
        length: int,
        sizes: SampleSizes | None,
        sources: Callable[[], Sources],
        rank: int,
        world_size: int,
    ) -> Order:
        base, job = partial(self._base, length, sizes, world_size), (rank, world_size, self.remainder)
        given = {"buckets": self.buckets, "weights": self.weights}
        given["a Budget's sizes"] = self.batch_size.sizes if self.has_budget else None
        for name, values in given.items():
            if values is not None and sources().varies:
                refuse_stale(name, values, length, sources())
        if self.has_budget:
            return BudgetOrder(base, self.batch_size, length, sources(), *job)
        if self.buckets is None:
            return base(self.batch_size)
        if self.shuffle == "stream" or self.block_size or is_per_source(self.buckets):
            ids = Values("buckets", self.buckets, length, sources())
            return PooledBuckets(base(self.batch_size), ids, self.batch_size, *job)
        steps = self.batch_size, world_size, self.remainder, self._is_default
        return BucketOrder(self.buckets, self.weights, length, self.seed, bool(self.shuffle), *steps)

    def _base(self, length: int, sizes: SampleSizes | None, world_size: int, batch_size: int) -> Order:
        order, seed = Order(length, self.seed), self.seed
        if self.shuffle == "stream":
            sizes = sizes or SampleSizes()
            shape = choose_shape(length, sizes, batch_size, world_size, self.lanes, self.run_length)
            order = StreamOrder(length, seed, shape)
            if (lanes := shape.lanes) % world_size:
                warn(
                    f"{uneven_lanes(lanes, world_size)} Make lanes a multiple of {world_size}, or leave it "
                    "out."
                )
        elif self.shuffle:
            order = (
                BlockShuffle(length, seed, self.block_size, self.window)
                if self.block_size
                else FullShuffle(length, seed)
            )
        return order if self.weights is None else WeightedOrder(order, self.weights)

    def schedule(
        self,
        length: int,
        sizes: SampleSizes | None,
        rank: int,
        world_size: int,
        sources: Callable[[], Sources] = lambda: Sources([], False),
    ) -> Schedule:
        """Return one rank's schedule for a dataset. `sizes` is None if only its length is known."""
        if length == 0:
            raise InputError("The dataset is empty, so there is nothing to sample. Check its inputs.")
        order = self._order(length, sizes, sources, rank, world_size)
        schedule = Schedule(
            order, 1 if self.has_budget else self.batch_size, rank, world_size, self.remainder, self.epochs
        )
        if self.remainder in ("keep", "spread") and order.length < world_size:
            raise InputError(
                f"The dataset has {length} samples for {world_size} ranks, so every epoch would be empty on "
                'some. Use remainder="pad".'
            )
        if isinstance(order, PooledBuckets) and not order.length:
            raise InputError('The buckets may not fill a single step. Merge some, or pass remainder="pad".')
        if schedule.is_finished(ReadPosition()):
            raise InputError(
                f"The dataset has {length} samples, fewer than one global batch of "
                f"{schedule.global_batch_size} (batch_size {schedule.batch_size} × {world_size} ranks), so "
                'every epoch would be empty. Use a smaller batch_size, or remainder="pad" or "keep".'
            )
        return schedule
