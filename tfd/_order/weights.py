"""Draws samples by weight, with replacement. What it gives for a seed is a stored format: never change it."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._order.order import Order, ReadPosition, State
from tfd._order.shuffles import derive
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from tfd._order.order import Positions

_BITS = 62
_HALF = _BITS // 2


def one_per_sample(name: str, values: ArrayLike, length: int) -> NDArray[Any]:
    """Return an argument as an array, having checked that it has one value for each sample."""
    wanted = f"{name} must have one value for each of the dataset's {length} samples"
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{wanted}: {error}") from None
    if array.shape != (length,):
        found = f"has the shape {array.shape}" if array.ndim else f"is a {type(values).__name__}"
        raise InputError(f"{wanted}, but it {found}. Compute it from a column of the view that you load.")
    if np.ma.is_masked(values):
        raise InputError(f"{wanted}, but some are masked. Fill them in.")
    return array


def fingerprint(*arrays: Positions) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for array in arrays:
        digest.update(np.ascontiguousarray(array, "<i8").data)
    return digest.hexdigest()


def below(limits: Positions | int, numbers: Positions, key: int) -> Positions:
    """Hash each number to a uniform one from 0 up to its limit, which is at most 2**62."""
    high, low = np.divmod(_core.permute(numbers, 1 << _BITS, key), 1 << _HALF)
    upper, lower = np.divmod(np.asarray(limits, np.int64), 1 << _HALF)
    scaled: Positions = high * upper + (high * lower >> _HALF) + (low * upper >> _HALF)
    return scaled


class Weights:
    """Lays the samples end to end on a line of whole numbers, each as long as it is heavy.

    With `members`, they lie in that order.
    """

    def __init__(self, weights: ArrayLike, length: int, members: Positions | None = None) -> None:
        given = one_per_sample("weights", weights, length)
        if given.dtype.kind not in "biuf":
            raise InputError(f"weights must be numbers, not {given.dtype}. Convert them to floats.")
        shares = given.astype(np.float64)
        if not (valid := np.isfinite(shares) & (shares >= 0)).all():
            at = int(valid.argmin())
            raise InputError(
                f"weights must be finite and not negative, but that of sample {at} is {given[at]}. To leave "
                "a sample out, give it 0."
            )
        if not shares.any():
            raise InputError("The weights are all zero, so there is nothing to draw. Make some positive.")
        # No floats are summed, since the result would depend on the order in which NumPy adds them.
        shares /= shares.max()
        shares *= 1 << _BITS - length.bit_length()
        sizes = np.ceil(shares, out=shares).astype(np.int64)
        del shares
        self.ends = sizes if members is None else sizes[members]
        np.cumsum(self.ends, out=self.ends)
        self.total = int(self.ends[-1])
        self.fingerprint = fingerprint(self.ends)

    def owners(self, points: Positions) -> Positions:
        """Return the number of the sample that lies at each point."""
        return np.searchsorted(self.ends, points, "right")


class WeightedOrder(Order):
    """Another order, of draws in place of samples."""

    version, has_draws = 3, True

    def __init__(self, order: Order, weights: ArrayLike | Weights) -> None:
        super().__init__(order.length, order.seed)
        self._order, self._weights = (
            order,
            weights if isinstance(weights, Weights) else Weights(weights, order.length),
        )
        self.period, self.has_runs, self.is_strided = order.period, order.has_runs, order.is_strided
        self.later_versions = order.later_versions
        self.cut, self.buffer_advice, self.layout = order.cut, order.buffer_advice, order.layout  # type: ignore[method-assign]

    def at(self, epoch: int, indices: Positions) -> Positions:
        return self._owners(epoch, self._order.at(epoch, indices))

    def drawn(self, epoch: int) -> Positions:
        return self._owners(epoch, np.arange(self.length))

    def _owners(self, epoch: int, draws: Positions) -> Positions:
        key, total = derive("weights", self.seed, epoch), self._weights.total
        if not self.has_runs:
            return self._weights.owners(below(total, draws, key))
        # Each draw is from its own equal part of the line, so that a run of draws is a run of samples.
        width, rest = divmod(total, self.length)
        return self._weights.owners(
            draws * width + np.minimum(draws, rest) + below(width + (draws < rest), draws, key)
        )

    def identity(self) -> dict[str, Any]:
        return self._order.identity() | {"weights": self._weights.fingerprint, "buckets": None}

    def resumed(self, state: State, progress: ReadPosition, world_size: int) -> tuple[Order, int]:
        order, position = self._order.resumed(state, progress, world_size)
        return WeightedOrder(order, self._weights), position
