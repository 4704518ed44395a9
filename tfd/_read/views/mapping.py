"""Views that pass each sample through a function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._features.collate import Field, Schema
from tfd._order.shuffles import derive
from tfd._read.columns.reading import Query
from tfd._read.views.tracing import attach_sample, files_of
from tfd._read.views.view import PLAIN, Context, View, computed
from tfd._util.cancel import cancellation, check_cancelled
from tfd.errors import InputError, SampleError, SchemaError

if TYPE_CHECKING:
    from tfd._read.views.view import Positions


_NOT_RANDOM: Any = None, None, None


class _Step(NamedTuple):
    function: Callable[..., Any]
    # For `random_map`: its number among the stacked ones, so that they draw different numbers, and its seed.
    randomness: tuple[int, int] | None
    declared: Schema


def _fields(sample: Any) -> set[Any]:
    """Return the names that `collate` gives to a sample's fields, at any depth."""
    if not isinstance(sample, (Mapping, tuple)):
        return {0}
    items = dict(sample) if isinstance(sample, Mapping) else dict(enumerate(sample))
    return set(items).union(*(_fields(item) for item in items.values() if isinstance(item, dict)))


@functools.cache
def _generator_types() -> Any:
    """Return the types that make a sample's generator. NumPy imports `random` on first use, which is slow."""
    np.random.bit_generator.ISpawnableSeedSequence.register(_core.SampleSeed)
    return np.random.Generator, np.random.PCG64, _core.SampleSeed


class Mapped(View):
    """Applies a function, which given a `seed` also takes a generator. Maps in a row make one view.

    The generator that the function is given is part of the order a seed gives: never change it.
    """

    no_record = (
        "A mapped sample has no record: raw() would give it as it was before your function. Read ds[i], or "
        "ask the dataset underneath."
    )
    steps: tuple[_Step, ...]

    def __init__(
        self, parent: View, function: Callable[..., Any], seed: int | None, declared: Schema
    ) -> None:
        old = parent.description
        schema = {name: Field(None, *field[1:]) for name, field in old.schema.items()} | dict(declared)
        layers = old.random_layers + (seed is not None)
        self.steps = (_Step(function, None if seed is None else (layers, seed), declared),)
        if isinstance(parent, Mapped):
            self.steps, parent = parent.steps + self.steps, parent.children[0]
        super().__init__(
            parent.length, old.changed(schema=schema, is_mapped=True, random_layers=layers), [parent]
        )
        self._random = [step.randomness for step in self.steps if step.randomness]
        self.random_stream = ("map", old.identity, self._random[0]) if self._random else None

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        raise computed(query)

    def _applied(self, samples: Iterable[Any], positions: list[int], context: Context) -> Iterator[Any]:
        """Yield each sample after all the steps."""
        steps = [
            (
                function,
                randomness and derive("random_map", *randomness, context.seed, context.epoch),
                declared,
            )
            for function, randomness, declared in self.steps
        ]
        generator, bits, seed = _generator_types() if self._random else _NOT_RANDOM
        call, token = _core.call_detached, cancellation.get()
        for sample, position, draw in zip(samples, positions, context.each_draw(len(positions)), strict=True):
            if token is not None:
                check_cancelled()
            try:
                for function, key, declared in steps:
                    if key is None:
                        sample = call(function, sample)
                    else:
                        sample = call(function, sample, generator(bits(seed(draw, key, position))))
                    if declared and (absent := declared.keys() - _fields(sample)):
                        option = declared[name := absent.pop()].collated
                        raise SchemaError(f"{option} names {name!r}, which the function has not returned.")
            except Exception as error:
                self._blame(error, position, context)
                raise
            yield sample

    def _blame(self, error: Exception, position: int, context: Context) -> None:
        if (
            isinstance(error, SampleError)
            and error.url is None
            and (files := files_of(self, position, context))
        ):
            error.url = " joined with ".join(files)
            error.args = (f"{error.url}: {error}",)
        attach_sample(error, self, position, context)

    def sample(self, position: int, context: Context) -> Any:
        inner = context._replace(encoded=frozenset()) if context.encoded else context
        sample = self.children[0].sample(position, inner)
        (sample,) = self._applied([sample], [position], context)
        return sample

    def read(self, positions: Positions, context: Context) -> Any:
        # The function gets decoded what a leaf decodes by itself.
        given = self.children[0].read(positions, context._replace(as_samples=True, encoded=frozenset()))
        return context.from_samples(
            self._applied(given, positions.tolist(), context), self.description.schema
        )


class Parsed(Mapped):
    """Applies the function that stands in place of a spec. As under a spec, `raw` gives the whole record."""

    no_record = ""

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        raise InputError(
            f"Cannot take {query.name!r} from records that your function parses: columns are read from "
            "Examples, opened with a spec. Collect the values in a loop, or write them as Examples."
        )
