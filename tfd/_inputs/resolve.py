"""The one resolver from what a user passes as `inputs` to a list of data files."""

from __future__ import annotations

import fnmatch
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Union

from tfd._formats.sniff import FORMAT_NAMES, Format, require, sniff
from tfd._inputs import folders, listing, numbering, patterns, selection
from tfd._inputs.folders import WILDCARD, Listing
from tfd._inputs.names import (
    format_by_name,
    has_data_name,
)
from tfd._inputs.selection import refuse_parts
from tfd._storage.files import size_and_stamp
from tfd._storage.locate import PathLike, _located, absolute
from tfd._storage.remote.urls import Url, is_http, is_url, split_query
from tfd._util.messages import warn
from tfd.errors import InputError

Inputs = Union[PathLike, Iterable[PathLike]]  # noqa: UP007

# Where names are trusted to exist, one in this many is still checked, so that a mistyped range fails early.
_CHECK_EVERY = 10_000
_NAMES_SAMPLED = 100  # To tell whether a folder that is not read holds shards.


class MissingInput(InputError, FileNotFoundError):
    """A remote input is not there, as it also may turn out not to be at the first read."""


class Files(NamedTuple):
    paths: list[str]
    format: Format


def _some(names: Iterable[str]) -> str:
    """Join the first few names for a message."""
    names = list(dict.fromkeys(names))
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def _list_folder(folder: str, recursive: bool) -> Listing:
    if isinstance(folder, Url):
        return Listing([*listing.list_folder(folder, recursive)])
    return folders.list_folder(folder, recursive)


def _real(folder: str) -> str:
    return folder.rstrip("/") if is_url(folder) else os.path.realpath(folder)


def _has_shards(folder: str) -> bool:
    """Return whether some of a folder's first names are those of shards."""
    try:
        names = _list_folder(folder, False).files if isinstance(folder, Url) else folders.names_in(folder)
        return any(map(has_data_name, itertools.islice(names, _NAMES_SAMPLED)))
    except OSError:
        return False


@dataclass
class _Resolver:
    """Expands the inputs of one open, and collects what its warning must say."""

    wanted: Format | None
    recursive: bool
    look: bool
    several: bool  # Whether there are several inputs.
    listed: list[str] = field(default_factory=list)  # The shards that were found rather than named.
    globs: set[str] = field(default_factory=set)  # What their names had to match.
    may_repeat: bool = False  # Whether links may lead to one of them twice.
    unread: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    unread_folders: list[str] = field(default_factory=list)
    doubled: list[str] = field(default_factory=list)

    def select(self, found: Listing, glob: str) -> list[str]:
        """Return the shards of a listing, whose files' names match `glob`."""
        chosen = selection.select(found.files, self.wanted, self.look, glob)
        self.unread += chosen.unread
        self.doubled += chosen.doubled
        self.unreadable += found.unreadable
        if chosen.shards:
            self.may_repeat |= found.has_links or bool(self.listed)
            self.listed += chosen.shards
            self.globs.add(glob)
            self.unread_folders += found.folders
        return chosen.shards

    def nothing_in(self, text: str, hint: str = "") -> InputError:
        what = {"tfrecord": "TFRecord", "tar": "tar", None: "TFRecord or tar"}[self.wanted]
        return InputError(
            " ".join([f"No {what} files found for {text}. Check the path{hint}.", *self.left_out()])
        )

    def folder(self, folder: str) -> list[str]:
        if shards := self.select(_list_folder(folder, self.recursive), "*"):
            return shards
        hint = "" if self.recursive else "; for files in folders below it, use a glob such as '**/*'"
        raise self.nothing_in(folder, hint)

    def matching(self, pattern: str) -> list[str]:
        """Return the shards that a glob matches or, if there are none, those in the folders that it does."""
        found = listing.list_matches(pattern) if isinstance(pattern, Url) else folders.list_matches(pattern)
        shards = self.select(found, pattern.rpartition("/")[2])
        for folder in [] if shards else sorted(found.folders):
            try:
                inside = _list_folder(folder, self.recursive)
            except PermissionError as error:
                inside = Listing(unreadable=[f"{folder} ({error.strerror})"])
            shards += self.select(inside, "*")
        if not shards:
            raise self.nothing_in(pattern)
        return shards

    def existing(self, text: str, trusted: bool) -> list[str] | None:
        if trusted and not self.look and has_data_name(text) and not re.search(r"[*?[{@~]", text):
            return [text]
        if os.path.isdir(text):
            return self.folder(text)
        return [text] if os.path.exists(text) else None

    def remote(self, url: Url) -> list[str]:
        """A request for each name would be slow, so where there are many, a data name is taken for a file."""
        path, query = split_query(url.full)
        names = (shard for name in patterns.iter_braces(path) for shard in patterns.iter_shards(name))
        first = list(itertools.islice(names, 2))
        is_literal = first != [path] and not is_http(url) and listing.kind_of(url, unlikely=True)
        trusted = self.several or (len(first) > 1 and not is_literal)
        paths: list[str] = []
        for number, name in enumerate([path] if is_literal else itertools.chain(first, names), 1):
            each = url.sibling(name + query)
            pattern = listing.is_pattern(each)
            named = trusted and has_data_name(each) and not pattern
            kind = "file" if named else listing.kind_of(each, unlikely=pattern)
            if kind == "file" and number % _CHECK_EVERY == 0:
                try:
                    size_and_stamp(each)
                except FileNotFoundError:
                    kind = None
            if kind == "directory":
                paths += self.folder(each)
            elif kind is not None:
                paths.append(each)
            elif pattern:
                paths += self.matching(each)
            else:
                raise MissingInput(f"{each} does not exist (404). Check the URL.")
        return paths

    def one(self, text: str) -> list[str]:
        if isinstance(text, Url):
            return self.remote(text)
        if (paths := self.existing(text, self.several)) is not None:
            return paths
        paths = []
        names = (
            shard
            for name in patterns.iter_braces(os.path.expanduser(text))
            for shard in ([name] if "@" not in name or os.path.exists(name) else patterns.iter_shards(name))
        )
        for number, name in enumerate(names, 1):
            found = self.existing(name, name != text and number % _CHECK_EVERY != 0)
            if found is None and not WILDCARD.search(name):
                within = "" if name == text else f" (from {text})"
                raise InputError(f"{name}{within} does not exist. Check the path.")
            paths += found or self.matching(name)
        return paths

    def left_out(self) -> Iterator[str]:
        """Yield a message for each kind of thing that may hold data and is not read."""
        if self.unreadable:
            yield f"Cannot list {_some(self.unreadable)}, so nothing there is read. Check the permissions."
        if self.unread:
            yield (
                f"Left out, though it looks like data: {_some(self.unread)}. Finish the copy or unpack the "
                "file; to read it as it is, name it in the inputs."
            )

    def concerns(self, paths: list[str], as_dataset: bool) -> Iterator[str]:
        """Yield a message for each way in which `paths` may be more or less than the user meant."""
        yield from self.left_out()
        if self.unread_folders:
            read = {_real(folder) for folder in {path.rpartition("/")[0] for path in paths}}
            others = [f for f in self.unread_folders if _real(f) not in read and _has_shards(f)]
            if others:
                yield f"The shards in {_some(sorted(others))} are not read. Name the folder to read them."
        if self.doubled:
            yield (
                f"{_some(self.doubled)} may repeat the shard that has the same name without the last suffix, "
                "and both are read. Choose one with a glob."
            )
        if as_dataset:
            sets = numbering.sets_of(self.listed)
            runs = numbering.gaps(sets, lambda name: any(fnmatch.fnmatch(name, g) for g in self.globs))
            if missing := [path + (f" (and the next {n - 1:,})" if n > 1 else "") for path, n in runs]:
                yield f"Shards are missing: {_some(missing)}. Copy the set again, or list the files to read."
            yield from itertools.islice(numbering.mixtures(sets), 5)


