"""Opens the data that a command line names, and reads its records for the subcommands."""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import os
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tfd
from tfd import _core
from tfd._formats import TAR, TFRECORD, Format
from tfd._formats.sniff import HEAD_BYTES, identify, open_window, sniff
from tfd._formats.tar.endings import Endings
from tfd._formats.tar.listing import KeyRule
from tfd._inputs.resolve import Files, resolve
from tfd._inputs.selection import is_data, leftovers
from tfd._read.scan.reader import read_pieces
from tfd._storage.damage import Skipped
from tfd._storage.locate import locate_all, locate_output
from tfd._storage.store import Location
from tfd._storage.streams import borrowed
from tfd.cli import _console as console
from tfd.cli._records import Record, from_payload, from_sample
from tfd.errors import InputError

if TYPE_CHECKING:
    from tfd._ray import Cluster

    Reader = tfd.TarRandomAccess | tfd.TFRecordRandomAccess

# Unbuffered, so that a record is shown as soon as it arrives.
STDIN = borrowed("<stdin>", types.SimpleNamespace(read=functools.partial(os.read, 0)))


def _connect(path: Location) -> Location:
    try:
        path.store.connect()
    except InputError:
        raise
    except (ValueError, TypeError, ImportError) as error:
        detail = path.store.scrub(str(error), path.path).rstrip(".")
        # An ImportError ends in a command, which a full stop would break when copied.
        advice = "" if isinstance(error, ImportError) else ". Check the URL and --storage-options."
        raise InputError(f"Cannot open {path}: {detail}{advice}") from None
    return path


def _standard_input(args: argparse.Namespace, words: list[str]) -> Location:
    if args.command not in ("cat", "list", "show"):
        raise console.UsageFailure(
            f"tfd {args.command} needs files, and cannot read standard input (-). Save the data to a file "
            "first; only cat, list and show read a pipe."
        )
    if len(words) > 1:
        raise console.UsageFailure("Standard input (-) must be the only path. For a file named -, write ./-")
    if os.isatty(0):
        raise console.UsageFailure("Standard input (-) is a terminal. Pipe a TFRecord file in, or name one.")
    return STDIN


def locate_inputs(args: argparse.Namespace, words: list[str]) -> list[Location]:
    """Locate `words` with --storage-options, and the outputs in `args` with the inputs' credentials."""
    if "-" in words:
        paths, remote = [_standard_input(args, words)], None
    else:
        paths = list(map(_connect, locate_all(words, options=args.storage_options)))
        remote = next((path for path in paths if not path.store.is_mounted), None)
    for name in ("index_file", "output_dir", "output"):
        if output := getattr(args, name, None):
            setattr(args, name, _connect(locate_output(output, None, args.storage_options, remote)))
    return paths


def data_paths(words: Sequence[Location]) -> list[Location]:
    """Leave out what a shell's `data/*` takes in and a quoted glob does not: the index, a README."""
    # With all of a TFDS directory's files, `data/*` is that directory, whose splits must not be merged.
    folders = {word.folder: word.absolute().sibling("") for word in words if word.name == "dataset_info.json"}
    for text, folder in folders.items():
        names = {word.name for word in words if word.folder == text}
        if folder.store.is_mounted and {file.name for file in folder.store.list(folder).files} <= names:
            words = list(dict.fromkeys(folder if word.folder == text else word for word in words))
    ignored = {
        word for word in words if word.is_local_file() and not is_data(word) and sniff(word).format is None
    }
    given = {word.text: word for word in words}
    ignored |= {given[copy] for copy, original in leftovers(given, given).items() if original in given}
    kept = [word for word in words if word not in ignored]
    if not kept:
        return list(words)  # Reading them gives the better error.
    for word in sorted(ignored):
        if not word.name.endswith((".index", ".tar_index", ".lock")):
            console.warn(f"ignoring {word}, which is not a data file")
    return kept


def key_name(files: Files, args: argparse.Namespace) -> str:
    """Return the feature of a `Record` that holds its key."""
    return files.format.own_key or ("key" if args.key_feature is None else str(args.key_feature))


def index_key(args: argparse.Namespace) -> str:
    """Return the key of an index that also takes data without keys."""
    return "auto" if args.key_feature is None else str(args.key_feature)


def key_rule(args: argparse.Namespace) -> KeyRule:
    return "first_dot" if args.key_rule == "first_dot" else "last_dot"


def check_options(files: Files, args: argparse.Namespace) -> None:
    """Warn of an option that belongs to the other format."""
    if files.format.own_key and args.key_feature is not None:
        console.warn("ignoring --key: a tar sample's key comes from its members' names")
        args.key_feature = None
    if not files.format.own_key and args.key_rule is not None:
        console.warn("ignoring --key-rule, which is for tar archives")


def files_to_read(words: Sequence[Location], args: argparse.Namespace) -> Files:
    """Return the files to read. A folder that `tfd convert` wrote into gives its TFRecord files."""
    paths = data_paths(words)
    try:
        files = Files(paths, TFRECORD) if paths[0] is STDIN else resolve(paths)
    except InputError as error:
        try:
            files, tars = resolve(paths, TFRECORD), resolve(paths, TAR)
        except InputError:
            raise error from None
        if set(files.paths) & set(tars.paths):
            raise
        console.warn("reading only the TFRecord files; name the tar archives with a glob such as '*.tar'")
    check_options(files, args)
    return files


