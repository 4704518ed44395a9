"""Views over several nodes."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.collate import merge
from tfd._features.parser import Parser
from tfd._features.ragged import offsets_of
from tfd._order.shuffles import derive
from tfd._read.columns.reading import Query
from tfd._read.columns.shaping import end_to_end
from tfd._read.table import Table
from tfd._read.views.node import EpochSeed, Node, View, Wrapper, digest, traits_of
from tfd._read.views.selection import Picked, Sliced
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.requests import Extents
    from tfd._read.views.node import Positions

_KEYS_AT_ONCE = 1 << 12
_FEW_SAMPLES = 24  # Up to so many, reading one by one is quicker than splitting a batch and merging it again.


def _grouped(labels: Positions, positions: Positions) -> tuple[list[tuple[int, Positions]], Positions]:
    """Return each label's positions, and where each position is when those are put end to end."""
    order = np.argsort(labels, kind="stable")
    used, starts = np.unique(labels[order], return_index=True)
    return list(zip(used.tolist(), np.split(positions[order], starts[1:]), strict=False)), np.argsort(order)


def _interleaved(readers: list[Iterator[Any]], sizes: list[int], slots: Positions) -> Iterator[Any]:
    return (next(readers[group]) for group in np.searchsorted(np.cumsum(sizes), slots, "right").tolist())


class Union(View):
    """Each of its samples is one of its children's. Subclasses say which."""

    def route(self, positions: Positions) -> tuple[Positions, Positions]:
        """Return each position's child, and its position there."""
        raise NotImplementedError

    def _one(self, position: int) -> tuple[Node, int]:
        children, positions = self.route(np.array([position], np.int64))
        return self.children[children[0]], int(positions[0])

    def groups(self, positions: Positions) -> tuple[list[tuple[Node, Positions]], Positions]:
        """Return each child's share, and where each position is when the shares are put end to end."""
        shares, slots = _grouped(*self.route(positions))
        return [(self.children[child], share) for child, share in shares], slots

    def sample(self, position: int, epoch_seed: EpochSeed) -> Any:
        child, inner = self._one(position)
        return child.sample(inner, epoch_seed)

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        groups, slots = self.groups(positions)
        sizes = [len(share) for _, share in groups]
        pairs = zip(groups, epoch_seed.split(sizes, slots), strict=True)
        return _interleaved([iter(child.samples(share, own)) for (child, share), own in pairs], sizes, slots)

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        if self.traits.mapped:
            # Parsed and collated columns differ in form, so all of the samples are collated.
            return super().batch(positions, epoch_seed)
        groups, slots = self.groups(positions)
        if len(groups) <= 1:
            child, share = groups[0] if groups else (self.children[0], positions)
            return child.batch(share, epoch_seed)
        sizes = [len(share) for _, share in groups]
        pairs = zip(groups, epoch_seed.split(sizes, slots), strict=True)
        return merge(
            [child.batch(share, own) for (child, share), own in pairs], sizes, slots, self.paddings()
        )

    def column(self, query: Query, positions: Positions | None) -> Any:
        groups, slots = self.groups(np.arange(self.length) if positions is None else positions)
        columns = [child.column(query, share) for child, share in groups or [(self.children[0], slots)]]
        return end_to_end(columns, query.name)[slots]

    def extents(
        self, positions: Positions, steps: Positions, epoch_seed: EpochSeed
    ) -> Iterator[tuple[Table, Extents]]:
        groups, slots = self.groups(positions)
        grouped, start = np.empty_like(steps), 0
        grouped[slots] = steps
        seeds = epoch_seed.split([len(share) for _, share in groups], slots)
        for (child, share), own in zip(groups, seeds, strict=True):
            yield from child.extents(share, grouped[start : start + len(share)], own)
            start += len(share)

    def raw(self, position: int) -> bytes:
        child, inner = self._one(position)
        return child.raw(inner)

    def origins(self, position: int) -> list[tuple[str, str]]:
        child, inner = self._one(position)
        return child.origins(inner)

    def keys(self, positions: Positions) -> list[str]:
        groups, slots = self.groups(positions)
        keys = list(itertools.chain.from_iterable(child.keys(share) for child, share in groups))
        return [keys[slot] for slot in slots.tolist()]


