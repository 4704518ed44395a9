"""What the name of a file or folder says about its content."""

from __future__ import annotations

import re

from tfd._compression.codecs import SUFFIXES, TAR_SUFFIXES
from tfd._formats import FORMATS, Format

# Parts of names, as regular expressions.
SHARD_NUMBER = r"(?:[-_.]\d+(?:[-_]of[-_]\d+)?)"
PACKED_SUFFIXES = "|".join(suffix[1:] for suffix in SUFFIXES)
PACKED_TAR_SUFFIXES = "|".join(suffix[1:] for suffix in TAR_SUFFIXES)

_SHARD = f"{SHARD_NUMBER}?"
_PACKED = rf"(?:\.(?:{PACKED_SUFFIXES}))?"
_SUFFIXES = {
    format: re.compile(rf"\.(?:{format.suffixes.format(shard=_SHARD, packed=_PACKED)})\Z", re.IGNORECASE)
    for format in FORMATS
}
_NUMBERED = re.compile(rf"\d[-_]of[-_]\d+{_PACKED}\Z", re.IGNORECASE)
_COMPRESSED = re.compile(rf"\.(?:{PACKED_SUFFIXES})\Z", re.IGNORECASE)
_PACKING = re.compile(rf"\.(?:({PACKED_TAR_SUFFIXES})|{PACKED_SUFFIXES})(?={_SHARD}\Z)", re.IGNORECASE)
_USUAL = {f".{format.name}": format for format in FORMATS}  # Quicker than the patterns.
_ZEROS = str.maketrans("123456789", "0" * 9)


def format_by_name(path: str) -> Format | None:
    """Return the format that a file's suffix stands for."""
    name = path.rpartition("/")[2]
    if usual := _USUAL.get(name[name.rfind(".") :]):
        return usual
    dot = name.find(".")
    for format, suffix in _SUFFIXES.items():
        if suffix.search(name, dot):
            return format
    return None


def is_numbered(path: str) -> bool:
    """Return whether the name ends as `train-00002-of-00008` does."""
    return _NUMBERED.search(path.rpartition("/")[2]) is not None


def has_data_name(path: str) -> bool:
    """Return whether the name alone marks a file as a shard."""
    return format_by_name(path) is not None or is_numbered(path)


def uncompressed(path: str) -> str:
    """Return the path that a file would have without its compression: `a.tar` for `a.tar.gz` or `a.tgz`."""
    return _PACKING.sub(lambda found: ".tar" if found[1] else "", path)


def family(path: str) -> str:
    """Return a text that is equal for paths whose names differ only in digits and compression."""
    folder, _, name = path.rpartition("/")
    return f"{folder}/{_COMPRESSED.sub('', name).translate(_ZEROS)}"
