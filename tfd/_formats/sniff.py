"""Tells a file's format and compression from its first bytes."""

from __future__ import annotations

import re
import zlib
from typing import NamedTuple

from tfd._compression import hadoop
from tfd._compression.codecs import CODECS, UNREAD_SUFFIXES, codec_of, compression_name, suffix_of
from tfd._compression.points import SeekPoints
from tfd._compression.stream import InflatedStream
from tfd._formats import FORMATS, TAR, Format
from tfd._storage.store import File, Location
from tfd._storage.window import FileStream, Window
from tfd.errors import InputError

HEAD_BYTES = 1024
_MAX_LEADING_ZEROS = 1 << 20
INDEX_MAGIC = b"TFDINDEX"

_REPLACE = "Point tfd at the TFRecord or tar files themselves."
_DOWNLOAD = "A download probably failed: fetch the file again."
_UNPACK = "tfd does not read that compression: decompress the file first."
_OTHERS = (
    (rb"\x89LZO\x00\r\n", "an LZO (lzop) file", _UNPACK),
    (rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18", "a file in the lz4 frame format", _UNPACK),
    (rb"LZ4Block", "an lz4-java stream", _UNPACK),
    (rb"\xff\x06\x00\x00sNaPpY", "a file in the snappy frame format", _UNPACK),
    (rb"\x82SNAPPY\x00", "a snappy-java stream", _UNPACK),
    (rb"LZIP\x01", "an lzip file", _UNPACK),
    (rb"\x1f\x9d\x90", "a Unix compress (.Z) file", _UNPACK),
    (rb"7z\xbc\xaf\x27\x1c", "a 7z archive", "Unpack it first."),
    (rb"Rar!\x1a\x07", "a RAR archive", "Unpack it first."),
    (rb"SEQ\x06", "a Hadoop SequenceFile", _REPLACE),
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
    """What a file holds.

    `format` is None if it is empty, damaged at its start, not data, or only zeros, as a crash can leave it.
    """

    format: Format | None
    compression: str | None = None
    empty: bool = False
    other: str | None = None  # For a file known to be something else: what, and what to do.


def identify(head: bytes) -> Kind:
    """Identify a stream that starts with `head`."""
    if not head:
        return Kind(None, empty=True)
    # A record's length can spell any magic number, so its CRC is tried first.
    for format in FORMATS:
        if format.starts(head):
            return Kind(format)
    for pattern, name, advice in _OTHERS:
        if re.match(pattern, head):
            return Kind(None, other=f"{name}. {advice}")
    return Kind(None)


def compression_of(head: bytes) -> str | None:
    """Return the compression of a file that starts with `head`."""
    name = next((codec.name for codec in CODECS.values() if codec.magic and codec.magic.match(head)), None)
    if name is None or (plain := identify(head)).format:
        return None
    if name == "zlib":
        # Two bytes prove little: text, or a damaged record, can start with them too.
        try:
            content = zlib.decompressobj().decompress(head, HEAD_BYTES if plain.other else 12)
        except zlib.error:
            return None
        if plain.other and not identify(content).format:
            return None
    return name


def _hadoop_compression(stored: Window, head: bytes) -> str | None:
    """Detect Hadoop's blocks, which have no magic number, by decoding one, or else by the file's name."""
    if (len(head) == HEAD_BYTES and not any(head)) or not hadoop.may_start(head) or any(identify(head)):
        return None
    named = codec_of(stored.path)
    return hadoop.codec_by_trial(stored) or (named.name if named and not named.magic else None)


def _other_by_name(path: str) -> str | None:
    """Describe a file by its suffix, when its content tells nothing."""
    if name := UNREAD_SUFFIXES.get(suffix_of(path)):
        return f"{name} data. {_UNPACK}"
    if (codec := codec_of(path)) and not codec.magic:
        return f"{codec.name} data that is not in Hadoop's block format. {_UNPACK}"
    return None


def _content_of(file: File, compression: str | None = "auto", points: SeekPoints | None = None) -> Window:
    """Return a window on what a file holds, inflated if need be."""
    stored = Window(FileStream(file))
    stored.need(HEAD_BYTES, ahead=0)
    head = bytes(stored.data[:HEAD_BYTES])
    if compression == "auto":
        compression = compression_of(head) or _hadoop_compression(stored, head)
    elif compression:
        magic = CODECS[compression].magic
        if head and not (magic.match(head) if magic else hadoop.may_start(head)):
            raise InputError(f'{file.path} is not compressed with {compression}. Use compression="auto".')
    elif found := compression_of(head) or _hadoop_compression(stored, head):
        raise InputError(f'{file.path} is compressed with {found}. Use compression="auto".')
    return Window(InflatedStream(stored, CODECS[compression], points)) if compression else stored


def _kind_of(window: Window) -> Kind:
    """Identify the stream that a window is at the start of."""
    window.need(HEAD_BYTES, ahead=0)
    compression = window.stream.compression
    if window.failure and not window.data:
        return Kind(None, compression)
    head = bytes(window.data[:HEAD_BYTES])
    kind = _after_zeros(window) if len(head) == HEAD_BYTES and not any(head) else identify(head)
    if not compression and not any(kind) and any(head):
        kind = Kind(None, other=_other_by_name(window.path))
    return kind._replace(compression=compression, other=None if window.failure else kind.other)


def _after_zeros(window: Window) -> Kind:
    """Identify what follows leading zeros: an archive after an empty one, or else damage."""
    window.need(_MAX_LEADING_ZEROS, ahead=0)
    start = bytes(window.data[:_MAX_LEADING_ZEROS])
    zeros = len(start) - len(start.lstrip(b"\0"))
    return Kind(TAR if TAR.starts(start[zeros - zeros % 512 :]) else None)


def sniff(path: Location) -> Kind:
    """Identify a file by its content."""
    with path.open() as file:
        return _kind_of(_content_of(file))


def require(path: str, kind: Kind, wanted: Format | None) -> None:
    """Refuse a file that is known to be something else. Damage is for the parser to report."""
    name = wanted.noun if wanted else " or ".join(format.noun for format in FORMATS)
    if kind.other:
        raise InputError(f"{path} is not {name}: it looks like {kind.other}")
    if wanted and kind.format and kind.format is not wanted:
        raise InputError(f"{path} is not {name}: it looks like {kind.format.noun}. tfd.Dataset reads both.")


def window_over(
    file: File, format: Format | None, compression: str | None = "auto", seek_points: SeekPoints | None = None
) -> Window:
    """Return a window at the start of a file's content, or refuse a file that is known to be something else.

    The window owns `file`. The stream of a compressed file adds to `seek_points` as it goes.
    """
    try:
        window = _content_of(file, compression_name(compression), seek_points)
        require(file.path, _kind_of(window), format)
    except BaseException:
        file.close()
        raise
    return window


def open_window(
    path: Location,
    format: Format | None,
    compression: str | None = "auto",
    seek_points: SeekPoints | None = None,
) -> Window:
    """Open a file, as `window_over` does."""
    return window_over(path.open(), format, compression, seek_points)
