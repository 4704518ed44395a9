"""Decides which files of a folder or glob are shards, and which are copies of others, local or remote."""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tfd._compression.codecs import UNREAD_SUFFIXES, suffix_of
from tfd._formats import FORMATS, Format
from tfd._formats.sniff import sniff
from tfd._inputs.names import family, format_by_name, has_data_name, is_numbered, uncompressed
from tfd._storage.store import TEMP_SUFFIX, Location, executor_for
from tfd._util.threads import ordered_map

_NEVER_DATA = re.compile(
    r"\.(?:index|tar_index|tfindex|idx|lock|hb|crc|md5|sha\d*|json|jsonl|ya?ml|txt|md|csv|tsv|log|py|"
    rf"{TEMP_SUFFIX[1:]})\Z",
    re.IGNORECASE,
)
# These suffixes follow a shard's name, on files that can start as a shard does: unfinished copies, backups,
# and the specs of TF-Agents.
_LEFTOVER = re.compile(
    r"(?:\.(?:tmp\d*|temp(?:state)?\d*|part|(?:[0-9a-f]{8}\.)?partial|incomplete|inprogress|(?:cr)?download|"
    r"opdownload|crswap|part\.minio|filepart|_COPYING_|!qB|bak|backup|old|orig|spec|~\d+~)|_?\.gstmp|~)\Z",
    re.IGNORECASE,
)
# The random suffixes that the AWS tools and s5cmd give to a file while they download it.
_DOWNLOAD = re.compile(r"\.[0-9A-Fa-f]{8}\Z|(?<=[a-z])\d{7,10}\Z")
_UNLIKE_A_COUNT = re.compile(r"\.(?!00|(?:19|20)\d\d[01]\d[0-3])\d{8}\Z")  # Neither padded nor a date.

_N_OF_M = re.compile(r"\d[-_]of[-_]\d")
_COPY_MARK = re.compile(r" (?:\(\d+\)|copy(?: \d+)?|- Copy)(?=\.[^/]*\Z|\Z)")  # Of browsers and desktops.
_COMPARED_BYTES = 64 << 10


class SelectedShards(NamedTuple):
    shards: list[Location]
    unread: list[str]  # Files that look like data and are left out.
    unsupported: list[str]  # Shards in a compression that tfd does not read.


def _is_never_data(path: str) -> bool:
    name = path.rpartition("/")[2]
    return name.startswith("._") or name in (".DS_Store", "_SUCCESS") or bool(_NEVER_DATA.search(name))


def is_data(path: Location) -> bool:
    """Return whether a file is a shard, judged without its neighbours."""
    return not _LEFTOVER.search(path.name) and _is_shard(path, None, check_content=True)


def _is_shard(path: Location, wanted: Format | None, check_content: bool) -> bool:
    name = path.name
    if _is_never_data(name):
        return False
    named = format_by_name(name)
    if named and wanted in (None, named):
        return True  # If its content is wrong, reading it says so.
    numbered = not named and is_numbered(name)
    if (named or numbered) and not (check_content and path.store.is_mounted):
        return numbered  # A request for each would be slow.
    content = sniff(path).format
    return numbered if content is None else wanted in (None, content)


def _kind_of_name(path: str) -> Format | str:
    return format_by_name(path) or family(path)


def leftovers(paths: Iterable[str], present: Iterable[str]) -> dict[str, str]:
    """Map each backup, unfinished copy or spec in `paths` to the file that it is named after."""

    @functools.cache
    def kinds() -> set[Format | str]:
        return set(map(_kind_of_name, present))

    @functools.cache
    def parts() -> Counter[str]:  # Of both stems and suffixes.
        return Counter(part for path in present for part in os.path.splitext(path))

    def download(path: str) -> re.Match[str] | None:
        if not (match := _DOWNLOAD.search(path, len(path) - 11)):
            return None
        if has_data_name(path):  # The suffix may be all digits. Then it is alone among names without one.
            is_lone = _UNLIKE_A_COUNT.match(match[0]) and parts()[stem := path[: match.start()]] == 1
            return match if is_lone and parts()[os.path.splitext(stem)[1]] else None
        # Shards may be named by their hashes, but then all are, and in one case.
        is_mixed_case = match[0] not in (match[0].lower(), match[0].upper())
        return match if is_mixed_case or _kind_of_name(path[: match.start()]) in kinds() else None

    matches = ((path, _LEFTOVER.search(path, path.rfind("/") + 1) or download(path)) for path in paths)
    return {path: path[: match.start()] for path, match in matches if match}


