"""Regroups another order into batches of like samples, one pool of neighbouring indices at a time.

What this gives for a seed is a stored format: never change it, nor the constants here.
"""

from __future__ import annotations

import copy
import heapq
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._order.buckets import BucketOrder
from tfd._order.order import Order, ReadPosition, Share, State
from tfd._order.weights import fingerprint, one_per_sample
from tfd._util.checks import at_least
from tfd._util.fork import reset_after_fork
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._order.order import Positions

_BUCKET_POOL, _MOST_SPARES = 1024, 1 << 16


class Sources(NamedTuple):
    """What an order knows of a mix. `route` maps positions, a seed and an epoch to sources and positions."""

    lengths: list[int]  # Empty if the dataset is no mix or concat whose sources can take an array each.
    varies: bool  # A position has another sample in each epoch.
    route: Callable[[Positions, int, int], tuple[Positions, Positions]] | None = None
    name: Callable[[int | None, int], str] | None = None  # Names a sample of a source, or of the dataset.
    origins: Callable[[Positions, int, int], Positions] | None = None  # Equal for the copies of a sample.


def is_per_source(values: Any) -> bool:
    return isinstance(values, list | tuple) and bool(values) and all(map(np.ndim, values))


def refuse_stale(name: str, values: Any, length: int, sources: Sources) -> None:
    """Raise if values are given by position, although they would be those of other samples next epoch."""
    if is_per_source(values):
        is_right = bool(sources.lengths)
    else:  # A position keeps its source, so one value for all of a source stays right.
        assert sources.route is not None
        array, owners = one_per_sample(name, values, length), sources.route(np.arange(length), 0, 0)[0]
        of_source = np.empty(owners.max() + 1, array.dtype)
        of_source[owners] = array
        is_right = bool((of_source[owners] == array).all())
    if not is_right:
        can_list = sources.lengths and name != "weights"
        raise InputError(
            f"A resampled mix has other samples in each epoch, so {name} cannot go by position. "
            f"{'Give a list of one array for each source, or pass' if can_list else 'Pass'} resample=False "
            "to mix."
        )


class Values:
    """An argument that has a value for each sample of the dataset, or of each source of a mix."""

    def __init__(self, name: str, values: Any, length: int, sources: Sources) -> None:
        self._sources, self._name, lengths = None, sources.name, sources.lengths
        self._origins = sources.origins
        if is_per_source(values):
            if len(values) != len(lengths):
                raise InputError(
                    f"{name} has {len(values)} arrays for {len(lengths)} sources of a mix or concat. "
                    f"Pass an array for each, or a single one of the shape ({length},)."
                )
            parts = [one_per_sample(f"{name}[{n}]", own, lengths[n]) for n, own in enumerate(values)]
            self.array, self._sources = np.concatenate(parts), sources
        else:
            self.array = one_per_sample(name, values, length)
        self._firsts = np.cumsum([0, *lengths])
        self.varies = sources.varies and self._sources is not None

    def places(self, positions: Positions, seed: int, epoch: int) -> Positions:
        """Return where in `array` the samples at these positions are."""
        if self._sources is None or self._sources.route is None:
            return positions
        sources, inner = self._sources.route(positions, seed, epoch)
        return np.asarray(self._firsts[sources] + inner)

    def origins(self, positions: Positions, seed: int, epoch: int) -> Positions:
        return self._origins(positions, seed, epoch) if self._origins else positions

    def describe(self, place: int) -> str:
        source, text = None, f"sample {place}"
        if self._sources is not None:
            source = int(np.searchsorted(self._firsts, place, "right")) - 1
            text = f"sample {(place := place - int(self._firsts[source]))} of source {source}"
        return f"{text} ({self._name(source, place)})" if self._name else text


class Plan(NamedTuple):
    """An epoch's groups, in order. Group `n` has the base order's `indices[starts[n] : stops[n]]`."""

    indices: Positions
    starts: Positions
    stops: Positions
    cuts: Positions  # This order's indices at which this rank has used up its runs.


def spans(starts: Positions, counts: Positions) -> Positions:
    """Return these ranges, end to end."""
    return np.asarray(np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum()))


