"""The samples of a tar stream, or their members, in one pass and never in part."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np

from tfd import _core
from tfd._formats import TAR
from tfd._formats.sniff import window_over
from tfd._formats.tar import walk as tar
from tfd._formats.tar.archive import SequentialEntries
from tfd._formats.tar.endings import Endings
from tfd._formats.tar.listing import FILE, SPARSE, SYMLINK, ArchiveListing, decode_name
from tfd._storage.damage import Damage
from tfd._storage.store import File
from tfd._storage.window import Window, out_of_memory
from tfd._util.cancel import check_cancelled
from tfd._util.messages import warn
from tfd.errors import CorruptDataError, InputError

Sample = dict[str, Any]
Event = list[Sample] | Exception

# The first samples of an archive are remembered, to notice members of theirs that come later.
_REMEMBERED = 1024
_key_of = operator.itemgetter("__key__")

META = re.compile(r"__[^/]*__($|/)")  # The members that describe an archive, and are no sample's.


@dataclasses.dataclass
class Seen:
    """What the streams of one pass have learned about how their shards were made."""

    endings: Endings = dataclasses.field(default_factory=Endings)
    scattered: bool = False  # Whether a warning has said that members are not adjacent.


class SampleStream:
    """Yields lists of whole samples, and between them the errors that the reader may choose to skip.

    Each sample starts as a copy of `template`. `choose` gives a member's new name, or None to leave it out.
    `reopen` opens the archive again, to follow links. A sample is held back until the next one starts. One
    that touches damage, on either side, may have lost a member to it and is dropped. The streams of one pass
    share `seen`. `has_whole_sibling` is asked if the archive lacks end-of-archive blocks.
    """

    def __init__(
        self,
        window: Window,
        template: Sample,
        choose: Callable[[str], str | None] | None,
        reopen: Callable[[], File] | None,
        seen: Seen,
        has_whole_sibling: Callable[[], bool],
    ) -> None:
        self._seen, self._has_whole_sibling = seen, has_whole_sibling
        self._first_fields: dict[str, tuple[str, ...]] = {}
        self._window, self._template, self._choose, self._reopen = window, template, choose, reopen
        self._samples: list[Sample] = []  # The last one is still open.
        self._dropping = False  # Whether the open sample is to be dropped. If there is none: the next one.
        self._usual_fields: set[str] | None = None
        self._damages: list[Damage] = []
        self._links: tuple[ArchiveListing, SequentialEntries] | None = None

    def events(self) -> Generator[Event, None, None]:
        window = self._window
        walk = tar.Walk(window, self._damages.append, headers_only=False)
        with contextlib.ExitStack() as self._resources:
            for members, text in walk:
                check_cancelled()
                yield from self._report_damage()
                yield from self._take_all(members, text)
        yield from self._report_damage()
        if window.offset == 0 and not window.data and window.failure is None:
            yield self._error(Damage(window.path, 0, 0, "the shard is empty"))
        elif walk.unterminated:
            yield from self._end_unterminated()
        else:
            is_whole = not self._dropping
            yield from self._close_sample()
            if is_whole:
                yield from map(self._error, self._seen.endings.add(window.path, window.offset, True))

    def _take_all(self, members: Any, text: bytes) -> Iterator[Event]:
        window, done = self._window, 0
        while done < len(members):
            if self._choose is None and not self._dropping:
                done = _core.extend_samples(
                    members, text, done, window.data, window.offset, self._template, self._samples
                )
            if len(self._samples) > 1:
                yield self._release(len(self._samples) - 1)
            if done < len(members):
                yield from self._take(members[done].item(), text)
                done += 1

    def _release(self, count: int) -> list[Sample]:
        whole, self._samples = self._samples[:count], self._samples[count:]
        self._usual_fields = self._last_fields(whole)
        if not self._seen.scattered:
            self._warn_if_scattered(whole)
        return whole

    def _last_fields(self, samples: list[Sample]) -> set[str]:
        return set(samples[-1])

    def _warn_if_scattered(self, samples: list[Sample]) -> None:
        """Warn if a key comes back with none of its earlier fields: that is one sample in parts."""
        first, keys = self._first_fields, set(map(_key_of, samples))
        if len(keys) == len(samples) and first.keys().isdisjoint(keys):
            remembered = samples[: _REMEMBERED - len(first)]
            first.update(zip(map(_key_of, remembered), map(tuple, remembered), strict=True))
            return
        for sample in samples:
            key, fields = sample["__key__"], sample.keys() - self._template.keys()
            if key in first and fields.isdisjoint(first[key]):
                self._seen.scattered = True
                warn(
                    f"{self._window.path}: the members of {key!r} are not adjacent, so they are read as "
                    "separate samples. Make the archive with `tar --sort=name`, or read it with tfd.Dataset, "
                    "which joins them."
                )
                return
            if len(first) < _REMEMBERED:
                first[key] = tuple(fields)

    def _close_sample(self) -> Iterator[Event]:
        if self._samples and self._dropping:
            self._samples, self._dropping = [], False
        elif self._samples:
            yield self._release(len(self._samples))

    def _take(self, row: tuple[int, ...], text: bytes) -> Iterator[Event]:
        *_, at, name_size, kind, starts_archive = row
        if starts_archive:
            yield from self._close_sample()
            self._first_fields.clear()
        if kind > SYMLINK:
            return
        name = decode_name(text[at : at + name_size])
        try:
            chosen = name if self._choose is None else self._choose(name)
        except Exception as error:
            self._samples, self._dropping = [], True  # Nobody can tell which sample the member was for.
            yield error
            return
        if chosen is not None:
            yield from self._add_member(row, name, chosen)

    def _add_member(self, row: tuple[int, ...], name: str, chosen: str) -> Iterator[Event]:
        if (split := _core.split_name(chosen, True)) is None:
            return
        key, field = split
        if not self._samples or self._samples[0]["__key__"] != key:
            yield from self._close_sample()
            self._samples.append({**self._template, "__key__": key})
        sample, path, header = self._samples[0], self._window.path, row[0]
        if field in sample:
            yield InputError(
                f"{path}, offset {header}: the sample {key!r} has the field {field!r} twice (duplicate file "
                f"name {name!r}). Give each member a name of its own, or leave one out with select_files."
            )
        else:
            yield from self._fill(sample, field, row, name)

    def _fill(self, sample: Sample, field: str, row: tuple[int, ...], name: str) -> Iterator[Event]:
        """Set `sample[field]` to a member's content, or drop the open sample."""
        path, header, kind = self._window.path, row[0], row[-2]
        if kind <= SPARSE:
            sample[field] = tar.read_content(self._window, row, self._damages.append)
            self._dropping |= sample[field] is None
            yield from self._report_damage()
        else:
            try:
                sample[field] = self._follow(header, name)
            except MemoryError:
                raise out_of_memory(path, header) from None
            except ValueError as error:
                self._dropping = True
                yield InputError(
                    f"{path}, offset {header}: cannot follow the link {name!r}: {error}. Make the archive "
                    "with `tar --dereference --hard-dereference`, or leave the link out with select_files."
                )

    def _follow(self, offset: int, name: str) -> bytes:
        """Return the content of the link at `offset`, or raise ValueError with the reason."""
        listing, targets = self._links = self._links or self._read_link_targets()
        link = int(listing.offsets.searchsorted(np.uint64(offset)))
        if link == len(listing.offsets) or listing.offsets[link] != offset or listing.name(link) != name:
            raise ValueError("the archive was different when it was read again")
        row = listing.members[link]
        if row["kind"] > SPARSE or row["header"] == offset:
            raise ValueError("it leads to no file in the archive")
        if listing.losses.offsets and min(listing.losses.offsets) < max(offset, int(row["header"])):
            raise ValueError("the file it leads to may have been lost to damage")
        entry = targets.read_at(int(row["header"]), int(row["header_size"]) + int(row["stored"]))
        return bytes(tar.member_data(entry, row))

    def _read_link_targets(self) -> tuple[ArchiveListing, SequentialEntries]:
        """Read the archive twice more: to list it, and to save the files that links lead to."""
        if self._reopen is None:
            raise ValueError("this stream can be read only once")
        with window_over(self._reopen(), TAR) as window:
            listing = tar.list_archive(window, lambda damage: None)
        members = listing.members
        linked = members[(members["header"] != listing.offsets) & (members["kind"] <= SPARSE)]
        with window_over(self._reopen(), TAR) as window:
            targets = self._resources.enter_context(SequentialEntries(window, linked))
            targets.save_first()
        return listing, targets

    def _report_damage(self) -> Iterator[Event]:
        while self._damages:
            self._samples, self._dropping = [], True
            yield self._error(self._damages.pop(0))

    def _end_unterminated(self) -> Iterator[Event]:
        """Accept a missing end marker if the last sample has the usual fields, and no other shard has one."""
        window, what = self._window, "the archive has no end-of-archive blocks, so it may be truncated"
        if self._samples and self._usual_fields and self._usual_fields <= self._last_fields(self._samples):
            if not (
                cuts := self._seen.endings.add(window.path, window.offset, False, self._has_whole_sibling)
            ):
                warn(f"{window.path}: {what}")
            yield from self._close_sample()
            yield from map(self._error, cuts)
        else:
            yield self._error(
                Damage(window.path, window.offset, 0, f"{what}, and its last sample may be incomplete")
            )

    @staticmethod
    def _error(damage: Damage) -> CorruptDataError:
        return CorruptDataError(
            f"{damage.path}, offset {damage.offset}: {damage.problem()} Restore the shard, or read the "
            "samples that are whole with handler=wds.warn_and_continue.",
            damage.path,
            damage.offset,
        )


