"""Reads a tar stream in order, and finds the next header after damage."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._formats.tar.listing import OTHER, SPARSE, ArchiveListing, SkippedDamage, decode_name, name_of
from tfd._formats.tfrecord import MAX_RECORD
from tfd._storage.damage import Damage
from tfd._storage.window import Window, out_of_memory

if TYPE_CHECKING:
    from numpy.typing import NDArray

OnDamage = Callable[[Damage], None] | None

BLOCK = 512
BAD_HEADER = "the tar header fails its checksum"

_PROBLEMS = {
    "bad header": BAD_HEADER,
    "bad pax": "the pax header is malformed",
    "long headers": "the member's extended headers are above the limit of 16 MiB",
    "long name": "the member's name is above the limit of 65,535 bytes",
    "lone zeros": "a tar header has been overwritten with zeros",
    "cut": "the file is truncated inside a tar header",
}
_ZERO_DIGITS = bytes.maketrans(b"1234567", b"0000000")
# Past members this large, reading only the headers beats reading everything.
_LARGE_MEMBER = 64 << 10
_AHEAD = 512 << 10  # Small enough that the headers are still in the CPU's cache when they are parsed.
_LISTING_AHEAD = 2 << 20  # Threads that list archives side by side lose more to handing over the GIL.


class Walk:
    """Yields the entries of each buffer. On resuming, it skips the rest of the last one's data.

    Damage is raised, or reported to `on_damage` and skipped.
    """

    def __init__(self, window: Window, on_damage: OnDamage, headers_only: bool) -> None:
        self.window = window
        self.on_damage = on_damage
        self.headers_only = headers_only
        self.cut_member = False  # Whether the stream ended inside the last member that was yielded.
        self.unterminated = False
        self.lost_names: list[str] = []  # As the damaged headers spell them.

    def __iter__(self) -> Iterator[tuple[NDArray[Any], bytes]]:
        window, scanner = self.window, _core.TarScanner()
        need, ahead, lost_type = BLOCK, _AHEAD, b""
        max_ahead = _LISTING_AHEAD if self.headers_only else _AHEAD
        while True:
            whole = window.need(need, ahead)
            start = window.offset
            members, text, stop, state, need = scanner.scan(window.data, start)
            if len(members):
                if lost_type and (lost_type in b"xXL" or _may_be_shortened(name_of(members[0], text))):
                    members["kind"][0] = OTHER
                lost_type = b""
                if window.stream.size is None and members["stored"][-1] > MAX_RECORD:
                    self.cut_member, last = True, members[-1]
                    yield members if self.headers_only else members[:-1], text
                    what = f"the member {_quote(name_of(last, text))} has {last['stored']} bytes"
                    return self._end(int(last["header"]), f"{what}, above the limit of 4 GiB")
                yield members, text
                if not window.skip(start + stop - window.offset):
                    self.cut_member, last = True, members[-1]
                    where = f" inside the member {_quote(name_of(last, text))}"
                    return self._end(int(last["header"]), "the file is truncated", where)
                large = self.headers_only and window.stream.size and stop > _LARGE_MEMBER * len(members)
                ahead = 8 * BLOCK if large else min(max_ahead, 4 * ahead)
            else:
                window.advance(stop)
            if state in ("cut", "entry") and (whole or stop):
                continue
            if state == "cut" and not any(window.data):
                self.unterminated = not (scanner.zeros or window.data or window.offset == 0)
                return self._end(window.offset, None)
            if state == "cut":
                return self._end(window.offset, _PROBLEMS[state])
            at = window.offset - (BLOCK if state == "lone zeros" else 0)
            self._raise_unless_skipping(at, _PROBLEMS[state])
            lost_type = b"0"
            if state != "lone zeros":
                lost_type = bytes(window.data[156:157])
                if lost_type not in b"xXLKg5":
                    self.lost_names.append(decode_name(bytes(window.data[:100]).partition(b"\0")[0]))
                _seek_header(window)
            self._report(at, _PROBLEMS[state])
            scanner.zeros, need = 0, BLOCK

    def _end(self, offset: int, what: str | None, where: str = "") -> None:
        failure = self.window.failure
        if what is None and failure is None:
            return
        self.unterminated = False
        what = (failure.what if failure else str(what)) + where
        self._raise_unless_skipping(offset, what)
        self.window.advance(len(self.window.data))
        self._report(offset, what, failure.size if failure else 0)

    def _raise_unless_skipping(self, offset: int, what: str) -> None:
        if self.on_damage is None:
            raise Damage(self.window.path, offset, 0, what).error()

    def _report(self, offset: int, what: str, unread: int = 0) -> None:
        if self.on_damage is not None:
            self.on_damage(Damage(self.window.path, offset, self.window.offset - offset + unread, what))


def _quote(name: str) -> str:
    """Quote a name for a message. A long one keeps its end, which tells it from its neighbours."""
    return repr(name if len(name) <= 48 else "..." + name[-45:])


def _may_be_shortened(name: str) -> bool:
    """Return whether a name looks like a placeholder for one given in an extended header."""
    return len(name.encode("utf-8", "surrogateescape")) >= 99 or "?" in name or "GNUSparseFile" in name


def _is_header(data: memoryview) -> bool:
    """Return whether a block is a header, perhaps a damaged one."""
    return bytes(data[257:262]) == b"ustar" or _core.tar_block_kind(data) == "entry"


def _true_end(entry: memoryview, last: bool) -> int:
    """Return the size of a member with a damaged header. `entry` is as long as that header claims.

    The member is shorter if the damage is in its size field. Headers within `entry` are then
    the archive's own, and not those of an archive that the member holds.
    """
    blocks = range(BLOCK, len(entry), BLOCK)
    first = next((at for at in blocks if _is_header(entry[at:])), len(entry))
    if first == BLOCK:
        size = bytes(entry[124:136]).translate(_ZERO_DIGITS)
        if _core.tar_block_kind(b"".join([entry[:124], size, entry[136:BLOCK]])) != "entry":
            return len(entry)  # Being empty would not explain the checksum.
    scanner = _core.TarScanner()
    members = scanner.scan(entry[first:], 0)[0]
    archive_ends = scanner.zeros > 1 or members["starts_archive"].any()
    return len(entry) if archive_ends and (first == BLOCK or not last) else first


def _seek_header(window: Window) -> None:
    """Move on to the next header, by the damaged one's size if that fits: its member may itself be a tar."""
    end = BLOCK + _core.tar_claimed_size(window.data)
    if BLOCK < end <= 64 << 20 and window.need(end + BLOCK):
        last = _core.tar_block_kind(window.data[end:]) == "zeros" and not window.need(end + (1 << 16))
        if last or _is_header(window.data[end:]):
            return window.advance(_true_end(window.data[:end], last))
    window.advance(BLOCK)
    while window.need(BLOCK) and not _is_header(window.data):
        window.advance(BLOCK)
    if len(window.data) < BLOCK:
        window.advance(len(window.data))


