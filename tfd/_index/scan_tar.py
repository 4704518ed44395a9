"""Scans one tar file for its samples under both key rules, and for what is worth a warning."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from tfd import _core
from tfd._formats.tar.listing import KEY_RULES, USUAL_END, ArchiveListing, Grouping
from tfd._formats.tar.walk import OnDamage, list_archive
from tfd._index.layout import NOTE
from tfd._storage.window import Window
from tfd._util.progress import Progress
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._index.layout import Pieces


def scan(window: Window, on_damage: OnDamage, progress: Progress) -> Pieces:
    reported = 0

    def report() -> None:
        nonlocal reported
        progress.add(window.stream.consumed - reported)
        reported = window.stream.consumed

    try:
        listing = list_archive(window, on_damage, report)
        groupings = dict.fromkeys(KEY_RULES, listing.samples("first_dot"))
        if not _core.rules_agree(listing.members, listing.text):
            groupings["last_dot"] = listing.samples("last_dot")
    except OverflowError:
        raise InputError(f"{window.path}: its members' names add up to more than 4 GiB. Split it.") from None
    pieces: Pieces = {}
    notes, last_member = [], [len(listing.members) - 1]

    def note(rule: str, topic: str, members: list[int]) -> None:
        if members:
            notes.append((rule, topic, len(members), listing.name(members[0]).encode(errors="replace")[-96:]))

    for rule, grouping in groupings.items():
        for name in ("rows", "keys", "members", "fields"):
            pieces[f"{rule}/{name}"] = [getattr(grouping, name)]
        note(rule, "replaced", grouping.replaced())
        dangling = [
            link for link in listing.dangling() if _core.split_name(listing.name(link), rule == "first_dot")
        ]
        note(rule, "dangling", dangling)
        note(rule, "unterminated", last_member if listing.unterminated and len(grouping) else [])
    note("last_dot", "split", split_members(listing, groupings["last_dot"], groupings["first_dot"]))
    merged = merged_members(listing, groupings["last_dot"], groupings["first_dot"])
    note("first_dot", "merged", merged)
    if not merged and groupings["last_dot"] is not groupings["first_dot"]:
        note("first_dot", "dotted", dotted_members(listing, groupings["last_dot"], groupings["first_dot"]))
    note("first_dot", "partial", last_member if listing.ends_inside_sample() else [])
    if listing.size == 0 and window.failure is None:
        notes += [(rule, "empty", 1, b"") for rule in KEY_RULES]
    if holes := listing.holes():
        notes.append(("first_dot", "zeros", len(holes), b"%d" % holes[0][0]))
    if large := [start for start, stop in holes if stop - start > USUAL_END]:
        notes += [(rule, "hole", len(large), b"%d" % large[0]) for rule in KEY_RULES]
    pieces["notes"] = [np.array(notes, NOTE)]
    return pieces


def _last_field_sizes(listing: ArchiveListing, last: Grouping, first: Grouping) -> NDArray[np.int64]:
    """For each member of `first`, return the length of its field's name in `last`, or -1."""
    sizes = np.full(len(listing.members), -1)
    sizes[last.sources] = last.members["text_size"]
    return np.take(sizes, first.sources)


def split_members(listing: ArchiveListing, last: Grouping, first: Grouping) -> list[int]:
    """List members such as `a.seg.png` that the last-dot rule takes away from an `a.jpg`."""
    if len(last) <= len(first):
        return []
    last_sizes, samples = _last_field_sizes(listing, last, first), first.sample_of[first.sources]
    one_dot = last_sizes == first.members["text_size"]
    return list(first.sources[~one_dot & (last_sizes >= 0) & np.isin(samples, samples[one_dot])].tolist())


def merged_members(listing: ArchiveListing, last: Grouping, first: Grouping) -> list[int]:
    """List members such as `22.05.png` and `22.06.png`, each with its `.json`, that the first-dot rule joins.

    Views or frames of one thing are named like that too. But theirs are the same fields in every sample, or
    the first so many of them.
    """
    if len(last) <= len(first):
        return []
    sizes, samples = first.rows["length"], first.sample_of[first.sources]
    if len(first) > 1 and len(np.unique(first.members["text"])) == sizes.max():
        return []
    parts = last.sample_of[first.sources]
    part_sizes = last.rows["length"][parts]
    one_dot = _last_field_sizes(listing, last, first) == first.members["text_size"]
    fits = ~one_dot & (parts >= 0) & (part_sizes > 1) & (part_sizes < sizes[samples])
    merged = first.sources[~np.isin(samples, samples[~fits])].tolist()
    # A lone sample has none to be compared with. Numbers, unlike "left" and "right", suggest keys.
    if len(first) == 1 and merged and not re.search(r"\.[^/]*\d[^/]*\.[^/]*$", listing.name(merged[0])):
        return []
    return list(merged)


def dotted_members(listing: ArchiveListing, last: Grouping, first: Grouping) -> list[int]:
    """List members such as `x_sp0.9.flac`, whose whole sample has the end of its key in its fields' names.

    In `a.nii.gz` or `a.left.png` the extra part belongs to the field. It is a key's if it starts with a
    digit, or if several members share it and other samples have other ones.
    """
    sizes, samples, parts = (
        first.rows["length"],
        first.sample_of[first.sources],
        last.sample_of[first.sources],
    )
    fits = (parts >= 0) & (_last_field_sizes(listing, last, first) != first.members["text_size"])
    starts = np.cumsum(sizes) - sizes
    fits &= parts == parts[starts[samples]]
    fields = first.members["text"]
    is_numbered = (first.fields[fields] >= ord("0")) & (first.fields[fields] <= ord("9"))
    if len(first) and len(np.unique(fields)) == sizes.max():  # A smaller sample then has just fewer frames.
        fits &= is_numbered & (sizes[samples] == sizes.max())
    else:
        fits &= is_numbered | (sizes[samples] > 1)
    return list(first.sources[~np.isin(samples, samples[~fits])].tolist())
