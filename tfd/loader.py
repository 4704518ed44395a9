"""Shuffled batches, read ahead on threads and made on threads or in worker processes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from tfd._order import frameworks, ranks
from tfd._order.budget import Budget
from tfd._order.cursor import Cursor
from tfd._order.order import Shuffle
from tfd._order.resumable import Resumable
from tfd._order.sampling import DEFAULT_WINDOW, Sampling
from tfd._order.schedule import Remainder
from tfd._read.loading import BatchMaker
from tfd._read.pipeline import Pipeline
from tfd._read.views.mixing import sources_of
from tfd._storage.damage import OnCorrupt
from tfd._util.checks import from_arguments
from tfd._util.resources import Closing
from tfd.dataset import Dataset, as_dataset

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = ["Loader"]


class Loader(Resumable, Closing):
    """Iterates over this rank's batches of a dataset, as columns, in the order of a `Sampler`.

    Args:
        ds: A `Dataset`, or any object with `__len__` and either `get_batch` or `__getitem__`.
        transform: Applied to each batch, on the threads or in the workers. It is given `__mask__`, and what
            it returns keeps the mask. If it changes the number of rows, it must return its own.
        threads: By default one for each CPU in this rank's share of the host, and fewer or none where that
            proves faster. Large batches that are only copied from a server get one. With 0, batches are
            made in the caller.
        workers: Make the batches in this many processes instead, for functions that hold the GIL. They last
            until the loader is closed or collected.
        start_method: How workers start: "fork", "spawn" or "forkserver". By default, as in multiprocessing.
        prefetch: How many more batches to prepare than are being made.
        buffer_bytes: The most memory to read ahead into, when the data is not in the page cache. It never
            changes the order. Half holds the batches in use, and half is filled with up to 2 million further
            records. Under a full shuffle of data larger than this, batches can therefore come in bursts.
            It is cut to half of this rank's share of the host's memory.
        on_corrupt: "skip" replaces a damaged record with another, warns, and counts it in `.skipped`.
        on_error: "skip" does the same for a sample on which a decoder or a function of yours raises an
            exception, unless nearly all do. The batch's samples are retried one by one to find it.
        restart: Begin each loop with a new epoch, as PyTorch does, except just after `load_state_dict`. By
            default, a loop goes on where the last one stopped.

    Raises:
        InputError: An argument is out of range, or the dataset is too small to give every rank a batch.

    The other arguments are those of `Sampler`. Under `remainder="pad"` or either "skip", a batch has a column
    `__mask__` that is false for padding and replacements. In a tuple, it is the last item.
    """

    def __init__(
        self,
        ds: Dataset | Sized,
        batch_size: int | Budget,
        *,
        shuffle: Shuffle = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: Remainder | None = None,
        block_size: int | None = None,
        window: int = DEFAULT_WINDOW,
        lanes: int | None = None,
        run_length: int | None = None,
        epochs: int | None = 1,
        weights: ArrayLike | None = None,
        buckets: ArrayLike | Sequence[ArrayLike] | None = None,
        transform: Callable[[Any], Any] | None = None,
        threads: int | None = None,
        prefetch: int = 2,
        buffer_bytes: int = 1 << 30,
        on_corrupt: OnCorrupt = "raise",
        on_error: Literal["raise", "skip"] = "raise",
        workers: int = 0,
        start_method: Literal["fork", "spawn", "forkserver"] | None = None,
        restart: bool = False,
    ) -> None:
        arguments, self.dataset = locals(), as_dataset(ds, "Loader")
        view, known = self.dataset._view, self.dataset._view.description
        sampling = from_arguments(Sampling, arguments)
        schedule = sampling.schedule(
            view.length, known.sizes, *ranks.resolve(rank, world_size), lambda: sources_of(view)
        )
        self._cursor = Cursor(schedule, known.identity, known.settings, restart)
        self._pipeline = from_arguments(
            Pipeline, arguments, maker=from_arguments(BatchMaker, arguments, view=view)
        )
        self._note_process(rank)
        self._settings = f"{batch_size=}, {shuffle=}, {seed=}, {threads=}, {workers=}"
        self.skipped = self._pipeline.skipped

    @property
    def sampler(self) -> NoReturn:
        """Accelerate and transformers ask for this when they resume."""
        raise AttributeError(f"A Loader has no sampler. {frameworks.ADVICE}")

    def close(self) -> None:
        """End the workers. A later loop starts new ones."""
        self._pipeline.close()

    def stats(self) -> dict[str, float]:
        """Return this loader's totals so far, on this rank.

        Returns:
            `requests` and `bytes_read`, which count repeated requests and what has been read ahead;
            `bytes_used`, the stored size of what went into batches, once inflated; and `wait_seconds`,
            the time that your loop waited for batches.
        """
        return self._pipeline.stats()

    def __repr__(self) -> str:
        schedule, at = self._cursor.schedule, self._cursor.progress
        return (
            f"<{type(self).__name__}: {self._settings}, remainder={schedule.remainder!r}, "
            f"epochs={schedule.epochs}; rank {schedule.rank} of {schedule.world_size}; "
            f"epoch {at.epoch}, position {at.position:,}; {self.dataset!r}>"
        )

    def __iter__(self) -> Iterator[Any]:
        self._refuse_trainers()
        self._refuse_copies()
        return self._cursor.hand_out(self._cursor.loop(self._pipeline.batches))


def loader_arguments(ds: Dataset, batch_size: int | Budget, options: dict[str, Any]) -> dict[str, Any]:
    """Return all of Loader's arguments, for an adapter that takes some of them as `**options`."""
    bound = inspect.signature(Loader).bind(ds, batch_size, **options)
    bound.apply_defaults()
    return bound.arguments


def in_order(dataset: Dataset, batch_size: int, threads: int | None, workers: int = 0) -> Loader:
    """Return a Loader of all the samples in order, whatever this process's rank."""
    whole: dict[str, Any] = {"shuffle": False, "rank": 0, "world_size": 1, "buffer_bytes": 256 << 20}
    return Loader(dataset, batch_size, threads=threads, workers=workers, **whole)