def select(
    found: Iterable[Location], wanted: Format | None, check_content: bool, pattern: str = ""
) -> SelectedShards:
    """Sort the files that a folder holds, or that the glob `pattern` matches, into shards and others."""
    present = {location.text: location for location in found}
    files = sorted(present)
    # Most files are settled by their suffix, and opening a large folder must stay quick.
    formats = (wanted,) if wanted else FORMATS
    usual = tuple(f".{format.name}" for format in formats)
    unusual = (path for path in files if not path.endswith(usual))
    extended = {
        path for path in unusual if path.rpartition(".")[0] in present or _UNLIKE_A_COUNT.search(path)
    }
    by_name = (path for path in files if path.endswith(usual) or format_by_name(path) in formats)
    shards = {path for path in by_name if "/._" not in path} - extended
    undecided = [path for path in files if path not in shards]
    # A glob such as `*.bak` asks for what is otherwise left out.
    copies = {} if _LEFTOVER.search(pattern) else leftovers(undecided, present)
    candidates = [present[path] for path in undecided if path not in copies]
    verdicts = ordered_map(
        lambda file: _is_shard(file, wanted, check_content), candidates, executor_for(candidates)
    )
    shards.update(file.text for file, holds in zip(candidates, verdicts, strict=True) if holds)
    others = [file.text for file in candidates if file.text not in shards and not _is_never_data(file.text)]
    families = set(map(family, shards)) if others or copies else set()

    def is_shard_name(path: str) -> bool:
        named = format_by_name(path)
        return wanted in (None, named) if named else is_numbered(path) or family(path) in families

    unread = []
    for path in others:
        stem = os.path.splitext(path)[0]
        if family(path) in families:
            # `part-00001` beside a valid `part-00000` is a damaged shard.
            if sniff(present[path]).format is None:
                shards.add(path)
        elif not format_by_name(path) and is_shard_name(stem) and not _is_sidecar(stem, files):
            unread.append(path)  # Such as `part-1.tfrecord.lzo`.
    unsupported = [path for path in unread if suffix_of(path) in UNREAD_SUFFIXES]
    lone = {path: original for path, original in copies.items() if original not in present}
    unread += [
        path for path, of in lone.items() if is_shard_name(of) or _holds_data(present[path], of, wanted)
    ]
    ordered = [present[path] for path in files if path in shards]
    return SelectedShards(ordered, sorted(set(unread) - set(unsupported)), unsupported)


def _is_sidecar(stem: str, files: list[str]) -> bool:
    """Return whether a file named `stem` plus a suffix accompanies a shard or a set, as a signature does."""
    for at in range(bisect.bisect_left(files, stem), len(files)):
        path = files[at]
        if not path.startswith(stem):
            return False
        if path == stem or (has_data_name(path) and not path[len(stem)].isdigit()):
            return True
    return False


def _holds_data(path: Location, original: str, wanted: Format | None) -> bool:
    """Return whether a leftover holds data though its name does not say so, as `train.old` may."""
    try:
        return not _is_never_data(original) and _is_shard(path, wanted, True)
    except OSError:  # The copy has just been renamed, or belongs to another user.
        return False


def duplicate_pairs(shards: list[Location]) -> Iterator[tuple[Location, Location]]:
    """Yield the pairs that are one shard in two compressions, or a shard and a copy named after it."""
    present = {shard.text: shard for shard in shards}
    unpacked: dict[str, Location] = {}
    for text, shard in present.items():
        if (
            " " not in text
            and text.endswith((".tfrecord", ".tar"))
            and text.rpartition(".")[0] not in present
        ):
            continue  # As most do, and opening a large folder must stay quick.
        if (plain := uncompressed(text)) != text:
            # `tfd convert` makes `part-0.tfrecord` of `part-0.gz`.
            plain = plain.removesuffix(".tfrecord")
            twin = present.get(plain) or present.get(f"{plain}.tfrecord") or unpacked.setdefault(plain, shard)
            if twin is not shard:
                yield twin, shard
                continue
        # `a.tfrecord.1` is wget's second download, or else a writer's second shard.
        original = present.get(text.rpartition(".")[0])
        if " " in text and (unmarked := _COPY_MARK.sub("", text)) != text:
            original = present.get(unmarked)
        if original and _start_alike(original, shard):
            yield original, shard


def _start_alike(first: Location, second: Location) -> bool:
    """Return whether one file may be a copy of the other, whole or in part."""
    with first.open() as one, second.open() as other:
        short, long = sorted((file.read_at(0, _COMPARED_BYTES) for file in (one, other)), key=len)
    return bool(short) and long.startswith(short)


def linked_duplicates(paths: list[str]) -> set[str]:
    """Return those of the local `paths` that are another's file again, reached through a symbolic link."""
    by_inode: dict[int, list[str]] = {}
    for path in paths:
        with contextlib.suppress(OSError):  # Reading it reports a broken link.
            by_inode.setdefault(os.stat(path).st_ino, []).append(path)
    repeated = set()
    for group in (group for group in by_inode.values() if len(group) > 1):
        real = {path: os.path.realpath(path) for path in group}  # Some mounts give all files one inode.
        kept: dict[str, set[str]] = {}
        # Of `v2/a.tar` and `latest/a.tar`, keep the one that stays valid when the link is changed.
        for path in sorted(group, key=lambda path: (os.path.islink(path), path != real[path])):
            name, names = os.path.basename(path), kept.setdefault(real[path], set())
            # A cache that stores files by hash, as Hugging Face's does, links equal shards to one file.
            is_other_shard = name not in names and all(map(_N_OF_M.search, (name, next(iter(names), name))))
            if names and not is_other_shard:
                repeated.add(path)
            else:
                names.add(name)
    return repeated