def split_to(count: int, starts: Positions, stops: Positions) -> tuple[Positions, Positions]:
    """Split the longest ranges evenly until there are `count`, or leave the last ones out."""
    sizes = stops - starts
    parts: Any = np.ones(len(starts), np.int64)
    longest = np.argsort(-sizes, kind="stable")[: max(0, count - len(sizes))]
    heap = [(-float(sizes[n]), n) for n in longest.tolist()]
    for _ in range(count - len(sizes)):
        parts[n := heap[0][1]] += 1
        heapq.heapreplace(heap, (-sizes[n] / parts[n] if parts[n] < sizes[n] else 0, n))
    owners, numbers = np.repeat(np.arange(len(parts)), parts)[:count], spans(parts * 0, parts)[:count]
    starts, sizes, parts = starts[owners], sizes[owners], parts[owners]
    return starts + sizes * numbers // parts, starts + sizes * (numbers + 1) // parts


def deal(items: Positions, slots: Positions) -> Positions:
    """Return an item for each slot: the next one with the slot's label, or else one that is left over."""
    by_item, by_slot = np.argsort(items, kind="stable"), np.argsort(slots, kind="stable")
    have, want = (np.bincount(x, minlength=max(items.max(), slots.max()) + 1) for x in (items, slots))
    both, result = np.minimum(have, want), np.empty(len(slots), np.int64)
    item_ends, slot_ends = np.cumsum(have), np.cumsum(want)
    result[by_slot[spans(slot_ends - want, both)]] = by_item[spans(item_ends - have, both)]
    vacant = by_slot[spans(slot_ends - want + both, want - both)]
    result[np.sort(vacant)] = np.sort(by_item[spans(item_ends - have + both, have - both)])
    return result


