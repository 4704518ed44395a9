"""Samples from the adjacent members of a tar stream, in one pass and never in part."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from tfd import _core
from tfd._formats.sniff import window_over
from tfd._formats.tar import walk as tar
from tfd._formats.tar.archive import SequentialEntries
from tfd._formats.tar.listing import SPARSE, SYMLINK, ArchiveListing, decode_name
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


class SampleStream:
    """Yields lists of whole samples, and between them the errors that the reader may choose to skip.

    Each sample starts as a copy of `blank`. `choose` gives a member's new name, or None to leave it out.
    `reopen` opens the archive again, to follow links. A sample is held back until the next one starts. One
    that touches damage, on either side, may have lost a member to it and is dropped. The streams of one pass
    share `warned`, so that a warning about how the shards were made is given for one of them only.
    """

    def __init__(
        self,
        window: Window,
        blank: Sample,
        choose: Callable[[str], str | None] | None,
        reopen: Callable[[], File] | None,
        warned: set[str],
    ) -> None:
        self._warned = warned
        self._first_fields: dict[str, set[str]] = {}
        self._window, self._blank, self._choose, self._reopen = window, blank, choose, reopen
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
                done = 0
                while done < len(members):
                    if self._choose is None and not self._dropping:
                        done = _core.extend_samples(
                            members, text, done, window.data, window.offset, self._blank, self._samples
                        )
                    if len(self._samples) > 1:
                        yield self._release(len(self._samples) - 1)
                    if done < len(members):
                        yield from self._take(members[done].item(), text)
                        done += 1
        yield from self._report_damage()
        if window.offset == 0 and not window.data and window.failure is None:
            yield self._error(Damage(window.path, 0, 0, "the shard is empty"))
        elif walk.unterminated:
            yield from self._end_unterminated()
        else:
            yield from self._close_sample()

    def _release(self, count: int) -> list[Sample]:
        whole, self._samples = self._samples[:count], self._samples[count:]
        self._usual_fields = set(whole[-1])
        if "scattered" not in self._warned:
            self._warn_if_scattered(whole)
        return whole

    def _warn_if_scattered(self, samples: list[Sample]) -> None:
        """Warn if a key comes back with none of its earlier fields: that is one sample in parts."""
        first = self._first_fields
        if len(first) == _REMEMBERED and first.keys().isdisjoint(map(_key_of, samples)):
            return
        for sample in samples:
            key, fields = sample["__key__"], sample.keys() - self._blank.keys()
            if key in first and first[key].isdisjoint(fields):
                self._warned.add("scattered")
                warn(
                    f"{self._window.path}: the members of {key!r} are not adjacent, so they are read as "
                    "separate samples. Make the archive with `tar --sort=name`, or read it with tfd.Dataset, "
                    "which joins them."
                )
                return
            if len(first) < _REMEMBERED:
                first[key] = fields

    def _close_sample(self) -> Iterator[Event]:
        if self._samples and self._dropping:
            self._samples, self._dropping = [], False
        elif self._samples:
            yield self._release(1)

    def _take(self, row: tuple[int, ...], text: bytes) -> Iterator[Event]:
        header, _, _, _, _, at, name_size, kind, starts_archive = row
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
        if chosen is None or (split := _core.split_name(chosen, True)) is None:
            return
        key, field = split
        if not self._samples or self._samples[0]["__key__"] != key:
            yield from self._close_sample()
            self._samples.append({**self._blank, "__key__": key})
        sample, path = self._samples[0], self._window.path
        if field in sample:
            yield InputError(
                f"{path}, offset {header}: the sample {key!r} has the field {field!r} twice (duplicate file "
                f"name {name!r}). Give each member a name of its own, or leave one out with select_files."
            )
        elif kind <= SPARSE:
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
        entry = targets.read(int(row["header"]), int(row["header_size"]) + int(row["stored"]))
        return bytes(tar.member_data(entry, row))

    def _read_link_targets(self) -> tuple[ArchiveListing, SequentialEntries]:
        """Read the archive twice more: to list it, and to save the files that links lead to."""
        if self._reopen is None:
            raise ValueError("this stream can be read only once")
        with window_over(self._reopen(), "tar") as window:
            listing = tar.list_archive(window, lambda damage: None)
        members = listing.members
        linked = members[(members["header"] != listing.offsets) & (members["kind"] <= SPARSE)]
        with window_over(self._reopen(), "tar") as window:
            targets = self._resources.enter_context(SequentialEntries(window, linked))
            targets.save_first()
        return listing, targets

    def _report_damage(self) -> Iterator[Event]:
        while self._damages:
            self._samples, self._dropping = [], True
            yield self._error(self._damages.pop(0))

    def _end_unterminated(self) -> Iterator[Event]:
        """Accept a missing end marker only if the last sample has the fields of the one before."""
        window, what = self._window, "the archive has no end-of-archive blocks, so it may be truncated"
        if self._samples and self._usual_fields and self._usual_fields <= self._samples[0].keys():
            warn(f"{window.path}: {what}")
            yield from self._close_sample()
        else:
            yield self._error(
                Damage(window.path, window.offset, 0, f"{what}, and its last sample may be incomplete")
            )

    @staticmethod
    def _error(damage: Damage) -> CorruptDataError:
        return CorruptDataError(
            f"{damage.path}, offset {damage.offset}: {damage.what}. Restore the shard, or read the samples "
            "that are whole with handler=wds.warn_and_continue.",
            damage.path,
            damage.offset,
        )