def list_archive(
    window: Window, on_damage: OnDamage = None, on_progress: Callable[[], None] = lambda: None
) -> ArchiveListing:
    """List a stream's members from their headers, skipping their data."""
    gaps: list[int] = []

    def record_gap(damage: Damage) -> None:
        assert on_damage is not None
        gaps.append(damage.offset)
        on_damage(damage)

    walk = Walk(window, record_gap if on_damage else None, headers_only=True)
    pieces, texts, size = [np.empty(0, _core.MEMBER).view(np.uint8)], [], 0
    for members, text in walk:
        if size + len(text) > MAX_RECORD:
            raise OverflowError("too much key text in one file")
        pieces.append(members.view(np.uint8).copy())  # The walk still needs its own, to name a cut member.
        pieces[-1].view(_core.MEMBER)["text"] += size
        size += len(text)
        texts.append(text)
        on_progress()
    members = np.concatenate(pieces).view(_core.MEMBER)
    losses = SkippedDamage(gaps, walk.lost_names, walk.cut_member)
    listing = ArchiveListing(members, b"".join(texts), losses, walk.unterminated, window.offset)
    if on_damage is not None and listing.ends_inside_sample():
        last = int(listing.offsets[-1])
        what = f"the file is truncated inside a sample, after {_quote(listing.name(-1))}"
        on_damage(Damage(window.path, last, listing.size - last, what))
        listing.mark_damaged(listing.size, listing.size)
        listing.unterminated = False
    return listing


def read_content(window: Window, row: tuple[int, ...], on_damage: OnDamage) -> bytes | None:
    """Read the data of an entry that a walk has just yielded. Return None if it is truncated or damaged."""
    header, size, stored, header_size, _, _, _, kind, _ = row
    start = header - window.offset
    end = start + header_size + stored
    if end > len(window.data):
        window.advance(start)
        start, end = 0, end - start
        if not window.need(end):
            return None
    try:
        if kind != SPARSE:
            return bytes(window.data[end - size : end])
        return _core.expand_sparse(window.data[start:end], MAX_RECORD)
    except MemoryError:
        raise out_of_memory(window.path, header, size) from None
    except ValueError as error:
        damage = Damage(window.path, header, end - start, str(error))
        if on_damage is None:
            raise damage.error() from None
        on_damage(damage)
        return None


def read_members(window: Window, on_damage: OnDamage) -> Iterator[bytes]:
    """Yield the data of each entry in order, except where it is truncated or damaged."""
    for members, _ in Walk(window, on_damage, headers_only=False):
        for row in members.tolist():
            if (data := read_content(window, row, on_damage)) is not None:
                yield data


def member_data(entry: bytes | memoryview, row: Any) -> bytes | memoryview:
    """Extract a member's data from the bytes at its header. Raises ValueError if they do not match `row`."""
    view, header_size = memoryview(entry), int(row["header_size"])
    if len(view) != header_size + int(row["stored"]) or _core.crc32c(view[:header_size]) != row["crc"]:
        raise ValueError("the member is not the one that was listed")
    return _core.expand_sparse(view, MAX_RECORD) if row["kind"] == SPARSE else view[header_size:]
