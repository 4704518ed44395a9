"""The free stages. Each call gives a picklable function from an iterator to an iterator."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tfd._util.checks import at_least
from tfd.errors import InputError
from tfd.wds import _batching as batching
from tfd.wds import _transforms as transforms
from tfd.wds._base import EpochStage
from tfd.wds._batching import default_collation_fn
from tfd.wds._decoding import Decoder
from tfd.wds._epochs import Turn
from tfd.wds._reading import tarfile_samples
from tfd.wds._transforms import Function, alternatives
from tfd.wds.handlers import Handler, reraise_exception


class Stage:
    """A function of an iterator, with its other arguments filled in."""

    def __init__(self, function: Callable[..., Iterator[Any]], /, *args: Any, **kw: Any) -> None:
        self.function, self.args, self.kw = function, args, kw

    def __call__(self, data: Iterable[Any]) -> Iterator[Any]:
        return self.function(data, *self.args, **self.kw)

    def __repr__(self) -> str:
        return f"<stage {getattr(self.function, '__name__', self.function)}>"


def _check_callable(stage: str, *functions: object) -> None:
    for function in functions:
        if not callable(function):
            raise InputError(f"{stage}() takes functions, but was given {function!r}.")


def pipelinefilter(f: Callable[..., Iterator[Any]]) -> Callable[..., Stage]:
    """Turn `f(data, *args)` into a maker of stages: `pipelinefilter(f)(*args)`."""
    return functools.update_wrapper(functools.partial(Stage, f), f)


def tarfile_to_samples(
    handler: Handler = reraise_exception,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
    **options: Any,
) -> Stage:
    """From shards to samples. `options` are those of `tarfile_samples`, such as `cache_dir`."""
    return Stage(tarfile_samples, handler, select_files, rename_files, **options)


def _shuffle(
    data: Iterable[Any], size: int, initial: int, rng: random.Random | None, seed: int | None
) -> Iterator[Any]:
    return transforms.shuffled(data, size, initial, rng if seed is None else random.Random(seed))


def shuffle(
    bufsize: int = 1000,
    initial: int = 100,
    rng: random.Random | None = None,
    seed: int | None = None,
    handler: Handler | None = None,
) -> Stage:
    """Shuffle through a buffer. With a `seed` every epoch has the same order: see `detshuffle`."""
    return Stage(_shuffle, bufsize, initial, rng, seed)


class detshuffle(EpochStage):
    """Shuffle through a buffer, in an order that follows from the seed and the epoch alone."""

    def __init__(self, bufsize: int = 1000, initial: int = 100, seed: int = 0, epoch: int = -1) -> None:
        super().__init__()
        self.bufsize, self.initial, self.seed = bufsize, initial, seed
        self._first = epoch + 1

    def _apply(self, src: Iterable[Any], turn: Turn) -> Iterator[Any]:
        return transforms.shuffled(src, self.bufsize, self.initial, turn.rng(self.seed + self._first))


def decode(*args: Any, handler: Handler = reraise_exception, **kw: Any) -> Stage:
    """Decode fields by their extensions. The other arguments are `Decoder`'s."""
    return Stage(transforms.applied, Decoder(list(args), **kw), handler)


def map(f: Function, handler: Handler = reraise_exception) -> Stage:
    """Apply `f` to each sample. None drops the sample, and a dict keeps its `__key__`."""
    _check_callable("map", f)
    return Stage(transforms.mapped, f, handler)


def map_dict(handler: Handler = reraise_exception, **kw: Function) -> Stage:
    """Apply a function to each named field."""
    _check_callable("map_dict", *kw.values())
    return Stage(transforms.mapped_dicts, kw, handler)


def map_tuple(*args: Function | None, handler: Handler = reraise_exception) -> Stage:
    """Apply a function to each position. None leaves one as it is."""
    _check_callable("map_tuple", *(function for function in args if function is not None))
    return Stage(transforms.mapped_tuples, args, handler)


def to_tuple(
    *args: str | Iterable[str],
    handler: Handler = reraise_exception,
    missing_is_error: bool = True,
    none_is_error: bool | None = None,
) -> Stage:
    """Pick fields: `to_tuple("jpg;png", "cls")` or `to_tuple("jpg;png cls")`."""
    specs = args[0].split() if len(args) == 1 and isinstance(args[0], str) else args
    none_is_error = missing_is_error if none_is_error is None else none_is_error
    fields = [alternatives(spec) for spec in specs]
    return Stage(transforms.tuples, fields, handler, missing_is_error, none_is_error)


def rename(handler: Handler = reraise_exception, keep: bool = True, **kw: str | Iterable[str]) -> Stage:
    """`rename(image="jpg;png")`. `keep=False` drops all other fields."""
    return Stage(transforms.renamed, {new: alternatives(old) for new, old in kw.items()}, keep, handler)


def select(predicate: Function) -> Stage:
    """Keep the samples for which `predicate` is true."""
    _check_callable("select", predicate)
    return Stage(transforms.selected, predicate)


def slice(*args: int | None) -> Stage:
    """Keep the items that `itertools.islice` would."""
    return Stage(itertools.islice, *args)


def rsample(p: float = 0.5) -> Stage:
    """Keep each item with probability `p`."""
    if not 0 <= p <= 1:
        raise InputError(f"rsample() takes a probability from 0 to 1, not {p!r}.")
    return Stage(transforms.thinned, p)


def associate(associator: Function | Mapping[str, Any]) -> Stage:
    """Add the fields that a function or a mapping gives for the sample's key."""
    return Stage(transforms.associated, associator)


def batched(
    batchsize: int = 20, collation_fn: Function | None = default_collation_fn, partial: bool = True
) -> Stage:
    """Collate every `batchsize` samples. `partial=False` drops a short last batch."""
    return Stage(batching.batches, at_least("batchsize", batchsize, 1), collation_fn, partial)


def unbatched() -> Stage:
    """The inverse of `batched`."""
    return Stage(batching.samples_of)


def listed(batchsize: int = 20, partial: bool = True) -> Stage:
    """Gather every `batchsize` samples in a list."""
    return batched(batchsize, None, partial)


def _flattened(data: Iterable[Any]) -> Iterator[Any]:
    for items in data:
        yield from items


def unlisted() -> Stage:
    """The inverse of `listed`."""
    return Stage(_flattened)
