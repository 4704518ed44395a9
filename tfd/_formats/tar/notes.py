"""What is worth a warning in a tar archive. The index keeps these notes, so that every open gives them."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._formats.tar.listing import KEY_RULES, USUAL_END, ArchiveListing, Grouping, KeyRule
from tfd._util.messages import warn

if TYPE_CHECKING:
    from numpy.typing import NDArray

NOTE = np.dtype([("rule", "S12"), ("topic", "S12"), ("count", "<u8"), ("name", "S96")])
OPEN_ENDED = (b"unterminated", b"empty")  # The topics of an archive without end-of-archive blocks.

REPLACED = "{path} has a duplicate of the member {name!r} ({count} repeated in all)."
TAR_NOTES = {
    "replaced": REPLACED + " The last one wins.",
    "empty": "{path} is empty, so its download or its writer may have failed ({count} such in all).",
    "merged": (
        "{path}: splitting names at their first dot joins {name!r} with what look like other samples "
        '({count} such members in all). If the key runs to the last dot, pass key_rule="last_dot".'
    ),
    "dotted": (
        "{path}: splitting names at their first dot makes the end of the key of {name!r} a part of its field "
        '({count} such members in all). If the key runs to the last dot, pass key_rule="last_dot".'
    ),
    "hole": (
        "{path} has a long run of zeros at offset {name} ({count} such in all). Unless its writer pads so, "
        "samples were lost there, as in an unfinished download. Compare the file with its source."
    ),
    "zeros": (
        "{path} has zeros in place of members at offset {name} ({count} such in all). Archives were "
        "joined or padded there, or members were overwritten: compare the count of samples with the source."
    ),
    "dangling": "{path}: the link {name!r} leads to no file in it, and is left out ({count} in all).",
    "unterminated": "{path} ends after {name!r} without tar's end-of-archive blocks, so it may be truncated.",
    "split": (
        "{path}: splitting names at their last dot makes {name!r} a sample of its own ({count} such in all). "
        'If it belongs with the files that share its first part, pass key_rule="first_dot".'
    ),
}


def warn_of(topic: str, path: object, name: str = "", count: int = 1) -> None:
    warn(TAR_NOTES[topic].format(path=path, name=name, count=count))


def notes_of(listing: ArchiveListing, groupings: dict[KeyRule, Grouping], is_empty: bool) -> NDArray[Any]:
    notes, last_member = [], [len(listing.members) - 1]
    first, last = groupings["first_dot"], groupings["last_dot"]

    def note(rule: str, topic: str, members: list[int]) -> None:
        if members:
            notes.append((rule, topic, len(members), listing.name(members[0]).encode(errors="replace")[-96:]))

    for rule, grouping in groupings.items():
        note(rule, "replaced", grouping.replaced())
        dangling = [
            link for link in listing.dangling() if _core.split_name(listing.name(link), rule == "first_dot")
        ]
        note(rule, "dangling", dangling)
        note(rule, "unterminated", last_member if listing.unterminated and len(grouping) else [])
    note("last_dot", "split", split_members(listing, last, first))
    note("first_dot", "merged", merged := merged_members(listing, last, first))
    if not merged and last is not first:
        note("first_dot", "dotted", dotted_members(listing, last, first))
    note("first_dot", "partial", last_member if listing.ends_inside_sample() else [])
    if is_empty:
        notes += [(rule, "empty", 1, b"") for rule in KEY_RULES]
    if holes := listing.holes():
        notes.append(("first_dot", "zeros", len(holes), b"%d" % holes[0][0]))
    if large := [start for start, stop in holes if stop - start > USUAL_END]:
        notes += [(rule, "hole", len(large), b"%d" % large[0]) for rule in KEY_RULES]
    return np.array(notes, NOTE)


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
