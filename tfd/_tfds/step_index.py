"""Where each step's values lie in its episode's record, with CRCs. See docs/internals/index-format.md."""

from __future__ import annotations

import copy
import json
import shlex
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._features.parser import Parser
from tfd._features.ragged import offsets_of, unchecked_ragged
from tfd._features.specs import KINDS, VarLenFeature
from tfd._index.companion import Companion
from tfd._index.container import ContainerWriter
from tfd._index.stamps import Stamp, current_stamps, opened_stamps
from tfd._read.columns.building import prefetch
from tfd._read.columns.reading import Query, Rows, binary, measured
from tfd._read.table import Table, recovering
from tfd._read.tables import RecordTable
from tfd._tfds.decoding import mismatch_error
from tfd._tfds.leaf_decoding import Stored, is_dynamic, item_size, stored_keys
from tfd._tfds.schema import Leaf, Schema, leaves
from tfd._util.machine import cpu_count
from tfd._util.progress import Progress
from tfd._util.threads import ordered_map
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._read.views.view import Positions

VERSION = 1

_GAP = 4 << 10  # A column reads through gaps up to this size, so that tiny episodes share requests.


def is_addressable(leaf: Leaf) -> bool:
    """Return whether a step's share of the feature's values can be worked out."""
    return leaf.feature.encoding != "stored" and bool(item_size(leaf.feature))


def step_leaves(schema: Schema, name: str | None) -> list[Leaf]:
    """List the features that the index of the steps called `name` covers."""
    return [leaf for leaf in leaves(schema) if leaf.path[:1] == (name,) and is_addressable(leaf)]


class StepIndex:
    """Covers every addressable feature of the steps called `name`, whichever are read."""

    def __init__(self, table: RecordTable, schema: Schema, name: str) -> None:
        self.table, self._leaves = table, step_leaves(schema, name)
        self._dtypes = {key: dtype for leaf in self._leaves for key, dtype in stored_keys(leaf)}
        self._columns = {key: column for column, key in enumerate(self._dtypes)}
        self._open()

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_file", "_frames", "starts")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def _companion(self) -> Companion:
        sizes = [(leaf.key, item_size(leaf.feature), len(leaf.outer)) for leaf in self._leaves]
        recipe = json.dumps([VERSION, list(self._dtypes.items()), sizes])
        config = self.table.config
        advice = f"Build it with: tfd prebuild {shlex.quote(config.root)}"
        return Companion(config, self.table.index, "steps", recipe, self._write, lambda: advice)

    def publish(self) -> None:
        (companion := self._companion()).publish(companion.open(verify=True))

    def _open(self, verify: bool = False) -> None:
        try:
            self._file = self._companion().open(verify)
            self._frames = _core.Frames(self._file.map, self._file.span("frames"), len(self._columns))
            # Where each episode's steps start, then the total.
            self.starts: Positions = self._file.array("episodes", "<i8", 0, len(self.table) + 1).copy()
        except _core.IndexFault:
            if verify:
                raise
            self._open(verify=True)

    def read(
        self, key: str, episodes: Positions, steps: Positions, views: bool, reads: _core.BatchReads | None
    ) -> Stored:
        """Read one stored key's values at some steps, numbered through all episodes."""

        @recovering
        def read(table: RecordTable) -> Stored:
            column, kind = self._columns[key], KINDS[self._dtypes[key]]
            try:
                return Stored(
                    *self._frames.read(table.reader.itself(), episodes, steps, column, kind, not views, reads)
                )
            except _core.IndexFault:
                self._open(verify=True)
                raise

        return read(self.table)

    def extents(self, key: str, episodes: Positions, steps: Positions) -> NDArray[Any]:
        """Return what `read` would read."""
        return self._frames.extents(self.table.reader.itself(), episodes, steps, self._columns[key])

    def scan(self, _: Table, queries: list[Query], positions: Positions) -> Callable[[Query], Rows]:
        """Fetch only these stored keys' values of consecutive episodes, for their columns."""
        table, starts = self.table, self.starts[positions[0] : positions[-1] + 2]
        episodes, steps = positions.repeat(np.diff(starts)), np.arange(starts[0], starts[-1])
        costs = table.costs()._replace(gaps=np.minimum(table.costs().gaps, _GAP))
        reads = prefetch(table, [self.extents(query.name, episodes, steps) for query in queries], costs)

        def answer(query: Query) -> Rows:
            values, bounds = self.read(query.name, episodes, steps, False, reads)
            ragged = unchecked_ragged(
                binary(values) if values.dtype == object else values, bounds[starts - starts[0]]
            )
            return measured(
                Rows(ragged, positions[:0]), query, lambda row: table.describe(int(positions[row]))
            )

        return answer

    def _write(self, out: ContainerWriter) -> list[Stamp]:
        stamps = current_stamps(self.table.config.paths)
        # The table may hold a file open that has been replaced.
        table = self.table if stamps == opened_stamps(self.table.config.paths) else copy.copy(self.table)
        counts: list[int] = []
        # Only the row lengths are parsed here; the kernel counts the other values where they lie.
        parser = Parser(
            {key: VarLenFeature("int64") for key in self._dtypes if "/ragged_row_lengths_" in key}
        )

        def episode(position: int) -> NDArray[Any]:
            record = table.reader.raw_at(position)
            progress.add(len(record))
            return self._frames_of(record, parser, lambda _: table.describe(position))

        def rows() -> Iterator[NDArray[Any]]:
            threads = table.config.workers or cpu_count()
            for frames in ordered_map(episode, range(len(table)), threads, 2 * threads):
                counts.append(len(frames))
                yield frames.reshape(-1)

        with Progress("indexing steps", table.stored_bytes) as progress:
            out.add("frames", rows())
        out.add("episodes", [offsets_of(counts)])
        return stamps

    def _frames_of(self, record: bytes, parser: Parser, locate: Callable[[int], str]) -> NDArray[Any]:
        batch = _core.Batch([record])
        lengths = {key: nested.values for key, nested in parser.parse(batch, locate).items()}
        found = _core.survey(batch, False)
        columns: list[NDArray[Any]] = []
        for leaf in self._leaves:
            keys = [key for key, _ in stored_keys(leaf)]
            size, depth = item_size(leaf.feature) or 1, len(leaf.outer)
            count = len(lengths[keys[1]]) if depth > 1 else found.get(keys[0], ([], 0, 0, 0))[3] // size
            if columns and count != len(columns[0]):
                raise mismatch_error(
                    locate(0), leaf, f"it has {count} steps, and others have {len(columns[0])}"
                )
            try:
                bounds = [np.arange(count + 1)]
                for key in keys[1:depth]:
                    bounds.append(offsets_of(lengths[key])[bounds[-1]])
                items = bounds.pop()
                bounds = [items * size, *bounds] + [items * len(leaf.feature.shape)] * is_dynamic(
                    leaf.feature
                )
                for key, ends in zip(keys, bounds, strict=True):
                    columns.append(_core.locate_frames(record, key.encode(), KINDS[self._dtypes[key]], ends))
            except (ValueError, IndexError) as error:
                raise mismatch_error(
                    locate(0), leaf, f"its values do not divide into steps ({error})"
                ) from None
        if not columns:
            raise SchemaError("The steps have no feature of a fixed size, so they cannot be told apart.")
        return np.stack(columns, axis=1)
