"""Walks the call stack."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and its callers. `traceback.walk_stack` would also look up each one's line."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    name: str = frame.f_globals.get("__name__", "")
    return name.partition(".")[0]
