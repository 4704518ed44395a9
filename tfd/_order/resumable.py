"""The base of Sampler and Loader: tracks, saves and restores how much has been consumed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from tfd._order import frameworks, ranks
from tfd._order.buckets import BucketOrder
from tfd._order.schedule import ReadPosition, Remainder, Schedule
from tfd._order.shuffles import Order
from tfd._order.stream import StreamOrder, default_lanes, default_run_length
from tfd._order.weights import Weights
from tfd._util.checks import at_least, check_choice
from tfd._util.messages import warn
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

STATE_VERSION = 1
STREAM_STATE_VERSION = 2
CHOICE_STATE_VERSION = 3  # With weights or buckets.
DEFAULT_WINDOW = 64

Shuffle = bool | Literal["stream"]

_T = TypeVar("_T")
_Producer = Callable[[Iterator[ReadPosition]], Generator[tuple[ReadPosition, _T], None, None]]


def _uneven(lanes: int, world_size: int) -> str:
    return (
        f"{world_size} ranks cannot share {lanes} lanes evenly, so each reads scattered samples, which "
        "is slow unless the data is in memory."
    )


def make_schedule(
    length: int,
    batch_size: int,
    *,
    sample_bytes: int | None,
    shuffle: Shuffle,
    seed: int,
    rank: int | None,
    world_size: int | None,
    remainder: Remainder,
    block_size: int | None,
    window: int,
    lanes: int | None,
    run_length: int | None,
    epochs: int | None,
    weights: ArrayLike | None,
    buckets: ArrayLike | None,
) -> Schedule:
    """Check the arguments of a Sampler or Loader, and build its schedule."""
    check_choice("remainder", remainder, "drop", "pad", "keep", "spread")
    if not hasattr(seed, "__index__"):
        raise InputError(f"seed must be a whole number, the same on every rank, not {seed!r}")
    count = None if epochs is None else at_least("epochs", epochs, 1)
    size, seed = at_least("batch_size", batch_size, 1), operator.index(seed)
    rank, world_size = ranks.resolve(rank, world_size)
    if weights is not None and not shuffle:
        raise InputError(
            'weights draws samples at random, so it cannot keep their order. Pass shuffle=True or "stream".'
        )
    if buckets is not None and (shuffle == "stream" or block_size is not None):
        raise InputError(
            'buckets cannot be used with shuffle="stream" or block_size: those read runs of neighbours, and '
            "a bucket's samples may lie anywhere. Pass shuffle=True or False, without block_size."
        )
    order: Order | StreamOrder | BucketOrder
    if isinstance(shuffle, str):
        check_choice("shuffle", shuffle, True, False, "stream")
        if block_size is not None:
            raise InputError(
                'block_size does not apply to shuffle="stream". Its runs have run_length samples.'
            )
        lanes = default_lanes(size, world_size) if lanes is None else lanes
        run_length = default_run_length(sample_bytes) if run_length is None else run_length
        order = StreamOrder(length, seed, at_least("lanes", lanes, 1), at_least("run_length", run_length, 1))
        if order.lanes % world_size:
            warn(
                f"{_uneven(order.lanes, world_size)} Make lanes a multiple of {world_size}, or leave it out."
            )
    elif lanes is not None or run_length is not None:
        raise InputError('lanes and run_length apply only to shuffle="stream". Pass that, or leave them out.')
    else:
        blocks = None if block_size is None else at_least("block_size", block_size, 1)
        order = Order(length, bool(shuffle), seed, blocks, at_least("window", window, 1))
    if length == 0:
        raise InputError("The dataset is empty, so there is nothing to sample. Check its inputs.")
    if buckets is None:
        drawn = None if weights is None else Weights(weights, length)
    else:
        order = BucketOrder(
            buckets,
            weights,
            length,
            shuffle=bool(shuffle),
            seed=seed,
            batch_size=size,
            world_size=world_size,
            remainder=remainder,
        )
        drawn = order.weights
    schedule = Schedule(order, size, rank, world_size, remainder, count, drawn)
    if remainder in ("keep", "spread") and order.length < schedule.world_size:
        raise InputError(
            f"The dataset has {length} samples for {schedule.world_size} ranks, so every epoch would be "
            'empty on some. Use remainder="pad".'
        )
    if schedule.is_finished(ReadPosition()):
        raise InputError(
            f"The dataset has {length} samples, fewer than one global batch of {schedule.global_batch_size} "
            f"(batch_size {size} × {schedule.world_size} ranks), so every epoch would be empty. "
            'Use a smaller batch_size, or remainder="pad" or "keep".'
        )
    return schedule


def _place_among(order: BucketOrder, state: Mapping[str, Any], position: int) -> int:
    """Return where a state's position is in this order, whose buckets may be cut into other steps."""
    size, steps = (at_least(f"the state's {name}", state[name], 1) for name in ("global_batch_size", "steps"))
    if position % size or position > size * steps:
        raise InputError(f"The state is damaged: {dict(state)}")
    if position in (0, size * steps):
        return order.length if position else 0
    if (size, steps, state["remainder"]) != (order.step_size, order.steps, order.remainder):
        raise InputError(
            f"The state is from the middle of an epoch whose buckets were cut into {steps} steps, by a "
            f"global batch of {size} and remainder={state['remainder']!r}. Here they make {order.steps}, by "
            f"{order.step_size} and {order.remainder!r}, so samples would be lost or repeated. Keep "
            'batch_size × world_size and remainder (under "spread", batch_size must not change to or from '
            "1), or resume from the end of an epoch."
        )
    return position