class Concatenated(Union):
    def __init__(self, children: Sequence[Node]) -> None:
        self.starts = offsets_of([child.length for child in children])
        identity = digest("concat", *(child.identity() for child in children))
        super().__init__(children, int(self.starts[-1]), identity)
        self.has_selections = any(isinstance(child, (Sliced, Picked)) for child in children)
        self._overlap_found = False
        self._bounds: list[int] = self.starts.tolist()
        parsers = {child.shared_parser() for child in children}
        self._parser = parsers.pop() if len(parsers) == 1 else None

    def sample(self, position: int, epoch_seed: EpochSeed) -> Any:
        child = bisect.bisect_right(self._bounds, position) - 1
        return self.children[child].sample(position - self._bounds[child], epoch_seed)

    def raw(self, position: int) -> bytes:
        child = bisect.bisect_right(self._bounds, position) - 1
        return self.children[child].raw(position - self._bounds[child])

    def column(self, query: Query, positions: Positions | None) -> Any:
        if positions is not None:
            return super().column(query, positions)
        return end_to_end([child.column(query, None) for child in self.children], query.name)

    def shared_parser(self) -> Parser | None:
        return self._parser

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        spec = self._parser and self._parser.prepared
        if spec and len(positions) <= _FEW_SAMPLES and _core.batch_reads.get() is None:
            columns = spec.columns(_core.Batch(list(map(self.raw, positions.tolist()))), True)
            if columns is not None:
                return columns
        return super().batch(positions, epoch_seed)

    def route(self, positions: Positions) -> tuple[Positions, Positions]:
        children = np.searchsorted(self.starts, positions, "right") - 1
        return children, positions - self.starts[children]

    def locate(self, find_in: Callable[[Node], Positions]) -> Positions:
        found = find_in(self.children[0])
        for child, start in zip(self.children[1:], self.starts[1:].tolist(), strict=False):
            inner = find_in(child)
            if ((inner >= 0) & (found >= 0)).any():
                self._overlap_found = True
            found = np.where(inner < 0, found, start + inner)
        return found

    def repeats_keys(self) -> bool:
        """Known for the keys that `find` has been given."""
        return self._overlap_found


