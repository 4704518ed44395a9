"""Reports the shards that are missing from a numbered set."""

from __future__ import annotations

from collections.abc import Iterator

from tfd.integrity.report import Problem
from tfd.storage.numbering import gaps, sets_of


def missing_shards(paths: list[str]) -> Iterator[Problem]:
    """Yield one problem for each run of missing numbers."""
    for path, count in gaps(sets_of(paths)):
        more = f", the first of {count} in a row" if count > 1 else ""
        yield Problem(str(path), None, None, f"the shard is missing{more}. Copy the set again")
