"""Resolves what a user passes as `inputs` to a list of data files."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Union

from tfd._formats import FORMATS, TFRECORD, Format
from tfd._formats.sniff import require, sniff
from tfd._inputs import numbering, patterns, selection
from tfd._inputs.names import format_by_name, has_data_name
from tfd._storage.locate import PathLike, locate_all
from tfd._storage.store import Listing, Location
from tfd._storage.urls import split_query
from tfd._util.messages import warn
from tfd.errors import InputError

Inputs = Union[PathLike, Iterable[PathLike]]  # noqa: UP007

# Where names are trusted to exist, one in this many is still checked, so that a mistyped range fails early.
_CHECK_EVERY = 10_000
_AS_THEY_ARE = "To read the files as they are, list them instead of their folder or glob."


class MissingInput(InputError, FileNotFoundError):
    """An input is not there, as a remote one may also turn out not to be at the first read."""


class Files(NamedTuple):
    paths: list[Location]
    format: Format


def _listed(names: Iterable[object]) -> str:
    """Join the first few names for a message."""
    texts = list(dict.fromkeys(map(str, names)))
    return ", ".join(texts[:5]) + (f" and {len(texts) - 5:,} more" if len(texts) > 5 else "")


def _real(folder: Location) -> str:
    return folder.resolved().text.rstrip("/")


def _has_shards(folder: Location) -> bool:
    try:
        return any(has_data_name(file.name) for file in folder.store.list(folder).files)
    except OSError:
        return False


def _kind(location: Location) -> str | None:
    """Return what is at a location that may just as well be a pattern."""
    try:
        return location.kind()
    except PermissionError:  # S3 answers 403, not 404, for a missing key when the caller may not list.
        return None


@dataclass
class _Resolver:
    """Expands the inputs of one open, and collects what is wrong with them."""

    wanted: Format | None
    recursive: bool
    check_content: bool
    several: bool  # Whether there are several inputs.
    groups: list[list[Location]] = field(default_factory=list)  # The shards of each folder and each glob.
    globs: set[str] = field(default_factory=set)  # What their names had to match.
    may_repeat: bool = False  # Whether links may lead to one of them twice.
    unread: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    unread_folders: list[Location] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)

    def select(self, found: Listing, glob: str) -> list[Location]:
        """Return the shards of a listing, whose files' names match `glob`."""
        # A broken link with a data name is a missing shard, and must not go unnoticed.
        files = found.files + [file for file in found.irregular if has_data_name(file.name)]
        chosen = selection.select(files, self.wanted, self.check_content, glob)
        self.unread += chosen.unread
        self.unsupported += chosen.unsupported
        self.unreadable += found.unreadable
        if chosen.shards:
            self.may_repeat |= found.has_links or bool(self.groups)
            self.groups.append(chosen.shards)
            self.globs.add(glob)
        return chosen.shards

    @property
    def none_found(self) -> str:
        what = " or ".join(format.title for format in FORMATS if self.wanted in (None, format))
        return f"No {what} files found"

    def nothing_in(self, text: Location, hint: str = "") -> InputError:
        message = f"{self.none_found} for {text}. Check the path{hint}."
        return InputError(" ".join([message, *self.compression_errors(), *self.left_out()]))

    def in_folder(self, folder: Location) -> list[Location]:
        found = folder.store.list(folder, self.recursive)
        if shards := self.select(found, "*"):
            self.unread_folders += found.folders if self.recursive else []
        return shards

    def matching(self, pattern: Location) -> list[Location]:
        """Return the shards that a glob matches or, if there are none, those in the folders that it does."""
        found = pattern.store.glob(pattern)
        if shards := self.select(found, pattern.name):
            self.unread_folders += found.folders
            return shards
        for folder in sorted(found.folders):
            try:
                shards += self.in_folder(folder)
            except PermissionError as error:
                self.unreadable.append(f"{folder} ({error.strerror})")
        if not shards:
            raise self.nothing_in(pattern)
        return shards

    def expand(self, given: Location) -> Iterator[Location]:
        """Expand braces, `name@N` and `~`, except in the name of something that exists."""
        path, query = split_query(given.path)
        is_expandable = "{" in path or "@" in path or "\\" in path or path.startswith("~")
        if not is_expandable or (given.store.can_list and _kind(given)):
            yield given
            return
        for name in patterns.iter_braces(os.path.expanduser(path)):
            exists = "@" in name and given.store.is_mounted and os.path.exists(name)
            for shard in [name] if exists else patterns.iter_shards(name):
                yield given.with_path(shard + query)

    def files_of(self, given: Location) -> Iterator[Location]:
        # Checking each of many names is slow for remote files, and `check_content=False` forbids it.
        trusts_names = not (self.check_content and given.store.is_mounted)
        for number, each in enumerate(self.expand(given), 1):
            kind: str | None
            if each.is_pattern:
                kind = _kind(each)
            elif trusts_names and (self.several or each != given) and has_data_name(each.name):
                kind = "file" if number % _CHECK_EVERY or each.is_file() else None
            else:
                kind = each.kind()
            if kind == "directory":
                if not (shards := self.in_folder(each)):
                    hint = "; for files in folders below it, use a glob such as '**/*'"
                    raise self.nothing_in(each, "" if self.recursive else hint)
                yield from shards
            elif kind is not None:
                yield each
            elif each.is_pattern:
                yield from self.matching(each)
            elif each.store.is_mounted:
                within = "" if each == given else f" (from {given})"
                raise MissingInput(f"{each}{within} does not exist. {self.none_found} there. Check the path.")
            else:
                raise MissingInput(f"{each} does not exist (404). {self.none_found} there. Check the URL.")

    def left_out(self) -> Iterator[str]:
        """Yield a message for each kind of thing that may hold data and is not read."""
        if self.unreadable:
            yield f"Cannot list {_listed(self.unreadable)}, so nothing there is read. Check the permissions."
        if self.unread:
            yield (
                f"Left out, though it looks like data: {_listed(self.unread)}. Finish the copy or unpack "
                "the file; to read it as it is, name it in the inputs."
            )

    def compression_errors(self) -> Iterator[str]:
        if self.unsupported:
            names = _listed(self.unsupported)
            yield f"tfd does not read the compression of {names}. Decompress the data first."

    def warnings(self, paths: list[Location]) -> Iterator[str]:
        """Yield a message for each file or folder that may hold data and is not among `paths`."""
        yield from self.left_out()
        if self.unread_folders:
            read = {_real(path.sibling("")) for path in {path.folder: path for path in paths}.values()}
            others = [f for f in self.unread_folders if _real(f) not in read and _has_shards(f)]
            if others:
                yield f"The shards in {_listed(sorted(others))} are not read. Name the folder to read them."

    def errors(self, paths: list[Location], one_split: bool) -> Iterator[str]:
        """Yield a message for each missing or duplicate shard, and each mix of sets or splits.

        Duplicates and mixes count only within one folder or glob, since separate inputs are deliberate.
        """
        yield from self.compression_errors()
        kept = {path.text for path in paths} if self.may_repeat else None
        groups = [[p for p in group if kept is None or p.absolute().text in kept] for group in self.groups]
        sets = numbering.sets_of(list(dict.fromkeys(itertools.chain(*groups))))
        runs = numbering.gaps(sets, lambda name: any(fnmatch.fnmatch(name, glob) for glob in self.globs))
        if missing := [f"{path} (and the next {n - 1:,})" if n > 1 else path for path, n in runs]:
            yield f"Shards are missing: {_listed(missing)}. Copy the set again."
        for group in groups:
            for first, second in itertools.islice(selection.duplicate_pairs(group), 1):
                yield f"{second} repeats the records of {first}. Remove the copies, or choose with a glob."
            yield from numbering.mixtures(sets if len(groups) == 1 else numbering.sets_of(group))
            yield from numbering.merged_splits(group) if one_split else ()


