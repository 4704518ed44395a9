"""Builds a table's hash slots, one partition at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd.errors import Error
from tfd.index.container import ContainerWriter
from tfd.storage.threads import ordered_map

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PARTITION_ROWS = 1 << 16
_RUN_ROWS = 1 << 17


def add_slots(out: ContainerWriter, prefix: str, shard_count: int, threads: int) -> dict[str, int]:
    """Add the slots of the table whose rows and keys are written. Returns its counts."""
    table = _core.KeyTable(
        out.map(), *(out.sections[prefix + name] for name in ("rows", "keys", "keys.starts"))
    )
    rows = out.sections[prefix + "rows"][1] // _core.ROW.itemsize
    keyed_rows = rows if out.sections[prefix + "keys"][1] else 0
    partitions = -(-keyed_rows // _PARTITION_ROWS)
    runs = list(
        ordered_map(
            lambda start: _core.hash_rows(table, start, min(rows, start + _RUN_ROWS), partitions),
            range(0, keyed_rows, _RUN_ROWS),
            min(threads, keyed_rows // _RUN_ROWS),
        )
    )
    repeats = np.zeros(-(-rows // 8), np.uint8)
    hidden = np.zeros(shard_count, np.uint64)
    starts = [0]

    def filled() -> Iterator[NDArray[Any]]:
        for partition in range(partitions):
            groups = [hashed[bounds[partition] : bounds[partition + 1]] for hashed, bounds in runs]
            # Only a much repeated key makes a partition this large, and it needs but one slot.
            keys = min(sum(map(len, groups)), 4 * _PARTITION_ROWS)
            slots = np.zeros(keys * 4 // 3 + 1, _core.SLOT)
            for group in groups:
                if not _core.fill_slots(table, slots.view(np.uint64), group, partitions, repeats, hidden):
                    raise Error("These keys collide far more than chance allows. Choose another key feature.")
            starts.append(starts[-1] + len(slots))
            yield slots

    out.add(prefix + "slots", filled())
    out.add(prefix + "partitions", [np.array(starts, "<u8")])
    keyed, repeated = sum(len(hashed) for hashed, _ in runs), int(hidden.sum())
    if repeated:
        out.add(prefix + "repeats", [repeats])
        out.add(prefix + "hidden", [hidden])
    return {"rows": rows, "keyed": keyed, "distinct": keyed - repeated}
