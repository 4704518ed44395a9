"""The TFRecord format: records with checksums, whose keys are one of their features."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfd import _core
from tfd._compression.stream import is_cut
from tfd._formats.format import Format, RecordRanges, Salvage, ScanJob, Spool
from tfd._formats.tfrecord import HEADER, OVERHEAD, Chunk, frame_ahead, read_chunks
from tfd._storage.window import BLOCK_BYTES, Window
from tfd._util.progress import Progress
from tfd._util.threads import ordered_map
from tfd.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tfd._formats.format import Pieces, Sections

_THREAD_BYTES = 64 << 20  # A file is scanned on idle CPUs too, if each gets this much.
_MAX_THREADS = 16  # Each holds about two blocks in memory.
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
        threads = min(job.cpus, _MAX_THREADS, (window.stream.size or 0) // _THREAD_BYTES)
        # Records that straddle most blocks are quicker to read whole than to piece together.
        if threads == 1 or int.from_bytes(window.data[:8], "little") > BLOCK_BYTES // 2:
            threads = 0
        name = None if job.key is None else job.key.encode()

        def index(chunk: Chunk) -> tuple[NDArray[Any], NDArray[np.uint8]]:
            return _core.index_frames(chunk.data, chunk.spans, chunk.offset, name)

        all_rows, all_keys = Spool(job.keep), Spool(job.keep)
        text, report = 0, job.progress.follow(window.stream)
        chunks = read_chunks(frame_ahead(window, threads, verify=True), job.on_damage)
        # This thread alone finds the keys as fast as two threads read.
        with contextlib.closing(
            ordered_map(index, chunks, threads if threads > 2 else 0, threads)
        ) as indexed:
            for rows, keys in indexed:
                if text + len(keys) > _MAX_KEY_TEXT:
                    raise InputError(
                        f"{window.path}: its values of {job.key!r} add up to more than 4 GiB, the limit for "
                        "one file. Split the file, choose a shorter feature as the key, or read it with "
                        "tfd.Dataset(key=None)."
                    )
                rows["key_end"] += text
                text += len(keys)
                all_rows.add(rows)
                all_keys.add(keys)
                report()
        return {"rows": all_rows.pieces(), "keys": all_keys.pieces()}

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
