"""The ways to choose a video's frames. What they choose is a stored format: never change it."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfd._util.checks import at_least
from tfd.errors import InputError
from tfd.image import Decode


class Clip:
    """Takes every frame."""

    fps: float | None = None
    _random_count = 0

    def __init__(self, frames: int, *, op: Decode | None = None) -> None:
        if not isinstance(op, Decode | None):
            raise InputError(f"op must be an operation such as tfd.image.CenterCrop(224), not {op!r}")
        self.frames, self.op = at_least("frames", frames, 1), op or Decode()

    def _choose(self, times: NDArray[Any], draw: float) -> list[int]:
        """Return rising frame numbers, given each frame's time. With `fps`, only the first frame's."""
        return list(range(len(times)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


class EvenFrames(Clip):
    """Cuts the video's frames into equal parts, and takes the middle one of each. A short video's repeat.

    Args:
        frames: How many to take.
        op: An operation of `tfd.image`, with one crop and flip for all frames. Without one, they keep
            their size, and a batch's column is an object array.
    """

    def _choose(self, times: NDArray[Any], draw: float) -> list[int]:
        return [(2 * part + 1) * len(times) // (2 * self.frames) for part in range(self.frames)]


class RandomClip(Clip):
    """Takes frames from a random start. If the video is shorter than the clip, its last frame repeats.

    Args:
        frames: How many to take.
        stride: Take every so many frames, by default 1.
        fps: In place of `stride`: take the frame that is on screen, so many times a second.
        op: As in `EvenFrames`.
    """

    _random_count = 1

    def __init__(
        self, frames: int, *, stride: int | None = None, fps: float | None = None, op: Decode | None = None
    ) -> None:
        super().__init__(frames, op=op)
        if fps is not None and stride is not None:
            raise InputError("Give stride or fps, not both.")
        if fps is not None and not (isinstance(fps, numbers.Real) and 0 < float(fps) < math.inf):
            raise InputError(f"fps must be a positive number, not {fps!r}")
        self.stride, self.fps = 1 if stride is None else at_least("stride", stride, 1), fps

    def _choose(self, times: NDArray[Any], draw: float) -> list[int]:
        if self.fps:
            latest = times[-1] - (self.frames - 1) / self.fps + 1e-3
            return [int(draw * np.count_nonzero(times <= latest))]
        start = int(draw * max(1, len(times) - (self.frames - 1) * self.stride))
        return [min(start + step * self.stride, len(times) - 1) for step in range(self.frames)]
