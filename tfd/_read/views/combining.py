"""Views over several nodes."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.collate import common_form, in_form, merge
from tfd._features.parser import Parser
from tfd._features.ragged import offsets_of
from tfd._read.columns.reading import Query
from tfd._read.columns.shaping import end_to_end
from tfd._read.table import Table
from tfd._read.views.node import EpochSeed, Node, View, digest
from tfd._read.views.selection import Picked, Sliced

if TYPE_CHECKING:
    from tfd._read.requests import Extents
    from tfd._read.views.node import Positions

    Read = tuple[Node, Positions, EpochSeed]

_FEW_SAMPLES = 24  # Up to so many, reading one by one is quicker than splitting a batch and merging it again.


def grouped(labels: Positions, positions: Positions) -> tuple[list[tuple[int, Positions]], Positions]:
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
        shares, slots = grouped(*self.route(positions))
        return [(self.children[child], share) for child, share in shares], slots

    def reads(self, positions: Positions, epoch_seed: EpochSeed) -> tuple[list[Read], Positions]:
        """As `groups`, with the seed and epoch that each share is read under."""
        groups, slots = self.groups(positions)
        seeds = epoch_seed.split([len(share) for _, share in groups], slots)
        return [(*group, own) for group, own in zip(groups, seeds, strict=True)], slots

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        reads, slots = self.reads(positions, epoch_seed)
        readers = [iter(child.samples(share, own)) for child, share, own in reads]
        return _interleaved(readers, [len(share) for _, share, _ in reads], slots)

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        if self.traits.mapped:
            # Parsed and collated columns differ in form, so all of the samples are collated.
            return super().batch(positions, epoch_seed)
        reads, slots = self.reads(positions, epoch_seed)
        reads = reads or [(self.children[0], positions, epoch_seed)]
        batches = [child.batch(share, own) for child, share, own in reads]
        sizes = [len(share) for _, share, _ in reads]
        if form := self._form:
            batches = [in_form(batch, form, size) for batch, size in zip(batches, sizes, strict=True)]
        return batches[0] if len(batches) == 1 else merge(batches, sizes, slots, self.paddings())

    @functools.cached_property
    def _form(self) -> dict[str, Any]:
        """The columns in which the children differ. They get one type, whichever a batch is from."""
        nothing = np.empty(0, np.int64)
        empty = [child.batch(nothing, EpochSeed()) for child in self.children if child.length]
        return common_form(empty, self.paddings())

    def column(self, query: Query, positions: Positions | None) -> Any:
        groups, slots = self.groups(np.arange(self.length) if positions is None else positions)
        columns = [child.column(query, share) for child, share in groups or [(self.children[0], slots)]]
        return end_to_end(columns, query.name)[slots]

    def extents(
        self, positions: Positions, steps: Positions, epoch_seed: EpochSeed
    ) -> Iterator[tuple[Table, Extents]]:
        reads, slots = self.reads(positions, epoch_seed)
        ordered, start = np.empty_like(steps), 0
        ordered[slots] = steps
        for child, share, own in reads:
            yield from child.extents(share, ordered[start : start + len(share)], own)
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
