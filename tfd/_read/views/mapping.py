"""Views that pass each sample through a function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._features.collate import Declared
from tfd._order.shuffles import derive
from tfd._read.views.failures import blame
from tfd._read.views.node import EpochSeed, Node, Wrapper
from tfd._util.cancel import check_cancelled
from tfd.errors import InputError, SampleError, SchemaError

if TYPE_CHECKING:
    from tfd._read.views.node import Positions


class _Step(NamedTuple):
    function: Callable[..., Any]
    # For `random_map`: its number among the stacked ones, so that they draw different numbers, and its seed.
    randomness: tuple[int, int] | None
    declared: Declared


def _fields(sample: Any) -> set[Any]:
    """Return the names that `collate` gives to a sample's fields, at any depth."""
    if not isinstance(sample, (Mapping, tuple)):
        return {0}
    items = dict(sample) if isinstance(sample, Mapping) else dict(enumerate(sample))
    return set(items).union(*(_fields(item) for item in items.values() if isinstance(item, dict)))


class Mapped(Wrapper):
    """Applies a function, which given a `seed` also takes a generator. Maps in a row make one node.

    The generator that the function is given is part of the order a seed gives: never change it.
    """

    steps: tuple[_Step, ...]

    def __init__(self, parent: Node, function: Callable[..., Any], seed: int | None, named: Declared) -> None:
        declared = {**parent.declared(), **named}
        layers = parent.random_layers() + (seed is not None)
        self.steps = (_Step(function, None if seed is None else (layers, seed), named),)
        if isinstance(parent, Mapped):
            self.steps = parent.steps + self.steps
            parent = parent.parent
        super().__init__(parent)
        self.traits = self.traits._replace(mapped=True, random_layers=layers, paddings={}, declared=declared)
        self._random = [step.randomness for step in self.steps if step.randomness]

    column = Node.column

    def raw(self, position: int) -> bytes:
        raise InputError(
            "A mapped sample has no record: raw() would give it as it was before your function. Read ds[i], "
            "or ask the dataset underneath."
        )

    def random_stream(self) -> Hashable:
        return ("map", self.identity(), self._random[0]) if self._random else None

    def stores(self, name: str) -> bool:
        return True

    def _seeds(self, epoch_seed: EpochSeed) -> dict[tuple[int, int], int]:
        seed, epoch, _ = epoch_seed
        return {each: derive("random_map", *each, seed, epoch) << 64 for each in self._random}

    def _apply(self, sample: Any, position: int, draw: int, seeds: dict[tuple[int, int], int]) -> Any:
        check_cancelled()
        try:
            for function, randomness, named in self.steps:
                if randomness is None:
                    sample = function(sample)
                else:
                    rng = np.random.Generator(np.random.PCG64(draw << 128 | seeds[randomness] | position))
                    sample = function(sample, rng)
                if named and (absent := named.keys() - _fields(sample)):
                    name = absent.pop()
                    raise SchemaError(f"{named[name]} names {name!r}, which the function has not returned.")
        except Exception as error:
            if isinstance(error, SampleError) and error.url is None and (origins := self.origins(position)):
                error.url = " joined with ".join(path for path, _ in origins)
                error.args = (f"{error.url}: {error}",)
            blame(error, self, position)
            raise
        return sample

    def sample(self, position: int, epoch_seed: EpochSeed) -> Any:
        (draw,) = epoch_seed.each_draw(1)
        return self._apply(self.parent.sample(position, epoch_seed), position, draw, self._seeds(epoch_seed))

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        draws = epoch_seed.each_draw(len(positions))
        rows = zip(self.parent.samples(positions, epoch_seed), positions.tolist(), draws, strict=True)
        seeds = self._seeds(epoch_seed)
        # Not `map`, which would take a StopIteration from the function for the end of the batch.
        return (self._apply(sample, at, draw, seeds) for sample, at, draw in rows)
