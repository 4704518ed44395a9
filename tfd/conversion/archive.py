"""Converting one archive. A `Job`, `convert_archive` and its result can all be pickled."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from dataclasses import dataclass
from typing import NamedTuple

from tfd.conversion import receipt
from tfd.conversion.records import Contents, holds
from tfd.errors import CorruptDataError, Error, InputError
from tfd.example.encoding import encode_example
from tfd.scan.records import read_records
from tfd.storage import outputs
from tfd.storage.atomic import sync_path
from tfd.storage.files import size_and_stamp
from tfd.storage.remote import Url
from tfd.storage.remote.objects import stamp_of
from tfd.storage.tar_listing import KeyRule
from tfd.storage.tar_samples import OnProgress
from tfd.writer import TFRecordWriter

# File times can be this coarse, so a younger file may change again and keep its time.
_SETTLED_NS = 2 * 10**9


class Job(NamedTuple):
    source: str
    output: str
    key_rule: KeyRule = "last_dot"
    delete: bool = False


@dataclass(frozen=True)
class Converted:
    """What became of one archive."""

    source: str
    output: str
    records: int
    skipped: bool = False  # The output was already finished.
    replaced: bool = False  # The output took the place of a file with other content.
    deleted: bool = False
    # How the output may hold less than the archive, which is then never deleted.
    losses: tuple[str, ...] = ()
    hint: str | None = None  # Why another key rule may suit the archive better.


class _State(NamedTuple):
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: str) -> _State:
        if isinstance(path, Url):
            size, stamp = size_and_stamp(path)
            return cls(size, stamp and stamp_of(f"{path} {stamp}"), 0)
        status = os.stat(path)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def confirm(self, path: str) -> None:
        if self != self.of(path):
            raise Error(f"{path} changed while it was being converted. Run again when it is complete.")


def convert_archive(job: Job, progress: OnProgress = None) -> Converted:
    """See that the output holds the archive's samples. `progress` is told of bytes read, and may raise."""
    source, output = job.source, job.output
    state = _State.of(source)
    origin = f"{job.key_rule} {state.size} {state.modified} {state.changed}"
    settled = time.time_ns() - state.changed > _SETTLED_NS
    if isinstance(source, Url):
        settled = state.modified != 0  # The server tells its versions apart.
    existed = outputs.is_file(output)
    remote = isinstance(source, Url) or isinstance(output, Url)
    if existed and (source == output if remote else os.path.samefile(source, output)):
        raise InputError(
            f"{source} would be replaced by its own output, {output}. Choose another place for it."
        )
    earlier = receipt.read(output) if existed else None
    if earlier and earlier.source == origin and not job.delete:
        return Converted(source, output, earlier.records, skipped=True, losses=earlier.losses)

    contents = Contents(source, job.key_rule, progress)
    delete = job.delete and not contents.losses
    only_copy = earlier is not None and earlier.only_copy
    records = _compare(contents, output, delete) if existed else None
    skipped = records is not None
    if records is None:
        if only_copy:
            raise InputError(
                f"{source} differs from {output}, which is the only copy of an archive deleted after "
                "its conversion. Move or remove that file, or choose another output directory."
            )
        records = _write(contents, job, state)
        if delete and _compare(contents, output, from_disk=True) != records:
            raise Error(
                f"{output} does not read back as it was written, so {source} is kept. Check the disk."
            )
    state.confirm(source)
    note = receipt.Receipt(origin if settled else "", records, contents.losses, only_copy)
    if delete:
        # First, so that a kill cannot leave it unmarked.
        receipt.write(output, note._replace(only_copy=True))
        try:
            outputs.remove(source)
        except OSError:
            receipt.write(output, note)
            raise
    else:
        receipt.write(output, note)
    replaced = existed and not skipped
    return Converted(source, output, records, skipped, replaced, delete, contents.losses, contents.hint)


def _scratch(output: str) -> str | None:
    return None if isinstance(output, Url) else os.path.dirname(output)


def _write(contents: Contents, job: Job, state: _State) -> int:
    if folder := _scratch(job.output):
        os.makedirs(folder, exist_ok=True)
    count = 0
    with (
        TFRecordWriter(job.output, compression=None, sync=job.delete) as writer,
        contextlib.closing(contents.records(folder)) as records,
    ):
        for features in records:
            writer.write(encode_example(features))
            count += 1
        state.confirm(job.source)
    return count


def _compare(contents: Contents, output: str, from_disk: bool) -> int | None:
    """The number of records, if `output` holds exactly the archive's. Otherwise None."""
    if from_disk and not isinstance(output, Url):
        _flush(output)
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
        if error.path == contents.path:
            raise
        return None
    except InputError:  # It is some other kind of file.
        return None
    return count


def _flush(path: str) -> None:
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