def _key_and_field(member: Sample) -> tuple[str, str]:
    """Split a member's name. macOS puts `._x.jpg` among the members of `x`, so it counts as one of them."""
    name = member["fname"]
    return _core.split_name(re.sub(r"(^|/)\._(?=[^/]*$)", r"\1", name) if "._" in name else name, True) or (
        name,
        "",
    )


def _leading(members: Iterable[Sample], member: Sample) -> list[Sample]:
    """Return the first members, as long as they have the key of `member`."""
    key = _key_and_field(member)[0]
    return list(itertools.takewhile(lambda other: _key_and_field(other)[0] == key, members))


class MemberStream(SampleStream):
    """Yields lists of members, each `template` with `fname` and `data`, for a reader that groups them itself.

    The members of one sample are held back, and dropped, together: `_samples` is those of the open one.
    Names that `skip` matches are left out.
    """

    def __init__(
        self,
        window: Window,
        template: Sample,
        choose: Callable[[str], str | None] | None,
        reopen: Callable[[], File] | None,
        skip: re.Pattern[str] | None,
        endings: Endings,
        has_whole_sibling: Callable[[], bool],
    ) -> None:
        seen = Seen(endings, scattered=True)  # The reader may join them.
        super().__init__(window, template, choose, reopen, seen, has_whole_sibling)
        self._skip = skip

    def _take_all(self, members: Any, text: bytes) -> Iterator[Event]:
        data, template, skip = self._window.data, self._template, self._skip
        starts = (members["header"] + members["header_size"]).astype(np.int64) - self._window.offset
        ends = starts + members["size"].astype(np.int64)
        unusual = (members["kind"] != FILE) | (members["starts_archive"] != 0) | (ends > len(data))
        unusual |= (members["size"] > len(data)) | (starts < 0) | (self._choose is not None)
        spans = zip(members["text"].tolist(), (members["text"] + members["text_size"]).tolist(), strict=True)
        if text.isascii():
            joined = text.decode()
            names = [joined[start:end] for start, end in spans]
        else:
            names = [decode_name(text[start:end]) for start, end in spans]
        rows, done = zip(names, starts.tolist(), ends.tolist(), strict=True), 0
        for stop in [*np.flatnonzero(unusual).tolist(), len(members)]:
            plain = [
                {**template, "fname": name, "data": data[start:end].tobytes()}
                for name, start, end in itertools.islice(rows, stop - done)
            ]
            if skip is not None and (skip is not META or b"__" in text):
                plain = [member for member in plain if not skip.match(member["fname"])]
            if plain:
                yield from self._add(plain)
            if next(rows, None):
                yield from self._take(members[stop].item(), text)
            done = stop + 1

    def _add_member(self, row: tuple[int, ...], name: str, chosen: str) -> Iterator[Event]:
        if self._skip is None or not self._skip.match(name):
            member = {**self._template, "fname": chosen}
            yield from self._add([member])
            yield from self._fill(member, "data", row, name)

    def _add(self, members: list[Sample]) -> Iterator[Event]:
        """Add the members that continue the open sample, release the whole ones, and keep the last open."""
        head = _leading(members, (self._samples or members)[0])
        self._samples += head
        if len(head) < len(members):
            yield from self._close_sample()
            self._samples, last = members[len(head) :], len(_leading(reversed(members), members[-1]))
            if len(self._samples) > last:
                yield self._release(len(self._samples) - last)

    def _last_fields(self, samples: list[Sample]) -> set[str]:
        splits = (_core.split_name(m["fname"], True) for m in _leading(reversed(samples), samples[-1]))
        return {split[1] if split else "" for split in splits}
