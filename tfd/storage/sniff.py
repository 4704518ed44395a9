"""Tells a file's format and compression from its first bytes."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from tfd import _core
from tfd.errors import InputError
from tfd.storage.files import open_file

Format = Literal["tfrecord", "tar"]

FORMAT_NAMES = {"tfrecord": "a TFRecord file", "tar": "a tar archive"}
HEAD_BYTES = 1024
INDEX_MAGIC = b"TFDINDEX"

_REPLACE = "Point tfd at the TFRecord or tar files themselves."
_DOWNLOAD = "A download probably failed: fetch the file again."
_OTHERS = (
    (rb"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` to fetch the data."),
    (rb"/annex/objects/", "a git-annex pointer", "Run `git annex get` to fetch the data."),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body)", "an HTML page", _DOWNLOAD),
    (rb"(\xef\xbb\xbf)?\s*<(\?xml|Error>)", "an XML document", _DOWNLOAD),
    (rb"PAR1", "a Parquet file", "Read it with pyarrow."),
    (rb"ARROW1", "an Arrow file", "Read it with pyarrow."),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", "Unpack it first."),
    (rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "an ArrayRecord or Riegeli file", _REPLACE),
    (rb"\x89HDF\r\n", "an HDF5 file", _REPLACE),
    (rb"\x93NUMPY", "a NumPy array", _REPLACE),
    (rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0-\xef]", "an image", _REPLACE),
    (INDEX_MAGIC, "a tfd index", _REPLACE),
    (rb'\s*[{\[][\s"{\[][^\x00-\x08]{6,}\Z', "JSON text", _REPLACE),
    (rb"[^\x00-\x08\x0e-\x1f]{8,}\Z", "plain text", _REPLACE),
)


class Kind(NamedTuple):
    """`format` is None for a file that is empty, damaged at its start, or not data at all."""

    format: Format | None
    compression: str | None = None
    empty: bool = False
    other: str | None = None  # For a file known to be something else: what, and what to do.


def identify(head: bytes) -> Kind:
    """What a stream that starts with `head` holds."""
    if not head:
        return Kind(None, empty=True)
    # A record's length can spell any magic number, so its CRC is tried first.
    if _core.find_frame(head[:12]) == 0:
        return Kind("tfrecord")
    for pattern, name, advice in _OTHERS:
        if re.match(pattern, head):
            return Kind(None, other=f"{name}. {advice}")
    return Kind(None)


def sniff(path: str) -> Kind:
    with open_file(path) as file:
        return identify(file.read_at(0, HEAD_BYTES))


def require(path: str, kind: Kind, wanted: Format | None) -> None:
    """Refuse a file that is known to be something else. Damage is for the parser to report."""
    name = FORMAT_NAMES[wanted] if wanted else "a TFRecord file or a tar archive"
    if kind.other:
        raise InputError(f"{path} is not {name}: it looks like {kind.other}")
    if wanted and kind.format not in (None, wanted):
        raise InputError(
            f"{path} is not {name}: it looks like {FORMAT_NAMES[str(kind.format)]}. tfd.Dataset reads both."
        )
