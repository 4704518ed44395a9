"""Small helpers: ranks and seeds, repetition, and patterns with braces."""

from __future__ import annotations

import fnmatch
import functools
import glob
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfd._inputs.patterns import iter_braces
from tfd.errors import InputError
from tfd.wds._base import PipelineStage as PipelineStage
from tfd.wds._base import iterate, repeated
from tfd.wds._epochs import Epochs, current_worker, rank_and_world_size

enforce_security = False  # Setting it has the effect of `WDS_SECURE=1`.


def _refuse_if_secure(what: str) -> None:
    """Raise if the user has forbidden whatever lets a URL or a shard run code."""
    if os.environ.get("WDS_SECURE", "0") not in ("", "0"):
        raise InputError(f"WDS_SECURE is set, which forbids {what}. Unset it to allow that.")
    if enforce_security:
        raise InputError(f"wds.utils.enforce_security is set, which forbids {what}. Unset it to allow that.")


def identity(x: Any) -> Any:
    return x


def is_iterable(obj: object) -> bool:
    """Return whether `obj` is an iterable other than text or bytes."""
    return isinstance(obj, Iterable) and not isinstance(obj, (str, bytes))


def glob_with_braces(pattern: str) -> list[str]:
    """Return the paths that match a glob with braces, such as `*.{tar,tgz}`."""
    return [path for part in iter_braces(pattern) for path in glob.glob(part)]


def fnmatch_with_braces(filename: str, pattern: str) -> bool:
    """Return whether a name matches a glob with braces."""
    return any(fnmatch.fnmatch(filename, part) for part in iter_braces(pattern))


def make_seed(*args: Any) -> int:
    """Combine values into a 31-bit seed. Only numbers give the same one in every process."""
    return functools.reduce(lambda seed, value: (31 * seed + hash(value)) % 2**31, args, 0)


def pytorch_worker_info(group: Any = None) -> tuple[int, int, int, int]:
    """Return (rank, world size, worker, number of workers). It also knows `WebLoader`'s threads."""
    return *rank_and_world_size(group), *current_worker()[:2]


def pytorch_worker_seed(group: Any = None) -> int:
    """Return a seed that depends only on the rank and the worker."""
    rank, _, worker, _ = pytorch_worker_info(group)
    return 1000 * rank + worker


def compute_sample_weights(n_w_pairs: Iterable[tuple[float, float]]) -> Any:
    """Return each dataset's size times its weight, as a fraction of the largest."""
    products = np.array([size * weight for size, weight in n_w_pairs])
    return products / products.max()


def guess_batchsize(batch: Sequence[Any]) -> int:
    """Return the length of a batch's first column."""
    return len(batch[0])


def repeatedly(
    source: Iterable[Any],
    nepochs: int | None = None,
    nbatches: int | None = None,
    nsamples: int | None = None,
    batchsize: Callable[[Any], int] = guess_batchsize,
) -> Iterator[Any]:
    """Iterate over `source` again and again, until a limit is reached. None or -1 is no limit.

    Args:
        nepochs: The most passes.
        nbatches: The most items.
        nsamples: Stop once the items hold this many samples, as `batchsize(item)` counts them.
    """
    nepochs, nbatches, left = (None if n is None or n < 0 else n for n in (nepochs, nbatches, nsamples))
    epoch_pass = (getattr(source, "_epochs", None) or Epochs()).begin()
    batches = repeated(functools.partial(iterate, source), epoch_pass, nepochs)
    for batch in itertools.islice(batches, 0 if left == 0 else nbatches):
        yield batch
        if left is not None and (left := left - batchsize(batch)) <= 0:
            return


def repeatedly0(
    loader: Iterable[Any], nepochs: int = sys.maxsize, nbatches: int = sys.maxsize
) -> Iterator[Any]:
    """Yield the first `nbatches` items of `loader`, `nepochs` times."""
    return repeated(lambda _: itertools.islice(loader, nbatches), Epochs().begin(), nepochs)


class ObsoleteException(Exception):
    """A function that is marked `obsolete` was called."""


def deprecated(arg: Callable[..., Any] | str | None = None) -> Any:
    """Decorate a function so that its calls warn. `arg` is the function, or a reason."""

    def complain(name: str) -> None:
        reason = arg if isinstance(arg, str) else ""
        warnings.warn(f"{name} is deprecated. {reason}".strip(), DeprecationWarning, stacklevel=3)

    return _before_calls(complain, arg)


def obsolete(func: Callable[..., Any] | None = None, *, reason: str | None = None) -> Any:
    """Decorate a function so that its calls raise ObsoleteException, unless `ALLOW_OBSOLETE=1`."""

    def complain(name: str) -> None:
        if os.environ.get("ALLOW_OBSOLETE") != "1":
            raise ObsoleteException(f"{name} is obsolete: it needs ALLOW_OBSOLETE=1. {reason or ''}".strip())

    return _before_calls(complain, func)


def _before_calls(complain: Callable[[str], None], function: Any) -> Any:
    """Wrap a function. Given anything else, return the decorator that does."""
    if not callable(function):
        return functools.partial(_before_calls, complain)

    @functools.wraps(function)
    def wrapper(*args: Any, **kw: Any) -> Any:
        complain(function.__name__)
        return function(*args, **kw)

    return wrapper
