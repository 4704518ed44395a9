"""Batches of global `jax.Array`s, on any mesh."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping, Sized
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._util.imports import require_extra

if not TYPE_CHECKING:
    require_extra("jax", "jax", "tfd.jax")

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from tfd import loader
from tfd._features.exact import is_numeric
from tfd._order.budget import Budget
from tfd._order.order import ReadPosition
from tfd._order.schedule import Schedule
from tfd._util.checks import at_least
from tfd._util.messages import warn
from tfd._util.threads import ordered_map
from tfd.dataset import Dataset
from tfd.errors import InputError, SchemaError

__all__ = ["Loader"]

_ONE_SHAPE = "A global array needs the same shape on every process, so give it a fixed one in a transform."


class Loader(loader.Loader):
    """A `tfd.Loader` that gives global `jax.Array`s, and keeps the next batch on the devices.

    Each process reads only the rows that its devices hold. Text, objects, `Ragged` and `Sparse` columns stay
    on the host, and have only those rows.

    Args:
        ds: A `tfd.Dataset`, or a source of your own, as for `tfd.Loader`.
        batch_size: The global batch size.
        sharding: How to lay out each column, with the batch as the first axis. A column with fewer axes
            than the `PartitionSpec` has entries takes the first entries.
        **options: The other options of `tfd.Loader`, except `rank` and `world_size`. `remainder` is "drop"
            or "pad": by default "pad" with `shuffle=False`, and otherwise "drop". Workers start by "spawn",
            since JAX's threads make a fork unsafe.

    Attributes:
        rows: Where the rows that this process reads are in the global batch.

    Raises:
        InputError: The sharding does not divide the batch, or an option is invalid.
        SchemaError: In a loop, a column does not fit the sharding, or has a number that JAX would change.
    """

    def __init__(self, ds: Dataset | Sized, batch_size: int, sharding: Sharding, **options: Any) -> None:
        if not isinstance(sharding, Sharding):
            raise InputError(f'sharding must be such as NamedSharding(mesh, P("data")), not {sharding!r}')
        if isinstance(batch_size, Budget):
            raise InputError(
                "A Budget's batches differ in rows, but a global array needs equal shards. Pass a batch size "
                "and buckets=, or use tfd.Loader."
            )
        if any(options.pop(name, None) is not None for name in ("rank", "world_size")):
            raise InputError("The sharding decides what each process reads. Leave out rank and world_size.")
        remainder = options.get("remainder") or ("drop" if options.get("shuffle", True) else "pad")
        if remainder in ("keep", "spread"):
            raise InputError(
                f"remainder={remainder!r} gives short batches, but a global array needs equal shards. Pass "
                'remainder="pad", and use the column __mask__.'
            )
        options |= {"remainder": remainder, "start_method": options.get("start_method") or "spawn"}
        has_buckets = options.get("buckets") is not None
        self._layout = layout = _Layout(sharding, at_least("batch_size", batch_size, 1), has_buckets)
        self.rows = layout.rows
        super().__init__(ds, len(self.rows), rank=layout.rank, world_size=layout.world_size, **options)
        padded = self.dataset._view.description.paddings
        if layout.world_size > 1 and options.get("transform") is None:
            for name in (name for name, value in padded.items() if is_numeric(np.asarray(value).dtype)):
                raise SchemaError(f"{name!r} is padded to the longest row that a process reads. {_ONE_SHAPE}")

    @property
    def batch_size(self) -> int:
        """The global batch size."""
        return self._layout.batch_size

    def __iter__(self) -> Iterator[Any]:
        return self._cursor.hand_out(self._cursor.loop(self._batches))

    def _batches(
        self, schedule: Schedule, steps: Iterator[ReadPosition]
    ) -> Generator[tuple[ReadPosition, Any], None, None]:
        with closing(self._pipeline.batches(schedule, steps)) as batches:
            yield from ordered_map(lambda step: (step[0], self._layout.put(step[1])), batches, 1, ahead=1)


class _Layout:
    """Processes whose devices hold the same rows of a batch are one rank, and so read the same samples."""

    def __init__(self, sharding: Sharding, batch_size: int, has_buckets: bool) -> None:
        self.sharding, self.batch_size = sharding, batch_size
        try:
            indices = _for_axes(sharding, 1).devices_indices_map((batch_size,))
        except ValueError as error:
            raise InputError(
                f"{sharding} cannot split a batch of {batch_size} evenly. batch_size is the global one: make "
                "it a multiple of the number of devices along the batch's axis."
            ) from error
        held: dict[int, set[range]] = {}
        for device, (rows,) in indices.items():
            held.setdefault(device.process_index, set()).add(range(batch_size)[rows])
        if not sharding.addressable_devices:
            raise InputError(f"{sharding} has no device of this process. Make the loader only where it has.")
        shares = [*dict.fromkeys(map(frozenset, held.values()))]
        own = frozenset(held[jax.process_index()])
        if any(len(shares) * sum(map(len, share)) != batch_size for share in shares):
            warn("The processes' shares of the batch overlap or differ in size, so each reads all of it.")
            shares = [own := frozenset([range(batch_size)])]
        shares.sort(key=lambda share: min(rows.start for rows in share))
        self.rank, self.world_size = shares.index(own), len(shares)
        self.rows = np.sort(np.concatenate(list(own)))
        # Processes cannot compare their shapes, but one that varies here will also differ among them.
        self._may_vary, self._shapes = has_buckets or self.world_size == 1, dict[str, tuple[int, ...]]()
        self._plans: dict[tuple[int, ...], tuple[Sharding, dict[int, slice]]] = {}

    def put(self, batch: Any, path: tuple[Any, ...] = ()) -> Any:
        return jax.tree_util.tree_map_with_path(lambda keys, part: self._column(part, path + keys), batch)

    def _column(self, column: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(column, Mapping):  # JAX looks only into dicts, and a tokenizer returns another kind.
            return self.put(dict(column), path)
        if not hasattr(column, "__array__") or not (array := np.asarray(column)).ndim:
            return column
        if not is_numeric(array.dtype):
            return column
        name = f"batch{jax.tree_util.keystr(path)}"
        if len(array) != len(self.rows):
            raise SchemaError(
                f"{name} has {len(array)} rows for {len(self.rows)} samples. A global array needs one row "
                "for each: mask the samples that you would drop, and put several views on a second axis."
            )
        array, shape = _narrowed(array, name), (self.batch_size, *array.shape[1:])
        if not self._may_vary and (first := self._shapes.setdefault(name, shape)) != shape:
            raise SchemaError(f"{name} has changed its shape from {first} to {shape}. {_ONE_SHAPE}")
        sharding, local = self._plans.get(shape) or self._plans.setdefault(shape, self._plan(shape, name))
        return jax.make_array_from_callback(
            shape, sharding, lambda at: array[(local[at[0].start or 0], *at[1:])]
        )

    def _plan(self, shape: tuple[int, ...], name: str) -> tuple[Sharding, dict[int, slice]]:
        """Return a column's sharding, and which of our rows make each shard, by its first global row."""
        sharding = _for_axes(self.sharding, len(shape))
        try:
            size = sharding.shard_shape(shape)[0]
        except ValueError as error:
            raise SchemaError(
                f"{sharding} cannot split {name}, of shape {shape}, evenly. Pad the column, or pass a "
                "sharding that splits only the first axis."
            ) from error
        starts = range(0, len(self.rows), size)
        return sharding, {int(self.rows[at]): slice(at, at + size) for at in starts}


def _for_axes(sharding: Sharding, count: int) -> Sharding:
    if not isinstance(sharding, NamedSharding) or len(sharding.spec) <= count:
        return sharding
    spec = PartitionSpec(*sharding.spec[:count])
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def _narrowed(array: Any, name: str) -> Any:
    """Convert to the type that JAX would, which has 32 bits unless x64 is on. Only a fraction is rounded."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    if array.dtype.kind in "fc" and not (np.abs(narrow) >= 1 << 24).any():
        return narrow  # Up to there, float32 has every whole number.
    if len(changed := array[(narrow != array) & (array == np.round(array))]):
        raise SchemaError(
            f"{name} has the {array.dtype} value {changed[0]}, which JAX would change to fit {dtype}. "
            'Convert the column in a transform, leave it out, or call jax.config.update("jax_enable_x64", '
            "True)."
        )
    return narrow
