"""What a Sampler and the loaders show of their cursor."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from tfd._order import frameworks
from tfd._order.cursor import Cursor
from tfd._order.torch_loader import Uncopied
from tfd.errors import InputError


class Resumable(Uncopied):
    _cursor: Cursor

    @property
    def batch_size(self) -> Any:
        """The batch size of one rank, or its `Budget`."""
        return self._cursor.schedule.order.budget or self._cursor.schedule.batch_size

    @property
    def rank(self) -> int:
        return self._cursor.schedule.rank

    @property
    def world_size(self) -> int:
        return self._cursor.schedule.world_size

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch; between iterations, of the next one."""
        return self._cursor.epoch

    def __len__(self) -> int:
        """Return the number of steps in a whole iteration, however many have been taken."""
        self._refuse_trainers()
        return self._cursor.schedule.steps_in_loop()

    def __copy__(self) -> Any:
        """A copy goes on by itself."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _cursor=copy.copy(self._cursor))
        return other

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch.

        Just after `load_state_dict`, setting the restored epoch keeps the restored position in it. So does
        setting the one in which a loop of several `epochs` began.

        Raises:
            InputError: `epoch` is negative.
        """
        self._cursor.set_epoch(epoch)

    def _refuse_trainers(self) -> None:
        """A trainer would get the epochs, the ranks, the learning rates or the resumed position wrong."""
        framework, (name, trainer) = frameworks.calling(), frameworks.running()
        if self.world_size > 1 and not self._has_own_rank and not framework:
            if name == "Lightning" and frameworks.lightning_ranks(trainer) != (self.rank, self.world_size):
                framework = name
            elif frameworks.accelerate():
                framework = "Accelerate"
        if framework:
            raise InputError(f"A tfd.{type(self).__name__} cannot follow {framework}. {frameworks.ADVICE}")

    def state_dict(self) -> dict[str, Any]:
        """Return what has been consumed, as plain JSON values. It is the same on every rank.

        A state saved after an epoch's last step resumes in the next epoch.

        Returns:
            A flat dict. Its `version` depends on the order. The stream order adds `lanes` and `run_length`.
            `position` counts the samples of `epoch` that all ranks together have consumed. `first_epoch` is
            where the loop began. `length`, `shuffle`, `seed`, `block_size` and `window` define the order;
            the last two are None without block shuffling. `dataset` is a digest of the files' content and
            the views over them, or None for a Sampler that was given only a length. Version 5 is for
            a `Budget`, where `position` counts batches, and for `buckets` in the stream order or of a mix.

        Raises:
            InputError: `itertools.cycle` or another thread is taking the batches.
        """
        return self._cursor.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved state. The batch size and the number of ranks may have changed.

        With `buckets`, their product and `remainder` can change only between epochs. A `Budget` must
        stay the same.

        Args:
            state: What `state_dict` of a Sampler or Loader returned.

        Raises:
            InputError: The state is damaged, has another version, or is for other data or another order.
        """
        self._cursor.load(state)
