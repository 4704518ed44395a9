"""RLDS steps by position, each with windows of its neighbours."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfd._read.table import Table
from tfd._read.views.node import EpochSeed, Node, digest
from tfd._tfds.choosing import as_image_file, is_under
from tfd._tfds.decoding import mismatch_error, nest, split_rows
from tfd._tfds.leaf_decoding import SchemaMismatch, decode_leaf, grouped, stored_keys
from tfd._tfds.schema import Leaf, Schema, leaves, steps_name
from tfd._tfds.step_index import StepIndex, is_addressable
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.requests import Extents
    from tfd._read.views.node import Positions


class _Window(NamedTuple):
    name: str
    offsets: Positions
    has_axis: bool
    leaves: list[Leaf]


class Windows:
    """Which features to take at which offsets. Where two paths cover a feature, the longer decides."""

    def __init__(self, schema: Schema, offsets: Mapping[str, int | Iterable[int]] | None) -> None:
        name = steps_name(schema)
        if name is None:
            raise SchemaError("The dataset has no steps: none of its features is a Dataset, as in RLDS.")
        self.name = name
        known = {_name_of(leaf): leaf for leaf in leaves(schema) if leaf.path[0] == name}
        if offsets is None:
            offsets = {key: 0 for key, leaf in known.items() if is_addressable(leaf)}
        if (
            not isinstance(offsets, Mapping)
            or not offsets
            or not all(isinstance(path, str) for path in offsets)
        ):
            raise SchemaError(f'offsets is a dict such as {{"action": range(16)}}, not {offsets!r}')
        owners: dict[str, str] = {}
        for path in sorted(offsets, key=len):
            keys = [key for key in known if is_under(key, path)] or [
                key for key, leaf in known.items() if is_under(leaf.key, path)
            ]
            if not keys:
                raise SchemaError(
                    f"The steps have no feature {path!r}. Their features are: {', '.join(known)}."
                )
            owners.update(dict.fromkeys(keys, path))
        for key in owners:
            if not is_addressable(known[key]):
                raise SchemaError(f"TFDS does not store where one step's {key!r} ends. Read whole episodes.")
        self.windows = [
            _window(path, wanted, [known[key] for key, owner in owners.items() if owner == path])
            for path, wanted in offsets.items()
        ]


def _window(name: str, wanted: Any, chosen: list[Leaf]) -> _Window:
    has_axis = isinstance(wanted, Iterable)
    try:
        offsets = np.array(
            [operator.index(offset) for offset in (wanted if has_axis else [wanted])], np.int32
        )
    except (TypeError, OverflowError):
        raise SchemaError(
            f"The offsets of {name!r} are a number or a list of numbers, not {wanted!r}"
        ) from None
    return _Window(name, offsets.astype(np.int64), has_axis, chosen)


def _name_of(leaf: Leaf) -> str:
    """Return a feature's path within a step."""
    return "/".join(leaf.path[1:] or leaf.path)


def _keys_of(leaf: Leaf) -> list[str]:
    """List the stored features to read. One step's outermost length is just how many rows it has."""
    keys = [key for key, _ in stored_keys(leaf)]
    return keys[:1] + keys[2:] if len(leaf.outer) > 1 else keys


