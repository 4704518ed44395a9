"""Runs a pipeline on several threads, each with its own share of the shards."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tfd._util.checks import at_least
from tfd._util.fork import leave_to_parent, require_process, reset_after_fork
from tfd._util.imports import require_extra
from tfd._util.prefetch import END, PENDING, BackgroundIterator
from tfd._util.processes import WorkerContext
from tfd._util.threads import TaskGroup
from tfd.errors import Error, InputError
from tfd.wds._base import EpochIterable, Function, iterate
from tfd.wds._epochs import EpochPass, Epochs, Worker, set_current_worker
from tfd.wds.filters import FilterFunction, _batched, _select, default_collation_fn
from tfd.wds.mix import RandomMix, RoundRobin
from tfd.wds.pipeline import DataPipeline
from tfd.wds.shardlists import ResampledShards, split_by_worker
from tfd.wds.utils import identity

_BURST_ITEMS = 256


def _interleaved(
    start: Callable[[], Iterator[Any]], count: int, ahead: int, timeout: float | None
) -> Iterator[Any]:
    """Run `start()` in each of `count` workers, and yield their items round robin, as `DataLoader` does."""
    loader_id = int.from_bytes(os.urandom(8), "little")

    def start_as(number: int) -> Iterator[Any]:
        set_current_worker(Worker(number, count, loader_id))
        return start()

    group, workers = TaskGroup(count), []
    try:
        for number in range(count):
            workers.append(
                BackgroundIterator(group, functools.partial(start_as, number), ahead, _BURST_ITEMS)
            )
        while workers:
            for worker in tuple(workers):
                if (item := worker.take(timeout)) is END:
                    workers.remove(worker)
                elif item is PENDING:
                    raise TimeoutError(f"A WebLoader worker gave nothing for {timeout} seconds.")
                else:
                    yield item
    finally:
        group.cancel()
        for worker in workers:
            worker.wake()
        group.close()


def _torch_data(purpose: str) -> Any:
    require_extra("torch", "torch", purpose)
    return require_extra("torch.utils.data", "torch", purpose)


@dataclass(eq=False)
class _ThreadedSource(EpochIterable):
    """Batches a dataset in each of `workers` threads, or in the caller's if that is 0."""

    dataset: EpochIterable
    batch_size: int | None
    drop_last: bool
    collate: Function | None
    workers: int
    ahead: int
    timeout: float | None

    def __post_init__(self) -> None:
        self._epochs = getattr(self.dataset, "_epochs", None) or Epochs()

    def _worker_items(self, epoch_pass: EpochPass) -> Iterator[Any]:
        items = iterate(self.dataset, epoch_pass)
        if self.batch_size is not None:
            return _batched(items, self.batch_size, self.collate, not self.drop_last)
        return items if self.collate is None else map(self.collate, items)

    def _iterate(self, epoch_pass: EpochPass) -> Iterator[Any]:
        if not self.workers:
            return self._worker_items(epoch_pass)
        return _interleaved(
            functools.partial(self._worker_items, epoch_pass), self.workers, self.ahead, self.timeout
        )


def _pinned(items: Iterable[Any]) -> Iterable[Any]:
    data = _torch_data("pin_memory=True")
    return (
        map(data._utils.pin_memory.pin_memory, items) if sys.modules["torch"].cuda.is_available() else items
    )


def _has_torch() -> bool:
    return sys.modules.get("torch") is not None or importlib.util.find_spec("torch") is not None


def _may_split_itself(step: Any) -> bool:
    """Tell whether only the user's code can divide this source or stage among workers.

    Such code asks `torch.utils.data.get_worker_info()`, which tells processes apart but not threads.
    """
    if isinstance(step, EpochIterable) and type(step).__iter__ is not EpochIterable.__iter__:
        return True
    if isinstance(step, DataPipeline):
        return not _is_split(step) and any(map(_may_split_itself, step.pipeline))
    if isinstance(step, (RandomMix, RoundRobin)):
        return any(map(_may_split_itself, step.datasets))
    if isinstance(step, ResampledShards):
        return step.worker_seed is not None
    if isinstance(step, FilterFunction):
        return step.f is _select or _may_split_itself(step.f)
    module = getattr(step, "__module__", None) or type(step).__module__
    return not isinstance(step, EpochIterable) and module.partition(".")[0] not in (
        "tfd",
        "builtins",
        "itertools",
    )


