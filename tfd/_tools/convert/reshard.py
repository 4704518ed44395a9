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
import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator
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
from tfd._order.shuffles import FullShuffle
from tfd._storage.atomic import AtomicFile
from tfd._storage.damage import Shortfall
from tfd._storage.local import local
from tfd._storage.outputs import locked, remove_leftovers, temp_files
from tfd._storage.store import TEMP_SUFFIX, Location
from tfd._tools.convert.sources import Record, Source, State, TarSource, changed, open_source
from tfd._tools.convert.transaction import Converted, Transaction, read_back
from tfd._util.progress import Progress
from tfd.dataset import Dataset
from tfd.errors import CorruptDataError, InputError
from tfd.writer._records import write_records
from tfd.writer._shard_set import files_in, shard_name, suffix_for

_POSITIONS_AT_ONCE = 1 << 14
_SCRATCH = ".shards."
_ANY_SHARD = r"-\d+-of-\d+\.tfrecord(?:\.\w+)?"


class Resharding(NamedTuple):
    sources: list[Location]
    folder: Location
    name: str
    shards: int | None  # None for as many as there are sources.
    compression: str | None
    seed: int | None  # None keeps the order.
    key_rule: KeyRule
    delete: bool


def reshard(job: Resharding) -> list[Converted]:
    """Write the shards, and return what became of each source. Its `output` is a glob for the whole set."""
    _check_paths(job)
    states = [State.of(path) for path in job.sources]
    _refuse_losses(emptied_shards(IndexConfig(tuple(sorted(job.sources)), TFRECORD)))
    sources, counts, endings = [], [], Endings()
    with Progress("Converting", (3 if job.delete else 2) * sum(state.size for state in states)) as progress:
        for path, state in zip(job.sources, states, strict=True):  # Check all before anything is written.
            sources.append(source := open_source(path, state, job.key_rule, progress.add))
            counts.append(sum(1 for _ in source.records(None)))
            if isinstance(source, TarSource):
                _refuse_losses(endings.add(path.text, *source.ending))
                source.archive = None
        total, suffix = sum(counts), f".tfrecord{suffix_for(job.compression)}"
        if (count := job.shards or min(len(sources), max(total, 1))) > max(total, 1):
            raise InputError(f"{total:,} records cannot fill {count:,} shards. Ask for fewer.")
        shards: dict[Location, int | None] = {
            job.folder.child(shard_name(job.name, n, count) + suffix): total // count + (n < total % count)
            for n in range(count)
        }
        folder = job.folder.with_path(glob.escape(job.folder.path)) if job.folder.local_path else job.folder
        pattern = folder.child(f"{glob.escape(job.name)}-*-of-{count:05d}{suffix}")
        with _scratch(job.folder, shards) as scratch:
            return _NewShards(job, sources, shards, total, progress, scratch).run(pattern.text, counts)


@contextlib.contextmanager
def _scratch(folder: Location, outputs: Iterable[Location]) -> Iterator[str]:
    """Yield a hidden folder, which is locked while this run lives. First remove what killed runs left."""
    folder.store.make_folder(folder)
    with contextlib.ExitStack() as stack:
        with locked(folder) as is_alone:
            others = glob.glob(f"{glob.escape(folder.path)}/{_SCRATCH}*{TEMP_SUFFIX}") if is_alone else []
            for other in others:
                with locked(local(other), timeout=0) as is_dead:
                    if is_dead:
                        shutil.rmtree(other, ignore_errors=True)
            if others and not any(map(os.path.exists, others)):
                remove_leftovers([file for output in outputs for file in temp_files(output.path)])
            scratch = stack.enter_context(
                tempfile.TemporaryDirectory(TEMP_SUFFIX, _SCRATCH, folder.local_path)
            )
            stack.enter_context(locked(local(scratch)))
        yield scratch


def _check_paths(job: Resharding) -> None:
    if not job.name or job.name.startswith(".") or re.search(r"[/\0]", job.name):
        raise InputError(f"{job.name!r} cannot start the name of a shard. Give a word such as 'train'.")
    # Files that are listed, as by a shell's `data/*`, may be merged, but not for good.
    sources = job.sources if job.delete else []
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


