"""RLDS steps by position, each with windows of its neighbours."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._features.collate import Field
from tfd._features.columns import in_shape
from tfd._features.ragged import offsets_of
from tfd._read.columns.reading import Query
from tfd._read.table import Table
from tfd._read.views import tracing as views
from tfd._read.views.view import PLAIN, Context, Description
from tfd._tfds.choosing import as_image_file, is_under
from tfd._tfds.decoding import as_samples, mismatch_error, nest
from tfd._tfds.episodes import Episodes, items_of, overlap
from tfd._tfds.examples import Examples, first_sizes
from tfd._tfds.goals import Goal
from tfd._tfds.leaf_decoding import SchemaMismatch, decode_leaf, stored_keys
from tfd._tfds.schema import Leaf, Schema, leaves, shape_of, steps_name
from tfd._tfds.step_index import is_addressable
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.requests import Extents
    from tfd._read.views.view import Positions

_GOAL = "__goal__"
KEPT = "the steps that map_steps keeps"


class _Window(NamedTuple):
    name: str
    offsets: Positions  # Flat.
    shape: tuple[int, ...]  # The axes that they give.
    leaves: list[Leaf]


def require_steps(schema: Schema) -> str:
    if (name := steps_name(schema)) is None:
        raise SchemaError("The dataset has no steps: none of its features is a Dataset, as in RLDS.")
    return name


class Windows:
    """Which features to take at which offsets. Where two paths cover a feature, the longer decides."""

    def __init__(self, schema: Schema, offsets: Mapping[str, int | Iterable[Any]] | None) -> None:
        self.name = name = require_steps(schema)
        self._known = {name_of(leaf): leaf for leaf in leaves(schema) if leaf.path[0] == name}
        self.goal: list[Leaf] = []
        if offsets is None:
            offsets = {key: 0 for key, leaf in self._known.items() if is_addressable(leaf)}
        if (
            not isinstance(offsets, Mapping)
            or not offsets
            or not all(isinstance(path, str) for path in offsets)
        ):
            raise SchemaError(f'offsets is a dict such as {{"action": range(16)}}, not {offsets!r}')
        owners = {key: path for path in sorted(offsets, key=len) for key in _under(self._known, path)}
        self.windows = [
            _window(path, wanted, [self._known[key] for key, owner in owners.items() if owner == path])
            for path, wanted in offsets.items()
        ]

    def add_goal(self, paths: list[str]) -> None:
        self.goal = list(
            {key: self._known[key] for path in paths for key in _under(self._known, path)}.values()
        )


def _under(known: dict[str, Leaf], path: str) -> list[str]:
    """Return the steps' features that a path covers. It may start with the steps' own name."""
    found = [key for key in known if is_under(key, path)] or [
        key for key, leaf in known.items() if is_under(leaf.key, path)
    ]
    if not found:
        raise SchemaError(f"The steps have no feature {path!r}. Their features are: {', '.join(known)}.")
    for key in found:
        if not is_addressable(known[key]):
            raise SchemaError(f"TFDS does not store where one step's {key!r} ends. Read whole episodes.")
    return found


def _window(name: str, wanted: Any, chosen: list[Leaf]) -> _Window:
    def listed(part: Any) -> Any:
        is_list = isinstance(part, Iterable) and not isinstance(part, str)
        return list(map(listed, part)) if is_list else operator.index(part)

    try:
        offsets = np.array(listed(wanted), np.int32)
    except (TypeError, OverflowError, ValueError):
        raise SchemaError(
            f"The offsets of {name!r} are a number or a list of numbers, or of equally long lists, "
            f"not {wanted!r}"
        ) from None
    return _Window(name, offsets.astype(np.int64).reshape(-1), offsets.shape, chosen)


def name_of(leaf: Leaf) -> str:
    """Return a feature's path within a step."""
    return "/".join(leaf.path[1:] or leaf.path)


def _keys_of(leaf: Leaf) -> list[str]:
    """List the stored features to read. One step's outermost length is just how many rows it has."""
    keys = [key for key, _ in stored_keys(leaf)]
    return keys[:1] + keys[2:] if len(leaf.outer) > 1 else keys


def _as_asked(leaf: Leaf, name: str, context: Context) -> Leaf:
    """Leave a feature as a file if a view further up decodes it."""
    return replace(leaf, feature=as_image_file(leaf.feature)) if name in context.encoded else leaf


class _Places(NamedTuple):
    """Where some samples are. Steps are numbered through all the episodes of the table, or all kept."""

    episodes: Positions  # Among the view's own.
    steps: Positions
    first: Positions
    last: Positions


