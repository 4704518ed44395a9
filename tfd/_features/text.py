"""Text for filters: it equals a `str` and `bytes` alike, however it was stored."""

from __future__ import annotations

from typing import Any

from tfd import _core
from tfd._features.ragged import Ragged, object_array, unchecked_ragged


class Bytes(_core.EqualAsText, bytes):
    __slots__ = ()
    __hash__ = bytes.__hash__


class Str(_core.EqualAsText, str):
    __slots__ = ()
    __hash__ = str.__hash__


_KINDS: dict[type, type] = {bytes: Bytes, str: Str}


def comparable(column: Any) -> Any:
    """Return a column whose text is `Bytes` or `Str`."""
    if isinstance(column, Ragged):
        return unchecked_ragged(comparable(column.values), column.offsets)
    if column.dtype != object:
        return column
    items = [kind(item) if (kind := _KINDS.get(type(item))) else item for item in column.ravel().tolist()]
    return object_array(items).reshape(column.shape)
