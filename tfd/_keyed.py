"""What the two readers by key have in common."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, KeysView, Mapping
from dataclasses import replace
from typing import Any, Generic, Literal, TypeVar, cast

import numpy as np

from tfd._features.columns import in_shape
from tfd._features.schemaless import Features
from tfd._inputs.resolve import Source
from tfd._read.keys import OnMissing, flatten_keys, with_absent_rows
from tfd._read.table import Table
from tfd._storage.damage import Skipped
from tfd._util.checks import check_choice
from tfd._util.resources import Closing
from tfd.errors import SchemaError

Key = str | bytes | int | float
OnDuplicate = Literal["last", "error"]


class _Default(str):
    """An option's default value, which can be told from the same value passed by the caller."""


DEFAULT_ON_DUPLICATE = cast("OnDuplicate", _Default("last"))

_Record = TypeVar("_Record")
_KEYS_AT_ONCE = 4096


def duplicate_policy(on_duplicate: OnDuplicate) -> str:
    """Return the checked option, or "warn" if the caller did not choose."""
    check_choice("on_duplicate", on_duplicate, "last", "error")
    return "warn" if isinstance(on_duplicate, _Default) else on_duplicate


def _versions(table: Table) -> dict[str, int]:
    return {path.text: path.info.version for path in table.config.paths if path.info}


def array_error(table: Table, key: object, name: str, error: ValueError) -> SchemaError:
    where = table.describe(table.reader.find(key))
    return SchemaError(f"{where}: {name!r} is no such array: {error}. Read its bytes with get_feature.")


