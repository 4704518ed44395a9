"""Views that pass each sample through a function."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from tfd.views.node import Draw, Node, Wrapper

if TYPE_CHECKING:
    from tfd.views.node import Positions


class Mapped(Wrapper):
    def __init__(self, parent: Node, function: Callable[[Any], Any]) -> None:
        super().__init__(parent)
        self.function = function

    def sample(self, position: int, draw: Draw) -> Any:
        return self.function(self.parent.sample(position, draw))

    def samples(self, positions: Positions, draw: Draw) -> Iterable[Any]:
        # Not `map`, which would take a StopIteration from the function for the end of the batch.
        return (self.function(sample) for sample in self.parent.samples(positions, draw))
