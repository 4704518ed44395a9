"""Checks of the arguments that users pass."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any, TypeVar

from tfd.errors import InputError

_T = TypeVar("_T")


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def at_least(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return operator.index(value)


def from_arguments(kind: type[_T], arguments: Mapping[str, Any], **more: Any) -> _T:
    """Make a dataclass from those of a function's arguments that are its fields."""
    names = arguments.keys() & {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: arguments[name] for name in names} | more)