class KeyedReader(Closing, Generic[_Record]):
    """Reads records by key. Safe in many threads and across `fork`, and picklable.

    `refresh` replaces `_table`, so a method reads that once, and holds on to it while it uses its reader.
    """

    _table: Table

    def __init__(self, source: Source, table: Table, sort: bool, on_duplicate: OnDuplicate) -> None:
        self._source, self._sort, self._on_duplicate = source, sort, duplicate_policy(on_duplicate)
        self._adopt(table)
        self._table, self._seen = table, _versions(table)

    def _adopt(self, table: Any) -> None:
        """Check a new table, and make it ready for use."""
        table.report_notes(self._on_duplicate)
        if self._on_duplicate != "last":
            table.report_repeats(self._on_duplicate)

    def get_record(self, key: Key) -> _Record | None:
        raise NotImplementedError

    @property
    def index_file(self) -> str:
        """Where the index in use is."""
        return self._table.index_file

    @property
    def index(self) -> Mapping[str, dict[str, Any]]:
        """A read-only mapping from each key to where its record is. Entries are made on demand."""
        return _IndexView(self)

    @property
    def skipped(self) -> Skipped:
        """The damage that `on_corrupt="skip"` left out of the index."""
        return self._table.skipped

    def contains_key(self, key: Key) -> bool:
        """Return whether a record has this key. Reads only the index."""
        table = self._table
        return table.reader.find(key) >= 0

    __contains__ = contains_key

    def get_batch(
        self, keys: Any, features: Features = None, *, copy: bool = True, on_missing: OnMissing = "raise"
    ) -> dict[str, Any]:
        """Read some records together, as a dict of columns whose first dimensions are those of `keys`.

        Args:
            keys: A list, nested lists, an array, a tensor or an Arrow array.
            features: A dict of specs; or a list of the names to read; or None for every feature.
            copy: False gives bytes values as read-only memoryviews.
            on_missing: "mask" adds the column "__mask__", which is false for a key that is absent. Its row
                has the spec's defaults, or else zeros, `b""` or no values.

        Raises:
            KeyError: A key is missing.
            SchemaError: A record does not fit `features`.
        """
        table = self._table
        batches = table.batches(features, copy)
        listed, shape = flatten_keys(keys)
        if on_missing == "raise":
            columns = batches.columns(listed)
        else:
            check_choice("on_missing", on_missing, "raise", "mask")
            found = table.find_all(listed) >= 0
            if found.any() or isinstance(features, Mapping) or not len(table):
                columns = batches.columns(list(itertools.compress(listed, found.tolist())))
            else:  # Without a spec, only a record can tell the columns' names and types.
                try:
                    columns = {
                        name: rows[:0] for name, rows in batches.columns(np.zeros(1, np.int64)).items()
                    }
                except SchemaError:  # It lacks one of them, but nobody asked for it.
                    columns = batches.columns([])
            columns = with_absent_rows(columns, found, batches.defaults(), batches.paddings())
        return columns if len(shape) == 1 else {name: in_shape(rows, shape) for name, rows in columns.items()}

    def __getitem__(self, key: Key) -> _Record:
        record = self.get_record(key)
        if record is None:
            raise KeyError(key)
        return record

    def __len__(self) -> int:
        return self._table.counts["distinct"]

    def __iter__(self) -> Iterator[str]:
        table = self._table
        for start in range(0, len(table), _KEYS_AT_ONCE):
            yield from table.distinct_keys(start, start + _KEYS_AT_ONCE)

    def keys(self) -> KeysView[str]:
        """Return a lazy view of the keys, in order of first appearance."""
        return KeysView(self.index)

    def get_keys(self) -> list[str]:
        """Return all the keys, in order of first appearance."""
        return list(self)

    def get_stats(self) -> dict[str, Any]:
        """Return the counts of keys and files, the keys by file name, and the index's path."""
        table, per_file = self._table, dict[str, int]()
        for path, count in zip(table.config.paths, table.keys_per_file(), strict=True):
            if count:
                name = path.name
                per_file[name] = per_file.get(name, 0) + count
        return {
            "total_records": table.counts["distinct"],
            "total_files": len(table.config.paths),
            "records_per_file": per_file,
            "index_file": table.index_file,
        }

    def refresh(self) -> bool:
        """List the inputs again, index the new and changed files, and return whether anything changed.

        Other threads can read meanwhile: each call sees the old version or the new one, whole. Another
        process's copy of this reader keeps its version until it is refreshed there. After an error, which
        is one that opening would give, the old version stays.
        """
        return self._reopen(force=False)

    def rebuild_index(self) -> None:
        """List the inputs again, scan every file, and replace the index."""
        self._reopen(force=True)

    def _reopen(self, force: bool) -> bool:
        first = old = self._table
        while True:
            config = old.config.for_files(self._source.resolve(check_content=True), self._sort)
            # A rewritten file may keep its size, head and tail, which is all that an open checks.
            seen = self._seen
            checked = replace(config, check_fresh=True, seen=seen if config.build == "auto" else None)
            new = type(old)(checked, old.access, force=force)
            new.config, versions = config, _versions(new)
            is_same = (new.content, config.paths) == (old.content, old.config.paths)
            if not force and is_same and versions == versions | seen:
                self._seen = versions
                return old is not first
            self._adopt(new)
            if self._table is old:
                self._table, self._seen = new, versions
                return True
            old = self._table  # Another thread was quicker, and may have listed the inputs later.

    def close(self) -> None:
        """Release all files and mappings. Reads under way finish first; a later read opens them again."""
        self._table.close()

    def __repr__(self) -> str:
        files = len(self._table.config.paths)
        return f"<{type(self).__name__}: {len(self)} keys in {files} file{'s' if files > 1 else ''}>"


class _IndexView(Mapping[str, dict[str, Any]]):
    def __init__(self, reader: KeyedReader[Any]) -> None:
        self._reader = reader

    def __getitem__(self, key: Key) -> dict[str, Any]:
        table = self._reader._table
        position = table.reader.find(key)
        if position < 0:
            raise KeyError(key)
        return table.entry(position)

    def __contains__(self, key: Any) -> bool:
        return key in self._reader

    def __iter__(self) -> Iterator[str]:
        return iter(self._reader)

    def __len__(self) -> int:
        return len(self._reader)
