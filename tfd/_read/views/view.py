"""The interface of every dataset and view: a description, `read`, `extents` and children."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd import _core
from tfd._features.collate import Field, Schema, collate
from tfd._features.columns import concatenate, split_rows
from tfd._order.stream import SampleSizes
from tfd._read.columns.reading import Query
from tfd._read.table import Table
from tfd.errors import InputError, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.requests import Extents

    Positions = NDArray[np.int64]


class Context(NamedTuple):
    """All that a read depends on, beside its positions."""

    seed: int = 0
    epoch: int = 0
    draws: Positions | None = None  # For each position: a number that tells the copies of one sample apart.
    as_samples: bool = False  # Give an iterable of samples, in place of columns.
    encoded: frozenset[str] = frozenset()  # The fields that a view further up is going to decode.
    reads: _core.BatchReads | None = None  # What was read ahead.
    failures: list[Exception] | None = None  # Collects the exceptions that are one sample's fault.
    in_part: frozenset[str] = frozenset()  # Of `encoded`: those that may come as an unread `Member`.
    opened: dict[Any, Any] | None = None  # Keeps the lengths that blanks are made from: opening checks all.

    def take(self, rows: Any) -> Context:
        """Return the context of `positions[rows]`."""
        return self if self.draws is None else self._replace(draws=self.draws[rows])

    def each_draw(self, count: int) -> list[int]:
        return [0] * count if self.draws is None else self.draws.tolist()

    def from_columns(self, batch: Any, count: int) -> Any:
        """Return columns in the form that this read asks for."""
        return split_rows(batch, count) if self.as_samples else batch

    def from_samples(self, samples: Any, schema: Schema) -> Any:
        """Return samples in the form that this read asks for."""
        return samples if self.as_samples else collate(list(samples), schema, self.encoded)


PLAIN = Context()


class Description(NamedTuple):
    """What is known of a view and of all that is under it, so that nothing has to walk them."""

    identity: str  # A digest of the samples and their order, wherever the files are. Saved states have it.
    schema: Schema = {}  # noqa: RUF012 (nothing changes it)
    tables: Sequence[Table] = ()
    sample_bytes: int = 1  # The mean stored size of a sample, in the source where that is largest.
    shortest_run: int = 1  # Shorter runs of samples read much that they do not use.
    sources: int = 1  # A mix divides a run of samples among this many.
    is_mapped: bool = False  # Some samples come from a user's function.
    is_uneven: bool = False  # Some records are read without a spec, so each has features of its own.
    random_layers: int = 0  # How many views on top of one another depend on the epoch.
    repeats_samples: bool = False  # A mix gives a sample at several positions without being told to.
    splits: Mapping[tuple[int, str | None], tuple[float, float]] = {}  # Its hashes, by each seed and `on`.
    settings: frozenset[str] = frozenset()  # The arguments that the identity depends on, for messages.
    decoded: frozenset[str] = frozenset()  # The fields whose files are decoded, in some samples or all.

    @property
    def is_computed(self) -> bool:
        """Whether some samples are mapped or decoded, so that the stored size says nothing of theirs."""
        return self.is_mapped or bool(self.decoded)

    def batch_size(self, most_bytes: int, most_samples: int) -> int:
        """Return how many samples fit both limits, and at least 1."""
        return max(1, min(most_samples, most_bytes // self.sample_bytes))

    @property
    def paddings(self) -> dict[Any, Any]:
        return {name: field.padding for name, field in self.schema.items() if field.padding is not None}

    @property
    def sizes(self) -> SampleSizes:
        return SampleSizes(self.sample_bytes, self.shortest_run, self.sources)

    def changed(self, setting: str = "", **changes: Any) -> Description:
        """Describe a view whose samples are no longer just records."""
        return self._replace(settings=self.settings | ({setting} - {""}), **changes)


def combined(identity: str, views: Sequence[View]) -> Description:
    """Describe a view that is made of several."""
    each = [view.description for view in views]
    schema: dict[Any, Field] = {}
    for own in {id(one.schema): one.schema for one in each}.values():
        for name, field in own.items():
            known = schema.get(name, field)
            padding = known.padding if field.padding is None else field.padding
            schema[name] = Field(padding, field.collated or known.collated, field.is_list or known.is_list)
    lists = {id(one.tables): one.tables for one in each}.values()
    hashes = [key for key in each[0].splits if all(key in one.splits for one in each)]
    return Description(
        identity,
        schema,
        list(dict.fromkeys(table for tables in lists for table in tables)),
        max(one.sample_bytes for one in each),
        max(one.shortest_run for one in each),
        max(one.sources for one in each),
        any(one.is_mapped for one in each),
        any(one.is_uneven for one in each),
        max(one.random_layers for one in each),
        any(one.repeats_samples for one in each),
        {key: (min(d.splits[key][0] for d in each), max(d.splits[key][1] for d in each)) for key in hashes},
        frozenset().union(*(one.settings for one in each)),
        frozenset().union(*(one.decoded for one in each)),
    )


class Part(NamedTuple):
    """The samples of a child that go into some `rows` of a read."""

    view: View
    positions: Positions
    context: Context
    rows: Positions | slice = slice(None)


class Found(NamedTuple):
    """The last position of each key, or -1, and whether any of them may be at others too."""

    positions: Positions
    is_repeated: bool


class Together:
    """Reads from several views at once: each of `sources` is the number of a position's view.

    A method gives None for whatever is unusual or wrong. Each view is then read by itself, and explains it.
    """

    def read(self, sources: Positions, positions: Positions, context: Context) -> Any:
        raise NotImplementedError

    def column(self, query: Query, sources: Positions, positions: Positions, context: Context) -> Any:
        return None


class View:
    """Samples by position. Positions are contiguous int64, in range and not negative: Dataset sees to that.

    A subclass writes `read`. By default the other methods follow `parts`, down to the leaves.
    """

    random_stream: Hashable = None  # If it draws random numbers: what they depend on, beside the context.
    no_record = ""  # If `raw` would not give its sample: why not.
    no_keys = ""  # Likewise for keys.

    def __init__(self, length: int, description: Description, children: Sequence[View] = ()) -> None:
        self.children = children  # First, so that pickling a long chain of views recurses less deeply.
        self.length, self.description = length, description

    def read(self, positions: Positions, context: Context) -> Any:
        """Read now, and return columns or samples. A user's function may run as the samples are taken."""
        raise NotImplementedError

    def sample(self, position: int, context: Context) -> Any:
        """Read one sample. The context is `as_samples`."""
        return next(iter(self.read(np.array([position], np.int64), context)))

    @classmethod
    def together(cls, views: Sequence[Any]) -> Together | None:
        """Return what reads these views of this class at once, if they are enough alike."""
        return None

    def parts(self, positions: Positions, context: Context) -> list[Part]:
        """Say what the samples are made of. By default, each is made of the first child's."""
        return [Part(child, positions, context) for child in self.children[:1]]

    def extents(
        self, positions: Positions, steps: Positions, context: Context
    ) -> Iterator[tuple[Table, Extents]]:
        """Yield the byte ranges that `read` needs, each with the step of its sample."""
        for part in self.parts(positions, context):
            yield from part.view.extents(part.positions, steps[part.rows], part.context)

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        """Return one stored feature of some samples or of all, as an array or a Ragged."""
        parts = self.parts(np.arange(self.length) if positions is None else positions, context)
        if not parts:
            raise computed(query)
        return in_order([view.column(query, own, inner) for view, own, inner, _ in parts], parts, query.name)

    def sides(self, query: Query, positions: Positions) -> list[Part]:
        """Say where `column` takes these samples' values from, if it passes them on as they are."""
        return self.parts(positions, PLAIN) if type(self).column is View.column else []

    def keys(self, positions: Positions, strict: bool = True) -> list[Any]:
        """Return the samples' keys. One that has none is an error if `strict`, and otherwise gives None."""
        if self.no_keys:
            raise SchemaError(self.no_keys)
        parts = self.parts(positions, PLAIN)
        if len(parts) == 1:
            return parts[0].view.keys(parts[0].positions, strict)
        keys = np.empty(len(positions), object)
        for part in parts:
            keys[part.rows] = part.view.keys(part.positions, strict)
        return list(keys)

    def find(self, search: Search) -> Found:
        if self.no_keys:
            raise SchemaError(self.no_keys)
        return search.within(self.children[0])


