"""Tar (WebDataset) samples by key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tfd._features.arrays import from_npy, from_raw
from tfd._formats import TAR
from tfd._formats.tar.listing import KeyRule
from tfd._index.config import Build, IndexConfig
from tfd._inputs.resolve import Inputs, Source
from tfd._keyed import DEFAULT_ON_DUPLICATE, Key, KeyedReader, OnDuplicate, array_error
from tfd._read.table import Access, IoMode
from tfd._read.tables import TarTable
from tfd._storage.damage import OnCorrupt
from tfd._storage.locate import PathLike

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

__all__ = ["TarRandomAccess"]


class TarRandomAccess(KeyedReader[dict[str, bytes]]):
    """Reads the samples of tar files by key: `a/b.jpg` and `a/b.json` are the key `a/b`, with two features.

    Tar has no checksum on its data. Each read checks the member's headers, whatever `verify` is.

    Args:
        tar_path: A file, folder, pattern, or a list of them.
        key_rule: Whether a name splits at its "last_dot", or at its base name's "first_dot".

    The other arguments are those of `TFRecordRandomAccess`.
    """

    _table: TarTable

    def __init__(
        self,
        tar_path: Inputs,
        index_file: PathLike | None = None,
        progress_interval: int = 1024,
        max_workers: int | None = None,
        use_multiprocessing: bool = True,
        file_pool_size: int = 20,
        *,
        key_rule: KeyRule = "last_dot",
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
        self.progress_interval = progress_interval
        self.max_workers = max_workers
        source = Source(tar_path, TAR, fs, storage_options)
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
        access = Access(io, verify, file_pool_size, pinned=False, key_rule=key_rule or "last_dot")
        super().__init__(source, TarTable(config, access), sort, on_duplicate)

    @property
    def tar_files(self) -> list[str]:
        """The files in the order of the index, as absolute paths."""
        return list(self._table.config.texts)

    def get_record(self, key: Key) -> dict[str, bytes] | None:
        """Return the sample as {extension: bytes}, or None if there is no such key."""
        table = self._table
        return table.reader.sample(key)

    def get_feature(self, key: Key, feature_name: str) -> bytes | None:
        """One member's bytes, or None if the key or the extension is absent."""
        table = self._table
        return table.reader.feature(key, feature_name)

    def get_feature_list(self, key: Key, feature_name: str) -> list[bytes] | None:
        """`get_feature` as a list of one."""
        value = self.get_feature(key, feature_name)
        return None if value is None else [value]

    def get_array(self, key: Key, feature_name: str, dtype: DTypeLike | None = None) -> NDArray[Any] | None:
        """Return a member as an array, or None if the key or the extension is absent.

        Args:
            key: The sample's key.
            feature_name: The member's extension. One that ends in "npy" is loaded as NumPy saved it.
            dtype: A `.npy` array is cast to this. Other bytes are read as values of it, by default uint8.

        Raises:
            SchemaError: The member is not such an array.
        """
        table = self._table
        if (data := table.reader.feature(key, feature_name)) is None:
            return None
        try:
            if feature_name[-3:] != "npy":
                return from_raw(data, "u1" if dtype is None else dtype)
            array = from_npy(data)
        except ValueError as error:
            raise array_error(table, key, feature_name, error) from None
        return array if dtype is None else array.astype(dtype, copy=False)
