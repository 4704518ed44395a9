"""The order in which each step has the samples of one bucket. It is a stored format: never change it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._order.shuffles import derive
from tfd._order.weights import Weights, below, fingerprint, one_per_sample
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from tfd._order.shuffles import Positions


class Share(NamedTuple):
    """One rank's samples in some steps."""

    positions: Positions
    mask: NDArray[np.bool_]  # False for padding.
    steps: Positions


def _grouped(buckets: ArrayLike, length: int) -> tuple[list[Any], Positions, Positions]:
    """Return the buckets' names in ascending order, their sizes, and their members end to end."""
    ids = one_per_sample("buckets", buckets, length)
    if ids.dtype.kind == "f":
        is_valid = bool((np.isfinite(ids) & (ids == np.floor(ids))).all())
    elif ids.dtype == object:
        is_valid = any(all(isinstance(each, kind) for each in ids) for kind in (bytes, str, int))
    else:
        is_valid = ids.dtype.kind in "biuSU"
    if not is_valid:
        raise InputError(
            "buckets must name each sample's bucket, all by whole numbers or all by strings. To cut a "
            "measure into ranges, use np.digitize."
        )
    members = np.argsort(ids, kind="stable")
    ids = ids[members]
    firsts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
    return ids[firsts].tolist(), np.diff(firsts, append=length), members


class BucketOrder:
    """Cuts each shuffled bucket into steps, and shuffles the steps of all buckets together.

    In the order, each step takes up one global batch of indices, however many samples it has. With weights,
    each step draws a bucket by its total weight, and then a whole global batch from it.
    """

    def __init__(
        self,
        buckets: ArrayLike,
        weights: ArrayLike | None,
        samples: int,
        *,
        shuffle: bool,
        seed: int,
        batch_size: int,
        world_size: int,
        remainder: str,
    ) -> None:
        self.samples, self.shuffle, self.seed, self.remainder = samples, shuffle, seed, remainder
        self._world_size, self.step_size = world_size, batch_size * world_size
        names, self._sizes, self._members = _grouped(buckets, samples)
        self._firsts = np.cumsum(self._sizes) - self._sizes
        self.fingerprint = fingerprint(self._sizes, self._members)
        self.weights = None if weights is None else Weights(weights, samples, self._members)
        whole, rest = np.divmod(self._sizes, self.step_size)
        # Two steps that share a rest out need two samples for each rank.
        keeps_rest = remainder != "drop" and not (remainder == "spread" and batch_size == 1)
        self._counts = whole + (rest > 0) * keeps_rest
        self._step_ends = np.cumsum(self._counts)
        if self.weights is None:
            self._refuse_small(names, rest)
            self.steps = int(self._step_ends[-1])
        else:
            self._bounds = np.append(0, self.weights.ends[self._firsts + self._sizes - 1])
            self.steps = samples // self.step_size + (remainder != "drop" and samples % self.step_size > 0)
        self.length = self.steps * self.step_size
        self.period = self.length if shuffle else self.step_size

    def _refuse_small(self, names: list[Any], rest: Positions) -> None:
        sizes, ranks = self._sizes, self._world_size
        if self.remainder == "drop":
            small = sizes < self.step_size
            why = f"fewer than one global batch of {self.step_size}, so it would never be read"
            advice = 'Merge it with another, use a smaller batch_size, or pass remainder="pad".'
        elif self.remainder == "keep":
            small = (rest > 0) & (rest < ranks)
            why = f"so its last step would be empty on some of the {ranks} ranks"
            advice = 'Pass remainder="spread" or "pad".'
        else:
            small = (sizes < ranks) & (self.remainder == "spread")
            why = f"so its step would be empty on some of the {ranks} ranks"
            advice = 'Merge it with another, or pass remainder="pad".'
        if small.any():
            first, others = int(small.argmax()), int(small.sum()) - 1
            more = f" The same holds for {others} more." if others else ""
            raise InputError(f"Bucket {names[first]!r} has {sizes[first]} samples, {why}.{more} {advice}")

    def cut(self, epoch: int, start: int, stop: int) -> int:
        """Move `stop` back to the end of a step, if there is one after `start`."""
        end = stop - stop % self.step_size
        return end if end > start else stop

    def at(self, epoch: int, indices: Positions, ahead: int = 0) -> Positions:
        """Return the dataset positions at these indices of an epoch's order, with short steps padded.

        `ahead` gives others of the same buckets: those that come so many of a bucket's steps later.
        """
        steps, within = np.divmod(indices, self.step_size)
        if self.weights is None:
            buckets, starts, _ = self._spans(epoch, steps)
            return self._member(epoch, buckets, starts + within + ahead * self.step_size)
        points = below(self.weights.total, steps, derive("bucket draws", self.seed, epoch))
        buckets = np.searchsorted(self._bounds, points, "right") - 1
        low, high = self._bounds[buckets], self._bounds[buckets + 1]
        points = low + below(high - low, indices + ahead * self.length, derive("weights", self.seed, epoch))
        return self._members[self.weights.owners(points)]

    def share(self, epoch: int, steps: Positions, rank: int) -> Share:
        """Return one rank's batches for these steps, end to end. It is for an order without weights."""
        buckets, starts, stops = self._spans(epoch, steps)
        each, extra = np.divmod(stops - starts, self._world_size)
        counts = each + (rank < extra)
        starts += rank * each + np.minimum(rank, extra) - (np.cumsum(counts) - counts)
        buckets, numbers = np.repeat(buckets, counts), np.repeat(starts, counts) + np.arange(counts.sum())
        mask = numbers < self._sizes[buckets]
        return Share(self._member(epoch, buckets, numbers), mask, np.repeat(steps, counts))

    def count(self, rank: int) -> int:
        """Count the samples that `share` gives a rank in an epoch."""
        _, starts, stops = self._spans(0, np.arange(self.steps))
        return int(((stops - starts - rank - 1) // self._world_size + 1).sum())

    def _spans(self, epoch: int, steps: Positions) -> tuple[Positions, Positions, Positions]:
        """Return each step's bucket, and where the step starts and stops in that bucket's order."""
        if self.shuffle:
            steps = _core.permute(steps, self.steps, derive("bucket steps", self.seed, epoch))
        buckets = np.searchsorted(self._step_ends, steps, "right")
        counts, sizes = self._counts[buckets], self._sizes[buckets]
        numbers = steps - self._step_ends[buckets] + counts

        def edge(number: Positions) -> Positions:
            edges = number * self.step_size
            if self.remainder == "spread":  # Unlike a longer last step, this suits any number of ranks.
                middle = (edges - self.step_size + sizes + 1) // 2
                is_between = (number == counts - 1) & (number > 0)
                edges = np.where(is_between, np.minimum(edges, middle), edges)
            return np.where(number == counts, sizes, edges) if self.remainder in ("keep", "spread") else edges

        return buckets, edge(numbers), edge(numbers + 1)

    def _member(self, epoch: int, buckets: Positions, numbers: Positions) -> Positions:
        """Return the positions at these places of their buckets' orders. Padding starts a bucket again."""
        numbers = numbers % self._sizes[buckets]
        if self.shuffle:
            order = np.argsort(buckets, kind="stable")
            for chosen in np.split(order, np.flatnonzero(np.diff(buckets[order])) + 1):
                bucket = int(buckets[chosen[0]])
                key = derive("bucket", self.seed, epoch, bucket)
                numbers[chosen] = _core.permute(numbers[chosen], int(self._sizes[bucket]), key)
        return self._members[self._firsts[buckets] + numbers]