class Search:
    """Looks some keys up. Views share their children, so it does that only once in each."""

    def __init__(self, keys: list[Any]) -> None:
        self.keys = keys
        self._found: dict[View, Found] = {}

    def within(self, view: View) -> Found:
        if view not in self._found:
            self._found[view] = view.find(self)
        return self._found[view]


def find(view: View, keys: list[Any]) -> Positions:
    return view.find(Search(keys)).positions


def computed(query: Query) -> InputError:
    return InputError(
        f"Cannot take {query.name!r} from this view: its samples are computed, not stored. Ask the dataset "
        "underneath, and apply the map or the view afterwards."
    )


def in_order(columns: list[Any], parts: list[Part], name: str) -> Any:
    """Make one column of those of some parts."""
    if len(parts) == 1:
        return columns[0]
    return concatenate(columns, name)[np.concatenate([part.rows for part in parts]).argsort()]


def walk(*views: View) -> Iterator[View]:
    """Yield views and all that are under them, each once."""
    waiting, seen = list(dict.fromkeys(views)), set(views)
    while waiting:
        yield (view := waiting.pop())
        waiting += set(view.children) - seen
        seen.update(view.children)


def in_chunks(length: int, size: int = 1 << 14) -> Iterator[Positions]:
    """Yield all the positions of a view, some at a time."""
    for start in range(0, length, size):
        yield np.arange(start, min(length, start + size), dtype=np.int64)


def evenly(length: int, count: int) -> Positions:
    """Return up to `count` positions, evenly apart."""
    return np.arange(0, length, -(-length // count) or 1, dtype=np.int64)
