"""Rewrites the records of many files as one new set of shards, in order or shuffled.

No file is ever replaced. The same inputs and options give the same records, so a shard that is there already
must hold what this run would write. That is how a run that was killed is finished.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import itertools
import os
import re
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfd._features.encoding import encode_example
from tfd._formats import TFRECORD
from tfd._formats.sniff import sniff
from tfd._formats.tar.endings import Endings
from tfd._formats.tar.listing import KeyRule
from tfd._index.config import IndexConfig
from tfd._index.neighbours import emptied_shards
from tfd._inputs import numbering
from tfd._order.order import Order
from tfd._order.shuffles import FullShuffle
from tfd._read.scan.records import read_records
from tfd._storage import outputs
from tfd._storage.atomic import require_rename, sync_path
from tfd._storage.damage import Shortfall
from tfd._storage.store import TEMP_SUFFIX, Location
from tfd._tools.convert import receipt
from tfd._tools.convert.archive import (
    MAYBE_ITSELF,
    Converted,
    State,
    flush,
    locked_folders,
    name_and_size,
    version_of_file,
)
from tfd._tools.convert.records import Contents, contents_of, suffix_for
from tfd._util.progress import Progress
from tfd.dataset import Dataset
from tfd.errors import CorruptDataError, Error, InputError
from tfd.writer import TFRecordWriter

_POSITIONS_AT_ONCE = 1 << 14
_ANY_SHARD = r"-\d+-of-\d+\.tfrecord(?:\.\w+)?"


class Resharding(NamedTuple):
    sources: Sequence[Location]
    folder: Location
    name: str
    shards: int | None  # None for as many as there are sources.
    compression: str | None
    seed: int | None  # None keeps the order.
    key_rule: KeyRule
    delete: bool


def reshard(job: Resharding) -> list[Converted]:
    """Write the shards, and return what became of each source. Its `output` is a glob for the whole set."""
    _check_places(job)
    states = [State.of(source) for source in job.sources]
    for loss in emptied_shards(IndexConfig(tuple(sorted(job.sources)), TFRECORD)):
        raise _incomplete(loss)
    endings = Endings()
    passes = 3 if job.delete else 2
    with Progress("Converting", passes * sum(state.size for state in states)) as progress:
        counts, losses, hints = zip(
            *(_survey(job, path, progress, endings) for path in job.sources), strict=True
        )
        total = sum(counts)
        targets = _targets(job, total)
        order = Order(total, 0) if job.seed is None else FullShuffle(total, job.seed)
        versions, written = _write(job, targets, order, states, progress)
        if job.delete and (found := {name_and_size(path) for path in targets if path not in written}):
            losses = tuple(
                (*reasons, MAYBE_ITSELF) if name_and_size(source) in found else reasons
                for source, reasons in zip(job.sources, losses, strict=True)
            )
        doomed = [job.delete and not reasons for reasons in losses]
        if any(doomed):
            _compare(job, targets, order, progress)
            _delete(job, versions, total, states, doomed)
    pattern = f"{glob.escape(job.name)}-*-of-{len(targets):05d}.tfrecord{suffix_for(job.compression)}"
    output = job.folder.with_path(glob.escape(job.folder.path)) if job.folder.local_path else job.folder
    return [
        Converted(source.text, output.child(pattern).text, count, not written, False, deleted, reasons, hint)
        for source, count, deleted, reasons, hint in zip(
            job.sources, counts, doomed, losses, hints, strict=True
        )
    ]


def _check_places(job: Resharding) -> None:
    if not job.name or job.name.startswith(".") or re.search(r"[/\0]", job.name):
        raise InputError(f"{job.name!r} cannot start the name of a shard. Give a word such as 'train'.")
    # Files that are listed, as by a shell's `data/*`, may be merged, but not for good.
    sources = list(job.sources) if job.delete else []
    for mixture in [*numbering.mixtures(numbering.sets_of(sources)), *numbering.merged_splits(sources)]:
        raise InputError(f"{mixture} To merge them, leave out delete= or --delete.")
    for source in job.sources:
        if source.is_pipe():
            raise InputError(f"{source} is not a regular file. Save it to one: it is read twice.")
        # Or a second run, after a kill, would take the new shards for inputs too.
        beside = {path.sibling("").resolved().text.rstrip("/") for path in (source, source.resolved())}
        if job.folder.resolved().text.rstrip("/") in beside:
            raise InputError(
                f"{job.folder} holds the input {source}, so it would have each record twice. "
                "Choose another output directory."
            )


def _incomplete(loss: Shortfall) -> CorruptDataError:
    """The new shards would look whole, and hide the loss."""
    message = f"{loss.path}: {loss.what}. Restore the file, or leave it out of the inputs."
    return CorruptDataError(message, loss.path, loss.offset)


def _survey(
    job: Resharding, source: Location, progress: Progress, endings: Endings
) -> tuple[int, tuple[str, ...], str | None]:
    """Check and count a source's records before anything is written. Also return its losses and hint."""
    contents = contents_of(source, job.key_rule, progress.add)
    if isinstance(contents, Contents):
        for loss in endings.add(source.text, *contents.ending):
            raise _incomplete(loss)
    losses = contents.reasons_to_keep() if job.delete else contents.losses
    return sum(1 for _ in contents.records(None)), losses, contents.hint


