"""Opens audio and video with PyAV, so that a file is only ever data."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

from tfd._util.cancel import check_cancelled
from tfd._util.containers import is_cut
from tfd._util.imports import require_extra

# FFmpeg picks a format by content, and some formats are lists of other files or URLs. These hold their data.
_FORMATS = (
    "mov,matroska,avi,asf,flv,mpeg,mpegts,mxf,nut,ogg,ivf,h264,hevc,m4v,mjpeg,mpegvideo,yuv4mpegpipe,gif,"
    "apng,aac,ac3,aiff,amr,ape,au,caf,dts,eac3,flac,mp3,nistsphere,sox,tta,w64,wav,wv"
)


def pyav(purpose: str) -> Any:
    """Return the module `av`, or raise an error that says how to install it."""
    return require_extra("av", "av", purpose)


def open_media(file: Any, purpose: str, **options: str) -> Any:
    """Return a PyAV container, which the caller closes. It opens no other file, and no URL.

    Args:
        file: The bytes of a file, or an object with `read`, `seek` and `tell`.
        purpose: Starts the error if PyAV is missing: "Decoding audio".
        **options: For FFmpeg's demuxer.

    Raises:
        ValueError: The file is empty, cut, damaged or not audio or video.
    """
    av = pyav(purpose)
    source = file if hasattr(file, "read") else io.BytesIO(file)
    if not source.seek(0, io.SEEK_END):
        raise ValueError("the file is empty")
    source.seek(0)
    options |= {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    # Before version 19, a tag that is not UTF-8 is an error by default. Since then, there is no such option.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        container = av.open(source, "r", container_options=options, **lenient)
    except av.FFmpegError as error:
        raise ValueError("the file is damaged, or is not audio or video in a known format") from error
    at = source.tell()
    if is_cut(source, container.format.name.partition(",")[0]):
        container.close()
        raise ValueError("the file is truncated")
    source.seek(at)
    return container


def all_packets(container: Any) -> Iterator[Any]:
    """Yield the packets of every stream. Then raise ValueError if they end before the file should."""
    seconds, stop = 0.0, 0
    for packet in container.demux():
        check_cancelled()
        if packet.pts is not None:
            seconds = max(seconds, (packet.pts + (packet.duration or 0)) * packet.time_base)
        stop = max(stop, (packet.pos or 0) + packet.size)
        yield packet
    is_short = "matroska" in container.format.name and seconds + 0.5 < (container.duration or 0) / 1e6
    if is_short or (container.format.name == "yuv4mpegpipe" and stop < container.size):
        raise ValueError("the file is truncated")
