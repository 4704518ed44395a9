"""Base classes of sources, stages and pipelines."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from tfd.wds._epochs import EpochPass, Epochs


class PipelineStage:
    """A stage with state. Subclasses define `run`, from an iterator to an iterator."""

    def run(self, src: Iterable[Any]) -> Iterator[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define run(self, src)")


class EpochStage(PipelineStage):
    """A stage whose result depends on the epoch: its pipeline's, or its own if it is run alone."""

    def __init__(self) -> None:
        self._epochs = Epochs()

    def _apply(self, src: Iterable[Any], epoch_pass: EpochPass) -> Iterator[Any]:
        raise NotImplementedError

    def run(self, src: Iterable[Any]) -> Iterator[Any]:
        return self._apply(src, self._epochs.begin())

    __call__ = run


class EpochIterable:
    """An iterable that counts its epochs, and that PyTorch accepts as an `IterableDataset`."""

    def __init__(self) -> None:
        self._epochs = Epochs()

    def _iterate(self, epoch_pass: EpochPass) -> Iterator[Any]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self._epochs.begin())

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration this epoch. Without it, iterations count from 0."""
        self._epochs.set(epoch)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # An abstract class's `isinstance` reads this first. By then torch is imported, whenever that was.
        iterable = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None)
        if iterable is not None:
            iterable.register(EpochIterable)
        return type(self)


def iterate(source: Iterable[Any], epoch_pass: EpochPass) -> Iterator[Any]:
    """Start a source within an epoch that has begun. A subclass's own `__iter__` is respected."""
    if isinstance(source, EpochIterable) and type(source).__iter__ is EpochIterable.__iter__:
        return source._iterate(epoch_pass)
    return iter(source)
