"""TFRecord records by key."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tfd import _core
from tfd._features.arrays import from_raw
from tfd._formats import TFRECORD
from tfd._index.config import Build, IndexConfig
from tfd._inputs.resolve import Inputs, Source
from tfd._keyed import DEFAULT_ON_DUPLICATE, Key, KeyedReader, OnDuplicate, array_error
from tfd._read.table import Access, IoMode
from tfd._read.tables import RecordTable
from tfd._storage.damage import OnCorrupt
from tfd._storage.locate import PathLike
from tfd._util.imports import import_late
from tfd._util.messages import warn
from tfd.errors import SchemaError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

    from tfd.pb2 import Example

__all__ = ["TFRecordRandomAccess"]


@functools.cache
def _protobuf() -> tuple[type[Example], type[Exception]]:
    return import_late("tfd.pb2").Example, import_late("google.protobuf.message").DecodeError


def _list_error(table: RecordTable, position: int, name: str) -> SchemaError:
    return SchemaError(
        f"{table.describe(position)}: {name!r} is one of a SequenceExample's feature lists, not a feature. "
        f"Read it with get_batch([key], [{name!r}])."
    )


class TFRecordRandomAccess(KeyedReader["Example"]):
    """Reads the records of TFRecord files by key, through an index that is built or loaded here.

    Args:
        tfrecord_path: A file, folder, pattern, or a list of them.
        key_feature_name: The feature whose first value is a record's key. Keys are returned as `str`. Bytes
            that are not UTF-8 appear as lone surrogates, as in file names. A float key is the `repr` of the
            stored float32, and passing the number finds it.
        index_file: Where the index is kept. By default it lies beside the data.
        progress_interval: Accepted for tfd-utils' sake. Progress is a bar on the terminal.
        max_workers: The threads that build the index. By default one for each CPU on a local disk, and
            elsewhere twice that and at least 32.
        use_multiprocessing: False builds the index on one thread.
        file_pool_size: The most descriptors to keep open.
        use_pread: Read by `pread`, and open the files now so that forked workers inherit them.
        eager_open_workers: The threads that open them.
        io: "mmap", "pread" or "auto", as for `Dataset`.
        verify: Check both CRCs at every read.
        build: "never" raises StaleIndexError instead of building an index.
        check_fresh: False does not check the files for changes when opening.
        on_corrupt: "skip" leaves damaged records out of the index, with a warning.
        on_duplicate: A repeated key's last record wins, with a warning unless you pass "last". "error"
            refuses it.
        sort: False keeps a list's order instead of sorting the files, so the last listed file wins a key.
        fs: An fsspec file system that the inputs are on.
        storage_options: What fsspec needs to open the inputs' URLs.

    Raises:
        SchemaError: A record has no key. The other errors are those of `Dataset`.
    """

    _table: RecordTable

    def __init__(
        self,
        tfrecord_path: Inputs,
        key_feature_name: str = "key",
        index_file: PathLike | None = None,
        progress_interval: int = 1024,
        max_workers: int | None = None,
        use_multiprocessing: bool = True,
        file_pool_size: int = 100,
        use_pread: bool = False,
        eager_open_workers: int = 64,
        *,
        io: IoMode = "auto",
        verify: bool = True,
        build: Build = "auto",
        check_fresh: bool = True,
        on_corrupt: OnCorrupt = "raise",
        on_duplicate: OnDuplicate = DEFAULT_ON_DUPLICATE,
        sort: bool = True,
        fs: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(key_feature_name, str):
            raise TypeError(f"key_feature_name is a str, not {type(key_feature_name).__name__}")
        self.key_feature_name = key_feature_name
        self.progress_interval = progress_interval
        self.max_workers = max_workers
        self.use_pread = use_pread
        source = Source(tfrecord_path, TFRECORD, fs, storage_options)
        self._eager_open_workers = eager_open_workers
        config = IndexConfig.of(
            source.resolve(check_fresh),
            index_file=index_file,
            sort=sort,
            build=build,
            check_fresh=check_fresh,
            on_corrupt=on_corrupt,
            workers=max_workers if use_multiprocessing else 1,
        )
        self.use_multiprocessing = use_multiprocessing and len(config.paths) > 1
        io = "pread" if use_pread and io == "auto" else io
        access = Access(io, verify, None if use_pread else file_pool_size, pinned=False)
        table = RecordTable(replace(config, key=key_feature_name), access)
        super().__init__(source, table, sort, on_duplicate)

    def _adopt(self, table: RecordTable) -> None:
        if lacking := len(table) - table.counts["keyed"]:
            advice = "Name the key with key_feature_name= or --key, or read by position with tfd.Dataset."
            error = table.missing_key_error(table.first_without_key(), advice)
            if table.config.on_corrupt == "raise" or not table.counts["keyed"]:
                raise error
            warn(f"Skipped {lacking} records without a key. {error}")
        super()._adopt(table)
        if self.use_pread:
            table.open_files(self._eager_open_workers)

    @property
    def tfrecord_files(self) -> list[str]:
        """The files in the order of the index, as absolute paths."""
        return list(self._table.config.texts)

    def get_raw(self, key: Key) -> bytes | None:
        """Return the record's bytes, or None if there is no such key."""
        table = self._table
        return table.reader.raw(key)

    def get_record(self, key: Key) -> Example | None:
        """Return the record as an Example message, or None if there is no such key."""
        table = self._table
        payload = table.reader.raw(key)
        if payload is None:
            return None
        message, malformed = _protobuf()
        try:
            return message.FromString(payload)
        except malformed as error:
            raise table.not_an_example(table.reader.find(key)) from error

    def get_feature(self, key: Key, feature_name: str) -> Any:
        """Return a feature's first value (bytes, int or float), or None if there is no such key or value."""
        table = self._table
        try:
            return table.reader.feature(key, feature_name)
        except _core.InFeatureLists as found:
            raise _list_error(table, found.args[0], feature_name) from None

    def get_feature_list(self, key: Key, feature_name: str) -> list[Any] | None:
        """Return a feature's values, or None if the key or feature is absent or the feature is empty."""
        table = self._table
        try:
            return table.reader.feature_list(key, feature_name)
        except _core.InFeatureLists as found:
            raise _list_error(table, found.args[0], feature_name) from None

    def get_array(self, key: Key, feature_name: str, dtype: DTypeLike | None = None) -> NDArray[Any] | None:
        """Return a feature's values as a flat array, or None if the key or the feature is absent.

        Args:
            key: The record's key.
            feature_name: Its feature, which gives float32, int64, or an object array of bytes.
            dtype: Numbers are cast to this. Bytes are read as values of it, as by `np.frombuffer`.

        Raises:
            SchemaError: The bytes are not a whole number of values.
        """
        table = self._table
        try:
            values = table.reader.array(key, feature_name)
        except _core.InFeatureLists as found:
            raise _list_error(table, found.args[0], feature_name) from None
        if dtype is None or values is None:
            return values
        if values.dtype != object:
            return values.astype(dtype, copy=False)
        try:
            return from_raw(b"".join(values), dtype)
        except ValueError as error:
            raise array_error(table, key, feature_name, error) from None
