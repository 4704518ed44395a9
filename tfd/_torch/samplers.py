"""What frameworks find as a DataLoader's `sampler` and `batch_sampler`. Both stand for its Feed."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from tfd._order import frameworks
from tfd._order.order import ReadPosition
from tfd._order.seeded import DeferredBatch
from tfd._torch.feed import Feed
from tfd.errors import InputError


class FeedSampler(DistributedSampler):  # type: ignore[misc]
    """Its type tells Lightning that the data is sharded already."""

    def __init__(self, feed: Feed) -> None:
        self.feed, self.dataset = feed, feed.dataset
        self._loop: Generator[Any, None, None] | None = None

    def collate(self, batch: DeferredBatch) -> Any:
        """Give the finished batch, as the `collate_fn` of a DataLoader that a framework has rebuilt."""
        if self._loop is None or self.feed.cursor().progress[:2] != batch.progress[:2]:
            self.end_loop()
            self._loop = self.feed.batches(batch.progress)
        return next(self._loop)

    def finish_loop(self) -> None:
        """Let the loop reach its end, or one of a single batch would be taken for a look."""
        next(self._loop or iter(()), None)

    def end_loop(self) -> None:
        if self._loop is not None:
            self._loop.close()
        self._loop = None

    def set_epoch(self, epoch: int) -> None:
        self.feed.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        return (position for batch in FeedBatchSampler(self) for position in batch)

    def __len__(self) -> int:
        schedule = self.feed.schedule()
        return schedule.samples_per_epoch() * (schedule.epochs or 1)


class FeedBatchSampler:
    """The positions of a whole loop, for a framework that builds a new DataLoader from the parts of ours.

    Accelerate does that to skip batches, and Lightning to predict. The dataset hands these positions back,
    and `collate` answers them with the Feed's finished batch, so that all options still hold, and skipped
    batches are never read.
    """

    def __init__(
        self, sampler: FeedSampler, batch_size: int | None = None, drop_last: bool | None = None
    ) -> None:
        if not isinstance(sampler, FeedSampler):
            raise InputError(
                "A tfd.torch.DataLoader keeps its own order. For a fixed one, pass shuffle=False."
            )
        sampling = sampler.feed.sampling
        self.sampler, self.batch_size = sampler, None if sampling.has_budget else sampling.batch_size
        if self.drop_last and drop_last is False:
            raise InputError(
                "A DataLoader that drops its last batch would lose predictions. Keep that batch."
            )

    @property
    def drop_last(self) -> bool:
        """Accelerate asks for this just before it shards a batch sampler."""
        if frameworks.calling() == "Accelerate":
            raise InputError("This would shard the loader a second time. Pass it to accelerator.prepare.")
        return bool(self.sampler.feed.remainder == "drop")

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return self.sampler.feed.schedule().steps_in_loop()

    def __iter__(self) -> Iterator[Any]:
        return self.sampler.feed.cursor().hand_out(self._batches())

    def _batches(self) -> Iterator[Any]:
        cursor = self.sampler.feed.cursor(starting=True)
        cursor.end_look()
        schedule, first = cursor.schedule, cursor.next_start().first_epoch
        try:
            for progress in schedule.steps(ReadPosition(first, 0, first)):
                yield DeferredBatch(schedule.positions(progress), progress)
            self.sampler.finish_loop()
        finally:
            self.sampler.end_loop()