class Steps(views.Leaf):
    """The steps of the episodes in `rows` of `episodes`. `numbers` are their positions in the dataset."""

    no_keys = "Steps have no keys. Each sample has its __episode__ and __step__."
    no_record = "A step is part of a record. Read its episode's bytes from the TFDSDataset."

    def __init__(
        self,
        episodes: Examples | Episodes,
        rows: Positions,
        numbers: Positions,
        windows: Windows,
        metadata: list[str],
        goal: Goal | None,
        identity: str,
    ) -> None:
        self.mapped = mapped = episodes if isinstance(episodes, Episodes) else None
        self.source = source = episodes.source if isinstance(episodes, Episodes) else episodes
        self.computed = mapped.computed if mapped else {}
        self.own, self.numbers = rows, numbers
        self.rows = mapped.rows[rows] if mapped else rows  # In the table.
        self.windows, self.goal, self.goal_leaves = windows.windows, goal, windows.goal
        self._known = {
            name_of(leaf): leaf for leaf in episodes.leaves.values() if leaf.path[0] == windows.name
        }
        self._outside = {key: leaf for key, leaf in source.leaves.items() if leaf.path[0] != windows.name}
        chosen = [leaf for path in metadata for leaf in self._metadata_under(path)]
        self.index = source.step_index()
        self.starts = offsets_of(np.diff(self._bounds)[rows])
        self._metadata = {leaf.key: leaf for leaf in chosen}
        together = Query("", along=tuple(map(Query, self._metadata)))
        self._values = {(leaf.key, False): source.values(leaf, self.rows, together) for leaf in chosen}
        steps = np.diff(self.index.starts[source.table.starts()])[source.files].sum()
        schema = dict.fromkeys(["__episode__", "__step__", *self._metadata], Field())
        for window in self.windows:
            schema |= {
                name_of(leaf): Field(is_list=bool(window.shape) or len(leaf.outer) > 1)
                for leaf in window.leaves
            }
        schema |= {
            f"{_GOAL}/{name_of(leaf)}": Field(is_list=len(leaf.outer) > 1) for leaf in self.goal_leaves
        }
        size = max(1, source.stored_bytes // max(1, int(steps)))
        description = Description(identity, schema, [source.table], size, random_layers=int(goal is not None))
        super().__init__(int(self.starts[-1]), description.changed(KEPT if mapped else ""))
        self.random_stream = goal and ("goal", identity, goal.seed)

    @property
    def _bounds(self) -> Positions:
        return (self.mapped or self.index).starts

    def _stored(self, steps: Positions) -> tuple[Positions, Positions]:
        """Return some steps' rows in the table, and their numbers in its step index."""
        rows = np.searchsorted(self._bounds, steps, "right") - 1
        if self.mapped is None:
            return rows, steps
        rows = self.mapped.rows[rows]
        return rows, self.index.starts[rows] + self.mapped.kept.array[steps]

    def _episode_values(self, leaf: Leaf, context: Context) -> Any:
        if (key := (leaf.key, leaf.key in context.encoded)) not in self._values:
            self._values[key] = self.source.values(
                _as_asked(leaf, leaf.key, context), self.rows, Query(leaf.key)
            )
        return self._values[key]

    def _metadata_under(self, path: str) -> list[Leaf]:
        usable = {key: leaf for key, leaf in self._outside.items() if leaf.feature.encoding != "stored"}
        found = [leaf for key, leaf in usable.items() if isinstance(path, str) and is_under(key, path)]
        if not found:
            raise SchemaError(
                f"The episodes have no metadata {path!r}. They have: {', '.join(usable) or 'none'}."
            )
        taken = [name_of(leaf) for window in self.windows for leaf in window.leaves]
        for leaf, name in itertools.product(found, taken):
            if overlap(leaf.key, name):
                raise SchemaError(
                    f"Both the episodes and their steps have {leaf.key!r}. Leave one of them out."
                )
        return found

    def _places(self, positions: Positions) -> _Places:
        episodes = np.searchsorted(self.starts, positions, "right") - 1
        rows, bounds = self.own[episodes], self._bounds
        first = bounds[rows]
        return _Places(episodes, first + positions - self.starts[episodes], first, bounds[rows + 1] - 1)

    def _goals(self, places: _Places, context: Context) -> Positions:
        assert self.goal is not None
        episodes, steps, first, last = places
        return steps + self.goal.distances(self.numbers[episodes], steps - first, last - steps, context)

    def read(self, positions: Positions, context: Context) -> Any:
        episodes, steps, first, last = places = self._places(positions)
        columns, valid = [], {}
        for window in self.windows:
            taken, shape = steps, (len(steps), *window.shape)
            if window.shape or window.offsets[0]:
                wanted = steps[:, None] + window.offsets
                taken = np.minimum(np.maximum(wanted, first[:, None]), last[:, None])
                valid[window.name] = (wanted == taken).reshape(shape)
            for leaf in window.leaves:
                column = self._read(_as_asked(leaf, name_of(leaf), context), taken.reshape(-1), context)
                columns.append((leaf.path[1:] or leaf.path, in_shape(column, shape)))
        columns += [
            (leaf.path, self._episode_values(leaf, context)[episodes]) for leaf in self._metadata.values()
        ]
        if self.goal is not None:
            goals = self._goals(places, context)
            for leaf in self.goal_leaves:
                column = self._read(_as_asked(leaf, f"{_GOAL}/{name_of(leaf)}", context), goals, context)
                columns.append(((_GOAL, *(leaf.path[1:] or leaf.path)), column))
            columns.append((("__goal_step__",), goals - first))
        numbers = {"__episode__": self.numbers[episodes], "__step__": steps - first}
        batch = nest(columns) | numbers | ({"__valid__": valid} if valid else {})
        return as_samples(batch, len(positions)) if context.as_samples else batch

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        name, is_values = query.name, query.measure == "values"
        leaf = self._known.get(name) or next((f for f in self._known.values() if f.key == name), None)
        is_whole = positions is None and is_values and not (query.item or query.dtype)
        if is_whole and self.mapped and leaf and leaf.key in self.computed:
            return self.mapped.column(Query(leaf.key), self.own).values  # With no search for each step.
        episodes, steps, first, _ = self._places(np.arange(self.length) if positions is None else positions)
        if name in ("__episode__", "__step__"):
            numbers = steps - first if name == "__step__" else self.numbers[episodes]
            return numbers if is_values else np.ones_like(numbers)
        along = [self._known[q.name].key if q.name in self._known else q.name for q in query.along]
        along = [key for key in along if key in self.source.leaves and key not in self.computed]
        query = query._replace(along=tuple(map(Query, along)))
        if leaf is None and name in self._outside:
            rows, owners = np.unique(self.rows[episodes], return_inverse=True)
            return self.source.column(query, rows)[owners]
        if leaf is None:
            names = ", ".join([*self._known, *self._outside])
            raise SchemaError(f"The steps have no single feature {name!r}. Name one of: {names}.")
        _under(self._known, name_of(leaf))
        if query.item or query.dtype:
            raise SchemaError(
                f"A step's {name!r} is decoded by its schema. Leave out item=, dtype= and header=."
            )
        shape = shape_of(leaf)[1:]
        if not is_values and (not shape or shape[0] is not None):
            return np.full(len(steps), shape[0] if shape else 1, np.int64)
        if not query.cached or leaf.key in self.computed:
            return self._read(leaf, steps, context)
        records, steps = self._stored(steps)
        rows, owners = np.unique(records, return_inverse=True)
        shifts = offsets_of(np.diff(self.index.starts)[rows])[:-1] - self.index.starts[rows]
        column = items_of(self.source.values(leaf, rows, query))[shifts[owners] + steps]
        return column if is_values else first_sizes(column)

    def _read(self, leaf: Leaf, steps: Positions, context: Context) -> Any:
        if leaf.key in self.computed:
            return self.computed[leaf.key].take(steps)
        feature, repeats = leaf.feature, None
        if feature.encoding != "none" and len(set(steps.tolist())) < len(steps):
            steps, repeats = np.unique(steps, return_inverse=True)  # Each frame is decoded once.
        episodes, steps = self._stored(steps)
        stored = [
            self.index.read(key, episodes, steps, feature.encoding != "none", context.reads)
            for key in _keys_of(leaf)
        ]
        try:
            column = decode_leaf(feature, [sequence.length for sequence in leaf.outer[1:]], stored)
        except SchemaMismatch as mismatch:
            table, episode = self.index.table, int(episodes[mismatch.args[0]])
            step = steps[mismatch.args[0]] - self.index.starts[episode]
            raise mismatch_error(f"{table.describe(episode)}, step {step}", leaf, mismatch.args[1]) from None
        return column if repeats is None else column[repeats]

    def extents(
        self, positions: Positions, steps: Positions, context: Context
    ) -> Iterator[tuple[Table, Extents]]:
        _, own, first, last = places = self._places(positions)
        reads = [
            (np.clip(own[:, None] + w.offsets, first[:, None], last[:, None]), w.leaves) for w in self.windows
        ]
        if self.goal is not None:
            reads.append((self._goals(places, context)[:, None], self.goal_leaves))
        for taken, chosen in reads:
            distinct, seen_at = np.unique(taken, return_index=True)
            owners = seen_at // max(1, taken.shape[1])
            rows, distinct = self._stored(distinct)
            for key in (key for leaf in chosen if leaf.key not in self.computed for key in _keys_of(leaf)):
                extents = self.index.extents(key, rows, distinct)
                extents["step"] = steps[owners]
                yield self.index.table, extents

    def origin(self, position: int) -> tuple[str, str]:
        (row,), (step,) = self._stored(self._places(np.array([position])).steps)
        path, record = self.index.table.origin(int(row))
        return path, f"step {step - self.index.starts[row]} of {record}"
