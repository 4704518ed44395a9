"""What `verify` and `repair` return."""

from __future__ import annotations

from dataclasses import dataclass, field

from tfd._storage.damage import Damage


@dataclass(frozen=True)
class Problem:
    """A damaged region. In a compressed file, `offset` and `size` count inflated bytes.

    They are None where they do not apply. `keys` are those of the lost records, if an index was built before
    the damage.
    """

    path: str
    offset: int | None
    size: int | None
    message: str
    keys: tuple[str, ...] = ()  # Of the records that were there, where an index tells.

    @classmethod
    def of(cls, damage: Damage, keys: tuple[str, ...] = ()) -> Problem:
        return cls(str(damage.path), damage.offset, damage.size, damage.what, keys)

    @property
    def key(self) -> str | None:
        """The first of `keys`."""
        return next(iter(self.keys), None)

    def __str__(self) -> str:
        where = self.path if self.offset is None else f"{self.path}, offset {self.offset}"
        facts = [f"{self.size} bytes"] if self.size else []
        if self.keys:
            more = f" and {len(self.keys) - 3} more" if len(self.keys) > 3 else ""
            label = "keys" if len(self.keys) > 1 else "key"
            facts.append(f"{label} {', '.join(map(repr, self.keys[:3]))}{more}")
        return f"{where}: {self.message}" + (f" ({'; '.join(facts)})" if facts else "")


@dataclass
class Report:
    """A result, true if there are no problems. `records` counts the intact records or samples.

    `files` and `bytes` count what was read. `index_files` lists the indexes that `verify` compared with the
    data. `truncated` is set by `repair` if its input was cut short. The commands' `--json` prints the report
    as one object.
    """

    files: int = 0
    records: int = 0
    bytes: int = 0
    problems: list[Problem] = field(default_factory=list)
    index_files: list[str] = field(default_factory=list)  # Those that the data was compared with.
    truncated: bool = False  # Set by `repair`: the file was cut, so it lost more than `problems` can count.

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok
