"""Views that draw from several views in set proportions.

The samples that a seed gives are a stored format: never change them, nor the constants here.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tfd import _core
from tfd._features.collate import Field
from tfd._order.pools import Sources
from tfd._order.shuffles import derive
from tfd._read.columns.reading import Query
from tfd._read.views.combining import Concatenated, Union
from tfd._read.views.gathering import Gatherer, grouped
from tfd._read.views.identity import digest
from tfd._read.views.packing import Packed
from tfd._read.views.tracing import describe
from tfd._read.views.view import PLAIN, Context, Found, Part, Search, Together, View, combined, walk
from tfd._util.lazy import cached_property
from tfd.errors import InputError, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.views.view import Positions

_BLOCK_BYTES, _FEWEST_BLOCKS = 8 << 20, 256
# Packed rows share their stretch of the files with dozens of neighbours, so short blocks cost more.
_BLOCK_ROWS, _FEWEST_PACKED_BLOCKS = 2048, 32
_MOST_CHECKED = 1 << 22
_SETTING = "the weights, length, seed and resample of mix (in tfd 0.2, the default was resample=False)"


def row_lengths(views: Iterable[View]) -> set[int]:
    """Return the lengths of the packed rows that the views are made from."""
    return {each.packing.length for each in walk(*views) if isinstance(each, Packed)}


def _block_size(view: View, count: int) -> int:
    """Return how many neighbouring samples are drawn together, if an epoch draws `count` in all."""
    most, fewest = _BLOCK_BYTES >> view.description.sample_bytes.bit_length(), _FEWEST_BLOCKS
    if row_lengths([view]):
        most, fewest = _BLOCK_ROWS, _FEWEST_PACKED_BLOCKS
    return max(1, min(most, min(count, view.length) // fewest))


class Mixed(Union):
    """The children take turns, `counts` in all, and each runs through one permutation after another."""

    kind = "mix"
    _EPOCHS = 0  # Whether it needs the epoch.

    def __init__(
        self, children: Sequence[View], counts: Sequence[int], seed: int, guards_overlap: bool
    ) -> None:
        self.counts, self.seed = np.array(counts, np.int64), seed
        self.blocks: list[int] = []  # Without them, samples are permuted one by one.
        if self.kind != "mix" or row_lengths(children):
            self.blocks = list(map(_block_size, children, counts))
        identities = (child.description.identity for child in children)
        known = combined(digest(self.kind, seed, self.counts.tolist(), *identities, *self.blocks), children)
        repeats = self._EPOCHS or any(n > child.length for child, n in zip(children, counts, strict=True))
        self.guards_overlap = guards_overlap and bool(repeats)
        self.random_stream = ("mix", known.identity) if known.random_layers else None
        description = known.changed(
            _SETTING,
            sources=sum(child.description.sources for child in children) if self.blocks else 1,
            random_layers=known.random_layers + self._EPOCHS,
            repeats_samples=known.repeats_samples or self.guards_overlap,
        )
        super().__init__(sum(counts), description, list(children))

    sample = View.sample

    def sources(self, positions: Positions) -> Positions:
        """Return each position's child, which is the same in every epoch."""
        return self._draws(positions, 0)[0]

    def _draws(self, positions: Positions, epoch: int) -> tuple[Positions, Positions]:
        """Return each position's child, and how many draws from that child come before it."""
        return _core.interleave(positions, self.counts)

    def _pass_context(self, context: Context, child: int, number: int) -> Context:
        """Each pass over a child has a seed of its own, or a sample would be augmented alike every time."""
        return context._replace(seed=derive("pass", context.seed, number))

    @cached_property
    def _table(self) -> NDArray[np.uint64]:
        rows = []
        for number, child in enumerate(self.children):
            key, block = derive("mix", self.seed, number), self.blocks[number] if self.blocks else 0
            keys = (derive(key, name) for name in ("stripes", "longer", "blocks", "shift"))
            rows.append([child.length, int(self.counts[number]), block, key, *keys])
        return np.array(rows, np.uint64)

    def route(self, positions: Positions, epoch: int = 0) -> tuple[Positions, Positions]:
        children, draws = self._draws(positions, epoch)
        return children, _core.drawn(self._table, children, draws)

    def parts(self, positions: Positions, context: Context) -> list[Part]:
        children, draws = self._draws(positions, context.epoch)
        labels, width, inner = children, len(self.children), _core.drawn(self._table, children, draws)
        is_random = [child.description.random_layers > 0 for child in self.children]
        if any(is_random):
            passes = draws // np.array([child.length for child in self.children])[children]
            labels = children + width * passes * np.array(is_random)[children]
        parts = []
        for label, rows in grouped(labels):
            number, child = divmod(label, width)
            own = self._pass_context(context, child, number) if is_random[child] else context
            parts.append(Part(self.children[child], inner[rows], own.take(rows), rows))
        return parts or [Part(self.children[0], positions, context)]

    def find(self, search: Search) -> Found:
        raise SchemaError(
            "A mix has a sample any number of times. Look keys up in the datasets that it mixes."
        )


class Resampled(Mixed):
    """A mix whose draws go on from epoch to epoch."""

    kind, _EPOCHS = "resample", 1
    no_keys = no_record = (
        "A resampled mix has other samples in each epoch, so it has no keys, columns or records of its own. "
        "Ask, split, join or pack the datasets before you mix them, or pass resample=False."
    )

    def _draws(self, positions: Positions, epoch: int) -> tuple[Positions, Positions]:
        children, draws = super()._draws(positions, epoch)
        return children, draws + epoch * self.counts[children]

    def _pass_context(self, context: Context, child: int, number: int) -> Context:
        """A pass is an epoch to the child, so a mix in a mix is used up before it repeats too."""
        return context._replace(seed=derive("resample", context.seed, child), epoch=number)

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        if isinstance(first := self.children[0], Labelled) and query._replace(along=()) == Query(first.name):
            return self.sources(np.arange(self.length) if positions is None else positions)
        raise SchemaError(self.no_keys)


