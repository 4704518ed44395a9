"""Lists a local folder or glob. Unlike `glob.glob`, it reports the folders that it cannot read."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tfd._inputs.names import has_data_name, is_hidden

WILDCARD = re.compile(r"[*?[]")


@dataclass
class Listing:
    """What a folder or glob holds, local or remote."""

    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # Matched by a glob, or links that were not followed.
    unreadable: list[str] = field(default_factory=list)
    has_links: bool = False


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()


def _add_file(found: Listing, entry: os.DirEntry[str]) -> None:
    if entry.is_symlink():
        # A broken link with a data name is a missing shard, and must not go unnoticed.
        if has_data_name(entry.name) or os.path.isfile(entry.path):
            found.files.append(entry.path)
            found.has_links = True
    elif entry.is_file():
        found.files.append(entry.path)


def list_folder(folder: str, recursive: bool, found: Listing | None = None) -> Listing:
    """List the files of a folder. Links to folders are not followed."""
    found = found or Listing()
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not is_hidden(entry.name)]
    for entry in entries:
        if not _is_folder(entry):
            _add_file(found, entry)
        elif recursive and entry.is_symlink():
            found.folders.append(entry.path)
        elif recursive:
            list_folder(entry.path, recursive, found)
    return found


def names_in(folder: str) -> Iterator[str]:
    """Yield a folder's names lazily, and none if it cannot be read."""
    try:
        with os.scandir(folder) as scan:
            yield from (entry.name for entry in scan if not is_hidden(entry.name))
    except OSError:
        return


def list_matches(pattern: str) -> Listing:
    """List what a glob matches. `**` stands for any number of folders, and follows links but not loops."""
    found = Listing()
    parts = pattern.split("/")
    if parts[-1] == "**":
        parts.append("*")
    _match(found, "", parts, ())
    return found


def _match(found: Listing, folder: str, parts: Sequence[str], above: tuple[str, ...]) -> None:
    """Add what `parts` match in `folder`, which is empty or ends in a slash.

    `above` holds the real paths of the folders that a `**` has passed through.
    """
    part, rest = parts[0], parts[1:]
    try:
        if WILDCARD.search(part):
            with os.scandir(folder or "./") as scan:
                entries = list(scan)
        elif rest:
            return _match(found, f"{folder}{part}/", rest, above)
        else:
            os.lstat(folder + part)
            (found.folders if os.path.isdir(folder + part) else found.files).append(folder + part)
            found.has_links = True  # It may be one.
            return None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        found.unreadable.append(f"{folder or './'} ({error.strerror})")
        return None
    if part == "**":
        if (real := os.path.realpath(folder)) in above:
            return None
        _match(found, folder, rest, above)
        rest, above = parts, (*above, real)
    matches = re.compile(fnmatch.translate(part)).match
    for entry in entries:
        # A pattern that starts as a hidden name does, such as `.*` or `_temp*`, asks for it.
        if not matches(entry.name) or (is_hidden(entry.name) and part[0] != entry.name[0]):
            continue
        if not _is_folder(entry):
            if not rest and has_data_name(entry.name):  # Also a named pipe.
                found.files.append(entry.path)
                found.has_links |= entry.is_symlink()
            elif not rest:
                _add_file(found, entry)
        elif rest:
            found.has_links |= entry.is_symlink()
            _match(found, f"{folder}{entry.name}/", rest, above)
        else:
            found.folders.append(folder + entry.name)
    return None
