"""A resumable, distributed batch sampler."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tfd._order import frameworks, ranks
from tfd._order.ahead import SamplerCursor
from tfd._order.budget import Budget
from tfd._order.order import ReadPosition, Shuffle
from tfd._order.resumable import Resumable
from tfd._order.sampling import DEFAULT_WINDOW, Sampling
from tfd._order.schedule import Remainder, Schedule
from tfd._order.seeded import seeded
from tfd._order.torch_loader import lead
from tfd._read.views.mixing import sources_of
from tfd._util.checks import at_least, from_arguments
from tfd.dataset import Dataset
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

__all__ = ["Sampler"]


def _batches(
    schedule: Schedule, steps: Iterator[ReadPosition]
) -> Generator[tuple[ReadPosition, NDArray[np.int64]], None, None]:
    for progress in steps:
        yield (
            progress,
            seeded(
                schedule.positions(progress), (schedule.order.seed, progress.epoch), schedule.draws(progress)
            ),
        )


class Sampler(Resumable):
    """Iterates over this rank's batches of positions, as int64 arrays. Fits `DataLoader(batch_sampler=...)`.

    The order depends only on the seed and the epoch, and takes no memory but for `weights`, `buckets` and a
    `Budget`.
    Each step takes its next `batch_size * world_size` positions and divides them among the ranks. Iterating
    again continues where the last iteration ended, unless that was only a look at one batch.

    Args:
        ds_or_length: A dataset, or its length.
        batch_size: The batch size of one rank, or a `Budget`.
        shuffle: True shuffles fully, and False gives the dataset's own order. "stream" trains as well and is
            read in runs: use it for object storage, compressed shards and data larger than memory.
        seed: Selects the order. It must be the same on every rank.
        rank: By default from a running `torch.distributed` or distributed JAX, else from `RANK`.
        world_size: By default from the same, else from `WORLD_SIZE`.
        remainder: What to do with a short last step: "drop" it, "pad" it, or "keep" it short. "spread"
            keeps it too, but adds it to the step before if it has no sample for some rank. By default it is
            "drop" if the order is shuffled, and otherwise "spread", so that every sample is read.
        block_size: Shuffle blocks of this many consecutive samples, then the samples within each window.
        window: How many blocks make a window.
        lanes: For "stream": how many places in the data are read in turn. By default enough to mix sorted
            data: 3,840 for small records; for those of 100 KB, from 1,440 in a short dataset to 720 in a long
            one; and about a global batch if that is more. Default lanes also spread their runs evenly, so
            passing the same number gives another order.
        run_length: For "stream": how many consecutive samples a lane takes before it moves. By default as
            many as fit the default buffer and mix well, up to 1 MiB. With `lanes`, it is 1 MiB of them.
            Packed rows get at least 256. If only a length is given, a sample counts as 4 KiB.
        epochs: How many epochs one iteration gives. None is endless.
        weights: A number for each sample. Each epoch draws as many samples as the dataset has, with
            replacement and in proportion to these. Each draw gets its own random numbers. With "stream" or
            `block_size`, draws are spread evenly over the total weight, which keeps reads long.
        buckets: A whole number or a string for each sample. In each step, all ranks' batches come from
            one bucket. `remainder` applies to each bucket, and "spread" evens out its last two steps.
            "drop" refuses a bucket smaller than a global batch, "keep" one whose last step leaves a rank
            empty, and "spread" one with fewer samples than ranks. Global batches stay the same while
            `batch_size * world_size` does, except in the stream order, or under "spread" with a `batch_size`
            of 1. For a mix or concat, pass a list of one array for each source.

    Raises:
        InputError: An argument is out of range, or the dataset is too small to give every rank a batch.
    """

    _cursor: SamplerCursor

    def __init__(
        self,
        ds_or_length: Sized | int,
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
    ) -> None:
        sampling = from_arguments(Sampling, locals())
        self._note_process(rank)
        length = len(ds_or_length) if isinstance(ds_or_length, Sized) else at_least("length", ds_or_length, 0)
        if isinstance(ds_or_length, Dataset):
            view, known = ds_or_length._view, ds_or_length._view.description
            schedule = sampling.schedule(
                length, known.sizes, *ranks.resolve(rank, world_size), lambda: sources_of(view)
            )
            self._cursor = SamplerCursor(schedule, known.identity, known.settings)
        else:
            self._cursor = SamplerCursor(
                sampling.schedule(length, None, *ranks.resolve(rank, world_size)), None
            )

    @property
    def drop_last(self) -> NoReturn:
        """A framework asks for this just before it shards a batch sampler, and so is refused."""
        if (framework := frameworks.calling()) and (ranks.from_frameworks() or (0, 1))[1] > 1:
            raise InputError(f"{framework} would shard this Sampler a second time. {frameworks.ADVICE}")
        raise AttributeError("A Sampler has no drop_last. See its remainder.")

    def __iter__(self) -> Iterator[NDArray[np.int64]]:
        self._refuse_trainers()
        self._refuse_copies()
        return self._cursor.hand_out(_Iteration(self._cursor, self._cursor.loop(_batches, lead()[0])))

    def _before(self, step: int) -> ReadPosition:
        progress = self._cursor.schedule.before_step(self._cursor.loop_start, step)
        if progress is None:
            raise InputError(
                f"The latest iteration has fewer than {step + 1} steps. Count them from its start, "
                "as enumerate does, and not from the start of training."
            )
        return progress

    def mask(self, step: int) -> NDArray[np.bool_]:
        """Return a boolean array for one batch, false where it is padding.

        Args:
            step: The batch's number, from 0 at the start of the latest iteration.

        Raises:
            InputError: The iteration has no such step, or its `DataLoader` has `in_order=False`.
        """
        self._cursor.require_order()
        return self._cursor.schedule.mask(self._before(at_least("step", step, 0)))

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """Return what has been consumed, as plain JSON values. It is the same on every rank.

        Args:
            steps: How many batches you have used since the start of the latest iteration. Pass it if your
                own code takes batches ahead of their use. What a `DataLoader` draws ahead never counts.

        Raises:
            InputError: The iteration has fewer steps, its `DataLoader` has `in_order=False`, or `steps` is
                missing while a wrapper, `itertools.cycle` or another thread may be keeping batches.
        """
        if steps is None:
            return super().state_dict()
        if at_least("steps", steps, 0) == 0:
            return self._cursor.state(self._cursor.loop_start)
        return self._cursor.state(self._cursor.schedule.after(self._before(steps - 1)))


class _Iteration(Iterator["NDArray[np.int64]"]):
    """One pass of a Sampler, with the state that torchdata's StatefulDataLoader restores after the sampler's.

    That loader resumes an iteration, so one saved after its last batch must stay ended. If it moved on to
    the next epoch, the batches drawn ahead would be thrown away, or that epoch would come twice.
    """

    def __init__(self, cursor: SamplerCursor, batches: Generator[NDArray[np.int64], None, None]) -> None:
        self._cursor, self._batches, self._started = cursor, batches, False

    def __next__(self) -> NDArray[np.int64]:
        self._started = True
        return self._cursor.draw(self._batches)

    def close(self) -> None:
        self._batches.close()

    def state_dict(self) -> dict[str, bool]:
        return {"begun": self._started}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self._started = state["begun"]
        if self._started:
            self._cursor.set_epoch(self._cursor.progress.epoch)
