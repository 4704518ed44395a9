"""The leaves: a dataset's own files."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.schemaless import Features
from tfd._read.notices import missing_key_error, report_repeats, report_tar_notes
from tfd._read.table import FAULTS, Source
from tfd._read.views.batches import batches_for
from tfd._read.views.node import Draw, Node, digest
from tfd._read.views.selection import Runs
from tfd.errors import InputError, SchemaError

if TYPE_CHECKING:
    from tfd._read.views.node import Positions

_NAME_A_KEY = "Name the key feature with key=."
_KEYS_AT_ONCE = 1 << 14


class FileNode(Node):
    """The rows of an index, in its order. `key` is the Dataset's argument."""

    def __init__(
        self, source: Source, key: str | None, features: Features, copy: bool, on_duplicate: str = "warn"
    ) -> None:
        self.source = source
        self.batches = batches_for(source, features, copy)
        self.length = source.counts["rows"]
        self._keyed = key is not None
        self._repeats_reported = on_duplicate != "warn"
        if on_duplicate == "error":
            source.attempt(lambda: report_repeats(source, on_duplicate))
        if key is not None and self.length and source.attempt(lambda: source.table.key(0)) is None:
            if key == "auto":
                self._keyed = False
            elif not source.counts["keyed"]:
                raise source.attempt(lambda: missing_key_error(source, 0, _NAME_A_KEY))

    def samples(self, positions: Positions, draw: Draw) -> Iterable[Any]:
        return self.batches.samples(self.source, positions)

    def batch(self, positions: Positions, draw: Draw) -> Any:
        return self.batches.columns(self.source, positions)

    def raw(self, position: int) -> bytes:
        try:
            return self.source.records.raw_at(position)
        except FAULTS as fault:
            self.source.recover(fault)
        return self.raw(position)

    def _require_keys(self) -> None:
        source = self.source
        if self._keyed:
            return
        if source.request.key is None:
            other = source.index.key
            indexed = "" if other is None else f" Its index was built for key={other!r}."
            raise SchemaError(f"This dataset was opened without a key (key=None).{indexed} {_NAME_A_KEY}")
        raise source.attempt(lambda: missing_key_error(source, 0, _NAME_A_KEY))

    def key(self, position: int) -> str:
        source = self.source
        self._require_keys()
        key = source.attempt(lambda: source.table.key(position))
        if key is None:
            raise source.attempt(lambda: missing_key_error(source, position, "Read it by position."))
        return key

    def keys(self, positions: Positions) -> list[str]:
        self._require_keys()
        keys = self.source.attempt(lambda: self.source.table.keys(positions))
        return [self.key(int(positions[i])) if key is None else key for i, key in enumerate(keys)]

    def paths(self, position: int) -> list[str]:
        source = self.source
        return [source.request.paths[source.attempt(lambda: source.table.place(position))[0]]]

    def will_need(self, positions: Positions) -> None:
        source = self.source
        source.attempt(lambda: (source.samples if source.prefix else source.records).will_need(positions))

    def identity(self) -> str:
        return digest(self.source.content, self.length)

    def paddings(self) -> dict[str, Any]:
        return self.batches.paddings()

    def find(self, keys: list[Any]) -> Positions:
        source = self.source
        self._require_keys()
        if not self._repeats_reported:
            self._repeats_reported = True
            source.attempt(lambda: report_repeats(source, "warn"))
        return source.attempt(lambda: source.table.find_all(keys))

    def sources(self) -> list[Source]:
        return [self.source]


class TarNode(FileNode):
    def __init__(self, source: Source, features: Features, copy: bool, on_duplicate: str) -> None:
        super().__init__(source, "auto", features, copy, on_duplicate)
        self._plain = features is None and copy
        source.attempt(lambda: report_tar_notes(source, on_duplicate))

    def raw(self, position: int) -> bytes:
        raise InputError("raw() reads TFRecord files. A tar sample is several files: read it with ds[i].")

    def sample(self, position: int, draw: Draw) -> Any:
        if not self._plain:
            return super().sample(position, draw)
        try:
            return self.source.samples.sample_at(position)
        except FAULTS as fault:
            self.source.recover(fault)
        return self.sample(position, draw)


class _Reordered(Runs):
    """An index's files in another order. A repeated key's last record in this order wins."""

    parent: FileNode
    _winners: Positions | None = None

    def locate(self, find_in: Callable[[Node], Positions]) -> Positions:
        found = find_in(self.parent)
        positions = np.where(found < 0, -1, self.inverse(found))
        if not self.parent.repeats_keys():
            return positions
        if self._winners is None:
            self._winners = self.parent.source.attempt(self._find_winners)
        rows, winners = self._winners
        at = np.searchsorted(rows, found, "right") - 1
        return np.where(rows[at] == found, np.maximum(positions, winners[at]), positions)

    def _find_winners(self) -> Positions:
        """For each record that the index hides, in columns and sorted: the row it gives, and our position."""
        table, pairs = self.parent.source.table, []
        for start in range(0, self.parent.length, _KEYS_AT_ONCE):
            rows = np.arange(start, min(self.parent.length, start + _KEYS_AT_ONCE), dtype=np.int64)
            keys = table.keys(rows)
            rows = rows[[key is not None for key in keys]]
            found = table.find_all([key for key in keys if key is not None])
            pairs.append(np.stack([found, self.inverse(rows)])[:, found != rows])
        shadowed = np.concatenate(pairs, axis=1)
        return shadowed[:, np.lexsort(shadowed[::-1])]


def in_order_of(node: FileNode, paths: list[str]) -> Node:
    """The node's records with its files in the order given, where the index has them sorted."""
    source = node.source
    if tuple(paths) == source.request.paths:
        return node
    numbers = {path: number for number, path in enumerate(source.request.paths)}
    order = [numbers[path] for path in paths]
    starts = source.attempt(lambda: source.index.starts(source.prefix + "rows"))
    return _Reordered(node, starts[order], np.diff(starts)[order])