class StepNode(Node):
    """The steps of the episodes in `rows`, the first of which is the dataset's episode `first`."""

    def __init__(self, index: StepIndex, windows: Windows, rows: range, first: int) -> None:
        self.index, self.windows, self.rows, self.first = index, windows.windows, rows, first
        self.base = int(index.starts[rows.start])
        self.length = int(index.starts[rows.stop]) - self.base

    def _episodes(self, steps: Positions) -> Positions:
        return np.searchsorted(self.index.starts, steps, "right") - 1

    def batch(self, positions: Positions, epoch_seed: EpochSeed) -> Any:
        steps = positions + self.base
        episodes = self._episodes(steps)
        first, last = self.index.starts[episodes], self.index.starts[episodes + 1] - 1
        columns, valid = [], {}
        for window in self.windows:
            wanted = steps[:, None] + window.offsets
            taken = np.clip(wanted, first[:, None], last[:, None])
            if window.has_axis or window.offsets.any():
                valid[window.name] = wanted == taken if window.has_axis else (wanted == taken)[:, 0]
            for leaf in window.leaves:
                column = self._read(leaf, taken.reshape(-1))
                if window.has_axis:
                    size = len(window.offsets)
                    column = grouped(column, np.arange(len(steps) + 1) * size, size)
                columns.append((leaf.path[1:] or leaf.path, column))
        numbers = {"__episode__": episodes - self.rows.start + self.first, "__step__": steps - first}
        return nest(columns) | numbers | ({"__valid__": valid} if valid else {})

    def _read(self, leaf: Leaf, steps: Positions) -> Any:
        feature, repeats = leaf.feature, None
        if feature.encoding != "none":
            distinct, inverse = np.unique(steps, return_inverse=True)
            if len(distinct) < len(steps):
                steps, repeats = distinct, inverse  # Each frame is decoded once.
        episodes = self._episodes(steps)
        stored = [self.index.read(key, episodes, steps, feature.encoding != "none") for key in _keys_of(leaf)]
        try:
            column = decode_leaf(feature, [sequence.length for sequence in leaf.outer[1:]], stored)
        except SchemaMismatch as mismatch:
            table, episode = self.index.table, int(episodes[mismatch.args[0]])
            step = steps[mismatch.args[0]] - self.index.starts[episode]
            raise mismatch_error(f"{table.describe(episode)}, step {step}", leaf, mismatch.args[1]) from None
        return column if repeats is None else column[repeats]

    def extents(self, positions: Positions, steps: Positions, epoch: int) -> Iterator[tuple[Table, Extents]]:
        own = positions + self.base
        episodes = self._episodes(own)
        first, last = self.index.starts[episodes], self.index.starts[episodes + 1] - 1
        for window in self.windows:
            taken = np.clip(own[:, None] + window.offsets, first[:, None], last[:, None])
            distinct, seen_at = np.unique(taken, return_index=True)
            owners = seen_at // max(1, len(window.offsets))
            for key in (key for leaf in window.leaves for key in _keys_of(leaf)):
                extents = self.index.extents(key, episodes[owners], distinct)
                extents["step"] = steps[owners]
                yield self.index.table, extents

    def origins(self, position: int) -> list[tuple[str, str]]:
        episode = int(self._episodes(np.array([position + self.base]))[0])
        path, record = self.index.table.origin(episode)
        return [(path, f"step {position + self.base - self.index.starts[episode]} of {record}")]

    def holds_list(self, name: str) -> bool:
        return any(
            _name_of(leaf) == name and (window.has_axis or len(leaf.outer) > 1)
            for window in self.windows
            for leaf in window.leaves
        )

    def undecoded(self, names: set[str]) -> Node:
        def stored(leaf: Leaf) -> Leaf:
            return replace(leaf, feature=as_image_file(leaf.feature)) if _name_of(leaf) in names else leaf

        node = copy.copy(self)
        node.windows = [window._replace(leaves=list(map(stored, window.leaves))) for window in self.windows]
        return node

    def sample_bytes(self) -> int:
        return max(1, self.index.table.stored_bytes // max(1, int(self.index.starts[-1])))

    def samples(self, positions: Positions, epoch_seed: EpochSeed) -> Iterable[Any]:
        return split_rows(self.batch(positions, epoch_seed), len(positions))

    def raw(self, position: int) -> bytes:
        raise SchemaError("A step is part of a record. Read its episode's bytes from the TFDSDataset.")

    def keys(self, positions: Positions) -> list[str]:
        raise SchemaError("Steps have no keys. Each sample has its __episode__ and __step__.")

    def find(self, keys: list[Any]) -> Positions:
        raise SchemaError("Steps have no keys. Each sample has its __episode__ and __step__.")

    def tables(self) -> list[Table]:
        return [self.index.table]

    def identity(self) -> str:
        return digest("steps", self.index.table.content, self.rows.start, self.rows.stop)
