"""What happens when damage is met: raise, or warn and count."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tfd._util.messages import warn
from tfd.errors import CorruptDataError

OnCorrupt = Literal["raise", "skip"]

_PART_NAME = re.compile(r"\.(?:tar|tgz|tfrecords?)(?:\.\w+)?(?:[-_.]part[-_.]?\w+|[-_.]a[a-z]+|\.\d+)\Z")


@dataclass
class Skipped:
    """What `on_corrupt="skip"` passed over. False if nothing was lost.

    `records` counts damaged places, each of which cost at least one record.
    """

    records: int = 0
    bytes: int = 0

    def __bool__(self) -> bool:
        return self.records > 0

    def count(self, damage: Damage) -> None:
        self.records += 1
        self.bytes += damage.size
        if isinstance(damage, Shortfall):
            warn(f"Skipped what {damage.path} has lost: {damage.what}")
        else:
            warn(f"Skipped {damage.size} bytes of {damage.path} at offset {damage.offset}: {damage.what}")


class Damage(NamedTuple):
    """A stretch of a file that cannot be read."""

    path: str
    offset: int
    size: int
    what: str

    def problem(self) -> str:
        """Return `what` as a sentence, with a hint if the file is named as the output of `split` is."""
        hint = " If it is one part of a file that was split, join the parts with `cat`, and read that file."
        return f"{self.what}.{hint if _PART_NAME.search(self.path) else ''}"

    def error(self) -> CorruptDataError:
        error = CorruptDataError(
            f"{self.path}, offset {self.offset}: {self.problem()} Restore the file, or save what is intact "
            f"with `tfd repair {shlex.quote(self.path)} -o OUT`, or read past the damage with "
            'on_corrupt="skip".',
            self.path,
            self.offset,
        )
        vars(error)["_damage"] = self
        return error


class IncompleteError(CorruptDataError):
    """The error for a `Shortfall`."""


class Shortfall(Damage):
    """The lost end of a file, all of whose remaining bytes are valid."""

    def error(self) -> CorruptDataError:
        advice = 'Restore the file, or read what is left with on_corrupt="skip".'
        return IncompleteError(f"{self.path}: {self.problem()} {advice}", self.path, self.offset)


def damage_of(error: CorruptDataError) -> Damage:
    """Return what an error is about, for counting it instead."""
    damage: Damage = vars(error).get("_damage") or Damage(str(error.path), error.offset or 0, 0, str(error))
    return damage
