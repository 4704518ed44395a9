"""Draws a goal for each step from the rest of its episode."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfd import _core
from tfd._order.shuffles import derive
from tfd._read.views.view import Context
from tfd._util.checks import at_least
from tfd.errors import InputError

if TYPE_CHECKING:
    from tfd._read.views.view import Positions


class Goal(NamedTuple):
    paths: list[str]
    within: int | None
    seed: int

    @classmethod
    def of(cls, paths: str | Iterable[str], within: int | None, seed: int) -> Goal | None:
        listed = [paths] if isinstance(paths, str) else list(paths)
        if isinstance(paths, Mapping) or not all(isinstance(path, str) for path in listed):
            raise InputError(f'goal is a path or a list such as ["observation/image"], not {paths!r}')
        if within is not None and not listed:
            raise InputError("goal_within needs goal, which names the features to take from that step.")
        within = None if within is None else min(at_least("goal_within", within, 1), 1 << 31)
        return cls(listed, within, operator.index(seed)) if listed else None

    def distances(
        self, episodes: Positions, steps: Positions, left: Positions, context: Context
    ) -> Positions:
        """Return how far ahead each goal is, given the steps `left`. A stored format: never change it."""
        key = derive("goal", self.seed, context.seed, context.epoch)
        draws: Positions = _core.permute(episodes << 31 | steps, 1 << 62, key, context.draws)
        choices = left if self.within is None else np.minimum(left, self.within)
        return np.where(choices > 0, 1 + draws % np.maximum(choices, 1), 0)
