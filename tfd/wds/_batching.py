"""From samples to batches and back."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfd.errors import SchemaError


def _column(values: Sequence[Any], name: object, combine_tensors: bool, combine_scalars: bool) -> Any:
    first = values[0]
    if isinstance(first, (int, float)):
        return np.array(values) if combine_scalars else list(values)
    torch: Any = sys.modules.get("torch")
    if not (combine_tensors and isinstance(first, (np.ndarray, getattr(torch, "Tensor", np.ndarray)))):
        return list(values)
    shapes = {getattr(value, "shape", None) for value in values}
    if len(shapes) > 1:
        raise SchemaError(
            f"Field {name!r} cannot be stacked: its shapes in one batch are {sorted(map(str, shapes))[:4]}. "
            "Resize or pad before batched(), or use listed()."
        )
    return np.array(values) if isinstance(first, np.ndarray) else torch.stack(list(values))


def default_collation_fn(
    samples: Sequence[Any], combine_tensors: bool = True, combine_scalars: bool = True
) -> Any:
    """Tuples give a tuple of columns and dicts a dict. Numbers, arrays and tensors are stacked."""
    first, options = samples[0], (combine_tensors, combine_scalars)
    if isinstance(first, dict):
        names = first.keys()
        for sample in samples:
            if sample.keys() != names:
                raise SchemaError(
                    f"Samples {first.get('__key__')!r} and {sample.get('__key__')!r} are in one batch, but "
                    f"only one has {sorted(sample.keys() ^ names)}. Pick fields with to_tuple() or rename()."
                )
        return {name: _column([sample[name] for sample in samples], name, *options) for name in names}
    if not isinstance(first, (tuple, list)):
        raise SchemaError(f"batched() takes tuples or dicts, not {type(first).__name__}. Use listed().")
    if len(set(map(len, samples))) > 1:
        raise SchemaError("The tuples in one batch differ in length. Use listed().")
    return tuple(_column(values, at, *options) for at, values in enumerate(zip(*samples, strict=True)))


def batches(
    data: Iterable[Any], batchsize: int, collation_fn: Callable[[list[Any]], Any] | None, partial: bool
) -> Iterator[Any]:
    data = iter(data)
    while (batch := list(itertools.islice(data, batchsize))) and (partial or len(batch) == batchsize):
        yield batch if collation_fn is None else collation_fn(batch)


def samples_of(data: Iterable[Any]) -> Iterator[Any]:
    for batch in data:
        if not isinstance(batch, (dict, tuple, list)):
            raise SchemaError(f"unbatched() takes tuples or dicts of columns, not {type(batch).__name__}.")
        columns = list(batch.values()) if isinstance(batch, dict) else batch
        if len(set(map(len, columns))) > 1:
            raise SchemaError(
                f"A batch's columns differ in length: {list(map(len, columns))}. "
                "For lists of samples, use unlisted()."
            )
        rows = zip(*columns, strict=True)
        yield from (dict(zip(batch, row, strict=True)) for row in rows) if isinstance(batch, dict) else rows
