"""Which index is wanted, and what may be done to get it."""

from __future__ import annotations

import contextlib
import hashlib
import operator
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from tfd._formats import Format
from tfd._inputs.resolve import Files, resolve
from tfd._storage.damage import OnCorrupt
from tfd._storage.locate import PathLike, locate_absolute
from tfd._storage.store import Location
from tfd._util.checks import check_choice
from tfd._util.lazy import cached_property
from tfd._util.machine import cache_folder
from tfd.errors import Error, InputError, StaleIndexError

Build = Literal["auto", "never"]

DEFAULT_KEY = "key"


def short_digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"\0\0".join(parts), digest_size=6).hexdigest()


def cache_of(folder: str) -> str:
    """Return the folder in the cache that stands for a folder of data."""
    return f"{cache_folder().rstrip('/')}/index/{short_digest(os.fsencode(folder))}/"


def cached_copy(url: Location) -> str:
    return cache_of(url.folder) + url.name


def shared_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (by character, on purpose)


def shared_end(texts: Sequence[str]) -> str:
    return shared_start([text[::-1] for text in texts])[::-1]


@dataclass(frozen=True)
class IndexConfig:
    """The files and options of an index. `paths` are usually sorted, so that one index serves every order."""

    paths: tuple[Location, ...]
    format: Format
    key: str | None = DEFAULT_KEY  # The feature to index. With None, any index of these files will do.
    index_file: str | None = None
    build: Build = "auto"
    check_fresh: bool = True
    on_corrupt: OnCorrupt = "raise"
    workers: int | None = None
    published: Location | None = None  # A remote `index_file`. That field then names its cached copy.
    trusted: str | None = None  # The content digest of an index that another process has found fresh.
    listed: tuple[str, ...] | None = None  # The paths in the order of the inputs, if that is another.
    directory: str | None = None  # A TFDS directory that has these files. Messages say to prebuild it all.
    # The version of each file when a live reader opened it. One that has another by now was written again.
    seen: Mapping[str, int] | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls,
        files: Files,
        key: str | None = "auto",
        index_file: PathLike | None = None,
        *,
        sort: bool = True,
        **options: Any,
    ) -> IndexConfig:
        """Check a reader's arguments. `key="auto"` is the feature "key", for the records that have it."""
        if not isinstance(key, (str, type(None))):
            raise TypeError(f"the key feature's name is a str, not {type(key).__name__}")
        key = None if files.format.own_key else DEFAULT_KEY if key == "auto" else key
        if index_file is not None:
            path = locate_absolute(index_file, credentials_from=files.paths[0])
            if path in files.paths:
                raise InputError(f"{path} is one of the data files. Give another index_file.")
            options["index_file"] = path.local_path or cached_copy(path)
            options["published"] = None if path.local_path else path
        config = cls((), files.format, key, **options).for_files(files, sort)
        check_choice("build", config.build, "auto", "never")
        check_choice("on_corrupt", config.on_corrupt, "raise", "skip")
        return config

    def for_files(self, files: Files, sort: bool) -> IndexConfig:
        """Return the same options for other files. Without `sort`, their order gets an index of its own."""
        paths = sorted(files.paths, key=operator.attrgetter("text")) if sort else files.paths
        listed = None if paths == files.paths else tuple([path.text for path in files.paths])
        return replace(self, paths=tuple(paths), listed=listed)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, each.name) for each in fields(self))

    @cached_property
    def texts(self) -> tuple[str, ...]:
        """The paths as users see them."""
        return tuple([path.text for path in self.paths])

    @property
    def is_sorted(self) -> bool:
        return list(self.texts) == sorted(self.texts)

    @cached_property
    def root(self) -> str:
        """The deepest folder that holds all the files, with its final slash."""
        shared = shared_start(self.texts)
        return shared[: shared.rfind("/") + 1]

    @cached_property
    def names(self) -> bytes:
        """The paths as the index stores them: relative to `root`, each followed by a zero byte."""
        cut = len(self.root)
        return os.fsencode("".join([path[cut:] + "\0" for path in self.texts]))

    def command(self, *extra: str) -> str:
        """Return the shell command that builds this index."""
        is_whole = self.directory and self.index_file is None and "--force" not in extra
        inputs = [str(self.directory)] if is_whole else self.texts
        words = ["tfd", "prebuild", *(self._as_pattern() if len(inputs) > 4 else inputs)]
        if self.key not in (None, DEFAULT_KEY):
            words += ["--key", str(self.key)]
        if self.index_file is not None:
            words += ["--index-file", str(self.published or self.index_file)]
        if self.on_corrupt == "skip":
            words += ["--on-corrupt", "skip"]
        return shlex.join([*words, *extra])

    def changed(self, file: int, offset: int, what: str = "the file has changed") -> StaleIndexError:
        """Return the error for a read from a file that is no longer the indexed one."""
        advice = f"Rebuild the index with: {self.command('--force')}"
        return StaleIndexError(f"{self.texts[file]}, offset {offset}: {what} since it was indexed. {advice}")

    def _as_pattern(self) -> Sequence[str]:
        """Return a folder or glob that gives exactly these files, or else their paths."""
        start = shared_start(self.texts)
        end = shared_end([path[len(start) :] for path in self.texts])
        for pattern in (self.root, f"{start}*{end}"):
            with contextlib.suppress(Error, OSError):
                location = locate_absolute(pattern, credentials_from=self.paths[0])
                if resolve(location, check_content=False, quiet=True).paths == sorted(self.paths):
                    return [pattern]
        return self.texts