class Mixed(Union):
    """The children take turns, `counts` in all, and each runs through one permutation after another."""

    def __init__(self, children: Sequence[Node], counts: Sequence[int], seed: int) -> None:
        self.counts = np.array(counts, np.int64)
        identity = digest("mix", seed, self.counts.tolist(), *(child.identity() for child in children))
        super().__init__(children, sum(counts), identity)
        self.seed = seed
        self._random = self.random_layers() > 0

    def route(self, positions: Positions) -> tuple[Positions, Positions]:
        children, indices = _core.interleave(positions, self.counts)
        for number in np.unique(children).tolist():
            chosen, size = children == number, self.children[number].length
            passes, within = np.divmod(indices[chosen], size)
            indices[chosen] = _core.permute(within, size, derive("mix", self.seed, number), passes)
        return children, indices

    def sample(self, position: int, epoch_seed: EpochSeed) -> Any:
        return next(iter(self.samples(np.array([position], np.int64), epoch_seed)))

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        if not self._random:
            return super().samples(positions, epoch_seed)
        passes, slots = self._passes(positions, epoch_seed)
        readers = [iter(Union.samples(self, share, own)) for share, own in passes]
        return _interleaved(readers, [len(share) for share, _ in passes], slots)

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        if not self._random or self.traits.mapped or not len(positions):
            return super().batch(positions, epoch_seed)
        passes, slots = self._passes(positions, epoch_seed)
        batches = [Union.batch(self, share, own) for share, own in passes]
        if len(batches) == 1:
            return batches[0]
        return merge(batches, [len(share) for share, _ in passes], slots, self.paddings())

    def extents(
        self, positions: Positions, steps: Positions, epoch_seed: EpochSeed
    ) -> Iterator[tuple[Table, Extents]]:
        if not self._random:
            yield from super().extents(positions, steps, epoch_seed)
            return
        passes, slots = self._passes(positions, epoch_seed)
        grouped = np.split(steps[np.argsort(slots)], np.cumsum([len(share) for share, _ in passes]))
        for (share, own), own_steps in zip(passes, grouped, strict=False):
            yield from super().extents(share, own_steps, own)

    def _passes(
        self, positions: Positions, epoch_seed: EpochSeed
    ) -> tuple[list[tuple[Positions, EpochSeed]], Positions]:
        """Group positions as `groups` does, but by the pass over their child.

        Each pass has a seed of its own, or a sample would be augmented alike every time.
        """
        children, indices = _core.interleave(positions, self.counts)
        numbers = indices // np.array([child.length for child in self.children])[children]
        shares, slots = _grouped(numbers, positions)
        seeds = epoch_seed.split([len(share) for _, share in shares], slots)
        return [
            (share, own._replace(seed=derive("pass", own.seed, number)))
            for (number, share), own in zip(shares, seeds, strict=True)
        ], slots

    def locate(self, find_in: Callable[[Node], Positions]) -> Positions:
        raise SchemaError(
            "A mix has a sample any number of times. Look keys up in the datasets that it mixes."
        )


class Joined(Wrapper):
    """The parent's samples, each with the features of `other`'s sample of the same key, which win."""

    def __init__(self, parent: Node, other: Node) -> None:
        super().__init__(parent)
        self.other = other
        self.traits = traits_of([parent, other])
        self._identity = digest("join", parent.identity(), other.identity())

    def matches(self, positions: Positions) -> Positions:
        keys = self.parent.keys(positions)
        found = self.other.find(keys)
        if len(found) and found.min() < 0:
            raise SchemaError(
                f"The key {keys[int(found.argmin())]!r} is in the first dataset of a join, but not in the "
                'second. To leave such samples out, pass on_missing="skip".'
            )
        return found

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterator[Any]:
        theirs = self.other.samples(self.matches(positions), epoch_seed)
        return (
            _united(*pair) for pair in zip(self.parent.samples(positions, epoch_seed), theirs, strict=True)
        )

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        return _united(
            self.parent.batch(positions, epoch_seed), self.other.batch(self.matches(positions), epoch_seed)
        )

    def extents(
        self, positions: Positions, steps: Positions, epoch_seed: EpochSeed
    ) -> Iterator[tuple[Table, Extents]]:
        yield from self.parent.extents(positions, steps, epoch_seed)
        yield from self.other.extents(self._all_matches(positions), steps, epoch_seed)

    def _all_matches(self, positions: Positions) -> Positions:
        parts = np.array_split(positions, len(positions) // _KEYS_AT_ONCE + 1)
        return np.concatenate([self.matches(part) for part in parts])

    def stores(self, name: str) -> bool:
        return self.other.stores(name) or self.parent.stores(name)

    def column(self, query: Query, positions: Positions | None) -> Any:
        if not self.other.stores(query.name):
            return self.parent.column(query, positions)
        chosen = np.arange(self.length) if positions is None else positions
        return self.other.column(query, self._all_matches(chosen))

    def origins(self, position: int) -> list[tuple[str, str]]:
        match = int(self.matches(np.array([position], np.int64))[0])
        return self.parent.origins(position) + self.other.origins(match)

    def raw(self, position: int) -> bytes:
        raise SchemaError("A joined sample is two records. Read their bytes from the datasets that it joins.")


def _united(first: Any, second: Any) -> dict[str, Any]:
    if not isinstance(first, dict) or not isinstance(second, dict):
        raise SchemaError("join needs samples that are dicts. Apply map after the join.")
    return first | second
