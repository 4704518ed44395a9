"""The one way that convert goes from N sources to M outputs: write, compare, mark, delete.

Another process may be converting to the same outputs. A new output is therefore published only if its name is
still free. An existing one is replaced or marked only under its lock, and only if it is still the file that
was compared.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

from tfd._formats.sniff import sniff
from tfd._read.scan.records import read_records
from tfd._storage.atomic import AtomicFile, require_rename, sync_and_evict
from tfd._storage.outputs import back_up, locked
from tfd._storage.store import Location
from tfd._tools.convert.mark import STALE, Mark, read_mark, write_mark
from tfd._tools.convert.sources import Record, Source, State, TarSource, changed, matches
from tfd.errors import CorruptDataError, Error, InputError
from tfd.writer._guard import holds_data
from tfd.writer._records import write_records

_MAYBE_ITSELF = "an output that was there already may be this very file under another path"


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


class Transaction:
    """Copies the sources' records to the outputs, unless those hold them already.

    `counts` has each output's number of records, or None if that is not known yet. The outputs get `mark`,
    and are marked in any case before a source is deleted.
    """

    def __init__(
        self,
        sources: list[Source],
        counts: dict[Location, int | None],
        compression: str | None,
        delete: bool,
        mark: Mark | None = None,
    ) -> None:
        self.sources, self.counts, self._compression, self._mark = sources, counts, compression, mark
        self.versions = {output: _version(output) for output in counts}
        self.folder = next(iter(counts)).sibling("")
        self._written: set[Location] = set()
        self._replaced = False
        self._backup: str | None = None
        self._losses = {source: source.reasons_to_keep() if delete else source.losses for source in sources}
        existing = {_name_and_size(output) for output in counts if delete and self.versions[output]}
        for source in sources if existing else ():
            if _name_and_size(source.path) in existing:
                self._losses[source] += (_MAYBE_ITSELF,)
        self.to_delete = [source for source in sources if delete and not self._losses[source]]

    def run(self, name: str, source_counts: list[int] | None = None) -> list[Converted]:
        """Return what became of each source, given their numbers of records. `name` names the outputs."""
        if not self._verify():
            self.folder.store.make_folder(self.folder)
            try:
                self._write()
            except FileExistsError:  # The other process may have converted the same data.
                self.versions = {output: _version(output) for output in self.counts}
                if not self._verify():
                    raise _conflict(name) from None
            else:
                if self.to_delete and not self._verify():
                    raise Error(
                        f"{name} does not read back as it was written, so the inputs are kept. "
                        "Check the disk, and that no other process writes there."
                    )
        if self._mark or self.to_delete:
            self._mark_and_delete()
        skipped, deleted = not self._written, set(self.to_delete)
        replaced = self._replaced and not skipped
        return [
            Converted(
                each.path.text,
                name,
                n or 0,
                skipped,
                replaced,
                each in deleted,
                losses,
                each.hint,
                self._backup,
            )
            for (each, losses), n in zip(
                self._losses.items(), source_counts or self.counts.values(), strict=True
            )
        ]

    def records(self) -> Generator[Record, None, None]:
        for source in self.sources:
            yield from source.records(self.folder.local_path)

    def _shares(self) -> Iterator[tuple[Location, Iterable[Record]]]:
        """Yield each output with its records. The last gets all that are left."""
        *others, last = self.counts
        with contextlib.closing(self.records()) as records:
            for output in others:
                yield output, itertools.islice(records, self.counts[output])
            yield last, records

    def _set_count(self, output: Location, count: int) -> None:
        if self.counts[output] not in (None, count):
            raise changed("An input")
        self.counts[output] = count

    def _write(self) -> None:
        with contextlib.ExitStack() as stack:
            files = {}
            for output, records in self._shares():
                if self.must_write(output, records):
                    require_rename(output)
                    files[output] = file = AtomicFile(output, sync=bool(self.to_delete), replace=False)
                    stack.callback(file.discard)
                    self._set_count(output, write_records(file, records, self._compression))
                    file.finish()
            self._check_sources()
            self.publish(files)

    def must_write(self, output: Location, records: Iterable[Record]) -> bool:
        """Return whether to write these records. Raise if the output holds others that must stay."""
        if self.versions[output]:
            with self._locked(output) as mark:
                self._check_not_only_copy(output, mark)
        return True

    def publish(self, files: dict[Location, AtomicFile]) -> None:
        for output, file in files.items():
            with contextlib.ExitStack() as lock:
                if self.versions[output]:
                    self._check_not_shorter(output)
                    self._check_not_only_copy(output, mark := lock.enter_context(self._locked(output)))
                    if mark is None and output.stat().size:  # Nothing shows that tfd wrote it.
                        self._backup = back_up(output).text
                    self._replaced, file.replace = True, not (self._backup and output.store.is_mounted)
                file.publish()
            self.versions[output] = _version(output)
            self._written.add(output)

    def _check_not_only_copy(self, output: Location, mark: Mark | None) -> None:
        if mark is not None and mark.only_copy:
            raise InputError(
                f"{self.sources[0].path} differs from {output}, which is the only copy of an archive deleted "
                "after its conversion. Move or remove that file, or choose another output directory."
            )

    def _check_not_shorter(self, output: Location) -> None:
        """Refuse to replace records with none, or with fewer from an input that may be incomplete."""
        source, mark, count = self.sources[0], read_mark(output), self.counts[output] or 0
        doubts = source.reasons_to_keep() if mark and count < mark.records else ()
        if doubts or (not count and holds_data(output)):
            raise InputError(
                f"{source.path} has fewer records than {output}, which is not replaced"
                f"{': ' + doubts[0] if doubts else ''}. Restore the input, or remove that file."
            )

    def _verify(self) -> bool:
        """Return whether all outputs are there and right: on the disk itself, if sources will be deleted."""
        if not all(self.versions.values()):
            return False
        for output in self.counts:
            if self._compression and sniff(output).compression != self._compression:
                return False
            if self.to_delete and output.local_path:
                sync_and_evict(output.local_path)
        return self.compare()

    def compare(self) -> bool:
        return all(self.holds(output, records) for output, records in self._shares())

    def holds(self, output: Location, records: Iterable[Record]) -> bool:
        count = 0
        for payload, record in itertools.zip_longest(read_back(output), records):
            if payload is None or record is None or not matches(payload, record):
                return False
            count += 1
        self._set_count(output, count)
        return True

    @contextlib.contextmanager
    def _locked(self, output: Location) -> Iterator[Mark | None]:
        """Lock an output, check that it is still the same file, and give its current mark."""
        with locked(output):
            self._check_output(output)
            yield read_mark(output)

    def _mark_and_delete(self) -> None:
        """Delete the sources, if they and the outputs are still the files that were compared."""
        paths = [*(source.path for source in self.sources), *self.counts]
        with contextlib.ExitStack() as folders, contextlib.ExitStack() as lock:
            # Two jobs in opposite directions could each delete the other's copy. None converts to tar.
            if self.to_delete and (len(paths) > 2 or not isinstance(self.sources[0], TarSource)):
                for folder in sorted({path.resolved().sibling("") for path in paths}):
                    folders.enter_context(locked(folder))
            self._check_sources()
            marks = {}
            for output, count in self.counts.items():
                lock.close()  # A set may have more shards than descriptors. The last lock is kept.
                current, is_new = lock.enter_context(self._locked(output)), output in self._written
                only_copy = not is_new and current is not None and current.only_copy
                marks[output] = (self._mark or STALE)._replace(records=count or 0, only_copy=only_copy)
                if self.to_delete:  # First, so that a kill cannot leave an only copy unmarked.
                    write_mark(output, marks[output]._replace(only_copy=True))
                elif not is_new or current in (None, STALE):  # Or another process has marked it since.
                    write_mark(output, marks[output])
            if self.to_delete:
                self._delete(marks)

    def _delete(self, marks: dict[Location, Mark]) -> None:
        """Delete the sources. If none could be deleted, the outputs get these marks instead."""
        for output in marks:  # A remote file has no lock, and other programs take none.
            self._check_output(output)
        try:
            self._check_sources()
            for source in self.to_delete:
                # Removing another link to the same file changes the ctime, or has broken this link.
                if source.path.is_file() and State.of(source.path)[:2] != source.state[:2]:
                    raise changed(source.path)
                source.path.remove()
        except (Error, OSError):
            if all(source.path.is_file() for source in self.to_delete):
                for output, mark in marks.items():
                    write_mark(output, mark)
            raise

    def _check_sources(self) -> None:
        for source in self.sources:
            if State.of(source.path) != source.state:
                raise changed(source.path)

    def _check_output(self, output: Location) -> None:
        if not self.versions[output] or _version(output) != self.versions[output]:
            raise _conflict(output)


def read_back(output: Location) -> Iterator[bytes | None]:
    """Yield an output's records, and then None if it is damaged or some other kind of file."""
    try:
        with read_records([output]) as found:
            yield from found
    except (CorruptDataError, InputError):
        yield None


def _conflict(output: object) -> Error:
    return Error(
        f"{output} was written by another process during the conversion. The inputs are kept. "
        "Give each job its own output directory."
    )


def _version(output: Location) -> tuple[int, ...] | None:
    """Return what tells one file of this name from the next, or None if there is none."""
    return output.stat()[:3] if output.is_file() else None  # Not the ctime, which a mark changes.


def _name_and_size(path: Location) -> tuple[str, int]:
    """Return what a file keeps under a link, another URL or another mount."""
    return path.resolved().name, path.stat().size
