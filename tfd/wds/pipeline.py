"""A source and its stages, as one dataset."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from tfd._storage.urls import masked
from tfd._util.checks import at_least
from tfd._util.resources import Closing
from tfd.errors import InputError
from tfd.wds import filters
from tfd.wds._base import EpochIterable, EpochStage, Function, Handler, iterate, repeated
from tfd.wds._epochs import EpochPass
from tfd.wds.filters import default_collation_fn
from tfd.wds.handlers import reraise_exception

_Self = TypeVar("_Self", bound="FluidInterface")
_Pipeline = TypeVar("_Pipeline", bound="DataPipeline")


class FluidInterface:
    """The stages of `filters` as methods, for any class that has `compose`. Each returns a new pipeline."""

    def compose(self: _Self, *args: Any) -> _Self:
        raise NotImplementedError

    def shuffle(self: _Self, size: int, **kw: Any) -> _Self:
        return self.compose(filters.shuffle(size, **kw))

    def detshuffle(self: _Self, size: int, **kw: Any) -> _Self:
        return self.compose(filters.detshuffle(size, **kw))

    def decode(self: _Self, *args: Any, handler: Handler = reraise_exception, **kw: Any) -> _Self:
        return self.compose(filters.decode(*args, handler=handler, **kw))

    def map(self: _Self, f: Function, handler: Handler = reraise_exception) -> _Self:
        return self.compose(filters.map(f, handler))

    def map_dict(self: _Self, handler: Handler = reraise_exception, **kw: Function) -> _Self:
        return self.compose(filters.map_dict(handler, **kw))

    def map_tuple(self: _Self, *args: Function | None, handler: Handler = reraise_exception) -> _Self:
        return self.compose(filters.map_tuple(*args, handler=handler))

    def to_tuple(self: _Self, *args: str | Iterable[str], **kw: Any) -> _Self:
        return self.compose(filters.to_tuple(*args, **kw))

    def rename(self: _Self, **kw: Any) -> _Self:
        return self.compose(filters.rename(**kw))

    def select(self: _Self, predicate: Function) -> _Self:
        return self.compose(filters.select(predicate))

    def slice(self: _Self, *args: int | None) -> _Self:
        return self.compose(filters.slice(*args))

    def rsample(self: _Self, p: float = 0.5) -> _Self:
        return self.compose(filters.rsample(p))

    def associate(self: _Self, associator: Function | Mapping[str, Any]) -> _Self:
        return self.compose(filters.associate(associator))

    def batched(
        self: _Self,
        batchsize: int,
        collation_fn: Function | None = default_collation_fn,
        partial: bool = True,
    ) -> _Self:
        return self.compose(filters.batched(batchsize, collation_fn, partial))

    def extract_keys(self: _Self, *args: str, **kw: Any) -> _Self:
        return self.compose(filters.extract_keys(*args, **kw))

    def rename_keys(self: _Self, *args: Any, **kw: Any) -> _Self:
        return self.compose(filters.rename_keys(*args, **kw))

    def xdecode(self: _Self, *args: Any, **kw: Any) -> _Self:
        return self.compose(filters.xdecode(*args, **kw))

    def log_keys(self: _Self, logfile: str | None = None) -> _Self:
        return self.compose(filters.log_keys(logfile))

    def mcached(self: _Self) -> _Self:
        return self.compose(filters.Cached())

    def lmdb_cached(self: _Self, *args: Any, **kw: Any) -> _Self:
        return self.compose(filters.LMDBCached(*args, **kw))

    def unbatched(self: _Self) -> _Self:
        return self.compose(filters.unbatched())

    def listed(self: _Self, batchsize: int, partial: bool = True) -> _Self:
        return self.compose(filters.listed(batchsize, partial))

    def unlisted(self: _Self) -> _Self:
        return self.compose(filters.unlisted())


def _is_stage(thing: object) -> bool:
    return callable(thing) or hasattr(thing, "run")


class DataPipeline(EpochIterable, FluidInterface, Closing):
    """Chains a source (an iterable, or a function that returns one) and stages (iterator to iterator).

    An argument of None is left out, and a list of stages is spliced in. Anything else raises InputError.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__()
        self.pipeline: list[Any] = []
        self.repetitions: int | None = 1
        self.nsamples: int | None = None
        self.size: int | None = None
        for arg in args:
            for stage in arg if self._is_list_of_steps(arg) else [arg]:
                self.append(stage)

    def _is_list_of_steps(self, arg: Any) -> bool:
        """Tell a list of steps from a list of items, which can only be the source."""
        if not isinstance(arg, list):
            return False
        wraps_source = len(arg) == 1 and isinstance(arg[0], EpochIterable)
        return bool(self.pipeline) or wraps_source or any(map(_is_stage, arg))

    def append(self, f: Any) -> None:
        """Add a stage to this pipeline itself."""
        if f is None:
            return
        if not (_is_stage(f) or (not self.pipeline and isinstance(f, Iterable) and not isinstance(f, str))):
            raise InputError(
                f"{masked(repr(f))} cannot be step {len(self.pipeline)} of a pipeline. Start with an "
                "iterable, such as wds.SimpleShardList(urls), and go on with functions from an iterator to "
                "an iterator."
            )
        if not self.pipeline and isinstance(f, EpochIterable) and hasattr(f, "_epochs"):
            self._epochs = f._epochs
        self.pipeline.append(f)

    def stage(self, i: int) -> Any:
        """Return step `i`. The source is step 0."""
        return self.pipeline[i]

    def compose(self: _Pipeline, *args: Any) -> _Pipeline:
        """Return a new pipeline with these stages added."""
        result = copy.copy(self)
        result.pipeline = list(self.pipeline)
        for stage in args:
            result.append(stage)
        return result

    def _one_pass(self, epoch_pass: EpochPass) -> Iterator[Any]:
        if not self.pipeline:
            raise InputError("This pipeline has no source. Give DataPipeline one, or append() it.")
        source, *stages = self.pipeline
        if not isinstance(source, Iterable):
            source = getattr(source, "run", source)()
        items = iterate(source, epoch_pass)
        for stage in stages:
            if isinstance(stage, EpochStage) and type(stage).run is EpochStage.run:
                items = stage._apply_within(items, epoch_pass)
            else:
                items = iter(getattr(stage, "run", stage)(items))
        return items

    def _iterate(self, epoch_pass: EpochPass) -> Iterator[Any]:
        yield from itertools.islice(repeated(self._one_pass, epoch_pass, self.repetitions), self.nsamples)

    def iterator(self) -> Iterator[Any]:
        """Iterate over the next epoch. For a subclass's own `__iter__`."""
        return self._iterate(self._epochs.begin())

    def iterator1(self) -> Iterator[Any]:
        """Run the stages once, whatever `repeat` and `with_epoch` say."""
        return self._one_pass(self._epochs.begin())

    def repeat(self: _Pipeline, nepochs: int = -1, nbatches: int = -1) -> _Pipeline:
        """Rerun the pipeline `nepochs` times, for at most `nbatches` items (-1: no limit). Returns self."""
        self.repetitions = nepochs if nepochs > 0 else None
        self.nsamples = nbatches if nbatches > 0 else None
        return self

    def with_epoch(self: _Pipeline, nsamples: int = -1, nbatches: int = -1) -> _Pipeline:
        """Yield this many items in each worker, rerunning the pipeline if need be. Returns self."""
        return self.repeat(-1, max(nsamples, nbatches))

    def with_length(self: _Pipeline, n: int, silent: bool = False) -> _Pipeline:
        """Set what `len` returns, without changing the items. Returns self."""
        self.size = at_least("n", n, 0)
        return self

    def __len__(self) -> int:
        if self.size is None:
            raise TypeError("A stream has no len(). State one with with_length(n), or use tfd.Dataset.")
        return self.size

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Close the stages that can be closed. Files belong to an iterator, and close with it."""
        for stage in self.pipeline:
            if hasattr(stage, "close"):
                stage.close()


def add_length_method(obj: Any) -> Any:
    """Make `len(obj)` give `obj.size`, and return `obj`. A `DataPipeline` has no need of this."""
    kind = type(obj)
    obj.__class__ = type(f"{kind.__name__}_Length", (kind,), {"__len__": lambda self: self.size})
    return obj
