"""Views that pass each sample through a function."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd.errors import SampleError
from tfd.order.shuffles import derive
from tfd.views.node import Draw, Node, Wrapper

if TYPE_CHECKING:
    from tfd.views.node import Positions


class _Applying(Wrapper):
    def __init__(self, parent: Node, function: Callable[..., Any]) -> None:
        super().__init__(parent)
        self.function = function

    def apply(self, position: int, *arguments: Any) -> Any:
        try:
            return self.function(*arguments)
        except SampleError as error:
            if error.url is None and (paths := self.paths(position)):
                error.url = " joined with ".join(paths)
                error.args = (f"{error.url}: {error}",)
            raise

    def is_mapped(self) -> bool:
        return True

    def paddings(self) -> dict[str, Any]:
        return {}


class Mapped(_Applying):
    def sample(self, position: int, draw: Draw) -> Any:
        return self.apply(position, self.parent.sample(position, draw))

    def samples(self, positions: Positions, draw: Draw) -> Iterable[Any]:
        pairs = zip(self.parent.samples(positions, draw), positions.tolist(), strict=True)
        # Not `map`, which would take a StopIteration from the function for the end of the batch.
        return (self.apply(at, sample) for sample, at in pairs)


class RandomlyMapped(_Applying):
    """The generator that the function is given is part of the order a seed gives: never change it."""

    def __init__(self, parent: Node, function: Callable[[Any, np.random.Generator], Any], seed: int) -> None:
        super().__init__(parent, function)
        self.seed = seed
        self.layer = parent.random_layers() + 1  # So that stacked views draw different numbers.

    def samples(self, positions: Positions, draw: Draw) -> Iterable[Any]:
        key = derive("random_map", self.layer, self.seed, *draw) << 64
        pairs = zip(self.parent.samples(positions, draw), positions.tolist(), strict=True)
        return (self.apply(at, item, np.random.Generator(np.random.PCG64(key | at))) for item, at in pairs)

    def random_layers(self) -> int:
        return self.layer
