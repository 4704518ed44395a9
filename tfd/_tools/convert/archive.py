"""Converting one archive. A `Job`, `convert_archive` and its result can all be pickled.

Another process may be converting to the same output. A new output is therefore published only if its name is
still free. An existing one is replaced or marked only under its lock, and only if it is still the file that
was compared.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tfd._core import FrameBuffer
from tfd._features.encoding import encode_example
from tfd._formats import TAR
from tfd._formats.sniff import open_window, sniff
from tfd._formats.tar.archive import OnProgress
from tfd._formats.tar.listing import KeyRule
from tfd._formats.tar.walk import list_archive
from tfd._read.scan.records import read_records
from tfd._storage import outputs
from tfd._storage.atomic import AtomicFile, require_rename, sync_path
from tfd._storage.remote.objects import version_of
from tfd._storage.store import Location
from tfd._tools.convert import receipt
from tfd._tools.convert.records import Contents, StoredRecords, contents_of, holds
from tfd.errors import CorruptDataError, Error, InputError
from tfd.writer._guard import holds_data
from tfd.writer._records import DRAIN_BYTES
from tfd.writer._sink import new_compressor

# File times can be this coarse, so a younger file may change again and keep its time.
_SETTLED_NS = 2 * 10**9
MAYBE_ITSELF = "an output that was there already may be this very file under another path"


class Job(NamedTuple):
    source: Location
    output: Location
    key_rule: KeyRule = "last_dot"
    delete: bool = False
    compression: str | None = None
    neighbours: tuple[Location, ...] = ()  # A few inputs of the same folder.


@dataclass(frozen=True)
class Converted:
    """What became of one archive."""

    source: str
    output: str
    records: int
    skipped: bool = False  # The output was already finished.
    replaced: bool = False  # The output replaced a file with other content.
    deleted: bool = False
    # How the output may hold less than the archive, which is then never deleted.
    losses: tuple[str, ...] = ()
    hint: str | None = None  # Why another key rule may suit the archive better.
    backup: str | None = None  # Where the replaced file is now, unless it was an earlier output of tfd's.


class State(NamedTuple):
    """What shows whether an input has changed."""

    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: Location) -> State:
        size, version, _, ctime = path.stat()
        if path.store.exact_versions:  # Equal ETags of two objects must not pass for one object.
            version = version and version_of(f"{path} {version}")
        return cls(size, version, ctime)

    def confirm(self, path: Location) -> None:
        if self != self.of(path):
            raise Error(f"{path} changed while it was being converted. Run again when it is complete.")


def version_of_file(output: Location) -> tuple[int, ...] | None:
    """Return what tells one file of this name from the next, or None if there is none."""
    return output.stat()[:3] if output.is_file() else None  # Not the ctime, which a receipt changes.


def _conflict(job: Job) -> Error:
    return Error(
        f"{job.output} was written by another process while {job.source} was being converted to it. "
        "The input is kept. Give each job its own output directory."
    )


@contextlib.contextmanager
def _locked_output(job: Job, version: tuple[int, ...] | None) -> Iterator[receipt.Receipt | None]:
    """Lock the output, check that it is still `version`, and give its current receipt."""
    with outputs.locked(job.output):
        if version_of_file(job.output) != version:
            raise _conflict(job)
        yield receipt.read(job.output)


def name_and_size(path: Location) -> tuple[str, int]:
    """Return what a file keeps under a link, another URL or another mount."""
    return path.resolved().name, path.stat().size


@contextlib.contextmanager
def locked_folders(paths: Iterable[Location]) -> Iterator[None]:
    """Lock these files' folders, or two jobs in opposite directions could each delete the other's copy."""
    with contextlib.ExitStack() as stack:
        for folder in sorted({path.resolved().sibling("") for path in paths}):
            stack.enter_context(outputs.locked(folder))
        yield


def _check_replaceable(job: Job, earlier: receipt.Receipt | None) -> None:
    if earlier is not None and earlier.only_copy:
        raise InputError(
            f"{job.source} differs from {job.output}, which is the only copy of an archive deleted after "
            "its conversion. Move or remove that file, or choose another output directory."
        )


def _check_not_shorter(contents: Contents | StoredRecords, job: Job, records: int) -> None:
    """Refuse to replace an output's records with none, or with fewer from an input that may be incomplete."""
    earlier = receipt.read(job.output)
    doubts = contents.reasons_to_keep() if earlier and records < earlier.records else ()
    if doubts or (not records and holds_data(job.output)):
        raise InputError(
            f"{job.source} has fewer records than {job.output}, which is not replaced"
            f"{': ' + doubts[0] if doubts else ''}. Restore the input, or remove that file."
        )


@functools.lru_cache(16)
def _is_terminated(archive: Location, state: State) -> bool:
    with open_window(archive, TAR) as window:
        return list_archive(window).is_terminated


def _check_not_cut(contents: Contents, job: Job) -> None:
    """Refuse an archive that lacks the end blocks of its neighbours. Its output would look whole."""
    size, is_terminated = contents.ending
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


