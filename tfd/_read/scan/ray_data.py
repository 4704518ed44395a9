"""Makes a Ray dataset of a scan."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from tfd._util.imports import import_late, require_extra
from tfd.errors import InputError

_BLOCK_BYTES = 32 << 20


class Task(NamedTuple):
    """A part of a scan for another process. `read` yields its Arrow batches."""

    read: Callable[[], Generator[Any, None, None]]
    paths: list[str]
    size: int | None  # In stored bytes.
    rows: int | None


def to_dataset(
    get_schema: Callable[[], Any], get_tasks: Callable[[int], list[Task]], options: dict[str, Any]
) -> Any:
    """Make a Ray dataset of a scan, from its Arrow schema and a function that divides it into tasks."""
    data = require_extra("ray.data", "ray[data]", "to_ray()")
    schema = get_schema()  # First, so that the tasks carry what the scan learns from its first batch.
    (whole,) = get_tasks(1)
    try:
        import_late("ray.cloudpickle").dumps(whole)
    except Exception as error:
        raise InputError(
            f"This scan cannot be sent to Ray's workers, because it does not pickle: {error}. "
            "Leave out the decoders or read_config at fault, and do their work in map_batches."
        ) from error

    # Defined here, since Ray Data is optional and slow to import.
    class TfdDatasource(data.Datasource):  # type: ignore[misc, name-defined]
        def estimate_inmemory_data_size(self) -> int | None:
            return whole.size

        # Newer versions of Ray pass a `per_task_row_limit`, which only their ReadTask takes.
        def get_read_tasks(self, parallelism: int, data_context: Any = None, **limit: Any) -> list[Any]:
            target = (data_context or data.DataContext.get_current()).target_max_block_size
            block_bytes = min(_BLOCK_BYTES, target or _BLOCK_BYTES)
            tasks = []
            for task in get_tasks(max(1, parallelism)):
                metadata = data.block.BlockMetadata(
                    num_rows=task.rows, size_bytes=task.size, input_files=tuple(task.paths), exec_stats=None
                )
                read = functools.partial(_blocks, task, schema, block_bytes)
                tasks.append(data.ReadTask(read, metadata, schema=schema, **limit))
            return tasks

    return data.read_datasource(TfdDatasource(), **options)


def _blocks(task: Task, schema: Any, block_bytes: int) -> Iterator[Any]:
    """Yield tables of about `block_bytes`, at least one, and each in one chunk: Ray pays for every chunk."""
    table = import_late("pyarrow").Table.from_batches
    held, size, given = [], 0, False
    with contextlib.closing(task.read()) as batches:
        for batch in batches:
            held.append(batch)
            size += batch.get_total_buffer_size()
            if size >= block_bytes:
                block, held, size, given = table(held).combine_chunks(), [], 0, True
                yield block
    if held or not given:
        yield table(held).combine_chunks() if held else schema.empty_table()