def index_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments that choose an index."""
    return {"key": index_key(args), "index_file": args.index_file, "on_corrupt": args.on_corrupt}


def _piped(args: argparse.Namespace) -> Iterator[bytes]:
    with open_window(STDIN, None) as window:
        if identify(bytes(window.data[:HEAD_BYTES])).format is TAR:
            raise InputError(
                "Standard input is a tar archive, which is read twice: the members of a sample may lie "
                "anywhere in it. Save it to a file first."
            )
        for piece in read_pieces(window, Skipped().count if args.on_corrupt == "skip" else None, True):
            yield from _core.copy_spans(piece.data, piece.spans)


class _TFRecordSource:
    def in_order(self, files: Files, args: argparse.Namespace) -> Iterator[Record]:
        yield from map(from_payload, tfd.read_records(files.paths, on_corrupt=args.on_corrupt))

    def at(self, dataset: tfd.Dataset, position: int) -> Record:
        return from_payload(dataset.raw(position))

    def reader(self, files: Files, args: argparse.Namespace, options: dict[str, Any]) -> Reader:
        return tfd.TFRecordRandomAccess(files.paths, key_name(files, args), **options)

    def look_up(self, reader: Any, key: str) -> Record | None:
        return None if (payload := reader.get_raw(key)) is None else from_payload(payload)


class _TarSource:
    def in_order(self, files: Files, args: argparse.Namespace) -> Iterator[Record]:
        from tfd._formats.tar.archive import Archive  # Here, so that the other paths start sooner.

        on_damage = Skipped().count if args.on_corrupt == "skip" else None
        endings = Endings()
        for path in files.paths:
            archive = Archive(path, key_rule(args), on_damage)
            listing = archive.listing
            cuts = (
                [] if listing.losses.offsets else endings.add(path.text, listing.size, listing.is_terminated)
            )
            for cut in cuts:
                if on_damage is None:
                    raise cut.error()
                on_damage(cut)
            if not listing.is_terminated and not cuts:
                console.warn(f"{path} has no end-of-archive blocks, so it may be truncated")
            for key, fields in archive.samples():
                yield from_sample(key, fields)

    def at(self, dataset: tfd.Dataset, position: int) -> Record:
        fields = {name: value for name, value in dataset[position].items() if type(value) is bytes}
        return from_sample(dataset.key(position), fields)

    def reader(self, files: Files, args: argparse.Namespace, options: dict[str, Any]) -> Reader:
        return tfd.TarRandomAccess(files.paths, key_rule=key_rule(args), **options)

    def look_up(self, reader: Any, key: str) -> Record | None:
        return None if (fields := reader.get_record(key)) is None else from_sample(key, fields)


_SOURCES: dict[Format, _TFRecordSource | _TarSource] = {TFRECORD: _TFRecordSource(), TAR: _TarSource()}


def in_order(files: Files, args: argparse.Namespace) -> Iterator[Record]:
    """Yield every record, without an index."""
    if files.paths[0] is STDIN:
        return map(from_payload, _piped(args))
    return _SOURCES[files.format].in_order(files, args)


def at_positions(files: Files, args: argparse.Namespace, at: int | slice) -> Iterator[Record]:
    """Yield the record at a position, or those in a range, through the index."""
    if files.paths[0] is STDIN or any(path.is_pipe() for path in files.paths):
        yield from _sliced(in_order(files, args), at)
        return
    with tfd.Dataset(
        files.paths, key_rule=key_rule(args), on_duplicate="last", **index_options(args)
    ) as dataset:
        positions = range(len(dataset))
        if isinstance(at, int) and not -len(dataset) <= at < len(dataset):
            raise console.Failure(f"There is no record {at}: the data has {len(dataset):,}, counted from 0.")
        for position in [at] if isinstance(at, int) else positions[at]:
            yield _SOURCES[files.format].at(dataset, position)


def _sliced(records: Iterator[Record], at: int | slice) -> Iterator[Record]:
    start, stop = (at, at + 1) if isinstance(at, int) else (at.start or 0, at.stop)
    if start < 0 or (stop or 0) < 0:
        raise console.UsageFailure("--at cannot count from the end of a pipe. Save the data to a file first.")
    chosen = itertools.islice(records, start, stop)
    if isinstance(at, slice):
        yield from chosen
    elif record := next(chosen, None):
        yield record
    else:
        raise console.Failure(f"There is no record {at}: the input ends before it.")


def keyed_reader(paths: Sequence[Location], args: argparse.Namespace, **options: Any) -> Reader:
    """Open the data for lookups by key, building its index if need be."""
    files = files_to_read(paths, args)
    options |= {"index_file": args.index_file, "on_corrupt": args.on_corrupt}
    return _SOURCES[files.format].reader(files, args, options)


def look_up(reader: Reader, key: str) -> Record | None:
    return _SOURCES[reader._table.config.format].look_up(reader, key)


def ray_cluster(args: argparse.Namespace) -> contextlib.AbstractContextManager[Cluster | None]:
    """Connect to the cluster that --ray names, if it is given."""
    if args.ray is None:
        return contextlib.nullcontext()
    from tfd._ray import Cluster

    return Cluster(args.ray, getattr(args, "workers", None))
