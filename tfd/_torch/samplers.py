"""What frameworks find as a DataLoader's `sampler` and `batch_sampler`. Both stand for its Feed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from tfd._order.schedule import ReadPosition
from tfd._order.seeded import seeded
from tfd._torch.feed import Feed
from tfd.errors import InputError


class FeedSampler(DistributedSampler):  # type: ignore[misc]
    """Its type tells Lightning that the data is sharded already."""

    def __init__(self, feed: Feed) -> None:
        self.feed, self.dataset = feed, feed.dataset

    def set_epoch(self, epoch: int) -> None:
        self.feed.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        return (position for batch in FeedBatchSampler(self) for position in batch.tolist())

    def __len__(self) -> int:
        schedule = self.feed.loader()._schedule
        return schedule.samples_per_epoch() * (schedule.epochs or 1)


class FeedBatchSampler:
    """The positions of a whole loop, for a framework that builds a new DataLoader from the parts of ours.

    Accelerate does that to skip batches, and Lightning to predict. The dataset answers these positions with
    the Feed's finished batch, so that all options still hold, and skipped batches are never read.
    """

    def __init__(
        self, sampler: FeedSampler, batch_size: int | None = None, drop_last: bool | None = None
    ) -> None:
        if not isinstance(sampler, FeedSampler):
            raise InputError(
                "A tfd.torch.DataLoader keeps its own order. For a fixed one, pass shuffle=False."
            )
        self.sampler, self.batch_size = sampler, sampler.feed.batch_size
        self.drop_last = sampler.feed.options["remainder"] == "drop"
        if self.drop_last and drop_last is False:
            raise InputError(
                "A DataLoader that drops its last batch would lose predictions. Keep that batch."
            )

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.sampler.feed.loader())

    def __iter__(self) -> Iterator[Any]:
        feed = self.sampler.feed
        loader = feed.loader(starting=True)
        schedule, first = loader._schedule, loader._next_start().first_epoch
        running: dict[int, Iterator[Any]] = {}  # The loop, under the number of its next step.

        def load(number: int, progress: ReadPosition) -> Any:
            batches = running.pop(number, None) or loops.enter_context(
                contextlib.closing(feed.batches(progress))
            )
            running[number + 1] = batches
            return next(batches)

        with contextlib.ExitStack() as loops:
            for number, progress in enumerate(schedule.steps(ReadPosition(first, 0, first))):
                seed = schedule.order.seed, progress.epoch
                positions: Any = seeded(schedule.positions(progress), seed, schedule.draws(progress))
                positions.load = functools.partial(load, number, progress)
                yield positions


def finished_batch(batches: list[Any]) -> Any:
    """The `collate_fn` of such a new DataLoader."""
    (batch,) = batches
    return batch
