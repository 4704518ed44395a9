"""Turns a batch's columns into tensors."""

from __future__ import annotations

from collections.abc import MutableMapping
from copy import copy
from typing import Any

import numpy as np
import torch

from tfd._features.columns import tuple_like
from tfd._features.ragged import Ragged, TensorRagged, unchecked_ragged
from tfd._features.sparse import Sparse


def to_tensors(column: Any, pin: bool) -> Any:
    """Convert the numeric arrays at any depth, without copying them. Text and other objects go in lists."""
    if isinstance(column, np.ndarray):
        if column.dtype.kind not in "biufc":
            return to_tensors(column.tolist(), pin)
        column = torch.from_numpy(np.require(column, column.dtype.newbyteorder("="), ["C", "W"]))
    elif isinstance(column, Ragged):
        if column.dtype == object:
            return column.to_list()
        return unchecked_ragged(to_tensors(column.values, pin), column.offsets, TensorRagged, column.missing)
    elif isinstance(column, Sparse) and column.dtype != object:
        indices, values = to_tensors(column.indices.T, pin), to_tensors(column.values, pin)
        return torch.sparse_coo_tensor(indices, values, column.shape, check_invariants=True)
    elif isinstance(column, MutableMapping):
        converted = copy(column)
        converted.update({name: to_tensors(item, pin) for name, item in column.items()})
        return converted
    elif isinstance(column, (list, tuple)):
        items = [to_tensors(item, pin) for item in column]
        return items if isinstance(column, list) else tuple_like(column, items)
    return column.pin_memory() if pin and hasattr(column, "pin_memory") else column