def _refuse_losses(losses: Iterable[Shortfall]) -> None:
    """Raise for a truncated input, since the new shards would look whole."""
    for loss in losses:
        message = f"{loss.path}: {loss.what}. Restore the file, or leave it out of the inputs."
        raise CorruptDataError(message, loss.path, loss.offset)


def _in_the_way(path: Location) -> InputError:
    return InputError(
        f"{path} is in the way: it is not a shard that these inputs and options give. Nothing was replaced "
        "or deleted. Choose another output directory, or another name with name= or --name."
    )


class _NewShards(Transaction):
    """A transaction that replaces nothing, and may shuffle."""

    def __init__(
        self,
        job: Resharding,
        sources: list[Source],
        counts: dict[Location, int | None],
        total: int,
        progress: Progress,
        scratch: str,
    ) -> None:
        super().__init__(sources, counts, job.compression, job.delete)
        self._name, self._progress, self._scratch = job.name, progress, scratch
        self._shuffle, self._order = job.seed is not None, FullShuffle(total, job.seed or 0)
        self._refuse_other_sets()

    def _refuse_other_sets(self) -> None:
        """Raise if the folder has a shard of this name with another count or compression."""
        ours = {output.name for output in self.counts}
        for path in files_in(self.folder):
            if path.name not in ours and re.fullmatch(re.escape(self._name) + _ANY_SHARD, path.name):
                raise _in_the_way(path)

    def must_write(self, output: Location, records: Iterable[Record]) -> bool:
        if self.versions[output] and not self.holds(output, records):
            raise _in_the_way(output)
        return not self.versions[output]

    def publish(self, files: dict[Location, AtomicFile]) -> None:
        with locked(self.folder):  # Or two sets could mix.
            self._refuse_other_sets()
            super().publish(files)

    def records(self) -> Generator[Record, None, None]:
        return self._shuffled(super().records()) if self._shuffle else super().records()

    def _positions(self) -> Iterator[int]:
        """Yield, for each record of the output, its position among the sources' records."""
        for start in range(0, self._order.length, _POSITIONS_AT_ONCE):
            stop = min(self._order.length, start + _POSITIONS_AT_ONCE)
            yield from self._order.at(0, np.arange(start, stop, dtype=np.int64)).tolist()

    def _shuffled(self, in_order: Iterable[Record]) -> Generator[Record, None, None]:
        """Read by position: from the sources if they are plain local TFRecord files, or else from a copy."""
        with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
            paths = [source.path for source in self.sources]
            if not all(path.local_path and sniff(path)[:2] == (TFRECORD, None) for path in paths):
                with AtomicFile(os.path.join(scratch, "records" + TEMP_SUFFIX)) as copy:
                    write_records(copy, in_order, None)
                paths = [copy.target]
            with Dataset(paths, key=None, index_file=os.path.join(scratch, "index"), io="pread") as dataset:
                if len(dataset) != self._order.length:
                    raise changed("An input")
                for record in map(dataset.raw, self._positions()):
                    self._progress.add(len(record))
                    yield record

    def compare(self) -> bool:
        """Before a deletion, compare with the sources in their own order, which also checks the shuffle."""
        if not (self._shuffle and self.to_delete):
            return super().compare()
        positions = self._positions()
        found = sum(
            _digest(itertools.islice(positions, n), read_back(path)) for path, n in self.counts.items()
        )
        return found == _digest(range(self._order.length), super().records())


def _digest(positions: Iterable[int], records: Iterable[Record | None]) -> int:
    """Hash records with their positions, so that the order in which they come does not matter."""
    total = 0
    for position, record in itertools.zip_longest(positions, records):
        hashed = hashlib.sha256(f"{position} {record is None} ".encode())
        if record is not None:
            hashed.update(record if isinstance(record, bytes) else encode_example(record))
        total += int.from_bytes(hashed.digest(), "little")
    return total
