"""Views that draw from several nodes in set proportions.

The samples that a seed gives are a stored format: never change them, nor the constants here.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._order.shuffles import derive
from tfd._read.columns.reading import Query
from tfd._read.views.combining import Union, grouped
from tfd._read.views.node import EpochSeed, Node, digest, walk
from tfd._read.views.packing import Packed
from tfd._read.views.selection import Selection
from tfd.errors import InputError, SchemaError

if TYPE_CHECKING:
    from tfd._read.views.combining import Read
    from tfd._read.views.node import Positions

_BLOCK_BYTES, _FEWEST_BLOCKS = 8 << 20, 256
# Packed rows share their stretch of the files with dozens of neighbours, so short blocks cost more.
_BLOCK_ROWS, _FEWEST_PACKED_BLOCKS = 2048, 32


def row_lengths(nodes: Iterable[Node]) -> set[int]:
    """Return the lengths of the packed rows that the nodes are made from."""
    return {each.packing.length for node in nodes for each in walk(node) if isinstance(each, Packed)}


def _block_size(node: Node, count: int) -> int:
    """Return how many neighbouring samples are drawn together, if an epoch draws `count` in all."""
    most, fewest = _BLOCK_BYTES >> node.sample_bytes().bit_length(), _FEWEST_BLOCKS
    if row_lengths([node]):
        most, fewest = _BLOCK_ROWS, _FEWEST_PACKED_BLOCKS
    return max(1, min(most, min(count, node.length) // fewest))


def _in_blocks(draws: Positions, size: int, block: int, count: int, key: int) -> Positions:
    """Map the numbers of draws to positions, so that each pass of `size` draws is a permutation of blocks.

    The blocks are divided into as many stripes as `count` draws take blocks, and each round takes one from
    every stripe. So an epoch covers sorted data evenly, however little of it is drawn.
    """
    passes, positions = np.divmod(draws, size)
    whole, stripes = size // block, min(count, size) // block
    rounds, extra = divmod(whole, stripes)
    inside = positions < whole * block  # The short block comes last.
    numbers, within = np.divmod(positions[inside], block)
    own, (turn, stripe) = passes[inside], np.divmod(numbers, stripes)
    full = turn < rounds
    stripe[full] = _core.permute(stripe[full], stripes, derive(key, "stripes"), (own * rounds + turn)[full])
    if extra:  # A last round visits the stripes that have one more block.
        longer = _core.permute(stripe[~full], extra, derive(key, "longer"), own[~full])
        stripe[~full] = ((longer + 1) * stripes - 1) // extra
    first, end = (at * rounds + at * extra // stripes for at in (stripe, stripe + 1))
    for length in rounds, rounds + 1:
        chosen = end - first == length
        salts = (own * stripes + stripe)[chosen]
        first[chosen] += _core.permute(turn[chosen], length, derive(key, "blocks"), salts)
    positions[inside] = first * block + within
    # The shift moves the blocks' edges from pass to pass.
    return (positions + _core.permute(passes & 0, size, derive(key, "shift"), passes)) % size


class Mixed(Union):
    """The children take turns, `counts` in all, and each runs through one permutation after another."""

    kind = "mix"
    settings = "the weights, length, seed and resample of mix (in tfd 0.2, the default was resample=False)"

    def __init__(
        self, children: Sequence[Node], counts: Sequence[int], seed: int, guards_overlap: bool
    ) -> None:
        self.counts, self.seed = np.array(counts, np.int64), seed
        self.blocks: list[int] = []  # Without them, samples are permuted one by one.
        if self.kind != "mix" or row_lengths(children):
            self.blocks = list(map(_block_size, children, counts))
        identities = (child.identity() for child in children)
        identity = digest(self.kind, seed, self.counts.tolist(), *identities, *self.blocks)
        super().__init__(children, sum(counts), identity)
        repeats = self.kind != "mix" or any(
            n > child.length for child, n in zip(children, counts, strict=True)
        )
        self.guards_overlap = guards_overlap and repeats
        self.traits = self.traits._replace(
            random_layers=self.random_layers() + (self.kind != "mix"),  # Resampling needs the epoch.
            repeats_samples=self.repeats_samples() or self.guards_overlap,
        )

    def random_stream(self) -> Hashable:
        return ("mix", self.identity()) if any(child.random_layers() for child in self.children) else None

    def sources(self, positions: Positions) -> Positions:
        """Return each position's child, which is the same in every epoch."""
        return self._draws(positions, 0)[0]

    def _draws(self, positions: Positions, epoch: int) -> tuple[Positions, Positions]:
        """Return each position's child, and how many draws from that child come before it."""
        return _core.interleave(positions, self.counts)

    def _pass_seed(self, epoch_seed: EpochSeed, child: int, number: int) -> EpochSeed:
        """Each pass over a child has a seed of its own, or a sample would be augmented alike every time."""
        return epoch_seed._replace(seed=derive("pass", epoch_seed.seed, number))

    def _drawn(self, children: Positions, draws: Positions) -> Positions:
        positions = np.empty_like(draws)
        for number in np.unique(children).tolist():
            chosen, size = children == number, self.children[number].length
            key = derive("mix", self.seed, number)
            if self.blocks:
                count = int(self.counts[number])
                positions[chosen] = _in_blocks(draws[chosen], size, self.blocks[number], count, key)
            else:
                passes, within = np.divmod(draws[chosen], size)
                positions[chosen] = _core.permute(within, size, key, passes)
        return positions

    def route(self, positions: Positions) -> tuple[Positions, Positions]:
        children, draws = self._draws(positions, 0)
        return children, self._drawn(children, draws)

    def reads(self, positions: Positions, epoch_seed: EpochSeed) -> tuple[list[Read], Positions]:
        children, draws = self._draws(positions, epoch_seed.epoch)
        labels, width = children, len(self.children)
        is_random = [child.random_layers() > 0 for child in self.children]
        if any(is_random):
            passes = draws // np.array([child.length for child in self.children])[children]
            labels = children + width * passes * np.array(is_random)[children]
        shares, slots = grouped(labels, self._drawn(children, draws))
        reads, seeds = [], epoch_seed.split([len(share) for _, share in shares], slots)
        for (label, share), seed in zip(shares, seeds, strict=True):
            number, child = divmod(label, width)
            own = self._pass_seed(seed, child, number) if is_random[child] else seed
            reads.append((self.children[child], share, own))
        return reads, slots

    def locate(self, find_in: Callable[[Node], Positions]) -> Positions:
        raise SchemaError(
            "A mix has a sample any number of times. Look keys up in the datasets that it mixes."
        )


