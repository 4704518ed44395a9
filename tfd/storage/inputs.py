"""The one resolver from what a user passes as `inputs` to a list of data files."""

from __future__ import annotations

import functools
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Union

from tfd.errors import InputError
from tfd.storage import patterns
from tfd.storage.atomic import TEMP_SUFFIX
from tfd.storage.files import waiting_threads
from tfd.storage.remote import listing
from tfd.storage.remote.urls import Url, is_http, is_url, split_query
from tfd.storage.sniff import FORMAT_NAMES, Format, require, sniff
from tfd.storage.threads import ordered_map

PathLike = Union[str, "os.PathLike[str]"]
Inputs = Union[PathLike, Iterable[PathLike]]  # noqa: UP007

# Parts of names, as regular expressions.
SHARD_NUMBER = r"(?:[-_.]\d+(?:[-_]of[-_]\d+)?)"
PACKED_SUFFIXES = "gz|gzip|zlib|zz|bz2|xz|zst|zstd"
PACKED_TAR_SUFFIXES = "tgz|tbz2?|txz|tzst"

_SHARD = f"{SHARD_NUMBER}?"
_PACKED = rf"(?:\.(?:{PACKED_SUFFIXES}))?"
_TFRECORD = re.compile(rf"\.(?:tfrecords?|tfrecs?|tfr|records?){_PACKED}{_SHARD}{_PACKED}\Z", re.IGNORECASE)
_TAR = re.compile(rf"\.(?:tar{_SHARD}{_PACKED}|{PACKED_TAR_SUFFIXES})\Z", re.IGNORECASE)
_NUMBERED = re.compile(rf"\d+[-_]of[-_]\d+{_PACKED}\Z", re.IGNORECASE)
_NEVER_DATA = re.compile(
    r"\A(?:\._|\.DS_Store\Z|_SUCCESS\Z)|"
    r"\.(?:index|tar_index|tfindex|idx|lock|hb|tmp|temp\d*|part|partial|incomplete|crdownload|crc|md5|sha\d*|"
    rf"json|jsonl|ya?ml|txt|md|csv|tsv|log|py|{TEMP_SUFFIX[1:]})\Z",
    re.IGNORECASE,
)


class MissingInput(InputError, FileNotFoundError):
    """A remote input is not there, as it also may turn out not to be at the first read."""


class Files(NamedTuple):
    paths: list[str]
    format: Format


def format_by_name(path: str) -> Format | None:
    name = path.rpartition("/")[2]
    return "tfrecord" if _TFRECORD.search(name) else "tar" if _TAR.search(name) else None


def is_data(path: str, wanted: Format | None, look: bool) -> bool:
    """Whether a file found in a folder or by a glob belongs to the dataset."""
    name = path.rpartition("/")[2]
    if _NEVER_DATA.search(name):
        return False
    named = format_by_name(name)
    if named and wanted in (None, named):
        return True  # If its content is wrong, reading it says so.
    numbered = not named and _NUMBERED.search(name) is not None
    if not look and (named or numbered):
        return numbered
    content = sniff(path).format
    return numbered if content is None else wanted in (None, content)


def _has_data_name(name: str) -> bool:
    return bool(format_by_name(name) or _NUMBERED.search(name))


def _family(path: str) -> str:
    folder, _, name = path.rpartition("/")
    return f"{folder}/{re.sub('[0-9]', '0', name)}"


def _walk(folder: str, recursive: bool) -> Iterator[str]:
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".")]
    for entry in entries:
        if entry.is_dir():
            if recursive and not entry.is_symlink() and entry.name != "_temporary":
                yield from _walk(entry.path, recursive)
        elif entry.is_file() or (entry.is_symlink() and _has_data_name(entry.name)):
            yield entry.path  # A broken link with a data name is a missing shard, and must not go unnoticed.


