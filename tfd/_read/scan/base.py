"""What every scan offers: iteration, units of work, and Arrow."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from typing import Any, Generic, TypeVar

from tfd._util.imports import import_late, require_extra

_Shard = TypeVar("_Shard")


def pyarrow() -> Any:
    return require_extra("pyarrow", "pyarrow", "Arrow output")


class Scan(Generic[_Shard]):
    """A lazy, repeatable and picklable pass over a dataset. Iterating gives its batches in order."""

    def list_shards(self) -> list[_Shard]:
        """The units of work, in order. They pickle, and a batch never spans two."""
        raise NotImplementedError

    def _read(self, shards: Sequence[_Shard], arrow: bool) -> Generator[Any, None, None]:
        raise NotImplementedError

    def _schema(self) -> Any:
        raise NotImplementedError

    def read_shard(self, shard: _Shard) -> Iterator[Any]:
        """The batches of one of `list_shards()`."""
        return self._read([shard], arrow=False)

    def __iter__(self) -> Iterator[Any]:
        return self._read(self.list_shards(), arrow=False)

    def to_arrow(self) -> Any:
        """A `pyarrow.RecordBatchReader` whose batches all have one schema."""
        return pyarrow().RecordBatchReader.from_batches(
            self._schema(), self._read(self.list_shards(), arrow=True)
        )

    def to_ray(self, **options: Any) -> Any:
        """A lazy `ray.data.Dataset` with the schema of `to_arrow()`.

        `options`, such as `override_num_blocks` and `concurrency`, go to `ray.data.read_datasource`.
        """
        return import_late("tfd._ray").to_dataset(self, options)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.to_arrow().__arrow_c_stream__(requested_schema)
