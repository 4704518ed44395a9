"""A tar's list of members: its links resolved, and its members merged into samples."""

from __future__ import annotations

import bisect
import posixpath
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from tfd import _core

if TYPE_CHECKING:
    from numpy.typing import NDArray

KeyRule = Literal["last_dot", "first_dot"]

KEY_RULES: tuple[KeyRule, ...] = ("last_dot", "first_dot")
FILE, SPARSE, HARDLINK, SYMLINK, DIRECTORY, OTHER = range(6)

_LINK_DEPTH = 40
USUAL_END = 21 * 512  # Two blocks of zeros, and the padding to a record of 20.
_CONTENT = ("header", "size", "stored", "header_size", "crc", "kind")


def decode_name(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def name_of(row: Any, text: bytes) -> str:
    start = int(row["text"])
    return decode_name(text[start : start + int(row["text_size"])])


def _split_names(names: Iterable[str], key_rule: KeyRule) -> list[tuple[str, str]]:
    """Return the (key, field) of each name that has them."""
    return [split for name in names if (split := _core.split_name(name, key_rule == "first_dot"))]


def _normalize(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def _link_target(name: str, link: str, symbolic: bool) -> str | None:
    """Return the normalized name that a link points at, or None if that is outside the archive."""
    if not symbolic:
        return _normalize(link)
    return None if link.startswith("/") else _normalize(posixpath.join(posixpath.dirname(name), link))


def _look_up(name: str, members: dict[str, int], leads_to: dict[int, int | str | None]) -> int | None:
    """Find the member with this name, following symbolic links among its folders."""
    for _ in range(_LINK_DEPTH):
        if name in members:
            return members[name]
        folder = name
        while (folder := folder.rpartition("/")[0]) and members.get(folder) not in leads_to:
            pass
        target = leads_to[members[folder]] if folder else None
        if not isinstance(target, str):
            break
        name = _normalize(target + name[len(folder) :])
    return None


class SkippedDamage(NamedTuple):
    """The damage that was skipped while listing."""

    offsets: list[int]
    names: list[str]  # What the damaged headers seem to say.
    cut_member: bool  # Whether the last damage is in the last member's data.


class ArchiveListing:
    """The entries of a tar stream, one row of `members` each.

    A link to a file in its archive has that file's offset, size and kind.
    `unterminated` says that the end-of-archive blocks are missing, and `size` is the stream's.
    """

    def __init__(
        self, members: NDArray[Any], text: bytes, losses: SkippedDamage, unterminated: bool, size: int
    ) -> None:
        self.size = size
        self.members = members
        self.text = text
        self.losses = losses
        self.unterminated = unterminated
        self.offsets = members["header"].copy()  # Of the entries themselves, links too.
        self.extents = members["header_size"] + (members["stored"] + 511) // 512 * 512
        if self.dangling():
            cuts = np.flatnonzero(members["starts_archive"]).tolist()
            end = len(members) - 1 if losses.cut_member else len(members)
            for start, stop in zip([0, *cuts], [*cuts, end], strict=True):
                self._resolve_links(range(start, stop))

    @property
    def is_terminated(self) -> bool:
        return self.size > 0 and not self.unterminated

    def name(self, member: int) -> str:
        return name_of(self.members[member], self.text)

    def link(self, member: int) -> str:
        row = self.members[member]
        start = int(row["text"]) + int(row["text_size"]) + 1
        return decode_name(self.text[start : self.text.index(0, start)])

    def holes(self) -> list[tuple[int, int]]:
        """Return the (start, stop) of each run of zeros, other than a normal end of the stream.

        Archives were joined there, or members overwritten: only an earlier index can tell which.
        """
        after = np.flatnonzero(np.append(self.members["starts_archive"] != 0, True)).tolist()
        runs = []
        for member in after:
            start = int(self.offsets[member - 1] + self.extents[member - 1]) if member else 0
            inside = member < len(self.members)
            stop = int(self.offsets[member]) if inside else self.size
            damaged = any(start <= offset < stop for offset in self.losses.offsets)
            if not damaged and (inside or stop - start > USUAL_END):
                runs.append((start, stop))
        return runs

    def mark_damaged(self, start: int, stop: int) -> None:
        """Record a byte range as damage, rather than as the gap between two concatenated archives."""
        bisect.insort(self.losses.offsets, start)
        self.members["starts_archive"][self.offsets == stop] = 0

    def ends_inside_sample(self) -> bool:
        """Return whether the end-of-archive blocks are missing, and a sample seems to lack members."""
        if not self.unterminated:
            return False
        grouping = Grouping(self, "first_dot")
        sizes, order = grouping.rows["length"], grouping.sample_of[grouping.sample_of >= 0]
        scattered = (np.diff(order) < 0).any()
        return len(sizes) > 1 and bool((sizes.min() if scattered else sizes[-1]) < sizes.max())

    def dangling(self) -> list[int]:
        """Return the links that lead to no file in the archive."""
        kinds = self.members["kind"]
        return list(np.flatnonzero((kinds == HARDLINK) | (kinds == SYMLINK)).tolist())

    def _resolve_links(self, archive: range) -> None:
        kinds = self.members["kind"][archive.start : archive.stop].tolist()
        latest: dict[str, int] = {}
        # A hard link is to the member that had the name at the time; a symbolic one follows the name.
        leads_to: dict[int, int | str | None] = {}
        for member, kind in zip(archive, kinds, strict=True):
            name = self.name(member)
            if kind in (HARDLINK, SYMLINK):
                target = _link_target(name, self.link(member), kind == SYMLINK)
                leads_to[member] = latest.get(str(target), target) if kind == HARDLINK else target
            latest[_normalize(name)] = member
        links, files = [], []
        for link in leads_to:
            at: int | None = link
            for _ in range(_LINK_DEPTH):
                if at not in leads_to:
                    break
                step = leads_to[at]
                at = _look_up(step, latest, leads_to) if isinstance(step, str) else step
            if at is not None and kinds[at - archive.start] <= SPARSE:
                links.append(link)
                files.append(at)
        for column in _CONTENT:
            self.members[column][links] = self.members[column][files]

    def samples(self, key_rule: KeyRule) -> Grouping:
        """Group the members into samples, without those that may have lost a member to damage."""
        grouping = Grouping(self, key_rule)
        if not self.losses.offsets or not len(grouping.rows):
            return grouping
        return Grouping(self, key_rule, np.isin(grouping.sample_of, self._incomplete(grouping, key_rule)))

    def entries_to_drop(self, key_rule: KeyRule) -> tuple[NDArray[np.bool_], int]:
        """Return a mask of the entries to drop to leave no partial sample, and how many samples remain."""
        every = Grouping(self, key_rule)
        lost = np.zeros(len(self.members), bool)
        if self.losses.offsets:
            broken = self.dangling()  # Their files may have been in the damage.
            keys = {key for key, _ in _split_names(map(self.name, broken), key_rule)}
            with_broken_links = [sample for sample, (key, _) in enumerate(every) if key in keys]
            lost = np.isin(
                every.sample_of, with_broken_links + (self._incomplete(every, key_rule) if len(every) else [])
            )
            lost &= every.sample_of >= 0
            lost[broken] = True
            lost[-1:] |= self.losses.cut_member
            # The entry whose own extended header was lost has been marked as no file.
            after = np.searchsorted(self.offsets, self.losses.offsets)
            after = after[after < len(lost)]
            lost[after[self.members["kind"][after] == OTHER]] = True
            while (orphans := ~lost & np.isin(self.members["header"], self.offsets[lost])).any():
                lost |= orphans | np.isin(every.sample_of, every.sample_of[orphans & (every.sample_of >= 0)])
        return lost, len(np.unique(every.sample_of[~lost & (every.sample_of >= 0)]))

    def _incomplete(self, grouping: Grouping, key_rule: KeyRule) -> list[int]:
        """Return the truncated sample, and those next to damage that seem to lack a field."""
        used = grouping.sample_of >= 0
        samples, offsets, sizes = grouping.sample_of[used], self.offsets[used], grouping.rows["length"]
        cut = [int(grouping.sample_of[-1])] if self.losses.cut_member else []
        if len(sizes) == 1:
            return [0]
        if (np.diff(samples) < 0).any():
            suspects = np.arange(len(sizes))  # Members are not adjacent, so any sample may have lost one.
        else:
            after = np.searchsorted(offsets, self.losses.offsets[:-1] if cut else self.losses.offsets)
            suspects = samples[np.clip(np.concatenate([after - 1, after]), 0, len(samples) - 1)]
        lost = {field for _, field in _split_names(self.losses.names, key_rule)}
        suspect_set, most = set(suspects.tolist()), sizes.max()
        return cut + [
            sample
            for sample, (_, fields) in enumerate(grouping)
            if sample in suspect_set and (len(fields) < most or not lost <= dict(fields).keys())
        ]


class Grouping:
    """A listing's samples under one key rule, as the index stores them. Iterates as (key, fields)."""

    def __init__(
        self, listing: ArchiveListing, key_rule: KeyRule, excluded: NDArray[np.bool_] | None = None
    ) -> None:
        self.listing = listing
        excluded = np.zeros(len(listing.members), bool) if excluded is None else excluded
        self.rows, self.keys, self.members, self.fields, self.sources, self.sample_of = _core.group_members(
            listing.members, listing.text, key_rule == "first_dot", excluded.view(np.uint8)
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[tuple[str, list[tuple[str, int]]]]:
        keys, text, step = self.keys.tobytes(), self.fields.tobytes(), 4096
        names, key_start = {}, 0
        for first in range(0, len(self.rows), step):
            rows = self.rows[first : first + step].tolist()
            base, end = rows[0][0], rows[-1][0] + rows[-1][1]
            starts = self.members["text"][base:end].tolist()
            for start in set(starts):
                names[start] = decode_name(text[start : text.index(0, start)])
            fields = list(zip(map(names.__getitem__, starts), self.sources[base:end].tolist(), strict=True))
            for offset, count, _, _, key_end in rows:
                yield (
                    decode_name(keys[key_start : key_end - 1]),
                    fields[offset - base : offset - base + count],
                )
                key_start = key_end

    def left_out(self) -> list[int]:
        """Return the entries, other than directories, that are in no sample."""
        unused = self.listing.members["kind"] != DIRECTORY
        unused[self.sources] = False
        return list(np.flatnonzero(unused).tolist())

    def replaced(self) -> list[int]:
        """Return the members whose key and field a later member has too."""
        hidden = self.sample_of >= 0
        hidden[self.sources] = False
        return list(np.flatnonzero(hidden).tolist())
