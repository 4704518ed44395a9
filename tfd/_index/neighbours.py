"""The search for other indexes of the same files, and what they tell: unchanged shards, and emptied ones."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

import numpy as np

from tfd import _core
from tfd._index import naming
from tfd._index.config import IndexConfig, cache_of
from tfd._index.container import ForeignFile
from tfd._index.freshness import unchanged_shards
from tfd._index.layout import Index, Part
from tfd._storage.damage import Shortfall
from tfd._storage.store import Location, stat_many

_File = TypeVar("_File")

_INDEX = re.compile(r"(.*?)(?:\.[0-9a-f]{12})?(\.index|\.tar_index)", re.DOTALL)
_OF_SEVERAL = re.compile(r"_unified|\A_?all\d+\Z")

_FEW_ENTRIES = 256
_ENTRY_BYTES = 16 << 10  # Scanning this much of a shard takes longer than handling one entry of a folder.

_EMPTIED = "the file is empty, but had records when it was indexed (`tfd prebuild --force` forgets them)"


def folders_near(config: IndexConfig) -> dict[str, str]:
    """Map each folder of data, and its part of the cache, to that folder of data."""
    return {
        at: folder for folder in {path.folder for path in config.paths} for at in (folder, cache_of(folder))
    }


def open_all(
    load: Callable[[str], _File], folders: Iterable[str], is_wanted: Callable[[str], bool]
) -> Iterator[_File]:
    """Yield the files of some folders that have a wanted name, and that can be loaded."""
    for folder in folders:
        with contextlib.suppress(OSError):
            for name in filter(is_wanted, os.listdir(folder)):
                with contextlib.suppress(OSError, ForeignFile, _core.IndexFault):
                    yield load(folder + name)


def _entries_near(config: IndexConfig) -> Iterator[tuple[str, Iterator[os.DirEntry[str]]]]:
    for path, folder in folders_near(config).items():
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            yield folder, entries


def is_worth_searching(config: IndexConfig) -> bool:
    """Tell whether searching for earlier work costs less than a scan.

    It does not for one small shard in a large folder, where opening each shard would take quadratic time.
    """

    def has_more_than(count: int) -> bool:
        with contextlib.suppress(OSError):
            return any(any(islice(entries, count, None)) for _, entries in _entries_near(config))
        return False

    if len(config.paths) > 1 or not has_more_than(_FEW_ENTRIES):
        return True
    return not has_more_than(config.paths[0].stat().size // _ENTRY_BYTES)


def indexes_near(config: IndexConfig, stems: Container[str] | None = None) -> list[tuple[str, str]]:
    """List the indexes in the data's folders and in the cache, newest first.

    Each comes with its first file's folder. With `stems`, the index of a single file must have one of them.
    """
    found = []
    for folder, entries in _entries_near(config):
        with contextlib.suppress(OSError):
            for entry in entries:
                match = entry.name.endswith(config.format.index_suffix) and _INDEX.fullmatch(entry.name)
                if match and (stems is None or match[1] in stems or _OF_SEVERAL.search(match[1])):
                    with contextlib.suppress(OSError):  # A broken link, or a file that has just gone.
                        found.append((entry.stat().st_mtime_ns, entry.path, folder))
    return [(path, folder) for _, path, folder in sorted(found, reverse=True)]


def _is_of_several(path: str) -> bool:
    """Tell whether an index's name is that of more than one file."""
    match = _INDEX.fullmatch(os.path.basename(path))
    return bool(match and _OF_SEVERAL.search(match[1]))


def relatives(config: IndexConfig) -> Sequence[tuple[str, str | None]]:
    """List the indexes that may cover some of the same files, as `indexes_near` does."""
    if config.index_file is not None:
        return [(config.index_file, None)]
    return indexes_near(
        config, {start + naming.stem_of(path) for path in config.texts for start in ("", "_")}
    )


def open_each(
    config: IndexConfig, found: Iterable[tuple[str, str | None]]
) -> Iterator[tuple[Index, list[str]]]:
    """Yield those of these `relatives` that are readable and of the same format, each with its files."""
    for path, folder in found:
        with contextlib.suppress(OSError, ForeignFile, _core.IndexFault):
            if (index := Index(path)).format == config.format.name:
                stored = os.fsdecode(index.names).split("\0")[:-1]
                # An index lies beside its first file, whose name tells how far up its root is.
                root = folder.rsplit("/", stored[0].count("/") + 1)[0] + "/" if folder else config.root
                yield index, [root + name for name in stored]


def reused_parts(config: IndexConfig) -> dict[Location, Part]:
    """Take from other indexes what they know of the shards that have not changed."""
    parts: dict[Location, Part] = {}
    missing = {path.text: path for path in config.paths}
    # Shards such as `x.tfrecord-00001` share a stem, so each one's index is a relative of all the others.
    own = {path for paths in naming.local_paths(config) for path in paths}
    found = relatives(config)
    if len(config.paths) == 1:
        found = [each for each in found if each[0] in own or _is_of_several(each[0])]
    for old, covered in open_each(config, found):
        if old.key != config.key:
            continue
        shared = {shard: missing[file] for shard, file in enumerate(covered) if file in missing}
        with contextlib.suppress(OSError, _core.IndexFault):
            for shard in old.damaged_shards() if config.on_corrupt == "raise" else old.partial_shards():
                shared.pop(shard, None)
            for shard, version in unchanged_shards(old, shared, seen=config.seen).items():
                part = old.part(shard)
                parts[missing.pop(shared[shard].text)] = Part(
                    part.shard._replace(version=version), part.pieces
                )
        if not missing:
            break
    return parts


def emptied_shards(config: IndexConfig) -> list[Shortfall]:
    """Ask the newest index of each empty shard what it held. Sizes that are known are not asked for again.

    An empty file is a valid TFRecord file, so only an earlier index can tell that a copy or a disk has
    failed.
    """
    stat_many([path for path in config.paths if path.info is None])
    sizes = {path.text: path.info.size for path in config.paths if path.info}
    if not (empty := {path for path, size in sizes.items() if not size}):
        return []
    own = [(path, None) for paths in naming.local_paths(config) for path in paths]
    found = []
    for old, covered in open_each(config, relatives(config) if is_worth_searching(config) else own):
        with contextlib.suppress(_core.IndexFault):
            before = dict(zip(covered, old.shards["size"].tolist(), strict=True))
            others = [path for path in covered if sizes.get(path)]
            # A writer that has replaced the whole set may have had no record for some shard.
            if not others or any(sizes[path] == before[path] for path in others):
                held = np.diff(old.starts(config.format.table_prefix() + "rows")) > 0
                held[old.damaged_shards()] = True
                found += [covered[shard] for shard in np.flatnonzero(held) if covered[shard] in empty]
            if not (empty := empty.difference(covered)):
                break
    return [Shortfall(path, 0, 0, _EMPTIED) for path in sorted(found)]