def convert_archive(job: Job, progress: OnProgress = None) -> Converted:
    """Convert an archive, unless its output is finished. `progress` gets the bytes read, and may raise."""
    source, output = job.source, job.output
    state = State.of(source)
    origin = f"{job.key_rule} {state.size} {state.modified} {state.changed} {job.compression or ''}".rstrip()
    settled = time.time_ns() - state.changed > _SETTLED_NS
    if source.store.exact_versions:
        settled = state.modified != 0  # The server tells its versions apart.
    version = version_of_file(output)
    existed = version is not None
    if existed and source.is_same_file(output):
        raise InputError(
            f"{source} would be replaced by its own output, {output}. Choose another place for it."
        )
    earlier = receipt.read(output) if existed else None
    if earlier and earlier.source == origin and not job.delete:
        return Converted(source.text, output.text, earlier.records, skipped=True, losses=earlier.losses)

    contents = contents_of(source, job.key_rule, progress)
    if isinstance(contents, Contents):
        _check_not_cut(contents, job)
    losses = contents.reasons_to_keep() if job.delete else contents.losses
    if job.delete and existed and name_and_size(source) == name_and_size(output):
        losses += (MAYBE_ITSELF,)
    delete = job.delete and not losses
    records = _compare(contents, job, delete) if existed else None
    skipped, backup = records is not None, None
    if records is None:
        _check_replaceable(job, earlier)
        try:
            records, backup = _write(contents, job, state, version)
        except FileExistsError:
            version = version_of_file(output)
            if version is None:  # It is the output's folder that could not be made.
                raise
            # The other process may have converted the same data.
            if (records := _compare(contents, job, delete)) is None:
                raise _conflict(job) from None
            skipped = True
        else:
            version = version_of_file(output)
            if delete and _compare(contents, job, from_disk=True) != records:
                raise Error(
                    f"{output} does not read back as it was written, so {source} is kept. "
                    "Check the disk, and that no other process writes that file."
                )
    reversible = delete and isinstance(contents, StoredRecords)
    with locked_folders([source, output] if reversible else []), _locked_output(job, version) as current:
        state.confirm(source)
        only_copy = skipped and current is not None and current.only_copy
        note = receipt.Receipt(origin if settled else "", records, contents.losses, only_copy)
        if delete:
            _delete_source(job, state, version, note)
        elif skipped or current in (None, receipt.STALE):  # Or another process has been there since.
            receipt.write(output, note)
    replaced = existed and not skipped
    return Converted(
        source.text, output.text, records, skipped, replaced, delete, losses, contents.hint, backup
    )


def _delete_source(job: Job, state: State, version: tuple[int, ...] | None, note: receipt.Receipt) -> None:
    """Delete the input, if it and the output are still the two files that were compared."""
    # First, so that a kill cannot leave the output unmarked.
    receipt.write(job.output, note._replace(only_copy=True))
    if version_of_file(job.output) != version:  # A remote file has no lock, and other programs take none.
        raise _conflict(job)
    try:
        state.confirm(job.source)
        job.source.remove()
    except (Error, OSError):
        if job.source.is_file():
            receipt.write(job.output, note)
        raise


def _scratch(output: Location) -> str | None:
    return output.folder if output.store.is_mounted else None


def _write(
    contents: Contents | StoredRecords, job: Job, state: State, replacing: tuple[int, ...] | None
) -> tuple[int, str | None]:
    """Write and publish the output. Return its number of records, and the backup of what it replaced."""
    if folder := _scratch(job.output):
        os.makedirs(folder, exist_ok=True)
    require_rename(job.output)
    count, backup, frames = 0, None, FrameBuffer()
    compressor = new_compressor(job.compression)

    def stored() -> bytes | memoryview:
        return compressor.compress(frames.take()) if compressor else frames.take()

    with (
        AtomicFile(job.output, sync=job.delete, replace=False) as output,
        contextlib.closing(contents.records(folder)) as records,
    ):
        for record in records:
            if frames.add(record if isinstance(record, bytes) else encode_example(record)) >= DRAIN_BYTES:
                output.file.write(stored())
            count += 1
        output.file.write(stored())
        if compressor:
            output.file.write(compressor.flush())
        state.confirm(job.source)
        if replacing is not None:
            output.file.flush()
            _check_not_shorter(contents, job, count)
            if job.delete:
                sync_path(output.temp_path)  # Before the lock, which must be brief.
            with _locked_output(job, replacing) as earlier:
                _check_replaceable(job, earlier)
                if earlier is None and job.output.stat().size:  # Nothing shows that tfd wrote it.
                    backup = outputs.back_up(job.output).text
                output.replace = backup is None or not job.output.store.is_mounted
                output.commit()
    return count, backup


def _compare(contents: Contents | StoredRecords, job: Job, from_disk: bool) -> int | None:
    """Return the number of records, if the output holds exactly the archive's. Otherwise None."""
    output = job.output
    if job.compression and sniff(output).compression != job.compression:
        return None
    if from_disk and output.local_path:
        flush(output.local_path)
    count = 0
    try:
        with (
            read_records([output]) as found,
            contextlib.closing(contents.records(_scratch(output))) as wanted,
        ):
            for payload, features in itertools.zip_longest(found, wanted):
                if payload is None or features is None or not holds(payload, features):
                    return None
                count += 1
    except CorruptDataError as error:
        if error.path == contents.path.text:
            raise
        return None
    except InputError:  # It is some other kind of file.
        return None
    return count


def flush(path: str) -> None:
    """Put a file and the folders above it on the disk, and have the next read come from there."""
    path = os.path.realpath(path)
    sync_path(path)
    sync_path(folder := os.path.dirname(path))
    while folder != (folder := os.path.dirname(folder)):  # They too may be new.
        with contextlib.suppress(OSError):
            sync_path(folder)
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file, contextlib.suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
