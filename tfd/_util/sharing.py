"""Arrays that worker processes share, however they start."""

from __future__ import annotations

from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import BufferWrapper
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Shared:
    """An array of numbers that moves to shared memory when a process is spawned. Other pickles copy it."""

    def __init__(self, array: NDArray[Any], memory: BufferWrapper | None = None) -> None:
        self.array, self._memory = array, memory

    def moved(self) -> Shared:
        """Move the array to shared memory, where forked workers see later changes too. Returns self."""
        if self._memory is None:
            array, memory = self.array, BufferWrapper(self.array.nbytes)
            moved = _over(memory, array.dtype, array.shape).array
            moved[...] = array
            self.array, self._memory = moved, memory
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None or not self.array.size:
            return Shared, (self.array,)
        return _over, (self.moved()._memory, self.array.dtype, self.array.shape)


def _over(memory: BufferWrapper, dtype: Any, shape: tuple[int, ...]) -> Shared:
    return Shared(np.frombuffer(memory.create_memoryview(), dtype).reshape(shape), memory)