def apart(origins: Positions, counts: Positions, gaps: Any) -> Positions:
    """Reorder runs of `counts` samples so that each copy comes about `gaps` places after the one before it.

    Copies move towards the end of their run, and back from it where there is no room.
    """
    ends, every = np.repeat(np.cumsum(counts), counts), np.arange(len(origins))
    places = np.argsort(origins, kind="stable")
    is_first = (np.diff(origins[places], prepend=-1) | np.diff(ends[places], prepend=-1)) != 0
    if is_first.all():
        return every
    samples, firsts = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
    copies, numbers = np.bincount(samples)[samples], every - firsts[samples]
    gaps = np.minimum((every * 0 + gaps)[places] * 5 // 4, np.repeat(counts, counts)[places] // copies)
    shift = numbers * gaps - samples * 2 * len(places)  # Gives each sample its own running maximum.
    moved = np.maximum.accumulate(places - shift) + shift
    moved = np.minimum(moved, ends[places] - 1 - (copies - 1 - numbers) * gaps)
    return places[np.lexsort((places, moved))]


class PooledOrder(Order):
    """Plans a whole epoch at once. Every epoch has as many groups, since trainers ask for the length once.

    In the stream order each rank gets the samples of its own lanes, so a plan depends on the number of ranks.
    An epoch that is resumed on another number keeps the plan with which it began.
    """

    version, has_shares = 5, True
    unit = 1  # How many indices a group takes up.
    _begun: tuple[int, int] | None = None  # A resumed epoch, and the ranks that it was planned for.

    def __init__(self, base: Order, values: Values, rank: int, world_size: int, remainder: str) -> None:
        self._base, self.seed, self._values, self._remainder = base, base.seed, values, remainder
        self._rank, self._world_size = rank, world_size
        self.has_runs, self.has_draws, self.is_strided = base.has_runs, base.has_draws, base.is_strided
        self._varies = values.varies or base.has_draws
        self._is_shuffled = bool(base.identity()["shuffle"])
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._plans: dict[int, Plan] = {}
        self._new_lock()
        reset_after_fork(self, PooledOrder._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.Lock()

    @property
    def base(self) -> Order:
        return self._base

    def _places(self, epoch: int, indices: Positions | None = None) -> Positions:
        indices = np.arange(self._base.length) if indices is None else indices
        return self._values.places(self._base.at(epoch, indices), self.seed, epoch)

    def _pools(self, epoch: int, indices: Positions, size: int) -> tuple[Positions, Positions]:
        """Return each index's pool of at least `size`, and its round. Neither cuts through the other."""
        layout, base = self._base.layout(epoch), self._base
        period = layout["lanes"] * layout["run_length"] if layout else base.period if base.has_runs else 1
        period = min(base.length, period * -(-size // period))
        indices = np.minimum(indices, max(0, base.length - size // 2 - 1))  # No short pool at the end.
        return indices * max(1, period // size) // period, indices // period

    def _ranks(self, epoch: int) -> int:
        return self._begun[1] if self._begun and self._begun[0] == epoch else self._world_size

    def _make_plan(self, epoch: int, ranks: int) -> Plan:
        raise NotImplementedError

    def _fits(self, others: Positions, own: Positions) -> NDArray[np.bool_]:
        """Return which of the other samples could be in a batch of these. Both are places in the values."""
        raise NotImplementedError

    def _plan(self, epoch: int) -> Plan:
        with self._lock:
            if epoch not in self._plans:  # Reading ahead needs two at once.
                self._plans = dict(list(self._plans.items())[-1:])
                self._plans[epoch] = self._make_plan(epoch, self._ranks(epoch))
            return self._plans[epoch]

    def _groups(self, plan: Plan, indices: Positions) -> Positions:
        """Count from the end, since a plan for other ranks may have a few more groups or fewer."""
        return np.maximum(0, indices // self.unit + len(plan.starts) - self.length // self.unit)

    def _shared(self, epoch: int, steps: Positions, starts: Positions, real: Positions, rows: Any) -> Share:
        """Make batches of `rows` from the `real` entries at `starts`, and pad with the last one."""
        within, real = spans(rows * 0, rows), np.repeat(real, rows)
        indices = self._plan(epoch).indices[np.repeat(starts, rows) + np.minimum(within, real - 1)]
        draws = indices + 1 if self.has_draws else None
        return Share(self._base.at(epoch, indices), within < real, np.repeat(steps, rows), draws)

    def at(self, epoch: int, indices: Positions) -> Positions:
        """Return the first sample of each index's group."""
        plan = self._plan(epoch)
        return self._base.at(epoch, plan.indices[plan.starts[self._groups(plan, indices)]])

    def spares(self, epoch: int, position: int, rank: int) -> Iterator[Positions]:
        own = self.share(epoch, np.array([position]), rank).positions
        base, first = self._base, int(position * self.density)
        others = base.at(epoch, (first + np.arange(min(base.length, _MOST_SPARES))) % base.length)
        fits = self._fits(*(self._values.places(each, self.seed, epoch) for each in (others, own)))
        yield others[fits][: 32 * len(own)]

    def cut(self, epoch: int, start: int, stop: int) -> int:
        cuts = self._plan(epoch).cuts
        return int(cuts[(cuts > start) & (cuts <= stop)].max(initial=0)) or stop

    def layout(self, epoch: int) -> dict[str, Any]:
        layout = dict(self._base.layout(epoch))
        own = {"base_version": layout.pop("version", self._base.version), "indices": self.length}
        return layout | own | {"ranks": self._ranks(epoch)}

    def resumed(self, state: State, progress: ReadPosition, world_size: int) -> tuple[Order, int]:
        length, ranks = (at_least(f"the state's {name}", state[name], 1) for name in ("indices", "ranks"))
        order, position = copy.copy(self), progress.position
        order._base, _ = self._base.resumed({**state, "version": state["base_version"]}, progress, world_size)
        if position in (0, length):
            return order, position and self.length
        if position % self.unit or not 0 < length - position < self.length:
            raise InputError(f"The state is damaged: {dict(state)}")
        order._begun = (progress.epoch, ranks) if ranks != world_size else None
        return order, self.length - (length - position)

    def restarted(self) -> Order:
        if self._begun is None:
            return self
        order = copy.copy(self)
        order._begun = None
        return order


class PooledBuckets(PooledOrder):
    """A group is a step, which has the next samples of a bucket, and comes when the last of them does."""

    def __init__(self, base: Order, ids: Values, batch_size: int, *job: Any) -> None:
        super().__init__(base, ids, *job)
        self._batch_size, self.unit = batch_size, batch_size * self._world_size
        whole = self._cut(ids.array, checks=False)
        self._codes = np.empty(len(ids.array), np.min_scalar_type(len(whole.sizes)))
        self._codes[whole.members] = np.repeat(np.arange(len(whole.sizes)), whole.sizes)
        self._fingerprint = fingerprint(whole.sizes, whole.members)
        if self._varies:  # As many steps as any epoch can fill, or can need.
            rests, samples = len(whole.sizes) * (self.unit - 1), base.length
            fewest, most = -((rests - samples) // self.unit), min(samples, (samples + rests) // self.unit)
            steps = max(0, fewest) if self._remainder == "drop" else most
        else:
            steps = self._cut(ids.array[self._places(0)], checks=True).steps
        self.length, self.period = steps * self.unit, base.period

    def _cut(self, ids: NDArray[Any], checks: bool) -> BucketOrder:
        steps = self._batch_size, self._world_size, self._remainder
        return BucketOrder(ids, None, len(ids), 0, False, *steps, is_default=False, checks=checks)

    def _make_plan(self, epoch: int, ranks: int) -> Plan:
        cut = self._cut(self._codes[self._places(epoch)], checks=False)
        buckets, starts, stops = cut.spans(epoch, np.arange(cut.steps))
        firsts, indices = cut.firsts[buckets], cut.members
        if self._is_shuffled:
            origins = self._values.origins(self._base.at(epoch, indices), self.seed, epoch)
            indices = indices[apart(origins, cut.sizes, self.unit)]
        starts, stops = firsts + starts, firsts + np.minimum(stops, cut.sizes[buckets])
        arrival = np.argsort(indices[stops - 1])
        starts, stops = split_to(self.length // self.unit, starts[arrival], stops[arrival])
        pools, rounds = self._pools(epoch, indices[stops - 1], _BUCKET_POOL * ranks)
        if self.is_strided and ranks > 1:  # Within a pool and a bucket, give each rank its own lanes.
            steps, sizes = np.argsort(starts), np.sort(stops) - np.sort(starts)
            buckets = np.searchsorted(cut.firsts, starts[steps], "right")
            parts = np.cumsum((np.diff(pools[steps], prepend=0) | np.diff(buckets, prepend=0)) != 0)
            labels, slots = np.repeat(parts * ranks, sizes), spans(starts[steps], sizes)
            owners = spans(sizes * 0, sizes) * ranks // np.repeat(sizes, sizes)
            indices[slots] = indices[slots][deal(labels + indices[slots] % ranks, labels + owners)]
        return Plan(indices, starts, stops, (np.flatnonzero(np.diff(rounds)) + 1) * self.unit)

    def share(self, epoch: int, steps: Positions, rank: int) -> Share:
        plan, groups = self._plan(epoch), steps // self.unit
        each, extra = np.divmod(plan.stops[groups] - plan.starts[groups], self._world_size)
        starts, real = plan.starts[groups] + rank * each + np.minimum(rank, extra), each + (rank < extra)
        rows = np.maximum(real, self._batch_size if self._remainder == "pad" else 1)
        return self._shared(epoch, steps, starts, real, rows)

    def _fits(self, others: Positions, own: Positions) -> NDArray[np.bool_]:
        return np.asarray(self._codes[others] == self._codes[own[0]])

    def identity(self) -> dict[str, Any]:
        return self._base.identity() | {"buckets": self._fingerprint}

    def layout(self, epoch: int) -> dict[str, Any]:
        return super().layout(epoch) | {"global_batch_size": self.unit, "remainder": self._remainder}

    def resumed(self, state: State, progress: ReadPosition, world_size: int) -> tuple[Order, int]:
        saved = state["global_batch_size"], state["remainder"], state["indices"]
        if progress.position not in (0, saved[2]) and saved != (self.unit, self._remainder, self.length):
            raise InputError(
                f"The state is from the middle of an epoch with a global batch of {saved[0]} and remainder="
                f"{saved[1]!r}, and these buckets are cut into other steps. Keep batch_size × world_size and "
                'remainder (under "spread", batch_size must not change to or from 1), or resume from the end '
                "of an epoch."
            )
        return super().resumed(state, progress, world_size)
