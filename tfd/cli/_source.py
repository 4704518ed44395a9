"""Opening the data that a command line names. The subcommands that read records get them only from here."""

from __future__ import annotations

import argparse
import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tfd
from tfd._formats.sniff import sniff
from tfd._formats.tar.archive import Archive
from tfd._formats.tar.listing import KeyRule
from tfd._index.request import Request
from tfd._inputs.resolve import Files, resolve
from tfd._inputs.selection import is_data, leftovers
from tfd._read.notices import missing_key_error
from tfd._read.table import Access
from tfd._read.tables import RecordTable
from tfd._storage.damage import Skipped
from tfd._storage.store import Location
from tfd.cli import _console as console
from tfd.cli._records import TAR_KEY, Record, from_payload, from_sample
from tfd.errors import InputError, SchemaError

if TYPE_CHECKING:
    from tfd._ray import Cluster

FORMAT_NAMES = {"tfrecord": "TFRecord", "tar": "tar"}


def data_paths(words: Sequence[Location]) -> list[Location]:
    """Leave out what a shell's `data/*` takes in and a quoted glob does not: the index, a README."""
    strays = {
        word
        for word in words
        if word.store.is_mounted
        and word.is_file()
        and not is_data(word, None, True)
        and sniff(word).format is None
    }
    given = {word.text: word for word in words}
    strays |= {given[copy] for copy, original in leftovers(given, given).items() if original in given}
    kept = [word for word in words if word not in strays]
    if not kept:
        return list(words)  # Reading them gives the better error.
    for word in sorted(strays):
        if not word.name.endswith((".index", ".tar_index", ".lock")):
            console.warn(f"ignoring {word}, which is not a data file")
    return kept


def key_name(files: Files, args: argparse.Namespace) -> str:
    """The feature of a `Record` that holds its key."""
    if files.format == "tar":
        return TAR_KEY
    return "key" if args.key_feature is None else str(args.key_feature)


def index_key(args: argparse.Namespace) -> str:
    """The key of an index that also takes data without keys."""
    return "auto" if args.key_feature is None else str(args.key_feature)


def key_rule(args: argparse.Namespace) -> KeyRule:
    return "first_dot" if args.key_rule == "first_dot" else "last_dot"


def check_options(files: Files, args: argparse.Namespace) -> None:
    """Warn of an option that belongs to the other format."""
    if files.format == "tar" and getattr(args, "key_feature", None) is not None:
        console.warn("ignoring --key: a tar sample's key comes from its members' names")
        args.key_feature = None
    if files.format == "tfrecord" and getattr(args, "key_rule", None) is not None:
        console.warn("ignoring --key-rule, which is for tar archives")


def files_to_read(words: Sequence[Location], args: argparse.Namespace) -> Files:
    """The files to read records from. A folder that `tfd convert` wrote into gives its TFRecord files."""
    paths = data_paths(words)
    try:
        files = resolve(paths)
    except InputError as refusal:
        try:
            files, tars = resolve(paths, "tfrecord"), resolve(paths, "tar")
        except InputError:
            raise refusal from None
        if set(files.paths) & set(tars.paths):
            raise
        console.warn("reading only the TFRecord files; name the tar archives with a glob such as '*.tar'")
    check_options(files, args)
    return files


def index_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `tfd._index` functions."""
    return {"key": index_key(args), "index_file": args.index_file, "on_corrupt": args.on_corrupt}


def missing_key(files: Files, args: argparse.Namespace) -> SchemaError:
    """The error for a `--key` that no record has. It lists the first record's features."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tfd.DataWarning)  # Opening the index has told of the damage.
        opened = RecordTable(Request.of(files, **index_options(args)), Access())
    try:
        return missing_key_error(opened, 0, "Name one of them with --key.")
    finally:
        opened.close()


def in_order(files: Files, args: argparse.Namespace) -> Iterator[Record]:
    """Every record, without an index."""
    if files.format == "tfrecord":
        yield from map(from_payload, tfd.read_records(files.paths, on_corrupt=args.on_corrupt))
        return
    on_damage = Skipped().count if args.on_corrupt == "skip" else None
    for path in files.paths:
        archive = Archive(path, key_rule(args), on_damage)
        if archive.listing.unterminated:
            console.warn(f"{path} has no end-of-archive blocks, so it may be truncated")
        for key, fields in archive.samples():
            yield from_sample(key, fields)


class ByKey:
    """Records by key, through the index."""

    _reader: tfd.TarRandomAccess | tfd.TFRecordRandomAccess

    def __init__(self, paths: Sequence[Location], args: argparse.Namespace) -> None:
        files = files_to_read(paths, args)
        options = {"index_file": args.index_file, "on_corrupt": args.on_corrupt}
        if files.format == "tar":
            self._reader = tfd.TarRandomAccess(files.paths, key_rule=key_rule(args), **options)
        else:
            self._reader = tfd.TFRecordRandomAccess(files.paths, key_name(files, args), **options)

    def __enter__(self) -> ByKey:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()

    def __iter__(self) -> Iterator[str]:
        return iter(self._reader)

    def get(self, key: str) -> Record | None:
        if isinstance(self._reader, tfd.TarRandomAccess):
            fields = self._reader.get_record(key)
            return None if fields is None else from_sample(key, fields)
        payload = self._reader.get_raw(key)
        return None if payload is None else from_payload(payload)


@contextlib.contextmanager
def connected(args: argparse.Namespace) -> Iterator[Cluster | None]:
    """None without the option."""
    if args.ray is None:
        yield None
        return
    from tfd._ray import Cluster

    with Cluster(args.ray, args.workers) as cluster:
        yield cluster