class _Resolver(NamedTuple):
    wanted: Format | None
    recursive: bool
    look: bool
    several: bool  # Whether there are several inputs.

    def data_files(self, found: Iterable[str], text: str, hint: str = "") -> list[str]:
        found = sorted(found)
        remote = bool(found) and isinstance(found[0], Url)
        judge = functools.partial(is_data, wanted=self.wanted, look=self.look and not remote)
        verdicts = dict(
            zip(found, list(ordered_map(judge, found, waiting_threads(found) * remote)), strict=True)
        )
        if doubted := [path for path, verdict in verdicts.items() if not verdict and path[-1].isdigit()]:
            # `part-00001` beside a sound `part-00000` is a damaged shard, not a stray file.
            families = {_family(path) for path, verdict in verdicts.items() if verdict}
            verdicts.update({p: _family(p) in families and sniff(p).format is None for p in doubted})
        paths = [path for path, verdict in verdicts.items() if verdict]
        if not paths:
            what = {"tfrecord": "TFRecord", "tar": "tar", None: "TFRecord or tar"}[self.wanted]
            raise InputError(f"No {what} files found for {text}. Check the path{hint}.")
        return paths

    def existing(self, text: str, among_others: bool) -> list[str] | None:
        if among_others and not self.look and _has_data_name(text) and not re.search(r"[*?[{@~]", text):
            return [text]
        if os.path.isdir(text):
            hint = "" if self.recursive else "; for files in folders below it, use a glob such as '**/*'"
            return self.data_files(_walk(text, self.recursive), text, hint)
        return [text] if os.path.exists(text) else None

    def remote(self, url: Url) -> list[str]:
        """A request for each name would be slow, so where there are many, a data name is taken for a file."""
        path, query = split_query(url.full)
        names = [shard for name in patterns.expand_braces(path) for shard in patterns.expand_shards(name)]
        if names != [path] and not is_http(url) and listing.kind_of(url, unlikely=True):
            names = [path]
        paths: list[str] = []
        for each in (url.sibling(name + query) for name in names):
            pattern = listing.is_pattern(each)
            named = (self.several or len(names) > 1) and _has_data_name(each) and not pattern
            kind = "file" if named else listing.kind_of(each, unlikely=pattern)
            if kind == "directory":
                paths += self.data_files(listing.list_folder(each, self.recursive), each)
            elif kind is not None:
                paths.append(each)
            elif pattern:
                paths += self.data_files(listing.list_matches(each), each)
            else:
                raise MissingInput(f"{each} does not exist (404). Check the URL.")
        return paths

    def one(self, text: str) -> list[str]:
        if isinstance(text, Url):
            return self.remote(text)
        if (paths := self.existing(text, self.several)) is not None:
            return paths
        paths = []
        for name in patterns.expand_braces(os.path.expanduser(text)):
            for shard in [name] if "@" not in name or os.path.exists(name) else patterns.expand_shards(name):
                paths += self.existing(shard, shard != text) or self.matching(shard, text)
        return paths

    def matching(self, pattern: str, text: str) -> list[str]:
        if not re.search(r"[*?[]", pattern):
            within = "" if pattern == text else f" (from {text})"
            raise InputError(f"{pattern}{within} does not exist. Check the path.")
        found = glob.glob(pattern, recursive=True)
        return self.data_files((path for path in found if not os.path.isdir(path)), pattern)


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
    fs: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Files:
    """The data files of `inputs` as absolute paths, in order, each once.

    Folders and globs give only files of `format`; with None, a mix of formats is refused, unless
    `mixed` leaves it to the caller to tell each file's.
    `look=False` believes every name that tells a format, to spare opening the files.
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
    return Files(paths, format or ("tfrecord" if mixed else _common_format(paths, look)))


def _located(items: Iterable[PathLike], fs: Any, options: Mapping[str, Any] | None) -> list[str]:
    """Each input as text, or as a Url. The URLs of one server share a file system."""
    if fs is not None and "file" in (fs.protocol if isinstance(fs.protocol, tuple) else [fs.protocol]):
        fs = None
    servers: dict[str, Url] = {}
    texts: list[str] = []
    for item in items:
        text = item if isinstance(item, str) else os.fsdecode(item)
        if text.startswith("file://") and fs is None:
            text = str(text).removeprefix("file://")
        elif not isinstance(text, Url) and (fs is not None or is_url(text)):
            url = Url.of(text, options, fs)
            server = url.full if "::" in url else "/".join(url.full.split("/")[:3])
            text = servers.setdefault(server, url).sibling(url.full)
        texts.append(text)
    return texts


def as_path(
    location: PathLike, fs: Any = None, storage_options: Mapping[str, Any] | None = None, like: str = ""
) -> str:
    """One absolute path or Url, which need not exist. A URL takes the file system of `like`, if that fits."""
    if isinstance(like, Url) and type(location) is str:
        # Credentials go only to the service, or the web server, that they were given for.
        parts = 3 if is_http(like) else 1
        if location.split("/")[:parts] == like.split("/")[:parts]:
            return like.sibling(location)
    (text,) = _located([location], fs, storage_options)
    return text if isinstance(text, Url) else os.path.abspath(os.path.expanduser(text))


def absolute(path: str) -> str:
    if isinstance(path, Url):
        return path
    # Dropping ".." by its text would name another file if a symbolic link comes before it.
    if "../" in path:
        folder, name = os.path.split(path)
        return os.path.join(os.path.realpath(folder), name)
    return os.path.abspath(path)
