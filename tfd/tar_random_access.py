"""Tar (WebDataset) samples by key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfd._formats.tar.listing import KeyRule
from tfd._index.request import Build, Request
from tfd._inputs.resolve import Inputs, resolve
from tfd._keyed import DEFAULT_ON_DUPLICATE, Key, KeyedReader, OnDuplicate
from tfd._read.notices import report_tar_notes
from tfd._read.table import Access, IoMode
from tfd._read.tables import TarTable
from tfd._storage.damage import OnCorrupt
from tfd._storage.locate import PathLike

__all__ = ["TarRandomAccess"]


class TarRandomAccess(KeyedReader[dict[str, bytes]]):
    """Reads the samples of tar files by key: `a/b.jpg` and `a/b.json` are the key `a/b`, with two features.

    Tar has no checksum on its data. Each read checks the member's headers, whatever `verify` is.

    Args:
        tar_path: A file, folder, pattern, or a list of them. The files are sorted.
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
        fs: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.progress_interval = progress_interval
        self.max_workers = max_workers
        self.use_multiprocessing = use_multiprocessing
        request = Request.of(
            resolve(tar_path, "tar", check_content=check_fresh, fs=fs, storage_options=storage_options),
            index_file=index_file,
            build=build,
            check_fresh=check_fresh,
            on_corrupt=on_corrupt,
            workers=max_workers if use_multiprocessing else 1,
        )
        access = Access(io, verify, file_pool_size, pinned=False, key_rule=key_rule or "last_dot")
        super().__init__(TarTable(request, access), on_duplicate)

    def _check_keys(self) -> None:
        report_tar_notes(self._table, self._on_duplicate)
        super()._check_keys()

    @property
    def tar_files(self) -> list[str]:
        """The files, sorted, as absolute paths."""
        return list(self._table.request.texts)

    def get_record(self, key: Key) -> dict[str, bytes] | None:
        """Return the sample as {extension: bytes}, or None if there is no such key."""
        return self._table.reader.sample(key)

    def get_feature(self, key: Key, feature_name: str) -> bytes | None:
        """One member's bytes, or None if the key or the extension is absent."""
        return self._table.reader.feature(key, feature_name)

    def get_feature_list(self, key: Key, feature_name: str) -> list[bytes] | None:
        """`get_feature` as a list of one."""
        value = self.get_feature(key, feature_name)
        return None if value is None else [value]