def _targets(job: Resharding, total: int) -> list[Location]:
    count = job.shards or min(len(job.sources), max(total, 1))
    if count > max(total, 1):
        raise InputError(f"{total:,} records cannot fill {count:,} shards. Ask for fewer.")
    suffix = suffix_for(job.compression)
    return [job.folder.child(f"{job.name}-{n:05d}-of-{count:05d}.tfrecord{suffix}") for n in range(count)]


def _share(total: int, shard: int, shards: int) -> int:
    return total // shards + (shard < total % shards)


def _taken(job: Resharding, path: Location) -> InputError:
    return InputError(
        f"{path} is in the way: it is not a shard that these inputs and options give. Nothing was replaced "
        "or deleted. Choose another output directory, or another name with name= or --name."
    )


def _refuse_other_sets(job: Resharding, targets: list[Location]) -> None:
    """Raise if the folder has a shard of this name with another count or compression."""
    ours = {target.name for target in targets}
    with contextlib.suppress(FileNotFoundError):
        for path in job.folder.store.list(job.folder).files if job.folder.store.can_list else ():
            if path.name not in ours and re.fullmatch(re.escape(job.name) + _ANY_SHARD, path.name):
                raise _taken(job, path)


def _in_order(job: Resharding, progress: Progress) -> Generator[bytes, None, None]:
    for source in job.sources:
        with contextlib.closing(contents_of(source, job.key_rule, progress.add).records(None)) as records:
            for record in records:
                yield record if isinstance(record, bytes) else bytes(encode_example(record))


def _positions(order: Order) -> Iterator[int]:
    """Yield, for each record of the output, its position among the sources' records."""
    for start in range(0, order.length, _POSITIONS_AT_ONCE):
        stop = min(order.length, start + _POSITIONS_AT_ONCE)
        yield from order.at(0, np.arange(start, stop, dtype=np.int64)).tolist()


def _changed(job: Resharding) -> Error:
    return Error(
        f"An input changed while it was being converted to {job.folder}. Run again when it is complete."
    )


def _shuffled(
    job: Resharding, order: Order, scratch: str, progress: Progress
) -> Generator[bytes, None, None]:
    """Read by position: from the sources if they are plain local TFRecord files, or else from such a copy."""
    paths: Sequence[Location | str] = job.sources
    if not all(path.local_path and sniff(path)[:2] == (TFRECORD, None) for path in job.sources):
        paths = [os.path.join(scratch, "records" + TEMP_SUFFIX)]
        with TFRecordWriter(str(paths[0]), None, atomic=False) as writer:
            for record in _in_order(job, progress):
                writer.write(record)
    with Dataset(paths, key=None, index_file=os.path.join(scratch, "index"), io="pread") as dataset:
        if len(dataset) != order.length:
            raise _changed(job)
        for record in map(dataset.raw, _positions(order)):
            progress.add(len(record))
            yield record


def _holds(path: Location, records: Iterable[bytes]) -> bool:
    with contextlib.ExitStack() as stack:
        try:
            found = stack.enter_context(read_records([path]))
            return all(theirs == ours for theirs, ours in itertools.zip_longest(found, records))
        except CorruptDataError as error:
            if error.path != path.text:
                raise
            return False


