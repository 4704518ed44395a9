"""Keeps a loader's cursor in step with a job whose ranks and epochs a framework decides."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch

from tfd._order import frameworks, ranks
from tfd._order.cursor import Cursor
from tfd._order.order import ReadPosition
from tfd._order.sampling import Sampling
from tfd._order.schedule import Schedule
from tfd._order.torch_loader import Uncopied
from tfd._read.loading import BatchMaker
from tfd._read.pipeline import Pipeline
from tfd._read.views.mixing import sources_of
from tfd._torch import accelerate, lightning
from tfd._torch.tensors import to_tensors
from tfd._util.checks import from_arguments
from tfd._util.messages import warn
from tfd.dataset import Dataset
from tfd.errors import InputError


def _finish(device: int | None, batch: Any) -> Any:
    """`device` is the GPU to pin memory for. A new thread would turn to the first one."""
    with contextlib.nullcontext() if device is None else torch.cuda.device(device):
        return to_tensors(batch, device is not None)


class Feed(Uncopied):
    """`arguments` are those of a Loader, and of its BatchMaker. A `remainder` of None suits the job."""

    _accelerator: Any = None  # The one that has prepared the loader.
    _loop: accelerate.Loop | None = None  # The latest one under Accelerate.
    _mesh: tuple[int, int] | None = None  # The data-parallel rank and size under the latest trainer.
    _lightning_lead: int | None = None  # How many batches Lightning fetches ahead, if it trains on this loop.
    is_starting = False  # From `iter` to the first batch.
    _is_taken = False  # By a trainer, or by a loop that was more than a look.
    _counted_for: int | None = None  # Among how many ranks `len` last divided, or 0 for a length undivided.

    def __init__(self, dataset: Dataset, arguments: Mapping[str, Any], pin_memory: bool) -> None:
        self.dataset, self.pin_memory = dataset, pin_memory
        self.remainder, self._ranks = arguments["remainder"], (arguments["rank"], arguments["world_size"])
        self.sampling = from_arguments(Sampling, arguments, remainder=self.remainder or "spread")
        maker = from_arguments(BatchMaker, arguments, view=dataset._view)
        # A mask that nobody has asked for must not lengthen a tuple, nor once prepared reach
        # `model(**batch)`.
        maker.masks_tuples = maker.skips or self.remainder == "pad"
        self.pipeline = from_arguments(Pipeline, arguments, maker=maker)
        self._dataset_context: object = None  # The latest that `set_epoch` gave the dataset.
        rank, known = self._ranks[0] or 0, dataset._view.description
        self._job = rank, self._ranks[1] or rank + 1, self.sampling.remainder, self.sampling.batch_size
        self._schedule = self._new_schedule(*self._job)
        self._cursor = Cursor(self._schedule, known.identity, known.settings, arguments["restart"])
        self._placed = self._job
        self._note_process(arguments["rank"])
        self.meet_trainer()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_accelerator": None, "_loop": None, "_counted_for": None}

    def meet_trainer(self) -> tuple[str | None, Any]:
        """Learn the mesh of the trainer that is running, and return what `frameworks.running` does."""
        name, trainer = frameworks.running()
        if name in ("Lightning", "Fabric"):
            self._mesh = frameworks.lightning_ranks(trainer)
            self._is_taken |= frameworks.calling() == "Lightning"
        elif name == "transformers" and (accelerator := getattr(trainer, "accelerator", None)):
            self._counted_for = None  # Its scheduler is not prepared, and so takes one step for all ranks.
            self.prepare(accelerator)
            options = getattr(trainer.gather_function, "keywords", {})
            trainer.gather_function = functools.partial(accelerator.gather_for_metrics, **options)
        return name, trainer

    def prepare(self, accelerator: Any) -> None:
        if self._accelerator is None and (self._counted_for or 1) > 1:
            raise InputError(
                "len(loader) has counted only one rank's steps, so a prepared scheduler would end too soon. "
                "Make the Accelerator first, and prepare the loader before you iterate over it."
            )
        self._mesh = frameworks.accelerate_ranks(accelerator.process_index, accelerator.num_processes)
        self._accelerator, self._is_taken = accelerator, True
        self.pipeline.maker.masks = self.pipeline.maker.masks_tuples or self.sampling.buckets is not None
        accelerate.extend_gathering(accelerator)

    def _new_schedule(self, rank: int, world_size: int, remainder: Any, batch_size: int) -> Schedule:
        view = self.dataset._view
        sampling = dataclasses.replace(self.sampling, remainder=remainder, batch_size=batch_size)
        return sampling.schedule(
            view.length, view.description.sizes, rank, world_size, lambda: sources_of(view)
        )

    def schedule(self, starting: bool = False, whole: bool = False) -> Schedule:
        """Return the schedule for the job as it is now. A loader may be made before its ranks are known."""
        self.meet_trainer()
        accelerator, batch_size = self._accelerator, self.sampling.batch_size
        mesh = (0, 1) if whole else self._mesh
        try:
            if self._ranks != (None, None):
                mesh = ranks.resolve(*self._ranks)
            rank, size = mesh or frameworks.accelerate_ranks(*ranks.resolve(None, None))
        except InputError:
            if starting:
                raise
            rank, size = self._job[:2]  # Lightning sets only half of the variables at first.
        if accelerator and accelerator.split_batches:
            if self.sampling.has_budget:
                raise InputError("A Budget is for one rank's batch. Turn split_batches off.")
            batch_size, rest = divmod(batch_size, size)
            if rest:
                raise InputError(f"With split_batches, batch_size must be a multiple of the {size} ranks.")
        # An evaluation may gather with functions for which all ranks need batches of one size.
        pads = size > 1 and (accelerator.even_batches if accelerator else frameworks.accelerate())
        pads = pads and not self.sampling.has_budget
        remainder = self.remainder or ("pad" if pads and not self.sampling.shuffle else "spread")
        if (job := (rank, size, remainder, batch_size)) != self._job:
            self._schedule, self._job = self._new_schedule(*job), job
        return self._schedule

    def length(self) -> int:
        """Count a loop's steps. Like PyTorch's, a loader that a trainer is yet to shard counts all ranks'."""
        name, trainer = self.meet_trainer()
        if self._ranks != (None, None) or self.is_starting or frameworks.caller() in ("tqdm", "rich"):
            return self.schedule().steps_in_loop()  # `list` and progress bars ask about the loop at hand.
        if name == "Lightning":
            shards = trainer._accelerator_connector.use_distributed_sampler
            is_early = shards and trainer.state.fn == "fit" and not trainer.optimizers
        else:
            is_early = frameworks.accelerate() or (
                "Lightning" in frameworks.imported() and not ranks.from_frameworks()
            )
        schedule = self.schedule(whole=(whole := bool(is_early) and not self._is_taken))
        self._counted_for = 0 if whole else schedule.world_size
        return schedule.steps_in_loop()

    def cursor(self, starting: bool = False, moving: bool = False) -> Cursor:
        """Return the cursor. An epoch that has been begun keeps its schedule until the next loop starts."""
        schedule, cursor = self.schedule(starting), self._cursor
        if self._placed != self._job and (
            starting or moving or cursor.is_restored or not cursor.progress.position
        ):
            cursor.move_to(schedule)
            self._placed = self._job
        # Not the class's default, of which an unpickled Feed would have a copy.
        if (context := vars(self.dataset).get("_context")) is not self._dataset_context and context:
            self._dataset_context = context
            self._go_to(context.epoch)
        return cursor

    def set_epoch(self, epoch: int) -> None:
        (name, trainer), caller = frameworks.running(), frameworks.calling()
        if caller == "Lightning" and name != "Lightning":
            return  # Fabric counts loops from 0, even after resuming.
        if caller == "Lightning" and trainer.training:
            lightning.restore_loaders(trainer)
            return lightning.begin_epoch(trainer, self.cursor(moving=True))
        if caller == name == "transformers":
            self._check_steps(trainer)
        self._go_to(epoch * (self.sampling.epochs or 1) if caller == "transformers" else epoch)

    def _check_steps(self, trainer: Any) -> None:
        """transformers resumes by step count, so keep what a step means in the state that it saves."""
        schedule, state = self.schedule(), self.cursor(moving=True).state()
        size = schedule.global_batch_size * schedule.order.density
        now = {"samples per update": size * trainer.args.gradient_accumulation_steps}
        now |= {name: state[name] for name in ("lanes", "run_length") if name in state}
        if self.sampling.buckets is not None or self.sampling.has_budget or self.remainder == "drop":
            now["samples per batch of all ranks"] = size
        saved = trainer.state.stateful_callbacks.get("tfd", now)
        if saved != now and not trainer.args.ignore_data_skip:
            raise InputError(
                f"The checkpoint has {saved} and this run has {now}, so the Trainer would resume at the "
                "wrong place. Restore the batch size, the number of ranks and gradient_accumulation_steps, "
                "or pass ignore_data_skip=True to resume from the start of an epoch."
            )
        trainer.state.stateful_callbacks["tfd"] = now

    def _go_to(self, epoch: int) -> None:
        cursor = self.cursor()
        if cursor.is_restored and cursor.progress.first_epoch != epoch < cursor.progress.epoch:
            warn(
                f"The loader was restored in epoch {cursor.progress.epoch}, and is now set back to epoch "
                f"{epoch}. If a framework counts the epochs, restore its count too."
            )
        cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        cursor = self.cursor()
        if self._lightning_lead is not None and cursor.step is not None:
            # A loop that has ended stays at its end, since longer loaders may still be in the same epoch.
            after = cursor.schedule.after(cursor.step)
            return cursor.state(cursor.step if self._lightning_lead and after == cursor.progress else after)
        if self._loop and cursor.step and cursor.step is self._loop.evaluated:
            cursor.end_look()  # An evaluation that was cut short starts over, as in an unbroken run.
            return cursor.state(cursor.next_start())
        return cursor.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cursor(moving=True).load(state)

    def loop(self) -> Iterator[Any]:
        self.is_starting = frameworks.calling() is None
        return self._cursor.hand_out(self.batches())

    def batches(self, start: ReadPosition | None = None) -> Generator[Any, None, None]:
        """Run one loop. It begins at the first `next`, since Lightning sets the epoch after `iter`."""
        self._refuse_copies()
        cursor, self.is_starting = self.cursor(starting=True), False
        self._start(cursor.schedule)
        if start is not None:
            cursor.seek(start, restored=True)
        pins = self.pin_memory and torch.cuda.is_available()
        self.pipeline.finish = functools.partial(_finish, torch.cuda.current_device() if pins else None)
        batches = cursor.loop(self.pipeline.batches)
        if frameworks.accelerate():
            self._loop = accelerate.Loop(cursor, self._accelerator, bool(self.sampling.shuffle))
            batches = self._loop.run(batches, pins)
        with contextlib.closing(batches):
            updates = accelerate.updates().count()
            try:
                yield from itertools.islice(batches, 1)
            finally:
                if accelerate.updates().count() != updates:
                    cursor.end_look(was_used=True)
            if not self._is_taken and self._counted_for == 0 and cursor.schedule.world_size > 1:
                raise InputError(
                    "len(loader) has counted the batches of all ranks, as PyTorch's does until it is given "
                    "to accelerator.prepare or to Lightning, but this loop gets only one rank's. To iterate "
                    "over it by yourself, give it rank= and world_size=, or world_size=1 for all the data."
                )
            self._is_taken = True
            yield from batches

    def _start(self, schedule: Schedule) -> None:
        name, trainer = frameworks.running()
        trains = name == "Lightning" and trainer.training and frameworks.calling() == name
        self._lightning_lead = int(lightning.prefetches(trainer)) if trains else None
        in_step = trains or (self._accelerator and self._accelerator.even_batches)
        rest = schedule.order.length % schedule.global_batch_size
        if in_step and schedule.remainder == "keep" and 0 < rest < schedule.world_size:
            raise InputError(
                f'remainder="keep" gives {rest} of the {schedule.world_size} ranks an extra step, in which '
                'they would wait for the others forever. Pass remainder="spread", which also reads every '
                "sample once."
            )
