"""The records that a tar archive or a TFRecord file converts to, and what they leave out."""

from __future__ import annotations

import shlex
from collections.abc import Generator, Mapping
from typing import Any, NoReturn

from tfd import _core
from tfd._compression.codecs import CODECS
from tfd._formats import TAR, TFRECORD
from tfd._formats.sniff import Kind, open_window, sniff
from tfd._formats.tar.archive import Archive, OnProgress
from tfd._formats.tar.listing import KeyRule, decode_name
from tfd._formats.tar.notes import TAR_NOTES, split_members
from tfd._formats.tfrecord import read_chunks
from tfd._inputs.names import format_by_name
from tfd._storage.damage import Damage
from tfd._storage.store import Location
from tfd._tools.comparison import indexed_extents
from tfd.errors import CorruptDataError, SchemaError

KEY = "key"
MAX_EXAMPLE = 2**31 - 1  # Protobuf parses no longer message.

Features = Mapping[str, Any]  # Each feature's one value, as a bytes-like object.

_NAMES_SHOWN = 3


def holds(payload: bytes, features: Features | bytes) -> bool:
    """Return whether a record has exactly these features. It parses, to catch a fault in encoding."""
    if isinstance(features, bytes):
        return payload == features
    try:
        found = _core.example_features(payload)
    except ValueError:
        return False
    return found.keys() == features.keys() and all(
        found[name] == ("bytes", [bytes(value)]) for name, value in features.items()
    )


def _is_utf8(text: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in text)


def _refuse(damage: Damage) -> NoReturn:
    """Raise for damage, without the readers' advice to skip it, which conversion cannot do."""
    raise CorruptDataError(
        f"{damage.path}, offset {damage.offset}: {damage.what}. Restore the file, or save what is intact "
        f"with `tfd repair {shlex.quote(damage.path)} -o OUT`.",
        damage.path,
        damage.offset,
    )


def tfrecord_kind(path: Location) -> Kind | None:
    """Identify a TFRecord file: by its content or, if that tells nothing, by its name. None for any other."""
    if path.store.is_mounted and not path.is_file():  # Reading a pipe would use it up.
        return None
    kind = sniff(path)
    return kind if (kind.format or format_by_name(path.name)) is TFRECORD else None


def suffix_for(compression: str | None) -> str:
    return CODECS[compression].suffixes[0] if compression else ""


def contents_of(path: Location, key_rule: KeyRule, progress: OnProgress) -> Contents | StoredRecords:
    return StoredRecords(path, progress) if tfrecord_kind(path) else Contents(path, key_rule, progress)


class StoredRecords:
    """The records of a TFRecord file."""

    losses: tuple[str, ...] = ()
    hint = None

    def __init__(self, path: Location, progress: OnProgress) -> None:
        self.path = path
        self._progress = progress

    def reasons_to_keep(self) -> tuple[str, ...]:
        """Return why the file must not be deleted. Damage is no reason: it raises."""
        if not self.path.stat().size:
            return ("it is empty, as a download that never started is",)
        indexed = indexed_extents(self.path, TFRECORD)
        if indexed is not None and len(indexed.starts) > sum(1 for _ in self.records(None)):
            return ("it has fewer records than its index, so it may be truncated",)
        return ()

    def records(self, scratch: str | None) -> Generator[Features | bytes, None, None]:
        with open_window(self.path, TFRECORD) as window:
            done = 0
            for chunk in read_chunks(window, _refuse):
                for start, size in chunk.spans.tolist():
                    yield bytes(chunk.data[start : start + size])
                if self._progress is not None:
                    self._progress(window.stream.consumed - done)
                done = window.stream.consumed


class Contents:
    """The records that an archive gives. An archive that cannot be converted is refused here."""

    def __init__(self, path: Location, key_rule: KeyRule, progress: OnProgress) -> None:
        self.path = path
        self._archive = archive = Archive(path, key_rule, _refuse, progress)
        left_out = archive.grouping.left_out()
        fields = set(map(decode_name, set(archive.grouping.fields.tobytes().split(b"\0"))))
        self._unnameable = {field for field in fields if not _is_utf8(field)}  # Feature names are UTF-8.
        sizes = archive.listing.members["size"]
        # Check each sample only if one could have a bad field name or be too large.
        largest = int(sizes.max(initial=0)) + 64 + max(map(len, fields), default=0) * 4
        if KEY in fields or self._unnameable or largest * len(fields) > MAX_EXAMPLE // 2:
            for key, members in archive.grouping:
                self._check(key, members)
                left_out += [member for field, member in members if field in self._unnameable]
        self.losses = self._describe(sorted(left_out))
        self.ending = archive.listing.size, archive.listing.is_terminated
        self.hint = self._hint() if key_rule == "last_dot" else None

    def _hint(self) -> str | None:
        """Return a warning, if the last-dot rule has split what looks like one sample."""
        if b"." not in self._archive.grouping.keys.tobytes():  # Spares a second grouping.
            return None
        listing = self._archive.listing
        split = split_members(listing, self._archive.grouping, listing.samples("first_dot"))
        if not split:
            return None
        return TAR_NOTES["split"].format(path=self.path, name=listing.name(split[0]), count=len(split))

    def _check(self, key: str, members: list[tuple[str, int]]) -> None:
        path, listing = self._archive.path, self._archive.listing
        size = 64 + 4 * len(key)
        for field, member in members:
            if field == KEY:
                raise SchemaError(
                    f"{path}: the member {listing.name(member)} has the extension '{KEY}', which is the name "
                    "of the feature that holds each record's key. Rename it, or read the tar as it is."
                )
            size += 64 + 4 * len(field) + int(listing.members["size"][member])
        if size > MAX_EXAMPLE:
            raise SchemaError(
                f"{path}: the sample {key} is too large for an Example, whose limit is 2 GiB. "
                "Split the sample, or read the tar as it is."
            )

    def _describe(self, left_out: list[int]) -> tuple[str, ...]:
        """Return each way in which the records may hold less than the archive."""
        listing, losses = self._archive.listing, []
        if left_out:
            names = ", ".join(listing.name(member)[:200] for member in left_out[:_NAMES_SHOWN])
            if len(left_out) > _NAMES_SHOWN:
                names += f" and {len(left_out) - _NAMES_SHOWN:,} more"
            losses.append(f"{names} {'was' if len(left_out) == 1 else 'were'} left out of the records")
        if listing.unterminated:
            losses.append("it has no end-of-archive blocks, so it may be truncated")
        for start, stop in listing.holes():
            if stop == listing.size:
                losses.append(f"it has only zeros from offset {start} on, as an unfinished download has")
        return tuple(losses)

    def reasons_to_keep(self) -> tuple[str, ...]:
        """Return why the archive must not be deleted: `losses`, and whatever else `verify` would warn of."""
        listing = self._archive.listing
        if not listing.size:
            return ("it is empty, as a download that never started is",)
        if self.losses:
            return self.losses
        if holes := listing.holes():
            return (f"it has zeros at offset {holes[0][0]}, where members may have been overwritten",)
        # Zeros in place of the last few members look like the padding at an archive's end.
        indexed = indexed_extents(self.path, TAR)
        end = (listing.offsets + listing.extents).max(initial=0)
        if indexed is not None and (indexed.starts >= end).any():
            return ("it ends before members that its index has",)
        return ()

    def records(self, scratch: str | None) -> Generator[Features | bytes, None, None]:
        for key, fields in self._archive.samples(scratch):
            for field in self._unnameable:
                fields.pop(field, None)
            if fields:
                yield {KEY: key.encode("utf-8", "surrogateescape"), **fields}