class Resumable:
    """Iterates over a schedule. `dataset` is the dataset's fingerprint, or None if there is only a length."""

    def __init__(self, schedule: Schedule, dataset: str | None, restart: bool, settings: list[str]) -> None:
        self._settings = settings  # What the dataset's fingerprint depends on, beside the files.
        self._schedule, self._restart = schedule, restart
        self._warned_of_framework = False
        self._own_order = schedule.order  # A saved state can change the schedule's.
        self._dataset = dataset
        self._progress = ReadPosition()
        self._iteration_start = ReadPosition()  # Of the latest iteration.
        self._restored = False  # Whether the progress is as load_state_dict left it.
        self._pinned = False  # Whether set_epoch asked for the restored epoch, even if nothing is left of it.
        self._seeks = 0  # Counts calls of _seek, so that a running iteration notices one and restarts.

    @property
    def batch_size(self) -> int:
        """The batch size of one rank."""
        return self._schedule.batch_size

    @property
    def rank(self) -> int:
        return self._schedule.rank

    @property
    def world_size(self) -> int:
        return self._schedule.world_size

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch; between iterations, of the next one."""
        return (self._next_start() if self._restored else self._progress).epoch

    def __len__(self) -> int:
        """Return the number of steps in a whole iteration, however many have been taken."""
        if self._schedule.epochs is None:
            raise TypeError("with epochs=None there is no end, and so no length")
        return self._schedule.steps_left(0) * self._schedule.epochs

    def __bool__(self) -> bool:
        return True

    def _next_start(self) -> ReadPosition:
        """Return where an iteration would start now."""
        if self._restart and self._progress.position and not self._restored:
            return ReadPosition(self._progress.epoch + 1, 0, self._progress.epoch + 1)
        finished = self._schedule.is_finished(self._progress) and not self._pinned
        return self._schedule.next_epoch(self._progress) if finished else self._progress

    def _seek(self, progress: ReadPosition, restored: bool = False, pinned: bool = False) -> None:
        self._progress, self._restored, self._pinned = progress, restored, pinned
        self._iteration_start = self._next_start()
        self._seeks += 1

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch.

        Just after `load_state_dict`, setting the restored epoch keeps the restored position in it.

        Raises:
            InputError: `epoch` is negative.
        """
        epoch = at_least("epoch", epoch, 0)
        if self._restored and epoch == self._progress.epoch:
            self._seek(self._progress, restored=True, pinned=True)
        elif self._restored and epoch == self._schedule.next_epoch(self._progress).epoch:
            # The restored run still ends where it would.
            self._seek(self._schedule.next_epoch(self._progress))
        else:
            self._seek(ReadPosition(epoch, 0, epoch))

    def _warn_of_framework(self) -> None:
        if not self._warned_of_framework and (framework := frameworks.calling()):
            self._warned_of_framework = True
            warn(
                f"{framework} is iterating over a tfd.{type(self).__name__}, and may get its epochs, its "
                f"ranks or its resumed position wrong. {frameworks.ADVICE}"
            )

    def _iterate(self, produce: _Producer[_T]) -> Generator[_T, None, None]:
        """Iterate over the items of `produce`, which may run ahead. A step is consumed once yielded."""
        self._iteration_start = self._next_start()
        return self._run(produce)

    def _run(self, produce: _Producer[_T]) -> Generator[_T, None, None]:
        while True:
            schedule = self._schedule
            self._seek(self._next_start(), pinned=self._pinned)
            seeks, origin, self._pinned = self._seeks, self._progress, False
            with closing(produce(schedule.steps(origin))) as items:
                for progress, item in items:
                    self._progress = schedule.after(progress)
                    yield item
                    if self._seeks != seeks and not self._restart:
                        break
                else:
                    epoch = max(origin.epoch + 1, origin.first_epoch + (schedule.epochs or 0))
                    self._progress = ReadPosition(epoch, 0, epoch)
                    return

    def _identity(self) -> dict[str, Any]:
        """Return the settings that a saved state is valid for. The keys are a stored format."""
        order = self._schedule.order
        blocks = isinstance(order, Order) and order.shuffle and order.block_size
        return {
            "length": order.samples if isinstance(order, BucketOrder) else order.length,
            "dataset": self._dataset and str(self._dataset),
            "shuffle": "stream" if isinstance(order, StreamOrder) else order.shuffle,
            "seed": order.seed,
            "block_size": blocks or None,
            "window": order.window if isinstance(order, Order) and blocks else None,
        }

    def _choices(self) -> dict[str, str | None]:
        """Return the fingerprints of the weights and the buckets, which only version 3 of the state has."""
        order, weights = self._schedule.order, self._schedule.weights
        return {
            "weights": None if weights is None else weights.fingerprint,
            "buckets": order.fingerprint if isinstance(order, BucketOrder) else None,
        }

    def _state(self, progress: ReadPosition) -> dict[str, Any]:
        state = {"version": STATE_VERSION, **progress._asdict(), **self._identity()}
        if isinstance(order := self._schedule.order, StreamOrder):
            lanes, run_length = order.shape(progress.epoch)
            state.update(version=STREAM_STATE_VERSION, lanes=lanes, run_length=run_length)
        if any((choices := self._choices()).values()):
            state.update(choices, version=CHOICE_STATE_VERSION)
        if isinstance(order, BucketOrder):
            state.update(global_batch_size=order.step_size, remainder=order.remainder, steps=order.steps)
        return state

    def state_dict(self) -> dict[str, Any]:
        """Return what has been consumed, as plain JSON values. It is the same on every rank.

        A state saved after an epoch's last step resumes in the next epoch.

        Returns:
            A flat dict. `version` is 1, or 2 for the stream order, which adds `lanes` and `run_length`.
            `position` counts the samples of `epoch` that all ranks together have consumed. `first_epoch` is
            where the loop began. `length`, `shuffle`, `seed`, `block_size` and `window` define the order;
            the last two are None without block shuffling. `dataset` is a digest of the files' content and
            the views over them, or None for a Sampler that was given only a length.
        """
        return self._state(self._progress)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved state. The batch size and the number of ranks may have changed.

        With `buckets`, their product and `remainder` can change only between epochs.

        Args:
            state: What `state_dict` of a Sampler or Loader returned.

        Raises:
            InputError: The state is damaged, has another version, or is for other data or another order.
        """
        identity = self._identity()
        if not isinstance(state, Mapping) or "version" not in state:
            raise InputError(f"This is not the state of a tfd Sampler or Loader: {state!r:.200}")
        version, fields = STATE_VERSION, [*ReadPosition._fields, *identity]
        if state.get("shuffle") == "stream":
            version, fields = STREAM_STATE_VERSION, [*fields, "lanes", "run_length"]
        if state["version"] == CHOICE_STATE_VERSION and not state.keys().isdisjoint(self._choices()):
            version, fields = CHOICE_STATE_VERSION, [*fields, *self._choices()]
            if state.get("buckets"):
                fields += ["global_batch_size", "remainder", "steps"]
        if state["version"] != version:
            raise InputError(
                f"The state has version {state['version']!r}; this tfd reads {version}. Upgrade tfd."
            )
        if missing := [name for name in fields if name not in state]:
            raise InputError(f"The state lacks {', '.join(missing)}. Pass all that state_dict returned.")
        if None in (state["dataset"], self._dataset):
            del identity["dataset"]  # One side was given only a length.
        elif state["dataset"] != self._dataset and state["length"] == identity["length"]:
            former = getattr(self._dataset, "former", None)  # See `Renamed`.
            if former is not None and state["dataset"] == former():
                del identity["dataset"]
        identity.update(self._choices())
        if differing := [name for name, value in identity.items() if state.get(name) != value]:
            facts = "; ".join(
                f"{name} is {state.get(name)!r} there and {identity[name]!r} here" for name in differing
            )
            advice = "Use the same data and settings, or start anew."
            if {"length", "dataset"} & set(differing):
                advice += f" Check {'; and '.join(self._settings)}." * bool(self._settings) + (
                    " If shards were added since, open only those that the run began with: save `ds.files` "
                    "with the checkpoint, and pass that list to tfd.Dataset."
                )
            raise InputError(f"The state is for another order: {facts}. {advice}")
        progress = ReadPosition(
            *(at_least(f"the state's {name}", state[name], 0) for name in ReadPosition._fields)
        )
        if isinstance(self._own_order, BucketOrder):
            progress = progress._replace(position=_place_among(self._own_order, state, progress.position))
        if progress.position > self._own_order.length or progress.first_epoch > progress.epoch:
            raise InputError(f"The state is damaged: {dict(state)}")
        epochs = self._schedule.epochs
        if epochs is not None and progress.epoch >= progress.first_epoch + epochs:
            progress = progress._replace(first_epoch=progress.epoch)
        if isinstance(self._own_order, StreamOrder):
            self._schedule = self._schedule._replace(order=self._resumed(self._own_order, state, progress))
        self._seek(progress, restored=True)

    def _resumed(self, order: StreamOrder, state: Mapping[str, Any], progress: ReadPosition) -> StreamOrder:
        """Adopt a state's lanes and run length: for good if the ranks can share them, else for its epoch."""
        lanes, run_length = (
            at_least(f"the state's {name}", state[name], 1) for name in ("lanes", "run_length")
        )
        if lanes % self.world_size == 0 or lanes == order.lanes:
            return order._replace(lanes=lanes, run_length=run_length)
        if progress.position == 0:
            return order
        if not self._schedule.is_finished(progress):
            warn(
                f"{_uneven(lanes, self.world_size)} The next epoch will have {order.lanes} lanes, and be "
                "fast again."
            )
        return order._replace(resumed=(progress.epoch, lanes, run_length))