class Labelled(View):
    """All of the parent's samples, with one more feature that is always the same number."""

    def __init__(self, parent: View, name: str, number: int) -> None:
        known = parent.description
        super().__init__(parent.length, known.changed(schema={**known.schema, name: Field()}), [parent])
        self.name, self.number = name, np.int64(number)

    @classmethod
    def together(cls, views: Sequence[Labelled]) -> Together | None:
        labels = _Labels(views)
        return labels if labels.inner.together and len({view.name for view in views}) == 1 else None

    def _with(self, fields: Any, label: Any) -> dict[str, Any]:
        if not isinstance(fields, Mapping) or self.name in fields:
            raise InputError(
                f"source_column needs samples that are dicts and do not have {self.name!r} yet, unlike those "
                f"of dataset {self.number}. Choose another name, or apply map after the mix."
            )
        return {**fields, self.name: label}

    def read(self, positions: Positions, context: Context) -> Any:
        given = self.children[0].read(positions, context)
        if context.as_samples:
            return (self._with(sample, self.number) for sample in given)
        return self._with(given, np.full(len(positions), self.number))

    def sides(self, query: Query, positions: Positions) -> list[Part]:
        return self.parts(positions, PLAIN)

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        if query.name != self.name:
            return self.children[0].column(query, positions, context)
        count = self.length if positions is None else len(positions)
        return np.full(count, self.number if query.measure == "values" else 1)


class _Labels(Together):
    def __init__(self, views: Sequence[Labelled]) -> None:
        self.inner, self.name = Gatherer([view.children[0] for view in views]), views[0].name
        self.numbers = np.array([view.number for view in views])

    def read(self, sources: Positions, positions: Positions, context: Context) -> Any:
        if (given := self.inner.read(sources, positions, context)) is None:
            return None
        labels = self.numbers[sources]
        if not context.as_samples:
            return None if self.name in given else {**given, self.name: labels}
        pairs = list(zip(given, labels, strict=True))
        return None if self.name in pairs[0][0] else [{**sample, self.name: label} for sample, label in pairs]


def sources_of(view: View) -> Sources:
    """Describe the mix or concat whose samples a view gives one for one, if there is one."""
    resampled, mix = {each for each in walk(view) if isinstance(each, Resampled)}, view
    while not isinstance(mix, Mixed | Packed) and len(mix.children) == 1:
        mix = mix.children[0]
    has_sources = isinstance(mix, Mixed | Concatenated) and not resampled - {mix}
    lengths, route = [child.length for child in mix.children if has_sources], partial(_route, view, mix)
    return Sources(lengths, bool(resampled), route, partial(_name, view, mix), partial(_origins, view))


def _name(view: View, mix: View, source: int | None, position: int) -> str:
    return describe(view if source is None else mix.children[source], position, PLAIN)


def _route(view: View, mix: View, positions: Positions, seed: int, epoch: int) -> tuple[Positions, Positions]:
    context = Context(seed, epoch)
    while view is not mix:
        ((view, positions, context, _),) = view.parts(positions, context)
    return cast("Union", mix).route(positions, context.epoch)


def _origins(view: View, positions: Positions, seed: int, epoch: int) -> Positions:
    """Number the samples at these positions, so that only the copies of one sample are equal."""
    found, firsts, total = np.empty_like(positions), dict[str, int](), 0
    todo = [(view, positions, Context(seed, epoch), np.arange(len(positions)))]
    while todo:  # The first part is done last, so a joined sample counts as its parent's.
        view, positions, context, rows = todo.pop()
        if view.children and not isinstance(view, Packed):
            todo += [(*part[:3], rows[part.rows]) for part in view.parts(positions, context)]
        else:
            found[rows] = positions + firsts.setdefault(view.description.identity, total)
            total += view.length
    return found


def refuse_overlap(view: View, chosen: range | Positions) -> None:
    """Raise if holding these positions out would not hold their samples out, since a mix repeats them."""
    if not view.description.repeats_samples or not len(chosen):
        return
    if view.length > max(_MOST_CHECKED, 0 if isinstance(chosen, range) else 64 * len(chosen)):
        overlaps = len(chosen) < view.length
    else:
        inside = np.zeros(view.length, bool)
        inside[np.arange(chosen.start, chosen.stop, chosen.step) if isinstance(chosen, range) else chosen] = (
            True
        )
        overlaps = _overlaps(view, np.arange(view.length), inside)
    if overlaps:
        raise InputError(
            "This part of a mix shares samples with the rest, since the mix repeats them or draws new ones "
            "in each epoch. Slice, filter or split the datasets before you mix them, and set the size with "
            "length=. If the overlap does no harm, pass allow_overlap=True to mix."
        )


def _overlaps(view: View, positions: Positions, inside: NDArray[np.bool_]) -> bool:
    if not view.description.repeats_samples or inside.all() or not inside.any():
        return False
    if isinstance(view, Mixed) and view.guards_overlap:
        children, inner = view.route(positions)
        samples = children if isinstance(view, Resampled) else inner * len(view.children) + children
        if np.isin(samples[inside], samples[~inside]).any():
            return True
    return any(
        _overlaps(part.view, part.positions, inside[part.rows]) for part in view.parts(positions, PLAIN)
    )
