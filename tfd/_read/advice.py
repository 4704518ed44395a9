"""Estimates what an order costs to read, to tell users when the stream order would be much faster."""

from __future__ import annotations

from tfd._order.buckets import BucketOrder
from tfd._order.schedule import Schedule
from tfd._order.shuffles import Order
from tfd._order.stream import RUN_BYTES, StreamOrder
from tfd._read.views.view import View
from tfd._util.machine import memory_bytes

_SLOWER = 3
_NEGLIGIBLE_BYTES = 32 << 20


def slow_order_advice(view: View, schedule: Schedule, buffer_bytes: int) -> str | None:
    """Return a warning if this order is many times slower than the stream order, for uncached data."""
    order, tables, size = schedule.order, view.description.tables, view.description.sample_bytes
    if isinstance(order, BucketOrder) or (isinstance(order, Order) and not order.shuffle):
        return None
    if (
        all(table.is_direct for table in tables)
        and sum(table.stored_bytes for table in tables) < memory_bytes() // 2
    ):
        return None  # It will be cached after one epoch.
    if isinstance(order, StreamOrder):
        share = order.length * size / schedule.world_size
        needed = 2 * min(share, order.part_length * order.lanes * size / schedule.world_size)
        times = min(needed / buffer_bytes, order.part_length)
        if times < _SLOWER or times * share < _NEGLIGIBLE_BYTES:
            return None
        return (
            f"In each epoch this shuffle will cost up to {times:,.0f} times the reads that it needs, because "
            f"its lanes do not fit the buffer. Raise buffer_bytes to {1.25 * needed / 1e6:,.0f} MB, or lower "
            "lanes."
        )
    largest = max(tables, key=lambda table: table.stored_bytes)
    overhead, gap, limit = (float(costs.mean()) for costs in largest.costs())
    # A window of the planner holds a share of the samples that the order is drawing from.
    share = min(1 / schedule.world_size, buffer_bytes / 2 / size / order.window_length)
    if size / share <= size + gap:
        read = size / share  # For each sample. The gaps are read too.
        requests = read / min(limit, size * (order.block_size or order.length))
    else:
        read, requests = size, 1.0
    cost, samples = read + requests * overhead, order.length // schedule.world_size
    slower = cost / (size + overhead * min(1, size / RUN_BYTES))
    if slower < _SLOWER or cost * samples < _NEGLIGIBLE_BYTES:
        return None
    return (
        f"In each epoch this shuffle will make about {max(1, round(requests * samples)):,} requests and read "
        f"{read * samples / 1e6:,.0f} MB, for {size * samples / 1e6:,.0f} MB of samples from "
        f'{largest.config.paths[0].folder}. Pass shuffle="stream", which mixes nearly as well and reads '
        f"about {slower:,.0f} times as fast if buffer_bytes has 2.5 MiB for each of a rank's lanes."
    )
