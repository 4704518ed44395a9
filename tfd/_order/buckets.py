"""The order in which each step has the samples of one bucket. It is a stored format: never change it."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._order.order import Order, ReadPosition, Share, State
from tfd._order.shuffles import derive
from tfd._order.weights import Weights, below, fingerprint, one_per_sample
from tfd._util.checks import at_least
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from tfd._order.order import Positions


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
    if ids.dtype.kind in "biuf" and length and (span := int(ids.max()) - int(low := ids.min())) < 1 << 16:
        small = np.min_scalar_type(span)  # NumPy sorts numbers of 8 or 16 bits by counting.
        exact = np.result_type(ids.dtype, np.float32) if ids.dtype.kind == "f" else small
        codes = np.subtract(ids, low, np.empty(length, small), dtype=exact, casting="unsafe")
        members, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
        sizes = sizes[sizes > 0]
        return ids[members[np.cumsum(sizes) - sizes]].tolist(), sizes, members
    members = np.argsort(ids, kind="stable")
    ids = ids[members]
    firsts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
    return ids[firsts].tolist(), np.diff(firsts, append=length), members


class BucketOrder(Order):
    """Cuts each shuffled bucket into steps, and shuffles the steps of all buckets together.

    In the order, each step takes up one global batch of indices, however many samples it has. With weights,
    each step draws a bucket by its total weight, and then a whole global batch from it.
    """

    version, has_runs = 3, False

    def __init__(
        self,
        buckets: ArrayLike,
        weights: ArrayLike | None,
        samples: int,
        seed: int,
        shuffle: bool,
        batch_size: int,
        world_size: int,
        remainder: str,
        is_default: bool,
        checks: bool = True,
    ) -> None:
        self._checks = checks
        self.samples, self.shuffle, self.seed, self._is_default = samples, shuffle, seed, is_default
        self._world_size, self.step_size = world_size, batch_size * world_size
        self._names, self.sizes, self.members = _grouped(buckets, samples)
        self.firsts = np.cumsum(self.sizes) - self.sizes
        self.fingerprint = fingerprint(self.sizes, self.members)
        self.weights = None if weights is None else Weights(weights, samples, self.members)
        self.has_draws, self.has_shares = weights is not None, weights is None
        self._cut_into_steps(remainder)

    def _cut_into_steps(self, remainder: str) -> BucketOrder:
        self.remainder, samples = remainder, self.samples
        whole, rest = np.divmod(self.sizes, self.step_size)
        # Two steps that share a rest out need two samples for each rank.
        keeps_rest = remainder != "drop" and not (
            remainder == "spread" and self.step_size == self._world_size
        )
        self._counts = whole + (rest > 0) * keeps_rest
        self._step_ends = np.cumsum(self._counts)
        if self.weights is None:
            self._refuse_small(self._names, rest)
            self.steps = int(self._step_ends[-1])
        else:
            self._bounds = np.append(0, self.weights.ends[self.firsts + self.sizes - 1])
            self.steps = samples // self.step_size + (remainder != "drop" and samples % self.step_size > 0)
        self.length = self.steps * self.step_size
        self.period = self.length if self.shuffle else self.step_size
        return self

    def _refuse_small(self, names: list[Any], rest: Positions) -> None:
        sizes, ranks = self.sizes, self._world_size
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
        if self._checks and small.any():
            first, others = int(small.argmax()), int(small.sum()) - 1
            more = f" The same holds for {others} more." if others else ""
            raise InputError(f"Bucket {names[first]!r} has {sizes[first]} samples, {why}.{more} {advice}")

    def cut(self, epoch: int, start: int, stop: int) -> int:
        end = stop - stop % self.step_size
        return end if end > start else stop

    def buffer_advice(self) -> tuple[int, str]:
        return 0, ""  # No other order would serve.

    def identity(self) -> dict[str, Any]:
        choices = {"weights": self.weights and self.weights.fingerprint, "buckets": self.fingerprint}
        return super().identity() | {"length": self.samples, "shuffle": self.shuffle} | choices

    def layout(self, epoch: int) -> dict[str, Any]:
        return {"global_batch_size": self.step_size, "remainder": self.remainder, "steps": self.steps}

    def resumed(self, state: State, progress: ReadPosition, world_size: int) -> tuple[Order, int]:
        size, steps = (
            at_least(f"the state's {name}", state[name], 1) for name in ("global_batch_size", "steps")
        )
        if (position := progress.position) % size or position > size * steps:
            raise InputError(f"The state is damaged: {dict(state)}")
        if position in (0, size * steps):
            return self, self.length if position else 0
        if self._is_default and size == self.step_size and state["remainder"] == "drop" != self.remainder:
            return (
                copy.copy(self)._cut_into_steps("drop").resumed(state, progress, world_size)
            )  # 0.2's default.
        if (size, steps, state["remainder"]) != (self.step_size, self.steps, self.remainder):
            raise InputError(
                f"The state is from the middle of an epoch whose buckets were cut into {steps} steps, by a "
                f"global batch of {size} and remainder={state['remainder']!r}. Here they make {self.steps}, "
                f"by {self.step_size} and {self.remainder!r}, so samples would be lost or repeated. Keep "
                'batch_size × world_size and remainder (under "spread", batch_size must not change to or '
                "from 1), or resume from the end of an epoch."
            )
        return self, position

    def at(self, epoch: int, indices: Positions) -> Positions:
        """Short steps are padded."""
        return self.later(epoch, indices, 0)

    def later(self, epoch: int, indices: Positions, distance: int) -> Positions:
        """They are from the same buckets."""
        steps, within = np.divmod(indices, self.step_size)
        if self.weights is None:
            buckets, starts, _ = self.spans(epoch, steps)
            return self._member(epoch, buckets, starts + within + distance)
        points = below(self.weights.total, steps, derive("bucket draws", self.seed, epoch))
        buckets = np.searchsorted(self._bounds, points, "right") - 1
        low, high = self._bounds[buckets], self._bounds[buckets + 1]
        points = low + below(high - low, indices + distance * self.steps, derive("weights", self.seed, epoch))
        return self.members[self.weights.owners(points)]

    def share(self, epoch: int, steps: Positions, rank: int) -> Share:
        buckets, starts, stops = self.spans(epoch, steps // self.step_size)
        each, extra = np.divmod(stops - starts, self._world_size)
        counts = each + (rank < extra)
        starts += rank * each + np.minimum(rank, extra) - (np.cumsum(counts) - counts)
        buckets, numbers = np.repeat(buckets, counts), np.repeat(starts, counts) + np.arange(counts.sum())
        mask = numbers < self.sizes[buckets]
        return Share(self._member(epoch, buckets, numbers), mask, np.repeat(steps, counts))

    def spans(self, epoch: int, steps: Positions) -> tuple[Positions, Positions, Positions]:
        """Return each step's bucket, and where the step starts and stops in that bucket's order."""
        if self.shuffle:
            steps = _core.permute(steps, self.steps, derive("bucket steps", self.seed, epoch))
        buckets = np.searchsorted(self._step_ends, steps, "right")
        counts, sizes = self._counts[buckets], self.sizes[buckets]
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
        numbers = numbers % self.sizes[buckets]
        if self.shuffle:
            order = np.argsort(buckets, kind="stable")
            for chosen in np.split(order, np.flatnonzero(np.diff(buckets[order])) + 1):
                bucket = int(buckets[chosen[0]])
                key = derive("bucket", self.seed, epoch, bucket)
                numbers[chosen] = _core.permute(numbers[chosen], int(self.sizes[bucket]), key)
        return self.members[self.firsts[buckets] + numbers]
