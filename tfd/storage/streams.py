"""Opens a file's content for reading in order, whatever its compression."""

from __future__ import annotations

from tfd.storage.compression.codecs import compression_name
from tfd.storage.compression.points import SeekPoints
from tfd.storage.files import File, open_file
from tfd.storage.sniff import Format, content_of, kind_of, require
from tfd.storage.window import CHUNK_BYTES, FileStream, Stream, Window

__all__ = ["CHUNK_BYTES", "FileStream", "Stream", "Window", "open_window", "window_over"]


def window_over(
    file: File,
    format: Format | None,
    compression: str | None = "auto",
    seek_points: bool | SeekPoints = False,
) -> Window:
    """A window at the start of a file's content, which is refused if it is known to be something else.

    The window owns `file`. With `seek_points`, the stream of a compressed file notes them as it goes.
    """
    try:
        points = SeekPoints() if seek_points is True else seek_points or None
        window = content_of(file, compression_name(compression), points)
        require(file.path, kind_of(window), format)
    except BaseException:
        file.close()
        raise
    return window


def open_window(
    path: str, format: Format | None, compression: str | None = "auto", seek_points: bool | SeekPoints = False
) -> Window:
    return window_over(open_file(path), format, compression, seek_points)
