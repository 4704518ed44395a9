"""Views that pass each sample through a function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._features.collate import Field, Schema
from tfd._order.shuffles import derive
from tfd._read.columns.reading import Query
from tfd._read.views.tracing import attach_sample, files_of
from tfd._read.views.view import PLAIN, Context, View, computed
from tfd._util.cancel import check_cancelled
from tfd.errors import SampleError, SchemaError

if TYPE_CHECKING:
    from tfd._read.views.view import Positions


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

    def _seeds(self, context: Context) -> dict[tuple[int, int], int]:
        return {each: derive("random_map", *each, context.seed, context.epoch) << 64 for each in self._random}

    def _apply(self, sample: Any, position: int, draw: int, seeds: dict[Any, int], context: Context) -> Any:
        check_cancelled()
        try:
            for function, randomness, declared in self.steps:
                if randomness is None:
                    sample = function(sample)
                else:
                    rng = np.random.Generator(np.random.PCG64(draw << 128 | seeds[randomness] | position))
                    sample = function(sample, rng)
                if declared and (absent := declared.keys() - _fields(sample)):
                    option = declared[name := absent.pop()].collated
                    raise SchemaError(f"{option} names {name!r}, which the function has not returned.")
        except Exception as error:
            if (
                isinstance(error, SampleError)
                and error.url is None
                and (files := files_of(self, position, context))
            ):
                error.url = " joined with ".join(files)
                error.args = (f"{error.url}: {error}",)
            attach_sample(error, self, position, context)
            raise
        return sample

    def sample(self, position: int, context: Context) -> Any:
        inner = context._replace(encoded=frozenset()) if context.encoded else context
        sample = self.children[0].sample(position, inner)
        return self._apply(sample, position, context.each_draw(1)[0], self._seeds(context), context)

    def read(self, positions: Positions, context: Context) -> Any:
        # The function gets decoded what a leaf decodes by itself.
        given = self.children[0].read(positions, context._replace(as_samples=True, encoded=frozenset()))
        rows = zip(given, positions.tolist(), context.each_draw(len(positions)), strict=True)
        seeds = self._seeds(context)
        # Not `map`, which would take a StopIteration from the function for the end of the batch.
        samples = (self._apply(sample, at, draw, seeds, context) for sample, at, draw in rows)
        return context.from_samples(samples, self.description.schema)