def _is_split(step: Any) -> bool:
    """Tell whether this source or stage gives each worker thread a share of its own."""
    if isinstance(step, DataPipeline):
        return any(map(_is_split, step.pipeline))
    if isinstance(step, (RandomMix, RoundRobin)):
        return all(map(_is_split, step.datasets))
    return step is split_by_worker or (isinstance(step, ResampledShards) and step.worker_seed is None)


class _ForkFlag:
    """Set in a forked child. Reading it is cheaper than a system call for each item."""

    def __init__(self) -> None:
        self.forked = False
        reset_after_fork(self, lambda flag: setattr(flag, "forked", True))


def _in_this_process(items: Iterator[Any]) -> Iterator[Any]:
    """Pass items on, but raise in a forked child, which would hang or take the parent's items."""
    owner, flag = os.getpid(), _ForkFlag()
    try:
        for item in items:
            yield item
            if flag.forked:
                require_process(owner, "This iteration over a WebLoader")
    finally:
        if os.getpid() != owner:
            leave_to_parent(items)  # Freeing a DataLoader's iterator would stop its workers.


class WebLoader(DataPipeline):
    """Loads a dataset on threads, with `DataLoader`'s arguments, items and order, and the stage methods.

    A real `DataLoader` does the work for a dataset that is not of `tfd.wds`. So it does for a pipeline with
    your own source, iterator stage or `select` and no `split_by_worker`, so that `get_worker_info()` works.

    Args:
        tensors: Whether arrays become PyTorch tensors. By default they do if it is installed.
        processes: Use a real `DataLoader` in any case.
        **options: Other options of `DataLoader`, such as `worker_init_fn`. They imply `processes`.

    Raises:
        InputError: `shuffle=True` for a stream, or `tensors=False` with `processes`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        *,
        num_workers: int = 0,
        collate_fn: Function | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        tensors: bool | None = None,
        processes: bool = False,
        **options: Any,
    ) -> None:
        self.dataset, self.batch_size, self.num_workers = dataset, batch_size, num_workers
        self._persistent: dict[str, int] = {}  # "owner": the PID with persistent workers. Copies share it.
        processes = (
            processes
            or not isinstance(dataset, EpochIterable)
            or any(v is not None for v in options.values())
        )
        if processes and tensors is False:
            raise InputError("tensors=False needs threads. With a DataLoader, pass collate_fn instead.")
        if processes or (num_workers and not shuffle and _may_split_itself(dataset) and _has_torch()):
            if tensors is False and collate_fn is None:
                collate_fn = identity if batch_size is None else default_collation_fn
            if num_workers:
                options["multiprocessing_context"] = WorkerContext(options.get("multiprocessing_context"))
            loader = _torch_data("A WebLoader with processes").DataLoader(
                dataset,
                batch_size,
                shuffle,
                num_workers=num_workers,
                collate_fn=collate_fn,
                pin_memory=pin_memory,
                drop_last=drop_last,
                timeout=timeout,
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
                **options,
            )
            super().__init__(loader)
            return
        if shuffle:
            raise InputError("A stream cannot take shuffle=True. Use shardshuffle= and the shuffle() stage.")
        if tensors is None:
            tensors = _has_torch()
        if collate_fn is None and tensors:
            data = _torch_data("tensors=True")
            collate_fn = data.default_convert if batch_size is None else data.default_collate
        elif collate_fn is None and batch_size is not None:
            collate_fn = default_collation_fn
        threads = _ThreadedSource(
            dataset,
            None if batch_size is None else at_least("batch_size", batch_size, 1),
            drop_last,
            collate_fn,
            at_least("num_workers", num_workers, 0),
            2 if prefetch_factor is None else at_least("prefetch_factor", prefetch_factor, 1),
            timeout or None,
        )
        super().__init__(threads, _pinned if pin_memory and tensors else None)

    def __iter__(self) -> Iterator[Any]:
        return self._epochs.loop(self._iterate, getattr(self.dataset, "_epochs", None))

    def _one_pass(self, epoch_pass: EpochPass) -> Iterator[Any]:
        persistent = getattr(self.pipeline[0], "persistent_workers", False)
        if persistent and self._persistent.setdefault("owner", os.getpid()) != os.getpid():
            raise Error("This WebLoader's persistent workers are the parent process's. Make a new one here.")
        items = super()._one_pass(epoch_pass)
        return _in_this_process(items) if self.num_workers else items

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if not isinstance(self.pipeline[0], _ThreadedSource) and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
