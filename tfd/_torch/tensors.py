"""Turns a batch's columns into tensors."""

from __future__ import annotations

from collections.abc import MutableMapping
from copy import copy
from typing import Any

import numpy as np
import torch

from tfd._features.columns import tuple_like
from tfd._features.exact import is_numeric
from tfd._features.ragged import Ragged, Steps, TensorRagged, as_steps, has_steps, step_ndim, unchecked_ragged
from tfd._features.sparse import Sparse
from tfd.errors import SchemaError

_PLAIN = {bytes, str, memoryview, int, float, bool, type(None)}
_USUAL = set(map(np.dtype, ["int64", "int32", "uint8", "bool", "float32"]))


def _tensor(array: Any) -> Any:
    if array.dtype in _USUAL and array.flags.carray:
        return torch.from_numpy(array)
    name = array.dtype.name
    if array.dtype.kind == "u" and not hasattr(torch, name):  # Before 2.3, PyTorch has only uint8.
        if array.max(initial=0) >= np.uint64(1 << 63):
            raise SchemaError(f"{array.max()} does not fit int64, and uint64 needs PyTorch 2.3 or newer.")
        array = array.astype(np.int32 if array.itemsize == 2 else np.int64)
    if array.dtype.type.__module__ != "ml_dtypes":
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if name.startswith(("bfloat", "float8")) and hasattr(torch, name):  # `from_numpy` does not know these.
        return _tensor(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return _tensor(array.astype("int8" if "int" in name else "complex64" if "complex" in name else "float32"))


def to_tensors(column: Any, pin: bool) -> Any:
    """Convert the numeric arrays at any depth, without copying them. Text and other objects go in lists."""
    if isinstance(column, np.ndarray):
        if not is_numeric(column.dtype):
            rows = column.tolist()
            return list(map(Steps, rows)) if has_steps(column, 1) else to_tensors(rows, pin)
        return as_steps(to_tensors(_tensor(column), pin) if pin else _tensor(column), step_ndim(column))
    if isinstance(column, Ragged) and not isinstance(column, TensorRagged):
        if isinstance(column.dtype, np.dtype) and not is_numeric(column.dtype):
            return list(map(Steps, column.to_list())) if has_steps(column.values) else column.to_list()
        column = unchecked_ragged(
            to_tensors(column.values, False), column.offsets, TensorRagged, column.missing
        )
    elif isinstance(column, Sparse) and column.dtype != object:
        indices, values = to_tensors(column.indices.T, pin), to_tensors(column.values, pin)
        return torch.sparse_coo_tensor(indices, values, column.shape, check_invariants=True)
    elif isinstance(column, MutableMapping):
        converted = copy(column)
        converted.update({name: to_tensors(item, pin) for name, item in column.items()})
        return converted
    elif isinstance(column, (list, tuple)):
        if type(column) is list and _PLAIN.issuperset(map(type, column)):
            return column.copy()
        items = [to_tensors(item, pin) for item in column]
        if isinstance(column, tuple):
            return tuple_like(column, items)
        return Steps(items) if isinstance(column, Steps) else items
    return column.pin_memory() if pin and hasattr(column, "pin_memory") else column
