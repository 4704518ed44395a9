"""What the two readers by key have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast

import numpy as np

from tfd._features.schemaless import Features
from tfd._read.notices import report_repeats
from tfd._read.tables import RecordTable, TarTable
from tfd._read.views.batches import batches_for
from tfd._storage.damage import Skipped
from tfd._util.checks import check_choice
from tfd._util.resources import Closing
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from tfd._read.views.node import Positions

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


def find_every(keys: Iterable[Key], find: Callable[[list[Key]], Positions]) -> Positions:
    """Return the keys' positions. KeyError names the first that is missing."""
    if isinstance(keys, (str, bytes)):
        raise TypeError(f"expected a list of keys: write [{keys!r}]")
    listed = keys.tolist() if isinstance(keys, np.ndarray) else list(keys)
    found = find(listed)
    if len(found) and found.min() < 0:
        raise KeyError(listed[int(found.argmin())])
    return found


class KeyedReader(Closing, Generic[_Record]):
    """Reads records by key. Safe in many threads and across `fork`, and picklable."""

    def __init__(self, table: RecordTable | TarTable, on_duplicate: OnDuplicate) -> None:
        self._on_duplicate = duplicate_policy(on_duplicate)
        self._table = table
        self._check_keys()

    def _check_keys(self) -> None:
        if self._on_duplicate != "last":
            report_repeats(self._table, self._on_duplicate)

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
        return self._table.reader.find(key) >= 0

    __contains__ = contains_key

    def get_batch(
        self, keys: Iterable[Key], features: Features = None, *, copy: bool = True
    ) -> dict[str, Any]:
        """Read some records together, as a dict of columns in the order of `keys`.

        Args:
            keys: A list or array of keys.
            features: A dict of specs; or a list of the names to read; or None for every feature.
            copy: False gives bytes values as read-only memoryviews.

        Raises:
            KeyError: A key is missing.
            SchemaError: A record does not fit `features`.
        """
        table = self._table
        batches = batches_for(table, features, copy)
        listed = keys if isinstance(keys, (str, bytes, np.ndarray)) else list(keys)
        while True:
            content = table.content
            positions = find_every(listed, table.find_all)
            try:
                columns = batches.columns(positions)
            except (IndexError, SchemaError):
                if table.content == content:
                    raise
            # Otherwise the index was rebuilt for changed files meanwhile, and the positions meant others.
            if table.content == content:
                return columns

    def __getitem__(self, key: Key) -> _Record:
        record = self.get_record(key)
        if record is None:
            raise KeyError(key)
        return record

    def __len__(self) -> int:
        return self._table.counts["distinct"]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self._table), _KEYS_AT_ONCE):
            yield from self._table.distinct_keys(start, start + _KEYS_AT_ONCE)

    def keys(self) -> KeysView[str]:
        """Return a lazy view of the keys, in order of first appearance."""
        return KeysView(self.index)

    def get_keys(self) -> list[str]:
        """Return all the keys, in order of first appearance."""
        return list(self)

    def get_stats(self) -> dict[str, Any]:
        """Return the counts of keys and files, the keys by file name, and the index's path."""
        per_file: dict[str, int] = {}
        for path, count in zip(self._table.request.paths, self._table.keys_per_file(), strict=True):
            if count:
                name = path.name
                per_file[name] = per_file.get(name, 0) + count
        return {
            "total_records": len(self),
            "total_files": len(self._table.request.paths),
            "records_per_file": per_file,
            "index_file": self.index_file,
        }

    def rebuild_index(self) -> None:
        """Scan every file again, and replace the index."""
        self._table.open(force=True)
        self._check_keys()

    def close(self) -> None:
        """Release all files and mappings. Reads under way finish first; a later read opens them again."""
        self._table.close()

    def __repr__(self) -> str:
        files = len(self._table.request.paths)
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
