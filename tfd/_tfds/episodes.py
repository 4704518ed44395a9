"""Episodes after `map_steps`: which steps are kept, and the features that were computed for them."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._features.collate import Field
from tfd._features.columns import by_name
from tfd._features.ragged import Ragged, bytes_of, object_array, offsets_of, unchecked_ragged
from tfd._read.columns.reading import Query
from tfd._read.views.selection import Picked
from tfd._read.views.view import PLAIN, Context, View
from tfd._tfds.choosing import is_under
from tfd._tfds.decoding import BatchDecoder, as_samples, nest
from tfd._tfds.examples import Examples
from tfd._tfds.schema import Leaf, empty_groups, steps_name
from tfd._tfds.step_index import is_addressable
from tfd._util.sharing import Shared
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.views.view import Positions


def items_of(column: Any) -> Any:
    """Put the steps of a column of episodes end to end."""
    return column.values if isinstance(column, Ragged) else column.reshape(-1, *column.shape[2:])


def overlap(one: str, other: str) -> bool:
    return is_under(one, other) or is_under(other, one)


class Computed(NamedTuple):
    """A value for each kept step. Text is numbers into its distinct values: their bytes, and offsets."""

    values: Shared
    texts: tuple[Shared, ...] = ()

    def take(self, steps: Positions) -> Any:
        values = self.values.array.take(steps, axis=0)
        if not self.texts:
            return values
        distinct, inverse = np.unique(values, return_inverse=True)
        texts = unchecked_ragged(self.texts[0].array, self.texts[1].array)[distinct]
        return object_array(bytes_of(texts))[inverse].reshape(values.shape)


class Episodes(View):
    """The episodes in `rows` of `source`. Their kept steps lie between `starts` in `computed` and `kept`.

    `kept` has each one's number in its record. `decoder` has the schema that the samples have now.
    """

    no_record = "map_steps has changed this episode. Read its record from the dataset underneath."

    def __init__(
        self,
        source: Examples,
        rows: Positions,
        starts: Positions,
        kept: Shared,
        computed: dict[str, Computed],
        decoder: BatchDecoder,
    ) -> None:
        records = Picked(source, rows)
        schema = {leaf.key: Field(is_list=bool(leaf.outer)) for leaf in decoder.leaves}
        super().__init__(len(rows), records.description._replace(schema=schema), [records])
        self.source, self.rows, self.starts, self.kept = source, rows, starts, kept
        self.computed, self.decoder, self.name = computed, decoder, steps_name(decoder.schema)
        self.leaves = {
            key: leaf for key, leaf in source.leaves.items() if not any(overlap(key, k) for k in computed)
        } | {leaf.key: leaf for leaf in decoder.leaves if leaf.key in computed}

    def holding(self) -> Episodes:
        other = copy.copy(self)
        other.source = self.source.holding()
        return other

    def _changed(self, leaf: Leaf, stored: Any, positions: Positions) -> Any:
        """Return a feature of these episodes, given the column that their records hold, if any."""
        if leaf.path[0] != self.name:
            return stored
        if not is_addressable(leaf) and leaf.key not in self.computed:
            raise SchemaError(f"TFDS does not store where one step's {leaf.key!r} ends. Leave that out.")
        offsets = offsets_of(lengths := self.starts[positions + 1] - self.starts[positions])
        steps = np.repeat(self.starts[positions] - offsets[:-1], lengths) + np.arange(offsets[-1])
        if leaf.key in self.computed:
            return unchecked_ragged(self.computed[leaf.key].take(steps), offsets)
        firsts = (
            stored.offsets[:-1] if isinstance(stored, Ragged) else np.arange(len(stored)) * stored.shape[1]
        )
        items = items_of(stored)[np.repeat(firsts, lengths) + self.kept.array[steps]]
        return unchecked_ragged(items, offsets)

    def read(self, positions: Positions, context: Context) -> Any:
        whole = self.children[0].read(positions, context._replace(as_samples=False))
        stored = whole | by_name(whole)
        columns = [(f.path, self._changed(f, stored.get(f.key), positions)) for f in self.decoder.leaves]
        batch = nest(columns + [(path, {}) for path in empty_groups(self.decoder.schema or {})])
        return as_samples(batch, len(positions)) if context.as_samples else batch

    def column(self, query: Query, positions: Positions | None, context: Context = PLAIN) -> Any:
        positions = np.arange(self.length) if positions is None else positions
        if not is_under(query.name, self.name or ""):
            return self.source.column(query, self.rows[positions], context)
        leaf = self.leaves.get(query.name)
        if query.measure == "lengths" and (leaf or query.name == self.name):
            return np.diff(self.starts)[positions]
        if leaf is None or query.item or query.dtype:
            raise SchemaError(f"Name one of these, with no item= or header=: {', '.join(self.leaves)}.")
        if leaf.key in self.computed:
            return self._changed(leaf, None, positions)
        query = query._replace(along=tuple(q for q in query.along if q.name not in self.computed))
        return self._changed(leaf, self.source.values(leaf, self.rows[positions], query, context), positions)
