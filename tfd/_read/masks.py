"""Gives a batch the column that is false for padding and substitutes, and keeps it through a transform."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd._features.ragged import Ragged
from tfd._read.keys import MASK_COLUMN
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray


def masked(batch: Any, mask: NDArray[np.bool_]) -> Any:
    if isinstance(batch, Mapping):
        return {**batch, MASK_COLUMN: mask}
    return (*batch, mask) if isinstance(batch, tuple) else (batch, mask)


def _parts(batch: Any) -> Iterator[Any]:
    """Yield the columns, at any depth. A list may be a column, or may hold them."""
    if isinstance(batch, (list, Ragged)) or hasattr(batch, "shape"):
        yield batch
    if isinstance(batch, (tuple, Mapping)) or (
        isinstance(batch, list) and batch and hasattr(batch[0], "shape")
    ):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _parts(item)
    elif hasattr(batch, "__dataclass_fields__"):
        yield from _parts(tuple(getattr(batch, name) for name in batch.__dataclass_fields__))


def _row_counts(batch: Any) -> set[int]:
    return {n for part in _parts(batch) for n in (part.shape[:1] if hasattr(part, "shape") else [len(part)])}


def _is_reordered(result: Any, given: Any) -> bool:
    """Return whether a column of the result has the rows of a given one, and in another order."""

    def rows(batch: Any) -> list[list[int]]:
        arrays = (
            part
            for part in _parts(batch)
            if isinstance(part, np.ndarray) and part.ndim and part.dtype.kind in "iuf"
        )
        return [[hash(row.tobytes()) for row in array] for array in arrays]

    before = rows(given)
    return any(new not in before and sorted(new) in map(sorted, before) for new in rows(result))


def with_mask_kept(result: Any, given: Any, mask: NDArray[np.bool_]) -> Any:
    """Return what a transform made of the masked batch `given`, with a mask for its rows."""
    if isinstance(result, Mapping):
        if result.get(MASK_COLUMN, mask) is not mask:
            return result
        columns = {name: column for name, column in result.items() if name != MASK_COLUMN}
        counts, has_mask = _row_counts(columns), MASK_COLUMN in result
    else:
        last: Any = result[-1] if isinstance(result, (tuple, list)) and result else None
        has_mask = any(part is mask for part in _parts(result))
        if not has_mask and str(getattr(last, "dtype", "")).endswith("bool") and len(last.shape) == 1:
            if len(last) != len(mask) or last.sum() == mask.sum():
                return result  # It is the transform's own, or ours as a tensor.
            raise InputError(
                "The transform's result ends in booleans that may be labels or a mask. Return the batch's "
                f"{MASK_COLUMN} after them, or return a dict."
            )
        counts = _row_counts(tuple(part for part in _parts(result) if part is not mask))
    if not mask.all() and _is_reordered(result, given):
        raise InputError(f"The transform has reordered a batch's rows. Have it reorder {MASK_COLUMN} too.")
    if not counts or len(mask) in counts:
        return result if has_mask else masked(result, mask)
    if counts == {int(mask.sum())} and (isinstance(result, Mapping) or not has_mask):
        return masked(result, mask[mask])  # It has dropped the masked rows.
    raise InputError(
        f"The transform changed a batch's {len(mask)} rows to {min(counts)}, so its padding and substitutes "
        f"would count as data. Have it return a {MASK_COLUMN} for the new rows; in a tuple, as the last item."
    )
