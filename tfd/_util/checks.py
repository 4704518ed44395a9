"""Checks of the arguments that users pass."""

from __future__ import annotations

import operator
from typing import Any

from tfd.errors import InputError


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def at_least(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return operator.index(value)
