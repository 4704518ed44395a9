"""Finds the shards that had records when they were indexed, and now have no bytes.

An empty file is a valid TFRecord file, so only an earlier index can tell that a copy or a disk has failed.
"""

from __future__ import annotations

import contextlib

import numpy as np

from tfd import _core
from tfd._index import naming
from tfd._index.request import Request
from tfd._storage.damage import Shortfall
from tfd._storage.store import stat_many

_WHAT = "the file is empty, but had records when it was indexed (`tfd prebuild --force` forgets them)"


def emptied_shards(request: Request) -> list[Shortfall]:
    """Ask the newest index of each empty shard what it held. Sizes that are known are not asked for again."""
    stat_many([path for path in request.paths if path.info is None])
    sizes = {path.text: path.info.size for path in request.paths if path.info}
    if not (empty := {path for path, size in sizes.items() if not size}):
        return []
    own = [(path, None) for paths in naming.local_paths(request) for path in paths]
    found = []
    for old, covered in naming.open_each(
        request, naming.relatives(request) if naming.is_worth_searching(request) else own
    ):
        with contextlib.suppress(_core.IndexFault):
            before = dict(zip(covered, old.shards["size"].tolist(), strict=True))
            others = [path for path in covered if sizes.get(path)]
            # A writer that has replaced the whole set may have had no record for some shard.
            if not others or any(sizes[path] == before[path] for path in others):
                held = np.diff(old.starts(request.format.table_prefix() + "rows")) > 0
                held[old.damaged_shards()] = True
                found += [covered[shard] for shard in np.flatnonzero(held) if covered[shard] in empty]
            if not (empty := empty.difference(covered)):
                break
    return [Shortfall(path, 0, 0, _WHAT) for path in sorted(found)]
