"""Building an index ahead of time, and the facts about one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfd import _core
from tfd._formats.tar.listing import KeyRule
from tfd._index.layout import Index
from tfd._index.opening import open_index, publish_index
from tfd._index.request import Request
from tfd._index.scanning import Scanner
from tfd._inputs.resolve import Files, Inputs, resolve
from tfd._storage.damage import OnCorrupt, Skipped
from tfd._storage.locate import PathLike
from tfd._storage.store import Location


@dataclass(frozen=True)
class Summary:
    format: str
    request: Request
    index_file: str
    local_index_file: str  # For a published index, its copy in the cache.
    index_bytes: int
    paths: list[Location]
    data_bytes: int
    records: int
    records_per_file: list[int]
    key: str | None  # None if no record has the key feature.
    distinct_keys: int
    built: bool  # False if the index was there and fresh.
    skipped_bytes: int
    records_by_key_rule: dict[str, int]  # For tar.


def count_skipped(index: Index, request: Request) -> Skipped:
    """Warn of, and count, the damage that the index passes over."""
    skipped = Skipped()
    for damage in index.damage(request.texts):
        skipped.count(damage)
    return skipped


def _summary(request: Request, index: Index, built: bool, key_rule: KeyRule | None = None) -> Summary:
    prefix = request.format.table_prefix(key_rule)
    counts = index.tables[prefix]
    return Summary(
        format=index.format,
        request=request,
        index_file=index.path,
        local_index_file=index.path,
        index_bytes=index.file.size,
        paths=list(request.paths),
        data_bytes=int(index.shards["size"].sum()),
        records=counts["rows"],
        records_per_file=np.diff(index.starts(prefix + "rows")).tolist(),
        key=request.format.own_key or (index.key if counts["keyed"] else None),
        distinct_keys=counts["distinct"],
        built=built,
        skipped_bytes=count_skipped(index, request).bytes,
        records_by_key_rule={name[:-1]: table["rows"] for name, table in index.tables.items() if name},
    )


def prebuild(
    inputs: Inputs | Files,
    *,
    key: str | None = "auto",
    index_file: PathLike | None = None,
    workers: int | None = None,
    force: bool = False,
    on_corrupt: OnCorrupt = "raise",
    scanner: Scanner | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Summary:
    """See that a whole, fresh index lies beside the data, or at `index_file`."""
    files = inputs if isinstance(inputs, Files) else resolve(inputs, storage_options=storage_options)
    request = Request.of(files, key, index_file, on_corrupt=on_corrupt, workers=workers)
    index, built, where = publish_index(request, force, scanner)
    return replace(_summary(request, index, built), index_file=where)


def summarize(
    inputs: Inputs,
    *,
    key: str | None = "auto",
    index_file: PathLike | None = None,
    on_corrupt: OnCorrupt = "raise",
    key_rule: KeyRule | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Summary:
    """Describe a dataset, opening its index as a reader would."""
    request = Request.of(
        resolve(inputs, storage_options=storage_options), key, index_file, on_corrupt=on_corrupt
    )
    try:
        return _summary(request, *open_index(request), key_rule)
    except _core.IndexFault:
        return _summary(request, *open_index(request, verify=True), key_rule)
