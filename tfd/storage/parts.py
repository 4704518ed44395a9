"""Recognises the parts that `split` cuts a file into, such as `v.tar.partaa` and `v.tar.partab`."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

from tfd.errors import InputError
from tfd.storage.files import open_file, size_and_stamp
from tfd.storage.names import format_by_name
from tfd.storage.remote.urls import Url
from tfd.storage.sniff import sniff

_PART = re.compile(r"([-_.]part[-_.]?|[-_.](?=[ab])|\.)([a-z]{2,3}|[0-9]{1,5})\Z")
_TAR_END = bytes(1024)


def _whole_of(path: str) -> str | None:
    """Return the file that `path` is a part of, if it is one.

    `v.tar.001` and `v.tfrecord.part1` can also be complete shards, so the content decides.
    """
    match = _PART.search(path)
    if match is None or not format_by_name(whole := path[: match.start()]):
        return None
    marker, count = match.groups()
    if count.isdigit():
        first_counts = [str(number).zfill(len(count)) for number in range(3)]
    else:
        first_counts = [letter.rjust(len(count), "a") for letter in "abc"]
    name = whole.rpartition("/")[2] + marker
    siblings = [path.beside(name + c) if isinstance(path, Url) else whole + marker + c for c in first_counts]
    present = [(sibling, size) for sibling in siblings if (size := _size(sibling))]
    if len(present) < 2:
        is_later_part = "part" in marker and count.isalpha() and count != first_counts[0]
        return whole if is_later_part and _size(path) and not sniff(path).format else None
    (first, size), (_, next_size) = present[:2]
    kind = sniff(first)
    if kind.format == "tar" and not kind.compression and size >= len(_TAR_END):
        with open_file(first) as file:
            tail = bytearray(len(_TAR_END))
            file.read_into(memoryview(tail), size - len(tail))
        # A cut can fall just before a header, and then the next part starts as an archive does.
        if tail != _TAR_END and (size == next_size or (size > next_size and count.isalpha())):
            return whole
        if tail == _TAR_END and count.isdigit():
            return None
    # Numbers are also given to shards, of which one may be damaged. `split -b` cuts at round sizes.
    is_cut = count.isalpha() or (size >= next_size and (size % 1000 == 0 or size % 1024 == 0))
    if kind.format and is_cut and not any(sniff(later).format for later, _ in present[1:]):
        return whole
    return None


def _size(path: str) -> int:
    try:
        return size_and_stamp(path)[0]
    except OSError:
        return 0


def parts_among(paths: Iterable[str]) -> dict[str, str]:
    """Map each of `paths` that is a part to the file that it was cut from. Each set is examined once."""
    sets: dict[tuple[str, int, bool], str | None] = {}
    found = {}
    for path in paths:
        if match := _PART.search(path, max(0, len(path) - 11)):
            key = path[: match.end(1)], len(match[2]), match[2].isdigit()
            if key not in sets:
                sets[key] = _whole_of(path)
            if whole := sets[key]:
                found[path] = whole
    return found


def refuse_parts(paths: Iterable[str]) -> None:
    """Raise an InputError that says how to join them, if any of `paths` is a part."""
    for path, whole in parts_among(paths).items():
        match = _PART.search(path)
        assert match is not None
        start, joined = path[: match.end(1)], whole
        step = "Join the parts"
        if isinstance(path, Url):
            start, joined, step = start.rpartition("/")[2], whole.rpartition("/")[2], "Download and join them"
        raise InputError(
            f"{path} is one of the parts of a file that was split, and cannot be read alone. {step}: "
            f"cat {shlex.quote(start)}{'?' * len(match[2])} > {shlex.quote(joined)}"
        )