def _write(
    job: Resharding, targets: list[Location], order: Order, states: list[State], progress: Progress
) -> tuple[dict[Location, tuple[int, ...] | None], set[Location]]:
    """Write the missing shards, then publish them. Return each shard's version, and which are new."""
    job.folder.store.make_folder(job.folder)
    require_rename(targets[0])
    _refuse_other_sets(job, targets)
    versions = {target: version_of_file(target) for target in targets}
    staged: dict[Location, str] = {}
    with tempfile.TemporaryDirectory(TEMP_SUFFIX, ".shards.", job.folder.local_path) as scratch:
        records = (
            _shuffled(job, order, scratch, progress) if job.seed is not None else _in_order(job, progress)
        )
        with contextlib.closing(records):
            for number, target in enumerate(targets):
                share = _exactly(job, records, _share(order.length, number, len(targets)))
                if versions[target] is None:
                    staged[target] = os.path.join(scratch, f"{number}{TEMP_SUFFIX}")
                    with TFRecordWriter(staged[target], job.compression, atomic=False) as writer:
                        for record in share:
                            writer.write(record)
                    if job.delete:
                        sync_path(staged[target])
                elif not _holds(target, share):
                    raise _taken(job, target)
            if next(records, None) is not None:
                raise _changed(job)
        for source, state in zip(job.sources, states, strict=True):
            state.confirm(source)
        with outputs.locked(job.folder):  # Or two sets could mix.
            _refuse_other_sets(job, targets)
            for target, path in staged.items():
                try:
                    target.store.put(path, target, replace=False)
                except FileExistsError:
                    raise _conflict(target) from None
                versions[target] = version_of_file(target)
    return versions, set(staged)


def _exactly(job: Resharding, records: Iterator[bytes], count: int) -> Iterator[bytes]:
    for _ in range(count):
        if (record := next(records, None)) is None:
            raise _changed(job)
        yield record


def _conflict(target: Location) -> Error:
    return Error(
        f"{target} was changed by another process during the conversion. The inputs are kept. "
        "Give each job its own output directory."
    )


def _digest(positions: Iterable[int], records: Iterable[bytes]) -> int:
    """Hash records with their positions, so that the order in which they come does not matter."""
    total = 0
    for position, record in itertools.zip_longest(positions, records):
        hashed = hashlib.sha256(f"{position} {record is None} ".encode())
        hashed.update(record or b"")
        total += int.from_bytes(hashed.digest(), "little")
    return total


def _compare(job: Resharding, targets: list[Location], order: Order, progress: Progress) -> None:
    """Raise unless the shards, read back from the disk, hold each record of a new reading in its place."""
    for target in targets:
        if target.local_path:
            flush(target.local_path)
    with read_records(targets) as found:
        if _digest(_positions(order), found) != _digest(range(order.length), _in_order(job, progress)):
            raise Error(
                f"The shards in {job.folder} do not read back as the inputs' records, so the inputs are "
                "kept. Check the disk, and that no other process writes those files."
            )


def _delete(
    job: Resharding,
    versions: dict[Location, tuple[int, ...] | None],
    total: int,
    states: list[State],
    doomed: list[bool],
) -> None:
    """Delete the sources, if they and the shards are still the files that were compared."""
    with locked_folders([*job.sources, *versions]):
        for number, (target, version) in enumerate(versions.items()):
            with outputs.locked(target):
                if version is None or version_of_file(target) != version:
                    raise _conflict(target)
                receipt.write(target, receipt.Receipt("", _share(total, number, len(versions)), (), True))
        for target, version in versions.items():  # A remote file has no lock, and other programs take none.
            if version_of_file(target) != version:
                raise _conflict(target)
        sources = list(itertools.compress(zip(job.sources, states, strict=True), doomed))
        for source, state in sources:
            state.confirm(source)
        for source, state in sources:
            if source.is_file():  # It may be a link to one that is gone by now.
                # Not the ctime, which removing another link to the same file changes.
                state._replace(changed=State.of(source).changed).confirm(source)
            source.remove()
