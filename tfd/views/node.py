"""What every dataset and view can do."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd.index.source import Source

    Positions = NDArray[np.int64]


class Node:
    """Positions given to a node are in range and not negative; Dataset sees to that."""

    length: int

    def sample(self, position: int) -> Any:
        raise NotImplementedError

    def raw(self, position: int) -> bytes:
        raise NotImplementedError

    def key(self, position: int) -> str:
        raise NotImplementedError

    def find(self, keys: list[Any]) -> Positions:
        """Each key's position, or -1."""
        raise NotImplementedError

    def sources(self) -> list[Source]:
        """The indexed files underneath."""
        raise NotImplementedError
