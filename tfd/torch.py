"""A PyTorch DataLoader over a tfd Dataset, for your own loop, Lightning, Accelerate and transformers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any

from tfd._util.imports import require_extra

if not TYPE_CHECKING:
    require_extra("torch", "torch", "tfd.torch")

import torch.utils.data

from tfd._order import frameworks
from tfd._order.budget import Budget
from tfd._order.order import Shuffle
from tfd._storage.damage import Skipped
from tfd._torch.feed import Feed
from tfd._torch.samplers import FeedBatchSampler, FeedSampler
from tfd._util.resources import Closing
from tfd.dataset import Dataset, as_dataset
from tfd.errors import InputError
from tfd.loader import loader_arguments

__all__ = ["DataLoader"]

_FOR_FABRIC = "set_epoch", "state_dict", "load_state_dict"


def _computed(get: Callable[[Any], Any]) -> Any:
    """Make a property that PyTorch and the trainers may assign to, with no effect."""
    return property(get, lambda self, value: None)


class DataLoader(torch.utils.data.DataLoader, Closing):  # type: ignore[misc]
    """A `tfd.Loader` that gives tensors and behaves as frameworks expect a DataLoader to.

    It shards itself among the ranks that are running when a loop begins, and each loop is a new epoch.

    Args:
        dataset: A `tfd.Dataset`, or a source of your own, as for `tfd.Loader`.
        batch_size: The batch size of one rank, or a `tfd.Budget`, with which the attribute is None.
        shuffle: False, True or "stream". By default False, or with `weights`, True.
        num_workers: Processes that make the batches. With 0, threads do.
        collate_fn: Makes a batch from a list of samples, in place of the dataset's columns.
        pin_memory: Put the tensors in pinned memory, if there is a GPU.
        drop_last: Leave a short last step out. By default `remainder` is "spread": every sample once, and
            as many steps on each rank. Unshuffled under Accelerate, it is "pad".
        worker_init_fn: Called in each worker with its number.
        multiprocessing_context: How workers start, by name or as a context.
        prefetch_factor: As `prefetch` of Loader.
        persistent_workers: Has no effect: workers always persist.
        **options: The other options of `tfd.Loader`, such as `weights` and `buckets`.

    Raises:
        InputError: An option is invalid, or is a sampler.
    """

    def __new__(cls, *arguments: Any, batch_sampler: Any = None, **options: Any) -> Any:
        sampler = getattr(batch_sampler, "sampler", None)
        if isinstance(
            sampler, FeedSampler
        ):  # Lightning remakes a loader, to follow the positions it predicts.
            return torch.utils.data.DataLoader(
                sampler.dataset, batch_sampler=batch_sampler, collate_fn=sampler.collate
            )
        return super().__new__(cls)

    def __init__(
        self,
        dataset: Dataset | Sized,
        batch_size: int | Budget = 1,
        shuffle: Shuffle | None = None,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = True,
        **options: Any,
    ) -> None:
        dataset = as_dataset(dataset, "tfd.torch.DataLoader")
        if any(options.pop(name, None) is not None for name in ("sampler", "batch_sampler", "generator")):
            raise InputError(
                "tfd.torch.DataLoader samples and shards by itself. Pass shuffle=, seed= or weights=."
            )
        if drop_last and options.get("remainder", "drop") != "drop":
            raise InputError("drop_last and remainder disagree. Pass only one of them.")
        if hasattr(multiprocessing_context, "get_start_method"):
            multiprocessing_context = multiprocessing_context.get_start_method()
        defaults = {
            "shuffle": options.get("weights") is not None if shuffle is None else shuffle or False,
            "remainder": "drop" if drop_last else None,
            "workers": num_workers,
            "start_method": multiprocessing_context,
            "prefetch": 2 if prefetch_factor is None else prefetch_factor,
            "restart": True,
        }
        arguments = loader_arguments(dataset, batch_size, defaults | options)
        self._feed = Feed(
            dataset, arguments | {"collate": collate_fn, "worker_init": worker_init_fn}, pin_memory
        )
        self._sampler = FeedSampler(self._feed)
        batches = FeedBatchSampler(self._sampler)
        super().__init__(dataset, batch_sampler=batches, collate_fn=self._sampler.collate)
        self.__dict__.update(
            sampler=batches.sampler, batch_size=batches.batch_size, drop_last=batches.drop_last
        )

    def __iter__(self) -> Iterator[Any]:
        return self._feed.loop()

    def __len__(self) -> int:
        return self._feed.length()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. `set_epoch` of the sampler or the dataset does the same."""
        self._feed.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return what has been consumed, as `Loader.state_dict` does."""
        return self._feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next loop resume from a saved state, on any number of ranks and workers."""
        self._feed.load_state_dict(state)

    def stats(self) -> dict[str, float]:
        """Return the totals of `Loader.stats`."""
        return self._feed.pipeline.stats()

    def close(self) -> None:
        """End the workers. A later loop starts new ones."""
        self._feed.pipeline.close()

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch; between loops, of the next one."""
        return self._feed.cursor().epoch

    @property
    def skipped(self) -> Skipped:
        """What `on_corrupt="skip"` and `on_error="skip"` have passed over."""
        return self._feed.pipeline.skipped

    @property
    def total_batch_size(self) -> int:
        """The batch size of all ranks together, as on a loader that Accelerate has prepared.

        With a `Budget`, it counts a rank's mean batch, rounded up.
        """
        schedule = self._feed.schedule()
        return schedule.global_batch_size * math.ceil(schedule.order.density)

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    # To skip batches, Accelerate copies these to a plain DataLoader, which must only hand ours over.

    num_workers = _computed(lambda self: 0 if frameworks.accelerate() else self._feed.pipeline.workers)
    pin_memory = _computed(lambda self: self._feed.pin_memory and not frameworks.accelerate())
    persistent_workers = _computed(lambda self: self.num_workers > 0)
    generator = _computed(lambda self: torch.Generator())  # The copy must not draw from the global one.

    @_computed
    def worker_init_fn(self) -> None:
        """`Fabric.setup_dataloaders` asks this, and then copies the instance's attributes to a wrapper."""
        if self._feed.meet_trainer()[0] == "Fabric":
            self.__dict__.update({name: getattr(self, name) for name in _FOR_FABRIC})

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        return self._sampler.collate

    @collate_fn.setter
    def collate_fn(self, collate: object) -> None:
        if collate != self._sampler.collate:
            raise InputError(
                "A tfd.torch.DataLoader cannot change its collate_fn. Pass it when you make one."
            )

    use_stateful_dataloader = True  # `Accelerator.save_state` then saves our state too.

    @_computed
    def _is_accelerate_prepared(self) -> bool:
        """`Accelerator.prepare` asks this, and then keeps the loader instead of sharding a copy."""
        name, accelerator = frameworks.running()
        if name == "Accelerate":
            self._feed.prepare(accelerator)
        return True