def _common_format(paths: list[str], look: bool) -> Format:
    """The format of the first file that has one. Only files whose names say otherwise are looked at too."""
    first: tuple[str, Format] | None = None
    for path in paths:
        found = format_by_name(path)
        if first and found in (None, first[1]):
            continue
        remote = isinstance(path, Url)
        if ((look and not remote) or not found or first) and (remote or os.path.isfile(path)):
            kind = sniff(path)
            require(path, kind, found if kind.other else None)
            found = kind.format or (None if kind.empty else found)
        if found and first and found != first[1]:
            raise InputError(
                f"The input mixes formats: {first[0]} is {FORMAT_NAMES[first[1]]} and {path} is "
                f"{FORMAT_NAMES[found]}. Choose one with a glob such as '*.tfrecord' or '*.tar'."
            )
        if found and not first:
            first = path, found
    return first[1] if first else format_by_name(paths[0]) or "tfrecord"


def as_list(inputs: Inputs) -> list[PathLike]:
    items = [inputs] if isinstance(inputs, (str, bytes, os.PathLike)) else inputs
    if not isinstance(items, Iterable):
        raise TypeError(f"inputs are a path, a pattern or a list of them, not {type(inputs).__name__}")
    return list(items)


def resolve(
    inputs: Inputs,
    format: Format | None = None,
    *,
    recursive: bool = False,
    look: bool = True,
    mixed: bool = False,
    quiet: bool = False,
    fs: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Files:
    """The data files of `inputs` as absolute paths, in order, each once.

    Folders and globs give only files of `format`; with None, a mix of formats is refused, unless
    `mixed` leaves it to the caller to tell each file's.
    `look=False` believes every name that tells a format, to spare opening the files.

    One warning names what looks like data and is left out, unless `quiet`. It also covers incomplete and
    mixed sets, except with `mixed`, whose callers check files and do not read them as one dataset.
    """
    texts = _located(as_list(inputs), fs, storage_options)
    resolver = _Resolver(format, recursive, look, len(texts) > 1)
    found = [absolute(path) for text in texts for path in resolver.one(text)]
    paths = list(dict.fromkeys(found))
    if len(paths) < len({getattr(path, "full", path) for path in found}):
        raise InputError(
            "Some URLs differ only in their query or user, so they cannot be told apart in an index."
        )
    if not paths:
        raise InputError("The list of inputs is empty. Give at least one file, folder or pattern.")
    if resolver.may_repeat:
        listed = dict.fromkeys(absolute(path) for path in resolver.listed if not isinstance(path, Url))
        repeated = selection.repeats(list(listed))
        paths = [path for path in paths if path not in repeated]
        resolver.listed = [path for path in dict.fromkeys(resolver.listed) if absolute(path) not in repeated]
    refuse_parts(paths)
    files = Files(paths, format or ("tfrecord" if mixed else _common_format(paths, look)))
    if not quiet and (message := " ".join(resolver.concerns(paths, as_dataset=not mixed))):
        warn(message)
    return files
