"""The TFRecord format: records with checksums, whose keys are one of their features."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfd import _core
from tfd._compression.stream import is_cut
from tfd._formats.format import Format, RecordRanges, Salvage, ScanJob, Spool
from tfd._formats.tfrecord import HEADER, OVERHEAD, read_chunks, seek_frame
from tfd._storage.window import FileStream, Window
from tfd._util.progress import Progress
from tfd._util.threads import ordered_map
from tfd.errors import CorruptDataError, InputError

if TYPE_CHECKING:
    from tfd._formats.format import Pieces, Sections

# A large file is cut among idle CPUs, in stretches of at least this size.
_STRETCH_BYTES = 16 << 20
_MAX_KEY_TEXT = (1 << 32) - 1
_SET_MEMBER = re.compile(r"(\d+)_of_(\d+)\.")


class TFRecord(Format):
    name, title, noun = "tfrecord", "TFRecord", "a TFRecord file"
    suffixes = "(?:tfrecords?|tfrecs?|tfr|records?){packed}{shard}{packed}"
    index_suffix = ".index"
    has_checksums = True

    def starts(self, head: bytes) -> bool:
        return _core.find_frame(head[:HEADER]) == 0

    def find_header(self, data: memoryview) -> int:
        return _core.find_frame(data)

    def index_stem(self, first: str, paths: Sequence[str]) -> str:
        return f"all{len(paths)}" if _is_complete_set(paths) else f"{first}_unified_tot{len(paths)}"

    def scan(self, window: Window, job: ScanJob) -> Pieces:
        size = window.stream.size or 0
        stretches = min(job.cpus, size // _STRETCH_BYTES)
        try:
            return (stretches > 1 and _scan_in_stretches(job, size, stretches)) or _scan(window, job)
        except OverflowError:
            raise InputError(
                f"{window.path}: its values of {job.key!r} add up to more than 4 GiB, the limit for one "
                "file. Split the file, choose a shorter feature as the key, or read it with "
                "tfd.Dataset(key=None)."
            ) from None

    def ranges(self, section: Sections) -> RecordRanges:
        rows = section("rows")
        starts = rows["offset"].astype(np.int64)
        stops = starts + rows["length"] + OVERHEAD
        return RecordRanges(
            starts, stops, rows["crc"], np.arange(len(rows)), rows["key_end"], section("keys")
        )

    def copy_intact(
        self, reopen: Callable[[], Window], found: Salvage, progress: Progress
    ) -> Iterator[memoryview]:
        with reopen() as window:
            report = progress.follow(window.stream)
            for chunk in read_chunks(window, found.damage.append):
                found.end = chunk.offset + len(chunk.data)
                found.records += len(chunk.spans)
                report()
                yield chunk.data
        if found.damage and found.damage[-1].offset >= found.end:  # Is the file cut in or after that record?
            with reopen() as window:
                whole = window.skip(found.damage[-1].offset) and window.need(HEADER)
                if whole and _core.find_frame(window.data[:HEADER]) == 0:
                    whole = window.skip(int.from_bytes(window.data[:8], "little") + OVERHEAD)
                found.truncated = is_cut(window) if window.failure else not whole


TFRECORD = TFRecord()


def _is_complete_set(paths: Sequence[str]) -> bool:
    """Return whether the names are `XXXXX_of_NNNNN.*` for every XXXXX from 0 to NNNNN."""
    seen = set()
    for path in paths:
        match = _SET_MEMBER.match(path.rpartition("/")[2])
        if match is None or int(match[2]) != len(paths) - 1:
            return False
        seen.add(int(match[1]))
    return seen == set(range(len(paths)))


def _scan(window: Window, job: ScanJob) -> Pieces:
    name = None if job.key is None else job.key.encode()
    all_rows, all_keys = Spool(job.keep), Spool(job.keep)
    text, report = 0, job.progress.follow(window.stream, window.offset)
    for chunk in read_chunks(window, job.on_damage):
        rows, keys = _core.index_frames(chunk.data, chunk.spans, chunk.offset, name, text)
        all_rows.add(rows)
        all_keys.add(keys)
        text += len(keys)
        report()
    return {"rows": all_rows.pieces(), "keys": all_keys.pieces()}


def _scan_in_stretches(job: ScanJob, size: int, count: int) -> Pieces | None:
    """Guess where records start, and scan between the guesses. Returns None on a wrong guess or damage.

    The first stretch starts on a record, and each must end exactly on the next one's start, so success
    proves every guess.
    """

    def guess(offset: int) -> int:
        with Window(FileStream(job.path.open(), offset, size), offset) as window:
            seek_frame(window)
            return window.offset

    def stretch(ends: tuple[int, int]) -> Pieces:
        with Window(FileStream(job.path.open(), *ends), ends[0]) as window:
            return _scan(window, job._replace(on_damage=None))

    cuts = [0, *(guess(size * i // count) for i in range(1, count)), size]
    joined: Pieces = {"rows": [], "keys": []}
    text = 0
    try:
        for pieces in ordered_map(stretch, itertools.pairwise(cuts), count):
            before, text = text, text + sum(map(len, pieces["keys"]))
            if text > _MAX_KEY_TEXT:
                raise OverflowError
            for piece in pieces["rows"]:
                if before:
                    rows = np.asarray(piece)
                    rows["key_end"] += before
                joined["rows"].append(job.keep(rows) if before else piece)
            joined["keys"] += pieces["keys"]
    except CorruptDataError:
        return None
    return joined
