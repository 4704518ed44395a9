"""The inputs of convert: the records of a tar archive or a TFRecord file, and what they leave out."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, NoReturn

from tfd import _core
from tfd._formats import TAR, TFRECORD
from tfd._formats.sniff import Kind, open_window, sniff
from tfd._formats.tar.archive import Archive, OnProgress
from tfd._formats.tar.listing import ArchiveListing, KeyRule, decode_name
from tfd._formats.tar.notes import TAR_NOTES, split_members
from tfd._formats.tfrecord import read_chunks
from tfd._inputs.names import format_by_name
from tfd._storage.damage import Damage
from tfd._storage.remote.objects import version_of
from tfd._storage.store import Location
from tfd._tools.verify import indexed_ranges
from tfd.errors import CorruptDataError, Error, SchemaError

KEY = "key"
MAX_EXAMPLE = 2**31 - 1  # Protobuf parses no longer message.

Record = bytes | Mapping[str, Any]  # As stored, or each feature's one value as a bytes-like object.

_NAMES_SHOWN = 3
_EMPTY = "it is empty, as a download that never started is"


def matches(payload: bytes, features: Record) -> bool:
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


class State(NamedTuple):
    """What shows whether an input has changed."""

    size: int
    version: int
    ctime: int

    @classmethod
    def of(cls, path: Location) -> State:
        size, version, _, ctime = path.stat()
        if path.store.exact_versions:  # Equal ETags of two objects must not pass for one object.
            version = version and version_of(f"{path} {version}")
        return cls(size, version, ctime)


def changed(source: object) -> Error:
    return Error(f"{source} changed while it was being converted. Run again when it is complete.")


def open_source(path: Location, state: State, key_rule: KeyRule, progress: OnProgress) -> Source:
    return (
        Source(path, state, progress) if tfrecord_kind(path) else TarSource(path, state, key_rule, progress)
    )


class Source:
    """The records of a TFRecord file. `state` is from before the file was first read."""

    losses: tuple[str, ...] = ()
    hint: str | None = None

    def __init__(self, path: Location, state: State, progress: OnProgress) -> None:
        self.path, self.state, self._progress = path, state, progress

    def reasons_to_keep(self) -> tuple[str, ...]:
        """Return why the file must not be deleted. Damage is no reason: it raises."""
        if not self.state.size:
            return (_EMPTY,)
        indexed = indexed_ranges(self.path, TFRECORD)
        if indexed is not None and len(indexed.starts) > sum(1 for _ in self.records(None)):
            return ("it has fewer records than its index, so it may be truncated",)
        return ()

    def records(self, scratch: str | None) -> Generator[Record, None, None]:
        with open_window(self.path, TFRECORD) as window:
            done = 0
            for chunk in read_chunks(window, _refuse):
                for start, size in chunk.spans.tolist():
                    yield bytes(chunk.data[start : start + size])
                if self._progress is not None:
                    self._progress(window.stream.consumed - done)
                done = window.stream.consumed


class TarSource(Source):
    """The records that an archive gives. An archive that cannot be converted is refused here."""

    def __init__(self, path: Location, state: State, key_rule: KeyRule, progress: OnProgress) -> None:
        super().__init__(path, state, progress)
        self._list = functools.partial(Archive, path, key_rule, _refuse, progress)
        archive = self._list()
        self.archive: Archive | None = archive  # None frees its member list, and each pass makes a new one.
        listing = archive.listing
        left_out = archive.grouping.left_out()
        fields = set(map(decode_name, set(archive.grouping.fields.tobytes().split(b"\0"))))
        self._unnameable = {field for field in fields if not _is_utf8(field)}  # Feature names are UTF-8.
        sizes = listing.members["size"]
        # Check each sample only if one could have a bad field name or be too large.
        largest = int(sizes.max(initial=0)) + 64 + max(map(len, fields), default=0) * 4
        if KEY in fields or self._unnameable or largest * len(fields) > MAX_EXAMPLE // 2:
            for key, members in archive.grouping:
                self._check(listing, key, members)
                left_out += [member for field, member in members if field in self._unnameable]
        self.ending, self._holes = (listing.size, listing.is_terminated), listing.holes()
        self._end = (listing.offsets + listing.extents).max(initial=0)
        self.losses = self._describe(listing, sorted(left_out))
        if key_rule == "last_dot" and b"." in archive.grouping.keys.tobytes():  # Spares a second grouping.
            self.hint = _key_rule_hint(archive)

    def _check(self, listing: ArchiveListing, key: str, members: list[tuple[str, int]]) -> None:
        size = 64 + 4 * len(key)
        for field, member in members:
            if field == KEY:
                raise SchemaError(
                    f"{self.path}: the member {listing.name(member)} has the extension '{KEY}', which is the "
                    "name of the feature that holds each record's key. Rename it, or read the tar as it is."
                )
            size += 64 + 4 * len(field) + int(listing.members["size"][member])
        if size > MAX_EXAMPLE:
            raise SchemaError(
                f"{self.path}: the sample {key} is too large for an Example, whose limit is 2 GiB. "
                "Split the sample, or read the tar as it is."
            )

    def _describe(self, listing: ArchiveListing, left_out: list[int]) -> tuple[str, ...]:
        """Return each way in which the records may hold less than the archive."""
        losses = []
        if left_out:
            names = ", ".join(listing.name(member)[:200] for member in left_out[:_NAMES_SHOWN])
            if len(left_out) > _NAMES_SHOWN:
                names += f" and {len(left_out) - _NAMES_SHOWN:,} more"
            losses.append(f"{names} {'was' if len(left_out) == 1 else 'were'} left out of the records")
        if listing.unterminated:
            losses.append("it has no end-of-archive blocks, so it may be truncated")
        for start, stop in self._holes:
            if stop == listing.size:
                losses.append(f"it has only zeros from offset {start} on, as an unfinished download has")
        return tuple(losses)

    def reasons_to_keep(self) -> tuple[str, ...]:
        """Return why the archive must not be deleted: `losses`, and whatever else `verify` would warn of."""
        if not self.ending[0]:
            return (_EMPTY,)
        if self.losses:
            return self.losses
        if holes := self._holes:
            return (f"it has zeros at offset {holes[0][0]}, where members may have been overwritten",)
        # Zeros in place of the last few members look like the padding at an archive's end.
        indexed = indexed_ranges(self.path, TAR)
        if indexed is not None and (indexed.starts >= self._end).any():
            return ("it ends before members that its index has",)
        return ()

    def records(self, scratch: str | None) -> Generator[Record, None, None]:
        for key, fields in (self.archive or self._list()).samples(scratch):
            for field in self._unnameable:
                fields.pop(field, None)
            if fields:
                yield {KEY: key.encode("utf-8", "surrogateescape"), **fields}


def _key_rule_hint(archive: Archive) -> str | None:
    """Return a warning, if the last-dot rule has split what looks like one sample."""
    listing = archive.listing
    if split := split_members(listing, archive.grouping, listing.samples("first_dot")):
        return TAR_NOTES["split"].format(path=archive.path, name=listing.name(split[0]), count=len(split))
    return None
