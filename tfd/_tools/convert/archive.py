"""Converts one file to one output. A `Job`, `convert_archive` and its result can all be pickled."""

from __future__ import annotations

import functools
import time
from typing import NamedTuple

from tfd._formats import TAR
from tfd._formats.sniff import open_window
from tfd._formats.tar.archive import OnProgress
from tfd._formats.tar.listing import KeyRule
from tfd._formats.tar.walk import list_archive
from tfd._storage.store import Location
from tfd._tools.convert.mark import Mark, read_mark
from tfd._tools.convert.sources import State, TarSource, open_source
from tfd._tools.convert.transaction import Converted, Transaction
from tfd.errors import CorruptDataError, Error, InputError

# File times can be this coarse, so a younger file may change again and keep its time.
_TIME_RESOLUTION_NS = 2 * 10**9


class Job(NamedTuple):
    source: Location
    output: Location
    key_rule: KeyRule = "last_dot"
    delete: bool = False
    compression: str | None = None
    neighbours: tuple[Location, ...] = ()  # A few inputs of the same folder.


def convert_archive(job: Job, progress: OnProgress = None) -> Converted:
    """Convert an archive, unless its output is finished. `progress` gets the bytes read, and may raise."""
    path, output, state = job.source, job.output, State.of(job.source)
    if path.is_same_file(output):
        raise InputError(
            f"{path} would be replaced by its own output, {output}. Choose another place for it."
        )
    origin = f"{job.key_rule} {state.size} {state.version} {state.ctime} {job.compression or ''}".rstrip()
    if not job.delete and output.is_file() and (mark := read_mark(output)) and mark.origin == origin:
        return Converted(path.text, output.text, mark.records, skipped=True, losses=mark.losses)
    is_recent = time.time_ns() - state.ctime <= _TIME_RESOLUTION_NS
    if not state.version if path.store.exact_versions else is_recent:
        origin = ""  # The input could change and keep this state.
    source = open_source(path, state, job.key_rule, progress)
    if isinstance(source, TarSource):
        _check_not_truncated(source, job)
    mark = Mark(origin, 0, source.losses, False)
    return Transaction([source], {output: None}, job.compression, job.delete, mark).run(output.text)[0]


@functools.lru_cache(16)
def _is_terminated(archive: Location, state: State) -> bool:
    with open_window(archive, TAR) as window:
        return list_archive(window).is_terminated


def _check_not_truncated(source: TarSource, job: Job) -> None:
    """Refuse an archive that lacks the end blocks of its neighbours. Its output would look whole."""
    size, is_terminated = source.ending
    for other in () if is_terminated else job.neighbours:
        try:
            is_whole = other != job.source and not other.is_pipe() and _is_terminated(other, State.of(other))
        except FileNotFoundError:
            is_whole = job.delete  # Only whole archives are deleted.
        except (Error, OSError, ImportError):  # Its own job reports that.
            continue
        if is_whole:
            what = "lacks the end-of-archive blocks that others in its folder have" if size else "is empty"
            message = f"{job.source} {what}, so it is truncated. Restore it, or convert it on its own."
            raise CorruptDataError(message, job.source.text, size)
