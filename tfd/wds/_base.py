"""Base classes of sources, stages and pipelines, and the errors and type aliases that modules share."""

from __future__ import annotations

import itertools
import os
import sys
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tfd.errors import CorruptDataError, SchemaError
from tfd.wds._epochs import EpochPass, Epochs

Function = Callable[[Any], Any]
Handler = Callable[[Exception], bool]
Urls = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | dict[str, str]]


class CorruptShardError(CorruptDataError, tarfile.ReadError):
    """A shard is damaged or cut."""


class MissingFieldError(SchemaError, KeyError):
    """A sample lacks a field that a stage needs."""

    __str__ = Exception.__str__  # KeyError's would quote the message.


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

    def _apply_within(self, src: Iterable[Any], epoch_pass: EpochPass) -> Iterator[Any]:
        """Run in a pipeline's epoch."""
        if isinstance(self, EpochAttribute) and not epoch_pass.repetition:
            self._epochs.set(epoch_pass.epoch + 1)
        return self._apply(src, epoch_pass)

    def run(self, src: Iterable[Any]) -> Iterator[Any]:
        return self._apply(src, self._epochs.begin())

    __call__ = run


class EpochAttribute:
    """Gives a source or stage an `epoch`. Setting it shifts this object's epochs, and no other's."""

    _epochs: Epochs
    _shift = 0

    @property
    def epoch(self) -> int:
        """The latest epoch, or -1 before the first. The next iteration is one more."""
        return self._shift + self._epochs.upcoming() - 1

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._shift += epoch - self.epoch


class EpochIterable:
    """An iterable that counts its epochs, and that PyTorch accepts as an `IterableDataset`."""

    def __init__(self) -> None:
        self._epochs = Epochs()

    def _iterate(self, epoch_pass: EpochPass) -> Iterator[Any]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return self._epochs.loop(self._iterate)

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


def repeated(
    start: Callable[[EpochPass], Iterator[Any]], epoch_pass: EpochPass, count: int | None
) -> Iterator[Any]:
    """Chain `count` passes (None: no limit) within one epoch. An empty pass ends them."""
    end = object()
    for repetition in itertools.islice(itertools.count(), count):
        items = start(epoch_pass.repeated(repetition))
        if (first := next(items, end)) is end:
            return
        yield first
        del first
        yield from items