class Resampled(Mixed):
    """A mix whose draws go on from epoch to epoch."""

    kind = "resample"

    def _draws(self, positions: Positions, epoch: int) -> tuple[Positions, Positions]:
        children, draws = super()._draws(positions, epoch)
        return children, draws + epoch * self.counts[children]

    def _pass_seed(self, epoch_seed: EpochSeed, child: int, number: int) -> EpochSeed:
        """A pass is an epoch to the child, so a mix in a mix is used up before it repeats too."""
        return epoch_seed._replace(seed=derive("resample", epoch_seed.seed, child), epoch=number)

    def route(self, positions: Positions) -> tuple[Positions, Positions]:
        raise SchemaError(
            "A resampled mix has other samples in each epoch, so it has no keys, columns or records of its "
            "own. Ask, split, join or pack the datasets before you mix them, or pass resample=False."
        )

    def column(self, query: Query, positions: Positions | None) -> Any:
        if isinstance(first := self.children[0], Labelled) and query == Query(first.name):
            return self.sources(np.arange(self.length) if positions is None else positions)
        return super().column(query, positions)

    def origins(self, position: int) -> list[tuple[str, str]]:
        child = self.sources(np.array([position], np.int64))[0]
        return [(f"a resampled mix (from its dataset {child})", f"sample {position}")]


class Labelled(Selection):
    """All of the parent's samples, with one more feature that is always the same number."""

    def __init__(self, parent: Node, name: str, number: int) -> None:
        super().__init__(parent, parent.length, parent.identity())
        self.name, self.number = name, np.int64(number)

    def many(self, positions: Positions) -> Positions:
        return positions

    def _with(self, fields: Any, label: Any) -> dict[str, Any]:
        if not isinstance(fields, Mapping) or self.name in fields:
            raise InputError(
                f"source_column needs samples that are dicts and do not have {self.name!r} yet, unlike those "
                f"of dataset {self.number}. Choose another name, or apply map after the mix."
            )
        return {**fields, self.name: label}

    def sample(self, position: int, epoch_seed: EpochSeed) -> Any:
        return self._with(self.parent.sample(position, epoch_seed), self.number)

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        return (self._with(sample, self.number) for sample in self.parent.samples(positions, epoch_seed))

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        return self._with(self.parent.batch(positions, epoch_seed), np.full(len(positions), self.number))

    def stores(self, name: str) -> bool:
        return name == self.name or self.parent.stores(name)

    def has(self, query: Query) -> bool:
        return query.name == self.name or self.parent.has(query)

    def column(self, query: Query, positions: Positions | None) -> Any:
        if query.name != self.name:
            return self.parent.column(query, positions)
        count = self.length if positions is None else len(positions)
        return np.full(count, self.number if query.measure == "values" else 1)

    def shared_parser(self) -> None:
        return None
