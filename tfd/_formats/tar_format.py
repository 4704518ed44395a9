"""The tar format: a record is a sample, which is the members whose names share a key."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from tfd import _core
from tfd._compression.codecs import TAR_SUFFIXES
from tfd._compression.stream import is_cut, is_suspect, stop_before_suspect
from tfd._formats.format import Format, RecordRanges, Salvage, ScanJob
from tfd._formats.tar.listing import KEY_RULES, SPARSE, ArchiveListing, KeyRule
from tfd._formats.tar.notes import notes_of, warn_of
from tfd._formats.tar.walk import BLOCK, list_archive, read_members
from tfd._storage.damage import Damage
from tfd._storage.store import Location
from tfd._storage.window import Window
from tfd._util.progress import Progress
from tfd.errors import InputError

if TYPE_CHECKING:
    from tfd._formats.format import Pieces, Sections


class Tar(Format):
    name, title, noun = "tar", "tar", "a tar archive"
    suffixes = "|".join(["tar{shard}{packed}", *(suffix[1:] for suffix in TAR_SUFFIXES)])
    index_suffix = ".tar_index"
    own_key = "__key__"
    fields_are_files = True
    has_checksums = False

    def starts(self, head: bytes) -> bool:
        return _core.tar_block_kind(head) == "entry"

    def find_header(self, data: memoryview) -> int:
        return next(
            (at for at in range(0, len(data), BLOCK) if _core.tar_block_kind(data[at:]) == "entry"), -1
        )

    def table_prefix(self, key_rule: KeyRule | None = None) -> str:
        return f"{key_rule or 'first_dot'}/"  # An index has a table for each key rule.

    def scan(self, window: Window, job: ScanJob) -> Pieces:
        try:
            listing = list_archive(window, job.on_damage, job.progress.follow(window.stream))
            groupings = dict.fromkeys(KEY_RULES, listing.samples("first_dot"))
            if not _core.rules_agree(listing.members, listing.text):
                groupings["last_dot"] = listing.samples("last_dot")
        except OverflowError:
            raise InputError(
                f"{window.path}: its members' names add up to more than 4 GiB. Split it."
            ) from None
        pieces = {"notes": [notes_of(listing, groupings, listing.size == 0 and window.failure is None)]}
        for rule, grouping in groupings.items():
            for name in ("rows", "keys", "members", "fields"):
                pieces[f"{rule}/{name}"] = [getattr(grouping, name)]
        return pieces

    def ranges(self, section: Sections) -> RecordRanges:
        rows, members, keys = (section(self.table_prefix() + name) for name in ("rows", "members", "keys"))
        starts = members["header"].astype(np.int64)
        owners = np.repeat(np.arange(len(rows)), rows["length"])
        if len(owners) != len(members):
            raise _core.IndexFault("the index's samples and members disagree")
        stops = starts + members["header_size"] + members["stored"].astype(np.int64)
        return RecordRanges(starts, stops, members["crc"], owners, rows["key_end"], keys)

    def check(self, path: Location, reopen: Callable[[], Window], section: Sections) -> list[Damage]:
        notes = {topic.decode(): (name, count) for _, topic, count, name in section("notes").tolist()}
        for topic, (name, count) in notes.items():
            if topic in ("empty", "unterminated", "zeros"):
                warn_of(topic, path, name.decode(errors="replace"), count)
        damage: list[Damage] = []
        if (section(self.table_prefix() + "members")["kind"] == SPARSE).any():  # A scan reads only headers.
            with reopen() as window:
                for _ in read_members(window, damage.append):
                    pass
        return damage

    def copy_intact(
        self, reopen: Callable[[], Window], found: Salvage, progress: Progress
    ) -> Iterator[bytes | memoryview]:
        """Yield the entries as they are, links and folders too, except those of incomplete samples."""
        listing = _list_intact(reopen, found)
        left_out, found.records = listing.entries_to_drop("first_dot")
        for member in np.flatnonzero(left_out).tolist():
            name = listing.name(member)
            keys = (_core.split_name(name, True) or ())[:1]
            reason = f"{name!r} is left out, since it or its sample is not whole"
            found.left_out.append((int(listing.offsets[member]), reason, keys))
        with reopen() as window:
            report, written, ends_archive = progress.follow(window.stream), 0, False
            columns = listing.offsets, listing.extents, left_out, listing.members["starts_archive"]
            for offset, size, skipped, starts_archive in zip(*(c.tolist() for c in columns), strict=True):
                ends_archive = ends_archive or (starts_archive and written > 0)
                if skipped:
                    continue
                if ends_archive:
                    yield bytes(2 * BLOCK)
                    written += 2 * BLOCK
                window.skip(offset - window.offset)
                yield from _copied(window, size)
                written, ends_archive = written + size, False
                report()
        yield bytes(2 * BLOCK + -(written + 2 * BLOCK) % (20 * BLOCK))


TAR = Tar()


def _list_intact(reopen: Callable[[], Window], found: Salvage) -> ArchiveListing:
    with reopen() as window:
        listing = list_archive(window, found.damage.append)
    cut = listing.losses.cut_member or listing.size % BLOCK != 0
    found.truncated = bool(found.damage) and (is_cut(window) if window.failure else cut)
    if is_suspect(window.stream):
        # A member's data has no checksum of its own, so what a failed check covers is left out.
        found.damage.clear()
        with reopen() as again:
            stop_before_suspect(again, window.stream)
            listing = list_archive(again, found.damage.append)
    found.end = int((listing.offsets + listing.extents).max(initial=0))
    if not listing.size and not found.damage:
        warn_of("empty", window.path)
    elif listing.unterminated and not found.damage:  # The copy will have the blocks: this is the last sign.
        warn_of("unterminated", window.path, listing.name(-1) if len(listing.members) else "")
    _find_silent_losses(window.path, listing, found)
    return listing


def _find_silent_losses(path: str, listing: ArchiveListing, found: Salvage) -> None:
    """Mark as damage any zeros, or an early end, where the index has members. No header shows these."""
    old, holes = found.indexed, listing.holes()
    if old is None:
        if holes:
            warn_of("zeros", path, str(holes[0][0]), len(holes))
        return
    for start, stop in holes:
        if old.within(start, stop - start).any():
            found.damage.append(Damage(path, start, stop - start, "members have been overwritten with zeros"))
            listing.mark_damaged(start, stop)
    end_is_known_lost = listing.losses.cut_member or any(at >= found.end for at in listing.losses.offsets)
    if (old.starts >= found.end).any() and not end_is_known_lost:
        listing.mark_damaged(found.end, found.end)


def _copied(window: Window, size: int) -> Iterator[memoryview]:
    while size:
        if not window.need(1):
            raise Damage(
                window.path, window.offset, size, "the file changed while it was being copied"
            ).error()
        data = window.data[:size]
        window.advance(len(data))
        size -= len(data)
        yield data
