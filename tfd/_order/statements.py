"""Reads from the call stack what the user's loops do not tell an iterator."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from tfd._util.frames import package_of, stack

_RELAYS = "tfd", "torch", "torchdata", "tqdm", "rich"


def _user(frame: FrameType) -> FrameType:
    return next((each for each in stack(frame) if package_of(each) not in _RELAYS), frame)


@functools.lru_cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _running(frame: FrameType) -> tuple[list[dis.Instruction], int]:
    """Return a frame's instructions, and the index of the one that it is at."""
    instructions = _instructions(frame.f_code)
    return instructions, sum(each.offset <= frame.f_lasti for each in instructions) - 1


def call_site() -> int:
    """Return a hash of the lines that are running. It stays the same when a notebook's cell runs again."""
    return hash(tuple((frame.f_code.co_name, frame.f_lineno) for frame in stack(_user(sys._getframe()))))


def counts_from_it() -> bool:
    """Return whether the caller keeps the attribute that it is reading, or starts a `range` with it."""
    instructions, at = _running(_user(sys._getframe()))
    names = [each.argval for each in instructions[: at + 1] if each.opname.startswith(("LOAD", "CALL"))]
    is_kept = instructions[at + 1].opname.startswith(("STORE", "RETURN", "JUMP"))
    return is_kept or any(name in ("range", "trange") for name in names[-4:])


def is_repeating() -> bool:
    """Return whether the caller is in a loop that yields, as in `while True: yield from loader`."""
    frame = _user(sys._getframe())
    instructions = _instructions(frame.f_code) if frame.f_code.co_flags & inspect.CO_GENERATOR else []
    loops = [range(each.argval, each.offset) for each in instructions if "JUMP" in each.opname]
    yields = [each.offset for each in instructions if each.opname in ("YIELD_VALUE", "YIELD_FROM")]
    return any(frame.f_lasti in loop and offset in loop for loop in loops for offset in yields)


class ForStatement(NamedTuple):
    """Keeps no frame, which would keep its variables alive."""

    code: CodeType
    body: range

    @classmethod
    def drawing(cls) -> ForStatement | None:
        """Return the one for which a DataLoader is drawing a batch, if any."""
        frame = _user([each for each in stack(sys._getframe()) if each.f_code.co_name == "_next_index"][-1])
        instructions, at = _running(frame)
        if instructions[at].opname != "FOR_ITER":
            return None
        return cls(frame.f_code, range(instructions[at + 1].offset, instructions[at].argval))

    def is_running(self) -> bool:
        frames = (frame for frame in stack(sys._getframe()) if frame.f_code is self.code)
        return next((frame.f_lasti in self.body for frame in frames), False)
