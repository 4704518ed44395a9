"""Datasets of a stated length."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from tfd.wds._base import EpochIterable
from tfd.wds._epochs import EpochPass
from tfd.wds.compat import FluidWrapper
from tfd.wds.pipeline import DataPipeline
from tfd.wds.utils import repeatedly as repeatedly


class MockDataset(EpochIterable):
    """Yields one sample `length` times, to measure a training loop without its input."""

    def __init__(self, sample: Any, length: int) -> None:
        super().__init__()
        self.sample, self.length = sample, length

    def _iterate(self, epoch_pass: EpochPass) -> Iterator[Any]:
        return itertools.repeat(self.sample, self.length)


def with_epoch(dataset: Iterable[Any], length: int) -> DataPipeline:
    """Return a pipeline that cuts or repeats `dataset` to `length` items."""
    return FluidWrapper(dataset).with_epoch(length)


def with_length(dataset: Iterable[Any], length: int) -> DataPipeline:
    """Return a pipeline over `dataset` whose `len` is `length`."""
    return FluidWrapper(dataset).with_length(length)