def _common_format(paths: list[Location], check_content: bool) -> Format:
    """Return the format of the first file that has one. Only files whose names say otherwise are read too."""
    first: tuple[Location, Format] | None = None
    for path in paths:
        found = format_by_name(path.text)
        if first and found in (None, first[1]):
            continue
        mounted = path.store.is_mounted
        if ((check_content and mounted) or not found or first) and (not mounted or path.is_file()):
            kind = sniff(path)
            require(path.text, kind, found if kind.other else None)
            found = kind.format or (None if kind.empty else found)
        if found and first and found != first[1]:
            raise InputError(
                f"The input mixes formats: {first[0]} is {first[1].noun} and {path} is "
                f"{found.noun}. Choose one with a glob such as '*.tfrecord' or '*.tar'."
            )
        if found and not first:
            first = path, found
    return first[1] if first else format_by_name(paths[0].text) or TFRECORD


def as_list(inputs: Inputs) -> list[PathLike]:
    items = [inputs] if isinstance(inputs, (str, bytes, os.PathLike, Location)) else inputs
    if not isinstance(items, Iterable):
        raise TypeError(f"inputs are a path, a pattern or a list of them, not {type(inputs).__name__}")
    return list(items)


def resolve(
    inputs: Inputs,
    format: Format | None = None,
    *,
    recursive: bool = False,
    check_content: bool = True,
    mixed: bool = False,
    strict: bool = True,
    quiet: bool = False,
    one_split: bool = False,
    fs: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Files:
    """Return the data files of `inputs` as absolute paths, in order, each once.

    Folders and globs give only files of `format`; with None, a mix of formats is refused, unless
    `mixed` leaves it to the caller to tell each file's.
    `check_content=False` believes every name that tells a format, to spare opening the files.

    Folders and globs whose shards are known to be incomplete, duplicated or mixed are refused. Without
    `strict`, for callers that only describe the files or treat each alone, that is a warning. With `mixed` it
    is left to the caller. The one warning also names what may be data and is left out, unless `quiet`.
    `one_split`, for readers that feed a model, also refuses training and held-out files together.
    """
    given = locate_all(as_list(inputs), fs, storage_options)
    resolver = _Resolver(format, recursive, check_content, len(given) > 1)
    found = [path.absolute() for each in given for path in resolver.files_of(each)]
    paths = list({path.text: path for path in found}.values())
    if len(paths) < len(found) and len(paths) < len({path.path for path in found}):
        raise InputError(
            "Some URLs differ only in their query or user, so they cannot be told apart in an index."
        )
    if not paths:
        raise InputError("The list of inputs is empty. Give at least one file, folder or pattern.")
    if resolver.may_repeat:
        local = (path for group in resolver.groups for path in group if path.store.is_mounted)
        listed = dict.fromkeys(path.absolute().path for path in local)
        repeated = selection.linked_duplicates(list(listed))
        paths = [path for path in paths if path.text not in repeated]
    files = Files(paths, format or (TFRECORD if mixed else _common_format(paths, check_content)))
    errors = [] if mixed else list(itertools.islice(resolver.errors(paths, one_split), 5))
    if errors and strict:
        raise InputError(" ".join([*errors, *resolver.left_out(), _AS_THEY_ARE]))
    if not quiet and (message := " ".join([*errors, *resolver.warnings(paths)])):
        warn(message)
    return files


class Source:
    """Inputs that can be listed again later, also from another working directory or process."""

    def __init__(
        self, inputs: Inputs, format: Format, fs: Any, storage_options: Mapping[str, Any] | None
    ) -> None:
        self._given, self._format = locate_all(as_list(inputs), fs, storage_options), format
        self._folder = os.getcwd() if any(map(_is_relative, self._given)) else None

    def resolve(self, check_content: bool) -> Files:
        # New locations, since each remembers its file's size and version.
        given = [each.with_path(each.path) for each in self._given]
        if self._folder is not None and self._folder != os.getcwd():
            given = [_within(self._folder, each) if _is_relative(each) else each for each in given]
        return resolve(given, self._format, check_content=check_content)


def _within(folder: str, relative: Location) -> Location:
    """Join two paths, so that the folder's name is not taken for a part of a pattern."""
    if not os.path.lexists(f"{folder}/{relative.path}"):
        folder = re.sub("[{}]", r"\\\g<0>", glob.escape(folder) if relative.is_pattern else folder)
    return relative.with_path(f"{folder}/{relative.path}")


def _is_relative(location: Location) -> bool:
    return location.store.is_mounted and not location.path.startswith(("/", "~"))
