"""Batches whose padded size is limited. What a seed gives is a stored format: never change it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._order.order import Order, Share
from tfd._order.pools import Plan, PooledOrder, Sources, Values, apart, deal, split_to
from tfd._order.shuffles import derive
from tfd._order.weights import fingerprint
from tfd._util.checks import at_least
from tfd._util.messages import warn
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from tfd._order.order import Positions

_POOL_BATCHES = 48  # With durations of 1 to 30 s, that leaves about 3% of padding.
_TRIAL_EPOCHS = 4


class Budget:
    """Stands in for `batch_size`: a batch's rows times its largest size is at most `limit`.

    A shuffled order is sorted in pools of about 50 batches, so a batch has samples of like size.
    `shuffle=False` keeps the dataset's order. Batches are split until all ranks and epochs have as many.
    No step is short, so `remainder="drop"` leaves nothing out.

    Args:
        sizes: A number for each sample, such as its seconds or tokens. For a mix or concat, a list of one
            array for each source.
        limit: The budget of one rank's batch, in the same unit.
        max_rows: The most samples in a batch.

    Raises:
        InputError: `limit` is not positive. A loader raises it for a size that is negative, NaN or larger.
    """

    def __init__(
        self, sizes: ArrayLike | Sequence[ArrayLike], limit: float, *, max_rows: int | None = None
    ) -> None:
        if not isinstance(limit, numbers.Real) or not 0 < float(limit) < math.inf:
            raise InputError(f"A Budget's limit must be a positive number, not {limit!r:.80}")
        self.sizes: Any = sizes
        self.limit: float = float(limit)
        self.max_rows: int | None = None if max_rows is None else at_least("max_rows", max_rows, 1)


def _batches(rows: Positions, ends: list[int]) -> tuple[Positions, Positions]:
    """Cut each pool into the fewest batches. A sample can be in a batch of at most its `rows`."""
    edges, at = [0], 0
    for end in ends:
        while at < end:
            stop = min(end, at + rows.item(at))
            if rows[at:stop].min() < stop - at:
                stop = at + int((np.minimum.accumulate(rows[at:stop]) > np.arange(stop - at)).sum())
            edges.append(at := stop)
    return np.array(edges[:-1]), np.array(edges[1:])


class BudgetOrder(PooledOrder):
    """A group is one rank's batch, and so the schedule has a batch size of 1."""

    def __init__(
        self, base: Callable[[int], Order], budget: Budget, length: int, sources: Sources, *job: Any
    ) -> None:
        """`base` makes the order for a typical number of rows."""
        values, self.budget = Values("sizes", budget.sizes, length, sources), budget
        if values.array.dtype.kind not in "iuf":
            raise InputError(f"A Budget's sizes must be numbers, not {values.array.dtype}.")
        self._sizes = sizes = values.array.astype(np.float64) + 0.0
        if len(bad := np.flatnonzero(~((sizes >= 0) & (sizes <= budget.limit)))):
            raise InputError(
                f"The size of {values.describe(int(bad[0]))} is {sizes[bad[0]]}, but must be from 0 to the "
                f"budget of {budget.limit:g}. Filter out such samples ({len(bad)} in all), or raise the "
                "budget if they are too large."
            )
        most = min(length, budget.max_rows or length)
        with np.errstate(divide="ignore", over="ignore"):
            rows = np.minimum(budget.limit / sizes, most).astype(np.int64)
        self._rows = rows - (rows * sizes > budget.limit)  # The quotient may have been rounded up.
        typical = len(rows) // len(_batches(np.sort(self._rows), [len(rows)])[0])
        super().__init__(base(typical), values, *job)
        self._pool = _POOL_BATCHES * typical
        self._fingerprint = fingerprint(sizes.view(np.int64), self._rows)
        self._least = self._count_batches()
        self.length = self._count_for(self._world_size)
        self.density, self.is_strided = length / self.length, True
        self.period = max(1, int(max(self._base.period, self._pool) / self.density))

    def _count_batches(self) -> int:
        """Count the batches of an epoch with a margin, in a way that no number of ranks changes."""
        counts, length = [], self._base.length
        for epoch in range(_TRIAL_EPOCHS if self._varies else 1):
            positions, pools = self._base.drawn(epoch), np.arange(length) // self._pool * self._is_shuffled
            if self._is_shuffled:
                positions = positions[_core.permute(np.arange(length), length, derive("trial", epoch))]
            places = self._values.places(positions, self.seed, epoch)
            counts.append(len(self._cut(places, self._values.origins(positions, self.seed, epoch), pools)[1]))
        count = max(counts)
        return min(
            length, count + self._is_shuffled * count // 100 + self._varies * 3 * count // math.isqrt(length)
        )

    def _cut(self, places: Positions, origins: Positions | None, pools: Positions) -> tuple[Positions, ...]:
        """Return the samples in order, and where batches start and stop. `origins` keeps copies apart."""
        indices, counts, rows = np.arange(len(places)), np.bincount(pools), self._rows[places]
        if self._is_shuffled:
            indices = np.lexsort((-self._sizes[places], pools))
            if origins is not None:  # Copies move in among larger samples, where they pad only themselves.
                back = indices[::-1]
                indices = back[apart(origins[back], counts[::-1], rows[back])][::-1]
        return indices, *_batches(rows[indices], np.cumsum(counts).tolist())

    def _count_for(self, ranks: int) -> int:
        return min(self._base.length, -(-self._least // ranks) * ranks)

    def _make_plan(self, epoch: int, ranks: int) -> Plan:
        places, count = self._places(epoch), self._count_for(ranks)
        every, size = np.arange(len(places)), self._pool if self._is_shuffled else len(places)
        streams = ranks if self._base.is_strided else 1
        origins = self._values.origins(self._base.at(epoch, every), self.seed, epoch)
        while True:  # Larger pools need fewer batches, and a single one needs the fewest.
            pools, rounds = self._pools(epoch, every, size * streams)
            pools = pools * streams + every % streams
            indices, starts, stops = self._cut(places, origins, pools)
            if len(starts) > count and not pools.any():  # Copies may meet, rather than be left out.
                indices, starts, stops = self._cut(places, None, pools)
            if len(starts) <= count or not pools.any():
                break
            size, streams = 2 * size, 1 if size * streams >= len(places) else streams
        starts, stops = split_to(max(count, len(starts)), starts, stops)
        keys = _core.permute(np.arange(len(starts)), len(starts), derive("budget", self.seed, epoch))
        if self._is_shuffled:
            mixed = np.lexsort((keys, pools[indices[starts]]))
            mixed = mixed[deal(indices[starts[mixed]] % streams, np.arange(len(starts)) % streams)]
        else:  # Any surplus is drawn at random, since the epoch's end may always have the same samples.
            mixed = np.argsort(keys >= count, kind="stable")
        starts, stops = starts[mixed], stops[mixed]
        if (left := int((stops - starts)[count:].sum())) and not self.has_draws:
            warn(f"Epoch {epoch} of the mix has unusually large samples, so it leaves out {left} of them.")
        own = np.arange((self._rank - self.length + count) % self._world_size, count, self._world_size)
        is_new = np.diff(np.maximum.accumulate(rounds[indices[starts[own]]])) > 0
        return Plan(
            indices, starts[:count], stops[:count], own[1:][is_new] + self.length - count - self._rank
        )

    def share(self, epoch: int, steps: Positions, rank: int) -> Share:
        plan, ranks = self._plan(epoch), self._world_size
        groups = self._groups(plan, np.minimum(steps + (rank - steps) % ranks, self.length - 1))
        starts, real = plan.starts[groups], plan.stops[groups] - plan.starts[groups]
        if len(steps) and (left := self.length - int(steps[-1])) < ranks:  # As after resuming on other ranks.
            count = min(ranks, int((plan.stops[-left:] - plan.starts[-left:]).sum()))
            firsts, lasts = split_to(count, plan.starts[-left:], plan.stops[-left:])
            starts[-1], real[-1] = (
                (firsts[rank], lasts[rank] - firsts[rank]) if rank < count else (lasts[0], 0)
            )
        return self._shared(epoch, steps, starts, real, np.maximum(real, 1))

    def _fits(self, others: Positions, own: Positions) -> NDArray[np.bool_]:
        return np.asarray(self._rows[others] >= len(own))

    def identity(self) -> dict[str, Any]:
        return self._base.identity() | {"budget": self._fingerprint}
